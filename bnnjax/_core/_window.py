"""The geometry of a sliding window, shared by convolution and pooling."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs

Padding = str | int | Sequence[int | Sequence[int]]

# Unrolled taps fuse into one fast loop, but each takes some 30 ms to compile.
_MOST_UNROLLED_TAPS = 27


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis in every field; `padding` holds (before, after) pairs."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls, image: Sequence[int], shape: Any, strides: Any, padding: Padding, dilation: Any = 1
    ) -> Self:
        """The window that a user's arguments describe on an image of these spatial lengths."""
        rank = len(image)
        shape = _inputs.per_axis(shape, "window", rank)
        strides = _inputs.per_axis(strides, "strides", rank)
        dilation = _inputs.per_axis(dilation, "dilation", rank)
        if isinstance(padding, str):
            pairs = _named_padding(padding, image, _spans(shape, dilation), strides)
        else:
            pairs = _explicit_padding(padding, rank)
        return cls(shape, strides, dilation, pairs)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def taps(self) -> int:
        return math.prod(self.shape)

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.padding)

    def output_shape(self, image: Sequence[int]) -> tuple[int, ...]:
        spans = _spans(self.shape, self.dilation)
        return tuple(
            jax.core.max_dim((length + sum(pair) - span) // stride + 1, 0)
            for length, pair, span, stride in zip(
                image, self.padding, spans, self.strides, strict=True
            )
        )

    def pad(self, x: jax.Array, value: float = 0) -> jax.Array:
        """Pads the spatial axes of `x` [N, *spatial, C]."""
        edges = [(*pair, 0) for pair in ((0, 0), *self.padding, (0, 0))]
        return lax.pad(x, x.dtype.type(value), edges)

    def views(self, x: jax.Array, pad_value: float = 0) -> Iterator[jax.Array]:
        """For each tap, in the kernel's order, what it sees of `x`: [N, *output, C]."""
        padded = self.pad(x, pad_value)
        return (self._view(padded, start) for start in self._starts().tolist())

    def patches(self, x: jax.Array, pad_value: float = 0) -> jax.Array:
        """The views, stacked: [N, *output, taps, C]."""
        if self.taps <= _MOST_UNROLLED_TAPS:
            return jnp.stack(list(self.views(x, pad_value)), -2)
        views = lax.map(functools.partial(self._view, self.pad(x, pad_value)), self._starts())
        return jnp.moveaxis(views, 0, -2)

    def weighted_sum(self, x: jax.Array, weights: jax.Array, pad_value: float = 0) -> jax.Array:
        """The sum of each view times its row of `weights` [taps, C]: a depthwise convolution.

        XLA's own is very slow on a CPU. The channels of `x` broadcast against the weights'.
        """
        padded, starts = self.pad(x, pad_value), self._starts()
        weights = jnp.expand_dims(weights, tuple(range(1, x.ndim)))
        total = self._view(padded, starts[0].tolist()) * weights[0]
        if self.taps <= _MOST_UNROLLED_TAPS:
            for tap in range(1, self.taps):
                total += self._view(padded, starts[tap].tolist()) * weights[tap]
            return total

        def add(total: jax.Array, tap: Any) -> tuple[jax.Array, None]:
            return total + self._view(padded, tap[0]) * tap[1], None

        return lax.scan(add, total, (starts[1:], weights[1:]))[0]

    def correlate(
        self,
        x: jax.Array,
        kernel: jax.Array,
        groups: int,
        pad_value: float,
        precision: str | None = None,
    ) -> jax.Array:
        """XLA's convolution of `x` with `kernel` [*window, C / groups, O]."""
        spatial = "DHW"[-self.rank :]
        return lax.conv_general_dilated(
            self.pad(x, pad_value) if pad_value else x,
            kernel,
            self.strides,
            "VALID" if pad_value else self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=groups,
            precision=precision,
        )

    def _starts(self) -> np.ndarray:
        """[taps, rank]: where each tap lies in the window."""
        taps = np.indices(self.shape, np.int32).reshape(self.rank, -1).T
        return taps * np.array(self.dilation, np.int32)

    def _view(self, padded: jax.Array, start: Any) -> jax.Array:
        spans = _spans(self.shape, self.dilation)
        for axis, (span, stride) in enumerate(zip(spans, self.strides, strict=True), start=1):
            first, length = start[axis - 1], padded.shape[axis] - span + 1
            if length <= 0:  # the window does not fit
                first = length = 0
            if not isinstance(first, int):
                padded, first = lax.dynamic_slice_in_dim(padded, first, length, axis), 0
            padded = lax.slice_in_dim(padded, first, first + length, stride, axis)
        return padded


def _spans(shape: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(length - 1) * gap + 1 for length, gap in zip(shape, dilation, strict=True)]


def _named_padding(
    name: str, image: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    match name.upper():
        case "VALID":
            return ((0, 0),) * len(image)
        case "CAUSAL":
            return tuple((span - 1, 0) for span in spans)
        case "SAME":
            totals = (
                jax.core.max_dim(span - 1 - (length - 1) % stride, 0)
                for length, span, stride in zip(image, spans, strides, strict=True)
            )
            return tuple((total // 2, total - total // 2) for total in totals)
    raise ValueError(
        f"padding must be 'SAME', 'VALID', 'CAUSAL', an int or (before, after) pairs, got {name!r}."
    )


def _explicit_padding(padding: Any, rank: int) -> tuple[tuple[int, int], ...]:
    entries = padding if _inputs.is_sequence(padding) else [padding] * rank
    pairs = [entry if _inputs.is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding needs an int or a (before, after) pair for each of the {rank} spatial axes, "
            f"such as {[(1, 2)] * rank}, got {padding!r}."
        )
    return tuple(
        (_inputs.as_int(before, "padding", 0), _inputs.as_int(after, "padding", 0))
        for before, after in pairs
    )

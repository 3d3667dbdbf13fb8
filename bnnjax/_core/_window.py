"""The geometry of a sliding window, shared by convolution and pooling."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
    def spans(self) -> list[int]:
        """The pixels from the first tap to the last, along each axis."""
        return _spans(self.shape, self.dilation)

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.padding)

    @property
    def crops(self) -> bool:
        return any(isinstance(edge, int) and edge < 0 for pair in self.padding for edge in pair)

    def without_padding(self) -> Self:
        """The window for an image that has been padded already."""
        return replace(self, padding=((0, 0),) * self.rank)

    def cropping(self, image: Sequence[int]) -> tuple[tuple[slice, ...], Self]:
        """Turns negative padding into the slices of the image to keep, and a window for those."""
        kept, padding = [], []
        for length, (before, after) in zip(image, self.padding, strict=True):
            if before >= 0 and after >= 0:
                kept.append(slice(None))
                padding.append((before, after))
                continue
            total = max(before + length + after, 0)
            start = min(max(-before, 0), length)
            stop = max(length + min(after, 0), start)
            front = min(max(before, 0), total)
            kept.append(slice(start, stop))
            padding.append((front, total - front - (stop - start)))
        return tuple(kept), replace(self, padding=tuple(padding))

    def output_shape(self, image: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            jax.core.max_dim((length + sum(pair) - span) // stride + 1, 0)
            for length, pair, span, stride in zip(
                image, self.padding, self.spans, self.strides, strict=True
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
        """The sum of each view times its row of `weights` [taps, C].

        XLA's own depthwise convolution is very slow on a CPU. The channels of `x` broadcast against
        those of the weights.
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

    def depthwise(self, x: jax.Array, kernel: jax.Array, pad_value: float) -> jax.Array:
        """The convolution with `kernel` [*window, 1, O], in which each output reads one channel."""
        channels, outputs = x.shape[-1], kernel.shape[-1]
        if outputs > channels:
            x = jnp.repeat(x, outputs // channels, axis=-1)
        return self.weighted_sum(x, kernel.reshape(self.taps, outputs), pad_value)

    def correlate(
        self,
        x: jax.Array,
        kernel: jax.Array,
        groups: int,
        pad_value: float,
        precision: Any = None,
        accumulator: Any = None,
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
            preferred_element_type=accumulator,
        )

    def _starts(self) -> np.ndarray:
        """[taps, rank]: where each tap lies in the window."""
        taps = np.indices(self.shape, np.int32).reshape(self.rank, -1).T
        return taps * np.array(self.dilation, np.int32)

    def _view(self, padded: jax.Array, start: Any) -> jax.Array:
        for axis, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True), start=1):
            first, length = start[axis - 1], padded.shape[axis] - span + 1
            if length <= 0:  # the window does not fit
                first = length = 0
            if not isinstance(first, int):
                padded, first = lax.dynamic_slice_in_dim(padded, first, length, axis), 0
            padded = lax.slice_in_dim(padded, first, first + length, stride, axis)
        return padded


NO_WINDOW = Window((), (), (), ())  # the window of a matmul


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
        case "SAME" | "SAME_LOWER" as mode:
            totals = (
                jax.core.max_dim(span - 1 - (length - 1) % stride, 0)
                for length, span, stride in zip(image, spans, strides, strict=True)
            )
            pairs = ((total // 2, total - total // 2) for total in totals)
            return tuple(pair if mode == "SAME" else pair[::-1] for pair in pairs)
    raise ValueError(
        "padding must be 'SAME', 'SAME_LOWER', 'VALID', 'CAUSAL', an int or (before, after) pairs, "
        f"got {name!r}."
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
        (_inputs.as_int(before, "padding"), _inputs.as_int(after, "padding"))
        for before, after in pairs
    )

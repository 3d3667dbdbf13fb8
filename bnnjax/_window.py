"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
from jax import lax

from bnnjax import _inputs

Padding = str | int | Sequence[int | Sequence[int]]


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
        output = self.output_shape(x.shape[1:-1])
        x = self.pad(x, pad_value)
        for tap in itertools.product(*map(range, self.shape)):
            starts = [i * gap for i, gap in zip(tap, self.dilation, strict=True)]
            limits = [
                start + (count - 1) * stride + 1
                for start, count, stride in zip(starts, output, self.strides, strict=True)
            ]
            yield lax.slice(
                x, (0, *starts, 0), (x.shape[0], *limits, x.shape[-1]), (1, *self.strides, 1)
            )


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

"""A transposed convolution as plain ones, so that the zeros between pixels are never multiplied.

With stride s, dilation d and padding a in front, output `o` sums `w[t] x[(o + t d - a) / s]` over
the taps for which that division is exact. Which taps those are depends only on the phase `o % s`.
So each phase is a convolution of `x` with its own taps, and the phases are interleaved.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bnnjax._core import _inputs
from bnnjax._core._window import Padding, Window
from bnnjax.layers._arrangement import Arrangement


class _Phase(NamedTuple):
    """The taps and the geometry of one phase, along one axis."""

    taps: slice
    dilation: int
    padding: tuple[int, int]


def arrangement_of(shape: Sequence[int], transpose_kernel: bool) -> Arrangement:
    """For a kernel that is arranged as `shape`, [*window, inputs, outputs]."""
    if not transpose_kernel:
        return Arrangement.plain(shape)
    *window, inputs, outputs = shape
    taps = tuple(range(len(window)))
    groups = *((axis,) for axis in taps), (len(taps) + 1,), (len(taps),)
    return Arrangement((*window, outputs, inputs), groups, flipped=taps)


def window_of(shape: Sequence[int], strides: Any, padding: Padding, dilation: Any) -> Window:
    """For Flax's arguments. The strides and the padding apply to the input, in that order."""
    rank, strides = len(shape), 1 if strides is None else strides
    dilation = _inputs.per_axis(1 if dilation is None else dilation, "kernel_dilation", rank)
    if not isinstance(padding, str):
        return Window.over(shape, shape, strides, padding, dilation)
    mode = _inputs.one_of(padding, "padding", ("SAME", "VALID", "CIRCULAR"))
    window = Window.over(shape, shape, strides, 0, dilation)

    def pair(span: int, stride: int) -> tuple[int, int]:
        if mode != "SAME":
            return span - 1, max(span, stride) - 1
        total = span + stride - 2
        before = span - 1 if stride >= span else (total + 1) // 2
        return before, total - before

    pairs = tuple(map(pair, window.spans, window.strides))
    return Window(window.shape, window.strides, window.dilation, pairs)


def by_phases(
    window: Window,
    image: Sequence[int],
    convolve: Callable[[tuple[slice, ...], Window], jax.Array],
    untouched: Callable[[Sequence[int]], jax.Array],
) -> jax.Array:
    """`convolve` takes some taps and their window. `untouched` fills a phase that has no taps."""
    output = [
        max((length - 1) * stride + 1 + sum(pair) - span + 1, 0)
        for length, stride, pair, span in zip(
            image, window.strides, window.padding, window.spans, strict=True
        )
    ]
    lengths = [-(-total // stride) for total, stride in zip(output, window.strides, strict=True)]

    def result(phases: tuple[_Phase | None, ...]) -> jax.Array:
        if None in phases:
            return untouched(lengths)
        taps, dilation, padding = zip(*filter(None, phases), strict=True)
        shape = tuple(len(range(n)[own]) for n, own in zip(window.shape, taps, strict=True))
        return convolve(taps, Window(shape, (1,) * window.rank, dilation, padding))

    per_axis = (
        [_phase(window, axis, first, image[axis], lengths[axis]) for first in range(stride)]
        for axis, stride in enumerate(window.strides)
    )
    y = jnp.stack([result(phases) for phases in itertools.product(*per_axis)], -2)
    batch, channels, rank = y.shape[0], y.shape[-1], window.rank
    y = y.reshape(batch, *lengths, *window.strides, channels)
    y = y.transpose(0, *(1 + axis + rank * i for axis in range(rank) for i in (0, 1)), -1)
    whole = [length * stride for length, stride in zip(lengths, window.strides, strict=True)]
    return y.reshape(batch, *whole, channels)[:, *map(slice, output)]


def _phase(window: Window, axis: int, first: int, inputs: int, outputs: int) -> _Phase | None:
    """For the outputs `first`, `first + stride` and so on; None if no tap reaches them."""
    stride, dilation = window.strides[axis], window.dilation[axis]
    start = first - window.padding[axis][0]
    taps = [t for t in range(window.shape[axis]) if (start + t * dilation) % stride == 0]
    if not taps:
        return None
    common = math.gcd(stride, dilation)
    before, reach = -(start + taps[0] * dilation) // stride, (len(taps) - 1) * dilation // common
    padding = before, outputs + reach - inputs - before
    return _Phase(slice(taps[0], None, stride // common), dilation // common, padding)


def wrapped(y: jax.Array, periods: Sequence[int], odd_one_first: bool) -> jax.Array:
    """Flax's circular padding: the whole result, centred on a period and summed over periods."""
    for axis, period in enumerate(periods, start=1):
        missing = (period - y.shape[axis]) % (2 * period)
        before = (missing + odd_one_first) // 2
        edges = [(0, 0)] * y.ndim
        edges[axis] = before, missing - before
        y = jnp.pad(y, edges)
        y = y.reshape(*y.shape[:axis], -1, period, *y.shape[axis + 1 :]).sum(axis)
    return y

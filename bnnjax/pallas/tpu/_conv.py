"""2-D convolution: the matmul's inner step, on rows that are gathered from a patch of the image.

The kernel reads the image as it is stored, because XLA takes several times longer to unpack and
pad it than the convolution takes. A step covers up to 128 channels of some taps:

1. The pixels under the tile are written to a patch in VMEM, amid the pad value. It has one channel
   to a 32-bit lane, since only those can be loaded at any offset and stride.
2. The taps' views of the patch, side by side, are the rows of a matmul.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv, Operands, Target
from bnnjax.pallas._shared import round_up
from bnnjax.pallas.tpu import _step, _tiles, _unpack
from bnnjax.pallas.tpu._launch import launch
from bnnjax.pallas.tpu._tiles import LANES, ConvTile, Span


def conv(problem: Conv, target: Target, operands: Operands) -> jax.Array:
    x, kernel = operands["lhs"], operands["rhs"]
    problem, shape = _tiles.as_2d(problem, x.shape)
    x, chip, columns = x.reshape(shape), _tiles.chip_of(target), kernel.shape[-1]
    tile = _tiles.conv_tile(problem, chip, shape, columns)
    assert tile is not None
    if not isinstance(problem.lhs, Code):
        x = x.astype(_tiles.plain_dtype(problem))
    kernel = _in_step_order(problem, tile, kernel)
    kernel_spec = pl.BlockSpec(
        (None, *kernel.shape[1:3], tile.columns), lambda *index: (index[-1], 0, 0, index[-2])
    )
    wide = jnp.int32 if _tiles.unit_dtype(problem, chip) == jnp.int8 else jnp.float32
    return launch(
        functools.partial(_conv_step, problem, chip, tile),
        problem,
        target,
        [(x, _image_spec(problem, tile, shape[-1])), (kernel, kernel_spec)],
        operands,
        name="bnn_conv",
        shape=problem.sums_shape({"lhs": x, "rhs": kernel}),
        tile=(*(span.outputs for span in tile.spans), tile.columns),
        steps=len(kernel),
        scratch=[pltpu.VMEM((*(span.patch for span in tile.spans), LANES), wide)],
    )


def _in_step_order(problem: Conv, tile: ConvTile, kernel: jax.Array) -> jax.Array:
    """The weights' words as [(channel step, tap step), plane, (tap, word), O]."""
    bits, words, columns = problem.rhs.bits, tile.channels // WORD_BITS, kernel.shape[-1]
    kernel = kernel.reshape(problem.window.taps, bits, -1, columns)
    kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, -kernel.shape[2] % words), (0, 0)))
    kernel = kernel.reshape(len(kernel) // tile.taps, tile.taps, bits, -1, words, columns)
    return kernel.transpose(3, 0, 2, 1, 4, 5).reshape(-1, bits, tile.taps * words, columns)


def _image_spec(problem: Conv, tile: ConvTile, stored: int) -> pl.BlockSpec:
    """Blocks that overlap, with all the `stored` words of a pixel or one step's plain channels."""
    packed = isinstance(problem.lhs, Code)

    def starts(*index: jax.Array) -> tuple[jax.Array | int, ...]:
        corner = (
            pl.multiple_of(jnp.minimum(_first_pixel(span, i), span.last_start), span.alignment)
            for span, i in zip(tile.spans, index, strict=False)
        )
        return (*corner, 0 if packed else _channel_step(problem, tile, index[-1]) * LANES)

    pixels = (
        pl.Element(s.block, (0, max(s.last_start + s.block - s.length, 0))) for s in tile.spans
    )
    lanes = pl.Element(round_up(stored, LANES) if packed else LANES, (0, -stored % LANES))
    return pl.BlockSpec((*pixels, lanes), starts)


def _first_pixel(span: Span, index: jax.Array) -> jax.Array:
    return jnp.maximum(index * span.hop - span.margin, 0)


def _channel_step(problem: Conv, tile: ConvTile, k: jax.Array) -> jax.Array:
    return lax.div(k, jnp.int32(problem.window.taps // tile.taps))


def _conv_step(
    problem: Conv,
    chip: _tiles.Chip,
    tile: ConvTile,
    k: jax.Array,
    x_ref: Any,
    kernel_ref: Any,
    patch_ref: Any,
) -> jax.Array:
    window, rhs, unit = problem.window, problem.rhs, _tiles.unit_dtype(problem, chip)
    channel_step = _channel_step(problem, tile, k)
    first_tap = 0 if tile.taps == window.taps else k * tile.taps - channel_step * window.taps
    index = [pl.program_id(axis) for axis in range(3)]
    pl.when(first_tap == 0)(
        lambda: _fill_patch(problem, tile, index, channel_step * LANES, x_ref, patch_ref)
    )

    def view(tap: int | jax.Array) -> jax.Array:
        width = window.shape[1]
        place: Sequence[Any] = (
            divmod(tap, width)
            if isinstance(tap, int)
            else (lax.div(tap, width), lax.rem(tap, width))
        )
        rows, columns = (
            pl.ds(span.margin - span.before + i * gap, span.outputs, stride)
            for span, i, gap, stride in zip(
                tile.spans[1:], place, window.dilation, window.strides, strict=True
            )
        )
        pixels = patch_ref[:, rows, columns, :].reshape(-1, LANES)
        if _tiles.bfloat16_terms(problem) == 1:  # narrow lanes are cheaper to move
            pixels = pixels.astype(unit)
        return pixels[:, : tile.channels]

    a, b = jnp.concatenate([view(first_tap + i) for i in range(tile.taps)], 1), kernel_ref[...]

    def slices(start: int, stop: int) -> tuple[jax.Array, jax.Array]:
        weights = _unpack.weights_in_order(b[:, start // WORD_BITS : stop // WORD_BITS], rhs)
        return a[:, start:stop], _unpack.for_unit(weights, rhs, unit)

    return _step.multiply(problem, unit, a.shape[1], slices, _unpack.headroom(rhs))


def _fill_patch(
    problem: Conv,
    tile: ConvTile,
    index: Sequence[jax.Array],
    first_channel: jax.Array,
    x_ref: Any,
    patch_ref: Any,
) -> None:
    """Channels past the last are 0, so that the weights' unused bits add nothing."""
    shape, dtype = (*x_ref.shape[:-1], LANES), patch_ref.dtype
    pixels = x_ref[...]
    if isinstance(problem.lhs, Code):
        words = pixels.reshape(math.prod(shape[:-1]), -1)
        pixels = _unpack.channels(words, problem.lhs, problem.depth, first_channel).reshape(shape)

    def below(limit: jax.Array, axis: int, shape: Sequence[int] = shape) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis) < limit

    def used(values: Any, shape: Sequence[int]) -> jax.Array:
        return jnp.where(below(problem.depth - first_channel, 3, shape), values, 0)

    pad_value = dtype.type(problem.pad_value)
    tiles = list(zip(tile.spans, index, strict=True))
    pixels = pixels.astype(dtype)
    for axis, (span, i) in enumerate(tiles[1:], 1):
        pixels = jnp.where(below(span.length - _first_pixel(span, i), axis), pixels, pad_value)
    place = (
        pl.ds(pl.multiple_of(jnp.maximum(s.margin - i * s.hop, 0), s.alignment), s.block)
        for s, i in tiles
    )
    patch_ref[...] = used(pad_value, patch_ref.shape)
    patch_ref[(*place, slice(None))] = used(pixels, shape)

"""2-D convolution: the matmul's inner step, on rows that are gathered from a patch of the image.

The kernel reads the image as it is stored, because XLA takes several times longer to unpack and
pad it than the convolution takes. A step covers up to 128 channels of some taps:

1. The pixels under the tile are written to a patch in VMEM, amid the pad value. It has one channel
   to a 32-bit lane, since only such lanes can be loaded at any offset and stride.
2. The taps' views of the patch, side by side, are the rows of a matmul.

With blocks, a run of 256 integers is summed within one step, which then has two patches.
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
from bnnjax.pallas.tpu import _parts, _scaled_step, _step, _tiles, _unpack
from bnnjax.pallas.tpu._launch import launch
from bnnjax.pallas.tpu._tiles import LANES, ConvTile, Span


def conv(problem: Conv, target: Target, operands: Operands) -> jax.Array:
    x, kernel = operands["lhs"], operands["rhs"]
    if "lhs_scale" in operands:
        x = _parts.real_activations(problem, operands)
    problem, parts = _parts.for_kernel(problem, operands)
    problem, shape = _tiles.as_2d(problem, x.shape)
    x, chip, columns = x.reshape(shape), _tiles.chip_of(target), kernel.shape[-1]
    tile = _tiles.conv_tile(problem, chip, shape, columns)
    assert tile is not None
    if not isinstance(problem.lhs, Code):
        x = x.astype(_tiles.plain_dtype(problem))
    sums = problem.sums_shape({"lhs": x, "rhs": kernel})
    if tile.pads_image:
        x = jnp.pad(x, [*((0, span.overhang) for span in tile.spans[:2]), (0, 0), (0, 0)])
    kernel = _in_step_order(problem, tile, kernel, problem.rhs.bits, WORD_BITS)
    inputs = [(x, _image_spec(problem, tile, shape[-1], i)) for i in range(tile.patches)]
    inputs.append((kernel, _step_spec(tile, kernel)))
    if problem.blocks:
        for part in parts.values():
            part = _in_step_order(problem, tile, part, 1, problem.blocks.rhs_size)[:, 0]
            inputs.append((part, _step_spec(tile, part)))
    pixels = (span.patch for span in tile.spans)
    return launch(
        functools.partial(_conv_step, problem, chip, tile),
        problem,
        target,
        inputs,
        operands,
        name="bnn_block_conv" if problem.blocks else "bnn_conv",
        shape=sums,
        tile=(*(span.outputs for span in tile.spans), tile.columns),
        steps=len(kernel),
        scratch=[pltpu.VMEM((*pixels, LANES), _tiles.wide_dtype(problem, chip))] * tile.patches,
    )


def _in_step_order(
    problem: Conv, tile: ConvTile, x: jax.Array, planes: int, size: int
) -> jax.Array:
    """The weights' words or parts as [(channel step, tap step), plane, (tap, entry), O].

    An entry is for `size` channels.
    """
    entries, columns = tile.channels // size, x.shape[-1]
    x = x.reshape(problem.window.taps, planes, -1, columns)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % entries), (0, 0)))
    x = x.reshape(len(x) // tile.taps, tile.taps, planes, -1, entries, columns)
    return x.transpose(3, 0, 2, 1, 4, 5).reshape(-1, planes, tile.taps * entries, columns)


def _step_spec(tile: ConvTile, x: jax.Array) -> pl.BlockSpec:
    """A step's share of an array [step, ..., O]."""
    whole = x.shape[1:-1]
    return pl.BlockSpec((None, *whole, tile.columns), lambda *i: (i[-1], *[0] * len(whole), i[-2]))


def _image_spec(problem: Conv, tile: ConvTile, stored: int, patch: int) -> pl.BlockSpec:
    """Blocks that overlap, with all the `stored` words of a pixel or one patch's plain channels."""
    packed = isinstance(problem.lhs, Code)

    def starts(*index: jax.Array) -> tuple[jax.Array | int, ...]:
        corner = [
            pl.multiple_of(_block_start(span, i), span.alignment)
            for span, i in zip(tile.spans, index, strict=False)
        ]
        if packed:
            return (*corner, 0)
        register = _register(tile, _channel_step(problem, tile, index[-1]), patch)
        if patch:  # the last step's second patch may lie wholly past the channels
            register = jnp.minimum(register, (stored - 1) // LANES)
        return (*corner, register * LANES)

    images, down, across = tile.spans
    pixels = (
        pl.Element(images.block),
        pl.Element(down.block),
        pl.Element(across.block, (0, across.overhang)),
    )
    lanes = pl.Element(round_up(stored, LANES) if packed else LANES, (0, -stored % LANES))
    return pl.BlockSpec((*pixels, lanes), starts)


def _first_pixel(span: Span, index: jax.Array) -> jax.Array:
    return jnp.maximum(index * span.hop - (span.margin - span.slack), 0)


def _block_start(span: Span, index: jax.Array) -> jax.Array:
    return jnp.minimum(_first_pixel(span, index), span.last_start)


def _place_in_patch(span: Span, index: jax.Array) -> jax.Array:
    start = _block_start(span, index) if span.slack else 0
    return jnp.maximum(start + span.margin - index * span.hop, 0)


def _channel_step(problem: Conv, tile: ConvTile, k: jax.Array) -> jax.Array:
    return lax.div(k, jnp.int32(problem.window.taps // tile.taps))


def _register(tile: ConvTile, channel_step: jax.Array, patch: int) -> jax.Array:
    """Which 128 of a pixel's channels a patch holds."""
    return channel_step if tile.patches == 1 else channel_step * tile.patches + patch


def _conv_step(
    problem: Conv, chip: _tiles.Chip, tile: ConvTile, k: jax.Array, *refs: Any
) -> jax.Array:
    x_refs, patch_refs = refs[: tile.patches], refs[-tile.patches :]
    kernel_ref, *part_refs = refs[tile.patches : -tile.patches]
    window, rhs, unit = problem.window, problem.rhs, _tiles.unit_dtype(problem, chip)
    channel_step = _channel_step(problem, tile, k)
    first_tap = 0 if tile.taps == window.taps else k * tile.taps - channel_step * window.taps
    index = [pl.program_id(axis) for axis in range(3)]

    @pl.when(first_tap == 0)
    def _() -> None:
        for patch, (x_ref, patch_ref) in enumerate(zip(x_refs, patch_refs, strict=True)):
            first_channel = _register(tile, channel_step, patch) * LANES
            _fill_patch(problem, tile, index, first_channel, x_ref, patch_ref)

    def view(tap: int | jax.Array, patch_ref: Any) -> jax.Array:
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
        if _tiles.bfloat16_terms(problem) == 1 and not problem.blocks:
            pixels = pixels.astype(unit)  # narrow lanes are cheaper to move
        return pixels[:, : tile.channels]

    views = [view(first_tap + i, patch_ref) for i in range(tile.taps) for patch_ref in patch_refs]
    a, b = jnp.concatenate(views, 1), kernel_ref[...]

    def slices(start: int, stop: int) -> tuple[jax.Array, jax.Array]:
        weights = _unpack.weights_in_order(b[:, start // WORD_BITS : stop // WORD_BITS], rhs)
        return a[:, start:stop], weights if problem.blocks else _unpack.for_unit(weights, rhs, unit)

    if problem.blocks:
        return _scaled_step.multiply(problem, chip, a.shape[1], slices, part_refs)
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
        if not span.slack:  # with slack, a block holds nothing but the image
            pixels = jnp.where(below(span.length - _first_pixel(span, i), axis), pixels, pad_value)
    place = (pl.ds(pl.multiple_of(_place_in_patch(s, i), s.alignment), s.block) for s, i in tiles)
    patch_ref[...] = used(pad_value, patch_ref.shape)
    patch_ref[(*place, slice(None))] = used(pixels, shape)

"""2-D convolution: the matmul's inner step, on rows that are gathered from a patch of the image.

XLA pads the image, and unpacks it if it is packed. A TPU stores the last axis in 128 lanes, so a
pixel's few words take more room than its bytes do, and bytes can hold a true zero.

A step covers up to 128 channels of some taps. The patch under the tile is widened to 32-bit lanes
once, because only those can be loaded at any offset and stride. The taps' views of it, side by
side, are the rows.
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

from bnnjax._bits import WORD_BITS, unpack_values
from bnnjax._code import Code
from bnnjax._problem import Conv, Target
from bnnjax.pallas.tpu import _step, _tiles, _unpack
from bnnjax.pallas.tpu._launch import launch
from bnnjax.pallas.tpu._tiles import LANES, ConvTile, count


def conv(problem: Conv, target: Target, operands: Sequence[jax.Array]) -> jax.Array:
    x, kernel, *per_channel = operands
    problem, shape = _tiles.as_2d(problem, x.shape)
    x, chip = x.reshape(shape), _tiles.chip_of(target)
    positions, columns = problem.positions(shape), kernel.shape[-1]
    tile = _tiles.conv_tile(problem, chip, positions, columns)
    assert tile is not None
    patch, tap_steps = tile.patch(problem), problem.window.taps // tile.taps
    hops = tuple(
        n * stride for n, stride in zip(tile[:3], (1, *problem.window.strides), strict=True)
    )
    reach = [
        (count(length, n) - 1) * hop + size
        for length, n, hop, size in zip(positions, tile[:3], hops, patch, strict=True)
    ]
    x, kernel = _image(problem, x, reach), _weights(problem, tile, kernel)

    def patch_start(*index: jax.Array) -> tuple[jax.Array, ...]:
        starts = (i * hop for i, hop in zip(index[:3], hops, strict=True))
        return (*starts, lax.div(index[-1], tap_steps) * LANES)

    x_spec = pl.BlockSpec(tuple(map(pl.Element, (*patch, LANES))), patch_start)
    kernel_spec = pl.BlockSpec(
        (None, *kernel.shape[1:3], tile.columns), lambda *index: (index[-1], 0, 0, index[-2])
    )
    wide = jnp.int32 if _tiles.unit_dtype(problem, chip) == jnp.int8 else jnp.float32
    return launch(
        functools.partial(_conv_step, problem, chip, tile),
        problem,
        target,
        [(x, x_spec), (kernel, kernel_spec)],
        per_channel,
        name="bnn_conv",
        shape=(*positions, columns),
        tile=(*tile[:3], tile.columns),
        steps=len(kernel),
        scratch=[pltpu.VMEM((*patch, LANES), wide)],
    )


def _image(problem: Conv, x: jax.Array, reach: Sequence[int]) -> jax.Array:
    """The padded image's values, cut or filled with zeros to `reach` and to whole lanes."""
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, problem.depth, -1)
    x = problem.window.pad(x.astype(_step.plain_dtype(problem)), problem.pad_value)
    shape = *reach, _tiles.round_up(problem.depth, LANES)
    edges = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, x.dtype.type(0), edges)


def _weights(problem: Conv, tile: ConvTile, kernel: jax.Array) -> jax.Array:
    """The words in the order of the steps: [(channel step, tap step), plane, (tap, word), O]."""
    bits, words, columns = problem.rhs.bits, tile.channels // WORD_BITS, kernel.shape[-1]
    kernel = kernel.reshape(problem.window.taps, bits, -1, columns)
    kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, -kernel.shape[2] % words), (0, 0)))
    kernel = kernel.reshape(len(kernel) // tile.taps, tile.taps, bits, -1, words, columns)
    return kernel.transpose(3, 0, 2, 1, 4, 5).reshape(-1, bits, tile.taps * words, columns)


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
    first_tap = 0 if tile.taps == window.taps else lax.rem(k, window.taps // tile.taps) * tile.taps

    @pl.when(first_tap == 0)
    def widen() -> None:
        patch_ref[...] = x_ref[...].astype(patch_ref.dtype)

    def view(tap: int | jax.Array) -> jax.Array:
        width = window.shape[1]
        static = isinstance(tap, int)
        offsets = divmod(tap, width) if static else (lax.div(tap, width), lax.rem(tap, width))
        rows, columns = (
            pl.ds(offset * gap, length, stride)
            for offset, gap, length, stride in zip(
                offsets, window.dilation, tile[1:3], window.strides, strict=True
            )
        )
        pixels = patch_ref[:, rows, columns, :].reshape(math.prod(tile[:3]), LANES)
        return pixels[:, : tile.channels]

    a = jnp.concatenate([view(first_tap + i) for i in range(tile.taps)], 1)
    b = _unpack.weights_in_order(lax.bitcast_convert_type(kernel_ref[...], jnp.int32), rhs)
    return _step.multiply(problem, a, _unpack.for_unit(b, rhs, unit), _unpack.headroom(rhs))

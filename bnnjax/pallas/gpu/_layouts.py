"""Which thread of a block holds which element.

Lane `4 g + t` of warp `w` feeds the tensor cores two output channels of each slab, and gets back
their sums for the rows `2 t` and `2 t + 1` of every eight. See "Register fragments" in the PTX
manual, which has the same figures for mma and wgmma.

The weights come from registers, so we may say which channels those are. A thread takes neighbours:
with C channels in a tile, the C / 32 that start at `(8 w + g) C / 32`. One load then fetches a word
of each, one store writes a sum of each, and a warp's packed bits are adjacent.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax.pallas.gpu._plan import Ref
from bnnjax.pallas.gpu._tiles import ROW_GROUP

WARPS, LANES = 4, 32
QUAD = 4  # the lanes that share a `g`, and so a column of weights


@functools.cache
def sums_layout(columns: int) -> Any:
    """For [rows, columns]."""
    tiles = (ROW_GROUP, columns), (2, columns // WARPS), (columns // LANES,)
    return _layout(tiles, warps=(-4,), lanes=(-2, -5))


@functools.cache
def words_layout(columns: int) -> Any:
    """For [words, columns]. Lane `t` of a quad holds word `t` of every four."""
    tiles = (QUAD, columns), (columns // WARPS,), (columns // LANES,)
    return _layout(tiles, warps=(-3,), lanes=(-2, -4))


@functools.cache
def rows_layout(warps: int) -> Any:
    """For packed activations [rows, words], dealt out to `warps` warps. Lanes hold (g, t)."""
    tiles = (warps * ROW_GROUP, QUAD), (ROW_GROUP, QUAD), (1,)
    repeats = [plgpu.Replicated(WARPS // warps)] * (warps < WARPS)
    return _layout(tiles, warps=(*repeats, -5), lanes=(-3, -2))


def _layout(tiles: Any, warps: tuple[Any, ...], lanes: tuple[int, ...]) -> Any:
    full = mgpu.TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False)
    short = full.canonicalize()
    return plgpu.Layout.TILED(short.tiling, short.warp_dims, short.lane_dims, short.vector_dim)


def load(ref: Ref, layout: Any) -> jax.Array:
    """Skips Mosaic's search for a conflict-free order, since the margins avoid bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)


def load_along(axis: int, ref: Ref, layout: Any) -> jax.Array:
    """A vector that `spread` can broadcast."""
    return load(ref, layout.reduce(1 - axis))


def spread(vector: jax.Array, shape: Sequence[int], axis: int, layout: Any) -> jax.Array:
    """Broadcasts a vector that runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def indices(shape: Sequence[int], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def zeros(shape: Sequence[int], dtype: Any, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), layout)


def zero_sums(rows: int, columns: int, dtype: Any) -> jax.Array:
    return zeros((rows, columns), dtype, sums_layout(columns))


def merge_planes(sums: jax.Array, weights: Sequence[int]) -> jax.Array:
    """The weighted sum of the activation planes, which lie one below the other in `sums`."""
    rows = len(sums) // len(weights)
    first, *rest = (w * sums[i * rows : (i + 1) * rows] for i, w in enumerate(weights))
    return sum(rest, first)

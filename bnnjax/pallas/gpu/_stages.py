"""The end of the kernel: corrections, the output stage and the store.

A block's sums are [columns, rows], and the result is row-major. They are transposed through shared
memory, which the pipeline no longer uses by then.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import WORD_BITS, word_count
from bnnjax._core._stages import Threshold
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.gpu._fragments import indices, spread, swizzled
from bnnjax.pallas.gpu._plan import Block, Plan, Ref, Vectors
from bnnjax.pallas.gpu._tiles import ROW_GROUP

_SWIZZLE = 128
_TILE_WORDS = 4  # the least that the copy engine stores in a row; one slab fills only two
_LANES = 32
_WARPS = 4


def result_type(plan: Plan) -> jax.ShapeDtypeStruct:
    """The result, padded to the units that the copy engine can store."""
    tiles, dtype = plan.tiles, plan.stored_dtype
    if isinstance(plan.problem.stage, Threshold):
        rows, width = plan.rows, ceil_div(plan.columns, tiles.columns) * _TILE_WORDS
    else:
        rows = round_up(plan.rows, ROW_GROUP)
        width = round_up(plan.columns, _SWIZZLE // dtype.itemsize)
    return jax.ShapeDtypeStruct((rows, plan.positions * tiles.splits, width), dtype)


def trim(plan: Plan, result: jax.Array) -> jax.Array:
    """Removes the padding of `result_type`."""
    if not isinstance(plan.problem.stage, Threshold):
        return result[: plan.rows, :, : plan.columns]
    by_tile = result.reshape(*result.shape[:2], -1, _TILE_WORDS)
    words = by_tile[..., : plan.tiles.columns // WORD_BITS].reshape(*result.shape[:2], -1)
    return words[..., : word_count(plan.columns)]


def store(plan: Plan, block: Block, dots: jax.Array, vectors: Vectors, result: Ref) -> None:
    tiles = plan.tiles
    rows = pl.ds(block.row_tile * tiles.rows, tiles.rows)
    columns = pl.ds(block.column_tile * tiles.columns, tiles.columns)

    def along(axis: int, ref: Ref) -> jax.Array:
        vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
        return spread(vector, (tiles.columns, tiles.rows), axis, plgpu.Layout.WGMMA)

    sums = dots * plan.method.lhs_affine[0]
    if vectors.row_terms is not None:
        sums += along(1, vectors.row_terms.at[block.position, rows])
    if vectors.column_terms is not None:
        position = block.position if vectors.column_terms.shape[0] > 1 else 0
        sums += along(0, vectors.column_terms.at[position, columns])
    of_stage = [along(0, vector.at[columns]) for vector in vectors.of_stage]
    values = plan.problem.stage.elementwise(sums, *of_stage)

    position = block.position * tiles.splits + block.split
    if isinstance(plan.problem.stage, Threshold):
        target = result.at[rows, position, pl.ds(block.column_tile * _TILE_WORDS, _TILE_WORDS)]
        real_columns = plan.columns - block.column_tile * tiles.columns
        _store_bits(values, real_columns, target)
    else:
        _store_values(values.astype(result.dtype), result.at[rows, position, columns])


def _store_values(values: jax.Array, target: Ref) -> None:
    def through(tile: Ref) -> None:
        tile.transpose((1, 0))[...] = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
        _copy_out(tile, target)

    transforms = swizzled(_SWIZZLE, target.dtype)
    pl.run_scoped(through, plgpu.SMEM(target.shape, target.dtype, transforms=transforms))


def _store_bits(bits: jax.Array, real_columns: jax.Array, target: Ref) -> None:
    """The 32 bits of a word lie in 16 threads of two warps. Each row's go to one thread."""
    (columns, rows), shape = bits.shape, target.shape
    column = indices((columns, rows), 0, plgpu.Layout.WGMMA)
    place = jnp.where(column < real_columns, 1 << (column & (WORD_BITS - 1)), 0)
    reading, writing = _thread_per_row(rows)

    def through(tile: Ref, packed_tile: Ref) -> None:
        tile[:, :rows] = jnp.where(bits, place, 0)
        placed = plgpu.load(tile.at[:, :rows], layout=reading, optimized=False)
        index = indices(shape, 1, writing)
        packed = plgpu.layout_cast(jnp.zeros(shape, jnp.int32), writing)
        for i in range(columns // WORD_BITS):
            word = placed[i * WORD_BITS : (i + 1) * WORD_BITS].sum(0, dtype=jnp.int32)
            packed = lax.select(index == i, spread(word, shape, 0, writing), packed)
        packed_tile[...] = lax.bitcast_convert_type(packed, jnp.uint32)
        _copy_out(packed_tile, target)

    # The margin puts the four columns that half a warp writes at once in different banks.
    tile_type = plgpu.SMEM((columns, rows | 8), jnp.int32)
    pl.run_scoped(through, tile_type, plgpu.SMEM(shape, jnp.uint32))


def _copy_out(tile: Ref, target: Ref) -> None:
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, target)
    plgpu.wait_smem_to_gmem(0)


def _thread_per_row(rows: int) -> tuple[Any, Any]:
    """Layouts for [columns, rows] and [rows, words]. Spare threads repeat the others' work."""
    lanes = min(rows, _LANES)

    def layout(tiles: Any, warp_dim: int, lane_dim: int) -> Any:
        spare_warps, spare_lanes = _WARPS * lanes // rows, _LANES // lanes
        full = mgpu.TiledLayout(
            plgpu.Tiling(tiles),
            (*[plgpu.Replicated(spare_warps)] * (spare_warps > 1), warp_dim),
            (*[plgpu.Replicated(spare_lanes)] * (spare_lanes > 1), lane_dim),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(full.tiling, full.warp_dims, full.lane_dims, full.vector_dim)

    reading = layout(((1, rows), (lanes,), (1,)), -3, -2)
    return reading, layout(((rows, _TILE_WORDS), (lanes, _TILE_WORDS)), -4, -2)

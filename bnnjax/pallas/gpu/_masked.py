"""The epilogue's loads and stores in global memory, which leave out what lies beyond an array.

Pallas has no masks for them, so this builds MLIR. The interpreter's twin writes whole tiles into a
padded result.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from bnnjax._core._bits import WORD_BITS, pack_plane, word_count
from bnnjax.pallas._shared import round_up
from bnnjax.pallas.gpu import _threads
from bnnjax.pallas.gpu._layouts import LANES, QUAD, WARPS, load, sums_layout
from bnnjax.pallas.gpu._plan import Block, Plan, Ref
from bnnjax.pallas.gpu._registers import elements, inline, read_only, vectors
from bnnjax.pallas.gpu._threads import Scalar
from bnnjax.pallas.gpu._tiles import ROW_GROUP

_QUADS = LANES // QUAD


def result_type(plan: Plan) -> jax.ShapeDtypeStruct:
    tiles, rows, width = plan.tiles, plan.rows, plan.columns
    if plan.interpret:
        rows, width = round_up(rows, tiles.rows), round_up(width, tiles.columns)
    elif plan.packs_bits:
        width = word_count(width)
    return jax.ShapeDtypeStruct((rows, plan.positions * tiles.splits, width), plan.stored_dtype)


def trim(plan: Plan, result: jax.Array) -> jax.Array:
    """In the interpreter, packs any bits and cuts the padding off the result."""
    if not plan.interpret:
        return result
    result = pack_plane(result, -1) if plan.packs_bits else result
    return result[
        ..., : plan.rows, :, : word_count(plan.columns) if plan.packs_bits else plan.columns
    ]


def load_columns(plan: Plan, block: Block, vector: Ref) -> jax.Array:
    """The block's entries of a vector [N]. Beyond its end, the last one repeats."""
    width, layout = plan.tiles.columns, sums_layout(plan.tiles.columns).reduce(0)
    start, own = block.column_tile * width, width // LANES
    if plan.columns % width == 0:
        return load(vector.at[pl.ds(start, width)], layout)
    if plan.interpret:
        return vector[...].take(start + jnp.arange(width), mode="clip")

    def gather(vector: ir.Value, start: Scalar) -> np.ndarray:
        first, kind = start + (_threads.index() >> 2) * own, vector.type.element_type
        columns = ((first + i).min(_threads.constant(plan.columns - 1)) for i in range(own))
        addresses = (_threads.pointer(vector, [i], [mgpu.utils.bytewidth(kind)]) for i in columns)
        return vectors(np.fromiter((llvm.load(kind, at) for at in addresses), object)[None])

    arguments = read_only(), *_threads.scalars([start])
    return inline(gather, arguments, (width,), vector.dtype, layout)(vector, start)


def store(plan: Plan, block: Block, values: jax.Array, result: Ref) -> None:
    """Writes the block's `values` [rows, columns] into the result."""
    tiles = plan.tiles
    row, position, column = corner = (
        block.row_tile * tiles.rows,
        block.position * tiles.splits + block.split,
        block.column_tile * tiles.columns,
    )
    if plan.interpret:
        tile = result.at[pl.ds(row, tiles.rows), position, pl.ds(column, tiles.columns)]
        tile[...] = values.astype(result.dtype)
        return

    arguments = sums_layout(tiles.columns), plgpu.RefType(), *_threads.scalars(corner)

    @plgpu.inline_mgpu(arg_types=arguments)
    def write(_: Any, values: Any, result: ir.Value, *corner: Scalar) -> None:
        (_write_bits if plan.packs_bits else _write_values)(values, result, corner)

    write(values, result, *corner)


def _write_values(values: Any, result: ir.Value, corner: Sequence[Scalar]) -> None:
    """A warp writes adjacent columns of four rows at once."""
    shape, itemsize = result.type.shape, mgpu.utils.bytewidth(values.mlir_dtype)
    own, strides = values.shape[1] // LANES, _threads.strides(shape, itemsize)
    quad, t = _threads.unravel(_threads.index(), (WARPS * _QUADS, QUAD))
    row, position, column = corner[0] + t * 2, corner[1], corner[2] + quad * own
    start = _threads.pointer(result, (row, position, column), strides)
    # A thread's columns go out together, unless odd lengths break their alignment.
    pieces = elements(values) if shape[2] % own else values.registers.reshape(-1, 1)
    for (register, right), piece in np.ndenumerate(pieces):
        down = _row_of(register)
        with _threads.only_if((row < shape[0] - down) & (column < shape[2] - right)):
            address = _threads.moved(start, down * strides[0] + right * itemsize)
            llvm.store(piece, address, alignment=mgpu.utils.bytewidth(piece.type))


def _write_bits(bits: Any, result: ir.Value, corner: Sequence[Scalar]) -> None:
    """A warp's bits of one row are a word, or half a word for one slab.

    Each thread joins its bits of eight rows. After a transposition across the eight quads, it has
    all the warp's bits of one of those rows.
    """
    rows, positions, words = result.type.shape
    own = bits.shape[1] // LANES
    piece = ir.IntegerType.get_signless(_QUADS * own)
    per_word = WORD_BITS // piece.width
    strides = _threads.strides((rows, positions, words * per_word), piece.width // 8)
    warp, g, t = _threads.unravel(_threads.index(), (WARPS, _QUADS, QUAD))
    own_row = (g >> 1) * ROW_GROUP + (g & 1) + t * 2
    row, column = corner[0] + own_row, (corner[2] >> (piece.width - 1).bit_length()) + warp
    start = _threads.pointer(result, (row, corner[1], column), strides)
    by_row = elements(bits)
    for first in range(0, len(by_row), _QUADS):
        joined = _joined(by_row[first : first + _QUADS].ravel())
        word, down = _threads.value(_transposed(joined, own, g)), _row_of(first)
        limits = bits.shape[0] - down, rows - down, words * per_word
        with _threads.only_if(_threads.all_below((own_row, row, column), limits)):
            word = word if per_word == 1 else arith.trunci(piece, word)
            llvm.store(word, _threads.moved(start, down * strides[0]))


def _row_of(register: int) -> int:
    """How far below its first row a thread's register of sums lies."""
    return register // 2 * ROW_GROUP + register % 2


def _joined(bits: np.ndarray) -> Scalar:
    wide = (arith.extui(ir.IntegerType.get_signless(WORD_BITS), bit) for bit in bits)
    placed = (_unsigned(bit) << place for place, bit in enumerate(wide))
    return functools.reduce(operator.or_, placed)


def _transposed(fields: Scalar, width: int, g: Scalar) -> Scalar:
    """Field `i` of quad `g` changes places with field `g` of quad `i`, in three exchanges."""
    for distance in (1, 2, 4):
        shift = width * distance
        lower = (2 ** (width * _QUADS) - 1) // (2**shift + 1)  # fields whose index lacks this bit
        theirs = _unsigned(mgpu.utils.shfl_bfly(_threads.value(fields), QUAD * distance))
        fields = ((g & distance) == 0).select(
            fields & lower | (theirs & lower) << shift,
            (fields >> shift & lower) << shift | theirs >> shift & lower,
        )
    return fields


def _unsigned(word: ir.Value) -> Scalar:
    return mgpu.FragmentedArray.splat(word, (), is_signed=False)

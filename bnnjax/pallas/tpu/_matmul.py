"""Matmul with weights that stay packed until they are in VMEM.

The kernels read the weights as [bits, W, N]: words down the sublanes, columns across the lanes.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from bnnjax._core import _arithmetic
from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Operands, Product, Target
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.tpu import _parts, _scaled_step, _step, _tiles, _unpack
from bnnjax.pallas.tpu._launch import launch
from bnnjax.pallas.tpu._tiles import LANES, SUBLANES, MatmulTile

# The columns whose popcounts are finished together: more would not stay in registers.
_STRIP = 2 * LANES


def matmul(problem: Product, target: Target, operands: Operands) -> jax.Array:
    a, b = operands["lhs"], operands["rhs"]
    problem, parts = _parts.for_kernel(problem, operands)
    rows, columns, chip = a.shape[0], b.shape[1], _tiles.chip_of(target)
    tile = _tiles.matmul_tile(problem, chip, rows, columns)
    words, steps = tile.depth // WORD_BITS, ceil_div(problem.depth, tile.depth)
    b = b.reshape(problem.rhs.bits, -1, columns)
    b_spec = pl.BlockSpec((len(b), words, tile.columns), lambda i, j, k: (0, k, j))

    if isinstance(problem.lhs, Code):
        # [step, plane, M, word], so that a step's words need not fill whole registers.
        a = a.reshape(rows, problem.lhs.bits, -1)
        a = jnp.pad(a, ((0, 0), (0, 0), (0, steps * words - a.shape[2])))
        a = a.reshape(rows, -1, steps, words).transpose(2, 1, 0, 3)
        block = None, problem.lhs.bits, tile.rows, LANES
        a_spec = pl.BlockSpec(block, lambda i, j, k: (k, 0, i, 0))
    else:
        a = a.astype(_tiles.plain_dtype(problem))
        a_spec = pl.BlockSpec((tile.rows, tile.depth), lambda i, j, k: (i, k))

    inputs = [(a, a_spec), (b, b_spec)]
    for name, part in parts.items():
        by_step = _weights_part if _tiles.is_of_weights(name) else _activations_part
        inputs.append(by_step(problem, tile, steps, part))

    if problem.blocks:
        name, step = "bnn_block_matmul", functools.partial(_block_step, problem, chip)
    elif _tiles.popcounts_win(problem, rows):
        name, step = "bnn_popcount_matmul", functools.partial(_popcount_step, problem, rows)
    else:
        name, step = "bnn_matmul", functools.partial(_unpacking_step, problem, chip)
    return launch(
        step,
        problem,
        target,
        inputs,
        operands,
        name=name,
        shape=(rows, columns),
        tile=(tile.rows, tile.columns),
        steps=steps,
    )


def _weights_part(
    problem: Product, tile: MatmulTile, steps: int, part: jax.Array
) -> tuple[jax.Array, pl.BlockSpec]:
    """A part of the weights, and its spec. It is copied only if steps would split a register."""
    assert problem.blocks is not None
    if len(part) == 1:
        return part, pl.BlockSpec((1, tile.columns), lambda i, j, k: (0, j))
    count, register = tile.depth // problem.blocks.rhs_size, SUBLANES * 4 // part.dtype.itemsize
    if steps == 1 or count % register == 0:
        return part, pl.BlockSpec((round_up(count, register), tile.columns), lambda i, j, k: (k, j))
    part = jnp.pad(part, ((0, steps * count - len(part)), (0, 0))).reshape(steps, count, -1)
    return part, pl.BlockSpec((None, count, tile.columns), lambda i, j, k: (k, 0, j))


def _activations_part(
    problem: Product, tile: MatmulTile, steps: int, part: jax.Array
) -> tuple[jax.Array, pl.BlockSpec]:
    """[step, M, run], with zeros past the end of K."""
    assert problem.blocks is not None
    runs = tile.depth // problem.blocks.size
    part = jnp.pad(part, ((0, 0), (0, steps * runs - part.shape[1])))
    part = part.reshape(-1, steps, runs).swapaxes(0, 1)
    return part, pl.BlockSpec((None, tile.rows, runs), lambda i, j, k: (k, i, 0))


def _block_step(
    problem: Product, chip: _tiles.Chip, k: jax.Array, a_ref: Any, b_ref: Any, *part_refs: Any
) -> jax.Array:
    lhs, a, b = problem.lhs, a_ref[...], b_ref[...]
    depth = WORD_BITS * b.shape[1]

    def rows(start: int) -> jax.Array:
        if isinstance(lhs, Code):
            return _unpack.packed_by_halves(a, lhs, start)
        return _unpack.plain_by_halves(a[:, start : start + LANES])

    def slices(start: int, stop: int) -> tuple[jax.Array, jax.Array]:
        halves, wide = range(start, stop, LANES), _tiles.wide_dtype(problem, chip)
        return (
            jnp.concatenate([rows(half).astype(wide) for half in halves], 1),
            jnp.concatenate([_unpack.weights_by_halves(b, problem.rhs, half) for half in halves]),
        )

    used = problem.depth - k * depth if problem.depth % depth else None
    depth = min(depth, round_up(problem.depth, LANES))
    return _scaled_step.multiply(
        problem, chip, depth, slices, part_refs, _unpack.element_by_halves, used
    )


def _unpacking_step(
    problem: Product, chip: _tiles.Chip, k: jax.Array, a_ref: Any, b_ref: Any
) -> jax.Array:
    """On the matrix unit. Past the end of K the activations are 0, and any weights will do."""
    lhs, rhs, unit = problem.lhs, problem.rhs, _tiles.unit_dtype(problem, chip)
    a, b = a_ref[...], b_ref[...]
    depth = WORD_BITS * b.shape[1]
    ragged = problem.depth % depth

    def slices(start: int, stop: int) -> tuple[jax.Array, jax.Array]:
        if isinstance(lhs, Code):
            rows = _unpack.for_unit(_unpack.packed_interleaved(a, lhs, start, stop), lhs, unit)
        else:
            rows = _unpack.plain_interleaved(a[:, start:stop])
        if 0 < ragged < stop:
            rows = _unpack.zero_from(rows, problem.depth - k * depth - start)
        columns = _unpack.weights_interleaved(b[:, start // WORD_BITS : stop // WORD_BITS], rhs)
        return rows, _unpack.for_unit(columns, rhs, unit)

    headroom = _unpack.headroom(rhs) + (_unpack.headroom(lhs) if isinstance(lhs, Code) else 0)
    return _step.multiply(problem, unit, depth, slices, headroom)


def _popcount_step(problem: Product, rows: int, k: jax.Array, a_ref: Any, b_ref: Any) -> jax.Array:
    """On the vector unit: each row's words stand in a column, and meet every column of weights."""
    lhs, rhs = problem.lhs, problem.rhs
    assert isinstance(lhs, Code)
    b = _unpack.signed(b_ref[...])
    _, words, columns = b.shape
    depth = WORD_BITS * words
    terms = jnp.minimum(problem.depth - k * depth, depth)
    if problem.depth % depth:
        # Clears the words past the end of K, and the unused bits of the last one.
        used = terms - WORD_BITS * lax.broadcasted_iota(jnp.int32, b.shape, 1)
        last_word = (1 << problem.depth % WORD_BITS) - 1
        b &= jnp.where(used >= WORD_BITS, -1, jnp.where(used > 0, last_word, 0))
    a = _unpack.signed(a_ref[0]).T[:words]
    strip = min(columns, _STRIP)
    spread_rows = [jnp.broadcast_to(a[:, m : m + 1], (words, strip)) for m in range(rows)]

    def ones(bits: jax.Array) -> jax.Array:
        return _arithmetic.popcount(bits).sum(0, keepdims=True)

    def weighted(planes: Iterable[jax.Array]) -> jax.Array:
        return _step.add(w * ones(p) for w, p in zip(rhs.plane_weights, planes, strict=True))

    def for_each_row(count: Callable[[jax.Array], jax.Array]) -> jax.Array:
        counts = [count(row) for row in spread_rows]
        return jnp.concatenate(counts + counts[-1:] * (SUBLANES - rows))

    def sums(planes: list[jax.Array]) -> jax.Array:
        if lhs == rhs == BINARY:
            return terms - 2 * for_each_row(lambda row: ones(row ^ planes[0]))
        dots = for_each_row(lambda row: weighted(row & plane for plane in planes))
        forms = (lhs.plane_weights[0], lhs.offset), (1, rhs.offset)
        return _arithmetic.expand_product(dots, for_each_row(ones), weighted(planes), terms, *forms)

    return jnp.concatenate([sums(list(part)) for part in jnp.split(b, columns // strip, 2)], 1)

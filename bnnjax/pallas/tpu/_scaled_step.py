"""The inner step with block scales: the sums of each run are kept apart until they are scaled.

The matrix unit sums over its whole depth, a slice of 128 or 256 elements, and a run may be shorter.
So the activations go in once for each run of the slice, as more rows, with zeros outside that run.
The weights are loaded once, and each band of rows that comes out holds one run's sums.

For a run of activations a and weights w, with scales s and t, zero points y and z, and offset o:

    sum s (a - y) (t (w - z) + o) = s (t (a.w - y sum(w) - z A) + o A),  where A = sum(a - y)

`sum(w)` is the product with one more row, of ones. For integers, all that t multiplies is exact.
For floats `a.w - z A` would cancel leading digits, so z comes off the weights before the product.

Many rows of floats take a second method, which needs no copies of the rows: the weights of a slice
are scaled in registers, and go in as bfloat16 terms like the activations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._problem import Product
from bnnjax.pallas._shared import bfloat16_parts, round_up
from bnnjax.pallas.tpu import _parts, _step, _tiles, _unpack
from bnnjax.pallas.tpu._tiles import SUBLANES

# Maps positions in a slice to the elements that they hold, in NumPy or in a kernel.
Order = Callable[[Any], Any]


class _Slice(NamedTuple):
    a: jax.Array  # [M, depth] in 32-bit lanes, and 0 past the end of K
    b: jax.Array  # [depth, N] as `_unpack` leaves it
    start: int  # in the step
    order: Order
    run: jax.Array  # [1, depth]: the run of the slice that each position is in, or -1 past the end


def multiply(
    problem: Product,
    chip: _tiles.Chip,
    depth: int,
    slices: _step.Slices,
    part_refs: Sequence[Any],
    order: Order = lambda position: position,
    used: jax.Array | None = None,
) -> jax.Array:
    """The scaled sums of a step, in float32. Only its first `used` elements count.

    `slices` makes the activations' values in 32-bit lanes, and the weights' unpacked bytes.
    """
    assert problem.blocks is not None
    size, parts = problem.blocks.size, _parts.load(problem, part_refs, used)

    def scaled_sums(start: int, stop: int) -> jax.Array:
        a, b = slices(start, stop)
        element = order(lax.broadcasted_iota(jnp.int32, (1, stop - start), 1))
        run = element >> (size.bit_length() - 1)
        if used is not None:
            run = jnp.where(element < used - start, run, -1)
            a = _only(a, run >= 0)
        piece = _Slice(a, b, start, order, run)
        if problem.lhs_code:
            return _integer_runs(problem, _tiles.unit_dtype(problem, chip), piece, parts)
        if _tiles.scales_weights(problem, chip, len(a)):
            return _scaled_weights(problem, piece, parts)
        return _float_runs(problem, piece, parts)

    pieces = _step.pieces(0, depth, _tiles.slice_depth(problem, chip))
    return _step.add(scaled_sums(*piece) for piece in pieces) * 2.0 ** -_unpack.headroom(
        problem.rhs
    )


def _integer_runs(
    problem: Product, unit: np.dtype, piece: _Slice, parts: _parts.Parts
) -> jax.Array:
    bands = _bands(problem, piece)
    rows, count, centred = len(piece.a), len(bands), "lhs_zero_point" in parts
    ones = []
    if centred:
        run = lax.broadcasted_iota(jnp.int32, (round_up(count, SUBLANES), piece.a.shape[1]), 0)
        ones = [jnp.where(run == piece.run, 1, 0).astype(piece.a.dtype)]
    stacked = jnp.concatenate([*bands.values(), *ones]).astype(unit)
    # float32 holds a.w and z A, and rounds their difference once. Three terms need int32.
    dots = _step.dot(stacked, _unpack.for_unit(piece.b, problem.rhs, unit))
    dots = dots.astype(jnp.int32 if centred else jnp.float32)

    def scaled(run: int, first: int) -> jax.Array:
        sums, a = dots[run * rows : (run + 1) * rows], bands[first]
        if centred:
            zero_point, row = parts.of_rows("lhs_zero_point", first), count * rows + run
            sums -= zero_point * dots[row : row + 1]
            a = _only(a - zero_point.astype(a.dtype), piece.run == run)
        if "rhs_zero_point" in parts:
            zero_point = parts.of_columns("rhs_zero_point", first).astype(sums.dtype)
            sums -= zero_point * _row_sums(a).astype(sums.dtype)
        return _scaled(sums.astype(jnp.float32), a, parts, first)

    return _step.add(scaled(run, first) for run, first in enumerate(bands))


def _float_runs(problem: Product, piece: _Slice, parts: _parts.Parts) -> jax.Array:
    bands, terms = _bands(problem, piece), _tiles.bfloat16_terms(problem)
    stacked = jnp.concatenate(bfloat16_parts(jnp.concatenate(list(bands.values())), terms))
    dots = _step.dot(stacked, _centred_weights(problem, piece, parts).astype(jnp.bfloat16))
    by_run = jnp.split(_step.add(reversed(jnp.split(dots, terms))), len(bands))
    return _step.add(
        _scaled(sums, a, parts, first)
        for sums, (first, a) in zip(by_run, bands.items(), strict=True)
    )


def _scaled_weights(problem: Product, piece: _Slice, parts: _parts.Parts) -> jax.Array:
    """Term i of the activations meets term j of the weights if i + j < 3.

    What that leaves out is less than `2 ** -21` of a product.
    """
    weights = _centred_weights(problem, piece, parts) * _spread(piece, parts, "rhs_scale")
    if "rhs_offset" in parts:
        weights += _spread(piece, parts, "rhs_offset")
    terms = _tiles.bfloat16_terms(problem)
    # A weight's later terms may be 0, which would turn an infinity into NaN.
    finite = _only(piece.a, abs(piece.a) < np.inf)
    sums: list[jax.Array] = []
    for j, b in enumerate(bfloat16_parts(weights, parts.weight_terms)):
        a = bfloat16_parts(finite if j else piece.a, terms)[: 3 - j]
        sums += jnp.split(_step.dot(jnp.concatenate(a), b), len(a))
    return _step.add(reversed(sums))


def _bands(problem: Product, piece: _Slice) -> dict[int, jax.Array]:
    """The activations with zeros outside a run, by the first element of that run in the step."""
    assert problem.blocks is not None
    firsts = range(piece.start, piece.start + len(piece.b), problem.blocks.size)
    if len(firsts) == 1:
        return {piece.start: piece.a}
    return {first: _only(piece.a, piece.run == run) for run, first in enumerate(firsts)}


def _scaled(sums: jax.Array, a: jax.Array, parts: _parts.Parts, first: int) -> jax.Array:
    """What a run adds to the result, given the sums and the activations less their zero points."""
    sums *= parts.of_columns("rhs_scale", first)
    if "rhs_offset" in parts:
        sums += parts.of_columns("rhs_offset", first) * _row_sums(a)
    return sums * parts.of_rows("lhs_scale", first) if "lhs_scale" in parts else sums


def _centred_weights(problem: Product, piece: _Slice, parts: _parts.Parts) -> jax.Array:
    weights = _unpack.for_unit(piece.b, problem.rhs, np.dtype(np.float32))
    if "rhs_zero_point" in parts:
        weights -= _spread(piece, parts, "rhs_zero_point")
    return weights


def _spread(piece: _Slice, parts: _parts.Parts, name: str) -> jax.Array:
    """A part of the weights at each position of the slice. Equal registers are built once."""
    shape = SUBLANES, piece.b.shape[1]
    sublane = lax.broadcasted_iota(jnp.int32, shape, 0)

    @functools.cache
    def register(*firsts: int) -> jax.Array:
        values = jnp.broadcast_to(parts.of_columns(name, firsts[0]), shape)
        for i in range(1, SUBLANES):
            if firsts[i] != firsts[i - 1]:
                values = jnp.where(sublane >= i, parts.of_columns(name, firsts[i]), values)
        return values

    elements = piece.start + piece.order(np.arange(len(piece.b)))
    firsts = elements - elements % parts.blocks.rhs_size
    return jnp.concatenate([register(*eight) for eight in firsts.reshape(-1, SUBLANES).tolist()])


def _row_sums(a: jax.Array) -> jax.Array:
    return a.astype(jnp.float32).sum(1, keepdims=True)


def _only(a: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept, a, a.dtype.type(0))

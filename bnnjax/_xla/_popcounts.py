"""Narrow packed operands, multiplied plane by plane."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core import _arithmetic
from bnnjax._core._bits import clear_unused, split_planes
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Conv, Product, Target

# Words per pass over the [M, N] sums. Unrolled, XLA fuses them into one vectorized loop; given a
# reduction over K instead, it builds an [M, N, K / 32] array and is ten times slower than float32.
_UNROLL = 32
# Up to this many rows of activation planes, unpacking the weights costs more than popcounts do.
_FEW_ROWS = 8


def are_faster(problem: Product, target: Target, lhs: jax.Array) -> bool:
    """Whether popcounts can run this product, and would beat unpacking it."""
    if not isinstance(problem.lhs, Code) or (isinstance(problem, Conv) and problem.groups > 1):
        return False
    plane_pairs = problem.lhs.bits * problem.rhs.bits
    if target.platform == "cpu" and plane_pairs <= 2:
        return True
    rows = lhs.size // lhs.shape[-1]
    return isinstance(rows, int) and rows * problem.lhs.bits <= _FEW_ROWS and plane_pairs <= 4


def sums(problem: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    lhs, rhs = clear_unused(lhs, problem.depth, -1), clear_unused(rhs, problem.depth, -2)
    return _conv(problem, lhs, rhs) if isinstance(problem, Conv) else _matmul(problem, lhs, rhs)


def _matmul(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    """For words a [M, bits * W] and b [bits * W, N]. Unused bits are 0 on both sides."""
    lhs, rhs = problem.lhs, problem.rhs
    assert isinstance(lhs, Code)
    if lhs == rhs == BINARY:
        return problem.terms - 2 * _count(lax.bitwise_xor, a, b)
    first, *rest = (
        a_weight * b_weight * _count(lax.bitwise_and, a_plane, b_plane)
        for (a_weight, a_plane), (b_weight, b_plane) in itertools.product(
            zip(lhs.plane_weights, split_planes(a, lhs.bits, 1), strict=True),
            zip(rhs.plane_weights, split_planes(b, rhs.bits, 0), strict=True),
        )
    )
    row_sums, column_sums = _arithmetic.plane_sums(a, lhs, 1), _arithmetic.plane_sums(b, rhs, 0)
    return _arithmetic.expand_product(
        sum(rest, first), row_sums, column_sums, problem.terms, (1, lhs.offset), (1, rhs.offset)
    )


def _count(combine: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """`sum(popcount(combine(a[m, k], b[k, n])) for k)`, holding nothing larger than [M, N]."""
    shape = a.shape[0], b.shape[1]

    def add_words(total: jax.Array, start: int | jax.Array, count: int) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(a, start, count, axis=1)
        columns = lax.dynamic_slice_in_dim(b, start, count, axis=0)
        for k in range(count):
            total += _arithmetic.popcount(combine(rows[:, k : k + 1], columns[k : k + 1]))
        return total

    passes, leftover = divmod(a.shape[1] - 1, _UNROLL)
    total = add_words(jnp.zeros(shape, jnp.int32), passes * _UNROLL, leftover + 1)
    if passes:
        total = lax.fori_loop(0, passes, lambda i, t: add_words(t, i * _UNROLL, _UNROLL), total)
    return total


def _conv(problem: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A matmul whose rows are the words under the window, still packed: [plane, tap, word]."""
    lhs, window = problem.lhs, problem.window
    assert isinstance(lhs, Code)
    planes = split_planes(x, lhs.bits, -1)
    rows = jnp.concatenate([lax.collapse(window.patches(plane), -2) for plane in planes], -1)
    columns = jnp.stack(split_planes(kernel, problem.rhs.bits, -2)).reshape(-1, kernel.shape[-1])
    # Without the barrier XLA fuses the gather into the product, and repeats it for every column.
    flat_rows = lax.optimization_barrier(rows.reshape(-1, rows.shape[-1]))
    total = _matmul(problem, flat_rows, columns).reshape(*rows.shape[:-1], -1)
    if window.is_padded and problem.pad_value != lhs.offset:
        total += _arithmetic.padding_correction(problem, x.shape[1:-1], kernel, lhs.offset)
    return total

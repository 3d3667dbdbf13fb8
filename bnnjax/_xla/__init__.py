"""The `"xla"` back end: plain jnp, for every call on every platform.

Narrow operands are multiplied plane by plane with popcounts. The rest is unpacked into a dot.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core import _arithmetic
from bnnjax._core._bits import pack_signs, split_planes, unpack_values
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Backend, Binarize, Conv, Problem, Product, Target

# Words per pass over the [M, N] sums. Unrolled, XLA fuses them into one vectorized loop; given a
# reduction over K instead, it builds an [M, N, K / 32] array and is ten times slower than float32.
_UNROLL = 32
# Up to this many rows of activation planes, unpacking the weights costs more than popcounts do.
_FEW_ROWS = 8


def _compute(problem: Problem, target: Target, operands: Sequence[jax.Array]) -> jax.Array:
    if isinstance(problem, Binarize):
        return pack_signs(operands[0], problem.axis)
    lhs, rhs, *per_channel = operands
    popcounts = _popcounts_win(problem, target, lhs)
    if isinstance(problem, Conv):
        sums = (_popcount_conv if popcounts else _unpacked_conv)(problem, lhs, rhs)
    else:
        sums = (_popcount_matmul if popcounts else _unpacked_matmul)(problem, lhs, rhs)
    return _arithmetic.output_stage(problem, sums, *per_channel)


BACKEND = Backend(refusal=lambda *_: None, compute=_compute)


def _popcounts_win(problem: Product, target: Target, lhs: jax.Array) -> bool:
    if not isinstance(problem.lhs, Code) or (isinstance(problem, Conv) and problem.groups > 1):
        return False
    plane_pairs = problem.lhs.bits * problem.rhs.bits
    if target.platform == "cpu" and plane_pairs <= 2:
        return True
    rows = lhs.size // lhs.shape[-1]
    return isinstance(rows, int) and rows * problem.lhs.bits <= _FEW_ROWS and plane_pairs <= 4


def _popcount_matmul(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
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


def _popcount_conv(problem: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A matmul whose rows are the words under the window, still packed: [plane, tap, word]."""
    lhs, window = problem.lhs, problem.window
    assert isinstance(lhs, Code)
    planes = split_planes(x, lhs.bits, -1)
    rows = jnp.concatenate([lax.collapse(window.patches(plane), -2) for plane in planes], -1)
    columns = jnp.stack(split_planes(kernel, problem.rhs.bits, -2)).reshape(-1, kernel.shape[-1])
    # Without the barrier XLA fuses the gather into the product, and repeats it for every column.
    flat_rows = lax.optimization_barrier(rows.reshape(-1, rows.shape[-1]))
    sums = _popcount_matmul(problem, flat_rows, columns).reshape(*rows.shape[:-1], -1)
    if window.is_padded and problem.pad_value != lhs.offset:
        sums += _arithmetic.padding_correction(problem, x.shape[1:-1], kernel, lhs.offset)
    return sums


def _unpacked_matmul(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    a = _activations(problem, a, problem.depth)
    b = unpack_values(b, problem.rhs, problem.depth, 0)
    if problem.lhs_code is None:
        return lax.dot(a, b.astype(a.dtype), precision=lax.Precision.HIGHEST)
    return _integer_dot(problem, a[None], b[None])[0]


def _unpacked_conv(problem: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    window, groups, outputs = problem.window, problem.groups, kernel.shape[-1]
    x = _activations(problem, x, groups * problem.depth)
    kernel = unpack_values(kernel, problem.rhs, problem.depth, -2)
    if problem.depth == 1:
        taps = kernel.astype(x.dtype).reshape(window.taps, outputs)
        return window.weighted_sum(jnp.repeat(x, outputs // groups, -1), taps, problem.pad_value)
    if problem.lhs_code is None:
        return window.correlate(x, kernel.astype(x.dtype), groups, problem.pad_value, "highest")
    # Integer convolutions are missing on GPUs, and float ones may round (Winograd, FFT): use a dot.
    patches = window.patches(x.astype(jnp.int16), problem.pad_value)
    rows = patches.reshape(-1, window.taps, groups, problem.depth).transpose(2, 0, 1, 3)
    columns = kernel.reshape(problem.terms, groups, -1).transpose(1, 0, 2)
    sums = _integer_dot(problem, rows.reshape(groups, -1, problem.terms), columns)
    return sums.transpose(1, 0, 2).reshape(*patches.shape[:-2], outputs)


def _activations(problem: Product, x: jax.Array, size: int) -> jax.Array:
    if isinstance(problem.lhs, Code):
        return unpack_values(x, problem.lhs, size, -1)
    return x.astype(problem.accumulator)


def _integer_dot(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    """a [G, M, K] times b [G, K, N], through the int8 dot that every platform does fastest."""
    assert problem.lhs_code is not None
    lhs_affine, rhs_affine = problem.lhs_code.int8_affine, problem.rhs.int8_affine
    # Bytes reach neither 8-bit bipolar values nor, with them, the zeros that pad an image.
    if lhs_affine[0] != 1:
        return jnp.matmul(a.astype(jnp.int32), b)
    u, v = (
        (a - lhs_affine[1]).astype(jnp.int8),
        ((b - rhs_affine[1]) // rhs_affine[0]).astype(jnp.int8),
    )
    # XLA's CPU dot is ten times slower on a single int8 row than on two.
    rows = jnp.tile(u, (1, 2, 1)) if u.shape[1] == 1 else u
    dots = jnp.matmul(rows, v, preferred_element_type=jnp.int32)[:, : u.shape[1]]
    row_sums = u.sum(2, dtype=jnp.int32, keepdims=True)
    column_sums = v.sum(1, dtype=jnp.int32, keepdims=True)
    return _arithmetic.expand_product(
        dots, row_sums, column_sums, problem.terms, lhs_affine, rhs_affine
    )

"""Integer activations, and weights unpacked for XLA's int8 dot."""

import jax
import jax.numpy as jnp

from bnnjax._core import _arithmetic
from bnnjax._core._bits import unpack_values
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv, Product


def sums(problem: Product, x: jax.Array, words: jax.Array) -> jax.Array:
    groups = problem.groups if isinstance(problem, Conv) else 1
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, groups * problem.depth, -1)
    x, weights = x.astype(jnp.int32), unpack_values(words, problem.rhs, problem.depth, -2)
    if not isinstance(problem, Conv):
        return _dot(problem, x[None], weights[None])[0]
    window = problem.window
    if problem.depth == 1:
        return window.depthwise(x, weights, problem.pad_value)
    # Integer convolutions are missing on GPUs, and float ones may round (Winograd, FFT): use a dot.
    patches = window.patches(x.astype(jnp.int16), problem.pad_value)
    rows = patches.reshape(-1, window.taps, groups, problem.depth).transpose(2, 0, 1, 3)
    columns = weights.reshape(problem.terms, groups, -1).transpose(1, 0, 2)
    by_group = _dot(problem, rows.reshape(groups, -1, problem.terms), columns)
    return by_group.transpose(1, 0, 2).reshape(*patches.shape[:-2], -1)


def _dot(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    """a [G, M, K] times b [G, K, N], through the int8 dot that every platform does fastest."""
    assert problem.lhs_code is not None
    lhs_affine, rhs_affine = problem.lhs_code.int8_affine, problem.rhs.int8_affine
    # No byte holds both the 256 values of an 8-bit bipolar code and the zero that pads an image.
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

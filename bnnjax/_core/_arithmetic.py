"""The arithmetic that back ends share: sums of packed values, and corrections.

Integer steps may wrap around in int32. The ops admit only sums that fit, so the total is exact.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._bits import clear_unused, split_planes, with_length
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv, Product


def popcount(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def plane_sums(words: jax.Array, code: Code, axis: int) -> jax.Array:
    """The sum of `value - code.offset` along the packed axis, which is kept with length 1.

    Unused bits must be 0.
    """
    first, *rest = (
        weight * popcount(plane).sum(axis, dtype=jnp.int32, keepdims=True)
        for weight, plane in zip(
            code.plane_weights, split_planes(words, code.bits, axis), strict=True
        )
    )
    return sum(rest, first)


def tap_sums(problem: Product, weights: jax.Array) -> jax.Array:
    """The sum of the weights of each tap and column: [taps, columns].

    The reduction comes last, because XLA would launch another GPU kernel for whatever follows it.
    """
    code, words = problem.rhs, weights.shape[-2]
    column = with_length((1,) * weights.ndim, -2, words)
    worth = np.array(code.plane_weights, np.int32).repeat(words // code.bits).reshape(column)
    offset = np.where(np.arange(words) == 0, np.int32(problem.depth * code.offset), np.int32(0))
    terms = popcount(clear_unused(weights, problem.depth, -2)) * worth + offset.reshape(column)
    return terms.sum(-2, dtype=jnp.int32).reshape(-1, weights.shape[-1])


def expand_product(
    dots: jax.Array,
    row_sums: jax.Array,
    column_sums: jax.Array,
    terms: int | jax.Array,
    lhs_affine: tuple[int, int],
    rhs_affine: tuple[int, int],
) -> jax.Array:
    """`sum(a * b)` from `sum(u * v)`, `sum(u)` and `sum(v)`.

    With the affine maps `a = m u + s` and `b = n v + t`, each term is `mn uv + mt u + ns v + st`.
    """
    (m, s), (n, t) = lhs_affine, rhs_affine
    total = m * n * dots + terms * s * t
    if t:
        total += m * t * row_sums
    if s:
        total += n * s * column_sums
    return total


def padding_correction(
    problem: Conv, image: tuple[int, ...], kernel: jax.Array, padded_with: int
) -> jax.Array:
    """What to add to the sums, [1, *output, O], of an image padded with `padded_with` instead.

    A bipolar code cannot hold a true zero. Each tap that falls outside the image is off by the
    difference in pad value times the sum of that tap's weights.
    """
    nothing = jnp.zeros((1, *image, 1), jnp.int32)
    outside = problem.window.weighted_sum(nothing, tap_sums(problem, kernel), pad_value=1)
    return int(problem.pad_value - padded_with) * outside

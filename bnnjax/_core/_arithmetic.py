"""The arithmetic that back ends share: sums of packed values, and corrections.

Integer steps may wrap around in int32. The ops admit only sums that fit, so the total is exact.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import clear_unused, split_planes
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
    """The sum of the weights of each tap and column: [taps, columns]."""
    sums = plane_sums(clear_unused(weights, problem.depth, -2), problem.rhs, -2)
    return sums.reshape(-1, weights.shape[-1]) + problem.depth * problem.rhs.offset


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

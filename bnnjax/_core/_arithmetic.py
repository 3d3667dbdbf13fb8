"""The arithmetic that back ends share: sums of packed values, corrections and output stages.

Integer steps may wrap around in int32. The ops admit only sums that fit, so the total is exact.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import pack_plane, split_planes
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv, Product, Stage


def popcount(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def plane_sums(words: jax.Array, code: Code, axis: int) -> jax.Array:
    """The sum of `value - code.offset` along the packed axis, which is kept with length 1."""
    first, *rest = (
        weight * popcount(plane).sum(axis, dtype=jnp.int32, keepdims=True)
        for weight, plane in zip(
            code.plane_weights, split_planes(words, code.bits, axis), strict=True
        )
    )
    return sum(rest, first)


def expand_product(
    dots: jax.Array,
    row_sums: jax.Array,
    column_sums: jax.Array,
    terms: int | jax.Array,
    lhs_affine: tuple[int, int],
    rhs_affine: tuple[int, int],
) -> jax.Array:
    """`sum(a * b)` from `sum(u * v)`, `sum(u)` and `sum(v)`.

    With the forms `a = m u + s` and `b = n v + t`, each term is `mn uv + mt u + ns v + st`.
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
    window = problem.window
    tap_sums = plane_sums(kernel, problem.rhs, -2) + problem.depth * problem.rhs.offset
    nothing = jnp.zeros((1, *image, 1), jnp.int32)
    outside = window.weighted_sum(nothing, tap_sums.reshape(window.taps, -1), pad_value=1)
    return int(problem.pad_value - padded_with) * outside


def scaled(sums: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return sums.astype(jnp.float32) * scale + bias


def thresholded(sums: jax.Array, threshold: jax.Array, flip: jax.Array) -> jax.Array:
    return (sums >= threshold) != (flip != 0)


def output_stage(problem: Product, sums: jax.Array, *per_channel: jax.Array) -> jax.Array:
    vectors = [jnp.expand_dims(vector, tuple(range(sums.ndim - 1))) for vector in per_channel]
    match problem.stage:
        case Stage.SUMS:
            return sums.astype(problem.dtype)
        case Stage.SCALE:
            return scaled(sums, *vectors).astype(problem.dtype)
        case Stage.THRESHOLD:
            return pack_plane(thresholded(sums, *vectors), -1)

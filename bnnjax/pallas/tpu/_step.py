"""The inner step of matmul and convolution: one tile through the matrix unit."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._code import EXACT_IN_FLOAT32
from bnnjax._core._problem import Product
from bnnjax.pallas._shared import bfloat16_parts
from bnnjax.pallas.tpu._tiles import GROUP, bfloat16_terms

_SLICE = 2 * GROUP

# Maps a range along K to its activations and its weights.
Slices = Callable[[int, int], tuple[jax.Array, jax.Array]]


def multiply(
    problem: Product, unit: np.dtype, depth: int, slices: Slices, headroom: int
) -> jax.Array:
    """`a @ b / 2 ** headroom` in the accumulator's dtype, where `slices` makes parts of a and b.

    The matrix unit works on one slice while the next is unpacked.
    The weights come in the unit's dtype.
    """
    terms, exact_depth = bfloat16_terms(problem), depth
    if problem.lhs_code and unit == jnp.bfloat16:
        # Integers are summed in float32 only while that is sure to be exact: 256 terms at least.
        most = EXACT_IN_FLOAT32 // (problem.lhs_code.magnitude * problem.rhs.magnitude)
        exact_depth = most - most % GROUP

    def product(start: int, stop: int) -> jax.Array:
        a, b = slices(start, stop)
        # The terms of a float go in as more rows, so that the weights are loaded once.
        a = a.astype(unit) if terms == 1 else jnp.concatenate(bfloat16_parts(a, terms))
        return dot(a, b)

    def exact_sum(start: int, stop: int) -> jax.Array:
        return add(product(*piece) for piece in pieces(start, stop, _SLICE))

    sums = add(
        exact_sum(*piece).astype(problem.accumulator) for piece in pieces(0, depth, exact_depth)
    )
    if problem.lhs_code:
        return sums >> headroom
    return add(reversed(jnp.split(sums, terms))) * 2.0**-headroom


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """One pass of the matrix unit, over int8 or bfloat16."""
    wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=wide)


def add(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, arrays)


def pieces(start: int, stop: int, length: int) -> list[tuple[int, int]]:
    return [(i, min(i + length, stop)) for i in range(start, stop, length)]

"""The inner step of matmul and convolution: one tile through the matrix unit."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._problem import Product
from bnnjax.pallas._shared import bfloat16_parts
from bnnjax.pallas.tpu._tiles import GROUP, bfloat16_terms

# float32 holds every integer up to here.
_EXACT_FLOAT = 2**24
_SLICE = 2 * GROUP

# Maps a range along K to its activations, and weights in the matrix unit's dtype.
Slices = Callable[[int, int], tuple[jax.Array, jax.Array]]


def multiply(
    problem: Product, unit: np.dtype, depth: int, slices: Slices, headroom: int
) -> jax.Array:
    """`a @ b / 2 ** headroom` in the accumulator's dtype, where `slices` makes parts of a and b.

    They are asked for slice by slice, so that the matrix unit works while the next is unpacked.
    """
    terms, run = bfloat16_terms(problem), depth
    if problem.lhs_code and unit == jnp.bfloat16:
        # Integers are summed in float32 only while that is sure to be exact: 256 terms at least.
        most = _EXACT_FLOAT // (problem.lhs_code.magnitude * problem.rhs.magnitude)
        run = most - most % GROUP

    def dot(start: int, stop: int) -> jax.Array:
        a, b = slices(start, stop)
        # The terms of a float go in as more rows, so that the weights are loaded once.
        a = a.astype(unit) if terms == 1 else jnp.concatenate(bfloat16_parts(a, terms))
        wide = jnp.int32 if unit == jnp.int8 else jnp.float32
        return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=wide)

    def exact_sum(start: int, stop: int) -> jax.Array:
        return add(dot(*piece) for piece in _pieces(start, stop, _SLICE))

    sums = add(exact_sum(*piece).astype(problem.accumulator) for piece in _pieces(0, depth, run))
    if problem.lhs_code:
        return sums >> headroom
    return add(reversed(jnp.split(sums, terms))) * 2.0**-headroom


def add(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, arrays)


def _pieces(start: int, stop: int, length: int) -> list[tuple[int, int]]:
    return [(i, min(i + length, stop)) for i in range(start, stop, length)]

"""The inner step of matmul and convolution: one tile through the matrix unit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._problem import Product
from bnnjax.pallas.tpu._tiles import GROUP, bfloat16_terms

# float32 holds every integer up to here.
_EXACT_FLOAT = 2**24


def plain_dtype(problem: Product) -> np.dtype:
    """The dtype in which a kernel reads activations that are not packed. It holds them all."""
    if code := problem.lhs_code:
        return np.dtype(jnp.int8 if code.highest <= 127 else jnp.bfloat16)
    return np.dtype(jnp.bfloat16 if bfloat16_terms(problem) == 1 else jnp.float32)


def multiply(problem: Product, a: jax.Array, b: jax.Array, headroom: int) -> jax.Array:
    """`a @ b / 2 ** headroom` in the accumulator's dtype, for b in the matrix unit's dtype."""
    if b.dtype == jnp.int8:
        return jnp.dot(a.astype(jnp.int8), b, preferred_element_type=jnp.int32) >> headroom
    if problem.lhs_code is None:
        terms = bfloat16_terms(problem)
        # As more rows, so that the weights are loaded once.
        products = _float_dot(jnp.concatenate(_split(a, terms)), b)
        return functools.reduce(jnp.add, jnp.split(products, terms)[::-1]) * 2.0**-headroom
    # Integers are summed in float32 only for as long as it is sure to be exact: 256 terms or more.
    run = _EXACT_FLOAT // (problem.lhs_code.magnitude * problem.rhs.magnitude) // GROUP * GROUP
    a = a.astype(jnp.bfloat16)
    runs = (_float_dot(a[:, k : k + run], b[k : k + run]) for k in range(0, len(b), run))
    return functools.reduce(jnp.add, (x.astype(jnp.int32) for x in runs)) >> headroom


def _float_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _split(x: jax.Array, terms: int) -> list[jax.Array]:
    """bfloat16 arrays that add up to x exactly, each with the next 8 of its significant bits."""
    if terms == 1:
        return [x.astype(jnp.bfloat16)]
    top = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(2**16), jnp.float32)
    rest = jnp.where(top == x, 0, x - top)  # an infinity leaves no rest
    return [top.astype(jnp.bfloat16), *_split(rest, terms - 1)]

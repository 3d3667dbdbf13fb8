"""Division and rounding that give the same result with and without `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def divide(x: jax.Array, divisor: Any) -> jax.Array:
    """A true division: left alone, XLA multiplies by the reciprocal and so moves ties."""
    return x / lax.optimization_barrier(jnp.broadcast_to(jnp.asarray(divisor, x.dtype), x.shape))

"""Float steps that the quantizers share. Each gives the same result with and without `jit`."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs

Rounding = Literal["away", "even", "floor", "ceil", "trunc"]

ROUNDINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "even": jnp.round,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "trunc": jnp.trunc,
}


def floats(x: _inputs.ArrayLike, name: str = "x") -> jax.Array:
    """`x` in its own float dtype, or in float32 if it has none."""
    array = _inputs.as_array(x, name)
    if array.dtype == np.longdouble:
        array = array.astype(np.float64)
    return jnp.asarray(array if _inputs.is_float(array) else array.astype(np.float32))


def wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def multiply_once(x: jax.Array, factor: Any) -> jax.Array:
    """A float32 product, rounded by itself: the clip keeps XLA from merging in the next step."""
    return jnp.clip(x * factor, np.finfo(np.float32).min, np.finfo(np.float32).max)


def saturate(values: jax.Array, lowest: int, highest: int) -> jax.Array:
    """Clips, and makes NaN the lowest value, as `pack` and `binarize` do."""
    return jnp.where(values >= lowest, jnp.minimum(values, highest), lowest)


def dtype_among(value: Any, name: str, options: tuple[str, ...]) -> np.dtype:
    try:
        given = np.dtype(value).name
    except TypeError:
        given = value
    dtype = np.dtype(_inputs.one_of(given, name, options))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{name} is {dtype}, which needs jax_enable_x64: enable it, or use 32 bits."
        )
    return dtype

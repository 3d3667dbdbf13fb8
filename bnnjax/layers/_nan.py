"""Puts NaNs back where a product in float would have them, since codes cannot hold a NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._problem import FloatConv
from bnnjax.ops._float_products import FloatConvTranspose, FloatProduct

# By these names `fuse` knows the array that is searched, the NaNs that are added to a result, and
# the input whose NaNs no longer matter.
SEARCHED, FOUND, IGNORED = "searched for NaNs", "NaNs found", "NaNs ignored"


def nan_if_any(x: jax.Array, axes: int | tuple[int, ...] | None) -> jax.Array:
    """NaN where `x` has one along these axes, which are kept with length 1, and 0 elsewhere.

    XLA sums floats many times as fast as it reduces bools. Infinities of both signs count too.
    """
    searched = checkpoint_name(lax.stop_gradient(x).astype(np.float32), SEARCHED)
    found = jnp.isnan(searched.sum(axes, keepdims=True))
    return jnp.where(found, np.nan, np.zeros((), x.dtype))


def of_results(product: FloatProduct, x: jax.Array, columns: int) -> jax.Array:
    """NaN for each result whose sum has a NaN of `x` in it, and 0 for the others."""
    if not isinstance(product, FloatConv | FloatConvTranspose):
        return nan_if_any(x, -1)
    window, groups = product.window, getattr(product, "groups", 1)
    if groups > 1:
        pixels = nan_if_any(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), -1)[..., 0]
    else:
        pixels = nan_if_any(x, -1)
    ones = (1,) * window.rank
    strides, spread = (window.strides, ones)[:: 1 if isinstance(product, FloatConv) else -1]
    found = lax.reduce_window(
        pixels,
        np.zeros((), x.dtype),
        lax.add,
        (1, *window.shape, 1),
        (1, *strides, 1),
        ((0, 0), *window.padding, (0, 0)),
        (1, *spread, 1),
        (1, *window.dilation, 1),
    )
    return jnp.repeat(found, columns // groups, -1) if groups > 1 else found


@custom_jvp
def while_training(y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`y = a @ b`, with the NaNs of that product if it is differentiated.

    Code that serves in inference too would otherwise spend a third of its time looking for NaNs.
    """
    return y


@while_training.defjvp
def _with_nans(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, a, b = primals
    return while_training(*primals) + nan_if_any(a, -1) + nan_if_any(b, -2), tangents[0]

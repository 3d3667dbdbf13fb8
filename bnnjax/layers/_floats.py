"""A layer's product in float: for float kernels, and for the derivative of packed ones."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from bnnjax._core._scales import with_rank
from bnnjax._core._window import Window


@dataclass(frozen=True)
class Sliding:
    """What makes a product a convolution. A dense layer has None in its place."""

    window: Window
    groups: int
    pad_value: float


def product(sliding: Sliding | None, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if sliding is None:
        return lax.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())))
    if kernel.shape[-2] == 1 and sliding.groups > 1:
        return depthwise_conv(sliding, x, kernel)
    return sliding.window.correlate(x, kernel, sliding.groups, sliding.pad_value)


@jax.jit(static_argnums=0)
def depthwise_conv(sliding: Sliding, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Jitted so that `summary` can find it by name."""
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
    window, outputs = sliding.window, kernel.shape[-1]
    taps = kernel.astype(wide).reshape(window.taps, outputs)
    if outputs > sliding.groups:
        x = jnp.repeat(x, outputs // sliding.groups, axis=-1)
    return window.weighted_sum(x.astype(wide), taps, sliding.pad_value).astype(x.dtype)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + with_rank(bias, y.ndim)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative(
    sliding: Sliding | None, y: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`y`, differentiated as if it had been computed by `product(sliding, x, kernel) + bias`."""
    return y


@functools.partial(with_derivative.defjvp, symbolic_zeros=True)
def _product_rule(sliding: Sliding | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    y, x, kernel, _ = primals
    _, dx, dkernel, dbias = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    terms = []
    if dx is not None:  # the padding is a constant
        terms.append(product(sliding and replace(sliding, pad_value=0), dx, kernel))
    if dkernel is not None:
        terms.append(product(sliding, x, dkernel))
    first, *rest = terms or [jnp.zeros_like(y)]
    return with_derivative(sliding, *primals), add_bias(sum(rest, first), dbias)

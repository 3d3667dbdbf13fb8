"""The derivative of a packed product, which is that of the same product in float."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from bnnjax._core._problem import FloatConv
from bnnjax._core._scales import with_rank
from bnnjax._core._window import Window
from bnnjax._xla import _floats
from bnnjax.arrays import PackedArray, QuantizedArray


@dataclass(frozen=True)
class FloatDot:
    """The settings of a matmul in float, as in `lax`."""

    precision: Any = None
    out_sharding: Any = None


@dataclass(frozen=True)
class FloatConvTranspose:
    """A convolution in float whose window's strides spread out the input before it is padded."""

    window: Window
    precision: Any = None


FloatProduct = FloatDot | FloatConv | FloatConvTranspose


def float_product(product: FloatProduct, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if isinstance(product, FloatConv):
        return _floats.conv(product, x, kernel)
    if isinstance(product, FloatConvTranspose):
        window = product.window
        return lax.conv_transpose(
            x, kernel, window.strides, window.padding, window.dilation, precision=product.precision
        )
    summed = ((x.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(x, kernel, summed, product.precision, out_sharding=product.out_sharding)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + with_rank(bias, y.ndim)


def with_real_derivative(product: FloatProduct, y: jax.Array, x: Any, kernel: Any) -> jax.Array:
    """`y`, differentiated as the product of the real values that the operands stand for."""
    real_x, real_kernel = (
        jnp.asarray(a._values() if isinstance(a, PackedArray | QuantizedArray) else a, y.dtype)
        for a in (x, kernel)
    )
    return with_derivative(product, y, real_x, real_kernel, None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative(
    product: FloatProduct, y: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`y`, differentiated as if it were `float_product(product, x, kernel) + bias`."""
    return y


@functools.partial(with_derivative.defjvp, symbolic_zeros=True)
def _product_rule(product: FloatProduct, primals: Any, tangents: Any) -> tuple[Any, Any]:
    y, x, kernel, _ = primals
    _, dx, dkernel, dbias = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    terms = []
    if dx is not None:
        # The padding is a constant, so its tangent is zero.
        linear = replace(product, pad_value=0) if isinstance(product, FloatConv) else product
        terms.append(float_product(linear, dx, kernel))
    if dkernel is not None:
        terms.append(float_product(product, x, dkernel))
    first, *rest = terms or [jnp.zeros_like(y)]
    return with_derivative(product, *primals), add_bias(sum(rest, first), dbias)


@jax.custom_jvp
def without_derivative(values: Any) -> Any:
    """`values`, for a frozen model. Differentiating them raises."""
    return values


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A frozen model cannot be differentiated: it has no latent weights, and its gradient "
        "would silently be zero. Differentiate the model that you passed to freeze."
    )

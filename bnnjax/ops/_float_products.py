"""A layer's products in float. The packed products take their derivatives from these."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._problem import FloatConv
from bnnjax._core._scales import with_rank
from bnnjax._core._window import Window
from bnnjax._xla import _floats


@dataclass(frozen=True)
class FloatDot:
    """The settings of a matmul in float, as in `lax`."""

    precision: Any = None
    out_sharding: Any = None


@dataclass(frozen=True)
class FloatStackedDot:
    """A matmul in float whose right operand is a stack of matrices."""

    precision: Any = None
    out_sharding: Any = None


@dataclass(frozen=True)
class FloatConvTranspose:
    """A convolution in float whose window's strides spread out the input before it is padded."""

    window: Window
    precision: Any = None


FloatProduct = FloatDot | FloatStackedDot | FloatConv | FloatConvTranspose


def float_product(product: FloatProduct, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if isinstance(product, FloatConv):
        return _floats.conv(product, x, kernel)
    if isinstance(product, FloatConvTranspose):
        window = product.window
        return lax.conv_transpose(
            x, kernel, window.strides, window.padding, window.dilation, precision=product.precision
        )
    if isinstance(product, FloatStackedDot):
        with jax.numpy_rank_promotion("allow"):
            return jnp.matmul(
                x, kernel, precision=product.precision, out_sharding=product.out_sharding
            )
    summed = ((x.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(x, kernel, summed, product.precision, out_sharding=product.out_sharding)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + with_rank(bias, y.ndim)

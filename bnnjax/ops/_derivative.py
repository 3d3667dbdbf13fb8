"""The derivative of a packed product, which is that of the same product in float."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._problem import FloatConv
from bnnjax.ops import _backward
from bnnjax.ops._float_products import FloatProduct, add_bias
from bnnjax.ops._kept import Kept


@functools.partial(custom_jvp, static=2)
def with_derivative(
    product: FloatProduct,
    implementation: str | None,
    y: jax.Array,
    x: jax.Array,
    kernel: jax.Array | None,
    bias: jax.Array | None,
    codes: tuple[Any, Any],
) -> jax.Array:
    """`y`, differentiated as if it were `float_product(product, x, kernel) + bias`.

    `codes` are those of `x` and of `kernel`, or None. A backward pass keeps them in place of the
    floats. A frozen kernel has only its codes.
    """
    return y


@functools.partial(with_derivative.defjvp, symbolic_zeros=True)
def _product_rule(
    product: FloatProduct, implementation: str | None, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    y, x, kernel, _, (x_codes, kernel_codes) = primals
    dx, dkernel, dbias = (None if isinstance(t, SymbolicZero) else t for t in tangents[1:4])
    term = functools.partial(_backward.term, implementation=implementation)
    terms = []
    if dx is not None:
        # The padding is a constant, so its tangent is zero.
        linear = replace(product, pad_value=0) if isinstance(product, FloatConv) else product
        terms.append(term(linear, dx, Kept.of(kernel, kernel_codes), of_kernel=False))
    if dkernel is not None:
        terms.append(term(product, dkernel, Kept.of(x, x_codes), of_kernel=True))
    first, *rest = terms or [jnp.zeros_like(y)]
    return with_derivative(product, implementation, *primals), add_bias(sum(rest, first), dbias)


@jax.custom_jvp
def without_derivative(values: Any) -> Any:
    """`values`, which are packed weights or enter a fused model. Differentiating them raises."""
    return values


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "The packed weights of a frozen model cannot be differentiated, and nor can what fuse "
        "returns: the gradient would silently be zero. Differentiate the frozen model with respect "
        "to its inputs and float parameters, or the model that you passed to freeze."
    )

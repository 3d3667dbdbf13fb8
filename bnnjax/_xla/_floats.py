"""Float activations, by packed weights or by float ones."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import unpack_values
from bnnjax._core._blocks import repeated
from bnnjax._core._problem import Conv, FloatConv, Operands, Product, Target

# XLA's CPU kernels add their terms one after another, so their error grows with the sum's length.
# Sums longer than this are formed in float64.
_MOST_FLOAT32_TERMS = 64
# An image is widened to float64 in this many strips, which keeps the copies small.
_STRIPS = 8


def sums(problem: Product, target: Target, operands: Operands) -> jax.Array:
    x = operands["lhs"].astype(jnp.float32)
    weights = _weights(problem, operands)
    if target.platform != "cpu" or problem.terms <= _MOST_FLOAT32_TERMS:
        return _product(problem, x, weights.astype(jnp.float32))
    with jax.enable_x64():
        weights = weights.astype(jnp.float64)
        if isinstance(problem, Conv):
            return _conv_in_strips(problem, x, weights)
        return _product(problem, x.astype(jnp.float64), weights).astype(jnp.float32)


def _weights(problem: Product, operands: Operands) -> jax.Array:
    """The codes, or with blocks the real values that they stand for."""
    weights = unpack_values(operands["rhs"], problem.rhs, problem.depth, -2)
    if problem.blocks is None:
        return weights
    parts = {
        name: repeated(
            operands[name].astype(jnp.float32), problem.blocks.rhs_size, problem.depth, -2
        )
        for name in problem.blocks.parts
    }
    weights = (weights.astype(jnp.float32) - parts.get("rhs_zero_point", 0)) * parts["rhs_scale"]
    return weights + parts["rhs_offset"] if "rhs_offset" in parts else weights


def conv(problem: FloatConv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if kernel.shape[-2] == 1 and problem.groups > 1:
        return depthwise_conv(problem, x, kernel)
    return problem.window.correlate(x, kernel, problem.groups, problem.pad_value, problem.precision)


@jax.jit(static_argnums=0)
def depthwise_conv(problem: FloatConv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Jitted so that `summary` can find it by name."""
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
    y = problem.window.depthwise(x.astype(wide), kernel.astype(wide), problem.pad_value)
    return y.astype(x.dtype)


def _product(problem: Product, x: jax.Array, weights: jax.Array) -> jax.Array:
    if not isinstance(problem, Conv):
        return lax.dot(x, weights, precision=lax.Precision.HIGHEST)
    if problem.depth == 1:
        return problem.window.depthwise(x, weights, problem.pad_value)
    return problem.window.correlate(x, weights, problem.groups, problem.pad_value, "highest")


def _conv_in_strips(problem: Conv, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Cuts the first spatial axis, and convolves each strip in the dtype of the weights."""
    window = problem.window
    height = window.output_shape(x.shape[1:-1])[0]
    rows = jax.core.max_dim(height // _STRIPS, 1)
    strips, stride = -(-height // rows), window.strides[0]
    extra = [(0, 0), (0, (strips * rows - height) * stride), *[(0, 0)] * window.rank]
    padded = jnp.pad(window.pad(x, problem.pad_value), extra)
    unpadded = dataclasses.replace(problem, window=window.without_padding())

    def strip(start: jax.Array) -> jax.Array:
        lines = lax.dynamic_slice_in_dim(padded, start, (rows - 1) * stride + window.spans[0], 1)
        return _product(unpadded, lines.astype(weights.dtype), weights).astype(jnp.float32)

    y = lax.map(strip, jnp.arange(strips, dtype=jnp.int32) * (rows * stride))
    return lax.slice_in_dim(lax.collapse(jnp.moveaxis(y, 0, 1), 1, 3), 0, height, axis=1)

"""The forward pass of a float convolution, on the native driver wherever that can run it.

XLA's CPU convolutions are slow at the shapes of stems and shortcuts: there they would take longer
than all of a network's binary layers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from bnnjax import cpu
from bnnjax._dispatch import _primitives
from bnnjax.layers._floats import Sliding, product

float_conv_p = Primitive("bnn_float_conv")


def suits(sliding: Sliding, x: jax.Array, kernel: jax.Array) -> bool:
    types = jax.typeof(x), jax.typeof(kernel)
    is_depthwise = kernel.shape[-2:] == (1, sliding.groups)
    return (
        all(t.dtype == jnp.float32 and t.sharding.mesh.empty and 0 not in t.shape for t in types)
        and (sliding.groups == 1 or is_depthwise)
        and 0 not in sliding.window.output_shape(x.shape[1:-1])
    )


def conv(sliding: Sliding, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`product(sliding, x, kernel)` for operands that `suits` accepts, with no derivative."""
    return float_conv_p.bind(*lax.stop_gradient((x, kernel)), sliding=sliding)


_jitted_bind = jax.jit(float_conv_p.bind, static_argnames="sliding")


@float_conv_p.def_impl
def _eager(x: jax.Array, kernel: jax.Array, *, sliding: Sliding) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted_bind(x, kernel, sliding=sliding)


@float_conv_p.def_abstract_eval
def _abstract(x: Any, kernel: Any, *, sliding: Sliding) -> jax.core.ShapedArray:
    positions = sliding.window.output_shape(x.shape[1:-1])
    return jax.core.ShapedArray((x.shape[0], *positions, kernel.shape[-1]), x.dtype)


def _batch(operands: Any, axes: Any, *, sliding: Sliding) -> tuple[jax.Array, int]:
    x, kernel = operands
    if axes[1] is not None or not jax.typeof(x).sharding.mesh.empty:
        return jax.vmap(functools.partial(product, sliding), tuple(axes))(x, kernel), 0
    x = jnp.moveaxis(x, axes[0], 0)
    y = float_conv_p.bind(lax.collapse(x, 0, 2), kernel, sliding=sliding)
    return y.reshape(*x.shape[:2], *y.shape[1:]), 0


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, sliding: Sliding, on_cpu: bool) -> Any:
    def run(x: jax.Array, kernel: jax.Array) -> jax.Array:
        is_exported = ctx.module_context.lowering_parameters.for_export
        if on_cpu and not is_exported and _primitives.devices_sharing(ctx) == 1 and cpu.is_loaded():
            return cpu.float_conv(x, kernel, sliding.window, sliding.groups, sliding.pad_value)
        return product(sliding, x, kernel)

    return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


batching.primitive_batchers[float_conv_p] = _batch
mlir.register_lowering(float_conv_p, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(float_conv_p, functools.partial(_lower, on_cpu=True), "cpu")

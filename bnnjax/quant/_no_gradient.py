"""Refuses to differentiate through `quantize`, where the gradient would silently be zero."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "x is being differentiated, but quantize rounds it to integer codes, which have no "
        "gradient. For a straight-through gradient, use a training quantizer such as "
        "quant.Uniform. For none, use quantize(jax.lax.stop_gradient(x))."
    )


@jax.custom_jvp
def refused_at_once(x: jax.Array) -> jax.Array:
    """`x`. Differentiating it raises, even if the derivative is never used."""
    return x


refused_at_once.defjvp(_refuse)


@jax.custom_jvp
def refused_when_used(scale: jax.Array, x: jax.Array) -> jax.Array:
    """`scale`. Using its derivative with respect to `x` raises.

    The scale is the one float leaf that all real values depend on, so the refusal follows the array
    through every transform, and ends at a `stop_gradient`.
    """
    return scale


def _scale_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (scale, _), (of_scale, of_x) = primals, tangents
    if not isinstance(of_x, SymbolicZero):
        own = jnp.zeros_like(scale) if isinstance(of_scale, SymbolicZero) else of_scale
        of_scale = own + _refusal.bind(of_x).astype(scale.dtype)
    return refused_when_used(*primals), of_scale


refused_when_used.defjvp(_scale_jvp, symbolic_zeros=True)

# A linear map to a scalar. It can be traced, but not run, compiled or given a cotangent.
_refusal = Primitive("bnn_no_gradient")
_refusal.def_abstract_eval(lambda tangent: jax.core.ShapedArray((), tangent.dtype))
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)
ad.deflinear2(_refusal, _refuse)
batching.primitive_batchers[_refusal] = lambda tangents, _: (_refusal.bind(*tangents), None)

"""A block's dense layers. With prepared weights, one call includes the norm, gate and residual."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from bnnjax._core._custom_jvp import differentiated_as
from bnnjax._core._dense import GATES
from bnnjax.layers import Linear, _prepared
from bnnjax.layers._prepared_kernel import PreparedKernel

Layer = Callable[[jax.Array], jax.Array] | None


def dense(
    x: jax.Array,
    norm: Layer,
    *layers: Any,
    gate: str | None = None,
    residual: jax.Array | None = None,
) -> list[jax.Array]:
    """Each `layer(norm(x))`; or `gate(first) * second`; or the only one plus `residual`."""
    unfused = functools.partial(_unfused, gate)
    kernels = (type(own) is Linear and own.kernel.get_raw_value() for own in layers)
    if not all(isinstance(own, PreparedKernel) for own in kernels):
        return unfused(x, norm, layers, residual)
    if norm is not None and not plain_norm(norm):
        return unfused(x, norm, layers, residual)

    def fused(x: jax.Array, norm: Layer, layers: Any, residual: Any) -> list[jax.Array]:
        parameters = [layer._parameters(x) for layer in layers]
        results = _prepared.products(x, parameters, plain_norm(norm), gate, residual)
        return results or unfused(x, norm, layers, residual)

    return differentiated_as(fused, unfused, x, norm, layers, residual)


def _unfused(gate: str | None, x: jax.Array, norm: Layer, layers: Any, residual: Any) -> list[Any]:
    x = apply(x, norm)
    results = [apply(x, layer) for layer in layers]
    if gate:
        results = [GATES[gate](results[0]) * results[1]]
    return results if residual is None else [residual + results[0]]


def apply(x: jax.Array, *layers: Layer) -> jax.Array:
    """Applies each layer that is not None. On a mesh, gathers the output channels after each."""
    for layer in layers:
        x = x if layer is None else layer(x)
        if (sharding := jax.typeof(x).sharding).spec[-1]:
            x = jax.sharding.reshard(x, sharding.update(spec=jax.P(*sharding.spec[:-1], None)))
    return x


def plain_norm(norm: Layer) -> tuple[jax.Array, float] | None:
    """The gains and the epsilon of a norm that a native kernel can apply; None for any other."""
    if type(norm) is not nnx.RMSNorm or norm.scale is None or norm.axis_name is not None:
        return None
    is_plain = (norm.reduction_axes, norm.feature_axes, norm.dtype) == (-1, -1, None)
    return (norm.scale[...], norm.epsilon) if is_plain and norm.scale.dtype == np.float32 else None

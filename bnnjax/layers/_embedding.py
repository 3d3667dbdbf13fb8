"""Looks up rows of a quantized table.

The table is arranged as [features, entries], the kernel of a dense layer. So `attend` is that
layer, and each entry has scales of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp

from bnnjax._core import _inputs
from bnnjax.layers import _extras, _functional, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._functional import Layer, Parameters
from bnnjax.ops._derivative import without_derivative


def table_arrangement(num_embeddings: Any, features: Any) -> Arrangement:
    entries = _inputs.as_int(num_embeddings, "num_embeddings", minimum=1)
    return Arrangement.matrix((entries, _inputs.as_int(features, "features", minimum=0)), [1], [0])


def look_up(
    layer: Layer, inputs: _inputs.ArrayLike, parameters: Parameters, out_sharding: Any = None
) -> jax.Array:
    """As in Flax, a negative index counts from the end, and one beyond the table gives NaN."""
    ids, table = _inputs.as_array(inputs, "inputs"), parameters.kernel
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"inputs must be integer indices into the table, got {ids.dtype}.")
    _functional.check_rank(table, 2)
    ids, entries = jnp.asarray(ids), table.shape[-1]
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    ids = jnp.zeros_like(ids) if entries == 1 else ids

    def columns(array: Any) -> Any:
        """A part that all entries share is kept whole."""
        if array.shape[-1] != entries:
            return array
        return array.at[:, ids.reshape(-1)].get(mode="clip", out_sharding=_replicated(array, ids))

    if isinstance(table, FrozenKernel):
        chosen = jax.tree.map(columns, without_derivative(table))
        values = chosen.data if chosen.encoded is None else chosen.encoded._values()
    elif _extras.PROBE in parameters.extras:
        zero = _extras.report(parameters.extras[_extras.PROBE], None, jnp.zeros(0))
        values = columns(table) + zero.astype(table.dtype)
    else:
        quantizer = _extras.for_kernel(layer.kernel_quantizer, parameters.extras, 2)
        table = _extras.whole_along(-2, table, layer.kernel_quantizer)
        values = columns(_quantizers.values(quantizer, table))
    values = values.T.reshape(*ids.shape, len(values)).astype(layer.dtype or table.dtype)
    exists = (ids < entries) & (ids >= -entries if jnp.iinfo(ids.dtype).min else True)
    return _functional.resharded(jnp.where(exists[..., None], values, jnp.nan), out_sharding)


def _replicated(array: jax.Array, ids: jax.Array) -> Any:
    """On an explicit mesh, a gather has to be told how to shard its result."""
    meshes = (jax.typeof(x).sharding.mesh for x in (array, ids))
    return next((jax.NamedSharding(mesh, jax.P()) for mesh in meshes if mesh.explicit_axes), None)

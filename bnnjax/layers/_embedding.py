"""Looks up rows of a quantized table.

The table is arranged as [features, entries], the kernel of a dense layer. So `attend` is that
layer, and each entry has scales of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.layers import _functional, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._prepared_kernel import PreparedKernel
from bnnjax.layers._product import Observer, Parameters, resharded
from bnnjax.ops._derivative import without_derivative
from bnnjax.quant._protocol import Role


def table_arrangement(num_embeddings: Any, features: Any) -> Arrangement:
    entries = _inputs.as_int(num_embeddings, "num_embeddings", minimum=1)
    return Arrangement.matrix((entries, _inputs.as_int(features, "features", minimum=0)), [1], [0])


def look_up(
    inputs: _inputs.ArrayLike, parameters: Parameters, out_sharding: Any = None
) -> jax.Array:
    """As in Flax, a negative index counts from the end, and one beyond the table gives NaN."""
    ids, table = _inputs.as_array(inputs, "inputs"), parameters.kernel
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"inputs must be integer indices into the table, got {ids.dtype}.")
    _functional.check_rank(table, 2)
    entries = table.shape[-1]
    if isinstance(ids, np.ndarray) and ids.dtype.itemsize > 4:  # narrowing would wrap them around
        ids = np.where((ids < -entries) | (ids > entries), entries, ids)
    ids = jnp.asarray(ids)
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    ids = jnp.zeros_like(ids) if entries == 1 else ids

    def columns(array: Any) -> Any:
        """A part that all entries share is kept whole."""
        if array.shape[-1] != entries:
            return array
        return array.at[:, ids.reshape(-1)].get(mode="clip", out_sharding=_replicated(array, ids))

    if isinstance(table, PreparedKernel):
        rows = table.columns(ids.reshape(-1) % entries)
        values = table.layout.values(rows).T
    elif parameters.is_frozen:
        values = jax.tree.map(columns, without_derivative(table))
        values = values._values() if isinstance(values, PackedArray | QuantizedArray) else values
    elif isinstance(parameters.input_quantizer, Observer):
        values = columns(jnp.asarray(table))
    else:
        _quantizers.check_suits_kernel(quantizer := parameters.kernel_quantizer, table)
        table = _quantizers.gather_axis(jnp.asarray(table), -2, quantizer)
        values = columns(_quantizers.values(quantizer, table, Role(-2, 2)))
    dtype = parameters.dtype or parameters.kernel_dtype
    values = values.T.reshape(*ids.shape, len(values)).astype(dtype)
    exists = (ids < entries) & (ids >= -entries if jnp.iinfo(ids.dtype).min else True)
    return resharded(jnp.where(exists[..., None], values, jnp.nan), out_sharding)


def _replicated(array: jax.Array, ids: jax.Array) -> Any:
    """On an explicit mesh, a gather has to be told how to shard its result."""
    meshes = (jax.typeof(x).sharding.mesh for x in (array, ids))
    return next((jax.NamedSharding(mesh, jax.P()) for mesh in meshes if mesh.explicit_axes), None)

"""Swaps an NNX layer's latent kernel for its frozen form."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax._dispatch import _internals
from bnnjax.arrays import QuantizedArray
from bnnjax.layers import _extras, _quantizers
from bnnjax.layers._frozen import FrozenKernel, KernelFormat, freeze_kernel, packed_kernel
from bnnjax.layers._nnx import (
    PARTS,
    FrozenWeight,
    QuantizedLayer,
    calibrated_names,
    extras_of,
    kernel_of,
)
from bnnjax.layers._settings import input_codes_of, settings_of

Layer = TypeVar("Layer", bound=QuantizedLayer)

_jitted_freeze_kernel = jax.jit(freeze_kernel, static_argnums=(0, 3, 4, 5))


def freeze_layer(layer: QuantizedLayer, abstract: bool = False) -> FrozenKernel:
    """If `abstract`, the frozen form has only shapes."""
    for name in _quantizers.NAMES:
        setattr(layer, name, _quantizers.fixed(getattr(layer, name)))
    arrangement, quantizer = layer._arrangement, layer.kernel_quantizer
    shape = arrangement.product_shape
    static = len(shape), settings_of(layer, shape), input_codes_of(layer, shape)
    graph, state = nnx.split(quantizer) if isinstance(quantizer, nnx.Module) else (None, None)

    def freeze(latent: Any, extras: Any, state: Any) -> FrozenKernel:
        own = quantizer if graph is None else nnx.merge(graph, state)
        return freeze_kernel(own, arrangement.apply(jnp.asarray(latent)), extras, *static)

    latent = vars(layer)[layer._weight].get_value()
    extras = {name: x for name, x in extras_of(layer, {}).items() if name in _extras.OF_KERNEL}
    is_plain = arrangement.is_plain and graph is None
    if not abstract:
        frozen = freeze(latent, extras, state)
    elif is_plain and _quantizers.name_of(quantizer) != "custom":
        # Ours can be hashed, so that layers of one shape are traced once.
        frozen = _jitted_freeze_kernel.eval_shape(quantizer, latent, extras, *static)
    else:
        frozen = jax.eval_shape(freeze, latent, extras, state)
    _hold(layer, frozen)
    return frozen


def frozen_layer(kind: type[Layer], kernel: QuantizedArray, *sizes: Any, **settings: Any) -> Layer:
    """`kind(*sizes, **settings)`, frozen around packed weights [K, N] that never had floats."""
    init = "embedding_init" if kind._weight == "embedding" else "kernel_init"
    settings.update({init: no_weights, "rngs": nnx.Rngs(0)})
    layer = kind(*sizes, **settings)
    name = _quantizers.name_of(layer.kernel_quantizer)
    texts = settings_of(layer, kernel.shape), input_codes_of(layer, kernel.shape)
    in_float = KernelFormat(kernel.shape[0], None, np.dtype(np.float32), name, *texts)
    _hold(layer, packed_kernel(kernel, in_float))
    return layer


def no_weights(key: jax.Array, shape: Any, dtype: Any) -> np.ndarray:
    """An initializer for weights that are about to be replaced. Its result takes no memory."""
    return np.broadcast_to(np.zeros((), np.float32), shape)


def _hold(layer: QuantizedLayer, frozen: FrozenKernel) -> None:
    # The words have the arranged kernel's rank, so its sharding annotations still apply.
    variable, arrangement = vars(layer)[layer._weight], layer._arrangement
    metadata = _internals.metadata_for_copy(variable)
    if not arrangement.is_plain:
        metadata = _renamed(metadata, lambda names: arrangement.names(names, variable.ndim))
    kind = nnx.Param if frozen.format.code is None else FrozenWeight
    layer.kernel_format = frozen.format
    setattr(layer, layer._weight, kind(frozen.data, **metadata))
    for name in PARTS:
        if (part := getattr(frozen, name)) is not None:
            own = _sharded_with_kernel(part.shape, metadata) if frozen.format.block_size else {}
            setattr(layer, f"{layer._weight}_{name}", FrozenWeight(part, **own))
    for name in set(_extras.KERNEL_GRID) & set(calibrated_names(layer)):
        delattr(layer, name)


def tie_key(layer: QuantizedLayer) -> Any:
    """Equal for latent layers whose frozen kernels are to be one."""
    if not layer._freezes_tied:
        return id(layer)
    variables = (vars(layer).get(name) for name in (layer._weight, *_extras.KERNEL_GRID))
    quantizer = _quantizers.identity_of(layer.kernel_quantizer)
    return layer._weight, layer._arrangement, quantizer, *map(id, variables)


def tie(layer: QuantizedLayer, first: QuantizedLayer) -> None:
    """Gives a frozen layer the arrays of another that has equal ones."""
    kernel = kernel_of(first)
    parts = (f"{first._weight}_{name}" for name in PARTS if getattr(kernel, name) is not None)
    for name in (first._weight, *parts):
        setattr(layer, name, vars(first)[name])


def _sharded_with_kernel(shape: tuple[int, ...], metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata for scales per block, which are too big to copy to every device.

    The summed axis stays whole, since the number of blocks may not divide among the devices.
    """

    def kept(names: Any) -> tuple[Any, ...]:
        return tuple(
            name if length > 1 and axis != len(shape) - 2 else None
            for axis, (name, length) in enumerate(zip(names, shape, strict=False))
        )

    return _renamed(metadata, kept) if metadata.get("out_sharding") else {}


def _renamed(metadata: dict[str, Any], change: Any) -> dict[str, Any]:
    """Changes the names of a sharding annotation, in whichever form it has."""
    if not (sharding := metadata.get("out_sharding")):
        return metadata
    if isinstance(sharding, jax.NamedSharding):
        return metadata | {"out_sharding": sharding.update(spec=jax.P(*change(sharding.spec)))}
    names = change(sharding)
    return metadata | {"out_sharding": jax.P(*names) if isinstance(sharding, jax.P) else names}

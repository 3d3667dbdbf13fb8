"""A model in the form in which `generate` runs it: prepared, and flattened once."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from bnnjax.layers import _prepared
from bnnjax.layers._nnx import QuantizedLayer
from bnnjax.layers._prepared_kernel import can_prepare
from bnnjax.models._decoder._prompts import require_concrete


class Flat(NamedTuple):
    """A module, flattened once. `jit` would take a millisecond a call to flatten and compare it."""

    rebuild: Callable[[Any], Any]  # the same function for equal structures
    weights: list[Any]

    @classmethod
    def of(cls, module: Any) -> "Flat":
        weights, tree = jax.tree.flatten(module)
        return cls(_rebuilder(tree), weights)

    def is_same(self, other: "Flat") -> bool:
        can_change = any(isinstance(x, np.ndarray) and x.flags.writeable for x in self.weights)
        are_same = all(map(operator.is_, self.weights, other.weights))
        return self.rebuild is other.rebuild and are_same and not can_change


class Served:
    def __init__(self, model: Any, given: Flat) -> None:
        self._given, config = given, model.config
        shardings = (getattr(weight, "sharding", None) for weight in given.weights)
        meshes = (each.mesh for each in shardings if isinstance(each, jax.NamedSharding))
        self._mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), None)
        arrays = (weight for weight in given.weights if isinstance(weight, jax.Array))
        is_on_cpu = all(device.platform == "cpu" for x in arrays for device in x.devices())
        self.is_native = self._mesh is None and is_on_cpu and can_prepare()
        model = _with_prepared_kernels(given) if self.is_native else model
        self.whole, self.blocks = Flat.of(model), [Flat.of(block) for block in model.blocks]
        # Keys that come from rounded inputs are less precise than float16 already.
        are_rounded = (getattr(block.key, "input_quantizer", None) for block in model.blocks)
        self.forms_of_pools = [
            (config.kv_heads, config.head_size, np.uint16 if own else np.uint32, self.is_native)
            for own in are_rounded
        ]

    @classmethod
    def of(cls, model: Any) -> "Served":
        """The model's `Served`, which is reused until its weights change."""
        given = Flat.of(model)
        require_concrete(given.weights)
        known = _KNOWN.get(model)
        if known is None or not known._given.is_same(given):
            known = _KNOWN[model] = cls(model, given)
        return known

    def __deepcopy__(self, _: Any) -> "Served":
        return self  # so a copy of a cache forks the conversation, and not the model

    def in_mesh(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)


_KNOWN: weakref.WeakKeyDictionary[Any, Served] = weakref.WeakKeyDictionary()


@functools.lru_cache(64)
def _rebuilder(tree: Any) -> Callable[[Any], Any]:
    return functools.partial(jax.tree.unflatten, tree)


def _with_prepared_kernels(flat: Flat) -> Any:
    model = flat.rebuild(flat.weights)
    layer: Any
    for _, layer in nnx.iter_modules(model):
        is_frozen = isinstance(layer, QuantizedLayer) and layer._is_frozen
        if is_frozen and np.dtype(layer.dtype or layer._variable.dtype) == np.float32:
            kernel = layer._variable.get_raw_value()
            own = _prepared.prepared(kernel, layer.input_quantizer, layer.implementation)
            if own is not kernel:
                layer._freeze(own)
    return model

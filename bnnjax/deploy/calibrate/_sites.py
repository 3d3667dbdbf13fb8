"""The quantized layers of a private copy of an NNX or a linen model, behind one interface."""

import abc
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx, traverse_util
from flax.core import FrozenDict

from bnnjax.deploy._freeze import copied
from bnnjax.layers import _extras, _linen, _nnx
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._quantizers import AnyQuantizer, identity_of
from bnnjax.quant import Lsq, Uniform


@dataclasses.dataclass(eq=False)
class Layer:
    path: tuple[Any, ...]
    input_quantizer: AnyQuantizer
    set: Callable[[str, Any], None]  # stores one of the layer's extras, or for None drops it


@dataclasses.dataclass(eq=False)
class Site:
    """A kernel, and the layers that use it."""

    layers: list[Layer]
    kernel_quantizer: AnyQuantizer
    arrangement: Arrangement
    weight: str  # what the layers call it
    read: Callable[[], Any]  # the latent kernel
    write: Callable[[jax.Array], None]
    has_other_users: bool = False  # such as a float layer that is tied to it

    @property
    def name(self) -> str:
        return ".".join(map(str, self.layers[0].path)) or "the model"

    @property
    def has_work(self) -> bool:
        of_inputs = (layer.input_quantizer for layer in self.layers)
        return self.size > 0 and (
            isinstance(self.kernel_quantizer, Uniform)
            or any(isinstance(quantizer, Uniform | Lsq) for quantizer in of_inputs)
        )

    @property
    def size(self) -> int:
        return math.prod(self.read().shape)

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes of the arranged kernel, each index of which is a product."""
        arrangement = self.arrangement
        return *arrangement.stack(self.read().shape), *arrangement.arranged[
            : arrangement.batch_rank
        ]

    def kernel(self) -> np.ndarray:
        """Arranged, in float32."""
        kernel = np.asarray(self.arrangement.apply(np.asarray(self.read())), np.float32)
        if not np.isfinite(kernel).all():
            raise ValueError(f"The weights of {self.name} hold NaN or infinity.")
        return kernel

    def set_kernel(self, arranged: np.ndarray, grid: Mapping[str, np.ndarray]) -> None:
        old = self.read()
        latent = self.arrangement.undo(arranged).astype(old.dtype)
        is_placed = isinstance(old, jax.Array) and old.committed
        self.write(jax.device_put(latent, old.sharding if is_placed else None))
        for name, part in grid.items():
            shared = _nnx.Calibrated(jax.device_put(part, self._like_columns(old, part.shape)))
            for layer in self.layers:
                layer.set(name, shared)

    def _like_columns(self, latent: Any, shape: tuple[int, ...]) -> Any:
        """On a mesh, the sharding of a grid: the arranged kernel's, except on the summed axis."""
        if not isinstance(sharding := getattr(latent, "sharding", None), jax.NamedSharding):
            return None
        names = enumerate(self.arrangement.names(tuple(sharding.spec), latent.ndim))
        kept = (name if shape[i] > 1 and i != len(shape) - 2 else None for i, name in names)
        return sharding.update(spec=jax.P(*kept))


class Copy(abc.ABC):
    sites: list[Site]

    @abc.abstractmethod
    def observed(self, probes: Mapping[Layer, np.ndarray], kwargs: Any) -> Callable[[Any], Any]:
        """Runs the float model on a batch. These layers report under their probes' numbers."""

    @abc.abstractmethod
    def result(self) -> Any: ...


def copy_of(model: Any, variables: Any) -> Copy:
    if isinstance(model, nnx.Module) and variables is None:
        return _NnxCopy(model)
    if isinstance(model, nn.Module) and isinstance(variables, Mapping) and "params" in variables:
        return _LinenCopy(model, variables)
    raise TypeError(
        "calibrate takes an NNX module, or a linen module and its variables, and then the batches, "
        f"got {type(model).__name__} and {type(variables).__name__}."
    )


class _NnxCopy(Copy):
    def __init__(self, model: nnx.Module) -> None:
        self._original, self._model = model, nnx.clone(model)
        sites: dict[Any, Site] = {}
        for path, layer in nnx.iter_modules(self._model):
            if isinstance(layer, _nnx.QuantizedLayer) and layer.kernel_format is None:
                variable = vars(layer)[layer._weight]
                key = id(variable), layer._arrangement, identity_of(layer.kernel_quantizer)
                access = variable.get_value, variable.set_value
                site = Site([], layer.kernel_quantizer, layer._arrangement, layer._weight, *access)
                own = Layer(path, layer.input_quantizer, _setter(layer))
                sites.setdefault(key, site).layers.append(own)
        self.sites = list(sites.values())
        modules = (module for _, module in nnx.iter_modules(self._model))
        users = Counter(id(value) for module in modules for value in vars(module).values())
        for (variable_id, *_), site in sites.items():
            site.has_other_users = users[variable_id] > len(site.layers)

    def observed(self, probes: Mapping[Layer, np.ndarray], kwargs: Any) -> Callable[[Any], Any]:
        model = nnx.clone(self._original)
        model.eval()
        modules = dict(nnx.iter_modules(model))
        for layer, probe in probes.items():
            setattr(modules[layer.path], _extras.PROBE, _nnx.Calibrated(jnp.asarray(probe)))
        graph, state = nnx.split(model)

        @jax.jit
        def run(state: Any, batch: Any) -> Any:
            return nnx.merge(graph, state, copy=True)(batch, **kwargs)

        return lambda batch: run(state, batch)

    def result(self) -> nnx.Module:
        graph, state = nnx.split(self._model)
        return nnx.merge(graph, _unshared(state, nnx.state(self._original)))


def _setter(layer: _nnx.QuantizedLayer) -> Callable[[str, Any], None]:
    def set_extra(name: str, value: Any) -> None:
        if value is None:
            if name in vars(layer):
                delattr(layer, name)
        elif name == "input_step":
            step = layer.input_quantizer.step  # type: ignore[union-attr]
            step.set_value(jnp.asarray(_over_leading_axes(value, step.ndim)))
        else:
            is_variable = isinstance(value, nnx.Variable)
            setattr(layer, name, value if is_variable else _nnx.Calibrated(jnp.asarray(value)))

    return set_extra


def _over_leading_axes(steps: np.ndarray, ndim: int) -> np.ndarray:
    """One step for all the products of a stack that share a parameter."""
    return steps.mean(tuple(range(ndim, steps.ndim)))


def _unshared(tree: Any, original: Any) -> Any:
    """Copies the arrays that are still the original's, which training may go on to donate."""
    theirs = set(map(id, jax.tree.leaves(original)))
    return jax.tree.map(lambda leaf: copied(leaf) if id(leaf) in theirs else leaf, tree)


class _LinenCopy(Copy):
    def __init__(self, module: nn.Module, variables: Mapping[str, Any]) -> None:
        self._module, self._original = module, variables
        self._entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
        self.sites = [self._site(path, mark) for path, mark in _linen.marks(variables).items()]

    def _site(self, path: tuple[str, ...], mark: _linen.Mark) -> Site:
        entries, key = self._entries, (*path, mark.weight)

        def write(kernel: jax.Array) -> None:
            entries[key] = nn.meta.replace_boxed(entries[key], kernel)

        def set_extra(name: str, value: Any) -> None:
            value = value.get_value() if isinstance(value, nnx.Variable) else value
            if name == "input_step":
                value = _over_leading_axes(value, entries[*path, name].ndim)
            entries.pop((*path, name), None)
            if value is not None:
                entries[*path, name] = jnp.asarray(value, jnp.float32)

        layers = [Layer(path[1:], mark.input_quantizer, set_extra)]
        access = lambda: nn.unbox(entries[key]), write
        return Site(layers, mark.quantizer, mark.arrangement, mark.weight, *access)

    def observed(self, probes: Mapping[Layer, np.ndarray], kwargs: Any) -> Callable[[Any], Any]:
        added = {("params", *layer.path, _extras.PROBE): probe for layer, probe in probes.items()}
        variables = traverse_util.unflatten_dict(self._entries | added)

        @jax.jit
        def run(variables: Any, batch: Any) -> Any:
            return self._module.apply(variables, batch, mutable=nn.DenyList("params"), **kwargs)

        return lambda batch: run(variables, batch)

    def result(self) -> tuple[nn.Module, Any]:
        variables = _unshared(traverse_util.unflatten_dict(self._entries), self._original)
        is_frozen_dict = isinstance(self._original, FrozenDict)
        return self._module, FrozenDict(variables) if is_frozen_dict else variables

"""Replaces the layers in a copy of an NNX model. The new ones take over the old ones' variables."""

import inspect
from typing import Any

import jax
import numpy as np
from flax import nnx

from bnnjax import layers
from bnnjax.deploy._freeze import copied
from bnnjax.deploy.convert._request import (
    Path,
    Request,
    naming,
    require_defaults,
    require_some,
    warn_of_moved_weights,
)
from bnnjax.layers import _extras
from bnnjax.layers._nnx import QuantizedLayer, calibrated_names, kernel_of
from bnnjax.layers._nnx_freezing import no_weights
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.quant._learned import Learned

_OURS: dict[type, type[QuantizedLayer]] = {
    nnx.Linear: layers.Linear,
    nnx.LinearGeneral: layers.LinearGeneral,
    nnx.Einsum: layers.Einsum,
    nnx.Conv: layers.Conv,
    nnx.ConvTranspose: layers.ConvTranspose,
    nnx.Embed: layers.Embed,
}


def convert(model: nnx.Module, request: Request) -> nnx.Module:
    graph, state = nnx.split(model)
    copy = nnx.merge(graph, copied(state))
    kinds = (*_OURS, QuantizedLayer)
    modules = dict(nnx.iter_modules(copy))
    offered = {path: layer for path, layer in modules.items() if isinstance(layer, kinds)}
    paths = [path for path, layer in offered.items() if request.chooses(path, layer)]
    require_some(paths, list(offered))
    kernel_quantizers: dict[Any, AnyQuantizer] = {}  # one for all the layers that share a kernel

    def replaced(path: Path, node: Any) -> Any:
        if path not in paths:
            return node
        with naming(path):
            layer = node if isinstance(node, QuantizedLayer) else _twin(node)
            if layer.kernel_format is not None:
                raise ValueError("it is frozen, and no longer has its float weights.")
            if isinstance(owner := modules.get(path[:-1]), nnx.WeightNorm | nnx.SpectralNorm):
                raise ValueError(f"its {type(owner).__name__} rewrites its kernel in every call.")
        if _extras.KERNEL_GRID[0] in vars(layer):
            warn_of_moved_weights()
        kernel = kernel_of(layer)
        stack = layer._arrangement.stack(kernel.shape)
        *_, depth, columns = layer._arrangement.arranged
        tie = id(vars(layer)[layer._weight]), layer._arrangement
        if tie not in kernel_quantizers:
            known = kernel if isinstance(kernel, jax.Array | np.ndarray) else None
            kernel_quantizers[tie] = _own_copy(request.kernel_quantizer, known, columns, stack)
        features = depth * getattr(layer, "feature_group_count", 1)
        layer.kernel_quantizer = kernel_quantizers[tie]
        layer.input_quantizer = _own_copy(request.input_quantizer, None, features, stack)
        layer._freezes_tied = True
        for name in calibrated_names(layer):  # chosen for other quantizers
            delattr(layer, name)
        return layer

    return nnx.recursive_map(replaced, copy)


def _own_copy(
    quantizer: AnyQuantizer, operand: Any, features: int, stack: tuple[int, ...]
) -> AnyQuantizer:
    if isinstance(quantizer, Learned):
        return quantizer._fresh(operand, features, stack)
    if not isinstance(quantizer, nnx.Module):
        return quantizer
    graph, state = nnx.split(quantizer)
    return nnx.merge(graph, copied(state))


def _twin(layer: nnx.Module) -> QuantizedLayer:
    """Our layer with the settings and the variables of Flax's."""
    base = next(kind for kind in _OURS if isinstance(layer, kind))
    if type(layer) is not base:
        raise ValueError(f"{type(layer).__name__} is a subclass of nnx.{base.__name__}.")
    require_defaults(layer, base)
    ours: Any = _OURS[base]
    names = inspect.signature(ours.__init__).parameters
    settings = {name: value for name, value in vars(layer).items() if name in names}
    settings |= {name: no_weights for name in names if name.endswith("_init")}
    twin = ours(**settings, rngs=nnx.Rngs(0))
    for name, value in vars(layer).items():
        if isinstance(value, nnx.Variable | nnx.Module):
            setattr(twin, name, value)
    return twin

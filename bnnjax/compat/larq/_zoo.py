"""Loads Larq Zoo's weights-only files into `bnnjax.models`.

Keras matches such a file to a model by order, not by name, and so does this: convolutions among
themselves, and BatchNorms among themselves.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import models
from bnnjax.compat.larq._hdf5 import Weights
from bnnjax.compat.larq._keras_layers import weight_kind

_ATTRIBUTES = {
    "kernel": "kernel",
    "depthwise_kernel": "kernel",
    "bias": "bias",
    "gamma": "scale",
    "beta": "bias",
    "moving_mean": "mean",
    "moving_variance": "var",
}
# The layers of a stem or a block, in Keras's order.
_ORDER = (
    *("blur", "conv", "depthwise", "pointwise"),
    *("norm", "depthwise_norm", "pointwise_norm"),
)


def load(layers: dict[str, Weights]) -> nnx.Module:
    stored = [own for weights in layers.values() if (own := _by_attribute(weights))]
    stored.sort(key=lambda weights: "kernel" not in weights)  # stable
    kernels = [weights["kernel"] for weights in stored if "kernel" in weights]
    if kernels and kernels[0].ndim == 4:
        classes = kernels[-1].shape[-1] if kernels[-1].ndim == 2 else None
        kind, channels = _likely_model(kernels), kernels[0].shape[-2]
        model = nnx.eval_shape(lambda: kind(classes, channels, rngs=nnx.Rngs(0)))
        modules = sorted(_layers(model), key=lambda layer: isinstance(layer, nnx.BatchNorm))
        if [_shapes(_variables(module)) for module in modules] == list(map(_shapes, stored)):
            for module, weights in zip(modules, stored, strict=True):
                for name, array in weights.items():
                    getattr(module, name).set_value(jnp.asarray(array))
            return model
    raise ValueError(
        "it holds weights but no architecture, and they do not fit Larq Zoo's QuickNet or Bi-Real "
        "Net. In Keras, write the whole model with model.save('model.h5')"
    )


def _likely_model(kernels: list[np.ndarray]) -> Any:
    if kernels[0].shape[:2] == (7, 7):
        return models.BiRealNet
    if kernels[0].shape[-1] == 8:
        return models.QuickNetSmall
    return models.QuickNetLarge if len(kernels) > 32 else models.QuickNet


def _by_attribute(weights: Weights) -> dict[str, np.ndarray]:
    found = {}
    for name, array in weights.items():
        kind = weight_kind(name)
        if kind == "depthwise_kernel" and array.ndim == 4:
            array = array.reshape(*array.shape[:2], 1, array.shape[2] * array.shape[3])
        if "flip_ratio" not in name:  # the state of a training metric
            found[_ATTRIBUTES.get(kind, kind)] = array
    return found


def _layers(model: Any) -> Iterator[nnx.Module]:
    for block in (model.stem, *model.blocks):
        for part in (block, getattr(block, "shortcut", None)):
            yield from (getattr(part, name) for name in _ORDER if hasattr(part, name))
    if model.head is not None:
        yield model.head


def _variables(module: nnx.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, nnx.Variable)}


def _shapes(arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}

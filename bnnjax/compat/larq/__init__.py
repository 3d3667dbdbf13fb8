"""Larq's Keras models as NNX modules, read with h5py and without TensorFlow."""

import json
import math
import os
from pathlib import Path

import jax
from flax import nnx

from bnnjax.compat.larq import _hdf5, _keras_graph, _zoo
from bnnjax.compat.larq._keras_functions import Unsupported

__all__ = ["load"]

# What a config that is not Keras's own can raise, from a missing key to shapes that do not fit.
_MALFORMED = (
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    AssertionError,
)


def load(path: str | os.PathLike[str], *, rngs: nnx.Rngs | None = None) -> nnx.Module:
    """The model in a Keras `.h5` file: trainable, in float32, and in inference mode.

    A file from `model.save` gives a module that computes what Keras does, with each layer that has
    weights under its Keras name in `.layers`. A weights-only file of Larq Zoo's QuickNet, in any
    size, or Bi-Real Net gives that model from `bnnjax.models`, which returns logits.

    No code is run from the file, and nothing outside it is read.

    Args:
        path: The file.
        rngs: For the model's Dropout layers, once it is trained again. By default, seed 0.

    Raises:
        ValueError: The file is damaged, or has an unsupported layer, which is named.
    """
    path = Path(os.path.expanduser(path)).absolute()
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file. In Keras, write one with model.save('model.h5')")
        config, weights = _hdf5.read(path)
        if config is None:
            model = _zoo.load(weights)
        else:
            model = _from_config(config, weights, nnx.Rngs(0) if rngs is None else rngs)
    except Unsupported as error:
        raise ValueError(f"Cannot load {path}: there is no support for {error}.") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except _MALFORMED as error:
        raise ValueError(f"Cannot load {path}: its model is malformed ({error!r}).") from error
    model.eval()
    return model


def _from_config(text: str, weights: dict[str, _hdf5.Weights], rngs: nnx.Rngs) -> nnx.Module:
    try:
        config = json.loads(text, object_hook=_untagged)
    except json.JSONDecodeError as error:
        raise ValueError(f"its model_config is not JSON ({error})") from None
    if unsupported := list(_keras_graph.unsupported_layers(config)):
        raise Unsupported(", ".join(unsupported))
    model = _keras_graph.build(config, weights, rngs)
    shapes = [shape for _, shape in model.inputs if shape is not None and None not in shape]
    if len(shapes) == len(model.inputs):
        _check_runs(model, [jax.ShapeDtypeStruct((1, *shape), "float32") for shape in shapes])
    return model


def _untagged(entry: dict[str, object]) -> object:
    """Keras tags some values that JSON has no type for."""
    tag = entry.get("class_name")
    if tag in ("__tuple__", "TensorShape"):
        return entry["items"] if "items" in entry else entry["config"]
    return entry["config"]["value"] if tag in ("__numpy__", "__tensor__") else entry  # type: ignore[index]


def _check_runs(model: nnx.Module, items: list[jax.ShapeDtypeStruct]) -> None:
    """Traces the model, so that shapes that do not fit fail now, with nothing allocated."""
    model.eval()
    jaxpr = jax.make_jaxpr(lambda *items: model(*items))(*items).jaxpr  # type: ignore[operator]
    for value in (*jaxpr.invars, *(value for step in jaxpr.eqns for value in step.outvars)):
        if math.prod(shape := value.aval.shape) >= 2**31:  # type: ignore[attr-defined]
            raise ValueError(f"one input would need an absurdly large array, of shape {shape}")

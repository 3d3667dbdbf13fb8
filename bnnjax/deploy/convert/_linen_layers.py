"""Finds the layers of a linen model, and builds our twin of each."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax import traverse_util

from bnnjax.deploy._freeze import Variables
from bnnjax.deploy.convert._request import Path, require_defaults
from bnnjax.layers import _embedding, _general, _linen, linen
from bnnjax.layers._arrangement import Arrangement

_OURS: dict[type[nn.Module], type[_linen.QuantizedLayer]] = {
    nn.Dense: linen.Dense,
    nn.DenseGeneral: linen.DenseGeneral,
    nn.Einsum: linen.Einsum,
    nn.Conv: linen.Conv,
    nn.ConvTranspose: linen.ConvTranspose,
    nn.Embed: linen.Embed,
}
KINDS = (*_OURS, *_OURS.values())


class Found(NamedTuple):
    layer: Any  # what `where` is shown
    weight: str  # the kernel's key
    arrangement: Callable[[], Arrangement]  # raises if the layer cannot be converted


def is_layer_method(context: nn.module.InterceptorContext) -> bool:
    """Whether a layer's own code is about to run, and not a subclass's or a transform's."""
    kind = next((kind for kind in KINDS if isinstance(context.module, kind)), None)
    names = ("__call__", "attend", "setup") if kind is nn.Embed else ("__call__", "attend")
    if kind is None or context.method_name not in names or "_is_twin" in vars(context.module):
        return False
    own = inspect.unwrap(getattr(kind, context.method_name))
    return inspect.unwrap(context.orig_method.func) is own  # type: ignore[attr-defined]


def twin(layer: nn.Module, **changes: Any) -> _linen.QuantizedLayer:
    """Our layer with the settings of `layer`, which may be ours too."""
    kind = next(kind for kind in KINDS if isinstance(layer, kind))
    require_defaults(layer, kind)
    ours: Any = _OURS.get(kind, kind)
    names = {field.name for field in dataclasses.fields(ours)} - {"parent", "name"}
    result = ours(
        **{name: getattr(layer, name) for name in names if hasattr(layer, name)} | changes
    )
    object.__setattr__(result, "_is_twin", True)
    return result


def arrangement_in_call(layer: Any, args: Any, kwargs: Any) -> Arrangement:
    x, *others = (*args, *kwargs.values()) if "inputs" not in kwargs else _in_order(kwargs)
    return layer._arrangement(jax.numpy.asarray(x), *others)


def _in_order(kwargs: Mapping[str, Any]) -> list[Any]:
    return [kwargs["inputs"], *(value for name, value in kwargs.items() if name != "inputs")]


def from_a_call(module: nn.Module, variables: Variables, example: Any) -> dict[Path, Found]:
    found = {}

    def record(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if is_layer_method(context) and context.method_name != "setup":
            try:
                known: Any = arrangement_in_call(twin(layer, parent=None), args, kwargs)
            except (TypeError, ValueError) as error:  # this matters only if the layer is chosen
                known = error
            weight = "embedding" if hasattr(layer, "num_embeddings") else "kernel"
            shown = layer.clone(parent=None)
            found[layer.path] = Found(shown, weight, functools.partial(_given, known))
        return proceed(*args, **kwargs)

    # Only arrays are traced, so that a flag such as `train` stays what it is.
    arguments = example if isinstance(example, tuple) else (example,)
    leaves, tree = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def call(variables: Variables, arrays: dict[int, Any]) -> None:
        own = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        with nn.intercept_methods(record):
            module.apply(variables, *own, mutable=True, rngs=jax.random.key(0))

    jax.eval_shape(call, variables, arrays)
    return found


def _given(known: Arrangement | Exception) -> Arrangement:
    if isinstance(known, Exception):
        raise known
    return known


def from_params(module: nn.Module, params: Mapping[str, Any]) -> dict[Path, Found]:
    """A call checks each of these guesses."""
    entries, found = traverse_util.flatten_dict(params), {}
    for (*path, weight), kernel in entries.items():
        if weight not in ("kernel", "embedding"):
            continue
        name, shape = path[-1] if path else type(module).__name__, nn.unbox(kernel).shape
        bias = nn.unbox(entries.get((*path, "bias")))
        layer, arrangement = _guess(name, weight, shape, None if bias is None else bias.shape)
        if mark := entries.get((*path, _linen.MARK)):
            arrangement = mark.arrangement
        found[tuple(path)] = Found(layer, weight, functools.partial(_given, arrangement))
    return found


def _guess(
    name: str, weight: str, shape: tuple[int, ...], bias: tuple[int, ...] | None
) -> tuple[nn.Module, Arrangement | Exception]:
    """By the names that Flax gives, and else by rank. Further leading axes stack layers."""
    kind = re.sub(r"_\d+$", "", name)
    common: Any = {"name": name, "parent": None}
    if weight == "embedding":
        return nn.Embed(shape[-2], shape[-1], **common), _embedding.table_arrangement(*shape[-2:])
    common["use_bias"] = bias is not None
    if kind == "Einsum":
        return nn.Einsum(shape, **common), ValueError(
            "its axes show only in a call: pass example=."
        )
    if kind == "Dense" or len(shape) == 2:
        return nn.Dense(shape[-1], **common), Arrangement.plain(shape[-2:])
    if kind in ("query", "key", "value", "out"):  # the projections of attention
        shape, outputs = shape[-3:], 1 if kind == "out" else 2
    elif kind == "DenseGeneral" or (bias and len(bias) > 1 and bias == shape[-len(bias) :]):
        outputs = len(bias) if bias else len(shape) - 1
    else:
        shape = shape[len(bias) - 1 :] if bias else shape
        if len(shape) == 2:
            return nn.Dense(shape[-1], **common), Arrangement.plain(shape)
        convolution = nn.ConvTranspose if kind == "ConvTranspose" else nn.Conv
        return convolution(shape[-1], shape[:-2], **common), Arrangement.plain(shape)
    inputs, features = shape[:-outputs], shape[-outputs:]
    layer = nn.DenseGeneral(features, tuple(range(-len(inputs), 0)), **common)
    return layer, _general.general_arrangement((), inputs, features)

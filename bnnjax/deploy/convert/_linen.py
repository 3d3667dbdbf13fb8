"""Finds the layers of a linen model, and marks them in its variables."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax import nnx, traverse_util
from flax.core import FrozenDict

from bnnjax.deploy._sites import INPUT, KERNEL
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert import _linen_calls
from bnnjax.deploy.convert._twins import DEFAULTS, naming
from bnnjax.layers import _embedding, _general
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._mark import MARK, Mark, Variables, with_state_in_marks
from bnnjax.quant._learned import Learned

_WEIGHTS = ("kernel", "embedding")
_STAND_IN_LENGTH = 32  # of an input that is made up, along each axis that the params do not tell


class Found(NamedTuple):
    layer: Any  # what `where` is shown
    mark: Mark | Exception  # or why the layer cannot be converted


def check_quantizers(named: Mapping[str, Any]) -> None:
    for side, quantizer in named.items():
        if isinstance(quantizer, nn.Module | nnx.Module) and not isinstance(quantizer, Learned):
            raise TypeError(
                f"For linen, {side} must have no state, or be quant.Lsq or quant.RSign, got "
                f"{type(quantizer).__name__}. Build the model from layers.linen to use that."
            )


def offered(module: nn.Module, variables: Variables, example: Any) -> dict[Path, Found]:
    """Every kernel in the params. A call tells the most; a call also checks any guess later."""
    found = _from_params(module, variables["params"])
    if example is not None:
        _update_from_call(found, module, variables, example)
        return found
    # A file must record a convolution's settings, which only the layer itself can tell.
    for stand_in in _stand_ins(module, found):
        if all(getattr(each.mark, "settings", {}) is not None for each in found.values()):
            break
        with contextlib.suppress(Exception):  # whatever the model makes of it
            _update_from_call(found, module, variables, stand_in)
    return found


def with_marks(variables: Variables, chosen: Mapping[Path, Found]) -> Variables:
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    for path, (_, mark) in chosen.items():
        if isinstance(mark, Exception):
            with naming(path):
                raise mark
        if isinstance(old := entries.get(("params", *path, MARK)), Mark):
            mark = old.replace(settings=old.settings if mark.settings is None else mark.settings)
        entries["params", *path, MARK] = mark.replace(is_converted=True)
    nested = traverse_util.unflatten_dict(entries)
    return FrozenDict(nested) if isinstance(variables, FrozenDict) else nested


def converted(module: nn.Module, sites: list[Any]) -> nn.Module:
    marks = {site.path[1:]: site.mark.replace(state={}, is_frozen=False) for site in sites}
    return _linen_calls.intercepting(module, marks)


def _update_from_call(
    found: dict[Path, Found], module: nn.Module, variables: Variables, example: Any
) -> None:
    params = traverse_util.flatten_dict(variables["params"])

    def record(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if (path := layer.path if layer.scope else None) not in found:
            return proceed(*args, **kwargs)
        if not isinstance(layer, _linen_calls.KINDS):
            why = ValueError(f"it has a kernel, but is a {type(layer).__name__}.")
            found[path] = Found(layer.clone(parent=None), why)
        elif _linen_calls.is_layer_method(context) and context.method_name != "setup":
            mark: Any
            try:
                twin = _linen_calls.twin(layer, parent=None)
                mark = twin._mark(_linen_calls.arrangement_in_call(twin, args, kwargs))
            except (TypeError, ValueError) as error:  # this matters only if the layer is chosen
                found[path] = Found(layer.clone(parent=None), error)
            else:
                shape = nn.unbox(params[*path, mark.weight]).shape
                if shape[-len(mark.arrangement.shape) :] == mark.arrangement.shape:
                    found[path] = Found(layer.clone(parent=None), mark)
        return proceed(*args, **kwargs)

    # Only arrays are traced, so that a flag such as `train` stays what it is.
    leaves, tree = jax.tree.flatten(example if isinstance(example, tuple) else (example,))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def call(variables: Variables, arrays: dict[int, Any]) -> None:
        own = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        with nn.intercept_methods(record):
            module.apply(variables, *own, mutable=True, rngs=jax.random.key(0))

    jax.eval_shape(call, with_state_in_marks(variables), arrays)


def _stand_ins(module: nn.Module, found: Mapping[Path, Found]) -> Iterator[tuple[Any, ...]]:
    """The arguments that would suit each layer, if it were the first. Any flags are False."""
    signature = inspect.signature(module.__call__) if callable(module) else inspect.Signature()
    others = list(signature.parameters.values())[1:]
    flags = [False for p in others if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    shapes: dict[tuple[int, ...], Any] = {}
    for mark in (each.mark for each in found.values() if isinstance(each.mark, Mark)):
        lengths = [_STAND_IN_LENGTH] * max(len(mark.arrangement.groups) - 2, 1)
        if mark.weight == "embedding":
            shapes[1, *lengths] = np.int32
        else:
            shapes[1, *lengths, mark.features] = np.float32
            shapes.setdefault((1, *lengths, mark.arrangement.arranged[-1]), np.float32)
    return ((jax.ShapeDtypeStruct(*each), *flags) for each in shapes.items())


def _from_params(module: nn.Module, params: Mapping[str, Any]) -> dict[Path, Found]:
    entries, found = traverse_util.flatten_dict(params), {}
    for (*path, weight), kernel in entries.items():
        if weight not in _WEIGHTS or len(shape := nn.unbox(kernel).shape) < 2:
            continue
        bias = nn.unbox(entries.get((*path, "bias")))
        name = path[-1] if path else type(module).__name__
        layer, guess = _guess(name, weight, shape, None if bias is None else bias.shape)
        if isinstance(mark := entries.get((*path, MARK)), Mark):
            guess = mark
        elif isinstance(guess, Arrangement):
            settings: Any = None if hasattr(layer, "kernel_size") else FrozenDict()
            guess = Mark(
                DEFAULTS[INPUT], DEFAULTS[KERNEL], guess, weight, guess.arranged[-2], settings
            )
        found[tuple(path)] = Found(layer, guess)
    return found


def _guess(
    name: str, weight: str, shape: tuple[int, ...], bias: tuple[int, ...] | None
) -> tuple[nn.Module, Any]:
    """By the names that Flax gives, and else by rank. Further leading axes stack layers."""
    kind = re.sub(r"_\d+$", "", name)
    common: Any = {"name": name, "parent": None}
    if weight == "embedding":
        return nn.Embed(shape[-2], shape[-1], **common), _embedding.table_arrangement(*shape[-2:])
    common["use_bias"] = bias is not None
    if kind == "Einsum":
        why_not = ValueError("its axes show only in a call: pass example=.")
        return nn.Einsum(shape, **common), why_not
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

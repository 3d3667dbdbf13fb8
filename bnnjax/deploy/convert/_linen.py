"""Converts a linen model, whose layers exist only while it is called.

The result is a subclass of the module. During its methods, Flax's `intercept_methods` hands each
chosen layer's call to our layer, which reads the same params.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn
from flax import nnx, traverse_util
from flax.core import FrozenDict

from bnnjax.deploy._freeze import Variables, copied
from bnnjax.deploy.convert import _linen_layers
from bnnjax.deploy.convert._linen_layers import Found
from bnnjax.deploy.convert._request import (
    Path,
    Request,
    name_of,
    naming,
    require_some,
    warn_of_moved_weights,
)
from bnnjax.layers import _extras, _linen
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.layers._settings import settings_of
from bnnjax.quant._learned import Learned

_OF_QUANTIZERS = (*_extras.CALIBRATED, *_extras.OF_KERNEL, "input_step", "input_shift", _linen.MARK)


@dataclasses.dataclass(frozen=True)
class _Choice:
    mark: _linen.Mark
    input_quantizer: AnyQuantizer


def convert(
    module: nn.Module, variables: Variables, request: Request, example: Any
) -> tuple[nn.Module, Variables]:
    for name in ("kernel_quantizer", "input_quantizer"):
        quantizer = getattr(request, name)
        if isinstance(quantizer, nn.Module | nnx.Module) and not isinstance(quantizer, Learned):
            raise TypeError(
                f"For linen, {name} must have no state, or be quant.Lsq or quant.RSign, got "
                f"{type(quantizer).__name__}. Build the model from layers.linen to use that."
            )
    if example is None:
        offered = _linen_layers.from_params(module, variables["params"])
    else:
        offered = _linen_layers.from_a_call(_original(module), variables, example)
    chosen = [path for path, found in offered.items() if request.chooses(path, found.layer)]
    require_some(chosen, list(offered))
    entries = traverse_util.flatten_dict(copied(variables), keep_empty_nodes=True)
    choices = dict(getattr(module, "_bnnjax_choices", {}))
    for path in chosen:
        with naming(path):
            choices[path] = _choose(offered[path], request, entries, ("params", *path))
    converted = traverse_util.unflatten_dict(entries)
    kind = _subclass(type(_original(module)), choices)
    return _as(kind, module), FrozenDict(converted) if isinstance(
        variables, FrozenDict
    ) else converted


def _choose(found: Found, request: Request, entries: dict[Path, Any], path: Path) -> _Choice:
    """Also updates the layer's entries in the flat variables."""
    arrangement, weight = found.arrangement(), found.weight
    if isinstance(kernel := entries[*path, weight], FrozenKernel):
        raise ValueError("it is frozen, and no longer has its float weights.")
    if (*path, _extras.KERNEL_GRID[0]) in entries:
        warn_of_moved_weights()
    for name in _OF_QUANTIZERS:
        entries.pop((*path, name), None)
    # Without an example, a convolution's other settings are unknown. So files never record them.
    settings = settings_of(types.SimpleNamespace(input_quantizer=request.input_quantizer), (1, 1))
    mark = _linen.Mark(
        request.kernel_quantizer,
        arrangement.shape,
        settings,
        shaped=None if arrangement.is_plain else arrangement,
        weight=weight,
        input_quantizer=_linen.calibrated_part(request.input_quantizer),
    )
    entries[*path, _linen.MARK] = mark

    kernel, (*_, depth, columns) = nn.unbox(kernel), arrangement.arranged
    stack = arrangement.stack(kernel.shape)
    features = depth * getattr(found.layer, "feature_group_count", 1)
    for side, length in (("input", features), ("kernel", columns)):
        if isinstance(quantizer := getattr(request, f"{side}_quantizer"), Learned):
            first = quantizer._stacked(kernel if side == "kernel" else None, length, stack)
            entries[*path, _extras.learned_name(side, quantizer)] = first
    return _Choice(mark, request.input_quantizer)


def _original(module: nn.Module) -> nn.Module:
    return _as(type(module).__base__, module) if hasattr(module, "_bnnjax_choices") else module


def _as(kind: Any, module: nn.Module) -> nn.Module:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return kind(**{name: getattr(module, name) for name in fields if name != "parent"}, parent=None)


def _subclass(base: type[nn.Module], choices: Mapping[Path, _Choice]) -> type[nn.Module]:
    def intercepting(name: str) -> Callable[..., Any]:
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            root = () if self.scope is None else self.path
            with nn.intercept_methods(functools.partial(_intercept, choices, root)):
                return getattr(base, name)(self, *args, **kwargs)

        method.__name__, method.__doc__ = name, getattr(base, name).__doc__
        return nn.nowrap(method)

    def is_own_method(name: str) -> bool:
        is_function = inspect.isfunction(inspect.getattr_static(base, name))
        return (
            is_function and not hasattr(nn.Module, name) and name not in base.__dataclass_fields__
        )

    # `apply` may be given any function. The module's own methods are for when it lies in another.
    names = {"apply", "init_with_output", *filter(is_own_method, dir(base))}
    members: dict[str, Any] = {name: intercepting(name) for name in names}
    members |= {"_bnnjax_choices": choices, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _intercept(
    choices: Mapping[Path, _Choice],
    root: Path,
    proceed: Callable[..., Any],
    args: Any,
    kwargs: Any,
    context: nn.module.InterceptorContext,
) -> Any:
    layer = context.module
    path = layer.path[len(root) :] if layer.scope and layer.path[: len(root)] == root else None
    if path is None or (choice := choices.get(path)) is None:
        return proceed(*args, **kwargs)
    if not isinstance(layer, _linen_layers.KINDS):
        with naming(path):
            raise ValueError(f"it has a kernel, but is a {type(layer).__name__}.")
    if not _linen_layers.is_layer_method(context):
        return proceed(*args, **kwargs)
    mark, params = choice.mark, layer.scope.variables().get("params", {})  # type: ignore[union-attr]
    if context.method_name == "setup":  # an embedding's, which cannot read a frozen table
        if isinstance(table := params.get(mark.weight), FrozenKernel):
            return setattr(layer, mark.weight, table)
        return proceed(*args, **kwargs)

    with naming(path):
        quantizers = {"kernel_quantizer": mark.quantizer, "input_quantizer": choice.input_quantizer}
        twin = _linen_layers.twin(layer, **quantizers, parent=layer.scope.rewound())  # type: ignore[union-attr]
    if (real := _linen_layers.arrangement_in_call(twin, args, kwargs)) != mark.arrangement:
        raise ValueError(
            f"convert took the layer {name_of(path)} for one with a kernel "
            f"{mark.arrangement.arranged}, but it multiplies by {real.arranged}. Give convert an "
            "example input."
        )
    result = getattr(twin, context.method_name)(*args, **kwargs)
    if layer.is_initializing():
        layer.put_variable("params", _linen.MARK, mark)
    return result

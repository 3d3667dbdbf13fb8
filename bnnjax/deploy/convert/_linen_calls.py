"""Runs a linen model with our layers in the place of Flax's, which exist only during a call.

A converted module is a subclass of the user's. During its methods, Flax's `intercept_methods` hands
each chosen layer's call to our twin of it, which reads the same params.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import Scope

from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert._twins import DEFAULTS, name_of, naming, require_defaults
from bnnjax.layers import _linen, linen
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._mark import Mark, Variables, with_state_in_marks
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._quantizers import NAMES

_OURS: dict[type[nn.Module], type[_linen.QuantizedLayer]] = {
    nn.Dense: linen.Dense,
    nn.DenseGeneral: linen.DenseGeneral,
    nn.Einsum: linen.Einsum,
    nn.Conv: linen.Conv,
    nn.ConvTranspose: linen.ConvTranspose,
    nn.Embed: linen.Embed,
}
KINDS = (*_OURS, *_OURS.values())
_is_intercepting = contextvars.ContextVar("is_intercepting", default=False)


def intercepting(module: nn.Module, marks: Mapping[Path, Mark]) -> nn.Module:
    """`module`, with these layers converted too."""
    marks = {**getattr(module, "_bnnjax_marks", {}), **marks}
    base = type(module).__base__ if hasattr(module, "_bnnjax_marks") else type(module)
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    settings = {name: getattr(module, name) for name in fields if name != "parent"}
    return _subclass(base, marks)(**settings, parent=None)


def _subclass(base: Any, marks: Mapping[Path, Mark]) -> type[nn.Module]:
    def intercepted(name: str) -> Callable[..., Any]:
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            root = () if self.scope is None else self.path
            with _intercepted(marks, root):
                return getattr(base, name)(self, *args, **kwargs)

        method.__name__, method.__doc__ = name, getattr(base, name).__doc__
        return method

    def apply(self: nn.Module, variables: Variables, *args: Any, **kwargs: Any) -> Any:
        return intercepted("apply")(self, with_state_in_marks(variables), *args, **kwargs)

    def bind(self: nn.Module, variables: Variables, *args: Any, **kwargs: Any) -> nn.Module:
        return base.bind(self, with_state_in_marks(variables), *args, **kwargs)

    def clone(self: nn.Module, **changes: Any) -> nn.Module:
        """`bind` and `nn.apply` bind a module by this, and then hand it to the user's own code."""
        own = base.clone(self, **changes)
        if isinstance(changes.get("parent"), Scope) and not _is_intercepting.get():
            with _intercepted(marks, own.path):
                _convert_submodules(own, marks, own.path)
        return own

    def is_own_method(name: str) -> bool:
        is_function = inspect.isfunction(inspect.getattr_static(base, name))
        return is_function and name not in dir(nn.Module) and name not in base.__dataclass_fields__

    # `apply` may be given any function. The module's own methods are for when it lies in another.
    names = {"init_with_output", *filter(is_own_method, dir(base))}
    methods = {name: intercepted(name) for name in names}
    methods |= {"apply": apply, "bind": bind, "clone": clone}
    members: dict[str, Any] = {name: nn.nowrap(method) for name, method in methods.items()}
    members |= {"_bnnjax_marks": marks, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


@contextlib.contextmanager
def _intercepted(marks: Mapping[Path, Mark], root: Path) -> Iterator[None]:
    token = _is_intercepting.set(True)
    try:
        with nn.intercept_methods(functools.partial(_intercept, marks, root)):
            yield
    finally:
        _is_intercepting.reset(token)


def _convert_submodules(bound: nn.Module, marks: Mapping[Path, Mark], root: Path) -> None:
    """They can be reached, and called, without passing through a method of the whole model."""
    hasattr(bound, "_")  # looking for an attribute that it lacks runs its `setup`
    attributes = {name: value for name, value in vars(bound).items() if name != "parent"}
    for child in jax.tree.leaves(attributes):
        is_bound = isinstance(child, nn.Module) and child.scope
        if is_bound and not hasattr(type(child), "_bnnjax_marks"):
            depth = len(place := child.path[len(root) :])
            own = {path[depth:]: mark for path, mark in marks.items() if path[:depth] == place}
            object.__setattr__(child, "__class__", _subclass(type(child), own))
            _convert_submodules(child, marks, root)


def _intercept(
    marks: Mapping[Path, Mark],
    root: Path,
    proceed: Callable[..., Any],
    args: Any,
    kwargs: Any,
    context: nn.module.InterceptorContext,
) -> Any:
    layer = context.module
    path = layer.path[len(root) :] if layer.scope and layer.path[: len(root)] == root else None
    if path is None or (mark := marks.get(path)) is None:
        return proceed(*args, **kwargs)
    if not isinstance(layer, KINDS):
        with naming(path):
            raise ValueError(f"it has a kernel, but is a {type(layer).__name__}.")
    if not is_layer_method(context):
        return proceed(*args, **kwargs)
    if context.method_name == "setup":  # an embedding's, which would refuse a frozen table
        if isinstance(table := nn.unbox(layer.get_variable("params", mark.weight)), PackedKernel):
            return setattr(layer, mark.weight, table)
        return proceed(*args, **kwargs)

    with naming(path):
        quantizers = {side: getattr(mark, side) for side in NAMES}
        own = twin(layer, **quantizers, parent=layer.scope.rewound())  # type: ignore[union-attr]
    if (real := arrangement_in_call(own, args, kwargs)) != mark.arrangement:
        ours, theirs = (own.arranged for own in (mark.arrangement, real))
        raise ValueError(
            f"convert took the layer {name_of(path)} for one with a kernel {ours}, but it "
            f"multiplies by {theirs}{' in another order' * (ours == theirs)}. Give convert an "
            "example input, and load a file into the layers that it was saved from."
        )
    if layer.is_initializing():
        own._put_mark(mark)
    return getattr(own, context.method_name)(*args, **kwargs)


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
    settings = {
        name: getattr(layer, name)
        for name in names
        if hasattr(type(layer), name) or name in vars(layer)
    }
    result = ours(**DEFAULTS | settings | changes)
    object.__setattr__(result, "_is_twin", True)
    return result


def arrangement_in_call(layer: Any, args: tuple[Any, ...], kwargs: Any) -> Arrangement:
    named = sorted(kwargs, key=lambda name: name != "inputs")
    x, *rest = [*args, *(kwargs[name] for name in named)]
    return layer._arrangement(jax.numpy.asarray(x), *rest)

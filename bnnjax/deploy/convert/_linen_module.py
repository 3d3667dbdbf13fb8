"""A converted linen module: a subclass of the user's, whose `apply` is rewritten.

Where it is bound, or lies in another module, its methods go through that `apply` too.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from flax.core import Scope

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert._linen import as_class, float_class, with_marks
from bnnjax.deploy.rewrite import rewritten
from bnnjax.layers import _mark
from bnnjax.layers._linen import require_same_settings
from bnnjax.layers._mark import MARK, Mark, Variables

_is_applying = contextvars.ContextVar("is_applying", default=False)


def converted(module: nn.Module, copy: Copy) -> nn.Module:
    """`module`, converted for the variables in `copy`. Its `init` gives the same marks."""
    marks = {
        site.layer_path: site.mark.replace(state={}, is_frozen=False)
        for site in copy.marked_sites
        if site.mark.is_converted
    }
    return as_class(module, _subclass(float_class(module), marks))


def _marked(variables: Variables, marks: Mapping[Path, Mark]) -> Variables:
    """Float variables get the marks, and the blank state of their quantizers."""
    is_marked = any(site.mark.is_converted for site in Copy(variables).marked_sites)
    if is_marked or "params" not in variables or not marks:
        return variables
    copy = Copy(with_marks(variables, marks))
    for site in copy.marked_sites:
        if site.layer_path in marks:
            site.start_state()
    return copy.tree()


def _applying(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _is_applying.set(True)
    try:
        with nn.intercept_methods(_check_settings):
            return function(*args, **kwargs)
    finally:
        _is_applying.reset(token)


def _check_settings(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A file's convolution may have had other strides than the layer that it is loaded into."""
    layer = context.module
    mark = layer.get_variable("params", MARK) if layer.scope else None
    if isinstance(mark, Mark) and mark.is_rewritten:
        require_same_settings(layer, mark)
    return proceed(*args, **kwargs)


def _subclass(base: Any, marks: Mapping[Path, Mark]) -> type[nn.Module]:
    def apply(self: nn.Module, variables: Variables, *args: Any, **kwargs: Any) -> Any:
        given = _mark.with_state_in_marks(_marked(variables, marks))
        result = rewritten(lambda own: _applying(base.apply, self, own, *args, **kwargs), given)
        if kwargs.get("mutable", False) is False or "params" not in result[1]:
            return result
        # Flax hands the params back too, and has seen only their values.
        new, old = (traverse_util.flatten_dict(own["params"]) for own in (result[1], variables))
        kept = {key: x for key, x in old.items() if key in marks or key[:-1] in marks}
        return result[0], {**result[1], "params": traverse_util.unflatten_dict(new | kept)}

    def init_with_output(self: nn.Module, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        y, variables = _applying(base.init_with_output, self, rngs, *args, **kwargs)
        return y, _marked(variables, marks)

    def clone(self: nn.Module, **changes: Any) -> nn.Module:
        """`bind` and `nn.apply` bind a module by this, and then hand it to the user's own code."""
        own = base.clone(self, **changes)
        if isinstance(changes.get("parent"), Scope) and not _is_applying.get():
            _convert_submodules(own, marks)
        return own

    def through_apply(name: str) -> Callable[..., Any]:
        @functools.wraps(inspect.unwrap(getattr(base, name)), updated=())
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.scope is None or _is_applying.get():
                return getattr(base, name)(self, *args, **kwargs)
            scope, (module, variables) = self.scope, self.unbind()
            rngs = {stream: scope.make_rng(stream) for stream in scope.rngs}
            kwargs |= {"method": name, "mutable": scope.mutable}
            if self.is_initializing():
                y, changed = module.init_with_output(rngs, *args, **kwargs)
            else:
                y = module.apply(variables, *args, rngs=rngs, **kwargs)
                y, changed = (y, {}) if scope.mutable is False else y
            for collection, entries in changed.items():
                for key, value in entries.items():
                    scope.put_variable(collection, key, value)
            return y

        return method

    def is_own_method(name: str) -> bool:
        is_function = inspect.isfunction(inspect.getattr_static(base, name))
        return is_function and name not in dir(nn.Module) and name not in base.__dataclass_fields__

    methods = {name: through_apply(name) for name in filter(is_own_method, dir(base))}
    methods |= {"apply": apply, "init_with_output": init_with_output, "clone": clone}
    members: dict[str, Any] = {name: nn.nowrap(method) for name, method in methods.items()}
    return type(
        base.__name__, (base,), members | {"_float_class": base, "__module__": base.__module__}
    )


def _convert_submodules(bound: nn.Module, marks: Mapping[Path, Mark]) -> None:
    """A submodule can be called without passing through a method of the whole model."""
    hasattr(bound, "_")  # looking for an attribute that it lacks runs its `setup`
    attributes = {name: value for name, value in vars(bound).items() if name != "parent"}
    for child in jax.tree.leaves(attributes):
        if isinstance(child, nn.Module) and child.scope and not hasattr(child, "_float_class"):
            depth = len(place := child.path[len(bound.path) :])
            own = {path[depth:]: mark for path, mark in marks.items() if path[:depth] == place}
            object.__setattr__(child, "__class__", _subclass(type(child), own))
            _convert_submodules(child, own)

"""Copies a function together with the weights that it refers to.

A fused function is traced again for each new shape, and must find the same weights every time.
"""

import copy
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

_NNX_HOLDERS = nnx.Module | nnx.Variable | nnx.State
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "bnnjax")  # whose globals hold no user's weights
_MOST_DEPTH = 16  # references followed from the function
_UNCHANGED: Any = object()


class Snapshot:
    """Later updates of the weights, and of the names that they go by, do not reach this."""

    def __init__(self, function: Callable[..., Any]) -> None:
        modules: list[Any] = []

        def set_aside(weights: Any) -> Any:
            if not isinstance(weights, _NNX_HOLDERS):
                return weights
            modules.append(weights)
            return _Place(len(modules) - 1)

        self._function = _rebuilt(function, set_aside)
        # Split together, so that what they share stays shared.
        self._graph, state = nnx.split(modules)
        self._state = jax.tree.map(lambda leaf: leaf, state)

    def function(self) -> Callable[..., Any]:
        """With modules of its own: Flax lets one sow or be transformed only in its own trace."""
        modules = nnx.merge(self._graph, self._state, copy=True)
        return _rebuilt(self._function, lambda x: modules[x.index] if isinstance(x, _Place) else x)


class _Place:
    """Marks where a module was."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __call__(self) -> None:
        """Lets `functools.partial` hold it in place of a module. It is never called."""


def _rebuilt(root: Any, swap: Callable[[Any], Any]) -> Any:
    """`root` with `swap(weights)` for all weights in reach. Only what leads to them is copied."""
    seen: dict[int, tuple[Any, Any]] = {}  # keeps each object alive, so that no id is reused

    def visit(value: Any, depth: int) -> Any:
        if id(value) in seen or depth > _MOST_DEPTH:
            return seen.get(id(value), (value, _UNCHANGED))[1]
        seen[id(value)] = value, _UNCHANGED  # ends a cycle
        if isinstance(value, _NNX_HOLDERS | _Place | jax.Array | np.ndarray):
            seen[id(value)] = value, swap(value)
        else:
            parts, rebuild = _taken_apart(value)
            visited = {key: visit(part, depth + 1) for key, part in parts.items()}
            if changes := {key: new for key, new in visited.items() if new is not _UNCHANGED}:
                seen[id(value)] = value, rebuild(changes)
        return seen[id(value)][1]

    return root if (result := visit(root, 0)) is _UNCHANGED else result


def _taken_apart(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """What `value` refers to, by key, and a function that copies it with some of those changed."""
    parts: dict[Any, Any]
    if isinstance(value, types.FunctionType):
        return _function_parts(value), functools.partial(_changed_function, value)
    if isinstance(value, types.MethodType):
        parts = {"function": value.__func__, "self": value.__self__}
        return parts, lambda changes: types.MethodType(*(parts | changes).values())
    if type(value) is functools.partial:
        parts = {"func": value.func, "args": value.args, "keywords": value.keywords}

        def partial(changes: dict[Any, Any]) -> Any:
            func, args, keywords = (parts | changes).values()
            return functools.partial(func, *args, **keywords)

        return parts, partial
    if type(value) is dict:  # as a pytree, its keys would have to be sortable
        parts = dict(enumerate(itertools.chain.from_iterable(value.items())))

        def paired(changes: dict[Any, Any]) -> Any:
            flat = list((parts | changes).values())
            return dict(zip(flat[::2], flat[1::2], strict=True))

        return parts, paired
    if jax.tree_util.is_tree_node(type(value)):
        children, node = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
        parts = dict(enumerate(children))
        return parts, lambda changes: jax.tree.unflatten(node, (parts | changes).values())
    if _is_users_object(value):
        return vars(value), functools.partial(_changed_object, value)
    return {}, lambda _: value


def _is_users_object(value: Any) -> bool:
    kind = type(value)
    return (
        (kind.__new__ is object.__new__ or kind is types.SimpleNamespace)
        and hasattr(value, "__dict__")
        and not hasattr(kind, "__del__")  # a copy would release what the original holds
        and not isinstance(value, nn.Module)
        and not _is_library(kind.__module__)
    )


def _changed_object(value: Any, changes: dict[str, Any]) -> Any:
    changed = copy.copy(value)
    vars(changed).update(changes)
    return changed


def _function_parts(function: types.FunctionType) -> dict[Any, Any]:
    """Its defaults, its closure's cells by their place, and the globals that it names."""
    parts: dict[Any, Any] = {"*": function.__defaults__, "**": function.__kwdefaults__}
    for place, cell in enumerate(function.__closure__ or ()):
        try:
            parts[place] = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
    if not _is_library(function.__globals__.get("__name__", "")):
        names = function.__globals__.keys() & _names_in(function.__code__)
        parts |= {name: function.__globals__[name] for name in names}
    return parts


def _changed_function(function: types.FunctionType, changes: dict[Any, Any]) -> Any:
    names = {key: new for key, new in changes.items() if str(key).isidentifier()}
    cells = enumerate(function.__closure__ or ())
    changed = types.FunctionType(
        function.__code__,
        function.__globals__ | names if names else function.__globals__,
        function.__name__,
        changes.get("*", function.__defaults__),
        tuple(
            types.CellType(changes[place]) if place in changes else cell for place, cell in cells
        ),
    )
    changed.__kwdefaults__ = changes.get("**", function.__kwdefaults__)
    vars(changed).update(vars(function))
    return changed


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES

"""Walks over trees that hold NNX modules, linen variables and arrays.

Flax's own graph functions would do, but take several times as long as reading a small file does.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from bnnjax._core import _inputs
from bnnjax._dispatch import _internals
from bnnjax.layers._mark import Box, Mark, entries_of, is_marked
from bnnjax.layers._nnx import Tag
from bnnjax.quant import Uniform

Path = tuple[Any, ...]
Visit = Callable[[Path, Any], Any]

NOT_WEIGHTS = (nnx.RngState, nnx.Intermediate, Tag)
_ARRAYS = (np.ndarray, jax.ShapeDtypeStruct, _inputs.Coded, jax.Array)
_GRAPH_NODES = (nnx.Pytree, nnx.Variable)
_WHOLE = (*_GRAPH_NODES, nn.Partitioned, _inputs.Coded, Box, Mark, Uniform)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def path_of(keys: Any) -> Path:
    return tuple(next(getattr(k, n) for n in ("key", "idx", "name") if hasattr(k, n)) for k in keys)


def is_whole(node: Any) -> bool:
    """Whether a node is walked by rules of its own, and not as a pytree."""
    return issubclass(type(node), _WHOLE)


def _is_graph_node(node: Any) -> bool:
    return issubclass(type(node), (*_GRAPH_NODES, Box, nn.Partitioned))


def _attributes(module: nnx.Pytree) -> list[tuple[str | int, Any]]:
    """In Flax's order, which decides under which path a shared module is found."""
    names = [n for n in _internals.data_attributes(module) if not n.startswith("_pytree__")]
    keys: list[str | int] = [*sorted(int(name) for name in names if name.isdecimal())]
    keys += sorted(name for name in names if not name.isdecimal())
    return [(key, vars(module)[str(key)]) for key in keys]


def cloned(node: Any, copies: dict[int, Any]) -> Any:
    """As `nnx.clone`. Calls with the same `copies` keep shared nodes shared."""
    if not _is_graph_node(node):
        if not jax.tree_util.is_tree_node(type(node)):
            return node
        return jax.tree.map(
            lambda x: cloned(x, copies) if _is_graph_node(x) else x, node, is_leaf=_is_graph_node
        )
    if isinstance(node, Box):
        return Box(node.entries)
    if isinstance(node, nn.Partitioned):
        return node.replace(value=cloned(node.value, copies))
    if id(node) not in copies and isinstance(node, nnx.Variable):
        copies[id(node)] = node.copy()
    elif id(node) not in copies:
        copy = copies[id(node)] = object.__new__(type(node))
        vars(copy).update(vars(node))
        vars(copy).update(
            {n: cloned(vars(node)[n], copies) for n in _internals.data_attributes(node)}
        )
    return copies[id(node)]


def modules(path: Path, node: Any, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """As `nnx.iter_modules`, and the boxes too."""
    if isinstance(node, nnx.Variable | nn.Partitioned):
        node = node.value if isinstance(node, nn.Partitioned) else node.get_raw_value()
    if isinstance(node, Box):
        yield path, node
    elif issubclass(type(node), nnx.Pytree):
        if id(node) not in seen:
            seen.add(id(node))
            yield from [(path, node)] if isinstance(node, nnx.Module) else ()
            for key, child in _attributes(node):
                yield from modules((*path, key), child, seen)
    elif jax.tree_util.is_tree_node(type(node)) and not is_whole(node):
        for keys, leaf in jax.tree.leaves_with_path(node, is_whole):
            yield from modules((*path, *path_of(keys)), leaf, seen)


class ArrayMap:
    """Puts `visit(path, array)` in the place of each weight. `others` maps any other state.

    It changes modules, variables and the params of linen layers in place. Packed and quantized
    arrays count as one. It skips what `calibrate` has chosen.
    """

    def __init__(self, visit: Visit, others: Visit | None) -> None:
        self._visit, self._others = visit, others
        self._open: set[int] = set()  # the enclosing modules, to stop at a cycle
        self._first_paths: dict[int, Path] = {}  # of each variable

    def __call__(self, path: Path, node: Any, is_data: bool = True) -> Any:
        """Outside a module, and inside a variable, every leaf `is_data`: a number too."""
        if issubclass(kind := type(node), nnx.Variable):
            self._variable(path, node)
        elif issubclass(kind, nnx.Pytree):
            self._module(path, node)
        elif isinstance(node, _ARRAYS):
            return self._visit(path, node)
        elif node is None or issubclass(kind, Mark | Uniform):
            pass
        elif issubclass(kind, nn.Partitioned):
            return node.replace(value=self(path, node.value, is_data))
        elif is_marked(node):
            entries = entries_of(node)
            entries.update({key: self((*path, key), x, is_data) for key, x in entries.items()})
        elif jax.tree_util.is_tree_node(kind):
            leaves, structure = jax.tree.flatten_with_path(node, is_whole)
            new = [self((*path, *path_of(keys)), leaf, is_data) for keys, leaf in leaves]
            if any(x is not old for x, (_, old) in zip(new, leaves, strict=True)):
                return jax.tree.unflatten(structure, new)
        elif is_data:
            return self._visit(path, node)
        return node

    def _variable(self, path: Path, variable: nnx.Variable) -> None:
        old, first = variable.get_raw_value(), self._first_paths.setdefault(id(variable), path)
        if not issubclass(type(variable), NOT_WEIGHTS):
            new = self(path, old)
        else:
            new = self._others(path, old) if self._others and first == path else old
        if new is old:
            return
        if first != path:
            raise ValueError(
                f"{_inputs.shown(dotted(first))} and {_inputs.shown(dotted(path))} are tied in "
                "like, but were saved as separate weights."
            )
        variable.set_raw_value(new)

    def _module(self, path: Path, module: nnx.Pytree) -> None:
        if id(module) in self._open:
            return
        self._open.add(id(module))
        for key, old in _attributes(module):
            if (new := self((*path, key), old, is_data=False)) is not old:
                setattr(module, str(key), nnx.data(new))
        self._open.remove(id(module))

"""A private copy of a model or of any tree, with its quantized layers and its arrays by path."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import jax
from flax import linen as nn
from flax import nnx

from bnnjax.deploy import _walk
from bnnjax.deploy._sites import LinenSite, NnxSite, Site
from bnnjax.deploy._walk import Path, Visit
from bnnjax.layers import _mark
from bnnjax.layers._mark import Variables
from bnnjax.layers._nnx import QuantizedLayer

LinenPair = tuple[nn.Module, Variables]


def is_linen_pair(model: Any) -> TypeGuard[LinenPair]:
    """Whether this is `(module, variables)`, as `freeze` returns them."""
    return isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module)


def module_and_tree(function: str, model: Any, variables: Any) -> tuple[nn.Module | None, Any]:
    """None and an NNX model, or a linen module and its variables, however they were passed."""
    if is_linen_pair(model) and variables is None:
        model, variables = model
    if isinstance(model, nnx.Module) and variables is None:
        return None, model
    if isinstance(model, nn.Module) and _is_variables(variables):
        return model, variables
    given = type(model).__name__ + ("" if variables is None else f" and {type(variables).__name__}")
    raise TypeError(
        f"{function} takes an NNX module, or a linen module and its variables, {{'params': ...}}, "
        f"got {given}."
    )


def with_own_buffers(tree: Any, original: Any) -> Any:
    """Copies the arrays that are still the original's, which training may go on to donate."""
    theirs = {id(leaf) for leaf in jax.tree.leaves(_state(original))}

    def own(leaf: Any) -> Any:
        return leaf.copy() if id(leaf) in theirs and hasattr(leaf, "copy") else leaf

    if not isinstance(tree, nnx.Module):
        return jax.tree.map(own, tree)
    graph, state = nnx.split(tree)
    return nnx.merge(graph, jax.tree.map(own, state))


def _state(tree: Any) -> Any:
    return nnx.state(tree) if isinstance(tree, nnx.Module) else tree


def _is_variables(node: Any) -> bool:
    return isinstance(node, Mapping) and "params" in node


class Copy:
    """It shares its arrays with the original, and nothing else."""

    def __init__(self, tree: Any) -> None:
        def is_node(node: Any) -> bool:
            return _walk.is_whole(node) or _mark.is_marked(node)

        def copied(node: Any) -> Any:
            return dict(node) if _mark.is_marked(node) else _walk.cloned(node, copies)

        copies: dict[int, Any] = {}
        tree = _map_variables(_mark.with_state_in_marks, tree)
        nodes, self._structure = jax.tree.flatten_with_path(tree, is_node)
        self._nodes = {_walk.path_of(keys): copied(node) for keys, node in nodes}
        self._find_layers()

    def _find_layers(self) -> None:
        seen: set[int] = set()
        self.modules = [found for x in self._nodes.items() for found in _walk.modules(*x, seen)]
        self.sites: list[Site] = [
            *(NnxSite(path, x) for path, x in self.modules if isinstance(x, QuantizedLayer)),
            *(LinenSite(*x) for x in self._nodes.items() if _mark.is_marked(x[1])),
        ]

    def tree(self, state_in_marks: bool = False) -> Any:
        tree = jax.tree.unflatten(self._structure, self._nodes.values())
        has_marks = any(isinstance(site, LinenSite) for site in self.sites) and not state_in_marks
        return _map_variables(_mark.with_state_in_collection, tree) if has_marks else tree

    def set_inference_mode(self) -> None:
        def has_modes(module: nnx.Module) -> bool:
            flags = ("deterministic", "use_running_average")
            return type(module).eval is not nnx.Module.eval or any(
                hasattr(module, n) for n in flags
            )

        for path, node in self.modules if any(has_modes(x) for _, x in self.modules) else ():
            if path in self._nodes:
                node.eval()

    def map_modules(self, function: Callable[[Path, Any], Any]) -> None:
        """Puts `function(path, module)` in the place of each NNX module."""

        def replaced(prefix: Path, path: Path, node: Any) -> Any:
            return function((*prefix, *path), node) if isinstance(node, nnx.Module) else node

        for prefix, node in self._nodes.items():
            if isinstance(node, nnx.Module):
                self._nodes[prefix] = nnx.recursive_map(functools.partial(replaced, prefix), node)
        self._find_layers()

    def arrays(self) -> dict[Path, Any]:
        """The weights, by every path that leads to one."""
        found: dict[Path, Any] = {}
        self.map_arrays(found.setdefault)
        return found

    def map_arrays(self, visit: Visit, others: Visit | None = None) -> None:
        """As an `ArrayMap` does."""
        mapped = _walk.ArrayMap(visit, others)
        self._nodes = {path: mapped(path, node) for path, node in self._nodes.items()}


def _map_variables(function: Callable[[Variables], Variables], tree: Any) -> Any:
    def is_leaf(node: Any) -> bool:
        return _walk.is_whole(node) or _is_variables(node)

    return jax.tree.map(lambda x: function(x) if _is_variables(x) else x, tree, is_leaf=is_leaf)

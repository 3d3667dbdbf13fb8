"""A private copy of a model or of any tree, with its quantized layers and its arrays by path."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from bnnjax.deploy import _walk
from bnnjax.deploy._sites import MarkedSite, NnxSite, Site
from bnnjax.deploy._walk import Path, Visit
from bnnjax.layers import _mark
from bnnjax.layers._mark import Variables
from bnnjax.layers._nnx import QuantizedLayer


def _is_variables(node: Any) -> bool:
    return isinstance(node, Mapping) and "params" in node


def _is_layers_params(node: Any) -> bool:
    return isinstance(node, Mapping) and _mark.is_marked(node)


class Copy:
    """A copy of a tree that shares only its arrays with the original."""

    def __init__(self, tree: Any) -> None:
        def is_node(node: Any) -> bool:
            return _walk.is_whole(node) or _mark.is_marked(node)

        def copied(node: Any) -> Any:
            return dict(node) if _is_layers_params(node) else _walk.cloned(node, copies)

        copies: dict[int, Any] = {}
        tree = _map_variables(_mark.with_state_in_marks, tree)
        nodes, self._structure = jax.tree.flatten_with_path(tree, is_node)
        self._nodes = {_walk.path_of(keys): copied(node) for keys, node in nodes}
        self._find_layers()

    def _find_layers(self) -> None:
        seen: set[int] = set()
        found = [each for item in self._nodes.items() for each in _walk.modules(*item, seen)]
        found += [item for item in self._nodes.items() if _is_layers_params(item[1])]
        self.modules = [(path, x) for path, x in found if isinstance(x, nnx.Module)]
        self.marked_sites = [MarkedSite(path, x) for path, x in found if _mark.is_marked(x)]
        layers = (NnxSite(path, x) for path, x in self.modules if isinstance(x, QuantizedLayer))
        self.sites: list[Site] = [*layers, *self.marked_sites]
        self.has_boxes = any(site.is_boxed for site in self.marked_sites)

    def tree(self, state_in_marks: bool = False) -> Any:
        tree = jax.tree.unflatten(self._structure, self._nodes.values())
        has_marks = self.marked_sites and not state_in_marks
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
        """Applies an `ArrayMap`. In a tree with boxes, such as Equinox's, it skips code leaves."""

        def unless_code(path: Path, leaf: Any) -> Any:
            return leaf if callable(leaf) or isinstance(leaf, str) else visit(path, leaf)

        mapped = _walk.ArrayMap(unless_code if self.has_boxes else visit, others)
        self._nodes = {path: mapped(path, node) for path, node in self._nodes.items()}


def _map_variables(function: Callable[[Variables], Variables], tree: Any) -> Any:
    def is_leaf(node: Any) -> bool:
        return _walk.is_whole(node) or _is_variables(node)

    return jax.tree.map(lambda x: function(x) if _is_variables(x) else x, tree, is_leaf=is_leaf)

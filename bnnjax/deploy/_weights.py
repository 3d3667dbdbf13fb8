"""The names of a frozen model's weights: their paths, joined by dots."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from bnnjax.layers import _nnx
from bnnjax.layers._frozen import FrozenKernel

WEIGHTS = nnx.Not((nnx.RngState, nnx.Intermediate))


def is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_weights(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Each leaf of a tree that has no modules or variables in it, in order."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    named = {dotted(path): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise ValueError("Two weights have the same dotted path: rename the keys that hold a dot.")
    return named


def module_settings(tree: Any) -> dict[str, str]:
    """The settings that whole models want compared, by the name of a weight that carries them."""
    return {
        dotted((*prefix, *path, name)): text
        for prefix, node in jax.tree.leaves_with_path(tree, is_module)
        for path, module in (nnx.iter_modules(node) if is_module(node) else ())
        for name, text in getattr(module, "_settings_in_files", dict)().items()
    }


def frozen_kernels(tree: Any) -> dict[str, FrozenKernel]:
    """Each frozen kernel, by the name of its words or floats."""
    kernels: dict[str, Any] = {}
    nodes = jax.tree.leaves_with_path(tree, lambda n: is_module(n) or isinstance(n, FrozenKernel))
    for prefix, node in nodes:
        kernels[dotted((*prefix, "data"))] = node
        for path, layer in nnx.iter_modules(node) if is_module(node) else ():
            if isinstance(layer, _nnx.QuantizedLayer):
                kernels[dotted((*prefix, *path, layer._weight))] = _nnx.kernel_of(layer)
    return {name: kernel for name, kernel in kernels.items() if isinstance(kernel, FrozenKernel)}

"""The names of a frozen model's weights: their attribute paths, joined by dots."""

from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from bnnjax.deploy._freeze import Variables
from bnnjax.layers import _nnx
from bnnjax.layers._frozen import FrozenKernel

WEIGHTS = nnx.Not((nnx.RngState, nnx.Intermediate))


def named_weights(model: nnx.Module | Variables) -> dict[str, Any]:
    """Every array but random state and sown values, in the order of the model's leaves."""
    is_nnx = isinstance(model, nnx.Module)
    tree = nnx.as_pure(nnx.state(model, WEIGHTS)) if is_nnx else model
    leaves = jax.tree.leaves_with_path(tree)
    named = {_name(path): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise ValueError("Two weights have the same dotted path: rename the keys that hold a dot.")
    return named


def frozen_kernels(model: nnx.Module | Variables) -> dict[str, FrozenKernel]:
    """Each frozen kernel, by the name of its words or floats."""
    kernels: Iterable[tuple[str, Any]]
    if isinstance(model, nnx.Module):
        kernels = (
            (_name((*path, "kernel")), _nnx.kernel_of(layer))
            for path, layer in nnx.iter_modules(model)
            if isinstance(layer, _nnx.QuantizedLayer)
        )
    else:
        leaves = jax.tree.leaves_with_path(model, lambda node: isinstance(node, FrozenKernel))
        kernels = ((_name((*path, "data")), leaf) for path, leaf in leaves)
    return {name: kernel for name, kernel in kernels if isinstance(kernel, FrozenKernel)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")

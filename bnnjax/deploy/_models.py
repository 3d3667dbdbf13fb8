"""The kinds of model: an NNX module, a linen module with variables, a function with params."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import jax
from flax import linen as nn
from flax import nnx

from bnnjax._core._inputs import split_arrays
from bnnjax.deploy._copy import Copy
from bnnjax.deploy.rewrite import Converted
from bnnjax.layers import _mark

Code = nn.Module | Converted | None  # None for an NNX model, which holds its own code
Pair = tuple[Callable[..., Any], Any]


def is_pair(model: Any) -> TypeGuard[Pair]:
    """Whether this is `(module, variables)` or `(apply, params)`, and no tuple of two models."""
    if not (isinstance(model, tuple) and len(model) == 2):
        return False
    is_function = callable(model[0]) and not jax.tree_util.is_tree_node(type(model[0]))
    return isinstance(model[0], nn.Module | Converted) or (is_function and not _is_nnx(model[0]))


def _is_nnx(model: Any) -> bool:
    return isinstance(model, nnx.Module)


def code_and_tree(function: str, model: Any, variables: Any) -> tuple[Code, Any]:
    """Splits a model into code and arrays. A function's params get their quantizers' state."""
    if is_pair(model) and variables is None:
        model, variables = model
    if _is_nnx(model) and variables is None:
        return None, model
    if isinstance(model, nn.Module) and isinstance(variables, Mapping) and "params" in variables:
        return model, variables
    if variables is not None and callable(model) and not isinstance(model, nn.Module | nnx.Module):
        own = model if isinstance(model, Converted) else Converted(model)
        return Converted(own.apply), _mark.with_state(variables, own.quantizers)[0]
    given = type(model).__name__ + ("" if variables is None else f" and {type(variables).__name__}")
    raise TypeError(
        f"{function} takes an NNX module, a linen module and its variables, {{'params': ...}}, or "
        f"a function apply(params, ...) and its params, got {given}."
    )


def model_of(code: Code, copy: Copy, original: Any) -> Any:
    """Undoes `code_and_tree`. It copies the original's arrays, which training may later donate."""
    tree = with_own_buffers(copy.tree(state_in_marks=isinstance(code, Converted)), original)
    if isinstance(code, Converted):
        tree, quantizers = _mark.without_state(tree)
        code = Converted(code.apply, quantizers)
    return tree if code is None else (code, tree)


def with_own_buffers(tree: Any, original: Any) -> Any:
    leaves = jax.tree.leaves(nnx.state(original) if _is_nnx(original) else original)
    theirs, copies = set(map(id, leaves)), {}

    def own(leaf: Any) -> Any:
        if id(leaf) in theirs and hasattr(leaf, "copy") and id(leaf) not in copies:
            copies[id(leaf)] = leaf.copy()
        return copies.get(id(leaf), leaf)

    if not _is_nnx(tree):
        return jax.tree.map(own, tree)
    graph, state = nnx.split(tree)
    return nnx.merge(graph, jax.tree.map(own, state))


def as_function(
    code: Code, tree: Any, method: Any = None, **options: Any
) -> tuple[Callable[..., Any], list[Any]]:
    """`apply(arrays, *args, **kwargs)`, and the arrays. NNX takes `method`, linen `options`."""
    graph: Any = None
    graph, state = nnx.split(tree) if code is None else (None, tree)
    arrays, rebuild = split_arrays(state)

    def apply(arrays: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(code, nn.Module):
            return code.apply(rebuild(arrays), *args, **options | kwargs)
        if code:
            return code(rebuild(arrays), *args, **kwargs)
        # Flax lets a module sow or be transformed only in the trace that made it.
        model = nnx.merge(graph, rebuild(arrays), copy=True)
        return (method or operator.call)(model, *args, **kwargs)

    return apply, arrays

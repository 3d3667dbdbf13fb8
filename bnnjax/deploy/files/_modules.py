"""Takes the weights out of an NNX module, and puts others in their place."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bnnjax._core import _inputs
from bnnjax.deploy._weights import WEIGHTS, dotted


class _Held(nnx.Variable):
    """Wraps a module's attribute for a while. Bare, Flax would take it apart or pass it by."""


class SplitModule:
    """For a private copy of a module, which is changed. `prefix` is its path in the model."""

    def __init__(self, module: nnx.Module, prefix: Any, names_in_file: Collection[str]) -> None:
        def held(attribute: tuple[Any, ...], path: Any, leaf: Any) -> Any:
            # An abstract array may also be a plain setting, which the file then does not hold.
            if _is_abstract(leaf) and dotted((*prefix, *attribute, *path)) in names_in_file:
                return _Held(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
            return _Held(leaf) if isinstance(leaf, _inputs.Coded) else leaf

        self._holds = _map_attributes(module, _needs_holding, held)
        parts: Any = nnx.split(module, WEIGHTS, ...)
        self._graph, self.weights, self._unsaved = parts

    def merged(self, weights: nnx.State) -> nnx.Module:
        module = nnx.merge(self._graph, weights, jax.tree.map(_concrete, self._unsaved))
        if self._holds:
            _map_attributes(module, _is_held, lambda _, __, x: x.get_value() if _is_held(x) else x)
        return module


def _is_abstract(leaf: Any) -> bool:
    """A bare attribute of a module from `nnx.eval_shape` is left as a tracer."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or _inputs.is_traced(leaf)


def _needs_holding(leaf: Any) -> bool:
    return isinstance(leaf, _inputs.Coded) or (not _is_opaque(leaf) and _is_abstract(leaf))


def _is_held(leaf: Any) -> bool:
    return type(leaf) is _Held


def _is_opaque(node: Any) -> bool:
    return issubclass(type(node), nnx.Variable | nnx.Pytree | _inputs.Coded)


def _map_attributes(
    module: nnx.Module, is_wanted: Callable[[Any], bool], function: Callable[..., Any]
) -> bool:
    """Maps `function(attribute's path, leaf's path, leaf)`, and tells if any leaf changed."""
    changed = False
    for path, owner in list(nnx.iter_modules(module)):
        for name, value in list(vars(owner).items()):
            if any(map(is_wanted, leaves := jax.tree.leaves(value, _is_opaque))):
                each = functools.partial(function, (*path, name))
                mapped = jax.tree.map_with_path(each, value, is_leaf=_is_opaque)
                if any(map(operator.is_not, leaves, jax.tree.leaves(mapped, _is_opaque))):
                    setattr(owner, name, nnx.data(mapped))
                    changed = True
    return changed


def _concrete(leaf: Any) -> jax.Array:
    """What is not saved is `like`'s, or zeros and seed 0 where that is abstract."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.copy()
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), leaf.shape)
    return jnp.zeros(leaf.shape, leaf.dtype)

"""Derivative rules. `custom_jvp` keeps its rule in a second derivative of `scan`.

Before 0.12, jax differentiates a `scan` by replacing each `custom_jvp` in it with its body. The
next derivative is then the body's: zero, for anything that rounds. So on those versions the body
ends in a primitive that returns its first operand, and has the derivative of the whole function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from bnnjax._core._inputs import is_traced
from bnnjax._dispatch._internals import KEEPS_RULE


def custom_jvp(function: Callable[..., jax.Array], static: int = 0) -> jax.custom_jvp:
    """Decorates a function that returns one array. Its first `static` arguments are not arrays."""

    @functools.wraps(function)
    def body(*args: Any) -> jax.Array:
        leaves, tree = jax.tree.flatten(args[static:])
        settings, y = args[:static], function(*args)

        def whole(*leaves: jax.Array) -> jax.Array:
            return result(*settings, *jax.tree.unflatten(tree, leaves))

        return KEEPS_RULE.bind(y, *leaves, whole=whole) if any(map(is_traced, leaves)) else y

    loses_rules = jax.__version_info__ < (0, 12)
    result = jax.custom_jvp(body if loses_rules else function, tuple(range(static)))
    return result


def jvp_of_moving(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp` with respect to only those arguments whose tangent is not a symbolic zero."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)}

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        return function(*(moved.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def differentiated_as(function: Callable[..., Any], twin: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Under a derivative, `twin` runs in its place."""
    leaves, tree = jax.tree.flatten(args)
    if not any(map(is_traced, leaves)):
        return function(*args)

    def flat(own: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *leaves: own(*jax.tree.unflatten(tree, leaves))

    both = jax.custom_jvp(flat(function))
    both.defjvp(functools.partial(jvp_of_moving, flat(twin)), symbolic_zeros=True)
    return both(*leaves)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, whole: Any) -> tuple[Any, Any]:
    return jvp_of_moving(whole, primals[1:], tangents[1:])


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, whole: Any) -> tuple[Any, int]:
    (y, *leaves), (axis, *leaf_axes) = arrays, axes
    size = next(x.shape[i] for x, i in zip(arrays, axes, strict=True) if i is not None)
    y = jax.lax.broadcast(y, (size,)) if axis is None else jnp.moveaxis(y, axis, 0)
    return KEEPS_RULE.bind(y, *leaves, whole=jax.vmap(whole, tuple(leaf_axes))), 0


KEEPS_RULE.def_impl(lambda y, *_, whole: y)
KEEPS_RULE.def_abstract_eval(lambda y, *_, whole: y)
mlir.register_lowering(KEEPS_RULE, lambda ctx, y, *_, whole: [y])
ad.primitive_jvps[KEEPS_RULE] = _jvp
batching.primitive_batchers[KEEPS_RULE] = _batch

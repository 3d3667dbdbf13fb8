"""A `jax.custom_jvp` that keeps its rule in a second derivative of `scan`.

Before 0.12, jax differentiates a `scan` by replacing each `custom_jvp` in it with its body. The
next derivative is then the body's: zero, for anything that rounds. So on those versions the body
ends in a primitive that returns its first operand, and has the derivative of the whole function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from bnnjax._core._inputs import is_traced
from bnnjax._dispatch._internals import KEEPS_RULE


def custom_jvp(function: Callable[..., jax.Array], static: int = 0) -> jax.custom_jvp:
    """For a function that returns one array. Its first `static` arguments are not arrays."""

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


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, whole: Any) -> tuple[Any, Any]:
    leaves = primals[1:]
    moving = {i: t for i, t in enumerate(tangents[1:]) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, jax.Array]) -> jax.Array:
        return whole(*(moved.get(i, x) for i, x in enumerate(leaves)))

    return jax.jvp(function, ({i: leaves[i] for i in moving},), (moving,))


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

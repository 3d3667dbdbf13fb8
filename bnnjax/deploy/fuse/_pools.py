"""Faster forms of a traced max-pool."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._window import Window
from bnnjax.deploy.fuse._graph import Graph, Node

_GEOMETRY = ("window_dimensions", "window_strides", "padding")
_MOST_UNROLLED_TAPS = 16


def or_pool(pool: Node, words: jax.Array) -> jax.Array:
    """`pool` on packed signs."""
    if pool.name == "reduce_max":
        return jnp.bitwise_or.reduce(words, axis=pool.params["axes"])
    geometry = (pool.params[name] for name in _GEOMETRY)
    return lax.reduce_window(words, np.uint32(0), lax.bitwise_or, *geometry)


def unroll_pools(graph: Graph) -> None:
    """Makes small float pools maxima of shifted views, which XLA vectorizes on a CPU."""
    for node in graph.nodes:
        if node.name == "reduce_window_max" and (window := _small_window(node)):
            node.rewritten = functools.partial(_unrolled_pool, window)


def _small_window(pool: Node) -> Window | None:
    shape, strides, padding = (pool.params[name] for name in _GEOMETRY)
    window = Window(shape[1:-1], strides[1:-1], pool.params["window_dilation"][1:-1], padding[1:-1])
    result = pool.outputs[0].aval
    is_spatial = result.ndim >= 3 and all(
        (shape[end], strides[end], tuple(padding[end])) == (1, 1, (0, 0)) for end in (0, -1)
    )
    is_plain = set(pool.params["base_dilation"]) == {1} and 0 not in result.shape
    fits = window.taps <= _MOST_UNROLLED_TAPS and _inputs.is_float(result)
    return window if is_spatial and is_plain and fits else None


def _unrolled_pool(window: Window, x: jax.Array) -> jax.Array:
    # Without the barriers XLA would fuse the neighbouring steps in, and redo them for every tap.
    views = window.views(lax.optimization_barrier(x), pad_value=-np.inf)
    return lax.optimization_barrier(functools.reduce(lax.max, views))

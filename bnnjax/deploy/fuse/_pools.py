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


def pool_planes(pool: Node, planes: list[jax.Array]) -> list[jax.Array]:
    """`pool` on unsigned codes, given as their bit planes from the lowest up."""
    zeros = [np.uint32(0)] * len(planes)
    if pool.name == "reduce_max" and len(planes) == 1:
        return [jnp.bitwise_or.reduce(planes[0], axis=pool.params["axes"])]
    if pool.name == "reduce_max":
        return lax.reduce(planes, zeros, _larger, pool.params["axes"])
    geometry = (pool.params[name] for name in _GEOMETRY)
    if len(planes) == 1:
        return [lax.reduce_window(planes[0], zeros[0], lax.bitwise_or, *geometry)]
    return lax.reduce_window(planes, zeros, _larger, *geometry)


def _larger(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
    """The larger code in each bit position. The highest plane in which they differ decides."""
    is_larger = a[0] & ~b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        is_larger = x & ~y | is_larger & ~(x ^ y)
    return [x & is_larger | y & ~is_larger for x, y in zip(a, b, strict=True)]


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

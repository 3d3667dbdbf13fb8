"""What Keras's layers without weights compute, on batches with their channels last."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def average_pool(x: jax.Array, window: Any, strides: Any, padding: str) -> jax.Array:
    if padding == "VALID" and x.shape[1:-1] == window:  # Larq Zoo's global pooling
        return reduce_image(x, jnp.mean, keepdims=True)
    return nnx.avg_pool(x, window, strides, padding, count_include_pad=False)


def reduce_image(x: jax.Array, reduce: Callable[..., jax.Array], keepdims: bool) -> jax.Array:
    return reduce(x, tuple(range(1, x.ndim - 1)), keepdims=keepdims)


def pad_image(x: jax.Array, edges: Any, gaps: Any = None) -> jax.Array:
    inner = [(*pair, gap) for pair, gap in zip(edges, gaps or [0] * len(edges), strict=True)]
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *inner, (0, 0, 0)])


def spread(x: jax.Array, strides: tuple[int, ...]) -> jax.Array:
    return pad_image(x, [(0, 0)] * len(strides), [stride - 1 for stride in strides])


def upsample(x: jax.Array, sizes: tuple[int, ...], method: str) -> jax.Array:
    image = [length * size for length, size in zip(x.shape[1:-1], sizes, strict=True)]
    return jax.image.resize(x, (x.shape[0], *image, x.shape[-1]), method)


def reshape(x: jax.Array, item: tuple[int, ...]) -> jax.Array:
    rest = math.prod(x.shape[1:]) // abs(math.prod(item))  # as -1 cannot size an empty batch
    return x.reshape(x.shape[0], *(rest if length == -1 else length for length in item))


def rescale(x: jax.Array, scale: Any, offset: Any) -> jax.Array:
    return x * jnp.asarray(scale, x.dtype) + jnp.asarray(offset, x.dtype)


def standardize(x: jax.Array, mean: Any, variance: Any, axes: Any) -> jax.Array:
    kept = np.atleast_1d(axes) % x.ndim
    shape = [length if axis in kept else 1 for axis, length in enumerate(x.shape)]
    mean, variance = (np.resize(np.float32(value), shape) for value in (mean, variance))
    return (x - mean) / np.maximum(np.sqrt(variance), np.float32(1e-7))


def merge(inputs: tuple[jax.Array, ...], function: Callable[..., jax.Array]) -> jax.Array:
    """Keras aligns the batch axes, and gives an input of lower rank new axes after its own."""
    rank = max(x.ndim for x in inputs)
    aligned = (jnp.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in inputs)
    return functools.reduce(function, aligned)


def average(inputs: tuple[jax.Array, ...]) -> jax.Array:
    return merge(inputs, operator.add) / len(inputs)

"""Small helpers for arrays that live in a warpgroup's registers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu


def spread(vector: jax.Array, shape: tuple[int, int], axis: int, layout: Any) -> jax.Array:
    """Broadcasts a vector that runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def indices(shape: tuple[int, int], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def zero_sums(shape: tuple[int, int], dtype: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), plgpu.Layout.WGMMA)


def merge_planes(sums: jax.Array, weights: Sequence[int]) -> jax.Array:
    """The weighted sum of the activation planes, which lie side by side in `sums`."""
    rows = sums.shape[1] // len(weights)
    first, *rest = (w * sums[:, i * rows : (i + 1) * rows] for i, w in enumerate(weights))
    return sum(rest, first)

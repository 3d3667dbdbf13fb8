"""Small helpers for arrays in a warpgroup's registers and shared memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax.pallas.gpu._plan import Plan, Ref
from bnnjax.pallas.gpu._tiles import ROW_GROUP


def swizzled(row_bytes: int, dtype: Any) -> tuple[Any, Any]:
    """The layout in shared memory that wgmma reads, and that has no bank conflicts."""
    tiling = ROW_GROUP, row_bytes // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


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


def multiply(plan: Plan, sums: Ref, left: jax.Array, u: Ref, start: int) -> None:
    """Starts `sums += left @ u[:, start:].T`. Awaits the one before, or both at the end of u."""
    stop = start + left.shape[1]
    _wgmma(plan, sums, left, u.at[:, start:stop].transpose((1, 0)))
    plgpu.wgmma_wait(1 if stop < u.shape[1] else 0)


def _wgmma(plan: Plan, sums: Ref, left: jax.Array, right: Ref) -> None:
    if not plan.interpret or jax.__version_info__ >= (0, 12, 1):
        plgpu.wgmma(sums, left, right)
        return

    # Older interpreters take both operands from shared memory only.
    def through_memory(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(sums, staged, right)

    transforms = swizzled(plan.swizzle, left.dtype)
    pl.run_scoped(through_memory, plgpu.SMEM(left.shape, left.dtype, transforms=transforms))

"""Hands the quantizers' passes over activations to a back end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs, _scales
from bnnjax._core._blocks import block_count
from bnnjax._core._rounding import Extent, Round
from bnnjax._dispatch import _primitives
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import pack_held


def has_plain_rows(x: Any) -> bool:
    """Whether a back end can take the rows of `x` as they are."""
    is_fixed = x.ndim > 0 and isinstance(x.shape[-1], int) and x.shape[-1] > 0
    return is_fixed and x.dtype == np.float32 and jax.typeof(x).sharding.mesh.empty


def extent(x: jax.Array, block_size: int | None, sums_magnitudes: bool) -> list[jax.Array]:
    """Runs `Extent` on an `x` that `has_plain_rows`. Without a `block_size`, a row is a block."""
    problem = Extent(min(block_size or x.shape[-1], x.shape[-1]), sums_magnitudes)
    return _primitives.bind(problem, None, {"lhs": x})


def codes_of(problem: Round, x: jax.Array, scale: Any, axis: int, zero_point: Any = 0) -> Any:
    """Rounds `x` to a `PackedArray`, or to bytes if the problem is not packed.

    The scale and the zero point broadcast to `x`, or to its blocks if the problem has those.
    """
    given = [scale] if _scales.is_zero(zero_point) else [scale, zero_point]
    parts = [_scales.with_rank(jnp.asarray(part, x.dtype), x.ndim) for part in given]
    is_last = not problem.is_packed or _inputs.negative_axis(axis, x.ndim) == -1
    are_shared = problem.block_size or all(part.shape[-1:] == (1,) for part in parts)
    if not (is_last and are_shared and has_plain_rows(x)):
        levels = problem.levels(x, *parts)
        return (
            pack_held(levels, problem.code, axis)
            if problem.is_packed
            else levels.astype(problem.byte)
        )
    depth, size = x.shape[-1], None
    if any(part.size != 1 for part in parts):
        size = min(problem.block_size or depth, depth)
        parts = [jnp.broadcast_to(p, (*x.shape[:-1], block_count(depth, size))) for p in parts]
    problem = dataclasses.replace(
        problem, block_size=size, scale_rank=x.ndim, has_zero_point=len(parts) > 1
    )
    (codes,) = _primitives.bind(problem, None, problem.named(lax.stop_gradient([x, *parts])))
    if not problem.is_packed:
        return codes
    return PackedArray(codes, depth, problem.code.bits, problem.code.encoding, -1)

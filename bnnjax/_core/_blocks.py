"""Blocks: groups of neighbours along one axis that share a scale, a zero point and an offset."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._bits import WORD_BITS, Shape, with_length


class Blocking(NamedTuple):
    size: int
    axis: int  # negative, so that stacking, `vmap` and `scan` leave it valid

    def shape_of_parts(self, shape: Shape) -> Shape:
        """`shape` with one entry per block."""
        return with_length(shape, self.axis, block_count(shape[self.axis], self.size))

    def spread(self, part: jax.Array, shape: Shape) -> jax.Array:
        """Repeats each block's entry for its elements. A single entry is left to broadcast."""
        has_axis = -self.axis <= len(shape)
        if has_axis and part.shape[self.axis] == 1:
            return part
        if not has_axis or part.shape[self.axis] != self.shape_of_parts(shape)[self.axis]:
            raise ValueError(
                f"A scale, zero point or offset of shape {part.shape} does not fit blocks of "
                f"{self.size} along axis {self.axis} of shape {shape}. That axis cannot be mapped "
                "or split, nor any that follows it: transpose the mapped axis to the front."
            )
        return repeated(part, self.size, shape[self.axis], self.axis)

    def split(self, x: jax.Array, fill: float) -> jax.Array:
        """Reshapes the axis to [blocks, size]. `fill` completes the last block."""
        length, sharding = x.shape[self.axis], jax.typeof(x).sharding
        if self.size < length:
            names = jax.tree.leaves(sharding.spec[self.axis])
            shards = math.prod(sharding.mesh.shape[name] for name in names)
            require_whole_blocks(length, self.size, shards, f"axis {self.axis}")
        return cut(x, self.axis, block_count(length, self.size), min(self.size, length), fill)


def cut(x: jax.Array, axis: int, count: int, length: int, fill: float = 0) -> jax.Array:
    """One axis as `count` pieces of `length`, completed with `fill`."""
    if missing := count * length - x.shape[axis]:
        padding = [(0, 0)] * x.ndim
        padding[axis] = (0, missing)
        x = jnp.pad(x, padding, constant_values=fill)
    return x.reshape(with_length(x.shape, axis, count, length))


def require_whole_blocks(length: int, size: int, shards: int, what: str) -> None:
    if shards > 1 and length % (size * shards):
        raise ValueError(
            f"Cannot shard {what}, of length {length}, {shards} ways: each shard needs whole "
            f"blocks of {size} elements. Replicate that axis with jax.sharding.reshard."
        )


def block_count(length: int, size: int) -> int:
    return -(-length // size)


def repeated(x: jax.Array, times: int, length: int, axis: int) -> jax.Array:
    """Each entry along `axis`, `times` over, up to `length` in all."""
    axis %= x.ndim
    times = min(times, length)  # a block may be far longer than the axis
    spread = jnp.broadcast_to(
        jnp.expand_dims(x, axis + 1), with_length(x.shape, axis, x.shape[axis], times)
    )
    return lax.slice_in_dim(lax.collapse(spread, axis, axis + 2), 0, length, axis=axis)


def checked_block_size(block_size: Any) -> int:
    size = _inputs.as_int(block_size, "block_size")
    if size != WORD_BITS // 2 and (size <= 0 or size % WORD_BITS):
        raise ValueError(
            f"block_size must be 16, a positive multiple of 32, or None for no blocks, got {size}."
        )
    return size


def blocking_of(
    block_size: Any, shape: Shape, packed_axis: int | None, parts: Mapping[str, Any]
) -> Blocking:
    """Blocks lie along the packed axis. For plain codes, the parts' shapes tell the axis."""
    size = checked_block_size(block_size)
    given = {name: _inputs.as_array(part, name).shape for name, part in parts.items()}
    given = {name: own for name, own in given.items() if own}
    axes = range(-1, -len(shape) - 1, -1) if packed_axis is None else [packed_axis]
    candidates = [Blocking(size, axis) for axis in axes]

    def fits(blocking: Blocking) -> bool:
        wanted = blocking.shape_of_parts(shape)
        if not all(broadcasts(own, wanted) for own in given.values()):
            return False
        entries = [((1,) * len(shape) + own)[blocking.axis] for own in given.values()]
        return not entries or wanted[blocking.axis] in entries

    if blocking := next(filter(fits, candidates), None):
        return blocking
    if not shape:
        raise ValueError(f"block_size={size} needs codes with at least one axis, got a scalar.")
    shapes = " or ".join(str(blocking.shape_of_parts(shape)) for blocking in candidates[:2])
    found = " and ".join(f"{name} of shape {own}" for name, own in given.items())
    raise ValueError(
        f"With block_size={size}, codes of shape {shape} need one entry per block, so shape "
        f"{shapes}, with 1 on any other axis along which they are constant. Got {found}."
    )


def broadcasts(own: Shape, shape: Shape) -> bool:
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(length in (1, wanted) for length, wanted in pairs)


def zero_point_dtype(highest: int) -> np.dtype:
    """The narrowest dtype that fits: an int32 per block would cost as much as a bit plane."""
    return np.dtype(np.int8 if highest < 2**7 else np.int16 if highest < 2**15 else np.int32)

"""Slopes of 0 or 1, of which a backward pass keeps one bit per value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._bits import unpack_plane
from bnnjax._core._problem import Binarize
from bnnjax._dispatch import _primitives
from bnnjax.quant._numeric import wide

_FEWEST_PACKED = 8  # values to a word; fewer are better kept as bools


def clipped(tangent: jax.Array, x: jax.Array, clip_value: Any) -> jax.Array:
    """`tangent` where `abs(x) <= clip_value`, and 0 elsewhere. None never clips."""
    if clip_value is None:
        return tangent
    if not (isinstance(clip_value, float) and x.dtype.itemsize >= 2 and _packs(x)):
        return masked(tangent, abs(wide(x)) <= clip_value)
    (words,) = _primitives.bind(Binarize(-1, clip_value), None, {"lhs": lax.stop_gradient(x)})
    return _times_bits(tangent, words)


def masked(tangent: jax.Array, mask: jax.Array) -> jax.Array:
    """`tangent` where `mask` is true, and 0 elsewhere."""
    if not _packs(mask):
        return _times_bits(tangent, mask)
    signs = jnp.where(mask, np.float16(1), np.float16(-1))
    (words,) = _primitives.bind(Binarize(-1), None, {"lhs": signs})
    return _times_bits(tangent, words)


def _packs(x: jax.Array) -> bool:
    if x.ndim == 0 or jax.typeof(x).sharding.spec[-1]:
        return False
    return not jax.export.is_symbolic_dim(x.shape[-1]) and x.shape[-1] >= _FEWEST_PACKED


@jax.jit
@functools.partial(jax.checkpoint, prevent_cse=False)
def _times_bits(tangent: jax.Array, bits: jax.Array) -> jax.Array:
    """`bits` are words or bools. They become floats in here, so that only the bits are saved."""
    if bits.dtype != bool:
        bits = unpack_plane(bits, tangent.shape[-1], -1)
    return tangent * bits.astype(tangent.dtype)

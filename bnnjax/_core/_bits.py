"""The stored layout: bit planes of uint32 words along one axis.

An axis of K elements becomes `bits * ceil(K / 32)` words: whole planes, lowest first. Element `i`
is bit `i % 32` of a plane's word `i // 32`, and the bits left over in a plane's last word are
unused. We write them as 0, and ignore them when we read.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._code import Code

WORD_BITS = 32

Shape = tuple[int, ...]
Words = TypeVar("Words", jax.Array, np.ndarray)


def word_count(size: int) -> int:
    """The words in one plane of `size` elements."""
    return (size + WORD_BITS - 1) // WORD_BITS


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """`shape` with one axis replaced by `lengths`."""
    axis %= len(shape)
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def split_planes(words: jax.Array, bits: int, axis: int) -> list[jax.Array]:
    return [words] if bits == 1 else jnp.split(words, bits, axis)


def clear_unused(words: Words, size: int, axis: int) -> Words:
    """The words of planes with `size` elements each, with every unused bit set to 0."""
    if size % WORD_BITS == 0:
        return words
    used = np.full(word_count(size), 2**WORD_BITS - 1, np.uint32)
    used[-1] >>= -size % WORD_BITS
    length = words.shape[axis]
    return words & np.resize(used, length).reshape(with_length((1,) * words.ndim, axis, length))


def pack_plane(bits: jax.Array, axis: int) -> jax.Array:
    """Packs an array of zeros and ones into one plane."""
    axis %= bits.ndim
    size = bits.shape[axis]
    padding = [(0, -size % WORD_BITS if i == axis else 0) for i in range(bits.ndim)]
    bits = jnp.pad(bits.astype(jnp.uint32), padding)
    bits = bits.reshape(with_length(bits.shape, axis, word_count(size), WORD_BITS))
    return (bits << _positions(bits.ndim, axis + 1)).sum(axis + 1, dtype=jnp.uint32)


def unpack_plane(words: jax.Array, size: int, axis: int) -> jax.Array:
    """The first `size` bits of one plane, as int32 zeros and ones."""
    axis %= words.ndim
    bits = (jnp.expand_dims(words, axis + 1) >> _positions(words.ndim + 1, axis + 1)) & 1
    bits = bits.reshape(with_length(words.shape, axis, words.shape[axis] * WORD_BITS))
    return lax.slice_in_dim(bits, 0, size, axis=axis).astype(jnp.int32)


def pack_codes(codes: jax.Array, bits: int, axis: int) -> jax.Array:
    return jnp.concatenate([pack_plane((codes >> i) & 1, axis) for i in range(bits)], axis)


def pack_values(values: jax.Array, code: Code, axis: int) -> jax.Array:
    return pack_codes(code.encode(values), code.bits, axis)


def unpack_values(words: jax.Array, code: Code, size: int, axis: int) -> jax.Array:
    planes = split_planes(words, code.bits, axis)
    first, *rest = (
        weight * unpack_plane(plane, size, axis)
        for weight, plane in zip(code.plane_weights, planes, strict=True)
    )
    return sum(rest, first + code.offset)


def is_nonnegative(x: jax.Array) -> jax.Array:
    """`x >= 0` for IEEE floats of 16 bits or more, by bit pattern because XLA flushes denormals."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    infinity, minus_zero = np.array([np.inf, -0.0], x.dtype).view(unsigned)
    pattern = lax.bitcast_convert_type(x, unsigned)
    return (pattern <= infinity) | (pattern == minus_zero)


def pack_signs(x: jax.Array, axis: int) -> jax.Array:
    return pack_plane(is_nonnegative(x), axis)


def _positions(ndim: int, axis: int) -> jax.Array:
    """0 to 31 along `axis`. Every layer would keep a NumPy constant for its backward pass."""
    return lax.broadcasted_iota(np.uint32, with_length((1,) * ndim, axis, WORD_BITS), axis)

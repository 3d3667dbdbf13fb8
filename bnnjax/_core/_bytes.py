"""Converts between words and the bytes of `np.packbits` on the last axis, without unpacking."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs, _scales
from bnnjax._core._bits import clear_unused, word_count


def as_bytes(data: Any) -> jax.Array:
    """`data` as a uint8 or int8 array."""
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(data, np.uint8)
    array = _inputs.as_array(data, "data")
    if array.dtype not in (np.uint8, np.int8):
        is_listed = isinstance(data, list | tuple) and _scales.is_visible(array)
        holds_integers = not array.size or jnp.issubdtype(array.dtype, jnp.integer)
        if not (is_listed and holds_integers and ((array >= 0) & (array <= 255)).all()):
            raise TypeError(
                "data must be uint8, as np.packbits gives it, int8 with 128 taken off each byte, "
                f"or a list of ints from 0 to 255, got {array.dtype}. For unpacked values, use "
                "pack or binarize."
            )
        array = array.astype(np.uint8)
    if array.ndim == 0:
        raise ValueError("data must have an axis of bytes, got a scalar.")
    return jnp.asarray(array)


@jax.jit(static_argnums=(1, 2))
def to_words(data: jax.Array, size: int, bitorder: str) -> jax.Array:
    if data.dtype == np.int8:
        data = lax.bitcast_convert_type(data, np.uint8) ^ np.uint8(128)
    count = word_count(size)
    data = jnp.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, 4 * count - data.shape[-1])])
    words = lax.bitcast_convert_type(data.reshape(*data.shape[:-1], count, 4), np.uint32)
    return clear_unused(mirror(words, 8) if bitorder == "big" else words, size, -1)


@jax.jit(static_argnums=(1, 2))
def from_words(words: jax.Array, size: int, bitorder: str) -> jax.Array:
    words = clear_unused(words, size, -1)
    data = lax.bitcast_convert_type(mirror(words, 8) if bitorder == "big" else words, np.uint8)
    return lax.collapse(data, -2)[..., : (size + 7) // 8]


@jax.jit(static_argnums=1)
def mirror(words: jax.Array, span: int) -> jax.Array:
    """Reverses each group of `span` bits, by swapping ever smaller halves."""
    ones = 2 ** (8 * words.dtype.itemsize) - 1
    while span := span // 2:
        low = words.dtype.type(ones // (2**span + 1))
        words = (words & low) << span | (words >> span) & low
    return words

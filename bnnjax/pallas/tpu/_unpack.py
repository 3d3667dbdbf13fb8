"""From bit planes to bytes, in registers.

A register of int8 is a register of words with four rows to the word. So one shift and one mask of
a word unpack four elements at once, provided that they lie eight bits apart. Three orders
meet that condition:

- Interleaved: take the bits as they lie. Within each group of 256, position `32 s + r` then holds
  element `8 r + s`, and the activations must be put in the same order.
- By halves: first trade nibbles between the two halves of a group, so that each half is interleaved
  on its own. A block's sums then need no more than 128 rows of the matrix unit.
- In order: spread each nibble over a word first, which costs twice as much.

A code goes in the top bits of its byte, where it needs no sign extension. The byte is then the
value times `2 ** headroom(code)`, and the sums are shifted back. The factor is up to 128, so a
float sum beyond 2.6e36 can overflow.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from bnnjax._core._bits import WORD_BITS, word_count
from bnnjax._core._code import Code
from bnnjax.pallas.tpu._tiles import GROUP, LANES, SUBLANES


def headroom(code: Code) -> int:
    """How far `int8_affine`'s u is shifted up in its byte."""
    return max({"signed": 8, "bipolar": 7, "unsigned": 0}[code.encoding] - code.bits, 0)


def signed(words: jax.Array) -> jax.Array:
    """Mosaic computes on int32."""
    return lax.bitcast_convert_type(words, jnp.int32)


def weights_interleaved(words: jax.Array, code: Code) -> jax.Array:
    """Words [bits, W, N], with W a multiple of 8, to int8 [32 W, N]."""
    columns = words.shape[-1]
    groups = [plane.reshape(-1, SUBLANES, columns) for plane in _planes(words, code)]
    fours = jnp.stack([_bytes(groups, code, bit) for bit in range(8)], 1)
    return pltpu.bitcast(fours.reshape(-1, columns), jnp.int8)


def element_by_halves(position: Any) -> Any:
    """Position `32 s + 16 h + r` of a half holds its element `8 r + 4 h + s`."""
    return (position & -LANES) + 8 * (position & 15) + ((position >> 2) & 4) + ((position >> 5) & 3)


def weights_by_halves(words: jax.Array, code: Code, start: int) -> jax.Array:
    """Words [bits, W, N] to the int8 [128, N] of the half that begins at element `start`."""
    first = start // GROUP * SUBLANES
    planes = _planes(words[:, first : first + SUBLANES], code)
    is_low = lax.broadcasted_iota(jnp.int32, planes[0].shape, 0) < SUBLANES // 2

    def nibbles(plane: jax.Array) -> jax.Array:
        """The half's four words, and under them the same again with their high nibbles low."""
        rolled = pltpu.roll(plane, SUBLANES // 2, 0)
        above, below = (rolled, plane) if start % GROUP else (plane, rolled)
        return jnp.where(is_low, above, below >> 4)

    planes = [nibbles(plane) for plane in planes]
    return pltpu.bitcast(jnp.concatenate([_bytes(planes, code, s) for s in range(4)]), jnp.int8)


def weights_in_order(words: jax.Array, code: Code) -> jax.Array:
    """Words [bits, W, N] to int8 [32 W, N]."""
    _, count, columns = words.shape
    shape = count, SUBLANES, columns
    starts = 4 * lax.broadcasted_iota(jnp.int32, shape, 1)

    def spread(plane: jax.Array) -> jax.Array:
        nibbles = (lax.broadcast_in_dim(plane, shape, (0, 2)) >> starts) & 0xF
        return nibbles * 0x00204081  # copies at 0, 7, 14 and 21: bit i lands on bit 8 i

    fours = _bytes([spread(plane) for plane in _planes(words, code)], code, 0)
    return pltpu.bitcast(fours.reshape(-1, columns), jnp.int8)


def packed_interleaved(words: jax.Array, code: Code, start: int, stop: int) -> jax.Array:
    """Activations' words [bits, M, 128] to the int8 columns from `start` to `stop`."""
    s, r = _lane_coordinates(words.shape[1])
    planes = _planes(words, code)
    halves = []
    for first in range(start // WORD_BITS, stop // WORD_BITS, SUBLANES):
        # Each lane fetches its byte, shifted so that bits 0 and 4 are its two elements.
        fetched = [_gather(plane, first + (r >> 2)) >> (8 * (r & 3) + s) for plane in planes]
        fours = [pltpu.bitcast(x.astype(jnp.int8), jnp.int32) for x in fetched]
        halves += [_bytes(fours, code, 0), _bytes(fours, code, 4)]
    return pltpu.bitcast(jnp.concatenate(halves, 1), jnp.int8)


def channels(words: jax.Array, code: Code, size: int, first: jax.Array) -> jax.Array:
    """The int32 values `first` to `first + 127` of rows of `size` elements, in whole registers."""
    lane = lax.broadcasted_iota(jnp.int32, (len(words), LANES), 1)
    words, count, values = signed(words), word_count(size), jnp.int32(code.offset)
    for plane, weight in enumerate(code.plane_weights):
        index = plane * count + ((first + lane) >> 5)
        starts = range(plane * count // LANES * LANES, (plane + 1) * count, LANES)
        found, *later = (_gather(words[:, i : i + LANES], index & (LANES - 1)) for i in starts)
        for start, candidate in zip(starts[1:], later, strict=True):
            found = jnp.where(index >= start, candidate, found)
        values += weight * ((found >> (lane & 31)) & 1)
    return values


def plain_interleaved(x: jax.Array) -> jax.Array:
    """Reorders the columns of plain activations [M, K]. Narrow dtypes move several rows at once."""
    words = pltpu.bitcast(x, jnp.int32)
    s, r = _lane_coordinates(words.shape[0])
    halves = []
    for start in range(0, x.shape[1], GROUP):
        low, high = words[:, start : start + LANES], words[:, start + LANES : start + GROUP]
        for bit in 0, 4:
            lanes = (8 * r + s + bit) & (LANES - 1)
            halves.append(jnp.where(r < 16, _gather(low, lanes), _gather(high, lanes)))
    return pltpu.bitcast(jnp.concatenate(halves, 1), x.dtype)


def packed_by_halves(words: jax.Array, code: Code, start: int) -> jax.Array:
    """Activations' words [bits, M, 128] to the int32 values of the half that begins at `start`."""
    element = start + element_by_halves(lax.broadcasted_iota(jnp.int32, words.shape[1:], 1))
    values = jnp.int32(code.offset)
    for plane, weight in zip(signed(words), code.plane_weights, strict=True):
        values += weight * ((_gather(plane, element >> 5) >> (element & 31)) & 1)
    return values


def plain_by_halves(x: jax.Array) -> jax.Array:
    """Reorders the columns of plain activations [M, 128]."""
    words = pltpu.bitcast(x, jnp.int32)
    element = element_by_halves(lax.broadcasted_iota(jnp.int32, words.shape, 1))
    return pltpu.bitcast(_gather(words, element), x.dtype)


def zero_from(x: jax.Array, end: jax.Array) -> jax.Array:
    """Zeroes the interleaved columns of x [M, K] that hold elements `end` and later."""
    words = pltpu.bitcast(x, jnp.int32)
    position = lax.broadcasted_iota(jnp.int32, (1, x.shape[1]), 1)
    element = (position & -GROUP) + 8 * (position & 31) + ((position >> 5) & 7)
    return pltpu.bitcast(words & jnp.where(element < end, -1, 0), x.dtype)


def for_unit(unpacked: jax.Array, code: Code, unit: np.dtype) -> jax.Array:
    """Unpacked bytes in the matrix unit's dtype: the values times `2 ** headroom(code)`."""
    if code.int8_affine != (1, 0):
        multiplier, shift = code.int8_affine
        unpacked = multiplier * unpacked.astype(jnp.float32) + shift
    return unpacked.astype(unit)


def _planes(words: jax.Array, code: Code) -> list[jax.Array]:
    """Codes that count up from their lowest value become signed when their top bit is flipped."""
    *low, top = signed(words)
    return [*low, ~top if code.encoding == "bipolar" or code.highest > 127 else top]


def _bytes(planes: Sequence[jax.Array], code: Code, bit: int) -> jax.Array:
    """Each byte of the result is the element whose planes lie at `bit` of that byte."""
    lowest = 0 if code.encoding == "unsigned" else 8 - code.bits
    fields = []
    for place, plane in enumerate(planes, lowest):
        moved = plane << (place - bit) if place > bit else plane >> (bit - place)
        fields.append(moved & _in_every_byte(1 << place))
    words = functools.reduce(jnp.bitwise_or, fields)
    if code.encoding == "bipolar" and lowest:  # a bipolar value is twice a signed one, plus one
        words |= _in_every_byte(1 << (lowest - 1))
    return words


def _in_every_byte(byte: int) -> np.int32:
    return np.uint32(byte * 0x01010101).view(np.int32)


def _lane_coordinates(rows: int) -> tuple[jax.Array, jax.Array]:
    """s and r of the positions `32 s + r` in the first half of a group."""
    lane = lax.broadcasted_iota(jnp.int32, (rows, LANES), 1)
    return lane >> 5, lane & 31


def _gather(words: jax.Array, lanes: jax.Array) -> jax.Array:
    return jnp.take_along_axis(words, lanes, axis=1, mode="promise_in_bounds")

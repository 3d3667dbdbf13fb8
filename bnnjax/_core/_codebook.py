"""Codebooks: the int8 values that unsigned codes index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _bits, _inputs, _scales
from bnnjax._core._code import INT8, Code

Codebook = tuple[int, ...]

_MOST_BITS_BY_PLANE = 4  # the work doubles with each bit


def checked(codebook: Any, kind: Code | np.dtype, codes: Any) -> Codebook:
    """Checks that the codebook fits codes of this kind. Only plain `codes` are read."""
    values = _inputs.as_array(codebook, "codebook")
    if _inputs.is_traced(values):
        raise TypeError(
            "codebook must be a constant, but is traced: close over it, or make it static."
        )
    if not (kind.encoding == "unsigned" if isinstance(kind, Code) else kind == np.uint8):
        raise ValueError(f"A codebook needs unsigned packed codes or uint8 ones, got {kind}.")
    values = np.asarray(values)
    lengths = [2**kind.bits] if isinstance(kind, Code) else range(1, 257)
    if values.ndim != 1 or len(values) not in lengths:
        wanted = lengths[0] if len(lengths) == 1 else "1 to 256"
        raise ValueError(
            f"codebook must be a vector of {wanted} values for {kind} codes, got shape "
            f"{values.shape}."
        )
    if not (is_held := INT8.holds(values)).all():
        raise ValueError(
            f"codebook must hold {INT8.describe_values()}, got {values[~is_held][0]}. Round it to "
            "those, and put its unit into scale."
        )
    is_plain = not isinstance(kind, Code) and _scales.is_visible(codes)
    if is_plain and (highest := np.asarray(codes).max(initial=0)) >= len(values):
        raise ValueError(f"codes has {highest}, but codebook has only {len(values)} values.")
    return tuple(map(int, values))


def look_up(codebook: Codebook, codes: jax.Array) -> jax.Array:
    """The codes' values, as int8. A traced code that is out of range gets the last value."""
    spec = (sharding := jax.typeof(codes).sharding).spec
    own = sharding if any(spec) else None
    return jnp.array(codebook, np.int8).at[codes].get(mode="clip", out_sharding=own)


def look_up_words(codebook: Codebook, words: jax.Array, size: int, axis: int) -> jax.Array:
    """Looks packed codes up, and returns the words of their 8-bit signed values."""
    bits = len(codebook).bit_length() - 1
    if bits > _MOST_BITS_BY_PLANE:
        codes = _bits.unpack_values(words, Code(bits, "unsigned"), size, axis)
        return _bits.pack_values(look_up(codebook, codes), INT8, axis)

    def plane_of(table: list[int], planes: list[jax.Array]) -> jax.Array:
        """Bit `i` is the entry of `table` that the planes' bits `i` spell."""
        if len(set(table)) == 1:
            return np.uint32(table[0] * (2**32 - 1))  # type: ignore[return-value]
        clear, is_set = plane_of(table[::2], planes[1:]), plane_of(table[1::2], planes[1:])
        return clear ^ (clear ^ is_set) & planes[0]

    planes = _bits.split_planes(words, bits, axis)
    found = (plane_of([value >> bit & 1 for value in codebook], planes) for bit in range(8))
    return jnp.concatenate([jnp.zeros_like(planes[0]) | plane for plane in found], axis)

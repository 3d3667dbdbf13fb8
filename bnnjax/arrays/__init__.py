"""The array types, and lossless conversion to and from bit planes."""

from bnnjax.arrays._packed import PackedArray, checked_code, kind_of, pack, pack_held, unpack
from bnnjax.arrays._quantized import (
    QuantizedArray,
    Unrounded,
    centred_codes,
    integer_array,
    is_straight_through,
    real_values,
    straight_through,
    unchecked_quantized,
)

__all__ = [
    "PackedArray",
    "QuantizedArray",
    "Unrounded",
    "centred_codes",
    "checked_code",
    "integer_array",
    "is_straight_through",
    "kind_of",
    "pack",
    "pack_held",
    "real_values",
    "straight_through",
    "unchecked_quantized",
    "unpack",
]

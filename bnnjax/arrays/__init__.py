"""The array types, and lossless conversion to and from bit planes."""

from bnnjax.arrays._packed import PackedArray, pack, unpack
from bnnjax.arrays._quantized import QuantizedArray

__all__ = ["PackedArray", "QuantizedArray", "pack", "unpack"]

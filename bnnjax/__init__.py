"""Binary and low-bit neural networks for JAX."""

from bnnjax.arrays import PackedArray, pack, unpack
from bnnjax.ops import binarize, conv, matmul, max_pool

__all__ = [
    "PackedArray",
    "binarize",
    "conv",
    "matmul",
    "max_pool",
    "pack",
    "unpack",
]

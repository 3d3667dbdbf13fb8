"""Binary and low-bit neural networks for JAX."""

from bnnjax import layers, optim, quant
from bnnjax.arrays import PackedArray, QuantizedArray, pack, unpack
from bnnjax.deploy._freeze import freeze
from bnnjax.ops import binarize, conv, matmul, max_pool

__all__ = [
    "PackedArray",
    "QuantizedArray",
    "binarize",
    "conv",
    "freeze",
    "layers",
    "matmul",
    "max_pool",
    "optim",
    "pack",
    "quant",
    "unpack",
]

"""Binary and low-bit neural networks for JAX."""

from bnnjax import compat, layers, models, optim, quant
from bnnjax.arrays import PackedArray, QuantizedArray, pack, unpack
from bnnjax.deploy._files import load, save
from bnnjax.deploy._freeze import freeze
from bnnjax.deploy._fuse import fuse
from bnnjax.deploy._summary import summary
from bnnjax.ops import binarize, conv, matmul, max_pool

__all__ = [
    "PackedArray",
    "QuantizedArray",
    "binarize",
    "compat",
    "conv",
    "freeze",
    "fuse",
    "layers",
    "load",
    "matmul",
    "max_pool",
    "models",
    "optim",
    "pack",
    "quant",
    "save",
    "summary",
    "unpack",
]

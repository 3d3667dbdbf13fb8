"""Binary and low-bit neural networks for JAX."""

import sys

from bnnjax import compat, layers, models, optim, quant
from bnnjax._core import _code
from bnnjax.arrays import PackedArray, QuantizedArray, pack, unpack
from bnnjax.deploy._freeze import freeze
from bnnjax.deploy._summary import summary
from bnnjax.deploy.files import load, save
from bnnjax.deploy.fuse import fuse
from bnnjax.ops import binarize, conv, matmul, max_pool

# Frozen variables that version 0.1 pickled name the class `Code` by this path.
sys.modules["bnnjax._code"] = _code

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

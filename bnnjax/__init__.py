"""Binary and low-bit neural networks for JAX."""

import sys

from bnnjax import compat, layers, models, optim, quant
from bnnjax._core import _code
from bnnjax.arrays import PackedArray, QuantizedArray, pack, unpack
from bnnjax.cpu._library import register_native
from bnnjax.deploy._freeze import freeze
from bnnjax.deploy._summary import summary
from bnnjax.deploy.calibrate import calibrate
from bnnjax.deploy.convert import convert
from bnnjax.deploy.files import load, save
from bnnjax.deploy.fuse import fuse
from bnnjax.layers import _frozen
from bnnjax.ops import binarize, conv, matmul, max_pool, top_k

__version__ = "0.2.0"

# Frozen linen variables that version 0.1 pickled name their classes by these paths.
sys.modules.update({"bnnjax._code": _code, "bnnjax.layers._kernel": _frozen})

__all__ = [
    "PackedArray",
    "QuantizedArray",
    "__version__",
    "binarize",
    "calibrate",
    "compat",
    "conv",
    "convert",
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
    "register_native",
    "save",
    "summary",
    "top_k",
    "unpack",
]

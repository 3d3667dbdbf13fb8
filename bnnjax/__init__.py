"""Binary and low-bit neural networks for JAX."""

from bnnjax import compat, layers, models, optim, quant
from bnnjax._index import Index
from bnnjax.arrays import PackedArray, QuantizedArray, pack, unpack
from bnnjax.cpu._library import register_native
from bnnjax.deploy._freeze import freeze
from bnnjax.deploy._summary import summary
from bnnjax.deploy.calibrate import calibrate
from bnnjax.deploy.convert import convert
from bnnjax.deploy.files import load, restore, save
from bnnjax.deploy.fuse import fuse
from bnnjax.ops import binarize, conv, matmul, max_pool, top_k

__version__ = "0.3.0"

__all__ = [
    "Index",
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
    "restore",
    "save",
    "summary",
    "top_k",
    "unpack",
]

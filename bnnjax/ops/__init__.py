"""Operations on packed arrays. Each returns exactly what it would on the unpacked integers."""

from bnnjax.ops._binarize import binarize
from bnnjax.ops._conv import conv
from bnnjax.ops._matmul import matmul
from bnnjax.ops._max_pool import max_pool
from bnnjax.ops._top_k import top_k

__all__ = ["binarize", "conv", "matmul", "max_pool", "top_k"]

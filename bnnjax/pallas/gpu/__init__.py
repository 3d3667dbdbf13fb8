"""The `"pallas_gpu"` and `"pallas_gpu_b1"` back ends: Mosaic GPU kernels for Hopper.

_call      lays out the operands, and computes the sums that correct a kernel's dot products
_tiles     the choice of tiles
_kernel    the pipeline that matmul and convolution share
_unpacked  its inner step on the int8 and 16-bit tensor cores
_few_rows  its inner step for up to 16 rows of integers
_one_bit   its inner step on the 1-bit tensor cores
_scaled    its inner step for block scales
_blocks    the layout of those scales, and how they apply to a run's sums
_stages    its output stages
"""

import functools
import re

import jax

from bnnjax._core._problem import Operands, Problem, Product, Shaped, Target
from bnnjax.pallas import _shared

_OLDEST_JAX = (0, 11, 2)
_HOPPER = re.compile(r"\bG?H\d{2,3}")  # H100, H200, H800, H20, GH200
# The device kinds of a call that is lowered for "cuda" with no GPU. Mosaic then assumes Hopper.
_NO_DEVICE = ("", "cpu")


def _refusal(problem: Problem, target: Target, operands: Shaped) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}"
    if target.platform not in ("cuda", "cpu"):
        return f"it needs an NVIDIA GPU, or a CPU to interpret it, not {target.platform!r}"
    kind = target.device_kind
    if target.platform == "cuda" and kind not in _NO_DEVICE and not _HOPPER.search(kind):
        return f"it needs a Hopper GPU such as an H100 or H200, not {kind!r}"
    return None


def _product(problem: Product, target: Target, operands: Operands, *, one_bit: bool) -> jax.Array:
    from bnnjax.pallas.gpu import _call  # imports Pallas, which is slow

    return _call.compute(problem, operands, one_bit, interpret=target.platform == "cpu")


BACKEND = _shared.backend(_refusal, functools.partial(_product, one_bit=False))
B1_BACKEND = _shared.backend(_refusal, functools.partial(_product, one_bit=True))

__all__ = ["B1_BACKEND", "BACKEND"]

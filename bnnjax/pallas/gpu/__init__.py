"""The `"pallas_gpu"` and `"pallas_gpu_b1"` back ends: Mosaic GPU kernels for Hopper.

_product   lays out the operands, and computes the sums that correct a kernel's dot products
_tiles     the choice of tiles
_kernel    the pipeline that matmul and convolution share
_unpacked  its inner step on the int8 and 16-bit tensor cores
_few_rows  its inner step for up to 16 rows of integers
_one_bit   its inner step on the 1-bit tensor cores
_stages    its output stages
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax

from bnnjax._core._bits import pack_signs
from bnnjax._core._problem import Backend, Binarize, Conv, Problem, Target

_OLDEST_JAX = (0, 11, 2)
_HOPPER = re.compile(r"\bG?H\d{2,3}")  # H100, H200, H800, H20, GH200
# What a call that is lowered for "cuda" with no GPU at hand sees. Mosaic then assumes Hopper.
_NO_DEVICE = ("", "cpu")


def _refusal(problem: Problem, target: Target, operands: Sequence[Any]) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}"
    if target.platform not in ("cuda", "cpu"):
        return f"it needs an NVIDIA GPU, or a CPU to interpret it, not {target.platform!r}"
    kind = target.device_kind
    if target.platform == "cuda" and kind not in _NO_DEVICE and not _HOPPER.search(kind):
        return f"it needs a Hopper GPU such as an H100 or H200, not {kind!r}"
    if any(jax.export.is_symbolic_dim(length) for x in operands for length in x.shape):
        return "it chooses its tiles by shape, so the batch cannot be symbolic"
    if isinstance(problem, Conv) and problem.groups > 1:
        return "it has no grouped convolution"
    return None


def _compute(
    problem: Problem, target: Target, operands: Sequence[jax.Array], *, one_bit: bool
) -> jax.Array:
    if isinstance(problem, Binarize):
        return pack_signs(operands[0], problem.axis)  # XLA fuses this into whatever produces x
    from bnnjax.pallas.gpu import _call  # imports Pallas, which is slow

    return _call.compute(problem, operands, one_bit, interpret=target.platform == "cpu")


BACKEND = Backend(_refusal, functools.partial(_compute, one_bit=False))
B1_BACKEND = Backend(_refusal, functools.partial(_compute, one_bit=True))

__all__ = ["B1_BACKEND", "BACKEND"]

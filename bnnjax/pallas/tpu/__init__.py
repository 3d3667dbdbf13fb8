"""The `"pallas_tpu"` back end. On a CPU its kernels run in Pallas's TPU interpreter."""

from collections.abc import Sequence
from typing import Any

import jax

from bnnjax._core._bits import pack_signs
from bnnjax._core._problem import Backend, Binarize, Conv, Problem, Target
from bnnjax.pallas.tpu import _tiles


def _refusal(problem: Problem, target: Target, operands: Sequence[Any]) -> str | None:
    if target.platform not in ("tpu", "cpu"):
        return (
            f"it runs on a TPU, or interpreted on a CPU, not on {target.platform or 'this device'}"
        )
    if target.device_kind.startswith("TPU") and target.device_kind not in _tiles.CHIPS:
        return f"its kernels are for TPU v4, v5e, v5p, v6e and v7x, not {target.device_kind}"
    if isinstance(problem, Binarize):
        return None
    if not all(isinstance(length, int) for operand in operands for length in operand.shape):
        return "it chooses its tiles by shape, so no length, not even the batch, may be symbolic"
    if isinstance(problem, Conv):
        if problem.groups > 1:
            return f"it has no grouped convolution, got groups={problem.groups}"
        if problem.window.rank > 2:
            return "it has 1-D and 2-D convolutions, but no 3-D one"
        flat, x = _tiles.as_2d(problem, operands[0].shape)
        chip, columns = _tiles.chip_of(target), operands[1].shape[-1]
        if _tiles.conv_tile(flat, chip, x, columns) is None:
            return "the part of the image under one window is too large for the chip's VMEM"
    return None


def _compute(problem: Problem, target: Target, operands: Sequence[jax.Array]) -> jax.Array:
    if isinstance(problem, Binarize):  # no kernel: XLA fuses this into whatever makes its input
        return pack_signs(operands[0], problem.axis)
    from bnnjax.pallas.tpu import (
        _conv,  # these import Pallas
        _matmul,  # these import Pallas
    )

    if isinstance(problem, Conv):
        return _conv.conv(problem, target, operands)
    return _matmul.matmul(problem, target, operands)


BACKEND = Backend(_refusal, _compute)

"""The `"pallas_tpu"` back end. On a CPU its kernels run in Pallas's TPU interpreter.

bnn_popcount_matmul  1-bit activations in few rows: xor or and, then popcount, on the vector unit
bnn_matmul           other matmuls: packed weights are unpacked in registers into the matrix unit
bnn_conv             the same step, on views of a patch that is unpacked and padded in VMEM
bnn_block_*          both of those with block scales: each run's sums are scaled in registers

The matrix unit gets int8 on v5e, v5p and v6e. It gets bfloat16 on v4 and v7x, for floats, and for
values above 127. A float32 activation goes in as three bfloat16 terms, which hold all its bits.
"""

import jax

from bnnjax._core._problem import Conv, Operands, Problem, Product, Shaped, Target
from bnnjax._core._work import Work
from bnnjax.pallas import _shared
from bnnjax.pallas.tpu import _tiles


def _refusal(problem: Problem, target: Target, operands: Shaped) -> str | None:
    if target.platform not in ("tpu", "cpu"):
        return (
            f"it runs on a TPU, or interpreted on a CPU, not on {target.platform or 'this device'}"
        )
    if target.device_kind.startswith("TPU") and target.device_kind not in _tiles.CHIPS:
        return f"its kernels are for TPU v4, v5e, v5p, v6e and v7x, not {target.device_kind}"
    if isinstance(problem, Conv):
        if problem.window.rank > 2:
            return "it has 1-D and 2-D convolutions, but no 3-D one"
        flat, x = _tiles.as_2d(_tiles.fitted(problem), operands["lhs"].shape)
        chip, columns = _tiles.chip_of(target), operands["rhs"].shape[-1]
        if _tiles.conv_tile(flat, chip, x, columns) is None:
            return "the part of the image under one window is too large for the chip's VMEM"
    return None


def _family(work: Work, target: Target) -> str:
    return "block " * (work.factors == "blocks") + ("conv" if work.op == "conv" else "matmul")


def _product(problem: Product, target: Target, operands: Operands) -> jax.Array:
    from bnnjax.pallas.tpu import _conv, _matmul  # these import Pallas

    if isinstance(problem, Conv):
        return _conv.conv(problem, target, operands)
    return _matmul.matmul(problem, target, operands)


BACKEND = _shared.backend(_refusal, _product)._replace(
    family=_family, needs_timing=lambda work: work.op == "conv"
)

"""The `"xla"` back end: plain jnp, for every call on every platform.

Narrow operands are multiplied plane by plane with popcounts. The rest is unpacked into a dot, or
on a TPU into a convolution. With blocks, `_run_sums` multiplies integers and a few rows of
bfloat16 run by run; for other floats the weights are dequantized inside the call. On a GPU, XLA
turns a dot of exactly one row into a reduction.
"""

import jax

from bnnjax._core._attention import SoftmaxAttention
from bnnjax._core._dense import Dense
from bnnjax._core._gradient import Gradient, Transposed
from bnnjax._core._problem import (
    Backend,
    Binarize,
    Conv,
    FloatConv,
    Operands,
    Problem,
    Product,
    Target,
)
from bnnjax._core._rounding import Extent, Round
from bnnjax._xla import _dense, _floats, _integers, _matrix_unit, _popcounts, _run_sums


def _compute(problem: Problem, target: Target, operands: Operands) -> jax.Array | list[jax.Array]:
    lhs = operands["lhs"]
    if isinstance(problem, Binarize):
        return problem.apply(lhs)
    if isinstance(problem, Dense):
        return _dense.results(problem, operands)
    if isinstance(problem, Gradient | Transposed | Extent | Round | SoftmaxAttention):
        return problem.apply(operands)
    if isinstance(problem, FloatConv):
        return _floats.conv(problem, lhs, operands["rhs"])
    assert isinstance(problem, Product)
    if isinstance(problem, Conv) and _matrix_unit.is_faster(problem, target):
        return _matrix_unit.sums(problem, operands)
    if problem.lhs_code is None and not _run_sums.is_faster_for_floats(problem, target, lhs):
        return _floats.sums(problem, target, operands)
    if problem.blocks:
        return _run_sums.sums(problem, target, operands)
    method = _popcounts if _popcounts.are_faster(problem, target, lhs) else _integers
    return method.sums(problem, lhs, operands["rhs"])


BACKEND = Backend(refusal=lambda *_: None, compute=_compute, applies_stage=lambda _: False)

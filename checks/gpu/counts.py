"""Counts a compiled call's kernels, instructions and bytes, and sets limits on them for Hopper."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax

from bnnjax.pallas.gpu import _kernel
from bnnjax.pallas.gpu._plan import Plan
from checks.gpu import compiler, sass
from checks.gpu.compiler import Gpu
from checks.gpu.workloads import WORKLOADS, Workload

_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Counts(NamedTuple):
    plan: Plan
    kernels: int  # of the whole call, XLA's included
    instructions: int  # in one step of one warp
    matrix_instructions: int  # among them
    matrix_type: str  # "B", "I" or "H": for bits, integers or 16-bit floats
    cache_bytes: int
    memory_bytes: int

    @property
    def steps(self) -> int:
        """Of all blocks."""
        return _blocks(self.plan) * self.plan.steps


class Limit(NamedTuple):
    name: str
    most: float
    count: Callable[[Gpu], float]


def launches(hlo: str) -> int:
    """The kernels of an optimized program."""
    operations = re.findall(r"(?m)^  .*? = .*? ([a-z-]+)\(", hlo[hlo.index("\nENTRY") :])
    return sum(operation not in _NO_KERNEL for operation in operations)


@functools.cache
def count(gpu: Gpu, work: Workload, implementation: str) -> Counts:
    operands, _ = jax.eval_shape(work.operands, jax.random.key(0))
    function = functools.partial(work.packed, implementation)
    with mock.patch.object(_kernel, "launch", wraps=_kernel.launch) as launch:
        hlo, (kernel,) = compiler.compile_for(gpu, function, *operands)
    plan, activations, weights, vectors, _ = launch.call_args.args
    loop = sass.main_loop(kernel.sass)
    matrix = [instruction.name for instruction in loop if instruction.is_matrix]

    tiles, result = plan.tiles, nbytes(jax.eval_shape(function, *operands))
    copies = _kernel.copies(plan, activations, weights, {})
    step = sum(
        math.prod(copy.tile if plan.family.ASYNCHRONOUS else filter(None, copy.box))
        * copy.source.dtype.itemsize
        // readers
        for copy, readers in zip(
            (copies["weights"], copies["activations"]), tiles.cluster, strict=True
        )
    )
    cache = _blocks(plan) * plan.steps * step + result
    # Activations that XLA lays out anew are written and read once more.
    laid_out = 2 * nbytes(activations) * (launches(hlo) > 1 and vectors.tap_sums is None)
    memory = nbytes(operands) + result + laid_out + nbytes(weights) * (vectors.tap_sums is not None)
    return Counts(plan, launches(hlo), len(loop), len(matrix), matrix[0][0], cache, memory)


def _blocks(plan: Plan) -> int:
    tiles = plan.tiles
    squares = math.ceil(plan.rows / tiles.rows) * math.ceil(plan.columns / tiles.columns)
    return squares * plan.positions * tiles.splits


def nbytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _per_16_products(counts: Counts) -> float:
    return 16 * counts.instructions / counts.matrix_instructions


_BINARY, _CONVOLUTION, _FEW_ROWS, _, _FLOAT_ROWS, _MANY_ROWS = WORKLOADS[:6]
_UNPACKED, _B1 = "pallas_gpu:unpacked", "pallas_gpu:b1"
LIMITS = (
    Limit(
        "Instructions per 16 IGMMAs, int8 by ternary, 4096 cubed",
        400,
        lambda gpu: _per_16_products(count(gpu, _MANY_ROWS, _UNPACKED)),
    ),
    Limit(
        "Instructions per 16 IGMMAs, 1-bit by 1-bit, 8192 cubed",
        400,
        lambda gpu: _per_16_products(count(gpu, _BINARY, _UNPACKED)),
    ),
    Limit(
        "Instructions per step of 32 HGMMAs, bfloat16 by ternary, M = 8",
        700,
        lambda gpu: 2 * _per_16_products(count(gpu, _FLOAT_ROWS, _UNPACKED)),
    ),
    Limit(
        "GB through L2, 1-bit instructions, 8192 cubed",
        0.6,
        lambda gpu: count(gpu, _BINARY, _B1).cache_bytes / 1e9,
    ),
    Limit("Kernels, 1-bit convolution", 2, lambda gpu: count(gpu, _CONVOLUTION, _B1).kernels),
    Limit("Kernels, few rows", 2, lambda gpu: count(gpu, _FEW_ROWS, _UNPACKED).kernels),
)

"""Estimates the GPU kernels' speed from their machine code, with no GPU.

Run `python -m bench.gpu_estimate` in the environment that `make check-gpu` leaves. A call's time is
taken as the longest of four: its multiply-adds at the tensor cores' peak, the instructions of its
loop at one per scheduler and cycle, its tiles through the L2 cache, and its bytes through memory.
Launches, stalls and the epilogue are not counted, so a real GPU is slower. The peer's time is the
same roofline without the two middle terms.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax

from bench import gpu_compiler, sass
from bench.gpu import WORKLOADS, Workload
from bench.gpu_compiler import Gpu
from bench.harness import in_new_process, print_table
from bnnjax.pallas.gpu import _kernel
from bnnjax.pallas.gpu._plan import Plan

_WARPS = _SCHEDULERS = 4  # of a block, and of a multiprocessor
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Peaks(NamedTuple):
    """Per second. The L2 cache's is an assumption, and the others are NVIDIA's figures."""

    cycles: float
    int8: float  # multiply-adds; eight times as many are assumed for bits
    bfloat16: float
    memory: float  # bytes
    cache: float


PEAKS = {
    "sm_80": Peaks(1.41e9, 312e12, 156e12, 2.04e12, 4.5e12),
    "sm_89": Peaks(2.52e9, 330e12, 83e12, 1.01e12, 5e12),
    "sm_90a": Peaks(1.83e9, 990e12, 495e12, 3.35e12, 5.5e12),
}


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
        hlo, (kernel,) = gpu_compiler.compile_for(gpu, function, *operands)
    plan, activations, weights, vectors, _ = launch.call_args.args
    loop = sass.main_loop(kernel.sass)
    matrix = [instruction.name for instruction in loop if instruction.is_matrix]

    tiles, result = plan.tiles, _bytes(jax.eval_shape(function, *operands))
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
    laid_out = 2 * _bytes(activations) * (launches(hlo) > 1 and vectors.tap_sums is None)
    memory = _bytes(operands) + result + laid_out + _bytes(weights) * (vectors.tap_sums is not None)
    return Counts(plan, launches(hlo), len(loop), len(matrix), matrix[0][0], cache, memory)


def _blocks(plan: Plan) -> int:
    tiles = plan.tiles
    squares = math.ceil(plan.rows / tiles.rows) * math.ceil(plan.columns / tiles.columns)
    return squares * plan.positions * tiles.splits


def _bytes(arrays: Any) -> int:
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


def _row(gpu: Gpu, work: Workload, implementation: str) -> list[str]:
    counts, peaks = count(gpu, work, implementation), PEAKS[gpu.arch]
    plan, tiles = counts.plan, counts.plan.tiles
    rate = {"B": 8 * peaks.int8, "I": peaks.int8, "H": peaks.bfloat16}[counts.matrix_type]
    products = counts.steps * plan.stacked_rows * tiles.columns * 32 * tiles.words
    issued = counts.steps * _WARPS * counts.instructions
    seconds = {
        "tensor cores": products / rate,
        "instructions": issued / (_SCHEDULERS * gpu.multiprocessors * peaks.cycles),
        "L2 cache": counts.cache_bytes / peaks.cache,
        "memory": counts.memory_bytes / peaks.memory,
    }
    limit = max(seconds, key=seconds.__getitem__)

    _, dense = jax.eval_shape(work.operands, jax.random.key(0))
    result = jax.eval_shape(work.dense, *dense)
    terms = math.prod(work.rhs_shape[:-1])
    peer = max(
        result.size * terms / getattr(peaks, work.peer), _bytes((dense, result)) / peaks.memory
    )
    return [
        str(work),
        implementation,
        str(counts.kernels),
        f"{counts.instructions} with {counts.matrix_instructions}",
        f"{counts.cache_bytes / 1e9:.2f}",
        f"{seconds[limit] * 1e6:.0f}",
        limit,
        f"{peer / seconds[limit]:.1f}x {work.peer}",
    ]


def _report(arch: str) -> None:
    gpu = gpu_compiler.GPUS[arch]
    header = ["Work", "Back end", "Kernels", "Instructions a step, with matrix ones", "L2, GB"]
    rows = [
        _row(gpu, work, name)
        for work in WORKLOADS
        if work.block_size is None  # a step with block scales is a loop of its own
        for name in work.implementations(both_families=False)
    ]
    title = f"Estimates for an {gpu.name}, with jax {jax.__version__}"
    print_table(title, [*header, "Time, us", "Bound by", "Against"], rows)
    if gpu == gpu_compiler.H100:
        rows = [[limit.name, f"{limit.count(gpu):.3g}", f"{limit.most:g}"] for limit in LIMITS]
        print_table("Counted for Hopper", ["Measure", "Count", "At most"], rows)


def main() -> None:
    for arch in PEAKS:  # Mosaic keeps the first architecture that a process compiles for
        in_new_process(_report, arch)


if __name__ == "__main__":
    main()

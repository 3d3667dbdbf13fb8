"""Estimates the GPU kernels' speed from their machine code, with no GPU.

Run `python -m bench.gpu_estimate` in the environment that `make check-gpu` leaves. A call's time is
taken as the longest of four: its multiply-adds at the tensor cores' peak, the instructions of its
loop at one per scheduler and cycle, its tiles through the L2 cache, and its bytes through memory.
Launches, stalls and the epilogue are not counted, so a real GPU is slower. The peer's time is the
same roofline without the two middle terms.
"""

import math
from typing import NamedTuple

import jax

from bench.harness import in_new_process, print_table
from checks.gpu import compiler
from checks.gpu.compiler import Gpu
from checks.gpu.counts import LIMITS, count, nbytes
from checks.gpu.workloads import WORKLOADS, Workload

_WARPS = _SCHEDULERS = 4  # of a block, and of a multiprocessor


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
        result.size * terms / getattr(peaks, work.peer), nbytes((dense, result)) / peaks.memory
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
    gpu = compiler.GPUS[arch]
    header = ["Work", "Back end", "Kernels", "Instructions a step, with matrix ones", "L2, GB"]
    rows = [
        _row(gpu, work, name)
        for work in WORKLOADS
        if work.block_size is None  # a step with block scales is a loop of its own
        for name in work.implementations(both_families=False)
    ]
    title = f"Estimates for an {gpu.name}, with jax {jax.__version__}"
    print_table(title, [*header, "Time, us", "Bound by", "Against"], rows)
    if gpu == compiler.H100:
        rows = [[limit.name, f"{limit.count(gpu):.3g}", f"{limit.most:g}"] for limit in LIMITS]
        print_table("Counted for Hopper", ["Measure", "Count", "At most"], rows)


def main() -> None:
    for arch in PEAKS:  # Mosaic keeps the first architecture that a process compiles for
        in_new_process(_report, arch)


if __name__ == "__main__":
    main()

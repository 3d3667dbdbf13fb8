"""Estimates the TPU kernels' speed with no TPU: `.ci/tpu-python -m bench.tpu_estimate`.

A kernel's time is the longest of three:

- its instruction bundles, one a cycle, counted in the compiler's final schedule for every step;
- its multiply-adds at the matrix unit's peak, if it uses that unit;
- its operands and result at the peak bandwidth of HBM.

To that is added XLA's own estimate of any operation around the kernel. The peer is the roofline of
a dense int8 product with int32 sums: the longer of its multiply-adds and its bytes, at those peaks.
Neither side pays for its launch, for the first and last copy, or for stalls.
"""

import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import pallas as pl

import bnnjax as bnn
from bench import harness
from bench.tpu import describe
from checks.tpu.compiler import BINARY, Kind, compile_for, kernels, operand
from checks.tpu.workloads import CONVS, MATMULS, Shape


class Peaks(NamedTuple):
    clock: float  # the int8 peak over the matrix units' operations per cycle
    int8_ops: float  # bfloat16 runs at half of this
    bandwidth: float


# The peaks are those in JAX's own table of chips, `pltpu.get_tpu_info`.
CHIPS = {"v5e": Peaks(1.5e9, 3.94e14, 8.2e11), "v6e": Peaks(1.75e9, 1.84e15, 1.64e12)}


class Estimate(NamedTuple):
    bundles: int
    kernel: float  # seconds, as are the rest
    around: float
    roofline: float

    @property
    def speedup(self) -> float:
        return self.roofline / (self.kernel + self.around)


def estimate(
    dumps: Path, chip: str, x_shape: Shape, w_shape: Shape, lhs: Kind, rhs: Kind
) -> Estimate:
    """`dumps` is where libtpu writes its schedules."""
    op = bnn.matmul if len(w_shape) == 2 else bnn.conv
    x, w, peaks = operand(lhs, x_shape), operand(rhs, w_shape, -2), CHIPS[chip]
    earlier = set(dumps.iterdir())
    with mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as pallas_call:
        hlo = compile_for(chip, lambda x, w: op(x, w, implementation="pallas_tpu"), x, w)
    (name,) = kernels(hlo)
    (analysis,) = set(dumps.glob(f"*-{name}*-schedule-analysis_final_bundles.txt")) - earlier
    (per_step,) = re.findall(r"total scheduled bundles: *(\d+)", analysis.read_text())
    bundles = int(per_step) * math.prod(pallas_call.call_args.kwargs["grid"])
    around = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', hlo))) / peaks.clock

    result = jax.eval_shape(op, x, w)
    int8_time = 2 * result.size * math.prod(w_shape[:-1]) / peaks.int8_ops
    unit_time = 0 if "popcount" in name else int8_time * (2 if lhs == "bfloat16" else 1)
    kernel = max(bundles / peaks.clock, unit_time, _bytes(x, w, result) / peaks.bandwidth)
    dense_bytes = math.prod(x_shape) + math.prod(w_shape) + 4 * result.size
    return Estimate(bundles, kernel, around, max(int8_time, dense_bytes / peaks.bandwidth))


def _bytes(*arrays: Any) -> int:
    """As a kernel finds them in HBM, where the last axis fills whole registers."""
    return sum(
        x.dtype.itemsize * math.prod(x.shape[:-1]) * 128 * math.ceil(x.shape[-1] / 128)
        for x in jax.tree.leaves(arrays)
    )


def main() -> None:
    work = [(shape[:2], shape[1:], lhs, rhs) for shape, lhs, rhs in MATMULS]
    work += [(image, kernel, BINARY, BINARY) for image, kernel in CONVS]
    header = ["Shapes", "Kinds", "Bundles", "Kernel us", "XLA us", "int8 roofline us", "Speed"]
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = (
            f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final"
        )
        for chip in CHIPS:
            rows = []
            for x, w, lhs, rhs in work:
                found = estimate(Path(dumps), chip, x, w, lhs, rhs)
                times = (f"{1e6 * seconds:.2f}" for seconds in found[1:])
                kinds = f"{describe(lhs)} by {describe(rhs)}"
                rows.append(
                    [f"{x} by {w}", kinds, str(found.bundles), *times, f"{found.speedup:.2f}x"]
                )
            harness.print_table(f"Estimates for {chip}, not measurements", header, rows)


if __name__ == "__main__":
    main()

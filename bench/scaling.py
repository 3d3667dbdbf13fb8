"""Time and memory at ten times the rows, or ten times the batch."""

import ctypes
import functools
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import bnnjax as bnn
from bench import harness, workloads

# The op, the activations' shape and the weights'.
CASES = {
    "matmul, 256 and 2,560 rows": (bnn.matmul, (256, 4096), (4096, 2048)),
    "conv 28x28x128, batch 4 and 40": (bnn.conv, (4, 28, 28, 128), (3, 3, 128, 128)),
}


def _call(name: str, times: int) -> functools.partial:
    op, (rows, *item), weights = CASES[name]
    _, x = workloads.operand("1-bit", (times * rows, *item))
    _, w = workloads.operand("1-bit", weights, axis=-2)
    compiled = jax.jit(functools.partial(op, implementation="native")).lower(x, w).compile()
    return functools.partial(compiled, *jax.block_until_ready((x, w)))


def _kibibytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _memory(name: str) -> float:
    """The inputs and all that a first call adds to the process, over the inputs and outputs."""
    call = _call(name, 10)
    inputs = sum(operand.nbytes for operand in call.args)
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kibibytes("VmRSS")
    output = np.asarray(call())
    return (inputs + 1024 * (_kibibytes("VmHWM") - before)) / (inputs + output.nbytes)


def report() -> None:
    rows = []
    for name in CASES:
        times = harness.race({"one": _call(name, 1), "ten": _call(name, 10)}, seconds=3)
        memory = "needs Linux"
        if sys.platform == "linux":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                memory = f"{fresh.submit(_memory, name).result():.2f}x"
        rows.append([name, f"{times['ten'] / times['one']:.1f}x", memory])
    header = ["1-bit work", "Time (at most 11x)", "Memory over inputs and outputs (at most 2x)"]
    harness.print_table("Ten times the work", header, rows)

"""Time and memory at ten times the rows, or ten times the batch."""

import functools
import sys

import jax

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


def _memory(name: str) -> float:
    """The inputs and all that a first call adds to the process, over the inputs and outputs."""
    call = _call(name, 10)
    inputs = sum(operand.nbytes for operand in call.args)
    growth = harness.peak_growth(call)
    return (inputs + growth) / (inputs + call().nbytes)


def report() -> None:
    rows = []
    for name in CASES:
        times = harness.race({"one": _call(name, 1), "ten": _call(name, 10)}, seconds=3)
        memory = "needs Linux"
        if sys.platform == "linux":
            memory = f"{harness.in_new_process(_memory, name):.2f}x"
        rows.append([name, f"{times['ten'] / times['one']:.1f}x", memory])
    header = ["1-bit work", "Time", "Memory over inputs and outputs"]
    harness.print_table("Ten times the work", header, rows)

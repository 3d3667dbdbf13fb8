"""Weights with block scales, as a language model has them: `python -m bench.blocks`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bnnjax as bnn
from bench import harness, peers, workloads

SIDE = 4096
BYTES = 256 * 2**20  # of weights, so that they come from memory and not from a cache
# The block size, and the share of the bandwidth that one row should reach.
FORMATS = {"1-bit": (128, "60%"), "ternary": (256, "80%"), "4-bit": (32, "80%")}
ROWS = (1, 2, 4, 8, 16, 32)

_rng = np.random.default_rng(0)
_matmul = functools.partial(bnn.matmul, implementation="native")


def with_blocks(codes: bnn.PackedArray, size: int) -> bnn.QuantizedArray:
    """Under random float16 scales, once the product is seen to be right."""
    scale = _rng.standard_normal((SIDE // size, SIDE)).astype(np.float16)
    weights = bnn.QuantizedArray(codes, scale, block_size=size)
    x_float, x = workloads.operand("int8", (32, SIDE))
    contenders = {
        "float32": lambda: x_float @ bnn.quant.dequantize(weights),
        "bnnjax": workloads.jitted(_matmul, x, weights),
    }
    workloads.agreeing(contenders, tolerance=1e-5)
    return weights


def layers(kind: str) -> list[bnn.QuantizedArray]:
    weights = with_blocks(workloads.operand(kind, (SIDE, SIDE), axis=-2)[1], FORMATS[kind][0])
    return [jax.tree.map(jnp.copy, weights) for _ in range(BYTES // weights.nbytes)]


def in_turn(x: jax.Array, layers: list[bnn.QuantizedArray]) -> jax.Array:
    """Each product waits for the one before it, as in a decoder."""
    for weights in layers:
        x = jnp.where(_matmul(x, weights) > 0, x, -x)
    return x


def from_memory(kind: str) -> tuple[list[str], list[str]]:
    """A row of the table of bandwidths, and one of the times per row."""
    size, target = FORMATS[kind]
    weights = layers(kind)
    ours = {
        str(rows): workloads.jitted(in_turn, workloads.operand("int8", (rows, SIDE))[1], weights)
        for rows in ROWS
    }
    readers = peers.readers(weights)
    times = harness.race(readers | ours, seconds=8)
    read = min(times[name] for name in readers)
    gigabytes = sum(w.nbytes for w in weights) / 1e9
    name = f"{kind}, blocks of {size}"
    speeds = (f"{gigabytes / seconds:.3g}" for seconds in (read, times["1"]))
    per_row = (f"{1e6 * times[str(rows)] / len(weights) / rows:.3g}" for rows in ROWS)
    return [name, *speeds, f"{read / times['1']:.0%}", target], [name, *per_row]


def cost_of_blocks(lhs: str, rhs: str) -> list[str]:
    x, codes = workloads.operand(lhs, (256, SIDE))[1], workloads.operand(rhs, (SIDE, SIDE), -2)[1]
    weights = {"none": codes, "128": with_blocks(codes, 128), "32": with_blocks(codes, 32)}
    times = harness.race({k: workloads.jitted(_matmul, x, w) for k, w in weights.items()}, 4)
    plain = times.pop("none")
    return [f"{lhs} by {rhs}", f"{1e3 * plain:.3g}", *(f"{t / plain:.2f}" for t in times.values())]


def report() -> None:
    bandwidths, per_row = zip(*map(from_memory, FORMATS), strict=True)
    header = ["Weights", "Reading, GB/s", "bnnjax, GB/s", "Share", "Target"]
    harness.print_table("One int8 row by weights from memory", header, bandwidths)
    header = ["Weights", *(f"{rows} row{'s' * (rows > 1)}" for rows in ROWS)]
    harness.print_table("Microseconds per row and matrix, from memory", header, per_row)
    header = ["Work", "Without, ms", "Blocks of 128 (at most 1.15)", "Of 32 (at most 1.4)"]
    costs = [cost_of_blocks(lhs, rhs) for lhs in ("int8", "float32") for rhs in FORMATS]
    harness.print_table("256 rows: time with blocks over time without", header, costs)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    report()

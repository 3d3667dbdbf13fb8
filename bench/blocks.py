"""Weights with block scales, as language models have them: `python -m bench.blocks`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bnnjax as bnn
from bench import harness, peers, workloads
from bnnjax.deploy._copy import Copy
from bnnjax.deploy.fuse._prepared import prepare_kernels

SIDE = 4096
BYTES = 256 * 2**20  # of weights, so that they come from memory and not from a cache
# The bits and the block size of weights that are prepared for serving.
PREPARED = ((1, 128), (2, 256), (3, 32), (4, 32), (5, 32), (6, 32), (8, 32))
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


def layers(bits: int, block_size: int) -> list[nnx.Module]:
    """Prepared as `fuse` and `generate` do it, once the product is seen to be right."""
    quantizers = {
        "kernel_quantizer": bnn.quant.Uniform(bits, block_size, scale_dtype="float16"),
        "input_quantizer": bnn.quant.Uniform(8, block_size),
    }
    frozen = bnn.freeze(
        bnn.layers.Linear(SIDE, SIDE, **quantizers, use_bias=False, rngs=nnx.Rngs(0))
    )
    prepare_kernels(copy := Copy(frozen))
    layer, x = copy.tree(), workloads.operand("float32", (32, SIDE))[1]
    contenders = {"stored": lambda: frozen(x), "prepared": lambda: layer(x)}
    workloads.agreeing(contenders, tolerance=1e-5)
    return [jax.tree.map(jnp.copy, layer) for _ in range(BYTES // layer.kernel.nbytes)]


def from_memory(bits: int, block_size: int) -> tuple[list[str], list[str]]:
    """A row of the table of bandwidths, and one of the times per row."""
    weights, tree = jax.tree.flatten(layers(bits, block_size))

    def in_turn(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
        """Each product waits for the one before it, as in a decoder."""
        return functools.reduce(lambda x, layer: layer(x), jax.tree.unflatten(tree, weights), x)

    inputs = {str(rows): workloads.operand("float32", (rows, SIDE))[1] for rows in ROWS}
    ours = {name: workloads.jitted(in_turn, x, weights) for name, x in inputs.items()}
    readers = peers.readers([x for x in weights if x.ndim == 2])
    times = harness.race(readers | ours, seconds=4)
    read, count = min(times[name] for name in readers), len(tree.children())
    gigabytes = sum(x.nbytes for x in weights) / 1e9
    name = f"{bits}-bit, blocks of {block_size}"
    speeds = (f"{gigabytes / seconds:.3g}" for seconds in (read, times["1"]))
    per_row = (f"{1e6 * times[str(rows)] / count / rows:.3g}" for rows in ROWS)
    return [name, *speeds, f"{read / times['1']:.0%}"], [name, *per_row]


def cost_of_blocks(lhs: str, rhs: str) -> list[str]:
    x, codes = workloads.operand(lhs, (256, SIDE))[1], workloads.operand(rhs, (SIDE, SIDE), -2)[1]
    weights = {"none": codes, "128": with_blocks(codes, 128), "32": with_blocks(codes, 32)}
    times = harness.race({k: workloads.jitted(_matmul, x, w) for k, w in weights.items()}, 4)
    plain = times.pop("none")
    return [f"{lhs} by {rhs}", f"{1e3 * plain:.3g}", *(f"{t / plain:.2f}" for t in times.values())]


def report() -> None:
    bandwidths, per_row = zip(*(from_memory(*own) for own in PREPARED), strict=True)
    header = ["Weights", "Reading, GB/s", "bnnjax, GB/s", "Share"]
    harness.print_table("One row by prepared weights from memory", header, bandwidths)
    header = ["Weights", *(f"{rows} row{'s' * (rows > 1)}" for rows in ROWS)]
    harness.print_table("Microseconds per row and matrix, from memory", header, per_row)
    header = ["Work", "Without, ms", "Blocks of 128", "Of 32"]
    costs = [
        cost_of_blocks(lhs, rhs)
        for lhs in ("int8", "float32")
        for rhs in ("1-bit", "ternary", "4-bit")
    ]
    harness.print_table("256 rows: time with blocks over time without", header, costs)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    report()

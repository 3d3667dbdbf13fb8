"""Activations of 2 to 8 bits: `python -m bench.few_bits [network.onnx ...]`.

Times their packing beside `binarize`, and dense networks beside float32. For a QONNX file, the
float32 model is the same graph with its weights rounded beforehand.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import bnnjax as bnn
from bench import harness
from bnnjax import quant

BATCH, WIDTHS = 400, (784, 256, 256, 10)
X = np.random.default_rng(0).random((BATCH, WIDTHS[0]), np.float32)


def packing() -> None:
    x, rows = jax.device_put(X), []
    quantizers: dict[str, Callable[[int], quant.Quantizer]] = {
        "Lsq": lambda n: _started(quant.Lsq(n)),
        "DoReFa": quant.DoReFa,
        "Uniform, by rows": quant.Uniform,
        "Uniform, with zero points": lambda n: quant.Uniform(n, calibration="minmax"),
        "Uniform, in blocks of 32": lambda n: quant.Uniform(n, 32),
    }
    makers: dict[str, Callable[[int], Callable[..., object]]] = {
        "quantize, given a scale": lambda n: functools.partial(quant.quantize, bits=n, scale=0.3)
    } | {
        name: lambda n, make=make: functools.partial(make(n).encode, axis=-1)
        for name, make in quantizers.items()
    }
    for name, make in makers.items():
        calls = {"signs": bnn.binarize} | {str(bits): make(bits) for bits in (2, 4, 8)}
        times = harness.race(
            {n: functools.partial(_with_plain_results(f), x) for n, f in calls.items()}
        )
        signs = times.pop("signs")
        rows.append([name, f"{1e6 * signs:.0f}", *(f"{t / signs:.1f}x" for t in times.values())])
    header = ["Quantizer", "binarize, us", "2 bits", "4 bits", "8 bits"]
    harness.print_table(f"Time to pack {X.shape} floats, over binarize's", header, rows)


def _with_plain_results(function: Callable[..., object]) -> Callable[..., object]:
    """Inside a model, no call builds a Python object around its arrays."""
    return jax.jit(lambda x: jax.tree.leaves(function(x)))


def _started(quantizer: quant.Lsq) -> quant.Lsq:
    quantizer(X)
    return quantizer


def _network() -> nnx.Module:
    rngs, steps = nnx.Rngs(0), []
    for before, after in itertools.pairwise(WIDTHS):
        steps += [nnx.Linear(before, after, rngs=rngs), nnx.BatchNorm(after, rngs=rngs), nnx.relu]
    model = nnx.Sequential(*steps[:-2])
    model.eval()
    return model


def _row(name: str, low: nnx.Module, in_float: nnx.Module, x: np.ndarray) -> list[str]:
    ours, theirs = (
        functools.partial(jax.jit(f), jax.device_put(x)) for f in (bnn.fuse(low), in_float)
    )
    times = harness.race({"ours": ours, "float32": theirs}, 3)
    cells = (f"{1e6 * t:.0f}" for t in times.values())
    return [name, *cells, f"{times['float32'] / times['ours']:.2f}x"]


def _in_float(model: nnx.Module) -> nnx.Module:
    """With the same rounding of activations, and float products."""
    model = nnx.clone(model)
    for layer in model.layers:
        layer._freeze(layer.kernel[...])
        layer.implementation = "xla"
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="QONNX networks")
    files = parser.parse_args().files
    jax.config.update("jax_platforms", "cpu")
    print(f"{harness.describe_machine()}\n")
    packing()
    model, rows = _network(), []
    for bits in (2, 3, 4):
        sides = {"kernel_quantizer": quant.Lsq(bits), "input_quantizer": quant.Lsq(bits, False)}
        low = bnn.calibrate(bnn.convert(model, **sides), [X], progress=False)
        np.testing.assert_allclose(bnn.fuse(low)(X), jax.jit(low)(X), atol=0.5)
        rows.append(_row(f"784-256-256-10, Lsq({bits})", low, model, X))
    for path in files:
        low = bnn.compat.qonnx.load(path)
        ((_, (shape, _)),) = low._inputs
        x, in_float = np.resize(X, (BATCH, *shape[1:])), _in_float(low)
        np.testing.assert_allclose(bnn.fuse(low)(x), jax.jit(in_float)(x), atol=1e-4)
        rows.append(_row(path.stem, low, in_float, x))
    harness.print_table(
        f"Batch {BATCH}", ["Network", "bnnjax, us", "float32, us", "Speed-up"], rows
    )


if __name__ == "__main__":
    main()

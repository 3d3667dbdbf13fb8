"""What rounding costs a language model: `python -m bench.convert_llm`. Memory needs Linux.

Converts SmolLM2-135M-Instruct with `bits=`. The first half of a text calibrates, and the second
measures.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import bnnjax as bnn
from bench import harness
from bnnjax.models import Decoder

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import adapters
from smollm import OPTICKS, halves, passages, perplexity, pretrained


def cost_of_8_bit_activations(path: Path, batches: list[np.ndarray]) -> list[str]:
    models = (bnn.compat.gguf.load(path, bits) for bits in (None, 8))
    exact, rounded = (perplexity(jitted(model), batches) for model in models)
    return [path.name, f"{exact:.3f}", f"{rounded:.3f}", f"{rounded / exact:.4f}"]


def jitted(model: Decoder) -> Callable[[np.ndarray], jax.Array]:
    return functools.partial(jax.jit(Decoder.__call__), model)


def calibrate(model: Decoder, batches: list[np.ndarray]) -> tuple[Decoder, float, int]:
    """The calibrated model, the seconds it took, and the most bytes it added to the process."""
    results = []

    def run() -> nnx.State:
        results.append(bnn.calibrate(model, batches))
        return nnx.state(results[0])

    start = time.perf_counter()
    growth = harness.peak_growth(run)
    return results[0], time.perf_counter() - start, growth


def time_adapters(model: Decoder, bits: list[int], tokens: np.ndarray) -> None:
    models = {"float32": model} | {
        f"{n} bits": bnn.freeze(bnn.convert(model, bits=n)) for n in bits
    }
    tuners = {name: adapters.Tuner(adapters.with_adapters(m), 100) for name, m in models.items()}
    columns = []
    for length in (64, 256):
        batch = tokens[:, :length], jitted(model)(tokens[:, :length])
        times = harness.race({n: functools.partial(t.step, *batch) for n, t in tuners.items()}, 10)
        columns.append([f"{1e3 * t:.0f} ({times['float32'] / t:.2f}x)" for t in times.values()])
    header, rows = ["Weights", "64 tokens", "256 tokens"], list(zip(models, *columns, strict=True))
    harness.print_table("Milliseconds for a step of LoRA, and speed-up", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=OPTICKS, help="any text file")
    parser.add_argument("--bits", type=int, nargs="+", choices=range(1, 9), default=[8, 4, 3])
    parser.add_argument("--only", choices=["accuracy", "time"], help="by default, both")
    parser.add_argument("--gguf", type=Path, nargs="+", help="instead, files of the same model")
    parser.add_argument("--adapters", action="store_true", help="instead, time a step of LoRA")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    seen, unseen = (passages(half, 8) for half in halves(options.text))
    if options.gguf:
        header = ["File", "Float activations", "8-bit", "Ratio"]
        rows = [cost_of_8_bit_activations(path, unseen) for path in options.gguf]
        return harness.print_table(f"Perplexity on {options.text.name}", header, rows)
    model = pretrained()
    if options.adapters:
        return time_adapters(model, options.bits, seen[0])
    print(f"{harness.describe_machine()}. 4096 tokens calibrate, and as many measure.\n")

    accuracy, cost = [], []
    if options.only != "time":
        expected = perplexity(jitted(model), unseen)
    for bits in options.bits:
        low = bnn.convert(model, bits=bits)
        calibrated, seconds, growth = calibrate(low, seen)
        cost.append([str(bits), f"{seconds:.0f}", f"{growth / 2**20:.0f}"])
        if options.only != "time":
            ratios = (perplexity(bnn.fuse(m), unseen) / expected for m in (low, calibrated))
            accuracy.append([str(bits), *(f"{r:.3f}" for r in ratios)])
    if options.only != "time":
        title = f"Perplexity on {options.text.name}, as a multiple of float32's {expected:.2f}"
        harness.print_table(title, ["Bits", "Converted", "Calibrated"], accuracy)
    if options.only != "accuracy":
        harness.print_table("Calibration", ["Bits", "Seconds", "Peak growth, MiB"], cost)


if __name__ == "__main__":
    main()

"""What rounding costs a language model: `python -m bench.convert_llm`. Memory needs Linux.

Converts the matrices in the blocks of SmolLM2-135M-Instruct (270 MB from the Hugging Face Hub). The
first half of a text calibrates, and the second measures. The default text is Newton's Opticks,
which is in the public domain, and which Debian's package golang-src installs.
"""

import argparse
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import bnnjax as bnn
from bench import harness
from bnnjax.models import Decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTICKS = Path("/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt")
LENGTH = 512  # tokens in a passage
TARGETS = {4: "1.05", 3: "1.30"}


def pretrained() -> Decoder:
    files = ["config.json", "model.safetensors"]
    return bnn.compat.huggingface.load(snapshot_download(MODEL, allow_patterns=files))


def tokenize(path: Path) -> np.ndarray:
    text = re.sub(r"(?<!\n)\n(?!\n)", " ", path.read_text("utf-8", "replace"))  # unwraps lines
    return np.int32(AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False))


def passages(tokens: np.ndarray, count: int) -> list[np.ndarray]:
    """Batches of one passage, each from the middle of an equal part of the text."""
    if len(tokens) < count * LENGTH:
        raise SystemExit(f"Each half of the text needs {count * LENGTH} tokens, got {len(tokens)}.")
    return [p[None, (len(p) - LENGTH) // 2 :][:, :LENGTH] for p in np.array_split(tokens, count)]


def perplexity(predict: Callable[[np.ndarray], jax.Array], batches: list[np.ndarray]) -> float:
    loss = jax.jit(optax.softmax_cross_entropy_with_integer_labels)
    losses = [np.asarray(loss(predict(tokens)[:, :-1], tokens[:, 1:])) for tokens in batches]
    return float(np.exp(np.mean(losses)))


def to_low_bit(model: Decoder, bits: int) -> Decoder:
    quantizer = bnn.quant.Uniform(bits, block_size=32, calibration="minmax")
    return bnn.convert(model, kernel_quantizer=quantizer, where=lambda path, _: path[0] == "blocks")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=OPTICKS, help="any text file")
    parser.add_argument("--bits", type=int, nargs="+", choices=range(1, 9), default=[4, 3])
    parser.add_argument("--only", choices=["accuracy", "time"], help="by default, both")
    parser.add_argument("--gguf", type=Path, nargs="+", help="instead, files of the same model")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no {options.text}. Pass --text, or install Debian's golang-src.")
    jax.config.update("jax_platforms", "cpu")
    seen, unseen = (passages(half, 8) for half in np.array_split(tokenize(options.text), 2))
    if options.gguf:
        header = ["File", "Float activations", "8-bit", "Ratio (at most 1.01)"]
        rows = [cost_of_8_bit_activations(path, unseen) for path in options.gguf]
        return harness.print_table(f"Perplexity on {options.text.name}", header, rows)
    model = pretrained()
    print(f"{harness.describe_machine()}. {8 * LENGTH} tokens calibrate, and as many measure.\n")

    accuracy, cost = [], []
    if options.only != "time":
        expected = perplexity(jitted(model), unseen)
    for bits in options.bits:
        low = to_low_bit(model, bits)
        calibrated, seconds, growth = calibrate(low, seen)
        cost.append([str(bits), f"{seconds:.0f}", "300", f"{growth / 2**20:.0f}"])
        if options.only != "time":
            ratios = (perplexity(bnn.fuse(m), unseen) / expected for m in (low, calibrated))
            accuracy.append([str(bits), *(f"{r:.3f}" for r in ratios), TARGETS.get(bits, "")])
    if options.only != "time":
        title = f"Perplexity on {options.text.name}, as a multiple of float32's {expected:.2f}"
        harness.print_table(title, ["Bits", "Converted", "Calibrated", "Target"], accuracy)
    if options.only != "accuracy":
        harness.print_table("Calibration", ["Bits", "Seconds", "Target", "Peak growth, MiB"], cost)


if __name__ == "__main__":
    main()

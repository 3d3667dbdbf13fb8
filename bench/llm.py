"""`generate` against llama.cpp: `python -m bench.llm LLAMA_CPP [FILE.gguf ...]`. Needs Linux.

LLAMA_CPP is its source tree, built for this processor in the folder `build`. Without files, it
quantizes a random model of eight blocks to each of three types.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import bnnjax as bnn
from bench import chart, harness, peers
from bench.llama_cpp import LlamaCpp, write_random_model

PROMPT, STEPS, DEPTH = 256, 64, 2048
TARGETS = {"Q1_0": (4, 2), "TQ2_0": (1.6, 1.2), "Q4_0": (1.4, 1)}  # for the prompt, and decoding
# The prompt, the steps and the tokens before them; and how often that is timed.
WORK = {
    f"Prompt of {PROMPT}": ((PROMPT, 0), 3),
    f"Decoding {STEPS}": ((0, STEPS), 3),
    f"The same after {DEPTH}": ((0, STEPS, DEPTH), 1),
}


def random_prompt(model: bnn.models.Decoder, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocabulary, size=length)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def our_speed(model: bnn.models.Decoder, prompt: int, steps: int, depth: int = 0) -> float:
    """Tokens per second for the same work as `llama-bench`'s, and likewise the best of three."""
    tokens = random_prompt(model, depth or prompt or 1)

    def once() -> float:
        if not depth:
            return (prompt + steps) / seconds_of(lambda: model.generate(tokens, steps or 1))
        times: list[float] = []  # streamed, to leave the prompt out
        model.generate(tokens, steps + 1, on_token=lambda _: times.append(time.perf_counter()))
        return steps / (times[-1] - times[0])

    return max(once() for _ in range(3))


def compare(rival: LlamaCpp, path: Path) -> np.ndarray:
    """Their tokens per second and ours, for each kind of work."""
    model = bnn.compat.gguf.load(path)
    prompt = random_prompt(model, 16)
    ours = jax.jit(lambda model: model(prompt)[-1])(model)
    if (match := np.corrcoef(ours, rival.logits(path, prompt, len(ours)))[0, 1]) < 0.99:
        raise SystemExit(f"The logits for {path} correlate by only {match:.3f}.")

    def turn(work: tuple[int, ...]) -> tuple[float, float]:
        return rival.tokens_per_second(path, *work), our_speed(model, *work)

    return np.array([np.max([turn(work) for _ in range(n)], 0) for work, n in WORK.values()])


def cells(kind: str, speeds: np.ndarray) -> list[str]:
    aims = [f" (target {target}x)" for target in TARGETS.get(kind, ())]
    pairs = itertools.zip_longest(speeds, aims, fillvalue="")
    return [kind, *(f"{a:.0f}, {b:.0f}: {b / a:.2f}x{aim}" for (a, b), aim in pairs)]


def first_token(path: Path) -> list[str]:
    """In a process that has only imported the package."""

    def run() -> jax.Array:
        model = bnn.compat.gguf.load(path)
        return model.generate(random_prompt(model, 16), 1)

    jax.config.update("jax_platforms", "cpu")
    start, size = time.perf_counter(), path.stat().st_size
    growth = harness.peak_growth(run)
    seconds = time.perf_counter() - start
    return [path.stem, f"{size / 1e6:.0f}", f"{seconds:.1f}", f"{growth / size:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", metavar="LLAMA_CPP", type=Path)
    parser.add_argument("files", metavar="FILE.gguf", type=Path, nargs="*")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    rival = LlamaCpp(options.llama_cpp)
    print(f"{harness.describe_machine()}; {peers.THREADS} threads\n")
    with tempfile.TemporaryDirectory() as folder:
        source, paths, large = Path(folder) / "float.gguf", options.files, options.files
        if not paths:
            write_random_model(source, layers=8)
            paths = [rival.quantized(source, kind) for kind in TARGETS]
        speeds = [(path.stem, compare(rival, path)) for path in paths]
        rows = [cells(*found) for found in speeds]
        harness.print_table("Tokens per second: llama.cpp, bnnjax", ["File", *WORK], rows)

        if not options.files:
            shown = {
                f"{kind}, {work}": ours / theirs
                for kind, found in speeds
                for work, (theirs, ours) in zip(("prompt", "decoding"), found[:2], strict=True)
            }
            chart.draw(shown, "llama.cpp", chart.FOLDER / "language-models.svg")
            for kind, layers in (("Q4_0", 17), ("Q1_0", 70), ("Q2_K", 28)):  # some 500 MB each
                write_random_model(source, layers)
                large = [*large, rival.quantized(source, kind)]
        header = ["File", "MB", "Seconds (at most 20)", "Peak memory over the file (at most 2)"]
        rows = [harness.in_new_process(first_token, path) for path in large]
        harness.print_table("From load to the first token", header, rows)


if __name__ == "__main__":
    main()

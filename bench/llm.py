"""`generate` against llama.cpp: `python -m bench.llm LLAMA_CPP [FILE.gguf ...]`. Needs Linux.

LLAMA_CPP is its source tree, built for this processor in the folder `build`. Without files, it
quantizes a random model of Qwen3-0.6B's shape to each type, mixed as in published files.
"""

import argparse
import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import bnnjax as bnn
from bench import chart, harness, peers
from bench.llama_cpp import LlamaCpp, Session, write_random_model

PROMPT, STEPS, DEPTH, TURNS = 256, 32, 2048, 3
KINDS = ("Q1_0", "TQ2_0", "Q2_K", "IQ4_XS", "Q4_0", "Q4_K_M", "Q8_0")
WORK = (f"Prompt of {PROMPT}", f"Decoding {STEPS}", f"The same after {DEPTH}")


def random_prompt(model: bnn.models.Decoder, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocabulary, size=length)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_seconds(*calls: Callable[[], object]) -> list[float]:
    """They take turns."""
    return np.min([[seconds_of(call) for call in calls] for _ in range(TURNS)], 0).tolist()


def compare(rival: LlamaCpp, path: Path) -> list[tuple[float, float]]:
    """Their tokens per second and ours, for each kind of work. Only ours includes sampling."""
    model = bnn.compat.gguf.load(path)
    tokens, cache = random_prompt(model, DEPTH + STEPS), model.cache()
    generate = functools.partial(model.generate, end_token=())
    with contextlib.ExitStack() as stack:
        sessions = [Session(rival, path, len(tokens), flash) for flash in (False, True)]
        logits = jax.jit(lambda model: model(tokens[:16])[-1])(model)
        for session in map(stack.enter_context, map(contextlib.closing, sessions)):
            session.run(tokens[:16], 16)
            if (match := np.corrcoef(logits, session.logits(len(logits)))[0, 1]) < 0.99:
                raise SystemExit(f"The logits for {path} correlate by only {match:.3f}.")

        def race(ours: Callable[[], object], own: np.ndarray, *how: int) -> tuple[float, float]:
            ours()
            calls = (functools.partial(session.run, own, *how) for session in sessions)
            *theirs, seconds = best_seconds(*calls, ours)
            return len(own) / min(theirs), len(own) / seconds

        prompt = race(lambda: generate(tokens[:PROMPT], 1), tokens[:PROMPT], PROMPT)
        decoding = race(lambda: generate(tokens[:1], STEPS), tokens[:STEPS], 1)
        for session in sessions:
            session.run(tokens[:DEPTH], 512)
        later = functools.partial(generate, tokens[: DEPTH + 1], STEPS, cache=cache)
        return [prompt, decoding, race(later, tokens[DEPTH:], 1, DEPTH)]


def first_token(path: Path) -> list[str]:
    """In a process that has only imported the package."""

    models = []

    def run() -> jax.Array:
        models.append(model := bnn.compat.gguf.load(path))
        return model.generate(random_prompt(model, 16), 1)

    jax.config.update("jax_platforms", "cpu")
    start, size = time.perf_counter(), path.stat().st_size
    growth = harness.peak_growth(run)
    seconds = time.perf_counter() - start
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(models))
    shares = (f"{nbytes / size:.2f}" for nbytes in (weights, growth))
    return [path.stem, f"{size / 1e6:.0f}", f"{seconds:.1f}", *shares]


def draw(speeds: dict[str, list[tuple[float, float]]]) -> None:
    shown = {
        f"{kind}, {work}": ours / theirs
        for kind, found in speeds.items()
        for work, (theirs, ours) in zip(("prompt", "decoding"), found[:2], strict=True)
    }
    chart.draw(shown, "llama.cpp", chart.FOLDER / "language-models.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", metavar="LLAMA_CPP", type=Path)
    parser.add_argument("files", metavar="FILE.gguf", type=Path, nargs="*")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    rival = LlamaCpp(options.llama_cpp)
    print(f"{harness.describe_machine()}; {peers.THREADS} threads\n")
    with tempfile.TemporaryDirectory() as folder:
        source, paths = Path(folder) / "float.gguf", options.files
        if not paths:
            write_random_model(source, layers=28)
            paths = [rival.quantized(source, kind) for kind in KINDS]
        speeds = {path.stem: compare(rival, path) for path in paths}
        rows = [
            [name, *(f"{a:.0f}, {b:.0f}: {b / a:.2f}x" for a, b in own)]
            for name, own in speeds.items()
        ]
        harness.print_table("Tokens per second: llama.cpp, bnnjax", ["File", *WORK], rows)
        rows = [harness.in_new_process(first_token, path) for path in paths]
        if not options.files:
            draw(speeds)
            write_random_model(source, layers=70, width=2048, vocabulary=48_000)
            row = harness.in_new_process(first_token, rival.quantized(source, "Q1_0"))
            rows.append(["Q1_0, 70 blocks", *row[1:]])
        header = ["File", "MB", "Seconds", "Weights over the file", "Peak memory over the file"]
        harness.print_table("From load to the first token", header, rows)


if __name__ == "__main__":
    main()

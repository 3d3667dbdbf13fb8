"""`Index` beside faiss's RaBitQ and turbovec: `python -m bench.index`.

The real vectors are all-MiniLM-L6-v2's, of sentences from Python's docstrings. The synthetic ones
lie around 1,000 centres. All have length 1, and are searched by inner product.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import faiss
import jax
import numpy as np
import turbovec

import bnnjax as bnn
from bench import chart, harness, peers

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import minilm
import search

K, QUERIES = 10, 1024
Search = Callable[[np.ndarray], np.ndarray]


def sentences() -> np.ndarray:
    distinct = np.random.default_rng(0).permutation(sorted(set(search.docstring_sentences())))
    return minilm.embed(minilm.pretrained(), distinct.tolist())


def clustered(count: int, features: int = 768) -> np.ndarray:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((1000, features), np.float32) + 0.5
    x = centres[rng.integers(1000, size=count)] + rng.standard_normal((count, features), np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def contenders(x: np.ndarray, bits: int) -> Iterator[tuple[str, Search, float]]:
    """Each one's name, its search, and its bytes for a vector."""
    features, index = x.shape[1], bnn.Index(x, bits)
    yield "bnnjax", lambda q: np.asarray(index.search(q, K)[1]), features * bits / 8 + 8
    codes = faiss.IndexRaBitQFastScan(features, faiss.METRIC_INNER_PRODUCT, 32, bits)
    rabitq = faiss.IndexPreTransform(faiss.RandomRotationMatrix(features, features), codes)
    rabitq.train(x)
    rabitq.add(x)
    yield (
        "faiss",
        lambda q: rabitq.search(q, K)[1],
        faiss.RaBitQuantizer(features, 0, bits).code_size,
    )
    if bits > 1:
        turbo = turbovec.TurboQuantIndex(features, bits)
        turbo.add(x)
        yield "turbovec", lambda q: turbo.search(q, K)[1], features * bits / 8 + 4


def compare(title: str, vectors: np.ndarray, widths: list[int]) -> dict[str, float]:
    """Prints the table, and returns the speed-ups over faiss."""
    speedups = {}
    (queries, x), rows = np.split(vectors, [QUERIES]), []
    expected = np.asarray(jax.lax.top_k(queries @ x.T, K)[1])
    for bits in widths:
        found, columns = list(contenders(x, bits)), []
        for count in (1, 64):
            times = harness.race({n: functools.partial(f, queries[:count]) for n, f, _ in found}, 2)
            columns.append([f"{1e3 * t:.2f} ({t / times['bnnjax']:.1f}x)" for t in times.values()])
            work = f"{len(x):,} vectors, {bits}-bit, {count} {'queries' if count > 1 else 'query'}"
            speedups[work] = times["faiss"] / times["bnnjax"]
        for (name, run, size), *cells in zip(found, *columns, strict=True):
            recall = (run(queries)[:, :, None] == expected[:, None]).any(1).mean()
            rows.append([str(bits), name, f"{size:.0f}", f"{recall:.3f}", *cells])
    header = ["Bits", "Index", "Bytes", f"Recall at {K}", "1 query, ms", "64 queries, ms"]
    harness.print_table(f"{title}: {x.shape[0]:,} of {x.shape[1]} features", header, rows)
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--vectors", type=int, default=100_000, help="synthetic ones")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    faiss.omp_set_num_threads(peers.THREADS)
    print(f"{harness.describe_machine()}, faiss {faiss.__version__}\n")
    speedups = compare("Sentences", sentences(), options.bits)
    speedups |= compare("Clustered", clustered(options.vectors + QUERIES), options.bits)
    chart.draw(speedups, "faiss's RaBitQ", chart.FOLDER / "search.svg")


if __name__ == "__main__":
    main()

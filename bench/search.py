"""Exact search against faiss's `IndexBinaryFlat`: `python -m bench.search`."""

import functools
import sys

import faiss
import jax
import numpy as np

import bnnjax as bnn
from bench import harness, peers
from bench.workloads import Contenders

BITS, MILLION = 1024, 10**6
QUERIES = 1, 16, 256

_rng = np.random.default_rng(0)
_search = jax.jit(bnn.top_k, static_argnums=2)


def _codes(count: int) -> np.ndarray:
    return _rng.integers(2**64, size=(count, BITS // 64), dtype=np.uint64).view(np.uint8)


def _random_corpus(count: int) -> bnn.PackedArray:
    words = _rng.integers(2**32, size=(BITS // 32, count), dtype=np.uint32)
    return bnn.PackedArray(jax.device_put(words), BITS, 1, "bipolar", -2)


def _ours(queries: np.ndarray, corpus: bnn.PackedArray, k: int) -> functools.partial:
    return functools.partial(_search, bnn.PackedArray.from_bytes(queries), corpus, k)


def _contenders(index: faiss.IndexBinary, corpus: bnn.PackedArray, rows: int, k: int) -> Contenders:
    """faiss selects with a heap or by counting, and either may be the faster."""
    queries = _codes(rows)

    def theirs(use_heap: bool) -> np.ndarray:
        index.use_heap = use_heap
        return index.search(queries, k)[0]

    ours = _ours(queries, corpus, k)
    for use_heap in (True, False):
        np.testing.assert_array_equal(BITS - 2 * theirs(use_heap), ours()[0])
    return {"heap": lambda: theirs(True), "counts": lambda: theirs(False), "bnnjax": ours}


def against_faiss() -> None:
    faiss.omp_set_num_threads(peers.THREADS)
    codes, index = _codes(MILLION), faiss.IndexBinaryFlat(BITS)
    index.add(codes)
    corpus, rows = bnn.PackedArray.from_bytes(codes).T, []
    for k in (10, 1000):
        for queries in QUERIES:
            times = harness.race(_contenders(index, corpus, queries, k), seconds=3)
            ours, theirs = times.pop("bnnjax"), min(times.values())
            cells = f"{1e3 * theirs:.4g}", f"{1e3 * ours:.3g}", f"{theirs / ours:.1f}x"
            rows.append([str(queries), f"{k:,}", *cells])
    header = ["Queries", "k", f"faiss {faiss.__version__}, ms", "bnnjax, ms", "Speed-up"]
    harness.print_table("A million codes of 1,024 bits", header, rows)


def _memory(queries: int, k: int) -> float:
    """What a first call adds to the process, over the bytes of the codes."""
    a, corpus = bnn.PackedArray.from_bytes(_codes(queries)), _random_corpus(MILLION)
    compiled = _search.lower(a, corpus, k).compile()
    jax.block_until_ready((a, corpus))
    return harness.peak_growth(lambda: compiled(a, corpus)) / corpus.nbytes


def scaling() -> None:
    one, ten, rows = _random_corpus(MILLION), _random_corpus(10 * MILLION), []
    for queries in QUERIES:
        codes = _codes(queries)
        # Ten corpora in turn, so that a million codes come from memory, as ten million do.
        others = [one, *(_random_corpus(MILLION) for _ in range(9))]
        calls = [_ours(codes, corpus, 10) for corpus in others]
        times = harness.race(
            {
                "one": lambda calls=calls: [jax.block_until_ready(call()) for call in calls],
                "ten": _ours(codes, ten, 10),
            }
        )
        memory = ["needs Linux"] * 2
        if sys.platform == "linux":
            memory = [f"{harness.in_new_process(_memory, queries, k):.1%}" for k in (10, 1000)]
        rows.append([str(queries), f"{10 * times['ten'] / times['one']:.1f}x", *memory])
    header = ["Queries", "Time for ten million", "Memory, k = 10", "k = 1,000"]
    harness.print_table("More codes, and memory beyond them", header, rows)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"{harness.describe_machine()}; {peers.THREADS} threads\n")
    against_faiss()
    scaling()


if __name__ == "__main__":
    main()

"""Threads, and what importing costs. Each runs in a process of its own."""

import subprocess
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")

THREADS = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np, reference, bnnjax as bnn

matmul = jax.jit(lambda x, w: bnn.matmul(bnn.binarize(x), bnn.binarize(w, -2), "native"))
conv = jax.jit(lambda x, w: bnn.conv(bnn.binarize(x), bnn.binarize(w, -2), implementation="native"))

def work(seed):
    rng = np.random.default_rng(seed)
    ours, theirs, *shapes = [  # large enough to be shared with the thread pool
        (matmul, reference.matmul, (200, 2000), (2000, 300)),
        (conv, reference.conv, (2, 20, 20, 130), (3, 3, 130, 140)),
    ][seed % 2]
    x, w = (rng.choice(np.float32([-1, 1]), shape) for shape in shapes)
    expected = theirs(x, w)
    return all(np.array_equal(ours(x, w), expected) for _ in range(100))

with ThreadPoolExecutor(8) as pool:
    assert all(pool.map(work, range(8)))
"""

IMPORT = """
import sys, bnnjax, jax._src.xla_bridge
assert not jax._src.xla_bridge.backends_are_initialized()
optional = {"h5py", "jax.experimental.pallas", "matplotlib", "orbax.checkpoint", "sklearn", "tqdm"}
assert not optional & sys.modules.keys(), optional & sys.modules.keys()
"""


def run(script, request):
    folder = request.path.parents[1]  # which holds the reference
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, timeout=300)


def test_eight_threads(request):
    run(THREADS, request)


@on_linux
def test_eight_threads_on_one_core(request):
    run(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n{THREADS}", request)


def test_import_starts_no_back_end_and_loads_nothing_optional(request):
    run(IMPORT, request)

"""What the CPU kernels are measured against, besides float32: the machine's peak, and rivals."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import bnnjax as bnn
from bench import networks, workloads
from bench.workloads import Contenders

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

_here = Path(__file__).parent
_pool = ThreadPoolExecutor(THREADS)


def _on_all_threads(work: Callable[[int], object]) -> None:
    others = [_pool.submit(work, thread) for thread in range(1, THREADS)]
    work(0)
    for other in others:
        other.result()


def built(source: str, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        build = ["c++", "-O2", "-shared", "-fPIC", _here / source, *flags, "-o", library]
        subprocess.run(build, check=True)
        return ctypes.CDLL(library)


def peak(name: str, products: int) -> Callable[[], None]:
    """That many one-bit products at the rate of the bare inner instructions."""
    loop = getattr(built("peak.cc"), f"peak_{name}")
    return lambda: _on_all_threads(lambda _: loop(ctypes.c_int64(products // THREADS)))


def readers(arrays: object) -> Contenders:
    """Ways to read every array of a tree once, on all threads. The caller keeps it alive."""
    leaves = jax.tree.leaves(arrays)
    buffers = (ctypes.c_void_p * len(leaves))(*(x.unsafe_buffer_pointer() for x in leaves))
    sizes = (ctypes.c_int64 * len(leaves))(*(x.nbytes for x in leaves))
    read = built("read.cc", "-march=native").read_buffers

    def reader(way: int) -> None:
        _on_all_threads(lambda thread: read(buffers, sizes, len(leaves), thread, THREADS, way))

    return {f"read {way}": functools.partial(reader, way) for way in range(4)}


def numkong_matmul(shape: tuple[int, int, int]) -> Contenders:
    """NumKong gets its weights repacked and its result allocated beforehand."""
    import numkong

    m, k, n = shape
    _, a = workloads.operand("1-bit", (m, k))
    _, b = workloads.operand("1-bit", (k, n), axis=-2)
    rows = np.array(a.words).view(np.uint8)
    columns = numkong.hammings_pack(np.array(b.words).T.copy().view(np.uint8))
    distances = numkong.zeros((m, n), dtype="uint32")

    def part(thread: int) -> None:
        start, end = m * thread // THREADS, m * (thread + 1) // THREADS
        numkong.hammings_packed(rows, columns, out=distances, start_row=start, end_row=end)

    ours = workloads.jitted(lambda a, b: bnn.matmul(a, b, "native"), a, b)
    _on_all_threads(part)
    np.testing.assert_array_equal(k - 2 * np.asarray(distances).astype(np.int32), ours())
    return {"NumKong": lambda: _on_all_threads(part), "bnnjax": ours}


@contextlib.contextmanager
def lce_quicknet(python: str) -> Iterator[Contenders]:
    """`python` is the interpreter of an environment with Larq Compute Engine and Larq Zoo."""
    image = networks.random_image(224)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/image.npy", image)
        command = [python, _here / "lce_server.py", folder, str(THREADS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            command, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}, **pipes
        ) as server:
            mode = next(line for line in server.stdout if line.startswith("ready"))
            print("Larq Compute Engine's fastest mode:", mode.removeprefix("ready "))

            def theirs() -> None:
                print(file=server.stdin, flush=True)
                next(server.stdout)

            model = bnn.compat.larq.load(f"{folder}/weights.h5")
            ours = workloads.jitted(bnn.fuse(bnn.freeze(model, implementation="native")), image)
            networks.check_logits(ours(), np.load(f"{folder}/logits.npy"))
            yield {"Larq Compute Engine": theirs, "bnnjax": ours}

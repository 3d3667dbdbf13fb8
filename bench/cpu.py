"""The CPU benchmark: `python -m bench.cpu`. Prints the tables and draws the chart for training.

NumKong is timed if it is installed, and Larq Compute Engine if `--lce` is given.
"""

import argparse
import importlib.util
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from flax import nnx

import bnnjax as bnn
from bench import blocks, chart, harness, networks, peers, scaling, train, workloads
from bnnjax.cpu import _library

CUBE, WIDE, ROW = (2048, 2048, 2048), (256, 4096, 4096), (1, 4096, 4096)

# The loops of peak.cc.
PEAKS = dict.fromkeys(["avx2", "pairs"], "peak of its own instructions")
PEAKS["avx512"] = "peak of xor, popcount and add"


class Result(NamedTuple):
    work: str
    peer: str
    peer_seconds: float
    seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    def cells(self) -> list[str]:
        times = (f"{1e3 * seconds:.3g}" for seconds in (self.peer_seconds, self.seconds))
        return [self.work, self.peer, *times, f"{self.ratio:.3g}x"]


def measure(work: str, contenders: workloads.Contenders) -> Result:
    times = harness.race(contenders, seconds=3)
    ours = times.pop("bnnjax")
    ((peer, theirs),) = times.items()
    return Result(work, peer, theirs, ours)


def matmul(shape: tuple[int, int, int], lhs: str, rhs: str) -> Result:
    return measure(f"{lhs} by {rhs} matmul {shape}", workloads.matmul(shape, lhs, rhs))


def convs(lhs: str, label: str) -> Iterator[Result]:
    results = [
        measure(f"{label} conv {n}x{n}x{c}", workloads.conv(n, c, lhs))
        for n, c in workloads.RESNET_CONVS
    ]
    yield from results
    times = zip(*((result.peer_seconds, result.seconds) for result in results), strict=True)
    yield Result(f"{label} conv, geometric mean", "float32", *map(statistics.geometric_mean, times))


def share_of_peak(name: str) -> Result:
    peer = PEAKS[name]
    ours = workloads.matmul(CUBE, "1-bit", "1-bit")["bnnjax"]
    contenders = {peer: peers.peak(name, 2048**3), "bnnjax": ours}
    return measure(f"1-bit matmul {CUBE}", contenders)


def convs_over_peak(name: str, batch: int = 8) -> Iterator[Result]:
    """At batch 1, a quarter of the time would be JAX's dispatch."""
    for side, channels in workloads.RESNET_CONVS:
        ours = workloads.conv(side, channels, "1-bit", batch)["bnnjax"]
        peak = peers.peak(name, batch * (3 * side * channels) ** 2)
        work = f"1-bit conv {side}x{side}x{channels}, batch {batch}"
        yield measure(work, {PEAKS[name]: peak, "bnnjax": ours})


def capped_to_avx2(function: Callable[..., Result], *arguments: object) -> Result:
    """The cap is read when the library loads, so this takes a new process."""
    environment = dict(os.environ)
    os.environ["BNNJAX_MAX_ISA"] = "avx2"
    result = harness.in_new_process(function, *arguments)
    os.environ.clear()
    os.environ.update(environment)
    return result._replace(work=f"{result.work}, capped to AVX2")


def against_float32(isa: str) -> Iterator[Result]:
    for shape in (CUBE, WIDE, ROW):
        yield matmul(shape, "1-bit", "1-bit")
    if isa.startswith("avx512"):
        yield capped_to_avx2(matmul, CUBE, "1-bit", "1-bit")
    yield from convs("float32", "binarize + 1-bit")
    yield from convs("2-bit", "2-bit by 1-bit")
    for lhs, rhs in (
        ("int8", "1-bit"),
        ("int8", "ternary"),
        ("int8", "4-bit"),
        ("float32", "1-bit"),
        ("float32", "4-bit"),
    ):
        for shape in (ROW, WIDE):
            yield matmul(shape, lhs, rhs)
    rngs = nnx.Rngs(0)
    yield measure("QuickNet, 224x224", networks.network(bnn.models.QuickNet(rngs=rngs), 224))
    yield measure("BinaryNet, 32x32", networks.network(bnn.models.BinaryNet(rngs=rngs), 32))


def training() -> Iterator[Result]:
    for layers, shape in (("dense layers", (512, 2048)), ("convolutions", (16, 28, 28, 128))):
        yield measure(f"grad of four {layers} {shape}", train.gradient(shape))
    for shape in ((4, 6, 197, 64), (64, 3, 49, 32)):
        yield measure(f"attention scores {shape}", train.attention_scores(shape))


def against_peers(isa: str, lce: str | None) -> Iterator[Result]:
    for shape in (ROW, WIDE):
        for rhs in ("1-bit", "ternary", "4-bit"):
            yield measure(f"int8 by {rhs} matmul {shape}", workloads.against_int8_dot(shape, rhs))
    if isa in ("avx2", "avx512"):
        yield share_of_peak(isa)
        yield from convs_over_peak(isa)
    if isa == "avx512":
        yield share_of_peak("pairs")
    if isa.startswith("avx512"):
        yield capped_to_avx2(share_of_peak, "avx2")
    if importlib.util.find_spec("numkong"):
        for shape in (CUBE, WIDE, ROW):
            yield measure(f"1-bit matmul {shape}", peers.numkong_matmul(shape))
    if lce:
        with peers.lce_quicknet(lce) as contenders:
            yield measure("QuickNet, 224x224", contenders)


def fallback() -> Iterator[Result]:
    for shape in (CUBE, WIDE, ROW, (64, 64, 64), (4096, 4096, 10)):
        yield measure(f"1-bit matmul {shape}", workloads.matmul(shape, "1-bit", "1-bit", "xla"))


def report(title: str, results: Iterator[Result]) -> list[Result]:
    rows = list(results)
    header = ["Work", "Peer", "Peer, ms", "bnnjax, ms", "Speed-up"]
    harness.print_table(title, header, [row.cells() for row in rows])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lce", help="the Python of an environment with Larq Compute Engine")
    parser.add_argument("--chart", type=Path, default=chart.FOLDER / "training.svg")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    isa, problem, _ = _library.load()
    if not isa:
        raise SystemExit(f"Cannot time the native back end: {problem}.")
    machine = f"{harness.describe_machine()}; {peers.THREADS} threads, {isa} kernels"
    print(f"{machine}\n")
    report("Against float32", against_float32(isa))
    shown = {r.work: r.ratio for r in report("Training and attention", training())}
    others = report("Against the machine and other libraries", against_peers(isa, options.lce))
    report('The "xla" fallback against float32', fallback())
    blocks.report()
    scaling.report()
    rivals = "float32 Flax"
    if options.lce:
        shown["serving QuickNet, against LCE"] = others[-1].ratio
        rivals += ", or Larq Compute Engine"
    chart.draw(shown, rivals, options.chart)


if __name__ == "__main__":
    main()

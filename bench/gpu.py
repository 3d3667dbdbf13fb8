"""Times the GPU kernels against XLA's own dot and convolution: `python -m bench.gpu`.

"Device" is the time for which a call's kernels ran, by the profiler, re-layouts included. "Wall" is
the time per call when calls are queued back to back, so it adds launch gaps and the host's share.
Successive calls get different copies of the inputs, which together overflow the cache.
"""

import argparse
import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from bench.harness import describe_machine, print_table
from checks.gpu.workloads import WORKLOADS, Workload

ROTATED_BYTES = 200e6  # four times an H100's L2 cache
ROUNDS = 3


def _burst(function: Callable[..., Any], operands: Any, rotated_bytes: float) -> Callable[[], int]:
    """A function that queues calls on copies of the operands, waits, and returns their count."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(operands))
    copies = [jax.tree.map(jnp.copy, operands) for _ in range(1 + math.ceil(rotated_bytes / size))]
    queue = copies * math.ceil(30 / len(copies)) if rotated_bytes else copies

    def run() -> int:
        for arguments in queue:
            result = function(*arguments)
        result.block_until_ready()
        return len(queue)

    return run


def _seconds(burst: Callable[[], int]) -> tuple[float, float]:
    """Per call: on the device (NaN if the profiler sees no GPU), and by the clock."""
    burst()
    start = time.perf_counter()
    calls = burst()
    wall = time.perf_counter() - start
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            burst()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    nanoseconds = sum(
        event.duration_ns
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    return (nanoseconds or math.nan) * 1e-9 / calls, wall / calls


def _measure(
    work: Workload, both_families: bool, rotated_bytes: float, rounds: int
) -> tuple[list[list[str]], bool]:
    """The table's rows for one workload, and whether every result was right."""
    packed, dense = jax.jit(work.operands)(jax.random.key(0))
    peer_name, peer = f"XLA {work.peer}", jax.jit(work.dense)
    bursts, right = {peer_name: _burst(peer, dense, rotated_bytes)}, {peer_name: True}
    for name in work.implementations(both_families):
        function = jax.jit(functools.partial(work.packed, name))
        right[name] = bool(jax.jit(work.agrees)(function(*packed), peer(*dense)))
        bursts[name] = _burst(function, packed, rotated_bytes)

    turns = [{name: _seconds(burst) for name, burst in bursts.items()} for _ in range(rounds)]
    best = {name: [min(turn[name][i] for turn in turns) for i in (0, 1)] for name in bursts}
    rows = [
        [
            str(work),
            name,
            *(f"{seconds * 1e6:.1f}" for seconds in times),
            *(f"{theirs / ours:.2f}x" for theirs, ours in zip(best[peer_name], times, strict=True)),
            "yes" if right[name] else "NO",
        ]
        for name, times in best.items()
    ]
    return rows, all(right.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="tiny shapes, which a CPU can interpret"
    )
    small = parser.parse_args().small
    if not small and jax.default_backend() != "gpu":
        parser.error(f"JAX found no GPU, only {describe_machine()}. --small runs without one.")

    header = ["Work", "Back end", "Device, us", "Wall, us", "Device speed-up", "Wall speed-up"]
    both_families = small or jax.devices()[0].compute_capability.startswith("9.")
    table, all_right = [], True
    for work in dict.fromkeys(map(Workload.shrunk, WORKLOADS)) if small else WORKLOADS:
        if small:
            rows, right = _measure(work, both_families, 0, 1)
        else:
            rows, right = _measure(work, both_families, ROTATED_BYTES, ROUNDS)
        for row in rows:  # as they come, in case a later one fails
            print(*row, sep=" | ", file=sys.stderr, flush=True)
        table += rows
        all_right &= right
    print_table(describe_machine(), [*header, "Agrees"], table)
    if not all_right:
        sys.exit("A kernel's result differs from XLA's.")


if __name__ == "__main__":
    main()

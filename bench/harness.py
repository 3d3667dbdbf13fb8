"""Interleaved timing, memory and tables, for every benchmark."""

import ctypes
import multiprocessing
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

ROUNDS = 7


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 1.5) -> dict[str, float]:
    """The seconds per call of each contender, from the call until its result is ready.

    They take turns, so that a noisy machine slows all alike. A turn is a burst of calls and counts
    as their median; the best turn stands.
    """
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            jax.block_until_ready(call())  # compiles, and warms the caches after the last contender
            times: list[float] = []
            while sum(times) < seconds / ROUNDS / len(contenders):
                start = time.perf_counter()
                jax.block_until_ready(call())
                times.append(time.perf_counter() - start)
            turns[name].append(float(np.median(times)))
    return {name: min(medians) for name, medians in turns.items()}


def peak_growth(call: Callable[[], object]) -> int:
    """The most bytes that a call adds to the process while it runs. Needs Linux."""

    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    jax.block_until_ready(call())
    return resident("VmHWM") - before


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown, ready for the docs."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False).print(f"## {title}", table)


def processor() -> str:
    name = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text().splitlines()
        name = next((line.split(": ")[1] for line in lines if "model name" in line), name)
    return name


def describe_machine() -> str:
    device = jax.devices()[0]
    name = processor() if device.platform == "cpu" else device.device_kind
    return f"{name}; Python {platform.python_version()}, jax {jax.__version__}"

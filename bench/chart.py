"""Draws the README's charts: speed-ups as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench import harness, peers
from bnnjax.cpu import _library

FOLDER = Path(__file__).parents[1] / "docs/charts"


def draw(speedups: dict[str, float], rival: str, path: Path) -> None:
    figure = Figure(figsize=(7, 0.75 + 0.22 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), color="#2a6fb0")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="gray", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.set_xticks([1], ["1x"])
    axes.spines[["top", "right"]].set_visible(False)
    machine = f"{harness.processor()}, {peers.THREADS} threads, {_library.load().isa} kernels"
    figure.suptitle(f"Times as fast as {rival} ({machine})", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnnjax"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )

"""Draws speed-ups as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(speedups: dict[str, float], machine: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.1 + 0.3 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), color="#2a6fb0")
    axes.bar_label(bars, fmt="%.3gx", padding=3)
    axes.axvline(1, color="gray", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Times as fast as float32 in JAX")
    figure.suptitle(machine, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnnjax"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )

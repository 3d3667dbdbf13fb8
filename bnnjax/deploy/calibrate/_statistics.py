"""Gathers what calibration needs to know of each layer's inputs, within a budget of memory.

The model is compiled once, with a callback in every layer, so layers inside `scan` or `remat`
report too. Each pass over the batches heeds only as many layers as fit.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from bnnjax._core._problem import FloatConv
from bnnjax.deploy.calibrate._sites import Layer, Site
from bnnjax.layers import _extras
from bnnjax.ops._float_products import FloatConvTranspose
from bnnjax.quant import Uniform

BUDGET_BYTES = 2**29
# A longer sum is cut into stretches, whose errors do not make up for each other.
LONGEST_STRETCH = 8192
_ROWS_BYTES = 2**25  # of a convolution's patches at a time

_one_at_a_time = threading.Lock()  # layers report to one listener in a process


class Statistics:
    """Of the inputs of one product."""

    def __init__(self) -> None:
        self.histogram = np.zeros(2**16, np.int64)  # by the top half of each value's float32
        # `rows.T @ rows` for each stretch of the sum, [groups, length, length].
        self.moments: list[np.ndarray] = []
        self.shares_taps = False  # whether one tap's moments stand for every tap's

    def add(self, product: Any, x: np.ndarray, with_moments: bool) -> None:
        x = np.ascontiguousarray(x, np.float32)
        self.histogram += np.bincount((x.view(np.uint32) >> 16).ravel(), minlength=2**16)
        self.shares_taps = isinstance(product, FloatConvTranspose)
        for rows in _rows(product, x) if with_moments else ():
            parts = (rows[..., stretch] for stretch in stretches(rows.shape[-1]))
            for index, part in enumerate(parts):
                moments = part.swapaxes(1, 2) @ part
                if index < len(self.moments):
                    self.moments[index] += moments
                else:
                    self.moments.append(moments)

    def distribution(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that occur, to bfloat16's precision, and how often."""
        (bins,) = self.histogram.nonzero()
        lowest = (bins.astype(np.uint32) << 16).view(np.float32)
        return lowest.astype(np.float64), self.histogram[bins]

    def mean_magnitude(self) -> float:
        values, counts = self.distribution()
        return float(abs(values) @ counts / max(counts.sum(), 1))


def stretches(length: int) -> list[slice]:
    size = math.ceil(length / math.ceil(length / LONGEST_STRETCH))
    return [slice(start, start + size) for start in range(0, length, size)]


def _rows(product: Any, x: np.ndarray) -> Iterator[np.ndarray]:
    """What the kernel's columns are multiplied by, in pieces [groups, rows, taps * depth]."""
    if not isinstance(product, FloatConv):
        yield x.reshape(1, -1, x.shape[-1])
        return
    window, groups = product.window, product.groups
    kept, window = window.cropping(x.shape[1:-1])
    axes = tuple(range(1, x.ndim - 1))
    images = max(1, _ROWS_BYTES * math.prod(window.strides) // (x[0].nbytes * window.taps + 1))
    for start in range(
        0, len(x) if all(window.output_shape(x[:, *kept].shape[1:-1])) else 0, images
    ):
        edges = (0, 0), *window.padding, (0, 0)
        padded = np.pad(x[start : start + images, *kept], edges, constant_values=product.pad_value)
        views = np.lib.stride_tricks.sliding_window_view(padded, window.spans, axes)
        every = [slice(None, None, n) for n in (1, *window.strides, 1, *window.dilation)]
        patches = np.moveaxis(views[tuple(every)], window.rank + 1, -1)
        patches = patches.reshape(-1, window.taps, groups, x.shape[-1] // groups)
        yield np.moveaxis(patches, 2, 0).reshape(groups, len(patches), -1)


class Gatherer:
    def __init__(self, sites: list[Site]) -> None:
        self.probes: dict[Layer, np.ndarray] = {}
        self._owners: list[tuple[Site, int, int]] = []  # of each number: its layer and its index
        for site in sites:
            for place, layer in enumerate(site.layers):
                count, first = math.prod(site.stack), len(self._owners)
                self.probes[layer] = np.arange(first, first + count, dtype=np.int32).reshape(
                    site.stack
                )
                self._owners += [(site, place, index) for index in range(count)]
        self._done: set[Site] = set()
        self._active: dict[Site, list[list[Statistics]]] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def next_pass(
        self, run: Callable[[Any], Any], batches: list[Any]
    ) -> list[tuple[Site, list[list[Statistics]]]]:
        """The statistics of some more sites; none, once all that are reached have been seen."""
        if len(self._done) == len({site for site, _, _ in self._owners}):
            return []
        self._bytes = 0
        with _one_at_a_time:
            _extras.listeners.append(self._record)
            try:
                for batch in batches:
                    jax.block_until_ready(run(batch))
            finally:
                _extras.listeners.pop()
        gathered, self._active = self._active, {}
        self._done.update(gathered)
        for site, layers in gathered.items():
            if not all(np.isfinite(each.distribution()[0]).all() for own in layers for each in own):
                raise ValueError(
                    f"On these batches, the input of {site.name} holds NaN or infinity."
                )
        return list(gathered.items())

    def _record(self, probe: int, product: Any, x: np.ndarray) -> None:
        site, place, index = self._owners[probe]
        # Weights must not move for one product's sake if they are also looked up or used elsewhere.
        may_move = site.weight == "kernel" and not site.has_other_users
        with_moments = may_move and isinstance(site.kernel_quantizer, Uniform)
        with self._lock:
            if site not in self._active and not self._admit(site, product, with_moments):
                return
            if x.size:
                self._active[site][place][index].add(product, x, with_moments)

    def _admit(self, site: Site, product: Any, with_moments: bool) -> bool:
        length = math.prod(site.arrangement.product_shape[:-1])
        moments = 4 * getattr(product, "groups", 1) * length * min(length, LONGEST_STRETCH)
        count = math.prod(site.stack)
        size = len(site.layers) * count * (moments * with_moments + Statistics().histogram.nbytes)
        if site in self._done or (self._active and self._bytes + size > BUDGET_BYTES):
            return False
        self._bytes += size
        self._active[site] = [[Statistics() for _ in range(count)] for _ in site.layers]
        return True

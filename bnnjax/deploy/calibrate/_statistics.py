"""Gathers what calibration needs to know of each layer's inputs, within a budget of memory.

The model is compiled once, with a callback in every layer, so layers inside `scan` or `remat`
report too. Each pass over the batches records only as many layers as fit.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from bnnjax._core._problem import FloatConv
from bnnjax.deploy._sites import INPUT
from bnnjax.deploy._walk import Path
from bnnjax.deploy.calibrate._kernels import Kernel
from bnnjax.deploy.calibrate._ranges import Rows
from bnnjax.ops._float_products import FloatConvTranspose
from bnnjax.quant import Uniform

BUDGET_BYTES = 2**29
# A longer sum is cut into segments, whose errors do not make up for each other.
LONGEST_SEGMENT = 8192
_ROWS_BYTES = 2**25  # of a convolution's patches at a time

_SAMPLE_BYTES = 2**21  # about the most that `Rows` and the samples hold
_MOST_SAMPLES, _SAMPLED_ROWS = 3, 48


class NotFinite(ValueError):
    """The model itself makes NaN or infinity of the batches."""


class Statistics:
    """What is gathered of the inputs of one product."""

    def __init__(self) -> None:
        self.rows, self.total_magnitude, self.count = Rows(), 0.0, 0
        # `rows.T @ rows` for each segment of the sum, [groups, length, length].
        self.moments: list[np.ndarray] = []
        self.samples: list[tuple[Any, np.ndarray]] = []  # a few inputs, each with its product
        self.shares_taps = False  # whether one tap's moments stand for every tap's

    def add(self, product: Any, x: np.ndarray, with_moments: bool, with_rows: bool) -> None:
        x = np.ascontiguousarray(x, np.float32)
        self.total_magnitude += abs(x).sum(dtype=np.float64)
        self.count += x.size
        if not np.isfinite(self.total_magnitude):
            return
        if with_rows:  # a row is what shares a scale: in a convolution, an image
            self.rows.add(
                x.reshape(len(x), -1) if hasattr(product, "window") else x.reshape(-1, x.shape[-1])
            )
        if len(self.samples) < _MOST_SAMPLES:
            items = x if hasattr(product, "window") else x.reshape(-1, x.shape[-1])
            count = 1 if hasattr(product, "window") else _SAMPLED_ROWS
            self.samples.append((product, items[np.linspace(0, len(items) - 1, count, dtype=int)]))
        self.shares_taps = isinstance(product, FloatConvTranspose)
        for rows in patches(product, x) if with_moments else ():
            parts = (rows[..., segment] for segment in segments(rows.shape[-1]))
            for index, part in enumerate(parts):
                moments = part.swapaxes(1, 2) @ part
                if index < len(self.moments):
                    self.moments[index] += moments
                else:
                    self.moments.append(moments)


def segments(length: int) -> list[slice]:
    size = math.ceil(length / math.ceil(length / LONGEST_SEGMENT))
    return [slice(start, start + size) for start in range(0, length, size)]


def patches(product: Any, x: np.ndarray) -> Iterator[np.ndarray]:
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
    def __init__(self, kernels: list[Kernel]) -> None:
        self.numbers: dict[Path, np.ndarray] = {}  # the ids of each layer's products
        self._owners: list[tuple[Kernel, int, int]] = []  # by id: kernel, layer and product
        for kernel in kernels:
            for place, site in enumerate(kernel.sites):
                count, first = math.prod(kernel.stack), len(self._owners)
                numbers = np.arange(first, first + count, dtype=np.int32)
                self.numbers[site.path] = numbers.reshape(*kernel.stack, 1, 1)
                self._owners += [(kernel, place, index) for index in range(count)]
        self._done: set[Kernel] = set()
        self._active: dict[Kernel, list[list[Statistics]]] = {}
        self._bytes, self._is_full, self._lock = 0, True, threading.Lock()

    def next_pass(
        self, run: Callable[[Any], Any], batches: list[Any]
    ) -> list[tuple[Kernel, list[list[Statistics]]]]:
        """The statistics of some more kernels; none, once all that are reached have been seen."""
        if not self._is_full:
            return []
        self._bytes, self._is_full = 0, False
        for batch in batches:
            jax.block_until_ready(run(batch))
        gathered, self._active = self._active, {}
        for kernel, layers in gathered.items():
            if not all(np.isfinite(each.total_magnitude) for own in layers for each in own):
                self._is_full = True
                name = kernel.sites[0].name
                raise NotFinite(f"On these batches, the input of {name} holds NaN or infinity.")
        self._done.update(gathered)
        return list(gathered.items())

    def record(self, number: int, product: Any, x: np.ndarray) -> None:
        kernel, place, index = self._owners[number]
        with_moments = kernel.may_move and isinstance(kernel.quantizer, Uniform)
        inputs = kernel.sites[place].quantizer(INPUT)
        with self._lock:
            is_recorded = kernel in self._active or self._admit(kernel, product, with_moments)
            if is_recorded and x.size:
                with_rows = isinstance(inputs, Uniform) and not inputs.block_size
                self._active[kernel][place][index].add(product, x, with_moments, with_rows)

    def _admit(self, kernel: Kernel, product: Any, with_moments: bool) -> bool:
        if kernel in self._done:
            return False
        length = math.prod(kernel.sites[0].arrangement.product_shape[:-1])
        moments = 4 * getattr(product, "groups", 1) * length * min(length, LONGEST_SEGMENT)
        count = math.prod(kernel.stack)
        size = len(kernel.sites) * count * (moments * with_moments + _SAMPLE_BYTES)
        if self._active and self._bytes + size > BUDGET_BYTES:
            self._is_full = True
            return False
        self._bytes += size
        self._active[kernel] = [[Statistics() for _ in range(count)] for _ in kernel.sites]
        return True

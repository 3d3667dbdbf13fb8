"""How far a calibrated layer's results are from the float layer's, on a sample of the batches."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bnnjax._core._scales import is_visible
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.deploy.calibrate._statistics import Statistics, patches
from bnnjax.layers import _quantizers
from bnnjax.quant import Lsq, Uniform
from bnnjax.quant._protocol import Role
from bnnjax.quant._uniform import CHOSEN_BLOCK_SIZE

Rows = tuple[np.ndarray, np.ndarray]  # [groups, rows, depth], as they are and rounded

_TOLERATED_ERROR = 0.04  # of a layer's results, from rounding its input to 8 bits
_LEAST_GAIN = 1.4  # blocks must cut the error by this factor to be worth their time

_rounded = jax.jit(_quantizers.values, static_argnums=2)


def sampled_rows(site: Site, index: int, statistics: Statistics) -> list[Rows]:
    """The sampled inputs of one product of a stack. Only a `Uniform` or an `Lsq` rounds them."""
    quantizer: Any = site.quantizer(INPUT)
    if isinstance(quantizer, Uniform):
        chosen = site.chosen(INPUT).items()
        quantizer = quantizer._with({name: x.reshape(-1, 1, 1)[index] for name, x in chosen})
    elif not isinstance(quantizer, Lsq) or quantizer.step.ndim:
        quantizer = None
    return list(_rows(quantizer, statistics))


def _rows(quantizer: Any, statistics: Statistics) -> Iterator[Rows]:
    for product, x in statistics.samples:
        rounded = np.asarray(_rounded(quantizer, x, Role(-1, x.ndim - 1)))
        yield from zip(patches(product, x), patches(product, rounded), strict=True)


def needs_blocks(quantizer: Uniform, kernel: np.ndarray, statistics: Statistics) -> bool:
    """Whether a few large features of a dense layer's input leave the rest too few levels."""
    if kernel.ndim > 2 or len(kernel) <= CHOSEN_BLOCK_SIZE or not statistics.samples:
        return False
    finer = Uniform(quantizer.bits, CHOSEN_BLOCK_SIZE, quantizer.calibration)
    weights = np.float32(kernel)
    whole, in_blocks = (
        # Each row counts alike, or one token with huge features would hide all other errors.
        np.mean([_row_errors(weights, *rows).mean() for rows in _rows(own, statistics)])
        for own in (quantizer, finer)
    )
    return bool(
        whole > _TOLERATED_ERROR * 2.0 ** (8 - quantizer.bits) and whole > _LEAST_GAIN * in_blocks
    )


def _row_errors(weights: np.ndarray, x: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    errors, sizes = (np.linalg.norm(np.float64(own @ weights), axis=-1) for own in (rounded - x, x))
    return errors / np.where(sizes, sizes, 1)


def relative_error(weights: np.ndarray, rounded: np.ndarray, inputs: list[Rows]) -> np.ndarray:
    """The RMS error of the results, relative to their RMS. With no inputs, that of the weights."""
    peak = abs(weights).max() or 1  # so that no square underflows
    weights, rounded = weights / peak, rounded / peak
    pairs = [(x @ weights, y @ rounded) for x, y in inputs] or [(weights, rounded)]
    error, size = np.sum([[_squares(a - b), _squares(a)] for a, b in pairs], 0)
    return np.float32(np.sqrt(error / (size or 1)))[None, None]


def _squares(x: np.ndarray) -> float:
    return float(np.square(x, dtype=float).sum())


def error_of(site: Site) -> float | None:
    """The error that `calibrate` has measured; for a stack, the largest."""
    error = site.chosen(KERNEL).get("error")
    return float(np.max(error)) if error is not None and is_visible(error) else None

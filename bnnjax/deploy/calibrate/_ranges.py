"""Chooses one fixed range for a layer's inputs, where that is about as good as one for each row."""

import numpy as np

from bnnjax._core._code import Code
from bnnjax.deploy.calibrate._grids import nearest
from bnnjax.quant import Uniform

_MOST_ROWS, _SAMPLES_PER_ROW = 1024, 128
# The shares of the data's range that are tried. Clipping a few values refines the rest.
_SHARES = np.geomspace(1 / 6, 1, 20)
# How much a fixed range may raise the squared error: of the layer, and of any one row.
_MOST_LOSS, _MOST_LOSS_OF_A_ROW = 1.5, 4


class Rows:
    """A sample of a layer's rows, or images. It always has those with the most extreme ranges."""

    def __init__(self) -> None:
        self.count = 0
        # Each row's lowest value, its highest, and a sample; and the share that each stands for.
        self.values = self.weights = np.zeros((0, 2 + _SAMPLES_PER_ROW), np.float32)
        self._random = np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        length = rows.shape[1]
        is_whole = length <= _SAMPLES_PER_ROW
        columns = (
            np.arange(_SAMPLES_PER_ROW)
            if is_whole
            else self._random.integers(length, size=_SAMPLES_PER_ROW)
        )
        weights = np.where(columns < length, 1 / min(length, _SAMPLES_PER_ROW), 0)
        weights = np.concatenate([[0 if is_whole else 1 / length] * 2, weights], dtype=np.float32)
        values = np.column_stack([rows.min(1), rows.max(1), rows[:, columns % length]])
        values = values[values[:, :2].any(1)]  # any range serves a row of zeros
        self.count += len(values)
        self.values = np.concatenate([self.values, values])
        self.weights = np.concatenate([self.weights, np.broadcast_to(weights, values.shape)])
        if len(self.values) > _MOST_ROWS:
            low, high = self.values[:, :2].T
            ends = [
                np.argsort(key)[:32] for key in (low, -high, high - low, np.maximum(high, -low))
            ]
            others = self._random.choice(len(low), _MOST_ROWS // 2, replace=False)
            kept = np.unique(np.concatenate([*ends, others]))
            self.values, self.weights = self.values[kept], self.weights[kept]


def fixed_ranges(quantizer: Uniform, stack: list[Rows]) -> dict[str, np.ndarray]:
    """The quantizer's chosen state for each product of a stack. Empty unless it suits them all."""
    is_affine, code = quantizer.calibration == "minmax", quantizer._code
    is_negative = any(rows.values.min(initial=0) < 0 for rows in stack)
    names = ["scale", "zero_point"] if is_affine and is_negative else ["scale"]
    if not (is_affine or is_negative):
        names, code = ["unsigned_scale"], Code(quantizer.bits, "unsigned")
    ranges = [_best_range(quantizer, code, rows) for rows in stack]
    if None in ranges:
        return {}
    return dict(zip(names, np.array(ranges, np.float32).T, strict=False))


def _best_range(quantizer: Uniform, code: Code, rows: Rows) -> tuple[float, float] | None:
    """The best scale and zero point; None if no fixed range is good enough."""
    if not rows.count:
        return None
    # Later data will pass the range of a few rows, so the extreme ones are tried enlarged too.
    extremes = [rows.values[:, 0].argmin(), rows.values[:, 1].argmax()]
    values = np.concatenate(
        [rows.values, rows.values[extremes] * (1 + rows.count**-0.5)], dtype=float
    )
    weights = np.concatenate([rows.weights, rows.weights[extremes]])

    def errors(code: Code, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        rounded = scale * (nearest(np, values / scale + zero_point, code) - zero_point)
        return (weights * (values - rounded) ** 2).sum(1)

    low, high = np.minimum(values[:, :1], 0), np.maximum(values[:, 1:2], 0)
    own, own_zero_point = _covering(quantizer._code, low, high)
    if quantizer.calibration == "absmean":
        own = (weights * abs(values)).sum(1, keepdims=True) / ((1 + quantizer._code.highest) / 2)
    # A short row may round well by luck, so its error counts as no less than the usual one.
    usual = own[:, 0] ** 2 / 12 * (weights * (values != 0)).sum(1)
    before = np.maximum(errors(quantizer._code, own, own_zero_point), usual)

    best, least = None, _MOST_LOSS * before.sum()
    for share in _SHARES:
        scale, zero_point = _covering(code, share * low.min(), share * high.max())
        after = errors(code, scale, zero_point)
        is_stored = scale >= np.finfo(np.float32).tiny
        if is_stored and after.sum() < least and (after <= _MOST_LOSS_OF_A_ROW * before).all():
            best, least = (float(scale), float(zero_point)), after.sum()
    return best


def _covering(code: Code, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point with which a code spans a range that holds 0."""
    if code.lowest:
        return np.maximum(-low, high) / code.highest, np.zeros_like(low)
    scale = (high - low) / code.highest
    return scale, np.rint(-low / scale)

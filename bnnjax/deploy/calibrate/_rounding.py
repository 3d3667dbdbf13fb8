"""Rounds a kernel so that its layer's output changes least, as GPTQ does (Frantar et al., 2022).

With the inputs' second moments H, an error e in a column changes the output by `e.T H e`. Write H
as `(1 + F) D (1 + F).T`, with F strictly upper triangular and D diagonal. If weight k is moved by
`sum(e[j] F[j, k] for j < k)` before it is rounded, then only each step's own rounding is left in
that form, weighed by D. The inputs with the most energy go first, while most others can still make
up for them. The grid is fixed beforehand, so that the corrections cannot widen it.
"""

from typing import Any

import jax
import numpy as np

from bnnjax._core._code import Code
from bnnjax.deploy.calibrate import _grids
from bnnjax.deploy.calibrate._errors import Rows, relative_error
from bnnjax.deploy.calibrate._statistics import Statistics, segments
from bnnjax.quant import Uniform
from bnnjax.quant._protocol import Role

_DAMPING = 0.1  # of the mean of H's diagonal. A few batches leave H too noisy for less.
_PANEL = 64  # the rows that get their corrections from all earlier ones in one product
# A latent weight stays this near its level, in steps, so that a quantizer rounds it the same way.
_MOST_RESIDUAL = 0.4


def fit(
    quantizer: Uniform, latent: np.ndarray, inputs: list[Statistics], rows: list[Rows]
) -> list[np.ndarray]:
    """Latent weights that round as chosen, the error on `rows`, the scale, and any offset.

    A column whose fit is no better than rounding to nearest stays as it is.
    """
    kernel, quantizer = latent.astype(np.float32), quantizer._with({})
    seen = [each.moments for each in inputs if each.moments]
    moments = [_damped(sum(parts[1:], parts[0])) for parts in zip(*seen, strict=True)]
    groups = len(rows[0][0]) if rows else 1
    layout = _Matrices(kernel.shape, groups, any(each.shares_taps for each in inputs))
    moved, *grid = _moved(quantizer, kernel, moments, layout)
    fitted = [moved.astype(latent.dtype), *grid]

    def errors(rounded: Any) -> np.ndarray:
        """Each column's squared error, relative to its largest weight so that none underflows."""
        peaks = abs(kernel).max(tuple(range(kernel.ndim - 1)), keepdims=True)
        error = (kernel - np.asarray(rounded)) / np.where(peaks, peaks, 1)
        weighed, error = error, layout.of(error)
        if moments:
            pairs = zip(segments(error.shape[1]), moments, strict=True)
            weighed = layout.undo(np.concatenate([own @ error[:, rows] for rows, own in pairs], 1))
        return (layout.undo(error) * weighed).reshape(-1, kernel.shape[-1]).sum(0)

    before, *plain_grid = _rounded(quantizer, kernel)
    chosen = quantizer._with(dict(zip(("scale", "offset"), grid, strict=False)))
    after = _rounded(chosen, fitted[0])[0]
    is_better = errors(after) <= errors(before)
    pairs = zip((after, *fitted), (before, latent, *plain_grid), strict=False)
    values, latent, *grid = (np.where(is_better, *pair) for pair in pairs)
    return [latent, relative_error(layout.of(kernel), layout.of(values), rows), *grid]


@jax.jit
def _rounded(quantizer: Uniform, kernel: jax.Array) -> list[jax.Array]:
    """The values, the scale and the offset."""
    q = quantizer._quantized(kernel, Role(-2, kernel.ndim))
    return [q._values(), *(jax.numpy.float32(part) for part in (q.scale, q.offset))]


def _moved(
    quantizer: Uniform, kernel: np.ndarray, moments: list[np.ndarray], layout: "_Matrices"
) -> list[np.ndarray]:
    if not moments:
        grid = _grids.of_kernel(quantizer, kernel, np.ones((*kernel.shape[:-1], 1), np.float32))
        return [kernel, *map(np.asarray, grid)]
    energy = np.concatenate([np.einsum("gii->gi", part) for part in moments], 1)
    grid = list(map(np.asarray, _grids.of_kernel(quantizer, kernel, layout.per_weight(energy))))
    scale, offset, *_ = (layout.of(_spread(part, quantizer, kernel.shape)) for part in (*grid, 0))
    weights = layout.of(kernel)
    latent = [
        _corrected(weights[:, rows], scale[:, rows], offset[:, rows], own, quantizer._code)
        for rows, own in zip(segments(weights.shape[1]), moments, strict=True)
    ]
    return [layout.undo(np.concatenate(latent, 1)), *grid]


class _Matrices:
    """A kernel [*window, depth, columns] as the matrices [groups, K, N] that the moments are of."""

    def __init__(self, shape: tuple[int, ...], groups: int, shares_taps: bool) -> None:
        self._shape, self._groups, self._shares_taps = shape, groups, shares_taps

    def of(self, kernel: np.ndarray) -> np.ndarray:
        if self._shares_taps:
            return np.moveaxis(kernel, -2, 0).reshape(1, self._shape[-2], -1)
        return kernel.reshape(-1, self._groups, self._shape[-1] // self._groups).swapaxes(0, 1)

    def undo(self, matrices: np.ndarray) -> np.ndarray:
        *window, depth, columns = self._shape
        if self._shares_taps:
            return np.moveaxis(matrices.reshape(depth, *window, columns), 0, -2)
        return matrices.swapaxes(0, 1).reshape(self._shape)

    def per_weight(self, of_rows: np.ndarray) -> np.ndarray:
        """From [groups, K] to the kernel's shape, with one column if all are alike."""
        *rows, columns = self._shape
        if self._shares_taps:
            return np.broadcast_to(of_rows.T, (*rows, 1))
        repeats = columns // self._groups if self._groups > 1 else 1
        return of_rows.T.repeat(repeats, 1).reshape(*rows, -1)


def _spread(part: np.ndarray | int, quantizer: Uniform, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(part, np.float32)
    if quantizer.block_size and array.ndim:
        array = array.take(np.arange(shape[-2]) // quantizer.block_size, -2)
    return np.broadcast_to(array, shape)


def _damped(moments: np.ndarray) -> np.ndarray:
    """Changes its argument. The mean energy becomes 1, which leaves the best rounding the same."""
    diagonal = np.einsum("gii->gi", moments)
    if not np.isfinite(diagonal).all():
        raise ValueError(
            "The squares of a layer's inputs overflow float32. Scale the batches down."
        )
    energy = diagonal.mean(1, keepdims=True, dtype=np.float64)
    moments /= np.where(energy > 0, energy, 1)[..., None].astype(np.float32)
    diagonal += _DAMPING
    return moments


def _corrected(
    weights: np.ndarray, scale: np.ndarray, offset: np.ndarray, moments: np.ndarray, code: Code
) -> np.ndarray:
    """The corrected latent weights. `moments` is [groups, K, K], and the others [groups, K, N]."""
    group = np.arange(len(moments))[:, None]
    order = np.argsort(-np.einsum("gii->gi", moments), 1, kind="stable")
    weights, scale, offset = (x[group, order] for x in (weights, scale, offset))
    # The Cholesky factor of the reversed matrix, reversed again, is the upper one that is needed.
    last_first = order[:, ::-1]
    factor = np.linalg.cholesky(
        moments[group[..., None], last_first[..., None], last_first[:, None]]
    )
    factor /= np.einsum("gii->gi", factor).copy()[:, None]
    feedback = np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2))  # [k, j], for j < k

    per_step = 1 / np.where(scale == 0, np.inf, scale).astype(np.float32)
    errors, latent = np.empty_like(weights), np.empty_like(weights)
    reach = _MOST_RESIDUAL * code.step
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        moved = (
            weights[:, panel] - offset[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        )
        for k in range(start, start + moved.shape[1]):
            own = moved[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            steps = own * per_step[:, k]
            codes = _grids.nearest(np, steps, code)
            errors[:, k] = weights[:, k] - offset[:, k] - codes * scale[:, k]
            latent[:, k] = np.clip(steps, codes - reach, codes + reach)
    latent[group, order] = latent * scale + offset
    return latent

"""A kernel's scales and offsets, with which rounding loses least."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._blocks import Blocking
from bnnjax._core._code import Code
from bnnjax.quant import Uniform
from bnnjax.quant._calibration import stored_scale

_REFITS = 2  # rounds of least squares in each trial of a grid


def nearest(xp: object, steps: np.ndarray, code: Code) -> np.ndarray:
    """The nearest value of a code. `xp` is NumPy or jax.numpy."""
    if code.encoding == "bipolar":  # of one bit
        return xp.where(steps >= 0, np.float32(1), np.float32(-1))  # type: ignore[attr-defined]
    return xp.clip(xp.rint(steps), code.lowest, code.highest)  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def of_kernel(quantizer: Uniform, kernel: jax.Array, importance: jax.Array) -> list[jax.Array]:
    """The scale, and for "minmax" the offset. `importance` weighs each weight's squared error.

    Each trial starts from a share of the range, and then alternates between rounding and least
    squares. Every block keeps its own best trial.
    """
    code, is_affine = quantizer._code, quantizer.calibration == "minmax"
    shape = (*[1] * (kernel.ndim - 1), kernel.shape[-1])
    if quantizer.block_size:
        blocking = Blocking(quantizer.block_size, -2)
        shape = blocking.shape_of_parts(kernel.shape)
        importance = jnp.broadcast_to(importance, (*kernel.shape[:-1], importance.shape[-1]))
        w, h = (blocking.split(x, 0) for x in (kernel, importance))
    else:
        w, h = (x.reshape(-1, x.shape[-1]) for x in (kernel, importance))

    def mean(x: jax.Array) -> jax.Array:
        return (h * x).sum(-2, keepdims=True) / h.sum(-2, keepdims=True)

    def codes_on(scale: jax.Array, offset: jax.Array) -> jax.Array:
        return nearest(jnp, (w - offset) / jnp.where(scale == 0, 1, scale), code)  # type: ignore

    low, high = (
        end(jnp.where(h > 0, w, w[..., :1, :]), -2, keepdims=True) for end in (jnp.min, jnp.max)
    )
    mean_weight = mean(w) if is_affine else jnp.zeros_like(low)

    def trial(share: jax.Array) -> tuple[jax.Array, ...]:
        scale = share * (high - low if is_affine else jnp.maximum(-low, high)) / code.highest
        offset = low + (1 - share) * (high - low) / 2 if is_affine else mean_weight
        for _ in range(_REFITS):
            codes = codes_on(scale, offset)
            mean_code = mean(codes) if is_affine else 0
            variance = mean((codes - mean_code) ** 2)
            slope = mean((codes - mean_code) * (w - mean_weight)) / variance
            scale = jnp.where((variance > 0) & (slope > 0), slope, scale)
            offset = mean_weight - scale * mean_code
        return mean((w - offset - scale * codes_on(scale, offset)) ** 2), scale, offset

    def keep_better(best: tuple[jax.Array, ...], share: jax.Array) -> tuple[object, None]:
        new = trial(share)
        return tuple(
            jnp.where(new[0] < best[0], *pair) for pair in zip(new, best, strict=True)
        ), None

    (_, *parts), _ = lax.scan(keep_better, trial(jnp.float32(1)), _shares(quantizer))  # type: ignore
    dtype = np.dtype(quantizer.scale_dtype)
    stored = (stored_scale(part.reshape(shape), dtype) for part in parts[: 1 + is_affine])
    return [part.astype(np.float32) for part in stored]


def _shares(quantizer: Uniform) -> np.ndarray:
    """Few levels, and many weights to a scale, both call for more clipping."""
    least = max(1 - (1.6 if quantizer.block_size else 5) / 2 ** (quantizer.bits / 1.5), 0.25)
    return np.linspace(least, 1.05, 7 if quantizer.block_size else 15, dtype=np.float32)

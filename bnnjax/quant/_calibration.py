"""Finds the scale and the zero point that suit some data."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _scales
from bnnjax._core._bits import Shape, with_length
from bnnjax._core._blocks import Blocking, zero_point_dtype
from bnnjax._core._rounding import divide
from bnnjax.arrays._quantized import straight_through
from bnnjax.ops._rounding import extent, has_plain_rows
from bnnjax.quant import _slabs
from bnnjax.quant._numeric import ROUNDINGS, saturate

Calibration = Literal["absmax", "minmax", "absmean"]

_SHORTEST_ROW = 32  # shorter rows are not worth a kernel call


class Sharing(NamedTuple):
    """Which elements have a scale in common."""

    axes: tuple[int, ...]  # all elements along these axes
    blocking: Blocking | None = None  # and within each block of another axis

    def counts(self, shape: Shape) -> Any:
        """How many elements share each scale."""
        count = jax.core.max_dim(math.prod(shape[axis] for axis in self.axes), 1)
        if self.blocking is None:
            return count
        size, axis = self.blocking
        lengths = np.minimum(np.arange(shape[axis], 0, -size), size).astype(np.float32)
        return jnp.asarray(count, jnp.float32) * lengths.reshape(
            with_length((1,) * len(shape), axis, len(lengths))
        )


def calibrate(
    x: jax.Array,
    method: str,
    sharing: Sharing,
    limits: tuple[int, int],
    bipolar: bool,
    scale_dtype: np.dtype,
) -> tuple[jax.Array, Any, tuple[int, int]]:
    """The scale, the zero point, and the codes in use."""
    lowest, highest = limits
    if method != "minmax" and highest == 0:
        raise ValueError(
            "1-bit signed codes, -1 and 0, are not symmetric: use 'minmax' or bipolar."
        )
    if method == "minmax":
        low, high = _range(x, sharing)
        scale = divide(high / 2 - low / 2, (highest - lowest) / 2)  # halved, so as not to overflow
    elif method == "absmax":
        scale = divide(largest_magnitude(x, sharing), highest)
    else:
        scale = divide(mean_magnitude(x, sharing), (1 + highest) / 2)
    if _scales.is_visible(scale) and not np.isfinite(np.asarray(scale)).all():
        raise ValueError(
            "x holds NaN or values too large for float32, so the calibrated scale is not finite: "
            "clean x, or pass a scale."
        )
    # Bipolar codes cannot hold 0, so for them data that is all 0 needs the scale 0.
    if not bipolar:
        scale = jnp.where(scale < np.finfo(np.float32).tiny, 1, scale)
    scale = stored_scale(scale, scale_dtype, must_cover=method != "absmean")
    if method != "minmax":
        return scale, 0, (max(lowest, -highest), highest)
    zero_point = saturate(lowest + ROUNDINGS["away"](divide(-low, scale)), *limits)
    dtype = zero_point_dtype(highest) if sharing.blocking else np.dtype(np.int32)
    return scale, zero_point.astype(dtype), limits


def stored_scale(scale: jax.Array, dtype: np.dtype, must_cover: bool = False) -> jax.Array:
    """A scale in `dtype`. With `must_cover`, a denormal one is rounded up, to cover the data."""
    if dtype != np.float16 or scale.dtype == dtype:
        return scale.astype(dtype)
    stored = _in_float16(scale, must_cover)
    if _scales.is_visible(stored) and not np.isfinite(stored).all():
        raise ValueError(
            f"A scale of {abs(np.asarray(scale)).max():g} is not finite in float16, which ends at "
            "65504: pass scale_dtype='float32'."
        )
    return stored


@jax.jit(static_argnums=1)
def _in_float16(scale: jax.Array, must_cover: bool) -> jax.Array:
    """Rounds before it casts. XLA may skip a cast, and the codes must fit the stored scale."""
    limits = np.finfo(np.float16)
    unit = float(limits.smallest_subnormal)
    # Denormal scales are far apart, and the nearest one may be 0.
    denormal = (jnp.ceil if must_cover else jnp.round)(scale / unit) * unit
    normal = lax.reduce_precision(scale, limits.nexp, limits.nmant)
    rounded = jnp.where(abs(scale) < float(limits.tiny), denormal, normal)
    return straight_through(lax.stop_gradient(rounded), scale).astype(jnp.float16)


def _lies_along_rows(x: Any, sharing: Sharing) -> bool:
    """Whether a back end can do most of a reduction, by reducing the last axis."""
    is_last = sharing.blocking.axis == -1 if sharing.blocking else x.ndim - 1 in sharing.axes
    is_whole = has_plain_rows(x) and not _slabs.are_needed(x)
    return is_last and is_whole and x.shape[-1] >= _SHORTEST_ROW


def _across_rows(x: Any, sharing: Sharing) -> Sharing:
    """What is left to reduce after `extent`."""
    return Sharing(tuple(axis for axis in sharing.axes if axis != x.ndim - 1))


def _range(x: Any, sharing: Sharing) -> tuple[jax.Array, jax.Array]:
    low = high = x
    if _lies_along_rows(x, sharing):
        low, high = extent(x, sharing.blocking and sharing.blocking.size, sums_magnitudes=False)
        sharing = _across_rows(x, sharing)
    return _reduce("min", low, sharing), _reduce("max", high, sharing)


def largest_magnitude(x: Any, sharing: Sharing) -> jax.Array:
    if sharing.blocking and not _lies_along_rows(x, sharing):
        return _reduce("max", x, sharing, magnitudes=True)
    low, high = _range(x, sharing)
    return jnp.maximum(high, abs(low))


def mean_magnitude(x: jax.Array, sharing: Sharing) -> jax.Array:
    if not sharing.blocking and _lies_along_rows(x, sharing):
        (sums,) = extent(x, None, sums_magnitudes=True)
        return divide(_reduce("sum", sums, _across_rows(x, sharing)), sharing.counts(x.shape))
    mean = divide(_reduce("sum", x, sharing, magnitudes=True), sharing.counts(x.shape))
    if sharing.blocking is None:
        return mean
    # A sum of equal magnitudes rounds, but weights that already are binary must keep their scale.
    least, most = (_reduce(how, x, sharing, magnitudes=True) for how in ("min", "max"))
    return jnp.where(least == most, most, mean)


def _reduce(how: str, x: Any, sharing: Sharing, magnitudes: bool = False) -> jax.Array:
    """The "min", "max" or "sum" for each scale, in float32. A range of values includes 0."""
    # On a CPU, XLA writes out a reduction's whole operand, so a big one goes in slabs.
    if not _slabs.are_needed(x):
        return _reduce_whole(how, x, sharing, magnitudes)
    axis, blocking = int(np.argmax(x.shape)), sharing.blocking
    unit = blocking.size if blocking and axis == x.ndim + blocking.axis else 1
    found = _slabs.mapped(lambda x: _reduce_whole(how, x, sharing, magnitudes), axis, x, unit=unit)
    return _reduce_whole(how, found, Sharing(sharing.axes), magnitudes)


@jax.jit(static_argnums=(0, 2, 3))
def _reduce_whole(how: str, x: jax.Array, sharing: Sharing, magnitudes: bool) -> jax.Array:
    x = x.astype(jnp.float32)
    if magnitudes:  # fused into a reduction, XLA's CPU would write them to fresh pages on each call
        x = lax.optimization_barrier(abs(x))
    neutral = np.inf if magnitudes and how == "min" else 0
    if blocking := sharing.blocking:
        x = getattr(blocking.split(x, neutral), how)(blocking.axis, initial=neutral)
    return getattr(x, how)(sharing.axes, keepdims=True, initial=neutral)

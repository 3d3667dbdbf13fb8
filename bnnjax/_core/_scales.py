"""Checks and tidies the parts of `real = scale * (codes - zero_point) + offset`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _blocks, _inputs
from bnnjax._core._bits import Shape


def is_static(value: Any) -> bool:
    return isinstance(value, int | float)


def is_zero(value: Any) -> bool:
    """Whether a zero point or an offset is known to be 0 without reading an array."""
    return isinstance(value, int | float | np.number) and bool(value == 0)


def is_visible(array: jax.Array | np.ndarray) -> bool:
    """Whether this process can read the array's values."""
    return not _inputs.is_traced(array) and (
        not isinstance(array, jax.Array) or array.is_fully_addressable
    )


def with_rank(value: Any, rank: int) -> Any:
    """An array with leading axes of length 1 up to `rank`. A static number stays as it is."""
    return value if is_static(value) else value.reshape((1,) * (rank - value.ndim) + value.shape)


def checked_parts(
    shape: Shape,
    limits: tuple[int, int],
    blocking: _blocks.Blocking | None,
    scale: Any,
    zero_point: Any = 0,
    offset: Any = 0,
) -> dict[str, Any]:
    """The checked scale, zero point and offset for codes of this shape and range."""
    if blocking is None:
        scale = checked_scale(scale, shape)
        zero_point = checked_zero_point(zero_point, shape, *limits)
    else:
        shape, dtype = blocking.shape_of_parts(shape), _blocks.zero_point_dtype(limits[1])
        scale = _checked_finite(scale, shape, "scale")
        zero_point = checked_zero_point(zero_point, shape, *limits, dtype=dtype)
    offset = _checked_finite(offset, shape, "offset")
    return {"scale": scale, "zero_point": zero_point, "offset": 0 if is_zero(offset) else offset}


def _checked_finite(value: Any, shape: Shape, name: str) -> float | jax.Array:
    array = broadcastable(value, shape, name)
    if is_visible(array):
        values = np.asarray(array)
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(values.astype(np.float32, copy=False))
        if not is_finite.all():
            raise ValueError(
                f"{name} must be finite in float32, got {float(values[~is_finite][0]):g}."
            )
    if np.isscalar(value):
        return float(array)
    return _leaf(array, np.float16 if array.dtype == np.float16 else np.float32, len(shape))


def checked_scale(scale: Any, shape: Shape, name: str = "scale") -> float | jax.Array:
    array = broadcastable(scale, shape, name)
    if is_visible(array):
        values = np.asarray(array).astype(np.float64)
        limits = np.finfo(np.float32)  # XLA flushes anything smaller to zero
        bad = ~((values >= limits.tiny) & (values <= limits.max))
        if bad.any():
            raise ValueError(
                f"{name} must be positive and finite in float32, got {values[bad][0]:g}."
            )
    if np.isscalar(scale):
        return float(array)
    return _leaf(array, np.float32, len(shape))


def checked_zero_point(
    zero_point: Any,
    shape: Shape,
    lowest: int,
    highest: int,
    name: str = "zero_point",
    dtype: Any = np.int32,
) -> int | jax.Array:
    array = broadcastable(zero_point, shape, name)
    if is_visible(array):
        values = np.asarray(array).astype(np.float64)
        bad = ~((values >= lowest) & (values <= highest) & (values == np.rint(values)))
        if bad.any():
            raise ValueError(
                f"{name} must be a whole number in the codes' range, {lowest} to {highest}, "
                f"got {values[bad][0]:g}."
            )
    elif _inputs.is_float(array):
        raise TypeError(f"{name} must have an integer dtype under a transform, got {array.dtype}.")
    else:
        array = saturated(array, lowest, highest)
    if np.isscalar(zero_point):
        return int(array)
    return _leaf(array, dtype, len(shape))


def saturated(array: Any, lowest: int, highest: int) -> jax.Array:
    """Clips integers that cannot be checked, so that narrowing does not wrap them around."""
    if array.dtype == bool:
        array = array.astype(np.int8)
    limits = jnp.iinfo(array.dtype)
    ends = max(lowest, limits.min), min(highest, limits.max)
    return jnp.clip(array, *(np.array(end, array.dtype) for end in ends))


def _leaf(array: jax.Array | np.ndarray, dtype: type, rank: int) -> jax.Array:
    with jax.ensure_compile_time_eval():  # a constant stays visible to the exact arithmetic
        return jnp.asarray(with_rank(array.astype(dtype), rank))


def broadcastable(value: Any, shape: Shape, name: str) -> jax.Array | np.ndarray:
    array = _inputs.as_array(value, name)
    if not _blocks.broadcasts(array.shape, shape):
        raise ValueError(
            f"{name} of shape {array.shape} does not broadcast to the data's shape {shape}: give "
            "it the data's rank, with length 1 on every axis along which it is constant, or "
            "pass block_size if it has an entry per block."
        )
    return array

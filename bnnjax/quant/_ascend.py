"""Ascend's conversions, in float32. Their scales multiply, and they work on plain arrays."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs, _scales
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.arrays._quantized import integer_array
from bnnjax.quant._numeric import ROUNDINGS, dtype_among, floats, multiply_once, saturate
from bnnjax.quant._quantize import along

_ROUND_MODES = {"Round": "even", "Floor": "floor", "Ceil": "ceil", "Trunc": "trunc"}


def ascend_quantize(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike = 0.0,
    sqrt_mode: bool = False,
    round_mode: Literal["Round", "Floor", "Ceil", "Trunc"] = "Round",
    axis: int = -1,
) -> jax.Array:
    """AscendQuant: `round(x * scale + offset)`, saturated to int8.

    >>> ascend_quantize([0.5, 1.0, 99.0], scale=2.0, offset=0.5).tolist()
    [2, 2, 127]

    Args:
        x: Real numbers.
        scale: One number, or one per index of `axis`: the reciprocal of `quantize`'s.
        offset: A real number that is added before rounding, or one per index of `axis`.
        sqrt_mode: Whether `scale` is a square root, to be applied twice.
        round_mode: `"Round"` takes halves to even.
        axis: The channel axis.
    """
    rounding = ROUNDINGS[_ROUND_MODES[one_of(round_mode, "round_mode", _ROUND_MODES)]]
    values = floats(x).astype(jnp.float32)
    shift = _per_channel(offset, "offset", values, axis)
    rounded = rounding(_scaled(values, scale, sqrt_mode, axis) + shift)
    return saturate(rounded, -128, 127).astype(jnp.int8)


def ascend_dequantize(
    x: ArrayLike,
    scale: ArrayLike,
    sqrt_mode: bool = False,
    relu: bool = False,
    dtype: jax.typing.DTypeLike = jnp.float16,
    axis: int = -1,
) -> jax.Array:
    """AscendDequant: `x * scale` for int32 sums, in float16 or float32.

    >>> ascend_dequantize([[-8, 100_000]], scale=[0.5, 0.25], relu=True).tolist()
    [[0.0, 24992.0]]

    `scale` is one number or one per index of `axis`; a NumPy uint64 is read as the hardware's scale
    word. `sqrt_mode` applies it twice, and `relu` zeroes negative results.
    """
    dtype = dtype_among(dtype, "dtype", ("float16", "float32"))
    values = _scaled(integer_array(x, "x").astype(jnp.float32), scale, sqrt_mode, axis)
    return (jnp.maximum(values, 0) if relu else values).astype(dtype)


def ascend_requantize(
    x: ArrayLike, scale: ArrayLike, relu: bool = False, axis: int = -1
) -> jax.Array:
    """AscendRequant: `x * scale` for int32 sums, with halves to even, saturated to int8.

    The arguments are those of `ascend_dequantize`.

    >>> ascend_requantize([-5, 5, 1000], scale=0.5).tolist()
    [-2, 2, 127]
    """
    codes = ascend_quantize(integer_array(x, "x"), scale, axis=axis)
    return jnp.maximum(codes, 0) if relu else codes


def _scaled(x: jax.Array, scale: Any, sqrt_mode: bool, axis: int) -> jax.Array:
    scale = _per_channel(_from_word(scale), "scale", x, axis)
    once = multiply_once(x, scale)
    return multiply_once(once, scale) if sqrt_mode else once


def _per_channel(value: Any, name: str, x: jax.Array, axis: int) -> jax.Array:
    """A scale or an offset, of either sign, in float32 and of the rank of `x`."""
    axes = (_inputs.negative_axis(axis, x.ndim) + x.ndim,) if x.ndim else ()
    array = _scales.broadcastable(along(value, name, axes, x.shape), x.shape, name)
    if _scales.is_visible(array):
        magnitude, limits = abs(np.asarray(array).astype(np.float64)), np.finfo(np.float32)
        # XLA would flush a denormal scale to zero.
        flushed = (magnitude > 0) & (magnitude < limits.tiny) & (name == "scale")
        if (flushed | ~(magnitude <= limits.max)).any():
            raise ValueError(f"{name} must be finite and within float32's range, got {array}.")
    return _scales.with_rank(jnp.asarray(array, jnp.float32), x.ndim)


def _from_word(scale: Any) -> Any:
    """A scale word holds the top 19 bits of a float32 in bits 13-31, and an offset in 37-45."""
    array = _inputs.as_array(scale, "scale")
    if _inputs.is_float(array) or array.dtype.itemsize < 4:
        return scale
    if _inputs.is_traced(array):
        if jax.typeof(array).weak_type:  # a Python int, and no word is that small
            return scale
        raise TypeError(
            f"scale is a traced {array.dtype}, as a scale word is once it passes through jit: "
            "close over the word, or pass the scale as float32."
        )
    word = np.asarray(array)
    if word.dtype != np.uint64:
        if (word >= 2**24).any():
            raise TypeError(
                f"scale is the {word.dtype} {word.max():#x}, which could be a number or a scale "
                "word: pass a float, or the word as a NumPy uint64."
            )
        return scale
    if ((word >> 37) & 0x1FF).any():
        raise ValueError("scale is a word with an offset in bits 37-45, which must be 0 here.")
    return (word & 0xFFFFE000).astype(np.uint32).view(np.float32)

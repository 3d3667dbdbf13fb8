"""LiteRT's integer arithmetic, bit for bit with its reference kernels, in 32-bit operations."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs, _scales
from bnnjax._core._code import range_of
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.arrays._quantized import (
    centred_codes,
    integer_array,
    unchecked_quantized,
    without_codebook,
)
from bnnjax.quant._numeric import dtype_among, floats
from bnnjax.quant._quantize import PLAIN_DTYPES, checked_quantized

Operand = QuantizedArray | ArrayLike
Activation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1"] | None
DType = jax.typing.DTypeLike | None

_CLAMPS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def add(
    a: Operand,
    b: Operand,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    activation: Activation = None,
    dtype: DType = None,
) -> Any:
    """LiteRT's ADD, with NumPy's broadcasting. Under `jit`, it can reuse a donated operand.

    >>> a, b = QuantizedArray(np.int8([2, 100]), 0.5), QuantizedArray(np.int8([-12]), 0.25)
    >>> add(a, b, scale=0.5, activation="RELU6").codes.tolist()
    [0, 12]
    >>> add([1.5, 7.0], -2.0, activation="RELU").tolist()
    [0.0, 5.0]

    Args:
        a: A `QuantizedArray` whose scale is not traced, or a plain float or int32 array.
        b: Of the same kind as `a`.
        scale: The result's, for quantized operands. Every scale counts as its float32 value.
        zero_point: The result's, for quantized operands.
        activation: A fused clamp: `"RELU"`, `"RELU6"` or `"RELU_N1_TO_1"`.
        dtype: Of the result's codes: int8, uint8 or int16. By default the operands'.

    Returns:
        A `QuantizedArray` for quantized operands, and a plain array for plain ones.
    """
    return _binary(operator.add, a, b, scale, zero_point, activation, dtype)


def subtract(
    a: Operand,
    b: Operand,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    activation: Activation = None,
    dtype: DType = None,
) -> Any:
    """LiteRT's SUB, `a - b`, with the arguments of `add`."""
    return _binary(operator.sub, a, b, scale, zero_point, activation, dtype)


def multiply(
    a: Operand,
    b: Operand,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    activation: Activation = None,
    dtype: DType = None,
) -> Any:
    """LiteRT's MUL, with the arguments of `add`."""
    return _binary(operator.mul, a, b, scale, zero_point, activation, dtype)


def requantize(
    q: QuantizedArray,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    activation: Activation = None,
    dtype: DType = None,
) -> QuantizedArray:
    """LiteRT's QUANTIZE of integers: the values of `q` under another scale and zero point.

    `q` may also hold int32 sums, with a scale per channel. The other arguments are as in `add`.

    >>> requantize(QuantizedArray(np.int8([-3, 3, 100]), 0.5), scale=1.0).codes.tolist()
    [-1, 2, 50]
    """
    q = without_codebook(q)
    values = _centred(q, "q")
    output = _Output(q.shape, scale, zero_point, activation, _result_dtype(dtype, q))
    return output.of(values, _exact(q.scale, "q.scale"))


class _Output:
    """The result's parameters, and the last step of every operator."""

    def __init__(
        self, shape: tuple[int, ...], scale: Any, zero_point: Any, activation: Any, dtype: np.dtype
    ) -> None:
        self.dtype, self.clamp = dtype, _clamp(activation)
        self.limits = range_of(dtype)
        self.scale = _scales.checked_scale(scale, shape)
        self.zero_point = _scales.checked_zero_point(zero_point, shape, *self.limits)

    def of(self, values: jax.Array, unit: np.ndarray) -> QuantizedArray:
        """The codes of `values * unit`."""
        scale = _exact(self.scale, "scale")
        bounds = []
        for real, unbounded in zip(self.clamp, (-(2**17), 2**17), strict=True):
            steps = unbounded if real is None else np.float32(real) / scale.astype(np.float32)
            bounds.append(_round_away(np.clip(steps, -(2**17), 2**17)).astype(np.int32))
        codes = jnp.clip(_rescale(values, unit / scale), *_like(values, *bounds)) + self.zero_point
        codes = jnp.clip(codes, *self.limits).astype(self.dtype)
        return unchecked_quantized(codes, self.scale, self.zero_point)


def _binary(
    op: Callable[..., Any], a: Any, b: Any, scale: Any, zero_point: Any, activation: Any, dtype: Any
) -> Any:
    if not isinstance(a, QuantizedArray) and not isinstance(b, QuantizedArray):
        if scale is not None or not _scales.is_zero(zero_point) or dtype is not None:
            raise TypeError(
                "scale, zero_point and dtype describe a quantized result, but a and b are plain "
                "arrays: wrap each as QuantizedArray(codes, scale, zero_point)."
            )
        return _plain_binary(op, a, b, activation)
    a, b = without_codebook(a), without_codebook(b)
    x, y = _centred(a, "a"), _centred(b, "b")
    if scale is None:
        raise TypeError("scale is missing: quantized operands need the scale of the result.")
    shape = _broadcast_shape(x, y)
    output = _Output(shape, scale, zero_point, activation, _result_dtype(dtype, a, b))
    wide = any([_is_int16(a, "a"), _is_int16(b, "b"), output.dtype == np.int16])
    x, y = _like(jax.ShapeDtypeStruct(shape, np.int32), x, y)
    a_scale, b_scale = _exact(a.scale, "a.scale"), _exact(b.scale, "b.scale")
    if op is operator.mul:
        return output.of(x * y, a_scale * b_scale)
    # Both sides move to a common scale, with `shift` more bits of precision.
    shift, common = 15 if wide else 20, 2 * np.maximum(a_scale, b_scale)
    common = np.where(common == 0, 1, common)  # the calibrated scale of bipolar zeros is 0
    total = op(_rescale(x << shift, a_scale / common), _rescale(y << shift, b_scale / common))
    return output.of(total, common / 2**shift)


def _centred(q: QuantizedArray, name: str) -> jax.Array:
    if checked_quantized(q, name).block_size or not _scales.is_zero(q.offset):
        found = f"block_size={q.block_size}" if q.block_size else "an offset"
        raise ValueError(
            f"{name} has {found}, which LiteRT's arithmetic cannot express: pass "
            f"quantize(dequantize({name})), which has neither blocks nor an offset."
        )
    return centred_codes(q)


def _plain_binary(op: Callable[..., Any], a: Any, b: Any, activation: Any) -> jax.Array:
    x, y = _plain(a, "a"), _plain(b, "b")
    x, y = _like(jax.ShapeDtypeStruct(_broadcast_shape(x, y), np.int32), x, y)
    return jnp.clip(op(x, y), *_clamp(activation))


def _plain(value: Any, name: str) -> jax.Array:
    if _scales.is_static(value):
        return jnp.asarray(value)  # weakly typed, so it takes the other operand's dtype
    array = _inputs.as_array(value, name)
    if _inputs.is_float(array):
        return floats(array, name)
    if array.dtype.itemsize < 4:
        raise TypeError(
            f"{name} is plain {array.dtype}, which has no scale: wrap it as "
            "QuantizedArray(codes, scale, zero_point), or cast it to int32 or float32."
        )
    return integer_array(array, name)


def _rescale(x: jax.Array, ratio: np.ndarray) -> jax.Array:
    """`x * ratio` with LiteRT's two roundings, for `ratio = m * 2**(e - 31)` and a 31-bit `m`."""
    fraction, exponent = np.frexp(ratio)
    m = _round_away(fraction * 2**31)
    m, exponent = np.where(m == 2**31, 2**30, m), exponent + (m == 2**31)
    m = np.where(exponent < -31, 0, m).astype(np.int32)
    left, right = np.clip(exponent, 0, 30), np.clip(-exponent, 0, 31).astype(np.uint32)
    # Whatever this clip changes would saturate any result.
    reach = np.where(left > 0, 2**30 >> left, 2**31 - 1).astype(np.int32)
    m, reach, left, right, half = _like(x, m, reach, left.astype(np.int32), right, 1 << right >> 1)
    high = _high_product(jnp.clip(x, -reach, reach) << left, m)
    return jnp.sign(high) * ((abs(high).astype(jnp.uint32) + half) >> right).astype(jnp.int32)


@jax.jit
def _high_product(x: jax.Array, m: Any) -> jax.Array:
    """`(x * m + 2**30) >> 31` from 16-bit halves, for `0 <= m < 2**31`."""
    (x_high, x_low), (m_high, m_low) = ((value >> 16, value & 0xFFFF) for value in (x, m))
    carry = jax.lax.shift_right_logical(x_low * m_low, np.int32(16)) + 2**14
    signed, unsigned = x_high * m_low, x_low * m_high + carry  # both in units of 2**16
    rest = jax.lax.shift_right_logical(unsigned + (signed & 0x7FFF), np.int32(15))
    return 2 * x_high * m_high + (signed >> 15) + rest


def _round_away(x: Any) -> np.ndarray:
    x = np.asarray(x, np.float64)
    return (np.sign(x) * np.floor(abs(x) + 0.5)).astype(np.int64)


def _like(array: Any, *others: Any) -> list[Any]:
    return [_scales.with_rank(jnp.asarray(other), array.ndim) for other in others]


def _exact(scale: Any, name: str) -> np.ndarray:
    """The float32 value that a LiteRT model stores, widened to float64 to form ratios."""
    if _inputs.is_traced(scale):
        raise TypeError(
            f"{name} is traced, but LiteRT's multipliers are formed in float64 beforehand: give "
            "it as a Python number, or close over its array instead of passing it through jit."
        )
    return np.asarray(scale, np.float32).astype(np.float64)


def _clamp(activation: Any) -> tuple[int | None, int | None]:
    return _CLAMPS[one_of("NONE" if activation is None else activation, "activation", _CLAMPS)]


def _broadcast_shape(a: jax.Array, b: jax.Array) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"a and b must broadcast together, got shapes {a.shape} and {b.shape}."
        ) from None


def _is_int16(q: QuantizedArray, name: str) -> bool:
    """Tells 16-bit codes from narrower ones, and refuses what could overflow int32."""
    lowest, highest = range_of(kind_of(q.codes))
    if highest > 2**15:
        raise TypeError(f"{name} has codes wider than int16: requantize it first.")
    wide = lowest == -(2**15)
    if wide and (_inputs.is_traced(q.zero_point) or np.asarray(q.zero_point).any()):
        raise ValueError(f"{name} is int16, whose zero_point must be 0 in LiteRT's arithmetic.")
    return wide


def _result_dtype(dtype: Any, *operands: QuantizedArray) -> np.dtype:
    if dtype is None:
        dtype, *others = found = sorted(
            {str(getattr(q.codes, "dtype", "packed")) for q in operands}
        )
        if others or dtype not in PLAIN_DTYPES:
            raise TypeError(
                f"dtype is needed for {' and '.join(found)} codes: pass int8, uint8 or int16."
            )
    return dtype_among(dtype, "dtype", PLAIN_DTYPES)

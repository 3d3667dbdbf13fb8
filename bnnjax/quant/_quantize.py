"""From real numbers to a `QuantizedArray`, and back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops
from bnnjax._core import _blocks, _inputs, _scales
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import BINARY, Code, Encoding, range_of
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax._core._rounding import Round, divide
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.ops._binarize import refuse_unsigned
from bnnjax.ops._rounding import codes_of
from bnnjax.quant import _no_gradient, _slabs
from bnnjax.quant._calibration import Calibration, Sharing, calibrate, stored_scale
from bnnjax.quant._numeric import (
    ROUNDINGS,
    Rounding,
    dtype_among,
    floats,
    saturate,
)

PLAIN_DTYPES = ("int8", "uint8", "int16")
_BYTES = {"int8": Code(8, "signed"), "uint8": Code(8, "unsigned")}


def quantize(
    x: ArrayLike,
    bits: int | None = None,
    *,
    encoding: Encoding | None = None,
    axis: int = -1,
    dtype: jax.typing.DTypeLike | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    scale_axes: int | Sequence[int] | None = None,
    calibration: Calibration | None = None,
    rounding: Rounding = "away",
    block_size: int | None = None,
    scale_dtype: jax.typing.DTypeLike | None = None,
) -> QuantizedArray:
    """Rounds `x / scale` in float32, adds the zero point and saturates. NaN gets the lowest code.

    Differentiating through the rounding raises a `TypeError`: train with `Uniform` or another
    quantizer. A given `scale` can be differentiated, in `quantize(stop_gradient(x), scale=scale)`.

    >>> from bnnjax import unpack
    >>> q = quantize([-2, -0.25, 0.25, 1.5], bits=2, calibration="absmean")
    >>> unpack(q.codes).tolist(), q.scale.tolist()
    ([-1, 0, 0, 1], [1.0])
    >>> quantize([0.25, -0.25, 99], dtype="int8", scale=0.5, zero_point=10).codes.tolist()
    [11, 9, 127]
    >>> quantize([0.5] * 16 + [-2, 0, 2], bits=2, block_size=16).scale.tolist()
    [0.5, 2.0]

    Args:
        x: Real numbers. One bipolar bit refuses bool and unsigned dtypes, as `binarize` does.
        bits: 1 to 8, for packed codes.
        encoding: Of packed codes. By default `"bipolar"` at one bit and `"signed"` above, but
            `"unsigned"` with `"minmax"` or a zero point other than the number 0.
        axis: The axis to pack, and to cut into blocks: -1 for activations, -2 for weights.
        dtype: int8, uint8 or int16, for plain codes. With neither `bits` nor `dtype`, int8.
        scale: One number, one per index of `scale_axes`, or an array that broadcasts to `x`.
            With blocks, an array has one entry per block on `axis`, of any sign or zero. By
            default it is calibrated.
        zero_point: The code of real zero, beside a given `scale` and shaped like it. By default 0.
        scale_axes: The axes along which the scale varies: -1 for one per channel, 0 for one per
            row. By default there is one scale in all, or with blocks one for each block of each
            row or column.
        calibration: `"absmax"` gives the largest magnitude the highest code. `"absmean"` puts the
            mean magnitude in the middle of the positive codes, so on 1 for binary and ternary ones.
            Both are symmetric, and leave the lowest signed code unused. `"minmax"` is affine: it
            spreads the codes over the data's range and zero. By default `"absmean"` for one
            bipolar bit, `"minmax"` for unsigned codes and `"absmax"` for the rest.
        rounding: To nearest with ties `"away"` from zero or to `"even"`; or `"floor"`, `"ceil"` or
            `"trunc"`.
        block_size: 16 or a multiple of 32. That many neighbours along `axis` share a scale and a
            zero point. The last block may be shorter.
        scale_dtype: float32, or with blocks float16. The codes are rounded to fit the scale as it
            is stored. By default float32, unless the blocks' given scales are float16.
    """
    array = _inputs.as_array(x, "x")
    unrounded = _in_32_bits(array)
    is_differentiable = _inputs.is_traced(unrounded) and _inputs.is_float(unrounded)
    values = lax.stop_gradient(unrounded) if is_differentiable else unrounded
    mode = one_of(rounding, "rounding", ROUNDINGS)
    method = calibration and one_of(calibration, "calibration", ("absmax", "minmax", "absmean"))
    zero_point = 0 if zero_point is None else zero_point
    kind = _kind(bits, encoding, dtype, method == "minmax" or not _scales.is_zero(zero_point))
    if kind == BINARY:
        refuse_unsigned(array, "x")
    limits = range_of(kind)
    bipolar = isinstance(kind, Code) and kind.encoding == "bipolar"
    kept = _scale_axes(scale_axes, values.ndim)
    blocking = None
    if block_size is not None:
        size = _blocks.checked_block_size(block_size)
        blocking = Blocking(size, _inputs.negative_axis(axis, values.ndim))
        kept = tuple(range(values.ndim)) if scale_axes is None else kept
        kept = tuple(sorted({*kept, values.ndim + blocking.axis}))
    stored_as = checked_scale_dtype(scale_dtype, blocking is not None)
    step: Any
    zero: Any
    if scale is None:
        if not _scales.is_zero(zero_point):
            raise ValueError("zero_point needs a scale: pass one, or use calibration='minmax'.")
        method = method or ("absmean" if kind == BINARY else "absmax" if limits[0] else "minmax")
        sharing = Sharing(tuple(i for i in range(values.ndim) if i not in kept), blocking)
        step, zero, limits = calibrate(values, method, sharing, limits, bipolar, stored_as)
    elif method:
        raise ValueError(f"Pass either scale or calibration={calibration!r}, not both.")
    elif blocking:
        step, zero = _given_per_block(scale, zero_point, kept, values.shape, limits, blocking)
        if scale_dtype is not None:
            step = stored_scale(_scales.with_rank(jnp.asarray(step), values.ndim), stored_as)
    else:
        given = {"scale": scale, "zero_point": zero_point}
        is_vector = any(_inputs.as_array(part, name).ndim == 1 for name, part in given.items())
        if is_vector and not (isinstance(kind, Code) or kept or axis in (-1, values.ndim - 1)):
            raise ValueError(
                f"axis={axis} is the axis to pack, and {kind} codes are not packed. For a scale "
                f"per index of that axis, pass scale_axes={axis}."
            )
        step, zero = (along(part, name, kept, values.shape) for name, part in given.items())
        step = _scales.checked_scale(step, values.shape)
        zero = _scales.checked_zero_point(zero, values.shape, *limits)

    if is_differentiable and (scale is None or _inputs.is_traced(step)):
        step = _no_gradient.refused_when_used(step, unrounded)
    elif is_differentiable:  # a given constant has to stay one, so it cannot carry the refusal
        values = _no_gradient.refused_at_once(unrounded)
    may_be_negative = blocking is not None and scale is not None

    def encode(x: Any, step: Any, zero: Any) -> Any:
        if kind == BINARY and mode == "away" and not may_be_negative:
            return ops.binarize(x if _inputs.is_float(x) else floats(x), axis)
        packed_axis = axis if isinstance(kind, Code) else None
        return rounded(x, step, zero, kind, mode, limits, blocking, packed_axis)

    if _slabs.are_needed(values) and values.ndim > 1:  # no slab may cut a word or a block
        across = set(range(values.ndim)) - {_inputs.as_int(axis, "axis") % values.ndim}
        longest = max(across, key=lambda i: values.shape[i])
        stored = _slabs.mapped(encode, longest, values, step, zero)
    else:
        stored = encode(values, step, zero)
    return unchecked_quantized(stored, step, zero, blocking=blocking)


def dequantize(q: QuantizedArray, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """`scale * (codes - zero_point) + offset`, computed in float32 and returned in `dtype`.

    >>> dequantize(QuantizedArray(np.int8([11, 9]), scale=0.5, zero_point=10)).tolist()
    [0.5, -0.5]
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype, got {dtype!r}.")
    return checked_quantized(q, "q")._values().astype(dtype)


def checked_quantized(q: QuantizedArray, name: str) -> QuantizedArray:
    if not isinstance(q, QuantizedArray):
        raise TypeError(
            f"{name} must be a QuantizedArray, got {type(q).__name__}: "
            "use QuantizedArray(codes, scale, zero_point) or quantize."
        )
    return q


def along(value: Any, name: str, axes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """Gives the data's rank to a value that has one entry per index of `axes`."""
    array = _inputs.as_array(value, name)
    if not axes or array.ndim in (0, len(shape)):
        return value
    if array.shape != (expected := tuple(shape[axis] for axis in axes)) and array.size != 1:
        raise ValueError(
            f"{name} needs shape {expected}, one entry per index of axes {axes} of the data's "
            f"shape {shape}, got {array.shape}."
        )
    with jax.ensure_compile_time_eval():
        lengths = dict(zip(axes, array.shape, strict=False))
        return array.reshape([lengths.get(axis, 1) for axis in range(len(shape))])


def _given_per_block(
    scale: Any,
    zero_point: Any,
    axes: tuple[int, ...],
    shape: tuple[int, ...],
    limits: tuple[int, int],
    blocking: Blocking,
) -> tuple[Any, Any]:
    """The scale and the zero point, checked. `axes` includes the axis of the blocks."""
    given, of_parts = {"scale": scale, "zero_point": zero_point}, blocking.shape_of_parts(shape)
    for name, part in given.items():
        if _inputs.as_array(part, name).shape == tuple(of_parts[axis] for axis in axes):
            given[name] = along(part, name, axes, of_parts)
    blocking = _blocks.blocking_of(blocking.size, shape, blocking.axis, given)
    parts = _scales.checked_parts(shape, limits, blocking, **given)
    return parts["scale"], parts["zero_point"]


def checked_scale_dtype(value: Any, has_blocks: bool) -> np.dtype:
    options = ("float16", "float32")
    dtype = dtype_among("float32" if value is None else value, "scale_dtype", options)
    if dtype == np.float16 and not has_blocks:
        raise ValueError(
            "scale_dtype='float16' is for the scales of blocks, but block_size is None: pass a "
            "block_size such as 32, or leave scale_dtype out."
        )
    return dtype


def _kind(bits: int | None, encoding: Any, dtype: Any, affine: bool) -> Code | np.dtype:
    if dtype is not None or (bits is None and encoding is None):
        plain = dtype_among("int8" if dtype is None else dtype, "dtype", PLAIN_DTYPES)
        if encoding is not None or bits not in (None, 8 * plain.itemsize):
            raise ValueError(
                f"Pass bits and encoding for packed codes or dtype for plain ones, not both: got "
                f"bits={bits}, encoding={encoding!r} and dtype={plain}."
            )
        return plain
    default = "unsigned" if affine else "bipolar" if bits == 1 else "signed"
    code = Code(8 if bits is None else bits, encoding or default)  # type: ignore[arg-type]
    if affine and code.encoding == "bipolar":
        raise ValueError(
            "Bipolar codes are symmetric. For a zero point or 'minmax', use encoding='unsigned'."
        )
    return code


def _scale_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    given = () if axes is None else axes if _inputs.is_sequence(axes) else (axes,)
    return tuple(sorted({_inputs.negative_axis(axis, ndim, "scale_axes") + ndim for axis in given}))


def _in_32_bits(array: Any) -> Any:
    """Narrows 64-bit host data. Anything else is not copied, since weights may be big."""
    return floats(array) if isinstance(array, np.ndarray) and array.dtype.itemsize > 4 else array


def rounded(
    x: Any,
    scale: Any,
    zero: Any,
    kind: Code | np.dtype,
    mode: str,
    limits: tuple[int, int],
    blocking: Blocking | None,
    axis: int | None,
) -> Any:
    """The codes: packed on `axis`, or without one in the narrowest dtype that holds them."""
    code = kind if isinstance(kind, Code) else _BYTES.get(kind.name)
    axis = None if axis is None else _inputs.negative_axis(axis, x.ndim)
    is_last = axis in (None, -1) and (blocking is None or blocking.axis == -1)
    if not (code and code.encoding != "bipolar" and is_last and mode in ("away", "even")):
        plain = _plain_codes(x, scale, zero, kind, mode, limits, blocking)
        return plain if axis is None or not code else pack_held(plain, code, axis)
    size = blocking.size if blocking else None
    problem = Round(
        code, limits, mode == "even", of_nan=limits[0], is_packed=axis is not None, block_size=size
    )
    return _codes_of_rows(problem, x, scale, None if _scales.is_zero(zero) else zero)


@jax.jit(static_argnums=0)
def _codes_of_rows(problem: Round, x: jax.Array, scale: Any, zero: Any) -> Any:
    scale = jnp.where(scale == 0, 1, scale)
    return codes_of(problem, x.astype(np.float32), scale, -1, 0 if zero is None else zero)


@jax.jit(static_argnums=(3, 4, 5, 6))
def _plain_codes(
    x: jax.Array,
    scale: Any,
    zero: Any,
    kind: Code | np.dtype,
    mode: str,
    limits: tuple[int, int],
    blocking: Blocking | None,
) -> jax.Array:
    if blocking:
        scale, zero = (
            blocking.spread(_scales.with_rank(jnp.asarray(part, jnp.float32), x.ndim), x.shape)
            for part in (scale, zero)
        )
    steps = divide(x.astype(jnp.float32), jnp.where(scale == 0, 1, scale))
    is_bipolar = isinstance(kind, Code) and kind.encoding == "bipolar"
    steps = _nearest_odd(steps, mode, limits[0]) if is_bipolar else ROUNDINGS[mode](steps)
    if isinstance(kind, Code):
        kind = np.dtype("int8" if kind.highest < 128 else "int16" if is_bipolar else "uint8")
    return saturate(steps + jnp.asarray(zero, jnp.float32), *limits).astype(kind)


def _nearest_odd(x: jax.Array, rounding: str, lowest: int) -> jax.Array:
    """Rounds onto the bipolar values. Zero is a tie, and `"even"` refers to the stored code."""
    nearest = 2 * jnp.floor(x / 2) + 1  # with ties going up
    below, above = (
        jnp.where(nearest > x, nearest - 2, nearest),
        jnp.where(nearest < x, nearest + 2, nearest),
    )
    if rounding == "trunc":
        return jnp.where(x < 0, jnp.minimum(above, -1), jnp.maximum(below, 1))
    if rounding in ("floor", "ceil"):
        return below if rounding == "floor" else above
    down = x < 0 if rounding == "away" else (below - lowest) % 4 == 0
    return jnp.where((x == nearest - 1) & down, below, nearest)

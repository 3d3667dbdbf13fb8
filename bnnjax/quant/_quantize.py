"""From real numbers to a `QuantizedArray`, and back."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops
from bnnjax._core import _inputs, _scales
from bnnjax._core._code import BINARY, Code, Encoding, range_of
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.arrays import QuantizedArray, Unrounded, pack_held, real_values, unchecked_quantized
from bnnjax.quant._numeric import (
    ROUNDINGS,
    Rounding,
    divide,
    dtype_among,
    floats,
    saturate,
)

Calibration = Literal["absmax", "minmax", "absmean"]
PLAIN_DTYPES = ("int8", "uint8", "int16")

# XLA's CPU reductions write out what they reduce, so big weights are calibrated in slabs this big.
_SLAB_ELEMENTS = 2**22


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
) -> QuantizedArray:
    """Rounds `x / scale` in float32, adds the zero point and saturates. NaN gets the lowest code.

    Gradients pass straight through to `x`, from `dequantize`, `matmul` or `conv` in the same
    function.

    >>> from bnnjax import unpack
    >>> q = quantize([-2, -0.25, 0.25, 1.5], bits=2, calibration="absmean")
    >>> unpack(q.codes).tolist(), q.scale.tolist()
    ([-1, 0, 0, 1], [1.0])
    >>> quantize([0.25, -0.25, 99], dtype="int8", scale=0.5, zero_point=10).codes.tolist()
    [11, 9, 127]

    Args:
        x: Real numbers.
        bits: 1 to 8, for packed codes.
        encoding: Of packed codes. By default `"bipolar"` at one bit and `"signed"` above, but
            `"unsigned"` with `"minmax"` or a zero point other than the number 0.
        axis: The axis to pack: -1 for activations, -2 for weights.
        dtype: int8, uint8 or int16, for plain codes. With neither `bits` nor `dtype`, int8.
        scale: One number, one per index of `scale_axes`, or an array that broadcasts to `x`.
            By default it is calibrated.
        zero_point: The code of real zero, beside a given `scale` and shaped like it. By default 0.
        scale_axes: The axes along which the scale varies: -1 for one per channel, 0 for one per
            row. By default there is one scale in all.
        calibration: `"absmax"` gives the largest magnitude the highest code. `"absmean"` puts the
            mean magnitude in the middle of the positive codes, so on 1 for binary and ternary ones.
            Both are symmetric, and leave the lowest signed code unused. `"minmax"` is affine: it
            spreads the codes over the data's range and zero. By default `"absmean"` for one
            bipolar bit, `"minmax"` for unsigned codes and `"absmax"` for the rest.
        rounding: To nearest with ties `"away"` from zero or to `"even"`; or `"floor"`, `"ceil"` or
            `"trunc"`.
    """
    values = _real_numbers(x)
    mode = one_of(rounding, "rounding", ROUNDINGS)
    method = calibration and one_of(calibration, "calibration", ("absmax", "minmax", "absmean"))
    zero_point = 0 if zero_point is None else zero_point
    kind = _kind(bits, encoding, dtype, method == "minmax" or not _scales.is_zero(zero_point))
    limits = range_of(kind)
    bipolar = isinstance(kind, Code) and kind.encoding == "bipolar"
    kept = _scale_axes(scale_axes, values.ndim)
    step: Any
    zero: Any
    if scale is None:
        if not _scales.is_zero(zero_point):
            raise ValueError("zero_point needs a scale: pass one, or use calibration='minmax'.")
        method = method or ("absmean" if kind == BINARY else "absmax" if limits[0] else "minmax")
        step, zero, limits = _calibrate(values, method, kept, limits, bipolar)
    else:
        if method:
            raise ValueError(f"Pass either scale or calibration={calibration!r}, not both.")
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

    is_differentiable = _inputs.is_traced(values) and _inputs.is_float(values)
    unrounded = Unrounded(values, scale is not None) if is_differentiable else None
    if kind == BINARY and mode == "away":
        signed = lax.stop_gradient(values) if is_differentiable else values
        signed = signed if _inputs.is_float(signed) else floats(signed)
        return unchecked_quantized(ops.binarize(signed, axis), step, unrounded=unrounded)
    codes = _rounded(values, step, zero, kind, mode, limits)
    stored = pack_held(codes, kind, axis) if isinstance(kind, Code) else codes
    return unchecked_quantized(stored, step, zero, unrounded=unrounded)


def dequantize(q: QuantizedArray, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """`scale * (codes - zero_point)`, computed in float32 and returned in `dtype`.

    >>> dequantize(QuantizedArray(np.int8([11, 9]), scale=0.5, zero_point=10)).tolist()
    [0.5, -0.5]
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype, got {dtype!r}.")
    return real_values(checked_quantized(q, "q")).astype(dtype)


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


def _real_numbers(x: ArrayLike) -> Any:
    """`x` in its own dtype and memory, since big weights must not be copied more than needed."""
    array = _inputs.as_array(x, "x")
    return floats(array) if isinstance(array, np.ndarray) and array.dtype.itemsize > 4 else array


def _calibrate(
    x: jax.Array, method: str, kept: tuple[int, ...], limits: tuple[int, int], bipolar: bool
) -> tuple[jax.Array, Any, tuple[int, int]]:
    """The scale, the zero point, and the codes in use."""
    (lowest, highest), reduced = limits, tuple(sorted(set(range(x.ndim)) - set(kept)))
    if method != "minmax" and highest == 0:
        raise ValueError(
            "1-bit signed codes, -1 and 0, are not symmetric: use 'minmax' or bipolar."
        )
    if method == "minmax":
        low, high = _reduce("min", x, reduced), _reduce("max", x, reduced)
        scale = divide(high / 2 - low / 2, (highest - lowest) / 2)  # halved, so as not to overflow
    elif method == "absmax":
        scale = divide(_reduce("max", x, reduced, magnitudes=True), highest)
    else:
        count = jax.core.max_dim(math.prod(x.shape[axis] for axis in reduced), 1)
        mean = divide(_reduce("sum", x, reduced, magnitudes=True), count)
        scale = divide(mean, (1 + highest) / 2)
    if _scales.is_visible(scale) and not np.isfinite(scale).all():
        raise ValueError(
            "x holds NaN or values too large for float32, so the calibrated scale is not finite: "
            "clean x, or pass a scale."
        )
    # Bipolar codes cannot hold 0, so for them data that is all 0 needs the scale 0.
    if not bipolar:
        scale = jnp.where(scale < np.finfo(np.float32).tiny, 1, scale)
    if method != "minmax":
        return scale, 0, (max(lowest, -highest), highest)
    zero_point = saturate(lowest + ROUNDINGS["away"](divide(-low, scale)), *limits)
    return scale, zero_point.astype(jnp.int32), limits


def _reduce(how: str, x: Any, axes: tuple[int, ...], magnitudes: bool = False) -> jax.Array:
    """The "min", "max" or "sum" of the values and 0, in float32, with the axes kept."""
    is_local = isinstance(x, np.ndarray) or (not _inputs.is_traced(x) and len(x.devices()) == 1)
    if not is_local or x.size <= _SLAB_ELEMENTS:
        return _reduce_whole(how, x, axes, magnitudes)
    axis = int(np.argmax(x.shape))
    step = max(x.shape[axis] * _SLAB_ELEMENTS // x.size, 1)
    slabs = (
        x[(slice(None),) * axis + (slice(i, i + step),)] for i in range(0, x.shape[axis], step)
    )
    # Waiting for each keeps the slabs from piling up in the queue.
    parts = [jax.block_until_ready(_reduce_whole(how, slab, axes, magnitudes)) for slab in slabs]
    return _reduce_whole(how, jnp.concatenate(parts, axis), axes, False)


@jax.jit(static_argnums=(0, 2, 3))
def _reduce_whole(how: str, x: jax.Array, axes: tuple[int, ...], magnitudes: bool) -> jax.Array:
    x = x.astype(jnp.float32)
    return getattr(abs(x) if magnitudes else x, how)(axes, keepdims=True, initial=0)


@jax.jit(static_argnums=(3, 4, 5))
def _rounded(
    x: jax.Array, scale: Any, zero: Any, kind: Code | np.dtype, mode: str, limits: tuple[int, int]
) -> jax.Array:
    """The codes, in the narrowest dtype that holds them."""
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

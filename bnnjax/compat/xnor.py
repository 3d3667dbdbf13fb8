"""XNOR-Net's `binop` layers, on its packed int32 weights.

A bit is 1 where `x > 0`, so zero, NaN and a convolution's padding all mean -1. The order of the
bits in a word is ours.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops
from bnnjax._core import _bits, _inputs, _scales
from bnnjax._core._code import BINARY
from bnnjax._core._inputs import ArrayLike
from bnnjax._core._stages import BoundStage, Scale
from bnnjax.arrays import PackedArray, unpack
from bnnjax.arrays._packed import pack_held
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul

__all__ = ["bin_conv2d", "bin_linear", "encode_rows", "fpbin_conv2d", "fpbin_linear"]

Size = int | Sequence[int]


def encode_rows(input: ArrayLike) -> jax.Array:
    """Packs real weights [O, K] or [O, C, kh, kw] into int32 words [O, ceil(K / 32)].

    >>> encode_rows([[0.5, 0.0, 2.0, -1.0]]).tolist()
    [[5]]
    """
    array = _inputs.as_array(input, "input")
    if array.ndim < 2:
        raise ValueError(f"input must have one row per filter, [O, ...], got shape {array.shape}.")
    rows = array.reshape(array.shape[0], math.prod(array.shape[1:]))
    return lax.bitcast_convert_type(_signs(rows).words, jnp.int32)


def bin_linear(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, alpha: ArrayLike | None
) -> jax.Array:
    """`dot(sign(input), weight) * alpha + bias`, in float32.

    >>> bin_linear([[1.0, 1.0, 0.0]], encode_rows([[1, 1, 1]]), bias=[10.0], alpha=[0.5]).tolist()
    [[10.5]]

    Args:
        input: Real numbers [..., K].
        weight: Words [O, ceil(K / 32)] from `encode_rows`.
        bias: One real number per output, or None.
        alpha: One real number per output, or None.
    """
    return _linear(input, weight, _stage(weight, bias, alpha))


def bin_conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    alpha: ArrayLike | None,
    kernel_size: Size,
    stride: Size = 1,
    padding: Size = 0,
) -> jax.Array:
    """`bin_linear` over the windows of `input` [N, C, H, W] or [C, H, W], padded with -1.

    A row of `weight` holds one filter in (channel, row, column) order. Each size is an int or
    (height, width).
    """
    sums = _conv(input, weight, _stage(weight, bias, alpha), kernel_size, stride, padding)
    return jnp.moveaxis(sums, -1, -3)


def fpbin_linear(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, alpha: ArrayLike | None
) -> jax.Array:
    """`bin_linear` in Q8.8, where an int16 code is worth `code / 256`.

    Input codes matter only by sign. `alpha` and `bias` are real numbers. The result is
    `dot * trunc(256 * alpha) + trunc(256 * bias)`, saturated to int16 once, at the end.
    """
    return _fixed_point(_linear(input, weight, None), bias, alpha)


def fpbin_conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    alpha: ArrayLike | None,
    kernel_size: Size,
    stride: Size = 1,
    padding: Size = 0,
) -> jax.Array:
    """`bin_conv2d` in Q8.8, with the rules of `fpbin_linear`."""
    sums = _conv(input, weight, None, kernel_size, stride, padding)
    return jnp.moveaxis(_fixed_point(sums, bias, alpha), -1, -3)


def _linear(input: ArrayLike, weight: ArrayLike, stage: BoundStage | None) -> jax.Array:
    x = _inputs.as_array(input, "input")
    if x.ndim == 0:
        raise ValueError("input must be [..., K], got a scalar.")
    signs = _signs(x)
    return staged_matmul(signs, _columns(weight, signs.size), stage)


def _conv(
    input: ArrayLike,
    weight: ArrayLike,
    stage: BoundStage | None,
    size: Size,
    stride: Size,
    padding: Any,
) -> jax.Array:
    """The result with its channels last."""
    x = _inputs.as_array(input, "input")
    if x.ndim == 3:
        return _conv(x[None], weight, stage, size, stride, padding)[0]
    if x.ndim != 4 or isinstance(padding, str):
        raise ValueError(
            "input must be [N, C, H, W] or [C, H, W] and padding an int or (height, width), "
            f"got shape {x.shape} and padding {padding!r}."
        )
    window, channels = _inputs.per_axis(size, "kernel_size", 2), x.shape[1]
    columns = unpack(_columns(weight, channels * math.prod(window)))
    kernel = columns.reshape(channels, *window, columns.shape[-1]).transpose(1, 2, 0, 3)
    return staged_conv(
        _signs(x.transpose(0, 2, 3, 1)),
        pack_held(kernel, BINARY, -2),
        stage,
        strides=_inputs.per_axis(stride, "stride", 2),
        padding=padding,
        pad_value=-1,
    )


def _signs(x: jax.Array | np.ndarray) -> PackedArray:
    if isinstance(x, jax.Array) and _inputs.is_float(x) and x.dtype.itemsize > 1:
        positive: Any = _bits.is_nonnegative(x) & ~_bits.is_nonnegative(-x)  # denormals too
    else:
        positive = x > x.dtype.type(0)
    return ops.binarize(jnp.where(positive, np.float32(1), np.float32(-1)))


def _columns(weight: ArrayLike, size: int) -> PackedArray:
    rows, count = _rows(weight), _bits.word_count(size)
    if rows.shape[1] != count:
        raise ValueError(
            f"weight must be [O, {count}] for sums of {size} terms, got shape {rows.shape}."
        )
    if (
        _scales.is_visible(rows)
        and (_bits.clear_unused(host := np.asarray(rows), size, 1) != host).any()
    ):
        raise ValueError(
            f"weight has bits set past the {size} terms of the input: is it too short?"
        )
    return PackedArray(jnp.asarray(rows).T, size, 1, "bipolar", -2)


def _rows(weight: ArrayLike) -> jax.Array | np.ndarray:
    array = _inputs.as_array(weight, "weight")
    is_listed = isinstance(weight, list | tuple) and array.dtype == np.int64
    if is_listed and ((array >= -(2**31)) & (array < 2**32)).all():  # with or without a sign
        array = array.astype(np.uint32)
    if array.dtype not in (np.int32, np.uint32) or array.ndim != 2:
        raise TypeError(
            f"weight must be int32 words [O, ceil(K / 32)], got {array.dtype} of shape "
            f"{array.shape}: pack real weights with encode_rows."
        )
    return array.astype(np.uint32)


def _per_output(value: Any, name: str, outputs: int, default: float) -> jax.Array | np.ndarray:
    array = _inputs.as_array(default if value is None else value, name).reshape(-1)
    if array.size not in (1, outputs):
        raise ValueError(f"{name} must hold one number per output, {outputs}, got {array.size}.")
    if _scales.is_visible(array) and not np.isfinite(np.asarray(array).astype(np.float64)).all():
        raise ValueError(f"{name} must be finite, got {array}.")
    return array


def _stage(weight: ArrayLike, bias: Any, alpha: Any) -> BoundStage:
    outputs = _rows(weight).shape[0]
    return Scale.of(_per_output(alpha, "alpha", outputs, 1), _per_output(bias, "bias", outputs, 0))


def _fixed_point(sums: jax.Array, bias: Any, alpha: Any) -> jax.Array:
    def to_codes(value: Any, name: str, default: float) -> jax.Array:
        real = _per_output(value, name, sums.shape[-1], default)
        real = real.astype(np.float64 if isinstance(real, np.ndarray) else np.float32)
        codes = (256 * real).clip(-(2**30), 2**30).astype(np.int32)  # the cast cuts toward zero
        return _scales.with_rank(jnp.asarray(codes), sums.ndim)

    scale, shift = to_codes(alpha, "alpha", 1), to_codes(bias, "bias", 0)
    # The int32 result is exact unless it wraps, and then it saturates on the estimate's side.
    rough = sums.astype(jnp.float32) * scale.astype(jnp.float32) + shift.astype(jnp.float32)
    exact = jnp.where(abs(rough) < 2**30, (sums * scale + shift).astype(jnp.float32), rough)
    return exact.clip(-(2**15), 2**15 - 1).astype(jnp.int16)

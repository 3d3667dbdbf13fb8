"""Convolution on a TPU: both operands are unpacked for XLA's convolution on the matrix unit.

That is exact for int8, and reads the image once where a dot would read a patch for every pixel. An
operand with values above 127 goes in as two int8 digits, which doubles the convolutions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import WORD_BITS, split_planes, unpack_values
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv, Operands, Target

_WORD_BYTES = WORD_BITS // 8


def is_faster(problem: Conv, target: Target) -> bool:
    """Whether `sums` can run the convolution, and would beat a dot on patches."""
    is_narrow = problem.lhs_code is not None or problem.lhs == jnp.bfloat16
    return target.platform == "tpu" and is_narrow and problem.groups == 1 and not problem.blocks


def sums(problem: Conv, operands: Operands) -> jax.Array:
    x, weights = operands["lhs"], unpack_values(operands["rhs"], problem.rhs, problem.depth, -2)
    if problem.lhs_code is None:  # bfloat16 holds every weight, so one pass is enough
        return _conv(problem, x, weights.astype(x.dtype), problem.pad_value)
    if isinstance(problem.lhs, Code):
        x = _unpack_channels(x, problem.lhs, problem.depth)
    images = _digits(x.astype(jnp.int32), problem.lhs_code)
    pad_values = _digits(int(problem.pad_value), problem.lhs_code)
    first, *rest = (
        (1 << (i + j)) * _conv(problem, image.astype(jnp.int8), kernel.astype(jnp.int8), pad_value)
        for i, (image, pad_value) in enumerate(zip(images, pad_values, strict=True))
        for j, kernel in enumerate(_digits(weights, problem.rhs))
    )
    return sum(rest, first)


def _digits(values: Any, code: Code) -> list[Any]:
    """Splits the values into int8 digits, of which digit i is worth `2 ** i`."""
    return [values] if code.highest <= 127 else [values & 1, values >> 1]


def _unpack_channels(words: jax.Array, code: Code, size: int) -> jax.Array:
    """`unpack_values` along the last axis, without its reshape, which a TPU does by copying.

    A dot with zeros and ones hands each channel the byte that holds its bit.
    """
    count, channel = words.shape[-1] // code.bits, lax.iota(jnp.int32, size)
    source = channel // 8 % _WORD_BYTES * count + channel // WORD_BITS
    choice = (lax.iota(jnp.int32, _WORD_BYTES * count)[:, None] == source).astype(jnp.int8)

    def bits(plane: jax.Array) -> jax.Array:
        pieces = [((plane >> 8 * i) & 0xFF).astype(jnp.uint8) for i in range(_WORD_BYTES)]
        stored = lax.bitcast_convert_type(jnp.concatenate(pieces, -1), jnp.int8)
        return (jnp.dot(stored, choice, preferred_element_type=jnp.int32) >> channel % 8) & 1

    planes = zip(code.plane_weights, split_planes(words, code.bits, -1), strict=True)
    first, *rest = (weight * bits(plane) for weight, plane in planes)
    return sum(rest, first + code.offset)


def _conv(problem: Conv, x: jax.Array, kernel: jax.Array, pad_value: float) -> jax.Array:
    precision = lax.Precision.DEFAULT
    return problem.window.correlate(x, kernel, 1, pad_value, precision, problem.accumulator)

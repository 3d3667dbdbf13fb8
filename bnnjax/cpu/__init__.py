"""The `"native"` back end: C++ kernels behind XLA's FFI.

The C++ works in 32 bits. Rarer dtypes and layouts are converted here, where XLA fuses the work
into its neighbours.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _arithmetic, _bits
from bnnjax._core._code import INT8, Code, Encoding
from bnnjax._core._problem import Backend, Binarize, Conv, Problem, Product, Stage, Target
from bnnjax._core._window import Window
from bnnjax.cpu import _library


def _refusal(problem: Problem, target: Target, operands: Sequence[Any]) -> str | None:
    if target.platform != "cpu":
        return "it runs only on a CPU"
    return _library.load().problem


def _compute(problem: Problem, target: Target, operands: Sequence[jax.Array]) -> jax.Array:
    if isinstance(problem, Binarize):
        return _binarize(operands[0], problem.axis)
    lhs, rhs, *per_channel = operands
    if problem.lhs_code is None:
        lhs = lhs.astype(jnp.float32)
    if isinstance(problem, Conv) and problem.groups > 1:
        columns = rhs.shape[-1] // problem.groups
        if problem.depth == 1:  # depthwise, which has a kernel for one output per channel
            lhs = _repeat_channels(lhs, problem, columns) if columns > 1 else lhs
            problem = dataclasses.replace(problem, groups=rhs.shape[-1])
        else:
            if isinstance(problem.lhs, Code) and problem.depth % _bits.WORD_BITS:
                lhs = _start_groups_on_words(lhs, problem.lhs, problem.groups, problem.depth)
            if problem.stage is Stage.THRESHOLD and columns % _bits.WORD_BITS:
                # Groups would share words of the result.
                sums = _product(dataclasses.replace(problem, stage=Stage.SUMS), lhs, rhs)
                return _arithmetic.output_stage(problem, sums, *per_channel)
    return _product(problem, lhs, rhs, *per_channel).astype(problem.dtype)


BACKEND = Backend(_refusal, _compute)


def is_loaded() -> bool:
    return _library.load().problem is None


def float_conv(
    x: jax.Array, kernel: jax.Array, window: Window, groups: int, pad_value: float
) -> jax.Array:
    """A float32 convolution, ungrouped or with one channel per group, on the same driver."""
    problem = Conv(
        lhs=x.dtype,
        rhs=INT8,  # stands for float weights, which the C++ tells by their dtype
        depth=kernel.shape[-2],
        stage=Stage.SUMS,
        dtype=x.dtype,
        window=window,
        groups=groups,
        pad_value=pad_value,
    )
    return _product(problem, x, kernel)


def _binarize(x: jax.Array, axis: int) -> jax.Array:
    if x.dtype.itemsize > 4:
        x = jnp.where(_bits.is_nonnegative(x), np.float32(1), np.float32(-1))
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:][1:])
    words = jax.ShapeDtypeStruct((outer, _bits.word_count(x.shape[axis]), inner), np.uint32)
    return jax.ffi.ffi_call("bnnjax_binarize", words)(x.reshape(outer, x.shape[axis], inner))


def _product(problem: Product, *operands: jax.Array) -> jax.Array:
    window: list[int] = []
    groups, pad_value = 1, 0.0
    if isinstance(problem, Conv):
        groups, pad_value, geometry = problem.groups, problem.pad_value, problem.window
        for axis, edges in enumerate(geometry.padding):
            window += [geometry.strides[axis], geometry.dilation[axis], *edges]
    shape, _ = problem.result(*(x.shape for x in operands))
    dtype = (problem.accumulator, np.float32, np.uint32)[problem.stage]
    return jax.ffi.ffi_call("bnnjax_product", jax.ShapeDtypeStruct(shape, dtype))(
        *operands,
        lhs_code=_numbers(problem.lhs_code or INT8),
        rhs_code=_numbers(problem.rhs),
        depth=np.int64(problem.depth),
        groups=np.int64(groups),
        window=np.array(window, np.int64),
        pad_value=np.float64(pad_value),
        stage=np.int64(problem.stage),
    )


def _numbers(code: Code) -> np.ndarray:
    return np.array([code.bits, get_args(Encoding).index(code.encoding)], np.int64)


def _start_groups_on_words(x: jax.Array, code: Code, groups: int, depth: int) -> jax.Array:
    pixels = x.shape[:-1]
    planes = x.reshape(*pixels, code.bits, -1)
    bits = _bits.unpack_plane(planes, groups * depth, -1).reshape(*pixels, -1, depth)
    return _bits.pack_plane(bits, -1).reshape(*pixels, -1)


def _repeat_channels(x: jax.Array, problem: Conv, times: int) -> jax.Array:
    if not isinstance(problem.lhs, Code):
        return jnp.repeat(x, times, -1)
    values = _bits.unpack_values(x, problem.lhs, problem.groups, -1)
    return _bits.pack_values(jnp.repeat(values, times, -1), problem.lhs, -1)

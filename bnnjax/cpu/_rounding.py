"""The native calls that turn floats into codes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _bits
from bnnjax._core._problem import Binarize, Operands
from bnnjax._core._rounding import Extent, Round
from bnnjax.cpu import _attributes


def binarize(problem: Binarize, operands: Operands) -> jax.Array:
    x, axis, optional = operands["lhs"], problem.axis, dict[str, Any]()
    if problem.planes > 1:
        optional["planes"] = np.int64(problem.planes)
    elif x.dtype.itemsize > 4:
        passes = _bits.is_nonnegative(x) if problem.within is None else abs(x) <= problem.within
        x = jnp.where(passes, np.float32(1), np.float32(-1))
    elif problem.within is not None:
        optional["within"] = _attributes.largest_pattern(problem.within, x.dtype)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:][1:])
    count = problem.planes * _bits.word_count(x.shape[axis])
    words = jax.ShapeDtypeStruct((outer, count, inner), np.uint32)
    x = x.reshape(outer, x.shape[axis], inner)
    return jax.ffi.ffi_call("bnnjax_binarize", words)(x, **optional)


def extent(problem: Extent, operands: Operands) -> Any:
    call = jax.ffi.ffi_call("bnnjax_extent", problem.results(operands))
    return call(operands["lhs"], block_size=np.int64(problem.block_size))


def round_rows(problem: Round, operands: Operands) -> Any:
    x, *parts = (operands[name] for name in problem.operands)
    how = [problem.code.bits, *problem.limits, problem.of_nan]
    return jax.ffi.ffi_call("bnnjax_round", problem.results(operands))(
        x,
        *(part.reshape(-1) for part in parts),
        rounding=np.array([*how, problem.ties_to_even, problem.multiplies], np.int64),
        block_size=np.int64(problem.block_size or x.shape[-1]),
        gain=np.float32(problem.gain),
        bias=np.float32(problem.bias),
    )

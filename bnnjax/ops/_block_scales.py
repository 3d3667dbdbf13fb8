"""Products whose scales cannot be taken out of the sum, and so go into the kernel."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _blocks
from bnnjax._core._problem import MOST_RUN, Blocks, Conv, Product
from bnnjax._core._scales import is_static, is_zero, with_rank
from bnnjax._core._stages import Sums
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._quantized import real_values, without_codebook
from bnnjax.ops._product import Call


def are_needed(x: Any, kernel: Any) -> bool:
    """Whether some operand has blocks or an offset, or a zero point meets float activations.

    Taking such a zero point off the sums afterwards would cancel their leading digits.
    """
    quantized = [operand for operand in (x, kernel) if isinstance(operand, QuantizedArray)]
    if any(q.block_size or not is_zero(q.offset) for q in quantized):
        return True
    is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    return is_float and isinstance(kernel, QuantizedArray) and not is_zero(kernel.zero_point)


def as_kernel_takes(x: Any, groups: int = 1) -> Any:
    """`x`, or its real values if it has an offset or its blocks straddle the groups."""
    if not isinstance(x, QuantizedArray):
        return x
    straddles = x.block_size and groups > 1 and (x.shape[-1] // groups) % x.block_size
    return real_values(x) if straddles or not is_zero(x.offset) else without_codebook(x)


def with_blocks(
    call: Call, x: Any, kernel: Any, pad_value: float, may_scale_sums: bool
) -> tuple[Call, dict[str, jax.Array], Any]:
    """The call with blocks, their operands, and the scale of the rows or None.

    The rows' scale is left to the caller if it factors out of the sums and `may_scale_sums`.
    `pad_value` is the real value around a quantized image.
    """
    problem = call.problem
    if pad_value and isinstance(problem, Conv):
        problem = dataclasses.replace(problem, pad_value=pad_value)
    sizes = [_block_size(operand, problem.depth) for operand in (x, kernel)]
    size = math.gcd(MOST_RUN, *sizes)
    rhs_size = sizes[1] or size * max(_blocks.block_count(problem.depth, size), 1)
    parts = _kernel_parts(call, kernel, rhs_size)
    row_scale: Any = None
    if isinstance(x, QuantizedArray):
        if _factors_out(problem, x) and may_scale_sums:
            row_scale = x.scale
        else:
            parts |= _activation_parts(problem, x, size)
    dtype = np.dtype(np.float32) if problem.lhs_code else call.lhs.dtype
    problem = dataclasses.replace(
        problem, blocks=Blocks(size, rhs_size, tuple(parts)), stage=Sums(dtype)
    )
    return call._replace(problem=problem), parts, row_scale


def _block_size(operand: Any, depth: int) -> int:
    """The operand's block size, or 0 (which `gcd` ignores) if one block covers the depth."""
    size = operand.block_size if isinstance(operand, QuantizedArray) else None
    return size if size and size < depth else 0


def _kernel_parts(call: Call, kernel: Any, rhs_size: int) -> dict[str, jax.Array]:
    *window, depth, columns = call.rhs.shape
    shape = (*window, max(_blocks.block_count(depth, rhs_size), 1), columns)
    if not isinstance(kernel, QuantizedArray):
        return {"rhs_scale": jnp.ones(shape, jnp.float32)}

    def whole(part: Any, dtype: Any) -> jax.Array:
        keeps_dtype = dtype == np.float32 and getattr(part, "dtype", None) == np.float16
        array = jnp.asarray(part) if keeps_dtype else jnp.asarray(part).astype(dtype)
        return jnp.broadcast_to(array if depth else jnp.zeros((), dtype), shape)

    parts = {"rhs_scale": whole(kernel.scale, np.float32)}
    if not is_zero(kernel.zero_point):
        dtype = _blocks.zero_point_dtype(call.problem.rhs.highest)
        parts["rhs_zero_point"] = whole(kernel.zero_point, dtype)
    if not is_zero(kernel.offset):
        parts["rhs_offset"] = whole(kernel.offset, np.float32)
    return parts


def _factors_out(problem: Product, x: QuantizedArray) -> bool:
    """Whether one scale serves each row or image, and the codes need no other correction."""
    is_conv = isinstance(problem, Conv)
    if not is_zero(x.zero_point) or (isinstance(problem, Conv) and problem.pad_value):
        return False
    summed = slice(1, None) if is_conv else slice(-1, None)
    return is_static(x.scale) or math.prod(with_rank(x.scale, x.ndim).shape[summed]) == 1


def _activation_parts(problem: Product, x: QuantizedArray, size: int) -> dict[str, jax.Array]:
    """The activations' scale and zero point, with an entry for each run of each row or pixel."""
    groups = problem.groups if isinstance(problem, Conv) else 1
    runs = groups * _blocks.block_count(problem.depth, size)

    def whole(part: Any, dtype: type) -> jax.Array:
        array = with_rank(jnp.asarray(part).astype(dtype), x.ndim)
        if x.block_size and array.shape[-1] > 1:
            per_block = _blocks.block_count(min(x.block_size, problem.depth), size)
            array = _blocks.repeated(array, per_block, runs, -1)
        return jnp.broadcast_to(array, (*x.shape[:-1], runs))

    parts = {"lhs_scale": whole(x.scale, np.float32)}
    if not is_zero(x.zero_point):
        parts["lhs_zero_point"] = whole(x.zero_point, np.int32)
    return parts

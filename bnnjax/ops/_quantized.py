"""Turns the sums of a product of codes into real values.

With `x = sx (a - zx)` and `w = sw (b - zw)`, and all four parameters constant along the sum,

    sum(x w) = sx sw (sum(a b) - zw sum(a) - zx sum(b - zw)).

The kernel gives `sum(a b)`. The bracket is formed in int32, so nothing cancels in float. A
convolution pads the codes with true zeros, so the last sum runs over the taps inside the image, and
a pad value `p` adds `p sw sum(b - zw)` over those outside.

Whatever does not fit this form goes to `_block_scales`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _arithmetic
from bnnjax._core._bits import unpack_values
from bnnjax._core._blocks import broadcasts
from bnnjax._core._code import Code, code_of
from bnnjax._core._problem import Conv, Product
from bnnjax._core._scales import is_static, is_zero, with_rank
from bnnjax._core._stages import BoundStage, Scale
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.ops import _block_scales
from bnnjax.ops._product import Call


class Factors(NamedTuple):
    """The operands as given, at least one of them a `QuantizedArray`."""

    x: Any
    kernel: Any
    pad_value: float = 0  # the real value of padding that the kernel does not see


class Plan(NamedTuple):
    """`(sums - zero_point_terms) * row_scale * column_scale` are the real values."""

    call: Call
    parts: dict[str, jax.Array]  # the blocks' operands
    row_scale: Any  # None if the kernel applies every scale, so that its sums are the real values
    column_scale: Any


def scales_fit(x: Any, kernel: Any) -> bool:
    """Whether every scale is constant along the sums, or within their blocks. Reads only shapes."""
    return _varying_part(x, kernel) is None


def _varying_part(x: Any, kernel: Any) -> tuple[int, str] | None:
    """The operand (0 or 1) and the name of a part that varies where no kernel can follow it."""
    *window, depth, _ = kernel.shape
    spatial = range(-len(window) - 1, -1) if math.prod(window) > 1 else ()
    summed: Any = [*spatial, *([-1] if depth > 1 else [])], range(-kernel.ndim, -1)
    if _block_scales.are_needed(x, kernel):  # each pixel and tap may have its own scales
        summed = [-1] if depth > 1 else [], [-2]
    for index, (operand, axes) in enumerate(zip((x, kernel), summed, strict=True)):
        if not isinstance(operand, QuantizedArray):
            continue
        blocking, depth_axis = operand._blocking, -1 - index
        for name in ("scale", "zero_point", "offset"):
            if is_static(part := getattr(operand, name)):
                continue
            lengths = with_rank(part, operand.ndim).shape
            if blocking is None:
                fits = all(lengths[axis] == 1 for axis in axes)
            elif blocking.axis == depth_axis:
                fits = broadcasts(lengths, blocking.shape_of_parts(operand.shape))
            else:
                fits = lengths[blocking.axis] == lengths[depth_axis] == 1
            if not fits:
                return index, name
    return None


def check_scales_fit(x: Any, kernel: Any, *names: str) -> None:
    if found := _varying_part(x, kernel):
        index, part = found
        operand = (x, kernel)[index]
        if (blocking := operand._blocking) and blocking.axis != -1 - index:
            raise ValueError(
                f"{names[index]} of shape {operand.shape} has its blocks along axis "
                f"{blocking.axis}, but they must lie along the sum. Quantize it with "
                f"axis={-1 - index}, or dequantize it."
            )
        allowed = ("per row or image (scale_axes=0)", "per output channel (scale_axes=-1)")[index]
        raise ValueError(
            f"{names[index]} of shape {operand.shape} has a {part} of shape "
            f"{getattr(operand, part).shape}, which varies along the sum and so cannot be factored "
            f"out of it. Quantize {names[index]} per tensor, {allowed} or in blocks along axis "
            f"{-1 - index} (block_size=32), or dequantize it."
        )


def split_pad_value(pad_value: float, x: Any, kernel: Any) -> tuple[float, float]:
    """What the kernel pads the codes of `x` with, and the real value that is left to add."""
    if not isinstance(x, QuantizedArray):
        return pad_value, 0
    if not math.isfinite(pad_value):
        raise ValueError(f"pad_value must be finite for quantized input, got {pad_value}.")
    if is_static(x.scale) and is_zero(x.zero_point) and not _block_scales.are_needed(x, kernel):
        code, nearest = code_of(kind_of(x.codes)), round(pad_value / float(x.scale))
        if code and code.holds(nearest) and math.isclose(nearest * x.scale, pad_value):
            return nearest, 0
    return 0, pad_value


def plan(call: Call, factors: Factors, may_scale_sums: bool = True) -> Plan:
    """Decides which scales the kernel applies as it sums, and which are applied to the sums."""
    if not _block_scales.are_needed(factors.x, factors.kernel):
        return Plan(call, {}, _parts(factors.x)[0], _parts(factors.kernel)[0])
    return Plan(*_block_scales.with_blocks(call, *factors, may_scale_sums), column_scale=1.0)


def run(call: Call, outer: BoundStage | None, factors: Factors) -> jax.Array:
    """The product's real values, then the stage `outer`. Without blocks, it must be a `Scale`."""
    may_scale_sums = not outer or isinstance(outer.stage, Scale)
    call, parts, row_scale, column_scale = plan(call, factors, may_scale_sums)
    if row_scale is None:
        return call.run(outer, parts)
    if not may_scale_sums:
        raise TypeError("A Threshold compares the sums of codes: pass those, not a QuantizedArray.")
    outer = outer or Scale.of(dtype=np.float32 if call.problem.lhs_code else call.lhs.dtype)
    if 0 in call.problem.sums_shape({"lhs": call.lhs, "rhs": call.rhs}):
        return call.run(outer, parts)
    column_scale = call.per_column(column_scale) * call.per_column(outer.operands["scale"])
    scale = _scale_of_sums(call.problem, factors.x, row_scale, column_scale)
    terms, bias = zero_point_terms(call, factors), outer.operands["bias"]
    if scale.ndim == 1 and not factors.pad_value and not terms:
        return call.run(Scale.of(scale, bias, outer.stage.dtype), parts)

    sums = call.run(None, parts)
    for of_x, of_kernel in terms:
        sums -= of_x * of_kernel
    bias = with_rank(call.per_column(bias), sums.ndim)
    if factors.pad_value:
        outside = _weight_sums(call, factors, inside=False).astype(jnp.float32)
        bias += with_rank(column_scale * factors.pad_value, sums.ndim) * outside
    scale = scale[0] if sums.ndim < scale.ndim else with_rank(scale, sums.ndim)
    return outer.stage.elementwise(sums, scale, bias).astype(outer.stage.dtype)


def _scale_of_sums(problem: Product, x: Any, x_scale: Any, column_scale: jax.Array) -> jax.Array:
    """Every scale multiplied together: [O], or of the result's rank if it varies by row."""
    if is_static(x_scale):
        return column_scale * x_scale
    x_scale = with_rank(x_scale, x.ndim).astype(jnp.float32)
    x_scale = _per_output(problem, x_scale, x.shape, len(column_scale))
    # The scale of a single row stays outside the kernel, or vmap would make one call per row.
    if all(length == 1 for length in x_scale.shape[:-1]) and math.prod(x.shape[:-1]) != 1:
        return column_scale * x_scale.reshape(-1)
    x_scale = with_rank(x_scale, max(x.ndim, 2))
    return x_scale * with_rank(column_scale, x_scale.ndim)


def zero_point_terms(call: Call, factors: Factors) -> list[tuple[Any, jax.Array]]:
    """Pairs whose products, taken off the sums, leave `sum((a - zx) * (b - zw))`.

    In a matmul, the first of a pair varies by row and the second by column.
    """
    if call.problem.blocks:  # the kernel takes the zero points off
        return []
    problem, outputs, terms = call.problem, call.rhs.shape[-1], []
    x_zero, kernel_zero = _parts(factors.x)[1], _parts(factors.kernel)[1]
    if not (is_zero(x_zero) and is_zero(kernel_zero)):
        _check_fits_int32(problem, x_zero, kernel_zero)
    if not is_zero(kernel_zero):
        totals = _activation_sums(call)
        if (groups := totals.shape[-1]) > 1:
            totals = jnp.repeat(totals, outputs // groups, axis=-1)
        terms.append((totals, with_rank(call.per_column(kernel_zero, np.int32), totals.ndim)))
    if not is_zero(x_zero):
        if not is_static(x_zero):
            x_zero = _per_output(problem, x_zero, factors.x.shape, outputs)
        terms.append((x_zero, _weight_sums(call, factors, inside=True)))
    return terms


def _activation_sums(call: Call) -> jax.Array:
    """`sum(a)` for each row, or for each window and group."""
    problem, a = call.problem, call.lhs
    groups = problem.groups if isinstance(problem, Conv) else 1
    if isinstance(problem.lhs, Code):
        a = unpack_values(a, problem.lhs, groups * problem.depth, -1)
    sums = a.reshape(*a.shape[:-1], groups, problem.depth).sum(-1, dtype=jnp.int32)
    if not isinstance(problem, Conv):
        return sums
    ones = jnp.ones((problem.window.taps, 1), jnp.int32)
    return problem.window.weighted_sum(sums, ones, problem.pad_value * problem.depth)


def _parts(operand: Any) -> tuple[Any, Any]:
    if not isinstance(operand, QuantizedArray):
        return 1.0, 0
    return with_rank(operand.scale, operand.ndim), with_rank(operand.zero_point, operand.ndim)


def _per_output(problem: Product, part: jax.Array, x: tuple[int, ...], outputs: int) -> jax.Array:
    """A scale or zero point of the activations, moved to the outputs whose sums it enters."""
    if not isinstance(problem, Conv):
        return part
    if part.shape[-1] != 1:  # depthwise
        part = jnp.repeat(part, outputs // problem.groups, axis=-1)
    if any(length != 1 for length in part.shape[1:-1]):  # pointwise
        (part,) = problem.window.views(
            jnp.broadcast_to(part, (part.shape[0], *x[1:-1], part.shape[-1]))
        )
    return part


def _weight_sums(call: Call, factors: Factors, inside: bool) -> jax.Array:
    """`sum(b - zw)` over the taps inside the image, or those outside, in the result's rank."""
    problem, x = call.problem, factors.x
    zero_point = call.per_column(_parts(factors.kernel)[1], np.int32)
    taps = _arithmetic.tap_sums(problem, call.rhs.words) - problem.depth * zero_point[None]
    if not isinstance(problem, Conv):
        return with_rank(taps[0], x.ndim)
    image = jnp.full((1, *x.shape[1:-1], 1), int(inside), jnp.int32)
    return problem.window.weighted_sum(image, taps, pad_value=int(not inside))


def _check_fits_int32(problem: Product, x_zero: Any, kernel_zero: Any) -> None:
    def magnitude(code: Code, zero: Any) -> int:
        if is_static(zero):
            return max(code.highest - zero, zero - code.lowest)
        return code.highest - code.lowest

    if code := problem.lhs_code:
        largest = magnitude(code, x_zero) * magnitude(problem.rhs, kernel_zero)
        if problem.terms > (most_terms := np.iinfo(np.int32).max // largest):
            raise ValueError(
                f"With these zero points, a sum of {problem.terms} products could overflow int32; "
                f"at most {most_terms} fit. Split the summed axis, or quantize symmetrically."
            )

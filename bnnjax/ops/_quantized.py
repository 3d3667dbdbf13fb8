"""Turns the sums of a product of codes into real values.

With `x = sx (a - zx)` and `w = sw (b - zw)`, and all four parameters constant along the sum,

    sum(x w) = sx sw (sum(a b) - zw sum(a) - zx sum(b - zw)).

The kernel gives `sum(a b)`, and `sum(a)` as a product with ones. The bracket is formed in int32,
so nothing cancels in float. A convolution pads the codes with true zeros, so the last sum runs
over the taps inside the image, and a pad value `p` adds `p sw sum(b - zw)` over those outside.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _arithmetic
from bnnjax._core._code import BINARY, Code, code_of
from bnnjax._core._problem import Conv, Product
from bnnjax._core._scales import is_static, is_zero, with_rank
from bnnjax.arrays import PackedArray, QuantizedArray, kind_of, pack_held


class Operands(NamedTuple):
    """The operands as given, at least one of them a `QuantizedArray`."""

    x: Any
    kernel: Any
    pad_value: float = 0  # the real value of padding that the kernel does not see


def varying_part(x: Any, kernel: Any) -> tuple[int, str] | None:
    """The operand (0 or 1) and the name of a scale or zero point that varies along the sums."""
    *window, depth, _ = kernel.shape
    spatial = range(-len(window) - 1, -1) if math.prod(window) > 1 else ()
    summed = [*spatial, *([-1] if depth > 1 else [])], range(-kernel.ndim, -1)
    for index, (operand, axes) in enumerate(zip((x, kernel), summed, strict=True)):
        for name, part in zip(("scale", "zero_point"), _parts(operand), strict=True):
            if not is_static(part) and any(part.shape[axis] != 1 for axis in axes):
                return index, name
    return None


def check_factors_out(x: Any, kernel: Any, *names: str) -> None:
    if found := varying_part(x, kernel):
        index, part = found
        operand = (x, kernel)[index]
        allowed = ("per row or image (scale_axes=0)", "per output channel (scale_axes=-1)")[index]
        raise ValueError(
            f"{names[index]} of shape {operand.shape} has a {part} of shape "
            f"{getattr(operand, part).shape}, which varies along the sum and so cannot be factored "
            f"out of it. Quantize {names[index]} per tensor or {allowed}, or dequantize it."
        )


def split_pad_value(pad_value: float, x: Any) -> tuple[float, float]:
    """What the kernel pads the codes of `x` with, and the real value that is left to add."""
    if not isinstance(x, QuantizedArray):
        return pad_value, 0
    if not math.isfinite(pad_value):
        raise ValueError(f"pad_value must be finite for quantized input, got {pad_value}.")
    if is_static(x.scale) and is_zero(x.zero_point):
        code, nearest = code_of(kind_of(x.codes)), round(pad_value / float(x.scale))
        if code and code.holds(nearest) and math.isclose(nearest * x.scale, pad_value):
            return nearest, 0
    return 0, pad_value


def scale_of_sums(problem: Product, operands: Operands, outputs: int, outer: Any) -> jax.Array:
    """Every scale multiplied together: [O], or of the result's rank if it varies by row."""
    x, kernel, _ = operands
    scale = _per_channel(_parts(kernel)[0], outputs) * _per_channel(outer, outputs)
    x_scale = _parts(x)[0]
    if is_static(x_scale):
        return scale * x_scale
    x_scale = _per_output(problem, x_scale, x.shape, outputs).astype(jnp.float32)
    # The scale of a lone row stays outside the kernel, or vmap would make one call per row.
    if all(length == 1 for length in x_scale.shape[:-1]) and math.prod(x.shape[:-1]) != 1:
        return scale * x_scale.reshape(-1)
    x_scale = with_rank(x_scale, max(x.ndim, 2))
    return x_scale * with_rank(scale, x_scale.ndim)


def is_one_stage(operands: Operands, scale: jax.Array) -> bool:
    """Whether the kernel's own scale and bias per channel do all the work."""
    x, kernel, pad_value = operands
    return scale.ndim == 1 and not pad_value and all(is_zero(_parts(y)[1]) for y in (x, kernel))


def centred_sums(
    problem: Product, operands: Operands, codes: PackedArray, run: Callable[..., jax.Array]
) -> jax.Array:
    """`sum((a - zx) * (b - zw))`, where `run(weights)` gives the sums of `a` times `weights`."""
    x, kernel, _ = operands
    x_zero, kernel_zero = _parts(x)[1], _parts(kernel)[1]
    _check_fits_int32(problem, x_zero, kernel_zero)
    sums, outputs = run(codes), codes.shape[-1]
    if not is_zero(kernel_zero):
        groups = problem.groups if isinstance(problem, Conv) else 1
        ones = pack_held(jnp.ones((*codes.shape[:-1], groups), jnp.int8), BINARY, -2)
        totals = jnp.repeat(run(ones), outputs // groups, axis=-1)
        sums -= totals * with_rank(_per_channel(kernel_zero, outputs, sums.dtype), sums.ndim)
    if not is_zero(x_zero):
        if not is_static(x_zero):
            x_zero = _per_output(problem, x_zero, x.shape, outputs)
        sums -= x_zero * _weight_sums(problem, operands, codes, inside=True)
    return sums


def finish(
    problem: Product,
    operands: Operands,
    codes: PackedArray,
    sums: jax.Array,
    scale: jax.Array,
    outer_scale: Any,
    bias: Any,
) -> jax.Array:
    """`sums * scale + bias` in float32, with the padding that the kernel did not see."""
    outputs = codes.shape[-1]
    bias = with_rank(_per_channel(bias, outputs), sums.ndim)
    if operands.pad_value:
        unit = _per_channel(_parts(operands.kernel)[0], outputs) * operands.pad_value
        unit = with_rank(unit * _per_channel(outer_scale, outputs), sums.ndim)
        bias += unit * _weight_sums(problem, operands, codes, inside=False).astype(jnp.float32)
    return _arithmetic.scaled(
        sums, scale[0] if sums.ndim < scale.ndim else with_rank(scale, sums.ndim), bias
    )


def _parts(operand: Any) -> tuple[Any, Any]:
    if not isinstance(operand, QuantizedArray):
        return 1.0, 0
    return with_rank(operand.scale, operand.ndim), with_rank(operand.zero_point, operand.ndim)


def _per_channel(value: Any, outputs: int, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(value, dtype).reshape(-1), (outputs,))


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


def _weight_sums(
    problem: Product, operands: Operands, codes: PackedArray, inside: bool
) -> jax.Array:
    """`sum(b - zw)` over the taps inside the image, or over those outside; the result's rank."""
    x, outputs = operands.x, codes.shape[-1]
    offset = problem.rhs.offset - _per_channel(_parts(operands.kernel)[1], outputs, jnp.int32)
    taps = _arithmetic.plane_sums(codes.words, problem.rhs, -2).reshape(-1, outputs)
    taps += problem.depth * offset[None]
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

"""The `"native"` back end: C++ kernels behind XLA's FFI.

The C++ works in 32 bits. Rarer dtypes and layouts are converted here, where XLA fuses the work
into its neighbours.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _bits
from bnnjax._core._attention import SoftmaxAttention
from bnnjax._core._code import Code
from bnnjax._core._dense import Dense
from bnnjax._core._epilogue import Epilogue
from bnnjax._core._gradient import Gradient, Transposed
from bnnjax._core._problem import (
    Backend,
    Binarize,
    Conv,
    FloatConv,
    Operands,
    Problem,
    Product,
    Shaped,
    Target,
)
from bnnjax._core._rounding import Extent, Round
from bnnjax._core._stages import Scale, Stage, Sums, Threshold
from bnnjax._core._top_k import TopK
from bnnjax.cpu import _attributes, _gradients, _library, _rounding, _serving

_FEW_CHANNELS = 8
_STAGES: tuple[type[Stage], ...] = (Sums, Scale, Threshold, Epilogue)  # as in kernels.h
_TOP_K = len(_STAGES)  # the next stage number
_OPTIONAL_PARTS = ("rhs_zero_point", "rhs_offset", "lhs_scale", "lhs_zero_point")  # in order
_OWN_CALLS: dict[type[Problem], Callable[[Any, Operands], Any]] = {
    Binarize: _rounding.binarize,
    Dense: _serving.dense,
    Extent: _rounding.extent,
    Gradient: _gradients.compute,
    Round: _rounding.round_rows,
    SoftmaxAttention: _serving.softmax_attention,
    Transposed: _serving.transposed,
}


def _refusal(problem: Problem, target: Target, operands: Shaped) -> str | None:
    if target.platform != "cpu":
        return "it runs only on a CPU"
    if isinstance(problem, FloatConv):
        kernel = operands["rhs"]
        is_depthwise = kernel.shape[-2:] == (1, problem.groups)
        if kernel.dtype != np.float32 or not (problem.groups == 1 or is_depthwise):
            return "its float convolution is for float32, without groups or depthwise"
        if problem.window.crops:
            return "its float convolution takes no negative padding"
    if isinstance(problem, Gradient) and (reason := _gradients.refusal(problem, operands)):
        return reason
    return _library.load().failure


def _compute(problem: Problem, target: Target, operands: Operands) -> Any:
    lhs = operands["lhs"]
    if call := _OWN_CALLS.get(type(problem)):
        return call(problem, operands)
    if isinstance(problem, TopK):
        return _top_k(problem, operands)
    if isinstance(problem, FloatConv):
        return _call_product(
            problem, operands, problem.results(operands), operands["rhs"].shape[-2]
        )
    assert isinstance(problem, Product)
    if _is_faster_in_float(problem):
        problem = dataclasses.replace(problem, lhs=np.dtype(np.float32))
        dtype = functools.partial(problem.stage.operand_dtype, accumulator=problem.accumulator)
        vectors = {name: operands[name].astype(dtype(name)) for name in problem.stage.vectors}
        operands = {**operands, **vectors}
    if problem.lhs_code is None:
        lhs = lhs.astype(jnp.float32)
    if isinstance(problem, Conv) and problem.groups > 1:
        return _grouped_conv(problem, {**operands, "lhs": lhs})
    return _product(problem, {**operands, "lhs": lhs})


def _selects(problem: TopK) -> bool:
    return not problem.summed


BACKEND = Backend(_refusal, _compute, lambda stage: type(stage) in _STAGES, selects=_selects)


def _is_faster_in_float(problem: Product) -> bool:
    """Whether this is a convolution of a few channels of bytes, whose sums float32 holds exactly.

    For so few channels, the integer kernels take two to four times as long.
    """
    code = None if isinstance(problem.lhs, Code) or problem.blocks else problem.lhs_code
    if code is None or not isinstance(problem, Conv) or problem.groups > 1:
        return False
    largest_sum = problem.terms * code.magnitude * problem.rhs.magnitude
    return problem.depth <= _FEW_CHANNELS and largest_sum < 2**23


def _grouped_conv(problem: Conv, operands: dict[str, jax.Array]) -> list[jax.Array]:
    x, outputs = operands["lhs"], operands["rhs"].shape[-1]
    columns = outputs // problem.groups
    if problem.depth == 1:  # the depthwise kernel makes one output of each channel
        if problem.blocks and problem.lhs_code:
            problem, x = _with_real_activations(problem, operands)
        x = _repeat_channels(x, problem, columns) if columns > 1 else x
        return _product(dataclasses.replace(problem, groups=outputs), operands | {"lhs": x})
    if isinstance(problem.lhs, Code) and problem.depth % _bits.WORD_BITS:
        x = _start_groups_on_words(x, problem.lhs, problem.groups, problem.depth)
    if any(result.is_packed for result in problem.stage.results) and columns % _bits.WORD_BITS:
        # Two groups would write to one word of the result.
        (sums,) = _product(problem.without_stage(), operands | {"lhs": x})
        return problem.stage.apply(sums, operands)
    return _product(problem, operands | {"lhs": x})


def _product(problem: Product, operands: Operands) -> list[jax.Array]:
    results, codes = problem.results(operands), (problem.lhs_code, problem.rhs)
    values = problem.accumulator if isinstance(problem.stage, Sums) else np.float32
    written = [x if x.dtype == np.uint32 else x.update(dtype=values) for x in results]
    found = _call_product(problem, operands, written, problem.depth, codes)
    return [x.astype(result.dtype) for x, result in zip(found, results, strict=True)]


def _top_k(problem: TopK, operands: Operands) -> list[jax.Array]:
    product, (scores, columns) = problem.product, problem.results(operands)
    if product.lhs_code is None:
        operands = {**operands, "lhs": operands["lhs"].astype(jnp.float32)}
    written = scores if scores.dtype == np.int32 else scores.update(dtype=np.float32)
    search = problem.is_scaled, problem.corrections, problem.has_mask, 0  # no bits rounded away
    found, indices = _call_product(
        product,
        operands,
        [written, columns],
        product.depth,
        (product.lhs_code, product.rhs),
        names=problem.operands,
        stage=np.int64(_TOP_K),
        search=np.array(search + (1,) * problem.has_bias, np.int64),
    )
    return [found.astype(scores.dtype), indices]


def _call_product(
    problem: Product | FloatConv,
    operands: Operands,
    results: list[jax.ShapeDtypeStruct],
    depth: int,
    codes: tuple[Code | None, Code | None] = (None, None),
    names: Iterable[str] = (),
    **attributes: Any,
) -> list[jax.Array]:
    """Calls the native product. Exported programs hold this call, so its meaning is fixed.

    A float operand has None in `codes`. A search passes the `names` of its own operands, and
    `attributes` that replace the product's.
    """
    window, groups, pad_value = None, 1, 0.0
    if isinstance(problem, Conv | FloatConv):
        window, groups, pad_value = problem.window, problem.groups, problem.pad_value
    optional: Any = {"stage": np.int64(_STAGES.index(type(problem.stage)) if problem.stage else 0)}
    if isinstance(problem, Product) and (blocks := problem.blocks):
        numbers = [blocks.size, blocks.rhs_size, *(p in blocks.parts for p in _OPTIONAL_PARTS)]
        optional["blocks"] = np.array(numbers, np.int64)
    if isinstance(stage := problem.stage, Epilogue):
        optional |= {name: np.array(getattr(stage, name), np.int64) for name in ("steps", "codes")}
    # Under `vmap` every array gains a leading axis, which the kernel takes for a stack's.
    found = jax.ffi.ffi_call("bnnjax_product", results, vmap_method="expand_dims")(
        *(operands[name] for name in names or problem.operands),
        lhs_code=_attributes.of_code(codes[0]),
        rhs_code=_attributes.of_code(codes[1]),
        depth=np.int64(depth),
        groups=np.int64(groups),
        window=_attributes.of_window(window),
        pad_value=np.float64(pad_value),
        **optional | attributes,
    )
    return list(found)


def _start_groups_on_words(x: jax.Array, code: Code, groups: int, depth: int) -> jax.Array:
    pixels = x.shape[:-1]
    planes = x.reshape(*pixels, code.bits, -1)
    bits = _bits.unpack_plane(planes, groups * depth, -1).reshape(*pixels, -1, depth)
    return _bits.pack_plane(bits, -1).reshape(*pixels, -1)


def _with_real_activations(problem: Conv, operands: Operands) -> tuple[Conv, jax.Array]:
    """Dequantizes depthwise activations. A run has one product, so no exact sum is lost."""
    assert problem.blocks is not None
    x = operands["lhs"]
    if isinstance(problem.lhs, Code):
        x = _bits.unpack_values(x, problem.lhs, problem.groups, -1)
    x = x.astype(jnp.int32) - operands.get("lhs_zero_point", 0)
    parts = tuple(name for name in problem.blocks.parts if name.startswith("rhs"))
    blocks = dataclasses.replace(problem.blocks, parts=parts)
    real = dataclasses.replace(problem, lhs=np.dtype(np.float32), blocks=blocks)
    return real, x.astype(jnp.float32) * operands.get("lhs_scale", 1)


def _repeat_channels(x: jax.Array, problem: Conv, times: int) -> jax.Array:
    if not isinstance(problem.lhs, Code):
        return jnp.repeat(x, times, -1)
    values = _bits.unpack_values(x, problem.lhs, problem.groups, -1)
    return _bits.pack_values(jnp.repeat(values, times, -1), problem.lhs, -1)

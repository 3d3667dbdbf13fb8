"""Checks the operands of a matmul or convolution, and runs it with an output stage.

`ops` is the public face of these functions; layers call them directly, for the stages. Either
operand may be a `QuantizedArray`: the kernel then runs on its codes, `_real` turns the sums into
real values, and a `Scale` stage applies on top of those. `scales_factor_out` tells beforehand
whether such a pair can run.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._code import INT8, UINT8, Code, code_of
from bnnjax._core._problem import Conv, Matmul, Product, Stage
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch import _primitives
from bnnjax.arrays import PackedArray, QuantizedArray, checked_code, pack_held
from bnnjax.ops import _quantized

Activations = PackedArray | QuantizedArray | _inputs.ArrayLike
Weights = PackedArray | QuantizedArray


class Scale(NamedTuple):
    """The result is `sums * scale + bias`, computed in float32. Each is a scalar or [N]."""

    scale: jax.typing.ArrayLike = 1.0
    bias: jax.typing.ArrayLike = 0.0
    dtype: jax.typing.DTypeLike = jnp.float32


class Threshold(NamedTuple):
    """The result is the packed bits `(sums >= threshold) != flip`. Each is a scalar or [N]."""

    threshold: jax.typing.ArrayLike
    flip: jax.typing.ArrayLike = False


class _Operand(NamedTuple):
    data: jax.Array
    kind: Code | np.dtype
    shape: tuple[int, ...]


def matmul(
    a: Activations,
    b: Weights,
    stage: Scale | Threshold | None = None,
    implementation: str | None = None,
) -> jax.Array:
    lhs = _activations(a, "a")
    if isinstance(b, Weights) and b.ndim != 2:
        raise ValueError(
            f"b must be a matrix [K, N], got shape {b.shape}. Make a vector [K, 1], and use "
            "jax.vmap for a stack of matrices."
        )
    rhs, code = _weights(b, "b")
    if lhs.shape[-1] != rhs.size:
        raise ValueError(
            f"a [..., K] and b [K, N] must agree on K, got shapes {lhs.shape} and {b.shape}."
        )
    problem = Matmul(lhs=lhs.kind, rhs=code, depth=rhs.size, **_output(lhs, stage))
    if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
        _quantized.check_factors_out(a, b, "a", "b")
        return _run_real(problem, implementation, lhs, rhs, stage, _quantized.Operands(a, b))
    return _run(problem, implementation, lhs, rhs, stage)


def conv(
    x: Activations,
    kernel: Weights,
    stage: Scale | Threshold | None = None,
    implementation: str | None = None,
    *,
    strides: Any = 1,
    padding: Padding = "SAME",
    pad_value: float = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> jax.Array:
    lhs = _activations(x, "x")
    rhs, code = _weights(kernel, "kernel")
    if not 3 <= kernel.ndim <= 5 or len(lhs.shape) != kernel.ndim or 0 in kernel.shape[:-2]:
        raise ValueError(
            "x must be [N, *spatial, C] and kernel [*window, C / groups, O], with the same 1 to 3 "
            f"spatial axes and no empty window, got shapes {lhs.shape} and {kernel.shape}."
        )
    groups = _inputs.as_int(groups, "groups", minimum=1)
    if lhs.shape[-1] != groups * rhs.size or kernel.shape[-1] % groups:
        raise ValueError(
            f"With groups={groups}, kernel [*window, C / groups, O] of shape {kernel.shape} needs "
            f"{groups * rhs.size} channels in x and an O that groups divides, "
            f"got x of shape {lhs.shape}."
        )
    pad_value, real_padding = _quantized.split_pad_value(_one_number(pad_value), x)
    problem = Conv(
        lhs=lhs.kind,
        rhs=code,
        depth=rhs.size,
        window=Window.over(lhs.shape[1:-1], kernel.shape[:-2], strides, padding, dilation),
        groups=groups,
        pad_value=_pad_value(pad_value, lhs.kind),
        **_output(lhs, stage),
    )
    if isinstance(x, QuantizedArray) or isinstance(kernel, QuantizedArray):
        _quantized.check_factors_out(x, kernel, "x", "kernel")
        operands = _quantized.Operands(x, kernel, real_padding)
        return _run_real(problem, implementation, lhs, rhs, stage, operands)
    return _run(problem, implementation, lhs, rhs, stage)


def scales_factor_out(x: Activations, kernel: Weights) -> bool:
    """Whether every scale and zero point is constant along the sums. Reads only shapes."""
    return _quantized.varying_part(x, kernel) is None


def _weights(value: Weights, name: str) -> tuple[PackedArray, Code]:
    codes: Any = value
    if isinstance(value, QuantizedArray):
        codes = _narrow_codes(value, name)
        if not isinstance(codes, PackedArray):
            codes = pack_held(codes, UINT8 if codes.dtype == np.uint8 else INT8, -2)
    return codes, checked_code(codes, name, axis=-2)


def _narrow_codes(value: QuantizedArray, name: str) -> Any:
    codes = value.codes
    if isinstance(codes, PackedArray) or codes.dtype in (np.int8, np.uint8):
        return codes
    if codes.dtype.itemsize == 2:
        raise TypeError(
            f"{name} has {codes.dtype} codes, but a product takes at most 8 bits: quantize it to "
            "int8, uint8 or packed bits, or dequantize it."
        )
    return _as_bytes(codes, f"{name}.codes")


def _activations(value: Activations, name: str) -> _Operand:
    if isinstance(value, QuantizedArray):
        value = _narrow_codes(value, name)
    if isinstance(value, PackedArray):
        code = checked_code(value, name, axis=-1)
        return _Operand(jnp.asarray(value.words), code, value.shape)
    array = _inputs.as_array(value, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar.")
    if array.dtype == np.longdouble:
        array = array.astype(np.float64)
    if not _inputs.is_float(array) and array.dtype not in (np.int8, np.uint8):
        array = _as_bytes(array, name)
    data = jnp.asarray(array)
    return _Operand(data, np.dtype(data.dtype), data.shape)


def _as_bytes(array: jax.Array | np.ndarray, name: str) -> jax.Array | np.ndarray:
    """Other integer dtypes are welcome where their values can be seen to fit in a byte."""
    if array.dtype == bool:
        raise TypeError(
            f"{name} is bool, which could mean 0 and 1 or -1 and +1: use "
            f"pack({name}, encoding='unsigned') or pack(2 * {name} - 1)."
        )
    if jnp.iinfo(array.dtype).bits < 8:
        return array.astype(np.int8)
    if _inputs.is_traced(array):
        found = "values that cannot be seen under a transform"
    else:
        for code, dtype in ((INT8, np.int8), (UINT8, np.uint8)):
            if code.holds(array).all():
                return array.astype(dtype)
        found = f"values from {array.min()} to {array.max()}"
    raise TypeError(
        f"{name} must be packed, int8, uint8 or float, got {array.dtype} with {found}: "
        "pack it, or cast it with astype."
    )


def _one_number(value: Any) -> float:
    if _inputs.is_traced(value) or (array := _inputs.as_array(value, "pad_value")).ndim:
        raise TypeError(f"pad_value must be one number (static under jit), got {value!r}.")
    return float(array)


def _pad_value(number: float, kind: Code | np.dtype) -> float:
    code = code_of(kind)
    if code is None:
        return float(np.array(number).astype(kind))  # type: ignore[arg-type]
    if number != 0 and not code.holds(number):
        raise ValueError(
            f"pad_value must be 0 or a value that {code} input holds ({code.describe_values()}), "
            f"got {number:g}."
        )
    return int(number)


def _output(lhs: _Operand, stage: Scale | Threshold | None) -> dict[str, Any]:
    if isinstance(stage, Scale):
        return {"stage": Stage.SCALE, "dtype": jax.dtypes.canonicalize_dtype(stage.dtype)}
    if isinstance(stage, Threshold):
        return {"stage": Stage.THRESHOLD, "dtype": np.dtype(np.uint32)}
    return {"stage": Stage.SUMS, "dtype": np.dtype(np.int32) if code_of(lhs.kind) else lhs.kind}


def _run(
    problem: Product,
    implementation: str | None,
    lhs: _Operand,
    rhs: PackedArray,
    stage: Scale | Threshold | None,
) -> jax.Array:
    if code := problem.lhs_code:
        most_terms = np.iinfo(np.int32).max // (code.magnitude * problem.rhs.magnitude)
        if problem.terms > most_terms:
            raise ValueError(
                f"A sum of {problem.terms} products of {code} and {problem.rhs} values could "
                f"overflow int32; at most {most_terms} fit. Split the summed axis, or use fewer "
                "bits or float activations."
            )
    dtypes: list[Any] = (
        [np.float32] * 2 if isinstance(stage, Scale) else [problem.accumulator, np.int32]
    )
    per_channel = [
        jnp.broadcast_to(jnp.asarray(vector, dtype), rhs.shape[-1:])
        for vector, dtype in zip(stage or (), dtypes, strict=False)
    ]
    return _primitives.bind(problem, implementation, lhs.data, jnp.asarray(rhs.words), *per_channel)


def _run_real(
    problem: Product,
    implementation: str | None,
    lhs: _Operand,
    rhs: PackedArray,
    stage: Scale | Threshold | None,
    operands: _quantized.Operands,
) -> jax.Array:
    if isinstance(stage, Threshold):
        raise TypeError("A Threshold compares the sums of codes: pass those, not a QuantizedArray.")
    if stage is None:
        stage = Scale(dtype=np.float32 if problem.lhs_code else lhs.data.dtype)

    def run(weights: PackedArray, inner: Scale | None) -> jax.Array:
        if inner is None and problem.lhs_code is None:
            inner = Scale()  # keeps float sums in float32
        code = Code(weights.bits, weights.encoding)
        variant = dataclasses.replace(problem, rhs=code, **_output(lhs, inner))
        return _run(variant, implementation, lhs, weights, inner)

    if 0 in problem.result(lhs.data.shape, rhs.words.shape)[0]:
        return run(rhs, stage)
    scale = _quantized.scale_of_sums(problem, operands, rhs.shape[-1], stage.scale)
    if _quantized.is_one_stage(operands, scale):
        return run(rhs, stage._replace(scale=scale))
    sums = _quantized.centred_sums(problem, operands, rhs, lambda weights: run(weights, None))
    real = _quantized.finish(problem, operands, rhs, sums, scale, stage.scale, stage.bias)
    return real.astype(jax.dtypes.canonicalize_dtype(stage.dtype))

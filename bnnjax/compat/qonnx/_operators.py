"""ONNX's operators, as functions of their inputs and attributes.

Each takes the module `xp` first: NumPy if no input is traced, so that shapes stay known, and
otherwise jax.numpy.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import helper

from bnnjax._core._inputs import one_of
from bnnjax._core._rounding import divide
from bnnjax._core._window import Window
from bnnjax.compat.qonnx._grid import ROUNDINGS, Grid

Ints = Sequence[int]

_PADDINGS = {"SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER", "VALID": "VALID"}


def _listed(values: Any) -> list[Any]:
    return np.asarray(values).reshape(-1).tolist()


def divided(xp: Any, x: Any, y: Any) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return xp.sign(x) * xp.sign(y) * (abs(x) // abs(y))
    return x / y if xp is np else divide(jnp.asarray(x), y)


def in_steps(xp: Any, x: Any, scale: Any, zero_point: Any, *, grid: Grid) -> Any:
    """What a `Quant` rounds."""
    return divided(xp, x, scale) + zero_point


def _quant(xp: Any, x: Any, scale: Any, zero_point: Any, *, grid: Grid) -> Any:
    return (grid.levels(xp, in_steps(xp, x, scale, zero_point, grid=grid)) - zero_point) * scale


def _trunc(
    xp: Any, x: Any, scale: Any, zero_point: Any, bits: Any, new_scale: Any = None, *, grid: Grid
) -> Any:
    """The first version has no `new_scale`: it drops bits, keeps the scale and does not clip."""
    levels = xp.round(divided(xp, x, scale) + zero_point)
    if new_scale is None:
        levels = ROUNDINGS[grid.rounding](xp, levels / xp.exp2(bits - grid.bits))
        return (levels - zero_point) * scale
    factor = xp.ldexp(np.float32(1), xp.round(xp.log2(new_scale / scale)).astype(np.int32))
    levels = ROUNDINGS[grid.rounding](xp, grid.clipped(xp, levels / factor))
    return (levels - zero_point / factor) * new_scale


def window_of(
    image: Ints,
    kernel_shape: Ints,
    strides: Any = 1,
    dilations: Any = 1,
    pads: Ints = (),
    auto_pad: str = "NOTSET",
) -> Window:
    one_of(auto_pad, "auto_pad", ("NOTSET", *_PADDINGS))
    pairs = list(zip(pads[: len(image)], pads[len(image) :], strict=True)) or 0
    return Window.over(image, kernel_shape, strides, _PADDINGS.get(auto_pad, pairs), dilations)


def channels_last(function: Callable[[Any], Any], x: Any) -> Any:
    """`fuse` cancels these transposes against those of the next layer."""
    return jnp.moveaxis(function(jnp.moveaxis(x, 1, -1)), -1, 1)


def _conv(xp: Any, x: Any, kernel: Any, bias: Any = None, *, group: int = 1, **rest: Any) -> Any:
    window = window_of(x.shape[2:], **{"kernel_shape": kernel.shape[2:]} | rest)
    kernel = jnp.moveaxis(kernel, (1, 0), (-2, -1))
    y = channels_last(lambda x: window.correlate(x, kernel, group, 0, "highest"), x)
    return y if bias is None else y + _per_channel(bias, y)


def _gemm(xp: Any, a: Any, b: Any, c: Any = None, *, alpha: float = 1, **rest: Any) -> Any:
    a, b = (x.T if rest.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    return alpha * _matmul(xp, a, b) + (0 if c is None else rest.get("beta", 1) * c)


def _matmul(xp: Any, a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest")


def _pool(
    is_max: bool,
    xp: Any,
    x: Any,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> Any:
    window = window_of(x.shape[2:], **geometry)
    padding = []
    for length, (before, after), span, stride in zip(
        x.shape[2:], window.padding, window.spans, window.strides, strict=True
    ):
        # A last window may reach beyond the padding, but must start within the image.
        extra = -(length + before + after - span) % stride * ceil_mode
        padding.append((before, after + extra * (after + extra < span)))

    def reduced(x: Any, pairs: Any) -> Any:
        sizes, strides, gaps = ((1, *n, 1) for n in (window.shape, window.strides, window.dilation))
        start, combine = (-np.inf, lax.max) if is_max else (0.0, lax.add)
        pairs = [(0, 0), *pairs, (0, 0)]
        return lax.reduce_window(x, start, combine, sizes, strides, pairs, window_dilation=gaps)

    y = channels_last(lambda x: reduced(x, padding), x)
    if is_max:
        return y
    ones = window.pad(jnp.ones((1, *x.shape[2:], 1), x.dtype), count_include_pad)
    beyond = [(0, new[1] - old[1]) for new, old in zip(padding, window.padding, strict=True)]
    return divide(y, jnp.moveaxis(reduced(ones, beyond), -1, 1))


def _per_channel(vector: Any, x: Any) -> Any:
    return vector.reshape(1, -1, *[1] * (x.ndim - 2))


def _batch_norm(
    xp: Any, x: Any, *vectors: Any, epsilon: float = 1e-5, momentum: float = 0, **modes: int
) -> Any:
    if modes.get("training_mode") or not modes.get("spatial", 1):
        raise ValueError(f"there is no support for {modes}")
    scale, bias, mean, variance = (_per_channel(vector, x) for vector in vectors)
    gain = scale / xp.sqrt(variance + epsilon)
    return x * gain + (bias - mean * gain)


def _reshape(xp: Any, x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    lengths = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(_listed(shape))]
    return x.reshape(lengths)


def _flatten(xp: Any, x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _slice(xp: Any, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else _listed(axes)):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _pad(
    xp: Any, x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Any:
    edges = np.zeros((x.ndim, 2), int)
    edges[slice(None) if axes is None else _listed(axes)] = np.reshape(pads, (2, -1)).T
    if one_of(mode, "mode", ("constant", "reflect", "edge", "wrap")) != "constant":
        return jnp.pad(x, edges, mode)
    value = jnp.asarray(0 if value is None else value, x.dtype).reshape(())
    return lax.pad(x, value, [(before, after, 0) for before, after in edges.tolist()])


def _reduce(
    name: str, xp: Any, x: Any, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    axes = tuple(_listed(() if axes is None else axes)) or (() if noop_with_empty_axes else None)
    return getattr(x, name)(axes, keepdims=bool(keepdims))


def _softmax(function: Any, xp: Any, x: Any, *, axis: int = -1, flattens: bool = False) -> Any:
    return function(_flatten(xp, x, axis=axis)).reshape(x.shape) if flattens else function(x, axis)


def _clip(xp: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _of_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda xp, *inputs: function(*inputs)


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *inputs: getattr(xp, name)(*inputs)


def _over_all(name: str) -> Callable[..., Any]:
    return lambda xp, *inputs: functools.reduce(getattr(xp, name), inputs)


def _cast(xp: Any, x: Any, *, to: int, saturate: int = 1) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    return x.astype(dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))


# These only move or pick elements, so they may come before a rounding as well as after it.
MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda xp, x: x,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Transpose": lambda xp, x, perm=None: x.transpose(perm),
    "Squeeze": lambda xp, x, axes=None: x.squeeze(None if axes is None else tuple(_listed(axes))),
    "Unsqueeze": lambda xp, x, axes: xp.expand_dims(x, tuple(_listed(axes))),
    "MaxPool": functools.partial(_pool, True),
}
_COMPARISONS = {"Equal": "eq", "Greater": "gt", "Less": "lt"}
_COMPARISONS |= {"GreaterOrEqual": "ge", "LessOrEqual": "le", "And": "and_", "Or": "or_"}
_UNARY = ("Abs", "Ceil", "Exp", "Floor", "Log", "Reciprocal", "Round", "Sign", "Sqrt", "Tanh")
OPERATORS: dict[str, Callable[..., Any]] = MOVES | {
    **{n: _of_arrays(getattr(operator, n.lower())) for n in ("Add", "Sub", "Mul", "Neg")},
    **{name: _of_arrays(getattr(operator, own)) for name, own in _COMPARISONS.items()},
    **{name: _named(name.lower()) for name in (*_UNARY, "IsNaN", "Where")},
    **{f"Reduce{n}": functools.partial(_reduce, n.lower()) for n in ("Mean", "Sum", "Max", "Min")},
    "Not": _named("logical_not"),
    "Min": _over_all("minimum"),
    "Max": _over_all("maximum"),
    "Sum": _over_all("add"),
    "Div": divided,
    "Pow": lambda xp, x, y: x ** y.astype(x.dtype),
    "Relu": lambda xp, x: xp.maximum(x, 0),
    "LeakyRelu": lambda xp, x, alpha=0.01: xp.where(x >= 0, x, alpha * x),
    "PRelu": lambda xp, x, slope: xp.where(x >= 0, x, slope * x),
    "Sigmoid": _of_arrays(jax.nn.sigmoid),
    "HardSigmoid": lambda xp, x, alpha=0.2, beta=0.5: xp.clip(alpha * x + beta, 0, 1),
    "HardSwish": _of_arrays(jax.nn.hard_swish),
    "Erf": _of_arrays(lax.erf),
    "Softmax": functools.partial(_softmax, jax.nn.softmax),
    "LogSoftmax": functools.partial(_softmax, jax.nn.log_softmax),
    "Clip": _clip,
    "Cast": _cast,
    "Shape": lambda xp, x, start=0, end=None: np.array(x.shape[start:end]),
    "Gather": lambda xp, x, indices, axis=0: xp.take(x, indices, axis),
    "Concat": lambda xp, *inputs, axis: xp.concatenate(inputs, axis),
    "Expand": lambda xp, x, shape: jnp.broadcast_to(
        x, np.broadcast_shapes(x.shape, _listed(shape))
    ),
    "Slice": _slice,
    "Pad": _pad,
    "BatchNormalization": _batch_norm,
    "AveragePool": functools.partial(_pool, False),
    "GlobalAveragePool": lambda xp, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda xp, x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
}
QUANTIZERS: dict[str, Callable[..., Any]] = {
    "Quant": _quant,
    "BipolarQuant": lambda xp, x, scale, *, grid: grid.levels(xp, x) * scale,
    "Trunc": _trunc,
}


def run(name: str, inputs: Sequence[Any], attributes: Any) -> Any:
    return call((OPERATORS | QUANTIZERS)[name], inputs, attributes)


def call(function: Callable[..., Any], inputs: Sequence[Any], attributes: Any) -> Any:
    xp = jnp if any(isinstance(x, jax.Array) for x in inputs) else np
    with jax.numpy_rank_promotion("allow"), np.errstate(all="ignore"):
        return function(xp, *inputs, **dict(attributes))

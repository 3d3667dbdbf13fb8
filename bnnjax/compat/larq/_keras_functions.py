"""What a Keras file may name that has no weights: activations, quantizers and TensorFlow ops.

A name is only ever looked up in the tables here.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bnnjax import ops, quant
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.quant._training import filter_magnitude


class Unsupported(ValueError):
    """The file is sound, but uses something that has no counterpart here."""


@dataclass(frozen=True, init=False)
class Op:
    """A function with its trailing arguments. Unlike a partial, it compares by value."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "arguments", hashable(arguments))

    def __call__(self, x: Any) -> Any:
        return self.function(x, *self.arguments)


def hashable(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError(f"expected a number or a list, got {value}")
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class SharedScaleSign:
    """`MagnitudeAwareSign` in which output channels `period` apart share one scale."""

    period: int
    clip_value: float | None

    def __call__(self, x: jax.Array) -> jax.Array:
        sign = quant.MagnitudeAwareSign(self.clip_value)
        return sign(x.reshape(-1, self.period)).reshape(x.shape)

    def encode(
        self, x: jax.Array, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        scale = filter_magnitude(x.reshape(-1, self.period)).astype(jnp.float32)
        scale = jnp.tile(scale, (*[1] * (x.ndim - 1), x.shape[-1] // self.period))
        return unchecked_quantized(ops.binarize(x, axis, implementation), scale)


@dataclass(frozen=True)
class UnclippedSign(SharedScaleSign):
    """Larq Zoo's `magnitude_aware_sign_unclipped`: one scale in all, and a slope of 1."""

    period: int = 1
    clip_value: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        constant = jax.lax.stop_gradient(x)
        return super().__call__(constant) + (x - constant)


@dataclass(frozen=True)
class ClippedXnorSign:
    """Larq Zoo's `xnor_weight_scale`."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return quant.XnorSign()(clip(x, -1, 1))

    def encode(
        self, x: jax.Array, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        return quant.XnorSign().encode(clip(x, -1, 1), axis, implementation)


class AsTrained(quant.DoReFa):
    """Larq also trains kernels with the levels for activations, which our own layers refuse."""


def for_depthwise(quantizer: Any, multiplier: int) -> Any:
    """Larq's depthwise kernel is [H, W, C, M], so a scale per last index spans all channels."""
    if isinstance(quantizer, ClippedXnorSign):
        raise Unsupported("xnor_weight_scale on a depthwise kernel")
    if isinstance(quantizer, quant.MagnitudeAwareSign):
        return SharedScaleSign(multiplier, quantizer.clip_value)
    return quantizer


def for_padding(quantizer: Any, pad_value: float) -> Any:
    """Larq pads with any value. If the quantizer's code cannot hold it, the input stays float."""
    if pad_value and isinstance(quantizer, quant.Quantizer):
        codes = jax.eval_shape(lambda: quantizer.encode(jnp.zeros(1), -1))
        if isinstance(codes, PackedArray) and not checked_code(codes, "x").holds(pad_value):
            return Op(quantizer)
    return quantizer


def identity(x: jax.Array) -> jax.Array:
    return x


def clip(x: jax.Array, clip_value_min: float, clip_value_max: float) -> jax.Array:
    """As in TensorFlow, the slope is 1 on the edges too. `jnp.clip` has a slope of 1/2 there."""
    return jnp.where(
        x < clip_value_min, clip_value_min, jnp.where(x > clip_value_max, clip_value_max, x)
    )


def relu(x: jax.Array, highest: float | None, slope: float, threshold: float) -> jax.Array:
    below = slope * (x - threshold) if slope else 0
    return jnp.where(x > threshold, x if highest is None else jnp.minimum(x, highest), below)


def _dorefa(k_bit: int = 2, mode: str = "activations") -> Any:
    quantizer = quant.DoReFa(k_bit, mode)
    return quantizer if k_bit <= 8 else Op(quantizer)  # too wide to pack, so without `encode`


# By Larq's class names and aliases, in lower case and without underscores.
_QUANTIZERS: dict[str, Callable[..., Any]] = {
    "stesign": quant.SteSign,
    "approxsign": quant.ApproxSign,
    "swishsign": quant.SwishSign,
    "steheaviside": quant.SteHeaviside,
    "stetern": quant.SteTern,
    "magnitudeawaresign": quant.MagnitudeAwareSign,
    "dorefa": _dorefa,
    "dorefaquantizer": _dorefa,
    "noop": lambda precision=None: None,
    "noopquantizer": lambda precision=None: None,
    "xnorweightscale": ClippedXnorSign,
    "magnitudeawaresignunclipped": UnclippedSign,
}

_ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "linear": identity,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": Op(jax.nn.leaky_relu, 0.2),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": Op(jax.nn.gelu, False),
    "swish": jax.nn.silu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": lambda x: clip(0.2 * x + 0.5, 0, 1),
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "exponential": jnp.exp,
    "softmax": jax.nn.softmax,
    "softmax_v2": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "log_softmax_v2": jax.nn.log_softmax,
    "hard_tanh": Op(clip, -1, 1),
    "leaky_tanh": lambda x: clip(x, -1, 1) + 0.2 * (x - clip(x, -1, 1)),
    "clip_by_value_activation": Op(clip, 0, 1),
}


def named(spec: Any) -> tuple[str, dict[str, Any]]:
    """The name and the arguments of an object, in any of the ways that Keras has written one."""
    if isinstance(spec, dict) and spec["class_name"] == "function":
        spec = spec["config"]
    name, config = (spec, {}) if isinstance(spec, str) else (spec["class_name"], spec["config"])
    if not isinstance(name, str) or name == "__lambda__":
        raise Unsupported("a Python lambda, which is code")
    return name.rpartition(">")[2], config


def is_quantizer(name: str) -> bool:
    return name.replace("_", "").lower() in _QUANTIZERS


def quantizer(spec: Any) -> Any:
    if spec is None:
        return None
    name, config = named(spec)
    if name in _ACTIVATIONS:  # Larq takes any function as a quantizer
        return _ACTIVATIONS[name]
    if not is_quantizer(name):
        raise Unsupported(f"the activation or quantizer {name!r}")
    of_layers = ("name", "trainable", "dtype", "metrics", "batch_input_shape")
    arguments = {key: value for key, value in config.items() if key not in of_layers}
    return _QUANTIZERS[name.replace("_", "").lower()](**arguments)


def _binary(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, y: function(jnp.asarray(x), jnp.asarray(y))


def _reduction(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims=keepdims)


def _pad(x: jax.Array, paddings: Any, mode: str = "CONSTANT", constant_values: float = 0) -> Any:
    if mode.upper() == "CONSTANT":
        return jnp.pad(x, paddings, constant_values=constant_values)
    return jnp.pad(x, paddings, {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}[mode.upper()])


def _cast(x: jax.Array, dtype: str) -> jax.Array:
    if "float" not in dtype:
        raise Unsupported(f"a cast to {dtype}")
    return x.astype(jnp.float32)


def _split(x: jax.Array, num_or_size_splits: int, axis: int = 0, num: Any = None) -> Any:
    if not isinstance(num_or_size_splits, int):
        raise Unsupported("a split into unequal parts")
    return tuple(jnp.split(x, num_or_size_splits, axis))


# By the last part of a TensorFlow function's name, or by its op's name in lower case.
TF_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_ACTIVATIONS,
    **dict.fromkeys(("add", "addv2"), _binary(operator.add)),
    **dict.fromkeys(("subtract", "sub"), _binary(operator.sub)),
    **dict.fromkeys(("multiply", "mul"), _binary(operator.mul)),
    **dict.fromkeys(("truediv", "divide", "realdiv"), _binary(operator.truediv)),
    "pow": _binary(operator.pow),
    "maximum": _binary(jnp.maximum),
    "minimum": _binary(jnp.minimum),
    "add_n": lambda inputs: functools.reduce(operator.add, inputs),
    "negative": jnp.negative,
    "abs": jnp.abs,
    "exp": jnp.exp,
    "square": jnp.square,
    "sqrt": jnp.sqrt,
    "identity": identity,
    "stop_gradient": jax.lax.stop_gradient,
    "cast": _cast,
    "clip_by_value": clip,
    "leaky_relu": lambda x, alpha=0.2: jax.nn.leaky_relu(x, alpha),
    "gelu": lambda x, approximate=False: jax.nn.gelu(x, approximate),
    "softmax": lambda x, axis=None: jax.nn.softmax(x, -1 if axis is None else axis),
    "reduce_mean": _reduction(jnp.mean),
    "reduce_sum": _reduction(jnp.sum),
    "reduce_max": _reduction(jnp.max),
    "reduce_min": _reduction(jnp.min),
    "concat": jnp.concatenate,
    "split": _split,
    "reshape": jnp.reshape,
    "transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "expand_dims": jnp.expand_dims,
    "squeeze": jnp.squeeze,
    "pad": _pad,
    "getitem": lambda x, slice_spec: x[slice_spec],
}

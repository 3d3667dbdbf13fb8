"""Builds each Keras layer as a chain of NNX modules and plain functions."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax._core import _inputs
from bnnjax.compat.larq import _keras_functions as functions
from bnnjax.compat.larq import _keras_stateless as stateless
from bnnjax.compat.larq._hdf5 import Weights
from bnnjax.compat.larq._keras_functions import Op, Unsupported
from bnnjax.models._parts import fix

Chain = list[Callable[..., Any]]

_LONGEST_WINDOW = 2**16


class Layer(NamedTuple):
    kind: str  # the class name without "Quant" in front and "1D" to "3D" inside
    rank: int  # the spatial axes, for a class name that gives them
    config: dict[str, Any]
    weights: Weights
    rngs: nnx.Rngs

    def weight(self, name: str, *shape: int | None) -> np.ndarray:
        """`shape`, if given, is checked. None in it allows any length."""
        found = [array for key, array in self.weights.items() if weight_kind(key) == name]
        if len(found) != 1:
            raise ValueError(f"expected one weight {name!r} among {list(self.weights)}")
        (array,) = found
        if shape and (
            array.ndim != len(shape)
            or any(own not in (None, n) for own, n in zip(shape, array.shape, strict=True))
        ):
            raise ValueError(f"its {name} has shape {array.shape}, but its config says {shape}")
        return array

    def sizes(self, key: str) -> tuple[int, ...]:
        sizes = _inputs.per_axis(self.config.get(key, 1), key, self.rank)
        if max(sizes) > _LONGEST_WINDOW:
            raise ValueError(f"{key}={sizes} is absurdly large")
        return sizes

    def quantizer(self, key: str, kernel: np.ndarray | None = None) -> Any:
        quantizer = functions.quantizer(self.config.get(key))
        # Bop trains binary weights with a NoOp or no quantizer. This packs them, with a slope of 1.
        is_larq_kernel = key in self.config and kernel is not None
        if is_larq_kernel and quantizer is None and (abs(kernel) == 1).all():  # type: ignore[arg-type]
            return quant.SteSign(clip_value=None)
        if kernel is not None and getattr(quantizer, "mode", None) == "activations":
            return functions.AsTrained(quantizer.k_bit, quantizer.mode)
        return quantizer


def weight_kind(name: str) -> str:
    """`"kernel"` for `"dense/kernel:0"`."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2])


def is_supported(class_name: str) -> bool:
    return _parse(class_name)[0] in _BUILDERS or functions.is_quantizer(class_name)


def build(class_name: str, config: dict[str, Any], weights: Weights, rngs: nnx.Rngs) -> Chain:
    if functions.is_quantizer(class_name):
        return [
            functions.quantizer({"class_name": class_name, "config": config}) or functions.identity
        ]
    kind, rank = _parse(class_name)
    if config.get("data_format") == "channels_first":
        raise Unsupported("data_format='channels_first'")
    chain = _BUILDERS[kind](Layer(kind, rank, config, weights, rngs))
    if not config.get("trainable", True):
        for module in chain:
            if isinstance(module, nnx.Module):
                fix(module)
    if (activation := config.get("activation")) not in (None, "linear"):
        name, arguments = functions.named(activation)
        is_layer = name in ("ReLU", "LeakyReLU", "ELU", "Softmax", "ThresholdedReLU")
        chain += build(name, arguments, {}, rngs) if is_layer else [functions.quantizer(activation)]
    return [link for link in chain if link is not None]


def _parse(class_name: str) -> tuple[str, int]:
    rank = re.search(r"([123])D", class_name)
    return re.sub(r"^Quant|[123]D", "", class_name), int(rank[1]) if rank else 0


def _parameters(layer: Layer, kernel: np.ndarray, use_bias: bool = True) -> dict[str, Any]:
    use_bias = use_bias and bool(layer.config["use_bias"])
    return {
        "use_bias": use_bias,
        "kernel_init": lambda *_: jnp.asarray(kernel),
        "bias_init": lambda _, shape, dtype: jnp.asarray(layer.weight("bias", *shape)),
        "rngs": layer.rngs,
    }


def _dense(layer: Layer) -> Chain:
    kernel = layer.weight("kernel", None, layer.config["units"])
    return [
        layers.Linear(
            *kernel.shape,
            input_quantizer=layer.quantizer("input_quantizer"),
            kernel_quantizer=layer.quantizer("kernel_quantizer", kernel),
            **_parameters(layer, kernel),
        )
    ]


def _sliding(layer: Layer, kernel: np.ndarray, groups: int, quantizer: Any, use_bias: bool) -> Any:
    padding = layer.config["padding"]
    pad_value = float(layer.config.get("pad_values", 0)) if padding == "same" else 0
    return layers.Conv(
        kernel.shape[-2] * groups,
        kernel.shape[-1],
        kernel.shape[:-2],
        layer.sizes("strides"),
        padding=padding,
        pad_value=pad_value,
        kernel_dilation=layer.sizes("dilation_rate"),
        feature_group_count=groups,
        input_quantizer=functions.for_padding(layer.quantizer("input_quantizer"), pad_value),
        kernel_quantizer=quantizer,
        **_parameters(layer, kernel, use_bias),
    )


def _conv(layer: Layer) -> Chain:
    kernel = layer.weight("kernel", *layer.sizes("kernel_size"), None, layer.config["filters"])
    groups = _inputs.as_int(layer.config.get("groups", 1), "groups", minimum=1)
    return [_sliding(layer, kernel, groups, layer.quantizer("kernel_quantizer", kernel), True)]


def _depthwise(layer: Layer, use_bias: bool = True) -> Chain:
    window, multiplier = layer.sizes("kernel_size"), layer.config["depth_multiplier"]
    kernel = layer.weight("depthwise_kernel", *window, None, multiplier)
    quantizer = functions.for_depthwise(layer.quantizer("depthwise_quantizer", kernel), multiplier)
    return [_sliding(layer, kernel.reshape(*window, 1, -1), kernel.shape[-2], quantizer, use_bias)]


def _separable(layer: Layer) -> Chain:
    kernel = layer.weight("pointwise_kernel", *[1] * layer.rank, None, layer.config["filters"])
    pointwise = layers.Conv(
        kernel.shape[-2],
        kernel.shape[-1],
        kernel.shape[:-2],
        input_quantizer=None,
        kernel_quantizer=layer.quantizer("pointwise_quantizer", kernel),
        **_parameters(layer, kernel),
    )
    return [*_depthwise(layer, use_bias=False), pointwise]


def _transposed(layer: Layer) -> Chain:
    """A plain convolution with the mirrored kernel, over the input spread out with zeros."""
    window, strides = layer.sizes("kernel_size"), layer.sizes("strides")
    kernel = layer.weight("kernel", *window, layer.config["filters"], None)
    quantizer = layer.quantizer("kernel_quantizer", kernel)
    if layer.config.get("output_padding") is not None or max(layer.sizes("dilation_rate")) > 1:
        raise Unsupported("output_padding or dilation_rate in a transposed convolution")
    if isinstance(quantizer, quant.MagnitudeAwareSign | functions.ClippedXnorSign):
        raise Unsupported("a scale per input channel in a transposed convolution")
    padding = []
    for length, stride in zip(window, strides, strict=True):
        cut = max(length - stride, 0) if layer.config["padding"] == "same" else 0
        padding.append((length - 1 - cut // 2, max(length, stride) - 1 - (cut - cut // 2)))
    kernel = np.flip(kernel, tuple(range(layer.rank))).swapaxes(-1, -2)
    conv = layers.Conv(
        kernel.shape[-2],
        kernel.shape[-1],
        window,
        padding=padding,
        input_quantizer=None,
        kernel_quantizer=quantizer,
        **_parameters(layer, kernel),
    )
    return [layer.quantizer("input_quantizer"), Op(stateless.spread, strides), conv]


class FixedBatchNorm(nnx.BatchNorm):
    """Keras keeps a BatchNorm that is not trainable on its running statistics."""

    def __call__(self, x: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return super().__call__(x, use_running_average=True)


def _normalization(layer: Layer) -> Chain:
    config = layer.config
    axis, *others = config["axis"] if isinstance(config["axis"], list) else [config["axis"]]
    if others:
        raise Unsupported("normalization over several axes")
    options = {
        "epsilon": float(config["epsilon"]),
        "use_scale": bool(config["scale"]),
        "use_bias": bool(config["center"]),
        "scale_init": lambda _, shape, dtype: jnp.asarray(layer.weight("gamma", *shape)),
        "bias_init": lambda _, shape, dtype: jnp.asarray(layer.weight("beta", *shape)),
        "rngs": layer.rngs,
    }
    axis = _inputs.as_int(axis, "axis")
    if layer.kind == "LayerNormalization":
        features = max((array.size for array in layer.weights.values()), default=0)
        axes = {"reduction_axes": axis, "feature_axes": axis, "use_fast_variance": False}
        return [nnx.LayerNorm(features, **axes, **options)]  # type: ignore[arg-type]
    mean = layer.weight("moving_mean", None)
    kind = nnx.BatchNorm if config.get("trainable", True) else FixedBatchNorm
    norm = kind(len(mean), axis=axis, momentum=float(config["momentum"]), **options)  # type: ignore[arg-type]
    norm.mean.set_value(jnp.asarray(mean))
    norm.var.set_value(jnp.asarray(layer.weight("moving_variance", len(mean))))
    return [norm]


class PReLU(nnx.Module):
    def __init__(self, alpha: np.ndarray) -> None:
        self.alpha = nnx.Param(jnp.asarray(alpha))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(x >= 0, x, self.alpha[...] * x)


def _standardization(layer: Layer) -> Chain:
    config = layer.config
    if config.get("invert"):
        raise Unsupported("invert=True")
    mean, variance = (
        layer.weight(key) if config.get(key) is None else np.float32(config[key])
        for key in ("mean", "variance")
    )
    return [Op(stateless.standardize, mean.tolist(), variance.tolist(), config["axis"] or ())]


def _dropout(layer: Layer) -> Chain:
    noise = layer.config.get("noise_shape") or ()
    shared = (*range(1, layer.rank + 1), *(i for i, length in enumerate(noise) if length == 1))
    return [nnx.Dropout(float(layer.config["rate"]), broadcast_dims=shared, rngs=layer.rngs)]


def _pooling(layer: Layer) -> Chain:
    pool = nnx.max_pool if layer.kind == "MaxPooling" else stateless.average_pool
    padding = {"same": "SAME", "valid": "VALID"}[layer.config["padding"]]
    return [Op(pool, layer.sizes("pool_size"), layer.sizes("strides"), padding)]


def _global_pooling(layer: Layer) -> Chain:
    reduce = jnp.max if layer.kind == "GlobalMaxPooling" else jnp.mean
    return [Op(stateless.reduce_image, reduce, layer.config.get("keepdims", False))]


def _edges(layer: Layer) -> Chain:
    sign, key = (1, "padding") if layer.kind == "ZeroPadding" else (-1, "cropping")
    edges = np.array(layer.config[key], np.int64).reshape(layer.rank, 2)
    if edges.min() < 0 or edges.max() > _LONGEST_WINDOW:
        raise ValueError(f"{key}={layer.config[key]} is negative or absurdly large")
    return [Op(stateless.pad_image, (sign * edges).tolist())]


def _upsampling(layer: Layer) -> Chain:
    method = layer.config.get("interpolation", "nearest")
    if method not in ("nearest", "bilinear"):
        raise Unsupported(f"interpolation={method!r}")
    return [Op(stateless.upsample, layer.sizes("size"), method)]


def _op(function: Callable[..., Any], *keys: str) -> Callable[[Layer], Chain]:
    """A layer that is `function` of its input and these entries of its config."""
    return lambda layer: [Op(function, *(layer.config[key] for key in keys))]


def _merging(function: Callable[..., jax.Array]) -> Callable[[Layer], Chain]:
    return lambda layer: [Op(stateless.merge, function)]


# These act only in training, or only on the loss.
_NOISE = ("GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization")
_AUGMENTATIONS = ("Flip", "Rotation", "Translation", "Zoom", "Contrast", "Brightness")

_BUILDERS: dict[str, Callable[[Layer], Chain]] = {
    "Dense": _dense,
    "Conv": _conv,
    "DepthwiseConv": _depthwise,
    "SeparableConv": _separable,
    "ConvTranspose": _transposed,
    "BatchNormalization": _normalization,
    "BatchNormalizationV1": _normalization,
    "SyncBatchNormalization": _normalization,
    "LayerNormalization": _normalization,
    "Normalization": _standardization,
    "Rescaling": _op(stateless.rescale, "scale", "offset"),
    "Dropout": _dropout,
    "SpatialDropout": _dropout,
    "MaxPooling": _pooling,
    "AveragePooling": _pooling,
    "GlobalMaxPooling": _global_pooling,
    "GlobalAveragePooling": _global_pooling,
    "ZeroPadding": _edges,
    "Cropping": _edges,
    "UpSampling": _upsampling,
    "Flatten": lambda layer: [Op(stateless.reshape, [-1])],
    "Reshape": _op(stateless.reshape, "target_shape"),
    "Permute": lambda layer: [Op(jnp.transpose, [0, *layer.config["dims"]])],
    "ReLU": _op(functions.relu, "max_value", "negative_slope", "threshold"),
    "ThresholdedReLU": lambda layer: [Op(functions.relu, None, 0, layer.config["theta"])],
    "LeakyReLU": _op(jax.nn.leaky_relu, "alpha"),
    "ELU": _op(jax.nn.elu, "alpha"),
    "Softmax": _op(jax.nn.softmax, "axis"),
    "PReLU": lambda layer: [PReLU(layer.weight("alpha"))],
    "Add": _merging(operator.add),
    "Subtract": _merging(operator.sub),
    "Multiply": _merging(operator.mul),
    "Maximum": _merging(jnp.maximum),
    "Minimum": _merging(jnp.minimum),
    "Average": _op(stateless.average),
    "Concatenate": _op(jnp.concatenate, "axis"),
    **dict.fromkeys(("InputLayer", "Activation", "Identity", "Layer", *_NOISE), lambda layer: []),
    **dict.fromkeys((f"Random{name}" for name in _AUGMENTATIONS), lambda layer: []),
}

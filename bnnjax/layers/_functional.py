"""Quantized dense and convolution layers as functions, for the NNX and linen shells."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._problem import FloatConv
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _quantizers, _transposed
from bnnjax.layers._product import Parameters, multiply, resharded
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._conv import one_pad_value
from bnnjax.ops._float_products import FloatConvTranspose, FloatDot, add_bias

_COPYING_PADDINGS = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


class Layer(Protocol):
    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    dtype: Dtype | None
    precision: Any
    implementation: Implementation | None


class ConvLayer(Layer, Protocol):
    strides: Any
    padding: Padding
    kernel_dilation: Any
    feature_group_count: int
    pad_value: float


def check(layer: Layer) -> None:
    _backends.check_name(layer.implementation)
    for name in _quantizers.NAMES:
        _quantizers.check(name, getattr(layer, name))


def kernel_shape(window: Any, in_features: Any, out_features: Any, groups: Any) -> tuple[int, ...]:
    """The shape of a convolution's kernel. As in Flax, an int for `window` means one axis."""
    rank = len(window) if _inputs.is_sequence(window) else 1
    if not 1 <= rank <= 3:
        raise ValueError(f"kernel_size must have 1 to 3 spatial axes, got {window!r}.")
    groups = _inputs.as_int(groups, "feature_group_count", minimum=1)
    if in_features % groups or out_features % groups:
        raise ValueError(
            f"feature_group_count={groups} must divide both the {in_features} input features and "
            f"the {out_features} output features."
        )
    return (*_inputs.per_axis(window, "kernel_size", rank), in_features // groups, out_features)


def window_of(
    image: tuple[int, ...], shape: tuple[int, ...], strides: Any, padding: Padding, dilation: Any
) -> Window:
    """`Window.over` for Flax's arguments, which allow None, "CIRCULAR" and "REFLECT" as well."""
    dilation = _inputs.per_axis(1 if dilation is None else dilation, "kernel_dilation", len(shape))
    if _copying_mode(padding):
        padding = Window.over(image, shape, 1, "SAME", dilation).padding
    return Window.over(image, shape, 1 if strides is None else strides, padding, dilation)


def as_input(x: _inputs.ArrayLike, item_rank: int) -> jax.Array:
    array = _inputs.as_array(x, "inputs")
    if array.ndim < item_rank:
        spatial = f"{item_rank - 1} spatial axes, " if item_rank > 1 else ""
        raise ValueError(f"inputs must be [*batch, {spatial}features], got shape {array.shape}.")
    return jnp.asarray(array)


def dense(
    layer: Layer, inputs: _inputs.ArrayLike, parameters: Parameters, out_sharding: Any = None
) -> jax.Array:
    x = as_input(inputs, 1)
    _check_shapes(x, parameters.kernel, rank=2, groups=1)
    return multiply(FloatDot(layer.precision, out_sharding), x, parameters)


def conv(
    layer: ConvLayer,
    rank: int,
    inputs: _inputs.ArrayLike,
    parameters: Parameters,
    out_sharding: Any = None,
) -> jax.Array:
    """`rank` counts the spatial axes. As in Flax, there may be any number of batch axes."""
    batch, x = _images(layer, rank, inputs, parameters.kernel)
    taps = parameters.kernel.shape[:-2]
    window = window_of(x.shape[1:-1], taps, layer.strides, layer.padding, layer.kernel_dilation)
    if mode := _copying_mode(layer.padding):
        x = jnp.pad(x, [(0, 0), *window.padding, (0, 0)], mode)
        window = window.without_padding()
    groups, pad_value = layer.feature_group_count, one_pad_value(layer.pad_value)
    # The default is read now, because its context may have ended when the call is lowered.
    precision = jax.default_matmul_precision.value if layer.precision is None else layer.precision
    y = multiply(FloatConv(window, groups, pad_value, precision), x, parameters)
    return resharded(y, out_sharding).reshape(*batch, *y.shape[1:])


def conv_transpose(
    layer: Any, rank: int, inputs: _inputs.ArrayLike, parameters: Parameters
) -> jax.Array:
    batch, x = _images(layer, rank, inputs, parameters.kernel)
    taps = parameters.kernel.shape[:-2]
    window = _transposed.window_of(taps, layer.strides, layer.padding, layer.kernel_dilation)
    product = FloatConvTranspose(window, layer.precision)
    if not _copying_mode(layer.padding):
        y = multiply(product, x, parameters)
    else:  # several results are added for each pixel, so the bias comes afterwards
        y = multiply(product, x, parameters._replace(bias=None))
        periods = np.multiply(x.shape[1:-1], window.strides).tolist()
        y = _transposed.wrapped(y, periods, odd_one_first=not layer.transpose_kernel)
        y = y if parameters.bias is None else add_bias(y, parameters.bias.astype(y.dtype))
    return y.reshape(*batch, *y.shape[1:])


def _images(
    layer: ConvLayer, rank: int, inputs: _inputs.ArrayLike, kernel: Any
) -> tuple[tuple[int, ...], jax.Array]:
    """The input's batch axes, and the input with exactly one."""
    x = as_input(inputs, rank + 1)
    _check_shapes(x, kernel, rank + 2, layer.feature_group_count)
    batch = x.shape[: -rank - 1]
    return batch, lax.collapse(x, 0, len(batch)) if batch else x[None]


def _copying_mode(padding: Padding) -> str | None:
    return _COPYING_PADDINGS.get(padding.upper()) if isinstance(padding, str) else None


def check_rank(kernel: Any, rank: int) -> None:
    if len(kernel.shape) != rank:
        raise ValueError(
            f"This layer's kernel needs {rank} axes, but has shape {kernel.shape}. Call a stack of "
            "layers under scan or vmap."
        )


def _check_shapes(x: jax.Array, kernel: Any, rank: int, groups: int) -> None:
    check_rank(kernel, rank)
    if x.shape[-1] != groups * kernel.shape[-2]:
        raise ValueError(
            f"This layer takes {groups * kernel.shape[-2]} features on the last axis of inputs, "
            f"got shape {x.shape}."
        )

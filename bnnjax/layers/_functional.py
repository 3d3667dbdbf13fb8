"""Quantized dense and convolution layers as functions, for the NNX and linen shells."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._code import code_of
from bnnjax._core._problem import FloatConv
from bnnjax._core._stages import BoundStage, Scale
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch import _backends, _primitives
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _extras, _quantizers, _transposed
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._binarize import refuse_unsigned
from bnnjax.ops._conv import one_pad_value, staged_conv
from bnnjax.ops._derivative import with_derivative, without_derivative
from bnnjax.ops._float_products import (
    FloatConvTranspose,
    FloatDot,
    FloatProduct,
    add_bias,
    float_product,
)
from bnnjax.ops._matmul import staged_matmul
from bnnjax.ops._operands import Activations, Weights
from bnnjax.ops._quantized import scales_fit

# A product that is not fully packed runs under a named scope: this, then the reason. `summary`
# reads it, and so can anyone with a profiler.
FLOAT_SCOPE = "in float: "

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


class Parameters(NamedTuple):
    kernel: jax.Array | FrozenKernel  # arranged
    bias: Any
    extras: _extras.Extras


class _Bound(NamedTuple):
    """A layer for one call, whose quantizers hold their extras."""

    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    implementation: Implementation | None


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
    return _apply(layer, FloatDot(layer.precision, out_sharding), x, parameters)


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
    y = _apply(layer, FloatConv(window, groups, pad_value, precision), x, parameters)
    return resharded(y, out_sharding).reshape(*batch, *y.shape[1:])


def conv_transpose(
    layer: Any, rank: int, inputs: _inputs.ArrayLike, parameters: Parameters
) -> jax.Array:
    batch, x = _images(layer, rank, inputs, parameters.kernel)
    taps = parameters.kernel.shape[:-2]
    window = _transposed.window_of(taps, layer.strides, layer.padding, layer.kernel_dilation)
    product = FloatConvTranspose(window, layer.precision)
    if not _copying_mode(layer.padding):
        y = _apply(layer, product, x, parameters)
    else:  # several results are added for each pixel, so the bias comes afterwards
        y = _apply(layer, product, x, parameters._replace(bias=None))
        periods = np.multiply(x.shape[1:-1], window.strides).tolist()
        y = _transposed.wrapped(y, periods, odd_one_first=not layer.transpose_kernel)
        y = y if parameters.bias is None else add_bias(y, parameters.bias.astype(y.dtype))
    return y.reshape(*batch, *y.shape[1:])


def _images(
    layer: ConvLayer, rank: int, inputs: _inputs.ArrayLike, kernel: jax.Array | FrozenKernel
) -> tuple[tuple[int, ...], jax.Array]:
    """The input's batch axes, and the input with exactly one."""
    x = as_input(inputs, rank + 1)
    _check_shapes(x, kernel, rank + 2, layer.feature_group_count)
    batch = x.shape[: -rank - 1]
    return batch, lax.collapse(x, 0, len(batch)) if batch else x[None]


def _apply(own: Layer, product: FloatProduct, x: jax.Array, parameters: Parameters) -> jax.Array:
    kernel, bias, extras = parameters
    dtype = _result_dtype(own, x, kernel, bias)
    bias = None if bias is None else jnp.asarray(bias, dtype)
    if _extras.PROBE in extras:
        zero = _extras.report(extras[_extras.PROBE], product, x).astype(dtype)
        y = float_product(product, x.astype(dtype), jnp.asarray(kernel, dtype))
        return add_bias(y, bias) + zero
    if _quantizers.name_of(own.input_quantizer) == "sign":
        refuse_unsigned(x, "inputs")

    x, kernel = (
        _extras.whole_along(*each, own.kernel_quantizer) for each in ((-1, x), (-2, kernel))
    )
    is_frozen, rank = isinstance(kernel, FrozenKernel), kernel.ndim
    extras = without_derivative(extras) if is_frozen else extras
    layer = _Bound(
        _extras.for_inputs(own.input_quantizer, extras, rank - 1),
        own.kernel_quantizer
        if is_frozen
        else _extras.for_kernel(own.kernel_quantizer, extras, rank),
        own.implementation,
    )
    if isinstance(kernel, FrozenKernel):
        return _apply_frozen(layer, product, x, kernel, bias, dtype)

    # Each quantizer is called once, as the formula says. Its codes stand in for its values unless
    # that call changed its state, because the codes would then be those of the next call.
    kernel, implementation = jnp.asarray(kernel), layer.implementation
    real_x, x_is_steady = _quantizers.call(layer.input_quantizer, _real(x))
    real_kernel, kernel_is_steady = _quantizers.call(layer.kernel_quantizer, kernel)
    real_x, real_kernel = real_x.astype(dtype), real_kernel.astype(dtype)
    quantizer = layer.kernel_quantizer
    codes = (
        _quantizers.encode_kernel(quantizer, kernel, implementation) if kernel_is_steady else None
    )
    if codes is None:
        with jax.named_scope(_why_float("kernel_quantizer", quantizer, kernel_is_steady)):
            return add_bias(_in_float(product, real_x, real_kernel, implementation), bias)
    stage = Scale.of(bias=0.0 if bias is None else lax.stop_gradient(bias), dtype=dtype)
    y, x_codes = _packed(
        layer, product, x, lambda: real_x, codes, stage, implementation, x_is_steady
    )
    return with_derivative(product, implementation, y, real_x, real_kernel, bias, (x_codes, codes))


def _apply_frozen(
    layer: _Bound, product: FloatProduct, x: jax.Array, kernel: FrozenKernel, bias: Any, dtype: Any
) -> jax.Array:
    x, (kernel, bias) = without_derivative(x), without_derivative((kernel, bias))
    implementation = kernel.implementation or layer.implementation
    quantizer, x_is_steady = layer.input_quantizer, True
    if isinstance(quantizer, nnx.Module):
        without_derivative(nnx.state(quantizer, nnx.Param))
        if _quantizers.has_codes(quantizer):
            # Some change their state even in inference mode. A copy tells, and takes the change.
            _, x_is_steady = _quantizers.call(nnx.clone(quantizer), _real(x))
            quantizer = quantizer if x_is_steady else nnx.clone(quantizer)

    def real_x() -> jax.Array:
        return _quantizers.values(quantizer, _real(x)).astype(dtype)

    if (codes := kernel.encoded) is None:
        with jax.named_scope(_why_float("kernel_quantizer", layer.kernel_quantizer)):
            y = _in_float(product, real_x(), kernel.data.astype(dtype), implementation)
            return add_bias(y, bias)
    stage = Scale.of(bias=0.0 if bias is None else bias, dtype=dtype)
    return _packed(layer, product, x, real_x, codes, stage, implementation, x_is_steady)[0]


def _in_float(
    product: FloatProduct, x: jax.Array, kernel: jax.Array, implementation: Implementation | None
) -> jax.Array:
    # On a mesh, XLA's own convolution accepts more shardings than ours do.
    on_mesh = any(not jax.typeof(operand).sharding.mesh.empty for operand in (x, kernel))
    if not isinstance(product, FloatConv) or on_mesh or implementation not in (None, "native"):
        return float_product(product, x, kernel)
    (y,) = _primitives.bind(product, None, {"lhs": x, "rhs": kernel})
    return y


def _packed(
    layer: _Bound,
    product: FloatProduct,
    x: jax.Array,
    real_x: Callable[[], jax.Array],
    kernel: Weights,
    stage: BoundStage,
    implementation: Implementation | None,
    x_is_steady: bool,
) -> tuple[jax.Array, Weights | None]:
    """The product with packed weights, and the input's codes. Without any, it takes `real_x()`."""

    def convolve(x: Activations, kernel: Weights, window: Window, **options: Any) -> jax.Array:
        geometry = {name: getattr(window, name) for name in ("strides", "padding", "dilation")}
        return staged_conv(x, kernel, stage, implementation, **geometry, **options)

    def bias_alone(image: Any) -> jax.Array:
        bias = jnp.asarray(stage.operands["bias"], stage.stage.dtype)
        return jnp.broadcast_to(bias, (len(x), *image, kernel.shape[-1]))

    def run(activations: Activations) -> jax.Array:
        if isinstance(product, FloatDot):
            y = staged_matmul(activations, kernel, stage, implementation)
            return resharded(y, product.out_sharding)
        if isinstance(product, FloatConv):
            options = {"pad_value": product.pad_value, "groups": product.groups}
            return convolve(activations, kernel, product.window, **options)

        assert isinstance(product, FloatConvTranspose)

        def phase(taps: tuple[slice, ...], window: Window) -> jax.Array:
            return convolve(activations, kernel[taps], window)

        return _transposed.by_phases(product.window, x.shape[1:-1], phase, bias_alone)

    quantizer, code = layer.input_quantizer, code_of(x.dtype)
    if quantizer is None and code and code.holds(getattr(product, "pad_value", 0)):
        return run(x), None  # bytes, whose sums are exact
    codes = _quantizers.encode(quantizer, _real(x), -1, implementation) if x_is_steady else None
    if codes is not None and scales_fit(codes, kernel):
        return run(codes), codes
    with jax.named_scope(_why_float("input_quantizer", quantizer, x_is_steady)):
        return run(lax.stop_gradient(real_x())), None


def _real(x: jax.Array) -> jax.Array:
    return x if _inputs.is_float(x) else x.astype(jnp.float32)


def resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def _why_float(name: str, quantizer: AnyQuantizer, is_steady: bool = True) -> str:
    reason = _quantizers.why_no_codes(name, quantizer) if is_steady else f"{name} changes its state"
    return FLOAT_SCOPE + reason


def _result_dtype(layer: Layer, x: jax.Array, kernel: Any, bias: Any) -> np.dtype:
    """Flax's rule: `dtype`, or else what the input and the parameters promote to."""
    if layer.dtype is None:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(x, kernel.dtype, *([] if bias is None else [bias]))
    if not jnp.issubdtype(layer.dtype, jnp.floating):
        raise ValueError(f"dtype must be a float dtype or None, got {layer.dtype!r}.")
    return jax.dtypes.canonicalize_dtype(layer.dtype)


def _copying_mode(padding: Padding) -> str | None:
    return _COPYING_PADDINGS.get(padding.upper()) if isinstance(padding, str) else None


def check_rank(kernel: jax.Array | FrozenKernel, rank: int) -> None:
    if len(kernel.shape) != rank:
        raise ValueError(
            f"This layer's kernel needs {rank} axes, but has shape {kernel.shape}. Call a stack of "
            "layers under scan or vmap."
        )


def _check_shapes(x: jax.Array, kernel: jax.Array | FrozenKernel, rank: int, groups: int) -> None:
    check_rank(kernel, rank)
    if x.shape[-1] != groups * kernel.shape[-2]:
        raise ValueError(
            f"This layer takes {groups * kernel.shape[-2]} features on the last axis of inputs, "
            f"got shape {x.shape}."
        )

"""Quantized dense and convolution layers as functions, for the NNX and linen shells."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._code import code_of
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _float_conv, _floats, _kernel
from bnnjax.layers._floats import Sliding
from bnnjax.layers._kernel import AnyQuantizer, FrozenKernel
from bnnjax.ops import _products

# A product that is not fully packed runs under a named scope: this, then the reason. `summary`
# reads it, and so can anyone with a profiler.
FLOAT_SCOPE = "in float: "

_COPYING_PADDINGS = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


class Layer(Protocol):
    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    dtype: Dtype | None
    implementation: Implementation | None


class ConvLayer(Layer, Protocol):
    strides: Any
    padding: Padding
    kernel_dilation: Any
    feature_group_count: int
    pad_value: float


def check(layer: Layer) -> None:
    _backends.check_name(layer.implementation)
    for name in ("input_quantizer", "kernel_quantizer"):
        quantizer = getattr(layer, name)
        if isinstance(quantizer, type) or not (quantizer is None or callable(quantizer)):
            raise TypeError(
                f"{name} must be a quantizer such as quant.SteSign(), with the parentheses, a "
                f"function, or None for float, got {quantizer!r}."
            )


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
    layer: Layer, inputs: _inputs.ArrayLike, kernel: jax.Array | FrozenKernel, bias: Any
) -> jax.Array:
    x = as_input(inputs, 1)
    _check_shapes(x, kernel, rank=2, groups=1)
    return _apply(layer, None, x, kernel, bias)


def conv(
    layer: ConvLayer,
    rank: int,
    inputs: _inputs.ArrayLike,
    kernel: jax.Array | FrozenKernel,
    bias: Any,
) -> jax.Array:
    """`rank` counts the spatial axes. As in Flax, there may be any number of batch axes."""
    x = as_input(inputs, rank + 1)
    _check_shapes(x, kernel, rank + 2, layer.feature_group_count)
    batch, item = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    x = lax.collapse(x, 0, len(batch)) if batch else x[None]
    window = window_of(
        item[:-1], kernel.shape[:-2], layer.strides, layer.padding, layer.kernel_dilation
    )
    if mode := _copying_mode(layer.padding):
        x = jnp.pad(x, [(0, 0), *window.padding, (0, 0)], mode)
        window = Window(window.shape, window.strides, window.dilation, ((0, 0),) * rank)
    sliding = Sliding(window, layer.feature_group_count, as_pad_value(layer.pad_value))
    y = _apply(layer, sliding, x, kernel, bias)
    return y.reshape(*batch, *y.shape[1:])


def as_pad_value(value: Any) -> float:
    if _inputs.is_traced(value) or _inputs.as_array(value, "pad_value").ndim:
        raise TypeError(f"pad_value must be one Python number, got {value!r}.")
    return float(value)


@jax.custom_jvp
def without_derivative(values: Any) -> Any:
    """`values`, for a frozen model. Differentiating them raises."""
    return values


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A frozen model cannot be differentiated: it has no latent weights, and its gradient "
        "would silently be zero. Differentiate the model that you passed to freeze."
    )


def _apply(
    layer: Layer, sliding: Sliding | None, x: jax.Array, kernel: jax.Array | FrozenKernel, bias: Any
) -> jax.Array:
    dtype = _result_dtype(layer, x, kernel, bias)
    bias = None if bias is None else jnp.asarray(bias, dtype)
    if isinstance(kernel, FrozenKernel):
        x, (kernel, bias) = without_derivative(x), without_derivative((kernel, bias))
        if isinstance(layer.input_quantizer, nnx.Module):
            without_derivative(nnx.state(layer.input_quantizer, nnx.Param))
        implementation, encoded = kernel.implementation or layer.implementation, kernel.encoded
    else:
        kernel, implementation = jnp.asarray(kernel), layer.implementation
        encoded = _kernel.encode_kernel(layer.kernel_quantizer, kernel, implementation)

    def in_float() -> tuple[jax.Array, jax.Array]:
        frozen = isinstance(kernel, FrozenKernel)
        weights = kernel.data if frozen else _kernel.quantized(layer.kernel_quantizer, kernel)  # type: ignore[union-attr, arg-type]
        return _float_input(layer, x, dtype), weights.astype(dtype)

    if encoded is None:
        with jax.named_scope(_why_float("kernel_quantizer", layer.kernel_quantizer)):
            operands = in_float()
            if (
                sliding
                and implementation in (None, "native")
                and _float_conv.suits(sliding, *operands)
            ):
                y = _floats.with_derivative(
                    sliding, _float_conv.conv(sliding, *operands), *operands, None
                )
            else:
                y = _floats.product(sliding, *operands)
            return _floats.add_bias(y, bias)
    stage = _products.Scale(1.0, 0.0 if bias is None else lax.stop_gradient(bias), dtype)
    y = _packed(layer, sliding, x, encoded, stage, implementation)
    if isinstance(kernel, FrozenKernel):
        return y
    return _floats.with_derivative(sliding, y, *in_float(), bias)


def _packed(
    layer: Layer,
    sliding: Sliding | None,
    x: jax.Array,
    kernel: _products.Weights,
    stage: _products.Scale,
    implementation: Implementation | None,
) -> jax.Array:
    def run(activations: _products.Activations) -> jax.Array:
        if sliding is None:
            return _products.matmul(activations, kernel, stage, implementation)
        return _products.conv(
            activations,
            kernel,
            stage,
            implementation,
            strides=sliding.window.strides,
            padding=sliding.window.padding,
            pad_value=sliding.pad_value,
            dilation=sliding.window.dilation,
            groups=sliding.groups,
        )

    if layer.input_quantizer is None:
        code = code_of(x.dtype)
        if code and (sliding is None or code.holds(sliding.pad_value)):
            return run(x)  # bytes, whose sums are exact
    codes = _kernel.encode(layer.input_quantizer, _real(x), -1, implementation)
    if codes is not None and _products.scales_factor_out(codes, kernel):
        return run(codes)
    with jax.named_scope(_why_float("input_quantizer", layer.input_quantizer)):
        return run(lax.stop_gradient(_float_input(layer, x, stage.dtype)))


def _real(x: jax.Array) -> jax.Array:
    return x if _inputs.is_float(x) else x.astype(jnp.float32)


def _float_input(layer: Layer, x: jax.Array, dtype: Any) -> jax.Array:
    return _kernel.quantized(layer.input_quantizer, _real(x)).astype(dtype)


def _why_float(name: str, quantizer: AnyQuantizer) -> str:
    if quantizer is None:
        return f"{FLOAT_SCOPE}{name} is None"
    if not _kernel.has_codes(quantizer):
        return f"{FLOAT_SCOPE}{name} has no encode method"
    return f"{FLOAT_SCOPE}{name}'s scale varies along the sum"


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


def _check_shapes(x: jax.Array, kernel: jax.Array | FrozenKernel, rank: int, groups: int) -> None:
    if len(kernel.shape) != rank:
        raise ValueError(
            f"This layer's kernel needs {rank} axes, but has shape {kernel.shape}. Call a stack of "
            "layers under scan or vmap."
        )
    if x.shape[-1] != groups * kernel.shape[-2]:
        raise ValueError(
            f"This layer takes {groups * kernel.shape[-2]} features on the last axis of inputs, "
            f"got shape {x.shape}."
        )

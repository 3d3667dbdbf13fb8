"""What every layer does: quantize both sides, multiply them on a packed kernel, add the bias."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from bnnjax import quant
from bnnjax._core import _inputs
from bnnjax._core._code import code_of
from bnnjax._core._problem import FloatConv
from bnnjax._core._stages import Scale
from bnnjax._core._window import Window
from bnnjax._dispatch import _primitives
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.layers import _nan, _prepared, _quantizers, _transposed
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import RESTORE_ADVICE, PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel
from bnnjax.layers._quantizers import AnyQuantizer, Operand
from bnnjax.ops._binarize import refuse_unsigned
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._derivative import with_derivative, without_derivative
from bnnjax.ops._float_products import FloatDot, FloatProduct, add_bias, float_product
from bnnjax.ops._matmul import staged_matmul
from bnnjax.ops._operands import Activations, Weights
from bnnjax.ops._quantized import scales_fit
from bnnjax.quant._protocol import Pytree, Role

# A product that is not fully packed runs under a named scope: this prefix, then the reason.
# `summary` reads the scope, and a profiler shows it.
FLOAT_SCOPE = "in float: "


class Parameters(NamedTuple):
    """All that one call of a layer depends on, apart from its geometry."""

    kernel: Any  # arranged: latent weights, or if frozen their codes or their quantized values
    bias: Any
    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    is_frozen: bool
    implementation: Implementation | None
    kernel_dtype: np.dtype
    dtype: Any  # of the result, or None to promote

    @classmethod
    def of(
        cls, layer: Any, kernel: Any, arrangement: Arrangement, bias: Any, is_frozen: bool
    ) -> "Parameters":
        """Takes the kernel as the layer holds it, and uses the layer's own quantizers."""
        if is_frozen and (isinstance(kernel, Mapping) or kernel.dtype == np.uint32):
            raise ValueError(f"This layer's kernel was restored as bare words. {RESTORE_ADVICE}")
        if isinstance(kernel, PreparedKernel):
            own: Any = kernel.matrix
        else:
            own = kernel.arranged if isinstance(kernel, PackedKernel) else arrangement.apply(kernel)
        quantizers = layer.input_quantizer, layer.kernel_quantizer
        return cls(
            own, bias, *quantizers, is_frozen, layer.implementation, kernel.dtype, layer.dtype
        )

    def result_dtype(self, x: jax.Array) -> np.dtype:
        """Flax's rule: `dtype`, or else what the input and the parameters promote to."""
        if self.dtype is None:
            bias = [] if self.bias is None else [self.bias]
            with jax.numpy_dtype_promotion("standard"):
                return jnp.result_type(x, self.kernel_dtype, *bias)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise ValueError(f"dtype must be a float dtype or None, got {self.dtype!r}.")
        return jax.dtypes.canonicalize_dtype(self.dtype)


@dataclass(frozen=True)
class Observer(Pytree):
    """Takes the place of an input quantizer, and hands each input to the host. For `calibrate`."""

    report: Callable[[int, FloatProduct, np.ndarray], None]
    number: Any  # [..., 1, 1], which tells the products of a stack apart

    _leaves = ("number",)

    def __call__(self, x: jax.Array, product: Any = None) -> jax.Array:
        """Returns `x`. The callback claims to be pure, because linen's `scan` refuses effects."""

        def on_host(number: Any, x: Any) -> np.float32:
            self.report(int(number.item()), product, np.asarray(x))
            return np.float32(0)

        number, zero = self._state()["number"], jax.ShapeDtypeStruct((), np.float32)
        zero = jax.pure_callback(on_host, zero, number, x, vmap_method="sequential")
        return x + zero.astype(x.dtype)  # or the call would be optimized away


def multiply(product: FloatProduct, x: jax.Array, parameters: Parameters) -> jax.Array:
    """`product(input_quantizer(x), kernel_quantizer(kernel)) + bias`, and its derivative."""
    kernel, bias, input_quantizer, kernel_quantizer, is_frozen, implementation, *_ = parameters
    if isinstance(kernel, PreparedKernel):
        constant = parameters._replace(bias=lax.stop_gradient(bias))
        if results := _prepared.products(lax.stop_gradient(x), [constant], product=product):
            y = resharded(results[0], getattr(product, "out_sharding", None))
            if not _is_traced(x, bias):
                return y
            real_x = _quantizers.values(input_quantizer, x, Role(-1, kernel.ndim - 1))
            bias = None if bias is None else jnp.asarray(bias, y.dtype)
            return with_derivative(product, implementation, y, real_x, None, bias, (None, kernel))
        kernel = kernel.arranged
    dtype, rank = parameters.result_dtype(x), kernel.ndim
    bias = None if bias is None else jnp.asarray(bias, dtype)
    if isinstance(input_quantizer, Observer):
        x = input_quantizer(x, product).astype(dtype)
        return add_bias(float_product(product, x, jnp.asarray(kernel, dtype)), bias)
    if _quantizers.fields_of(input_quantizer) == {"name": "SteSign"}:
        refuse_unsigned(x, "inputs")
    x = _quantizers.gather_axis(x, -1, kernel_quantizer)
    if is_frozen and isinstance(kernel, _inputs.Coded):
        kernel = without_derivative(kernel)
    if is_frozen and isinstance(input_quantizer, nnx.Module):
        input_quantizer = nnx.clone(input_quantizer)  # a frozen model never changes

    weights, role = _weights(kernel, parameters), Role(-1, rank - 1)
    if weights.codes is None:
        real_x = _quantizers.values(input_quantizer, _quantizers.real(x), role).astype(dtype)
        with jax.named_scope(FLOAT_SCOPE + weights.why_float):
            y = _in_float(product, real_x, weights.values.astype(dtype), implementation)
            return add_bias(y, bias)

    # A scale that is found from the input shows a NaN by itself, but a calibrated one does not.
    is_calibrated = (
        isinstance(input_quantizer, quant.Uniform) and input_quantizer._in_effect()._chosen()
    )
    real = _quantizers.real(x)
    may_move = not is_frozen or _is_traced(x, bias, input_quantizer)
    inputs = _quantizers.quantized(
        "input_quantizer",
        input_quantizer,
        checkpoint_name(real, _nan.IGNORED) if is_frozen and is_calibrated else real,
        role,
        implementation,
        fits=lambda codes: scales_fit(codes, weights.codes),
        needs_values=may_move,
    )
    offsets = jnp.zeros((), dtype) if bias is None else lax.stop_gradient(bias)
    if not is_frozen:
        offsets += _nan.nan_if_any(kernel, tuple(range(rank - 1))).reshape(-1).astype(dtype)
    operands = weights.codes, offsets, implementation
    if input_quantizer is None and _are_bytes(x, product):
        y = _packed(product, x, *operands)
    elif inputs.codes is not None:
        y = _packed(product, inputs.codes, *operands)
    else:
        with jax.named_scope(FLOAT_SCOPE + inputs.why_float):
            y = _packed(product, lax.stop_gradient(inputs.values).astype(dtype), *operands)

    if is_calibrated or not is_frozen:
        nans = _nan.of_results(product, real, y.shape[-1]).astype(dtype)
        y += checkpoint_name(nans, _nan.FOUND) if is_frozen else nans
    if not may_move:
        return y
    real_x, real_kernel = inputs.values.astype(dtype), None
    codes: tuple[Any, Any] = None, weights.codes
    if not is_frozen:  # the kernel's gradient shows a NaN of the input too
        real_kernel = weights.values.astype(dtype) * (1 + _nan.nan_if_any(nans, None).reshape(()))
        codes = inputs.codes, weights.codes
    return with_derivative(product, implementation, y, real_x, real_kernel, bias, codes)


def _is_traced(*trees: Any) -> bool:
    return any(map(_inputs.is_traced, jax.tree.leaves(trees)))


def _weights(kernel: Any, parameters: Parameters) -> Operand:
    quantizer = parameters.kernel_quantizer
    if isinstance(kernel, PackedArray | QuantizedArray):
        return Operand(None, kernel)
    kernel = _quantizers.gather_axis(jnp.asarray(kernel), -2, quantizer)
    if parameters.is_frozen:
        return Operand(kernel, None, why_not_packed(quantizer))
    _quantizers.check_suits_kernel(quantizer, kernel)
    role, fits = Role(-2, kernel.ndim), lambda codes: scales_fit((), codes)
    name, implementation = "kernel_quantizer", parameters.implementation
    return _quantizers.quantized(name, quantizer, kernel, role, implementation, fits)


def why_not_packed(kernel_quantizer: AnyQuantizer) -> str:
    """Why a frozen kernel with this quantizer holds floats."""
    if kernel_quantizer is None:
        return "kernel_quantizer is None"
    if not _quantizers.has_codes(kernel_quantizer):
        return "kernel_quantizer has no encode method"
    return "kernel_quantizer's scale varies along the sum"


def _are_bytes(x: jax.Array, product: FloatProduct) -> bool:
    """Whether a kernel can take `x` as it is, for exact sums."""
    code = code_of(x.dtype)
    return bool(code and code.holds(getattr(product, "pad_value", 0)))


def _packed(
    product: Any,
    x: Activations,
    kernel: Weights,
    bias: jax.Array,
    implementation: Implementation | None,
) -> jax.Array:
    """The result has the dtype of `bias`."""
    stage = Scale.of(bias=bias, dtype=bias.dtype)
    if isinstance(product, FloatDot):
        return resharded(staged_matmul(x, kernel, stage, implementation), product.out_sharding)

    def convolve(kernel: Weights, window: Window, **options: Any) -> jax.Array:
        geometry = {name: getattr(window, name) for name in ("strides", "padding", "dilation")}
        return staged_conv(x, kernel, stage, implementation, **geometry, **options)

    if isinstance(product, FloatConv):
        return convolve(kernel, product.window, pad_value=product.pad_value, groups=product.groups)
    batch, *image, _ = np.shape(x)  # type: ignore[arg-type]
    return _transposed.by_phases(
        product.window,
        image,
        lambda taps, window: convolve(kernel[taps], window),
        lambda lengths: jnp.broadcast_to(bias, (batch, *lengths, kernel.shape[-1])),
    )


def _in_float(
    product: FloatProduct, x: Any, kernel: Any, implementation: Implementation | None
) -> jax.Array:
    # On a mesh, XLA's own convolution accepts more shardings than ours do.
    on_mesh = any(not jax.typeof(operand).sharding.mesh.empty for operand in (x, kernel))
    if not isinstance(product, FloatConv) or on_mesh or implementation not in (None, "native"):
        return float_product(product, x, kernel)
    (y,) = _primitives.bind(product, None, {"lhs": x, "rhs": kernel})
    return y


def resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

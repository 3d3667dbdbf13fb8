"""The Flax NNX layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _extras, _functional, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._frozen import FrozenKernel, KernelFormat
from bnnjax.layers._kernel_view import KernelView, unwrapped
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._conv import one_pad_value
from bnnjax.quant import SteSign
from bnnjax.quant._learned import Learned
from bnnjax.quant._protocol import Annealed

PARTS = ("scale", "zero_point", "offset")  # a frozen layer has each, as in `kernel_scale`
SIGN = SteSign()
LECUN_NORMAL = nnx.initializers.lecun_normal()


class FrozenWeight(nnx.Variable):
    """Packed words, or what makes them real numbers. Not a `Param`, so optimizers pass it by."""


class Calibrated(nnx.Variable):
    """A scale, zero point or offset that `calibrate` chose. Optimizers pass it by."""


class QuantizedLayer(nnx.Module):
    """The parameters that all layers have in common."""

    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    kernel: nnx.Variable
    kernel_format: KernelFormat | None  # None until the layer is frozen
    precision: PrecisionLike = None
    _weight = "kernel"  # the attribute that holds it
    _shaped: Arrangement | None = None  # None for a kernel that is used as it is
    # Set by `convert`. Layers that are tied by hand keep a frozen copy each, as saved files expect.
    _freezes_tied = False

    def __init__(
        self,
        arrangement: Arrangement,
        input_quantizer: AnyQuantizer,
        kernel_quantizer: AnyQuantizer,
        use_bias: bool,
        dtype: Dtype | None,
        param_dtype: Dtype,
        kernel_init: Initializer,
        bias_init: Initializer,
        implementation: Implementation | None,
        rngs: nnx.Rngs,
        precision: PrecisionLike,
        kernel_metadata: Mapping[str, Any] | None,
        bias_metadata: Mapping[str, Any] | None,
        bias_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.kernel_shape, self.kernel_format = arrangement.shape, None
        if not arrangement.is_plain:
            self._shaped = arrangement
        self.input_quantizer, self.kernel_quantizer = input_quantizer, kernel_quantizer
        self.use_bias, self.dtype, self.param_dtype = use_bias, dtype, param_dtype
        self.precision, self.implementation = precision, implementation
        _functional.check(self)
        kernel = kernel_init(rngs.params(), arrangement.shape, param_dtype)
        setattr(self, self._weight, nnx.Param(kernel, **(kernel_metadata or {})))
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            shape = arrangement.arranged[-1:] if bias_shape is None else bias_shape
            bias = bias_init(rngs.params(), shape, param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if isinstance(value, FrozenWeight) and name == self._weight:
            return KernelView(value, vars(self)["kernel_format"])
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        value = unwrapped(value)
        if name in _quantizers.NAMES and (value is None or callable(value)):
            # Flax fixes whether an attribute holds state when it is first set. A quantizer with
            # state may take the place of one without, and the other way round.
            has_state = isinstance(value, Annealed) or nnx.is_data(value)
            value = nnx.data(value) if has_state else nnx.static(value)
        super().__setattr__(name, value)

    @property
    def _arrangement(self) -> Arrangement:
        return self._shaped or Arrangement.plain(self.kernel_shape)

    def _parameters(self, x: jax.Array | None) -> _functional.Parameters:
        """For a call on `x`, from which a learned quantizer may take its first value."""
        kernel = kernel_of(self)
        if not isinstance(kernel, FrozenKernel):
            kernel = self._arrangement.apply(kernel)
        starts = {} if self.kernel_format else {"input": x, "kernel": kernel}
        return _functional.Parameters(kernel, _value(self, "bias"), extras_of(self, starts))


def kernel_of(layer: QuantizedLayer) -> jax.Array | FrozenKernel:
    kernel = _value(layer, layer._weight)
    if layer.kernel_format is None:
        return kernel
    parts = {name: _value(layer, f"{layer._weight}_{name}") for name in PARTS}
    return FrozenKernel(kernel, format=layer.kernel_format, **parts)


def extras_of(layer: QuantizedLayer, starts: Mapping[str, Any]) -> dict[str, jax.Array]:
    """`starts` has the operands that may start a learned quantizer, by side."""
    extras = {name: _value(layer, name) for name in calibrated_names(layer)}
    for side in ("input", "kernel"):
        if isinstance(quantizer := getattr(layer, f"{side}_quantizer"), Learned):
            x = starts.get(side)
            value = quantizer._value if x is None else quantizer._started(x)
            extras[_extras.learned_name(side, quantizer)] = value
    return extras


def calibrated_names(layer: QuantizedLayer) -> list[str]:
    return [name for name in _extras.CALIBRATED if isinstance(vars(layer).get(name), Calibrated)]


def _value(layer: QuantizedLayer, name: str) -> Any:
    variable = vars(layer).get(name)
    return None if variable is None else variable.get_value()


class Linear(QuantizedLayer):
    """`input_quantizer(x) @ kernel_quantizer(kernel) + bias`, on packed kernels in training too.

    >>> layer = Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> layer([0.5, -2.0, 0.1])
    Array([1.], dtype=float32)

    The arguments not listed here are those of `nnx.Linear`. Quantizers see their operand in its own
    dtype, and the product is returned in `dtype`.

    Args:
        input_quantizer: A `quant.Quantizer`, a function, or None to leave the input as it is.
        kernel_quantizer: The same for the kernel. The product is packed only if this one has codes.
        implementation: The back end, as in `matmul`.
        precision: For the gradients, and for a product in float. Packed products need none.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        input_quantizer: AnyQuantizer = SIGN,
        kernel_quantizer: AnyQuantizer = SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        precision: PrecisionLike = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.in_features = _inputs.as_int(in_features, "in_features", minimum=0)
        self.out_features = _inputs.as_int(out_features, "out_features", minimum=0)
        super().__init__(
            Arrangement.plain((self.in_features, self.out_features)),
            *(input_quantizer, kernel_quantizer, use_bias, dtype, param_dtype),
            *(kernel_init, bias_init, implementation, rngs),
            *(precision, kernel_metadata, bias_metadata),
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        return _functional.dense(self, x, self._parameters(x), out_sharding)


class Conv(QuantizedLayer):
    """A 1-D to 3-D convolution of quantized operands: quantize, pad, correlate, add the bias.

    >>> layer = Conv(8, 16, kernel_size=(3, 3), strides=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 10, 8))).shape
    (4, 5, 5, 16)

    The arguments are those of `nnx.Conv` and `Linear`. As in Flax, an int for `kernel_size` means a
    1-D convolution, and `feature_group_count=in_features` a depthwise one.

    Args:
        padding: As in `conv`, or `"CIRCULAR"` or `"REFLECT"`.
        pad_value: 0, which is a true zero even for binary input, or a value of the quantized input.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: Padding = "SAME",
        pad_value: float = 0,
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        input_quantizer: AnyQuantizer = SIGN,
        kernel_quantizer: AnyQuantizer = SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        precision: PrecisionLike = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.in_features = _inputs.as_int(in_features, "in_features", minimum=0)
        self.out_features = _inputs.as_int(out_features, "out_features", minimum=0)
        shape = _functional.kernel_shape(
            kernel_size, self.in_features, self.out_features, feature_group_count
        )
        self.kernel_size, self.feature_group_count = shape[:-2], int(feature_group_count)
        self.pad_value = one_pad_value(pad_value)
        # Tuples of ints, whatever was given, since these attributes must be hashable.
        window = _functional.window_of(shape[:-2], shape[:-2], strides, padding, kernel_dilation)
        self.strides, self.kernel_dilation = window.strides, window.dilation
        self.padding: Padding = padding.upper() if isinstance(padding, str) else window.padding
        super().__init__(
            Arrangement.plain(shape),
            *(input_quantizer, kernel_quantizer, use_bias, dtype, param_dtype),
            *(kernel_init, bias_init, implementation, rngs),
            *(precision, kernel_metadata, bias_metadata),
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = _functional.as_input(inputs, len(self.kernel_size) + 1)
        return _functional.conv(self, len(self.kernel_size), x, self._parameters(x), out_sharding)

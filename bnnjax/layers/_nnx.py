"""The Flax NNX layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch import _internals
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _functional, _quantizers
from bnnjax.layers._frozen import FrozenKernel, KernelFormat, freeze_kernel
from bnnjax.layers._kernel_view import KernelView, unwrapped
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.layers._settings import input_codes_of, settings_of
from bnnjax.ops._conv import one_pad_value
from bnnjax.quant import SteSign

_PARTS = ("scale", "zero_point", "offset")  # a frozen layer has each as `kernel_<name>`
_SIGN = SteSign()
_LECUN_NORMAL = nnx.initializers.lecun_normal()
_jitted_freeze_kernel = jax.jit(freeze_kernel, static_argnums=(0, 2, 3, 4))


class FrozenWeight(nnx.Variable):
    """Packed words, or what makes them real numbers. Not a `Param`, so optimizers pass it by."""


class QuantizedLayer(nnx.Module):
    """The parameters that `Linear` and `Conv` have in common."""

    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    kernel: nnx.Variable
    kernel_format: KernelFormat | None  # None until the layer is frozen
    precision: PrecisionLike = None

    def __init__(
        self,
        kernel_shape: tuple[int, ...],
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
    ) -> None:
        self.kernel_shape, self.kernel_format = kernel_shape, None
        self.input_quantizer, self.kernel_quantizer = input_quantizer, kernel_quantizer
        self.use_bias, self.dtype, self.param_dtype = use_bias, dtype, param_dtype
        self.precision, self.implementation = precision, implementation
        _functional.check(self)
        kernel = kernel_init(rngs.params(), kernel_shape, param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), kernel_shape[-1:], param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "kernel" and isinstance(value, FrozenWeight):
            return KernelView(value, vars(self)["kernel_format"])
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        value = unwrapped(value)
        if name in _quantizers.NAMES and (value is None or callable(value)):
            # Flax fixes whether an attribute holds state when it is first set. A quantizer with
            # state may take the place of one without, and the other way round.
            value = nnx.data(value) if nnx.is_data(value) else nnx.static(value)
        super().__setattr__(name, value)

    def _weights(self) -> tuple[jax.Array | FrozenKernel, jax.Array | None]:
        return kernel_of(self), _value(self, "bias")


def kernel_of(layer: QuantizedLayer) -> jax.Array | FrozenKernel:
    if layer.kernel_format is None:
        return _value(layer, "kernel")
    parts = {name: _value(layer, f"kernel_{name}") for name in _PARTS}
    return FrozenKernel(_value(layer, "kernel"), format=layer.kernel_format, **parts)


def _value(layer: QuantizedLayer, name: str) -> Any:
    variable = vars(layer).get(name)
    return None if variable is None else variable.get_value()


def freeze_layer(layer: QuantizedLayer, abstract: bool = False) -> FrozenKernel:
    """Swaps the latent kernel for its quantized form, or if `abstract` for that form's shapes."""
    shape = layer.kernel_shape
    settings = settings_of(layer, shape), input_codes_of(layer, shape)
    quantizer = layer.kernel_quantizer
    graph, state = nnx.split(quantizer) if isinstance(quantizer, nnx.Module) else (None, None)

    def freeze(latent: Any, state: Any) -> FrozenKernel:
        own = quantizer if graph is None else nnx.merge(graph, state)
        return freeze_kernel(own, jnp.asarray(latent), len(shape), *settings)

    latent = layer.kernel.get_value()
    if not abstract:
        frozen = freeze(latent, state)
    elif _quantizers.name_of(quantizer) == "custom":
        frozen = jax.eval_shape(freeze, latent, state)
    else:  # ours can be hashed, so that layers of one shape are traced once
        frozen = _jitted_freeze_kernel.eval_shape(quantizer, latent, len(shape), *settings)
    variable = nnx.Param if frozen.format.code is None else FrozenWeight
    # The words have the kernel's rank, so its sharding annotations still apply.
    metadata = _internals.metadata_for_copy(layer.kernel)
    layer.kernel_format, layer.kernel = frozen.format, variable(frozen.data, **metadata)
    for name in _PARTS:
        if (part := getattr(frozen, name)) is not None:
            own = _sharded_with_kernel(part.shape, metadata) if frozen.format.block_size else {}
            setattr(layer, f"kernel_{name}", FrozenWeight(part, **own))
    return frozen


def _sharded_with_kernel(shape: tuple[int, ...], metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata for scales per block, which are too big to copy to every device.

    The summed axis stays whole, since the number of blocks may not divide among the devices.
    """
    if not (sharding := metadata.get("out_sharding")):
        return {}
    names = sharding.spec if isinstance(sharding, jax.NamedSharding) else sharding
    kept = tuple(
        name if length > 1 and axis != len(shape) - 2 else None
        for axis, (name, length) in enumerate(zip(names, shape, strict=False))
    )
    if isinstance(sharding, jax.NamedSharding):
        return metadata | {"out_sharding": sharding.update(spec=jax.P(*kept))}
    return metadata | {"out_sharding": jax.P(*kept) if isinstance(sharding, jax.P) else kept}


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
        input_quantizer: AnyQuantizer = _SIGN,
        kernel_quantizer: AnyQuantizer = _SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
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
            (self.in_features, self.out_features),
            *(input_quantizer, kernel_quantizer, use_bias, dtype, param_dtype),
            *(kernel_init, bias_init, implementation, rngs),
            *(precision, kernel_metadata, bias_metadata),
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        return _functional.dense(self, inputs, *self._weights(), out_sharding)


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
        input_quantizer: AnyQuantizer = _SIGN,
        kernel_quantizer: AnyQuantizer = _SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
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
            shape,
            *(input_quantizer, kernel_quantizer, use_bias, dtype, param_dtype),
            *(kernel_init, bias_init, implementation, rngs),
            *(precision, kernel_metadata, bias_metadata),
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        return _functional.conv(self, len(self.kernel_size), inputs, *self._weights(), out_sharding)

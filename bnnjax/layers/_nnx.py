"""The Flax NNX layers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch import _internals
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import QuantizedArray
from bnnjax.layers import _functional, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import PARTS, RESTORE_ADVICE, PackedKernel
from bnnjax.layers._product import Parameters
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._conv import one_pad_value
from bnnjax.quant import SteSign, Uniform
from bnnjax.quant._protocol import Pytree

Layer = TypeVar("Layer", bound="QuantizedLayer")

SIGN = SteSign()
LECUN_NORMAL = nnx.initializers.lecun_normal()
# The names of calibrated scales in 0.2's checkpoints. Layers refuse them rather than ignore them.
RELEASED_SCALES = ("input_scale", "input_unsigned_scale", "kernel_grid_scale")
# Tags a frozen float kernel. A checkpoint from 0.2 holds the arranged kernel, whose shape may fit.
IN_FLAX_SHAPE = "kernel_in_flax_shape"


class FrozenWeight(nnx.Variable):
    """Holds a `PackedKernel`. It is not a `Param`, so optimizers skip it."""

    def __jax_array__(self) -> jax.Array:
        return self[...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


class Calibrated(nnx.Variable):
    """A leaf of a `Uniform`, which `calibrate` fills. Optimizers skip it."""


class Tag(nnx.Variable):
    """Holds no data. A checkpoint that lacks an entry of this name fails to restore."""


def part_of_kernel(name: str) -> property:
    def get(layer: "QuantizedLayer") -> jax.Array:
        if not hasattr(part := getattr(layer._variable.get_value(), name, None), "shape"):
            raise AttributeError(f"This layer's kernel has no {name}.")
        return part  # type: ignore[return-value]

    def refuse(layer: "QuantizedLayer", _: Any) -> None:
        raise AttributeError(f"The {name} is a part of the frozen kernel. {RESTORE_ADVICE}")

    return property(get, refuse, doc=f"The {name} of the frozen kernel.")


class QuantizedLayer(nnx.Module):
    """The parameters that all layers have in common."""

    input_quantizer: AnyQuantizer
    kernel_quantizer: AnyQuantizer
    kernel: nnx.Variable
    kernel_scale, kernel_zero_point, kernel_offset = map(part_of_kernel, PARTS)
    _weight = "kernel"  # the attribute that holds the kernel

    def __init__(
        self,
        arrangement: Arrangement,
        *,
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
        self.kernel_shape, self._arrangement = arrangement.shape, arrangement
        self._is_frozen = False
        self.input_quantizer, self.kernel_quantizer = map(
            _quantizers.uncalibrated, (input_quantizer, kernel_quantizer)
        )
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RELEASED_SCALES:
            raise AttributeError(f"A layer's quantizer holds its {name}. {RESTORE_ADVICE}")
        if name in _quantizers.NAMES and (value is None or callable(value)):
            value = self._with_variables(value, of_kernel=name == "kernel_quantizer")
            # Flax fixes whether an attribute holds state when it is first set. A quantizer with
            # state may take the place of one without, and the other way round.
            has_state = value._leaves if isinstance(value, Pytree) else nnx.is_data(value)
            value = nnx.data(value) if has_state else nnx.static(value)
        super().__setattr__(name, value)

    def _with_variables(self, quantizer: AnyQuantizer, of_kernel: bool) -> AnyQuantizer:
        """A `Uniform` gets a variable for each array that it holds, or that `calibrate` may add."""
        if not isinstance(quantizer, Uniform):
            return quantizer
        if of_kernel and self._is_frozen:
            return quantizer._with({})
        state = {name: getattr(quantizer, name) for name in quantizer._leaves}
        has_kernel = self._weight in vars(self)
        stack = self._arrangement.stack(self._variable.shape) if has_kernel else ()
        state = state or quantizer._blank_state(of_kernel, stack)
        return quantizer._with(
            {n: x if isinstance(x, nnx.Variable) else Calibrated(x) for n, x in state.items()}
        )

    @property
    def _variable(self) -> nnx.Variable:
        return getattr(self, self._weight)

    def _parameters(self, x: jax.Array | None) -> Parameters:
        """The parameters of a call. A learned quantizer may take its first value from `x`."""
        bias = None if self.bias is None else self.bias.get_value()
        kernel, is_frozen = self._variable.get_value(), self._is_frozen
        parameters = Parameters.of(self, kernel, self._arrangement, bias, is_frozen)
        if not is_frozen:
            _quantizers.start(self.input_quantizer, x)
            _quantizers.start(self.kernel_quantizer, parameters.kernel)
        return parameters

    def _freeze(self, kernel: PackedKernel | Any) -> None:
        """Replaces the layer's kernel with a frozen one, packed or in float."""
        metadata = _internals.metadata_for_copy(self._variable)
        is_packed, sharding = isinstance(kernel, PackedKernel), metadata.get("out_sharding")
        if is_packed and sharding and not self._is_frozen:
            metadata["out_sharding"] = _packed_sharding(sharding, kernel)
        # Flax's `setattr` has nothing to check here, and would take a tenth of `load`'s time.
        vars(self)[self._weight] = (FrozenWeight if is_packed else nnx.Param)(kernel, **metadata)
        if not (is_packed or self._arrangement.is_plain):
            setattr(self, IN_FLAX_SHAPE, Tag(np.zeros(self._arrangement.stack(kernel.shape), bool)))
        vars(self)["_is_frozen"] = True
        for name in _quantizers.NAMES:
            if getattr(quantizer := getattr(self, name), "_leaves", ()):
                setattr(self, name, _quantizers.for_inference(quantizer))


def _packed_sharding(sharding: Any, kernel: PackedKernel) -> Any:
    """Adapts the latent kernel's sharding annotation, of any form, to the packed kernel."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=jax.P(*kernel.axis_names(sharding.spec)))
    names = kernel.axis_names(sharding)
    return jax.P(*names) if isinstance(sharding, jax.P) else names


def frozen_layer(kind: type[Layer], kernel: QuantizedArray, *sizes: Any, **settings: Any) -> Layer:
    """`kind(*sizes, **settings)`, frozen around packed weights that never had floats."""
    init = "embedding_init" if kind._weight == "embedding" else "kernel_init"
    settings.update({init: no_weights, "rngs": nnx.Rngs(0)})
    layer = kind(*sizes, **settings)
    if not isinstance(kernel, PackedKernel):
        kernel = PackedKernel.of(kernel, layer._arrangement, np.float32)
    layer._freeze(kernel)
    return layer


def no_weights(key: jax.Array, shape: Any, dtype: Any) -> np.ndarray:
    """An initializer for weights that are about to be replaced. Its result takes no memory."""
    return np.broadcast_to(np.zeros((), np.float32), shape)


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
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
            precision=precision,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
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
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
            precision=precision,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = _functional.as_input(inputs, len(self.kernel_size) + 1)
        return _functional.conv(self, len(self.kernel_size), x, self._parameters(x), out_sharding)

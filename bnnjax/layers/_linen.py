"""The Flax linen layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct, traverse_util
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _extras, _functional, _rprelu
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._quantizers import AnyQuantizer, name_of
from bnnjax.layers._settings import input_codes_of, settings_of
from bnnjax.quant import Lsq, SteSign, Uniform
from bnnjax.quant._learned import Learned

MARK = "kernel_quantizer"


@struct.dataclass
class Mark:
    """Lies beside a quantized kernel in the params, under the key `MARK`. It has no leaves.

    A linen module does not show its layers until it is called, so this is how `freeze` and `optim`
    tell, from the variables alone, which kernels are quantized and how.
    """

    quantizer: AnyQuantizer = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # of one layer's kernel
    settings: str = struct.field(pytree_node=False)
    input_codes: str = struct.field(pytree_node=False, default="")
    shaped: Arrangement | None = struct.field(pytree_node=False, default=None)
    weight: str = struct.field(pytree_node=False, default="kernel")  # the kernel's key
    input_quantizer: AnyQuantizer = struct.field(pytree_node=False, default=None)

    @property
    def arrangement(self) -> Arrangement:
        return self.shaped or Arrangement.plain(self.shape)


def mark_of(layer: "QuantizedLayer", arrangement: Arrangement) -> Mark:
    shape = arrangement.product_shape
    return Mark(
        layer.kernel_quantizer,
        arrangement.shape,
        settings_of(layer, shape),
        input_codes_of(layer, shape),
        None if arrangement.is_plain else arrangement,
        layer._weight,
        calibrated_part(layer.input_quantizer),
    )


def calibrated_part(quantizer: AnyQuantizer) -> AnyQuantizer:
    """Marks are compared, so they hold an input quantizer only if `calibrate` has work to do."""
    return quantizer if isinstance(quantizer, Uniform | Lsq) else None


def is_marked(node: Any) -> bool:
    """Whether this is the params of one layer whose quantized kernel is not frozen yet."""
    return isinstance(node, Mapping) and MARK in node and ("kernel" in node or "embedding" in node)


def marks(variables: Mapping[str, Any]) -> dict[tuple[str, ...], Mark]:
    """The mark of each layer in `variables`, by the layer's path."""
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    found = {path[:-1]: entry for path, entry in entries.items() if path[-1:] == (MARK,)}
    for path, mark in found.items():
        if not isinstance(mark, Mark):
            raise ValueError(
                f"The variables no longer say how {'/'.join((*path, 'kernel'))} is quantized. "
                "Restore a checkpoint into the tree from the module's init, as "
                "flax.serialization.from_bytes does, not as raw dicts."
            )
    return found


class QuantizedLayer(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """The arguments and parameters that all layers have in common."""

    input_quantizer: AnyQuantizer = SteSign()
    kernel_quantizer: AnyQuantizer = SteSign()
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None
    precision: PrecisionLike = None

    _weight = "kernel"  # its key in the params

    @nn.nowrap
    def _parameters(
        self,
        x: jax.Array | None,
        arrangement: Arrangement,
        bias_shape: tuple[int, ...] | None = None,
        inits: tuple[Initializer, Initializer] | None = None,
    ) -> _functional.Parameters:
        """For a call on `x`, from which a learned quantizer may take its first value."""
        _functional.check(self)
        kernel_init, bias_init = inits or (self.kernel_init, self.bias_init)
        kernel, bias = self._kernel(arrangement, kernel_init), None
        if self.use_bias:
            shape = arrangement.arranged[-1:] if bias_shape is None else bias_shape
            bias = self.param("bias", bias_init, shape, self.param_dtype)

        held: Any = {name: self.get_variable("params", name) for name in _extras.CALIBRATED}
        extras = {name: value for name, value in held.items() if value is not None}
        *_, depth, columns = arrangement.arranged
        sides: Any = {"input": (x, depth * getattr(self, "feature_group_count", 1))}
        sides |= {} if isinstance(kernel, FrozenKernel) else {"kernel": (kernel, columns)}
        for side, operand in sides.items():
            if isinstance(quantizer := getattr(self, f"{side}_quantizer"), Learned):
                name = _extras.learned_name(side, quantizer)
                extras[name] = self.param(name, lambda _, q=quantizer, o=operand: q._initial(*o))
        return _functional.Parameters(kernel, bias, extras)

    @nn.nowrap
    def _kernel(self, arrangement: Arrangement, init: Initializer) -> Any:
        kernel: Any = self.get_variable("params", self._weight)
        if kernel is None and self.is_initializing() and self.kernel_quantizer is not None:
            self.put_variable("params", MARK, mark_of(self, arrangement))
        if not isinstance(kernel, FrozenKernel):
            latent = self.param(self._weight, init, arrangement.shape, self.param_dtype)
            return arrangement.apply(latent)
        if kernel.shape != arrangement.arranged:
            raise ValueError(
                f"{self.name or 'This layer'} needs a kernel of shape {arrangement.arranged} for "
                f"these inputs, but the frozen one has shape {kernel.shape}."
            )
        if kernel.format.quantizer != (own := name_of(self.kernel_quantizer)):
            raise ValueError(
                f"{self.name or 'This layer'} has the kernel_quantizer {own!r}, but its variables "
                f"come from an init with {kernel.format.quantizer!r} and were frozen with that. "
                "Copy the trained arrays into the tree from this module's init, and freeze that."
            )
        return kernel


class Dense(QuantizedLayer):
    """`layers.Linear` for linen, with the arguments of `nn.Dense`.

    >>> layer, x = Dense(1, kernel_init=nn.initializers.ones), jnp.array([0.5, -2.0, 0.1])
    >>> layer.apply(layer.init(jax.random.key(0), x), x)
    Array([1.], dtype=float32)
    """

    features: int

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        features = _inputs.as_int(self.features, "features", minimum=0)
        return Arrangement.plain((x.shape[-1], features))

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        return _functional.dense(self, x, self._parameters(x, self._arrangement(x)))


class Conv(QuantizedLayer):
    """`layers.Conv` for linen, with the arguments of `nn.Conv`."""

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] | None = 1
    padding: Padding = "SAME"
    pad_value: float = 0
    kernel_dilation: int | Sequence[int] | None = 1
    feature_group_count: int = 1

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        features = _inputs.as_int(self.features, "features", minimum=0)
        groups = self.feature_group_count
        return Arrangement.plain(
            _functional.kernel_shape(self.kernel_size, x.shape[-1], features, groups)
        )

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        arrangement = self._arrangement(x)
        return _functional.conv(
            self, len(arrangement.shape) - 2, x, self._parameters(x, arrangement)
        )


class RPReLU(nn.Module):
    """`layers.RPReLU` for linen."""

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        parameters = (
            self.param(name, nn.initializers.constant(value), x.shape[-1:], self.param_dtype)
            for name, value in _rprelu.INITIAL.items()
        )
        return _rprelu.rprelu(x, self.dtype, *parameters)

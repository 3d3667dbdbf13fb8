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
from bnnjax.layers import _functional
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._quantizers import AnyQuantizer, name_of
from bnnjax.layers._settings import input_codes_of, settings_of
from bnnjax.quant import SteSign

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


def mark_of(layer: "QuantizedLayer", shape: tuple[int, ...]) -> Mark:
    return Mark(
        layer.kernel_quantizer, shape, settings_of(layer, shape), input_codes_of(layer, shape)
    )


def is_marked(node: Any) -> bool:
    """Whether this is the params of one layer whose quantized kernel is not frozen yet."""
    return isinstance(node, Mapping) and MARK in node and "kernel" in node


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
    """The arguments and parameters that `Dense` and `Conv` have in common."""

    input_quantizer: AnyQuantizer = SteSign()
    kernel_quantizer: AnyQuantizer = SteSign()
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None
    precision: PrecisionLike = None

    @nn.nowrap
    def _weights(self, shape: tuple[int, ...]) -> tuple[Any, jax.Array | None]:
        _functional.check(self)
        kernel: Any = self.get_variable("params", "kernel")
        if kernel is None and self.is_initializing() and self.kernel_quantizer is not None:
            self.put_variable("params", MARK, mark_of(self, shape))
        if not isinstance(kernel, FrozenKernel):
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        elif kernel.shape != shape:
            raise ValueError(
                f"{self.name or 'This layer'} needs a kernel of shape {shape} for these inputs, "
                f"but the frozen one has shape {kernel.shape}."
            )
        elif kernel.format.quantizer != (own := name_of(self.kernel_quantizer)):
            raise ValueError(
                f"{self.name or 'This layer'} has the kernel_quantizer {own!r}, but its variables "
                f"come from an init with {kernel.format.quantizer!r} and were frozen with that. "
                "Copy the trained arrays into the tree from this module's init, and freeze that."
            )
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, shape[-1:], self.param_dtype)


class Dense(QuantizedLayer):
    """`layers.Linear` for linen, with the arguments of `nn.Dense`.

    >>> layer, x = Dense(1, kernel_init=nn.initializers.ones), jnp.array([0.5, -2.0, 0.1])
    >>> layer.apply(layer.init(jax.random.key(0), x), x)
    Array([1.], dtype=float32)
    """

    features: int

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        features = _inputs.as_int(self.features, "features", minimum=0)
        return _functional.dense(self, x, *self._weights((x.shape[-1], features)))


class Conv(QuantizedLayer):
    """`layers.Conv` for linen, with the arguments of `nn.Conv`."""

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] | None = 1
    padding: Padding = "SAME"
    pad_value: float = 0
    kernel_dilation: int | Sequence[int] | None = 1
    feature_group_count: int = 1

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        features = _inputs.as_int(self.features, "features", minimum=0)
        shape = _functional.kernel_shape(
            self.kernel_size, x.shape[-1], features, self.feature_group_count
        )
        return _functional.conv(self, len(shape) - 2, x, *self._weights(shape))

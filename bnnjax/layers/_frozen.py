"""The form in which a frozen layer keeps its kernel."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from bnnjax._core import _scales
from bnnjax._core._code import Code, code_of
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray, checked_code, pack_held, unchecked_quantized
from bnnjax.layers import _quantizers
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._operands import Weights

_WHY_UNREADABLE = (
    "A frozen kernel holds packed bits and no longer the weights, so it cannot be read as numbers. "
    "Compute what depends on the latent weights in the kernel_quantizer, as quant.XnorSign does, "
    "or before you freeze the model. nnx.state gives the words."
)
_BINARY_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_READERS = (
    *(side + name for name in _BINARY_OPERATORS for side in ("", "r")),
    *("lt", "le", "gt", "ge", "neg", "pos", "abs", "float", "getitem", "array", "jax_array"),
    "array_function",
)


class Unreadable:
    """Refuses arithmetic, indexing and array methods, and says why."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_WHY_UNREADABLE)

    def __getattr__(self, name: str) -> Any:
        is_array_method = not name.startswith("_") and hasattr(jax.Array, name)
        raise AttributeError(_WHY_UNREADABLE if is_array_method else name)


for _name in _READERS:
    setattr(Unreadable, f"__{_name}__", Unreadable._refuse)


@dataclasses.dataclass(frozen=True)
class KernelFormat:
    """What the arrays of a frozen kernel do not say."""

    size: int  # the length of axis -2
    code: Code | None  # None for a kernel that stays in float
    dtype: np.dtype  # of the latent weights, which still takes part in dtype promotion
    quantizer: str  # the `name_of` what made it
    settings: str  # the `settings_of` its layer
    input_codes: str = ""  # the `input_codes_of` its layer


@struct.dataclass
class FrozenKernel(Unreadable):
    """Quantized weights with no latent copy. Leading axes, if any, stack layers."""

    data: jax.Array  # packed words, or else the quantized values in float
    scale: jax.Array | None
    zero_point: jax.Array | None
    format: KernelFormat = struct.field(pytree_node=False)
    implementation: Implementation | None = struct.field(pytree_node=False, default=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-2], self.format.size, self.data.shape[-1])

    @property
    def dtype(self) -> np.dtype:
        return self.format.dtype

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def codes(self) -> PackedArray | None:
        if (code := self.format.code) is None:
            return None
        return PackedArray(self.data, self.format.size, code.bits, code.encoding, -2)

    @property
    def encoded(self) -> Weights | None:
        if (codes := self.codes) is None or self.scale is None:
            return codes
        return unchecked_quantized(
            codes, self.scale, 0 if self.zero_point is None else self.zero_point
        )


def freeze_kernel(
    quantizer: AnyQuantizer, kernel: jax.Array, rank: int, settings: str, input_codes: str
) -> FrozenKernel:
    """`kernel` has `rank` axes of its own. Each layer of a stack gets its own scales."""
    if kernel.ndim > rank:
        return jax.vmap(lambda k: freeze_kernel(quantizer, k, rank, settings, input_codes))(kernel)
    name = _quantizers.name_of(quantizer)
    in_float = KernelFormat(kernel.shape[-2], None, kernel.dtype, name, settings, input_codes)
    if (encoded := _encoded_as_called(quantizer, kernel)) is None:
        values = _quantizers.values(_quantizers.private_copy(quantizer), kernel)
        return FrozenKernel(values, None, None, in_float)
    codes = encoded.codes if isinstance(encoded, QuantizedArray) else encoded
    if not isinstance(codes, PackedArray):
        if (code := code_of(codes.dtype)) is None:
            raise TypeError(f"A kernel's codes must be packed, int8 or uint8, got {codes.dtype}.")
        codes = pack_held(codes, code, -2)
    code = checked_code(codes, "kernel", axis=-2)
    scale = zero_point = None
    if isinstance(encoded, QuantizedArray):
        scale = _leaf(encoded.scale, np.float32, rank)
        if not _scales.is_zero(encoded.zero_point):
            zero_point = _leaf(encoded.zero_point, np.int32, rank)
    return FrozenKernel(codes.words, scale, zero_point, dataclasses.replace(in_float, code=code))


def _encoded_as_called(quantizer: AnyQuantizer, kernel: jax.Array) -> Weights | None:
    """A call may change the quantizer's state before it rounds or after, so both are tried."""
    before = _quantizers.encode_kernel(quantizer, kernel, None)
    if before is None or not isinstance(quantizer, nnx.Module):
        return before
    quantizer = nnx.clone(quantizer)
    values, is_steady = _quantizers.call(quantizer, kernel)
    if is_steady:
        return before
    after: Any = _quantizers.encode_kernel(quantizer, kernel, None)
    errors = [abs(codes._values() - values.astype(jnp.float32)).sum() for codes in (before, after)]
    return jax.tree.map(lambda old, new: jnp.where(errors[0] <= errors[1], old, new), before, after)


def _leaf(part: Any, dtype: type, rank: int) -> jax.Array:
    """Even a static number becomes an array, so that checkpoints hold it."""
    return _scales.with_rank(jnp.asarray(part, dtype), rank)

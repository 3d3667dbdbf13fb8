"""A layer's kernel: how it is encoded, and the form in which a frozen layer keeps it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from bnnjax import quant
from bnnjax._core import _scales
from bnnjax._core._code import Code, code_of
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray, checked_code, pack_held, unchecked_quantized
from bnnjax.ops import _products

AnyQuantizer = Callable[[jax.Array], jax.Array] | None


@dataclasses.dataclass(frozen=True)
class KernelFormat:
    """What the arrays of a frozen kernel do not say."""

    size: int  # the length of axis -2
    code: Code | None  # None for a kernel that stays in float
    dtype: np.dtype  # of the latent weights, which still takes part in dtype promotion
    quantizer: str  # the `quantizer_name` of what made it
    settings: str  # the `settings_of` its layer


@struct.dataclass
class FrozenKernel:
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
    def encoded(self) -> _products.Weights | None:
        if (code := self.format.code) is None:
            return None
        codes = PackedArray(self.data, self.format.size, code.bits, code.encoding, -2)
        if self.scale is None:
            return codes
        return unchecked_quantized(
            codes, self.scale, 0 if self.zero_point is None else self.zero_point
        )


def encode(
    quantizer: AnyQuantizer, x: jax.Array, axis: int, implementation: Implementation | None
) -> _products.Weights | None:
    """The codes of `quantizer(x)`, with no gradient; None if the quantizer has none."""
    if not has_codes(quantizer):
        return None
    if isinstance(quantizer, nnx.Module):  # its own parameters learn through `__call__`
        graph, state = nnx.split(quantizer)
        quantizer = nnx.merge(graph, jax.lax.stop_gradient(state))
    encoded = quantizer.encode(jax.lax.stop_gradient(x), axis, implementation)  # type: ignore[union-attr]
    if not isinstance(encoded, PackedArray | QuantizedArray) or encoded.shape != x.shape:
        raise TypeError(
            f"{quantizer!r}.encode must return a PackedArray or a QuantizedArray of shape "
            f"{x.shape}, got {type(encoded).__name__} of shape {getattr(encoded, 'shape', None)}."
        )
    return encoded


def encode_kernel(
    quantizer: AnyQuantizer, kernel: jax.Array, implementation: Implementation | None
) -> _products.Weights | None:
    """The kernel as a packed product takes it; None if there is no such form."""
    encoded = encode(quantizer, kernel, -2, implementation)
    return encoded if encoded is not None and _products.scales_factor_out((), encoded) else None


def has_codes(quantizer: AnyQuantizer) -> bool:
    return hasattr(quantizer, "encode")


def quantizer_name(quantizer: AnyQuantizer) -> str:
    """Tells our quantizers apart by their values, whatever their gradients. Saved files hold it."""
    if quantizer is None:
        return "float"
    kind = type(quantizer)
    if kind in (quant.SteSign, quant.ApproxSign, quant.SwishSign):
        return "sign"
    if kind is not getattr(quant, kind.__name__, None):
        return "custom"
    arguments = (value for name, value in vars(quantizer).items() if name != "clip_value")
    return " ".join(map(str, (kind.__name__, *arguments)))


def quantized(quantizer: AnyQuantizer, x: jax.Array) -> jax.Array:
    return x if quantizer is None else quantizer(x)


def freeze_kernel(
    quantizer: AnyQuantizer, kernel: jax.Array, rank: int, settings: str
) -> FrozenKernel:
    """`kernel` has `rank` axes of its own. Each layer of a stack gets its own scales."""
    if kernel.ndim > rank:
        return jax.vmap(lambda one: freeze_kernel(quantizer, one, rank, settings))(kernel)
    in_float = KernelFormat(
        kernel.shape[-2], None, np.dtype(kernel.dtype), quantizer_name(quantizer), settings
    )
    encoded = encode_kernel(quantizer, kernel, None)
    if encoded is None:
        return FrozenKernel(quantized(quantizer, kernel), None, None, in_float)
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


def _leaf(part: Any, dtype: type, rank: int) -> jax.Array:
    """Even a static number becomes an array, so that checkpoints hold it."""
    return _scales.with_rank(jnp.asarray(part, dtype), rank)

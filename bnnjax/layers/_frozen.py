"""The form in which a frozen layer keeps its kernel."""

import dataclasses
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

from bnnjax._core import _scales
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import Code, code_of
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code, pack_held
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.layers import _extras, _quantizers
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._operands import Weights

_WHY_UNREADABLE = (
    "A frozen kernel holds packed bits and no longer the weights, so it cannot be read as numbers. "
    "Compute what depends on the latent weights in the kernel_quantizer, as quant.XnorSign does, "
    "or before you freeze the model. nnx.state gives the words."
)
_ARRAYS = ("data", "scale", "zero_point", "offset")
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
    block_size: int | None = None  # along axis -2
    has_offset: bool = False


@dataclasses.dataclass(frozen=True)
class FrozenKernel(Unreadable):
    """Quantized weights with no latent copy. Leading axes, if any, stack layers. A pytree.

    The offset is a child only where there is one. Even as None it would change the tree, and
    released checkpoints would no longer fit.
    """

    data: jax.Array  # packed words, or else the quantized values in float
    scale: jax.Array | None
    zero_point: jax.Array | None
    format: KernelFormat
    implementation: Implementation | None = None
    offset: jax.Array | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _register(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = (field.name for field in dataclasses.fields(self))
        static = tuple((name, getattr(self, name)) for name in names if name not in _ARRAYS)
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in _arrays(self).items()], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        return cls(**dict(zip(_ARRAYS, children, strict=False)), **dict(static))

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
        parts = (0 if part is None else part for part in (self.zero_point, self.offset))
        blocking = Blocking(size, -2) if (size := self.format.block_size) else None
        return unchecked_quantized(codes, self.scale, *parts, blocking=blocking)


def _arrays(kernel: FrozenKernel) -> dict[str, Any]:
    names = _ARRAYS if kernel.format.has_offset else _ARRAYS[:-1]
    return {name: getattr(kernel, name) for name in names}


def _register(cls: type[FrozenKernel]) -> None:
    def from_state(kernel: FrozenKernel, state: dict[str, Any]) -> FrozenKernel:
        if set(state) != set(arrays := _arrays(kernel)):
            raise ValueError(
                f"The checkpoint has {sorted(state)} at {serialization.current_path()}, but the "
                f"frozen kernel there has {sorted(arrays)}. Restore it into variables that were "
                "frozen with the same quantizer."
            )
        return kernel.replace(**serialization.from_state_dict(arrays, state))

    jax.tree_util.register_pytree_with_keys_class(cls)
    serialization.register_serialization_state(
        cls, lambda kernel: serialization.to_state_dict(_arrays(kernel)), from_state
    )


_register(FrozenKernel)


def freeze_kernel(
    quantizer: AnyQuantizer,
    kernel: jax.Array,
    extras: _extras.Extras,
    rank: int,
    settings: str,
    input_codes: str,
) -> FrozenKernel:
    """`kernel` is arranged, with `rank` axes of its own. A stack gets scales for each layer."""
    if kernel.ndim > rank:
        return jax.vmap(
            lambda k, own: freeze_kernel(quantizer, k, own, rank, settings, input_codes),
            (0, _extras.stacked_axes(extras, rank)),
        )(kernel, dict(extras))
    kernel = _extras.whole_along(-2, kernel, quantizer)
    name, quantizer = _quantizers.name_of(quantizer), _extras.for_kernel(quantizer, extras, rank)
    in_float = KernelFormat(kernel.shape[-2], None, kernel.dtype, name, settings, input_codes)
    if (encoded := _encoded_as_called(quantizer, kernel)) is None:
        values = _quantizers.values(_quantizers.private_copy(quantizer), kernel)
        return FrozenKernel(values, None, None, in_float)
    return packed_kernel(encoded, in_float)


def packed_kernel(encoded: Weights, in_float: KernelFormat) -> FrozenKernel:
    """`in_float` is the format that the kernel would have without codes."""
    codes = encoded.codes if isinstance(encoded, QuantizedArray) else encoded
    if not isinstance(codes, PackedArray):
        if (code := code_of(codes.dtype)) is None:
            raise TypeError(f"A kernel's codes must be packed, int8 or uint8, got {codes.dtype}.")
        codes = pack_held(codes, code, -2)
    packed = dataclasses.replace(in_float, code=checked_code(codes, "kernel", axis=-2))
    if not isinstance(encoded, QuantizedArray):
        return FrozenKernel(codes.words, None, None, packed)

    def leaf(part: Any, dtype: type) -> jax.Array:
        """Even a static number becomes an array, so that checkpoints hold it."""
        keeps_dtype = encoded.block_size and not _scales.is_static(part)  # which may be narrow
        return _scales.with_rank(jnp.asarray(part, None if keeps_dtype else dtype), codes.ndim)

    zero_point, offset = (
        None if _scales.is_zero(part) else leaf(part, dtype)
        for part, dtype in ((encoded.zero_point, np.int32), (encoded.offset, np.float32))
    )
    packed = dataclasses.replace(
        packed, block_size=encoded.block_size, has_offset=offset is not None
    )
    scale = leaf(encoded.scale, np.float32)
    return FrozenKernel(codes.words, scale, zero_point, packed, offset=offset)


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

"""`PackedArray`, and lossless conversion to and from bit planes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bnnjax._core import _bits, _bytes, _indexing, _inputs, _scales, _vmap
from bnnjax._core._array_protocol import ArrayProtocol
from bnnjax._core._code import Code, Encoding

# `pack` checks this many values at a time, since the check works in float64.
_CHECKED_AT_ONCE = 2**16


class Array(ArrayProtocol):
    """What both array types share."""

    def __matmul__(self, other: Any) -> jax.Array:
        from bnnjax import ops  # which imports this module

        return ops.matmul(self, other)  # type: ignore[arg-type]

    def __rmatmul__(self, other: Any) -> jax.Array:
        return Array.__matmul__(other, self)


@dataclasses.dataclass(frozen=True, eq=False)
class PackedArray(Array):
    """Small integers, stored as bit planes along one axis. A pytree with one leaf.

    Make one with `pack`, `binarize` or `from_bytes`. It can be indexed and transposed like any
    array, as long as no word is cut:

    >>> p = pack([[1, -1, 1], [1, 1, -1]])
    >>> np.asarray(p[1]).tolist(), (p @ p.T).tolist()
    ([1, 1, -1], [[3, -1], [-1, 3]])

    Attributes:
        words: uint32, of the logical array's rank. The packed axis holds `bits * ceil(size / 32)`
            words: whole planes, lowest first. Element `i` is bit `i % 32` of a plane's word
            `i // 32`. Unused bits are written as 0, and ignored when read.
        size: The logical length of the packed axis.
        bits: The bits per element, 1 to 8.
        encoding: An `n`-bit code `c` stands for `2c - (2**n - 1)` if `"bipolar"`, for `c` if
            `"unsigned"`, and for its two's-complement value if `"signed"`.
        axis: The packed axis. Negative, so that stacking, `vmap` and `scan` leave it valid.
    """

    words: jax.Array
    size: int
    bits: int
    encoding: Encoding
    axis: int

    replace = dataclasses.replace

    @classmethod
    def from_bytes(
        cls, data: Any, size: int | None = None, bitorder: Literal["big", "little"] = "big"
    ) -> Self:
        """Signs from `np.packbits(x >= 0, axis=-1)`: a set bit is +1. Nothing is unpacked.

        >>> np.asarray(PackedArray.from_bytes([0b1011_0000], size=5)).tolist()
        [1, -1, 1, 1, -1]

        Args:
            data: uint8 [..., ceil(size / 8)], or `bytes`. int8 is read as sentence-transformers
                writes it, with 128 taken off each byte.
            size: The signs in a row. By default, eight for each byte.
            bitorder: As in `np.packbits`.
        """
        order, array = (
            _inputs.one_of(bitorder, "bitorder", ("big", "little")),
            _bytes.as_bytes(data),
        )
        most = 8 * array.shape[-1]
        size = most if size is None else _inputs.as_int(size, "size", minimum=0)
        if not most - 8 < size <= most:
            raise ValueError(
                f"size must be from {max(most - 7, 0)} to {most} for rows of {most // 8} bytes, "
                f"got {size}. To keep fewer signs, slice data to {(size + 7) // 8} bytes."
            )
        return cls(_bytes.to_words(array, size, order), size, 1, "bipolar", -1)

    def to_bytes(self, bitorder: Literal["big", "little"] = "big") -> jax.Array:
        """`np.packbits(values > 0, axis=-1)`, for one bit that is packed on the last axis.

        >>> pack([1, -1, 1, 1, -1]).to_bytes().tolist()
        [176]
        """
        order = _inputs.one_of(bitorder, "bitorder", ("big", "little"))
        code = checked_code(self, "array")
        if code.highest != 1 or code.bits != 1 or self.axis != -1:
            raise ValueError(
                "to_bytes takes 1-bit bipolar or unsigned values that are packed on the last axis, "
                f"got {code} on axis {self.axis}. Transpose the array, or read its .words."
            )
        return _bytes.from_words(self.words, self.size, order)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the unpacked array."""
        return _bits.with_length(self.words.shape, self.axis, self.size)

    @property
    def ndim(self) -> int:
        return len(self.words.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the packed words take."""
        return 4 * self.words.size

    def _values(self) -> jax.Array:
        return unpack(self)

    def _take(self, index: _indexing.Index) -> Self:
        bits, words = checked_code(self, "array").bits, jnp.asarray(self.words)
        words, size, axis = _indexing.take_words(words, self.size, bits, self.axis, index)
        return type(self)(words, size, bits, self.encoding, axis)

    def _transposed(self, order: tuple[int, ...]) -> Self:
        bits = checked_code(self, "array").bits
        axis = order.index(self.ndim + self.axis) - self.ndim
        return type(self)(self.words.transpose(order), self.size, bits, self.encoding, axis)


_Layout = tuple[int, int, Encoding, int]
_LAYOUT = ("size", "bits", "encoding", "axis")
_WORDS = jax.tree_util.GetAttrKey("words")


def _flatten(p: PackedArray) -> tuple[tuple[Any], _Layout]:
    return (_vmap.guarded(p.words, p.axis, "packed axis"),), (p.size, p.bits, p.encoding, p.axis)


def _flatten_with_keys(p: PackedArray) -> tuple[list[Any], _Layout]:
    return [(_WORDS, p.words)], _flatten(p)[1]


def _unflatten(layout: _Layout, leaves: Any) -> PackedArray:
    (words,) = leaves
    _vmap.check_unflattened(words, layout[-1], "packed axis")
    return PackedArray(words, *layout)


def _to_state(p: PackedArray) -> dict[str, Any]:
    """Stores the layout too, since different layouts can have words of the same shape."""
    layout = {name: getattr(p, name) for name in _LAYOUT}
    return {"words": serialization.to_state_dict(p.words)} | layout


def _from_state(p: PackedArray, state: Any) -> PackedArray:
    where = f"at {serialization.current_path()}"
    if not isinstance(state, Mapping) or set(state) - set(_LAYOUT) != {"words"}:
        raise ValueError(
            f"The target has a PackedArray {where}, but the checkpoint does not. Restore it into "
            "a target that is packed as it was."
        )
    for name in _LAYOUT:
        if name in state and state[name] != getattr(p, name):  # older checkpoints lack these
            raise ValueError(
                f"The checkpoint's PackedArray {where} has {name}={state[name]!r}, but the "
                f"target's has {name}={getattr(p, name)!r}. Restore it into an array that is "
                "packed as it was."
            )
    return p.replace(words=serialization.from_state_dict(p.words, state["words"], "words"))


jax.tree_util.register_pytree_with_keys(PackedArray, _flatten_with_keys, _unflatten, _flatten)
serialization.register_serialization_state(PackedArray, _to_state, _from_state)


def pack(
    values: _inputs.ArrayLike, bits: int = 1, encoding: Encoding = "bipolar", axis: int = -1
) -> PackedArray:
    """Packs small integers along `axis`, without loss.

    A value that the encoding cannot hold raises a `ValueError`. Under `jit` and other transforms
    the values cannot be seen, so each becomes the nearest value that the encoding holds, or the
    lower of two: one bipolar bit turns 0 into -1. NaN becomes the lowest. To round real numbers,
    use `quant.quantize`.

    >>> p = pack([[1, 0, -1], [0, 1, 1]], bits=2, encoding="signed")
    >>> p.shape, p.words.shape
    ((2, 3), (2, 2))

    Args:
        values: Whole numbers, of any integer, float or bool dtype and any length.
        bits: The bits per element, 1 to 8.
        encoding: `"bipolar"` (the odd integers up to `2**bits - 1` in magnitude), `"unsigned"` or
            `"signed"` (two's complement).
        axis: The axis to pack: -1 for activations, -2 for weights.
    """
    code = Code(bits, encoding)
    array = _inputs.as_array(values, "values")
    axis = _inputs.negative_axis(axis, array.ndim)
    if _scales.is_visible(array):
        _check_held(np.asarray(array), code)
    if array.dtype == np.longdouble:
        array = array.astype(np.float32)
    return pack_held(array, code, axis)


def unpack(packed: PackedArray) -> jax.Array:
    """The values of a packed array, as int32.

    >>> unpack(pack([3, -1, 1], bits=2))
    Array([ 3, -1,  1], dtype=int32)
    """
    code = checked_code(packed, "packed")
    return _unpack_values(packed.words, code, packed.size, packed.axis)


def checked_code(packed: PackedArray, name: str, axis: int | None = None) -> Code:
    """Checks that the words fit the static fields and are packed on `axis`. Returns the code."""
    if isinstance(packed, Array) and not isinstance(packed, PackedArray):
        raise TypeError(
            f"{name} must be a PackedArray, got a QuantizedArray: pass its .codes, or get its real "
            "values from quant.dequantize."
        )
    if not isinstance(packed, PackedArray):
        where = "" if axis is None else f", axis={axis}"
        raise TypeError(
            f"{name} must be a PackedArray, got {type(packed).__name__}: "
            f"use pack({name}{where}) or binarize({name}{where})."
        )
    code = Code(packed.bits, packed.encoding)
    words = packed.words
    if getattr(words, "dtype", None) != np.uint32:
        given = getattr(words, "dtype", type(words).__name__)
        raise TypeError(f"{name}.words must be a uint32 array, got {given}.")
    expected = code.bits * _bits.word_count(packed.size)
    if not -words.ndim <= packed.axis < 0 or words.shape[packed.axis] != expected:
        raise ValueError(
            f"{name} holds {packed.size} {code} values on axis {packed.axis}, so its words need "
            f"length {expected} on that (negative) axis, but have shape {words.shape}. The packed "
            "axis cannot be mapped, sliced or split: map another axis, or pack afterwards."
        )
    if axis is not None and packed.axis != axis:
        raise ValueError(
            f"{name} must be packed on axis {axis}, got axis {packed.axis} of shape "
            f"{packed.shape}: pass axis={axis} when packing it."
        )
    return code


def kind_of(codes: PackedArray | jax.Array) -> Code | np.dtype:
    return Code(codes.bits, codes.encoding) if isinstance(codes, PackedArray) else codes.dtype


def pack_held(values: jax.Array | np.ndarray, code: Code, axis: int) -> PackedArray:
    """`pack` without its check, which would read the values back from the device."""
    axis = _inputs.negative_axis(axis, values.ndim)
    words = _packer(code, axis)(values)
    return PackedArray(words, values.shape[axis], code.bits, code.encoding, axis)


def _check_held(values: np.ndarray, code: Code) -> None:
    flags: Any = ("external_loop", "buffered", "zerosize_ok")
    checked = 0
    for part in np.nditer(values, flags, buffersize=_CHECKED_AT_ONCE, order="C"):
        held = code.holds(part)
        if held.all():
            checked += held.size
            continue
        index = tuple(int(i) for i in np.unravel_index(checked + np.argmin(held), values.shape))
        raise ValueError(
            f"values has {values[index]} at index {index}, but {code} holds only "
            f"{code.describe_values()}. Choose other bits or another encoding, or round with "
            "binarize or quant.quantize."
        )


def packer_name(code: Code, axis: int) -> str:
    """The name of the jitted call that packs such values, by which `fuse` finds it in a jaxpr."""
    return f"pack {code} on axis {axis}"


@functools.cache
def _packer(code: Code, axis: int) -> Callable[[Any], jax.Array]:
    def packer(values: jax.Array) -> jax.Array:
        if axis != -1 or code.bits == 1 or jax.typeof(values).sharding.spec[-1] is not None:
            return _bits.pack_values(values, code, axis)
        from bnnjax.ops._binarize import planes_of  # which imports this module

        return planes_of(code.encode(values), code.bits)

    packer.__name__ = packer_name(code, axis)
    return jax.jit(packer)


_unpack_values = jax.jit(_bits.unpack_values, static_argnums=(1, 2, 3))

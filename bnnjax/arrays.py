"""The array types, and lossless conversion to and from bit planes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct

from bnnjax._core import _bits, _bytes, _indexing, _inputs, _scales
from bnnjax._core._array_protocol import ArrayProtocol
from bnnjax._core._code import Code, Encoding, range_of
from bnnjax._core._packed_axis import LastShape, Misplaced, last_shape

# `pack` checks this many values at a time, since the check works in float64.
_CHECKED_AT_ONCE = 2**16


class _Array(ArrayProtocol):
    def __matmul__(self, other: Any) -> jax.Array:
        from bnnjax import ops  # which imports this module

        return ops.matmul(self, other)  # type: ignore[arg-type]

    def __rmatmul__(self, other: Any) -> jax.Array:
        return _Array.__matmul__(other, self)


@struct.dataclass(eq=False)
class PackedArray(_Array):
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
    size: int = struct.field(pytree_node=False)
    bits: int = struct.field(pytree_node=False)
    encoding: Encoding = struct.field(pytree_node=False)
    axis: int = struct.field(pytree_node=False)
    _last_shape: LastShape = struct.field(pytree_node=False, default=LastShape(), repr=False)

    def __post_init__(self) -> None:
        length = self.bits * _bits.word_count(self.size)
        vars(self)["_last_shape"] = last_shape(self._last_shape, self.words, self.axis, length)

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


class Unrounded(NamedTuple):
    """What `quantize` was given under a transform. Gradients pass straight through to it."""

    values: jax.Array
    scale_is_given: bool  # if not, the scale follows from the values and has no gradient of its own


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class QuantizedArray(_Array):
    """Real numbers as integer codes: `real = scale * (codes - zero_point)`. A pytree.

    Make one with `quant.quantize`, or from codes that you already have:

    >>> q = QuantizedArray(np.int8([[3, -1]]), scale=0.5, zero_point=1)
    >>> q.shape, q.scale
    ((1, 2), 0.5)

    Attributes:
        codes: A `PackedArray`, or a plain integer array.
        scale: Positive and finite. A single number stays static under `jit`. An array is a leaf
            that has the codes' rank and broadcasts to their shape.
        zero_point: The code of real zero, within the codes' range: static or a leaf, like `scale`.
    """

    codes: PackedArray | jax.Array
    scale: float | jax.Array
    zero_point: int | jax.Array
    # No part of the pytree, so it does not leave the function that is being traced.
    _unrounded: Unrounded | None = dataclasses.field(default=None, repr=False)

    def __init__(
        self,
        codes: PackedArray | _inputs.ArrayLike,
        scale: _inputs.ArrayLike,
        zero_point: _inputs.ArrayLike = 0,
    ) -> None:
        if not isinstance(codes, PackedArray):
            codes = integer_array(codes, "codes")
        scale = _scales.checked_scale(scale, codes.shape)
        zero_point = _scales.checked_zero_point(zero_point, codes.shape, *range_of(kind_of(codes)))
        vars(self).update(vars(unchecked_quantized(codes, scale, zero_point)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def nbytes(self) -> int:
        """The bytes that the codes take, with any scales and zero points that are arrays."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def _values(self) -> jax.Array:
        return real_values(self)

    def _take(self, index: _indexing.Index) -> "QuantizedArray":
        return self._map(lambda x: x[index], lambda part: _indexing.take_broadcast(part, index))

    def _transposed(self, order: tuple[int, ...]) -> "QuantizedArray":
        return self._map(*[lambda x: x.transpose(order)] * 2)

    def _map(self, on_codes: Callable[..., Any], on_part: Callable[..., Any]) -> "QuantizedArray":
        scale, zero_point = (
            part if _scales.is_static(part) else on_part(_scales.with_rank(part, self.ndim))
            for part in (self.scale, self.zero_point)
        )
        unrounded = self._unrounded and self._unrounded._replace(
            values=on_codes(self._unrounded.values)
        )
        return unchecked_quantized(on_codes(self.codes), scale, zero_point, unrounded)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        static = vars(self)["_static"]
        leaves = [name for name in _FIELDS if name not in dict(static)]
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in leaves], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        self = object.__new__(cls)  # JAX passes placeholders here, which no check would accept
        leaves = [name for name in _FIELDS if name not in dict(static)]
        vars(self).update(zip(leaves, children, strict=True), **dict(static), _static=static)
        return self


_FIELDS = ("codes", "scale", "zero_point")


def unchecked_quantized(
    codes: Any, scale: Any, zero_point: Any = 0, unrounded: Unrounded | None = None
) -> QuantizedArray:
    """A `QuantizedArray` from tidy parts. A calibrated scale may be 0, for data that is all 0."""
    parts = dict(zip(_FIELDS, (codes, scale, zero_point), strict=True))
    static = tuple((name, part) for name, part in parts.items() if _scales.is_static(part))
    leaves = [part for part in parts.values() if not _scales.is_static(part)]
    array = QuantizedArray.tree_unflatten(static, leaves)
    vars(array)["_unrounded"] = unrounded
    return array


def centred_codes(q: QuantizedArray) -> jax.Array:
    """`codes - zero_point`, in int32."""
    codes = unpack(q.codes) if isinstance(q.codes, PackedArray) else jnp.asarray(q.codes)
    return codes.astype(jnp.int32) - q.zero_point


def real_values(q: QuantizedArray) -> jax.Array:
    """`scale * (codes - zero_point)`, in float32."""
    steps = centred_codes(q).astype(jnp.float32)
    if q._unrounded is None:
        return steps * q.scale
    scale = q.scale if q._unrounded.scale_is_given else jax.lax.stop_gradient(q.scale)
    return straight_through(steps * scale, q._unrounded.values)


def is_straight_through(operand: Any) -> bool:
    """Whether gradients pass through this operand to the values that it was rounded from."""
    return isinstance(operand, QuantizedArray) and operand._unrounded is not None


@jax.custom_jvp
def straight_through(rounded: jax.Array, unrounded: jax.Array) -> jax.Array:
    """`rounded`, with a slope of 1 with respect to `unrounded`."""
    return rounded


straight_through.defjvps(lambda t, *_: t, lambda t, rounded, *_: t.astype(rounded.dtype))


# Static parts are stored too, so that a checkpoint cannot come back under another scale.
serialization.register_serialization_state(
    QuantizedArray,
    lambda q: {name: serialization.to_state_dict(getattr(q, name)) for name in _FIELDS},
    lambda q, state: unchecked_quantized(
        *(serialization.from_state_dict(getattr(q, name), state[name], name) for name in _FIELDS)
    ),
)


def pack(
    values: _inputs.ArrayLike, bits: int = 1, encoding: Encoding = "bipolar", axis: int = -1
) -> PackedArray:
    """Packs small integers along `axis`, without loss.

    A value that the encoding cannot hold raises a `ValueError`. Under `jit` and other transforms
    the values cannot be seen, so they saturate instead: each becomes the nearest value that the
    encoding holds, and NaN becomes the lowest. To round real numbers, use `quant.quantize`.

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
    """The code of `packed`, once its words agree with its static fields and it lies on `axis`."""
    if isinstance(packed, QuantizedArray):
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
    if isinstance(packed._last_shape, Misplaced):
        raise ValueError(
            f"{name} is packed on axis {packed.axis}, and vmap has mapped it or a later one. "
            "The packed axis cannot be mapped, nor any that follows it: transpose the mapped axis "
            "to the front, or pack afterwards."
        )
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
    """`pack` for values that `code` is known to hold, so that none is read back from the device."""
    axis = _inputs.negative_axis(axis, values.ndim)
    words = _pack_values(values, code, axis)
    return PackedArray(words, values.shape[axis], code.bits, code.encoding, axis)


def integer_array(value: _inputs.ArrayLike, name: str) -> jax.Array:
    """An integer array of at most 32 bits; wider host data is narrowed only if it fits."""
    array = _inputs.as_array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be an integer array, got {array.dtype}: "
            "use quant.quantize to round real numbers."
        )
    if array.dtype.itemsize < 4 or array.dtype == np.int32:
        return jnp.asarray(array)
    if _scales.is_visible(array) and ((host := np.asarray(array)) != host.astype(np.int32)).any():
        raise ValueError(f"{name} must fit int32, got values from {host.min()} to {host.max()}.")
    return jnp.asarray(array.astype(np.int32))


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


_pack_values = jax.jit(_bits.pack_values, static_argnums=(1, 2))
_unpack_values = jax.jit(_bits.unpack_values, static_argnums=(1, 2, 3))

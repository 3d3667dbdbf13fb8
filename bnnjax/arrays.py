"""The array types, and lossless conversion to and from bit planes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from bnnjax import _bits, _inputs
from bnnjax._code import Code, Encoding


@struct.dataclass
class PackedArray:
    """Small integers, stored as bit planes along one axis. A pytree with one leaf.

    Make one with `pack` or `binarize`.

    Attributes:
        words: uint32, of the logical array's rank. The packed axis holds `bits * ceil(size / 32)`
            words: whole planes, lowest first. Element `i` is bit `i % 32` of a plane's word
            `i // 32`. Unused bits are 0.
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
    if not _inputs.is_traced(array) and getattr(array, "is_fully_addressable", True):
        _check_held(np.asarray(array), code)
    words = _pack_values(jnp.asarray(array.astype(np.float32)), code, axis)
    return PackedArray(words, array.shape[axis], code.bits, encoding, axis)


def unpack(packed: PackedArray) -> jax.Array:
    """The values of a packed array, as int32.

    >>> unpack(pack([3, -1, 1], bits=2))
    Array([ 3, -1,  1], dtype=int32)
    """
    code = checked_code(packed, "packed")
    return _unpack_values(packed.words, code, packed.size, packed.axis)


def checked_code(packed: PackedArray, name: str, axis: int | None = None) -> Code:
    """The code of `packed`, once its words agree with its static fields and it lies on `axis`."""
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


def _check_held(values: np.ndarray, code: Code) -> None:
    held = code.holds(values)
    if not held.all():
        index = tuple(int(i) for i in np.unravel_index(np.argmin(held), held.shape))
        raise ValueError(
            f"values has {values[index]} at index {index}, but {code} holds only "
            f"{code.describe_values()}. Choose other bits or another encoding, or round with "
            "binarize or quant.quantize."
        )


_pack_values = jax.jit(_bits.pack_values, static_argnums=(1, 2))
_unpack_values = jax.jit(_bits.unpack_values, static_argnums=(1, 2, 3))

"""From real numbers to packed signs, or to the planes of wider codes."""

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._problem import Binarize
from bnnjax._dispatch import _primitives
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray


def binarize(
    x: _inputs.ArrayLike, axis: int = -1, implementation: Implementation | None = None
) -> PackedArray:
    """Packs +1 where `x >= 0` and -1 elsewhere, at one bit per element.

    0.0 and -0.0 give +1. NaN and negative denormals give -1.

    >>> from bnnjax import unpack
    >>> unpack(binarize([0.5, -0.0, -2.0]))
    Array([ 1,  1, -1], dtype=int32)

    Args:
        x: Real numbers. Bool and unsigned dtypes are refused, since every sign would be +1.
        axis: The axis to pack: -1 for activations, -2 for weights.
        implementation: The back end, as in `matmul`.
    """
    array = _inputs.as_array(x, "x")
    axis = _inputs.negative_axis(axis, array.ndim)
    refuse_unsigned(array, "x")
    if isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
        array = np.where(array >= 0, np.float32(1), np.float32(-1))  # narrowing could lose a sign
    elif not _inputs.is_float(array) or array.dtype.itemsize < 2:
        array = array.astype(np.float32)
    (words,) = _primitives.bind(Binarize(axis), implementation, {"lhs": array})
    return PackedArray(words, array.shape[axis], 1, "bipolar", axis)


def planes_of(codes: jax.Array, bits: int) -> jax.Array:
    """The words of codes that have several bits, packed on their last axis."""
    return _primitives.bind(Binarize(-1, planes=bits), None, {"lhs": codes.astype(np.uint8)})[0]


def refuse_unsigned(x: jax.Array | np.ndarray, name: str) -> None:
    """Refuses bool and unsigned values, whose signs would all be +1."""
    if x.dtype == bool:
        raise TypeError(
            f"{name} is bool, and both False and True are >= 0: use pack(2 * {name} - 1) for -1 "
            f"and +1, or pack({name}, encoding='unsigned') for 0 and 1."
        )
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        raise TypeError(
            f"{name} is {x.dtype}, which is never negative, so all its signs would be +1. Centre "
            f"it first, as in {name} - 127.5. For bytes that hold packed bits, use "
            "PackedArray.from_bytes."
        )

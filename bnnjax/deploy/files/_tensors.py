"""How a slot's array is stored as a tensor, and restored from one."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._bits import WORD_BITS, clear_unused, with_length
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import checked_code
from bnnjax.deploy.files._container import DTYPES, Tensor, as_bytes, describe, plain
from bnnjax.deploy.files._slots import Slot

# Words can be mostly unused bits: 31 of 32, in a depthwise kernel. Squeezing those out is slow, so
# it is done for arrays of up to this many words.
_MOST_SQUEEZED_WORDS = 2**13


def stored(name: str, slot: Slot) -> Tensor:
    if _inputs.is_traced(slot.value) or isinstance(slot.value, jax.ShapeDtypeStruct):
        raise TypeError(f"save needs concrete weights, but {name} is traced or abstract.")
    array = np.asarray(slot.value)
    if (slot.packed is not None and array.dtype != np.uint32) or (
        slot.holds_integers and not jnp.issubdtype(array.dtype, jnp.integer)
    ):
        raise TypeError(
            f"{name} should hold integer codes, but is {array.dtype}, so its weights are lost. "
            "Packed weights cannot be averaged or cast: do that to the model before you freeze it."
        )
    if (packed := slot.packed) is not None:
        checked_code(packed, name)
        array = clear_unused(array, packed.size, packed.axis)
        if packed.size % WORD_BITS and 0 < array.size <= _MOST_SQUEEZED_WORDS:
            array = _squeezed(array, packed)
    elif array.dtype.name not in DTYPES.values():
        array = as_bytes(array)
    return Tensor(array, slot.description)


def restored(tensor: Tensor, slot: Slot, path: Path) -> Any:
    """The slot's array, from a tensor whose description has been seen to fit the slot."""
    data, found, shape = tensor.data, plain(tensor.data), slot.value.shape
    if (packed := slot.packed) is not None:
        if found == describe("uint8", (packed.bits, (math.prod(packed.shape) + 7) // 8)):
            return jax.device_put(_words(data, packed))
        dtype = np.dtype(np.uint32)
    else:
        dtype = jnp.dtype(tensor.description.split()[0])
    is_raw = dtype.name not in DTYPES.values()
    if is_raw and found == describe("uint8", (math.prod(shape) * dtype.itemsize,)):
        data = data.view(dtype).reshape(shape)
    elif found != describe(dtype, shape):
        raise ValueError(f"{path} is damaged: it stores {tensor.description} as {found}.")
    return data if _would_change(data) else jax.device_put(data)


def _would_change(data: np.ndarray) -> bool:
    """Whether JAX, without jax_enable_x64, would round or wrap these values."""
    narrow = jax.dtypes.canonicalize_dtype(data.dtype)
    with np.errstate(over="ignore"):
        return narrow != data.dtype and not np.array_equal(
            data.astype(narrow), data, equal_nan=True
        )


def _squeezed(words: np.ndarray, packed: PackedArray) -> np.ndarray:
    """uint8 [planes, ceil(elements / 8)]: each plane's bits in C order, with no gaps."""
    axis = packed.axis
    planes = np.stack(np.split(words.astype("<u4"), packed.bits, axis))
    rows = np.ascontiguousarray(planes.swapaxes(-1, axis)).view(np.uint8)
    bits = np.unpackbits(rows, -1, count=packed.size, bitorder="little").swapaxes(-1, axis)
    return np.packbits(bits.reshape(len(planes), -1), -1, bitorder="little")


def _words(squeezed: np.ndarray, packed: PackedArray) -> np.ndarray:
    """The inverse of `_squeezed`."""
    axis, shape = packed.axis, (packed.bits, *packed.shape)
    bits = np.unpackbits(squeezed, -1, math.prod(packed.shape), "little").reshape(shape)
    unused = np.zeros(with_length(shape, axis, -packed.size % WORD_BITS), np.uint8)
    rows = np.packbits(np.concatenate([bits, unused], axis).swapaxes(-1, axis), -1, "little")
    return np.concatenate(np.ascontiguousarray(rows).view("<u4").swapaxes(-1, axis), axis)

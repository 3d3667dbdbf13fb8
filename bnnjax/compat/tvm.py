"""TVM's binary and bit-serial operators, with its names, defaults, bit order and result types.

TVM puts the first element of a group in a word's most significant bit, and we in the least, so
words are mirrored on their way in and out.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops
from bnnjax._core import _bits, _bytes, _inputs
from bnnjax._core._code import Code
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax._core._stages import Scale
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.ops._matmul import staged_matmul
from bnnjax.quant._numeric import dtype_among

__all__ = ["binarize_pack", "binary_dense", "bitpack", "bitserial_conv2d", "bitserial_dense"]

DType = jax.typing.DTypeLike
_WORDS = ("uint8", "uint16", "uint32", "uint64")
_SUMS = ("int8", "int16", "int32", "int64", *_WORDS)


def binarize_pack(data: ArrayLike, axis: int | None = None) -> jax.Array:
    """Packs `data >= 0` into uint32 words along `axis` (by default the last), which shrinks by 32.

    >>> hex(binarize_pack([1.0] + [-1.0] * 31)[0])
    '0x80000000'
    """
    signs = ops.binarize(data, -1 if axis is None else axis)
    _check_whole_words(signs.size, 32, "axis")
    return _mirror(signs.words)


def binary_dense(data: ArrayLike, weight: ArrayLike) -> jax.Array:
    """The float32 products [M, N] of the rows of `data` [M, W] and `weight` [N, W], both packed."""
    a, b = _uint32(data, "data"), _uint32(weight, "weight")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"data must be [M, W] and weight [N, W], got {a.shape} and {b.shape}.")
    size = 32 * a.shape[1]  # both sides have TVM's bit order, so neither needs mirroring
    rows, columns = PackedArray(a, size, 1, "bipolar", -1), PackedArray(b.T, size, 1, "bipolar", -2)
    return staged_matmul(rows, columns, Scale.of())


def bitpack(
    data: ArrayLike,
    bits: int = 1,
    pack_axis: int = 1,
    bit_axis: int = -1,
    pack_type: DType = "uint32",
) -> jax.Array:
    """Packs each of the low `bits` bits of integers into a plane of words, lowest plane first.

    >>> bitpack([[3, 2, 1, 0, 0, 0, 0, 0]], bits=2, pack_type="uint8").tolist()
    [[[160, 192]]]

    Args:
        data: Integers.
        bits: 1 to 8.
        pack_axis: The axis of `data` to pack, a whole number of words long.
        bit_axis: The axis of the result that holds the planes.
        pack_type: uint8, uint16, uint32 or uint64.
    """
    word = dtype_among(pack_type, "pack_type", _WORDS)
    codes = _low_bytes(data, "data")
    pack_axis = _inputs.negative_axis(pack_axis, codes.ndim, "pack_axis")
    bit_axis = _inputs.negative_axis(bit_axis, codes.ndim + 1, "bit_axis")
    count = _check_whole_words(codes.shape[pack_axis], 8 * word.itemsize, "pack_axis")
    packed = _pack_low_bits(jnp.moveaxis(codes, pack_axis, -1), _width(bits, "bits"), -1)
    planes = [
        jnp.moveaxis(_mirror(_regroup(plane, word)[..., :count]), -1, pack_axis)
        for plane in _bits.split_planes(packed.words, packed.bits, -1)
    ]
    return jnp.stack(planes, bit_axis)


def bitserial_dense(
    data: ArrayLike,
    weight: ArrayLike,
    units: int | None = None,
    data_bits: int = 1,
    weight_bits: int = 1,
    pack_dtype: DType = "uint32",
    out_dtype: DType = "int16",
    unipolar: bool = True,
) -> jax.Array:
    """`data @ weight.T` on the low bits of integer codes.

    >>> bitserial_dense([[3, 2, 1, 0]], [[1, 0, 1, 0]], data_bits=2).tolist()
    [[2]]

    Args:
        data: Unsigned codes [M, K].
        weight: Codes [N, K], or words [N, bits, K / word] from `bitpack(pack_axis=1, bit_axis=1)`.
        units: N, checked if given.
        data_bits: 1 to 8.
        weight_bits: 1 to 8.
        pack_dtype: TVM's word type. It does not change the result.
        out_dtype: An integer type, in which the sums wrap.
        unipolar: If true, the weight code `w` stands for `2w - (2**weight_bits - 1)`; else for `w`.
    """
    _check_word_type(pack_dtype)
    x, w = _low_bytes(data, "data"), _inputs.as_array(weight, "weight")
    if x.ndim != 2 or w.ndim not in (2, 3):
        raise ValueError(
            "data must be [M, K] and weight [N, K] or, prepacked, [N, bits, K / word], "
            f"got {x.shape} and {w.shape}."
        )
    kernel = _kernel(w, (1, 0) if w.ndim == 2 else (1, 2, 0), 2, weight_bits, unipolar)
    _check_given("units", units, kernel.shape[-1])
    _check_depth(x.shape[-1], kernel, "K")
    return _wrapped(ops.matmul, x, _width(data_bits, "data_bits"), kernel, out_dtype)


def bitserial_conv2d(
    data: ArrayLike,
    weight: ArrayLike,
    strides: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    channels: int | None = None,
    kernel_size: int | Sequence[int] | None = None,
    activation_bits: int = 1,
    weight_bits: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    pack_dtype: DType = "uint32",
    out_dtype: DType = "int16",
    unipolar: bool = True,
) -> jax.Array:
    """A cross-correlation on the low bits of integer codes, with the rules of `bitserial_dense`.

    Args:
        data: Unsigned codes in `data_layout`, which is also the result's.
        weight: Codes in `kernel_layout`; or prepacked along I, with the planes on a fifth axis at
            the end, as `bitpack(pack_axis=kernel_layout.index("I"), bit_axis=4)` gives.
        strides: An int or (height, width).
        padding: An int, (height, width) or (top, left, bottom, right). It adds nothing to a sum.
        channels: The output channels, checked if given.
        kernel_size: An int or (height, width), checked if given.
        data_layout: `"NCHW"` or `"NHWC"`.
        kernel_layout: `"OIHW"` or `"HWIO"`.
    """
    _check_word_type(pack_dtype)
    data_layout = one_of(data_layout, "data_layout", ("NCHW", "NHWC"))
    kernel_layout = one_of(kernel_layout, "kernel_layout", ("OIHW", "HWIO"))
    x, w = _low_bytes(data, "data"), _inputs.as_array(weight, "weight")
    if x.ndim != 4 or w.ndim not in (4, 5):
        raise ValueError(
            f"data must be {data_layout} and weight {kernel_layout}, with a last axis of planes if "
            f"prepacked, got {x.shape} and {w.shape}."
        )
    x = x.transpose([data_layout.index(letter) for letter in "NHWC"])
    order = [f"{kernel_layout}b".index(letter) for letter in ("HWIO", "HWbIO")[w.ndim == 5]]
    kernel = _kernel(w, order, 4, weight_bits, unipolar)
    _check_given("channels", channels, kernel.shape[-1])
    window = None if kernel_size is None else _inputs.per_axis(kernel_size, "kernel_size", 2)
    _check_given("kernel_size", window, kernel.shape[:2])
    _check_depth(x.shape[-1], kernel, f"the input channels ({data_layout}, {kernel_layout})")
    conv = functools.partial(ops.conv, strides=strides, padding=_padding(padding))
    sums = _wrapped(conv, x, _width(activation_bits, "activation_bits"), kernel, out_dtype)
    return sums.transpose(["NHWC".index(letter) for letter in data_layout])


def _wrapped(
    product: Callable[..., jax.Array], x: jax.Array, bits: int, kernel: PackedArray, out_dtype: Any
) -> jax.Array:
    dtype = dtype_among(out_dtype, "out_dtype", _SUMS)
    if np.prod(kernel.shape[:-1]) * (2**bits - 1) * (2**kernel.bits - 1) < 2**31:
        return product(_pack_low_bits(x, bits, -1), kernel).astype(dtype)
    # Our kernels refuse a sum that could wrap, but the sum of one plane fits.
    planes = (
        product(_pack_low_bits(x >> i, 1, -1), kernel).astype(dtype) << i for i in range(bits)
    )
    return functools.reduce(lax.add, planes)


def _kernel(weight: Any, order: Sequence[int], rank: int, bits: Any, unipolar: bool) -> PackedArray:
    """`order` brings codes to [..., K, N], and prepacked words to [..., plane, word, N]."""
    bits = _width(bits, "weight_bits")
    if weight.ndim == rank:
        packed = _pack_low_bits(_low_bytes(weight, "weight").transpose(order), bits, -2)
    else:
        word = dtype_among(weight.dtype, "the dtype of a prepacked weight", _WORDS)
        words = jnp.asarray(weight).transpose(order)
        *window, planes, count, outputs = words.shape
        if planes != bits:
            raise ValueError(
                f"weight_bits={bits}, but axis {order[-3]} of the prepacked weight of shape "
                f"{weight.shape} holds {planes} planes: pack it with "
                f"bitpack(bits={bits}, pack_axis={order[-2]}, bit_axis={order[-3]})."
            )
        words = _regroup(_mirror(words).swapaxes(-1, -2), np.dtype(np.uint32)).swapaxes(-1, -2)
        words = words.reshape(*window, bits * words.shape[-2], outputs)
        packed = PackedArray(words, count * 8 * word.itemsize, bits, "unsigned", -2)
    return dataclasses.replace(packed, encoding="bipolar") if unipolar else packed


def _pack_low_bits(codes: jax.Array, bits: int, axis: int) -> PackedArray:
    return pack_held(codes & np.uint8(2**bits - 1), Code(bits, "unsigned"), axis)


def _mirror(words: jax.Array) -> jax.Array:
    return _bytes.mirror(words, 8 * words.dtype.itemsize)


def _regroup(words: jax.Array, dtype: np.dtype) -> jax.Array:
    """The same bits along the last axis, lowest first, in words of another width."""
    *leading, count = words.shape
    merged = dtype.itemsize // words.dtype.itemsize
    if merged <= 1:
        parts = lax.bitcast_convert_type(words, dtype)
        return parts.reshape(*leading, count * words.dtype.itemsize // dtype.itemsize)
    words = jnp.pad(words, [(0, 0)] * len(leading) + [(0, -count % merged)])
    return lax.bitcast_convert_type(words.reshape(*leading, -(-count // merged), merged), dtype)


def _low_bytes(value: Any, name: str) -> jax.Array:
    array = _inputs.as_array(value, name)
    if _inputs.is_float(array):
        raise TypeError(f"{name} must hold integer codes, got {array.dtype}: round and cast it.")
    return jnp.asarray(array.astype(np.uint8))


def _uint32(value: Any, name: str) -> jax.Array:
    array = _inputs.as_array(value, name)
    listed = isinstance(value, list | tuple) and array.dtype == np.int64
    if array.dtype != np.uint32 and not (listed and (array == array.astype(np.uint32)).all()):
        raise TypeError(f"{name} must be uint32 words from binarize_pack, got {array.dtype}.")
    return jnp.asarray(array.astype(np.uint32))


def _width(bits: Any, name: str) -> int:
    if not 1 <= (bits := _inputs.as_int(bits, name)) <= 8:
        raise ValueError(f"{name} must be from 1 to 8, got {bits}.")
    return bits


def _padding(padding: Any) -> Any:
    sides = list(padding) if _inputs.is_sequence(padding) else [padding] * 2
    if isinstance(padding, str) or len(sides) not in (2, 4):
        raise ValueError(
            "padding must be an int, (height, width) or (top, left, bottom, right), "
            f"got {padding!r}."
        )
    return sides if len(sides) == 2 else [sides[0::2], sides[1::2]]


def _check_word_type(pack_dtype: Any) -> None:
    with jax.enable_x64():  # no such word is made, so uint64 is fine
        dtype_among(pack_dtype, "pack_dtype", _WORDS)


def _check_whole_words(size: int, width: int, name: str) -> int:
    if size % width:
        raise ValueError(
            f"The length of {name} must be a multiple of {width}, got {size}: pad the data, or use "
            "bnnjax.pack or bnnjax.binarize, which take any length."
        )
    return size // width


def _check_given(name: str, given: Any, actual: Any) -> None:
    if given is not None and given != actual:
        raise ValueError(f"{name}={given!r}, but weight has {actual}.")


def _check_depth(depth: int, kernel: PackedArray, what: str) -> None:
    if depth != kernel.size:
        raise ValueError(f"data and weight must agree on {what}, got {depth} and {kernel.size}.")

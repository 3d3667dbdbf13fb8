"""Checks the operands of a product, and brings them into the forms that kernels take."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._code import INT8, UINT8, Code, code_of
from bnnjax._core._stages import Sums
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code, pack_held
from bnnjax.arrays._quantized import unchecked_quantized

Activations = PackedArray | QuantizedArray | _inputs.ArrayLike
Weights = PackedArray | QuantizedArray


class Lhs(NamedTuple):
    data: jax.Array  # words, bytes or floats
    kind: Code | np.dtype
    shape: tuple[int, ...]  # unpacked

    @property
    def default_stage(self) -> Sums:
        """Integer activations give int32, and float ones their own dtype."""
        return Sums(np.dtype(np.int32) if code_of(self.kind) else self.data.dtype)


def weights(value: Weights, name: str) -> tuple[PackedArray, Code]:
    codes: Any = value
    if isinstance(value, QuantizedArray):
        codes = _narrow_codes(value, name)
        if not isinstance(codes, PackedArray):
            codes = pack_held(codes, UINT8 if codes.dtype == np.uint8 else INT8, -2)
    return codes, checked_code(codes, name, axis=-2)


def with_codes(value: Any, codes: jax.Array | PackedArray) -> Any:
    """`value`, with plain codes or values replaced by the form that a kernel takes."""
    if isinstance(value, PackedArray):
        return value
    if not isinstance(value, QuantizedArray):
        return codes
    parts = value.scale, value.zero_point, value.offset
    return unchecked_quantized(with_codes(value.codes, codes), *parts, blocking=value._blocking)


def _narrow_codes(value: QuantizedArray, name: str) -> Any:
    value._check_codes()
    codes = value.codes
    if isinstance(codes, PackedArray) or codes.dtype in (np.int8, np.uint8):
        return codes
    if codes.dtype.itemsize == 2:
        raise TypeError(
            f"{name} has {codes.dtype} codes, but a product takes at most 8 bits: quantize it to "
            "int8, uint8 or packed bits, or dequantize it."
        )
    return _as_bytes(codes, f"{name}.codes")


def activations(value: Activations, name: str) -> Lhs:
    if isinstance(value, QuantizedArray):
        value = _narrow_codes(value, name)
    if isinstance(value, PackedArray):
        code = checked_code(value, name, axis=-1)
        return Lhs(jnp.asarray(value.words), code, value.shape)
    array = _inputs.as_array(value, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar.")
    if array.dtype == np.longdouble:
        array = array.astype(np.float64)
    if not _inputs.is_float(array) and array.dtype not in (np.int8, np.uint8):
        array = _as_bytes(array, name)
    data = jnp.asarray(array)
    return Lhs(data, np.dtype(data.dtype), data.shape)


def _as_bytes(array: jax.Array | np.ndarray, name: str) -> jax.Array | np.ndarray:
    """Narrows wider integers, if their values are visible and fit in a byte."""
    if array.dtype == bool:
        raise TypeError(
            f"{name} is bool, which could mean 0 and 1 or -1 and +1: use "
            f"pack({name}, encoding='unsigned') or pack(2 * {name} - 1)."
        )
    if jnp.iinfo(array.dtype).bits < 8:
        return array.astype(np.int8)
    if _inputs.is_traced(array):
        found = "values that cannot be seen under a transform"
    else:
        for code, dtype in ((INT8, np.int8), (UINT8, np.uint8)):
            if code.holds(array).all():
                return array.astype(dtype)
        found = f"values from {array.min()} to {array.max()}"
    raise TypeError(
        f"{name} must be packed, int8, uint8 or float, got {array.dtype} with {found}: "
        "pack it, or cast it with astype."
    )

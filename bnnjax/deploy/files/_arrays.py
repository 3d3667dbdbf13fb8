"""Each kind of array as a row of fields, and as the tensors that hold its numbers."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _codebook, _inputs, _scales
from bnnjax._core._bits import WORD_BITS, clear_unused, with_length, word_count
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import Code
from bnnjax._core._inputs import shown
from bnnjax._core._tiles import Columns
from bnnjax._dispatch import _internals
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code, kind_of
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.deploy.files._container import DTYPES, File, Refused, as_bytes
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import PARTS, PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel, can_prepare

Fields = dict[str, Any]  # as JSON has them

# Words can be mostly unused bits: 31 of 32, in a depthwise kernel. Squeezing those out is slow, so
# it is done for arrays of up to this many words.
_MOST_SQUEEZED_WORDS = 2**13
STORED_PARTS = (*PARTS, *Columns._fields[3:])  # of an array, beside its codes
_HOW_STORED = ("stored_as", "dtype", "is_prepared")
_STORED_AS_THEY_ARE = {np.dtype(name) for name in DTYPES.values()}


def fields_of(name: str, array: Any) -> Fields:
    """All that two arrays must have in common for one to take the other's place."""
    if isinstance(array, PreparedKernel):
        array = array.stored_shapes
    if isinstance(array, QuantizedArray):
        fields = fields_of(name, array.codes) | {"kind": "quantized"}
        if array._codebook:
            fields["codebook"] = list(array._codebook)
        if blocking := array._blocking:
            fields |= {"block_size": blocking.size, "block_axis": blocking.axis}
        if isinstance(array, PackedKernel):
            del fields["axis"]
            fields |= {"kind": "kernel", "dtype": array.dtype.name}
            fields |= arrangement_fields(array.arrangement)
        return fields
    if isinstance(array, PackedArray):
        fields = {"bits": array.bits, "encoding": array.encoding, "axis": array.axis}
        return {"kind": "packed", "shape": list(array.shape), **fields}
    array = as_array(name, array)
    return {"kind": "plain", "shape": list(array.shape), "dtype": array.dtype.name}


def are_alike(found: Fields, wanted: Fields, any_dtypes: bool = False) -> bool:
    """Without jax_enable_x64, an abstract `like` has 32 bits where the model has 64."""

    def compared(fields: Fields) -> Fields:
        own = {key: x for key, x in fields.items() if key not in (*STORED_PARTS, *_HOW_STORED)}
        has_dtype = "dtype" in fields and not any_dtypes
        return own | {"dtype": has_dtype and jax.dtypes.canonicalize_dtype(fields["dtype"]).name}

    return found == wanted or compared(found) == compared(wanted)


def arrangement_fields(arrangement: Arrangement) -> Fields:
    if arrangement.is_plain:
        return {"rank": len(arrangement.shape)}
    own = vars(arrangement) | {"groups": [list(group) for group in arrangement.groups]}
    own = {k: list(x) if isinstance(x, tuple) else x for k, x in own.items() if x or k != "split"}
    return {"arrangement": own}


def arrangement_of(fields: Fields) -> Arrangement:
    if "rank" in fields:
        return Arrangement.plain(fields["shape"][-fields["rank"] :])
    own = fields["arrangement"]
    groups = tuple(map(tuple, own["groups"]))
    shape, flipped, split = (tuple(own.get(key, ())) for key in ("shape", "flipped", "split"))
    return Arrangement(shape, groups, own["batch_rank"], flipped, split)


def described(fields: Fields) -> str:
    """For people, as in "4-bit signed 64x8, blocks of 32"."""
    element = f"{fields['bits']}-bit {fields['encoding']}" if "bits" in fields else fields["dtype"]
    words = [f"{element} {'x'.join(map(str, fields['shape'])) or 'scalar'}"]
    if "axis" in fields:
        words.append(f"axis {fields['axis']}")
    if fields["kind"] == "quantized":
        words.append("with a scale")
    if fields["kind"] == "kernel" and fields["dtype"] != "float32":
        words.append(f"for {fields['dtype']}")
    if "codebook" in fields:
        words.append(f"codebook {fields['codebook']}")
    if "block_size" in fields:
        words.append(f"blocks of {fields['block_size']}")
    return shown(", ".join(words))


def stored(name: str, array: Any) -> tuple[Fields, dict[str, np.ndarray]]:
    """An array's fields, including those of its scales, and its tensors."""
    fields = fields_of(name, array)
    if not isinstance(array, QuantizedArray):
        return fields, {name: _tensor(name, array, isinstance(array, PackedArray))}
    narrow = {}
    if isinstance(array, PreparedKernel):
        fields["is_prepared"], narrow, array = True, array.factors, array.stored
    tensors = {name: _tensor(name, array.codes, are_codes=True)}
    for part, value in ({part: getattr(array, part) for part in PARTS} | narrow).items():
        if not _scales.is_static(value):
            tensors[joined(name, part)] = _tensor(name, value, are_codes=part == "zero_point")
            fields[part] = fields_of(name, value)
        elif value != (1 if isinstance(array, PackedKernel) and part == "scale" else 0):
            fields[part] = value
    return fields, tensors


def restored(file: File, name: str, fields: Fields) -> Any:
    codes = read_codes(file, name, fields) if "bits" in fields else read_plain(file, name, fields)
    if fields["kind"] in ("plain", "packed"):
        return codes
    parts = {
        part: read_plain(file, joined(name, part), own) if isinstance(own, dict) else own
        for part in STORED_PARTS
        if (own := fields.get(part)) is not None
    }
    size = fields.get("block_size")
    blocking = size and Blocking(size, fields["block_axis"])
    book = fields.get("codebook") and _codebook.checked(fields["codebook"], kind_of(codes), codes)
    if fields["kind"] == "quantized":
        return unchecked_quantized(
            codes, **{"scale": 0.0} | parts, blocking=blocking, codebook=book
        )
    narrow = []
    if "scale_factors" in parts:
        narrow = [parts.get(part) for part in Columns._fields[1:]]
        wide = Columns(None, *jax.tree.map(lambda x: np.asarray(x).T, narrow)).multiplied_out()
        parts = {part: on_device(x.T) for part, x in wide._asdict().items() if x is not None}
    encoded = (
        unchecked_quantized(codes, **parts, blocking=blocking, codebook=book) if parts else codes
    )
    kernel = PackedKernel.of(encoded, arrangement_of(fields), fields["dtype"])
    is_prepared = fields.get("is_prepared") and len(codes.shape) == 2 and can_prepare()
    return (is_prepared and PreparedKernel.from_stored(kernel, *narrow)) or kernel


def joined(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


def as_array(name: str, value: Any) -> Any:
    array = np.asarray(value) if isinstance(value, int | float | complex | np.generic) else value
    is_array = isinstance(array, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    if is_array and any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool)):
        is_swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
        return array.astype(array.dtype.newbyteorder("=")) if is_swapped else array
    given = f"an array of {array.dtype}" if is_array else f"a {type(value).__name__}"
    raise TypeError(
        f"A file holds only arrays of numbers, but {shown(name) or 'the model'} is {given}. For a "
        "random key, use jax.random.key_data. The calls are save(model, path) and load(path)."
    )


def _tensor(name: str, value: Any, are_codes: bool) -> np.ndarray:
    packed = value if isinstance(value, PackedArray) else None
    data = as_array(name, value if packed is None else packed.words)
    if _inputs.is_traced(data) or isinstance(data, jax.ShapeDtypeStruct):
        raise TypeError(f"save needs concrete weights, but {shown(name)} is traced or abstract.")
    array = np.asarray(data)
    if are_codes and not jnp.issubdtype(array.dtype, jnp.integer if packed is None else np.uint32):
        raise TypeError(
            f"{shown(name)} should hold integer codes, but is {array.dtype}, so its weights are "
            "lost. Packed weights cannot be averaged or cast: do that to the model before you "
            "freeze it."
        )
    if packed is None:
        return array if array.dtype in _STORED_AS_THEY_ARE else as_bytes(array)
    checked_code(packed, shown(name))
    array = clear_unused(array, packed.size, packed.axis)
    is_small = 0 < array.size <= _MOST_SQUEEZED_WORDS
    return _squeezed(array, packed) if packed.size % WORD_BITS and is_small else array


def read_plain(file: File, name: str, fields: Mapping[str, Any]) -> Any:
    dtype, shape = np.dtype(fields["dtype"]), tuple(fields["shape"])
    as_bytes = np.dtype(np.uint8), (math.prod(shape) * dtype.itemsize,)
    if dtype not in _STORED_AS_THEY_ARE and file.form(name) == as_bytes:
        data = file.read(name).view(dtype).reshape(shape)
    else:
        data = _read(file, name, dtype, shape)
    return on_device(data)


def on_device(data: np.ndarray) -> Any:
    """A 64-bit array stays in NumPy if JAX would round or wrap it."""
    if (narrow := jax.dtypes.canonicalize_dtype(data.dtype)) != data.dtype:
        with np.errstate(over="ignore"):
            if not np.array_equal(data.astype(narrow), data, equal_nan=True):
                return data
    return _internals.device_put(data)


def read_codes(file: File, name: str, fields: Mapping[str, Any]) -> PackedArray:
    code, shape = Code(fields["bits"], fields["encoding"]), tuple(fields["shape"])
    axis = fields.get("axis", -2)
    if file.form(name) == (np.uint8, (code.bits, (math.prod(shape) + 7) // 8)):
        words = _words(file.read(name), shape, axis)
    else:
        length = code.bits * word_count(shape[axis])
        words = _read(file, name, np.uint32, with_length(shape, axis, length))
    return PackedArray(_internals.device_put(words), shape[axis], code.bits, code.encoding, axis)


def _read(file: File, name: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    if (found := file.form(name)) != (dtype, shape):
        raise Refused(f"is damaged: it stores {shown(name)} as {found[0]} {shown(found[1])}.")
    return file.read(name)


def _squeezed(words: np.ndarray, packed: PackedArray) -> np.ndarray:
    """uint8 [planes, ceil(elements / 8)]: each plane's bits in C order, with no gaps."""
    axis = packed.axis
    planes = np.stack(np.split(words.astype("<u4"), packed.bits, axis))
    rows = np.ascontiguousarray(planes.swapaxes(-1, axis)).view(np.uint8)
    bits = np.unpackbits(rows, -1, count=packed.size, bitorder="little").swapaxes(-1, axis)
    return np.packbits(bits.reshape(len(planes), -1), -1, bitorder="little")


def _words(squeezed: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """The inverse of `_squeezed`."""
    bits = np.unpackbits(squeezed, -1, math.prod(shape), "little").reshape(len(squeezed), *shape)
    unused = np.zeros(with_length(bits.shape, axis, -shape[axis] % WORD_BITS), np.uint8)
    rows = np.packbits(np.concatenate([bits, unused], axis).swapaxes(-1, axis), -1, "little")
    return np.concatenate(np.ascontiguousarray(rows).view("<u4").swapaxes(-1, axis), axis)

"""Opens a GGUF file with the `gguf` package, which by itself trusts every size in a file."""

import itertools
import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bnnjax.compat.gguf._layouts import FLOATS, LAYOUTS

# The largest models have a few thousand tensors, and vocabularies of some 10**5 strings.
_MOST_ENTRIES, _MOST_STRINGS, _MOST_AXES = 2**14, 2**22, 4
_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_NEWER_NAMES = {36: "I2_S", 42: "Q2_0"}  # which gguf 0.19 does not know


class Reader(gguf.GGUFReader):
    """Raises a `ValueError` for a size that the file cannot hold, and skips over the tokenizer."""

    _strings = 0

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
        self._require_end(offset + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _require_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"it is truncated or damaged: it has {len(self.data)} bytes, and declares data up "
                f"to byte {end}."
            )

    def _build_fields(self, offs: int, count: Any) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian. gguf-convert-endian makes it little-endian.")
        return super()._build_fields(offs, _at_most(count, _MOST_ENTRIES, "settings"))

    def _build_tensor_info(self, offs: int, count: Any) -> Any:
        return super()._build_tensor_info(offs, _at_most(count, _MOST_ENTRIES, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: Any) -> Any:
        """An array is one part. The package makes one of each item, in seconds per vocabulary."""
        if _value_type(raw_type) != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = _value_type(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        types = [gguf.GGUFValueType.ARRAY, kind]
        if kind in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            return 12 + items.nbytes, [items], [0], types
        if kind != gguf.GGUFValueType.STRING:
            raise ValueError("it has an array of arrays, which no language model needs.")
        self._strings = _at_most(self._strings + count, _MOST_STRINGS, "strings")
        end, data = start, self.data.data
        for _ in range(count):
            self._require_end(end + 8)
            end += 8 + struct.unpack_from("<Q", data, end)[0]
        return end - orig_offs, [self._get(start, np.uint8, end - start)], [], types

    def _build_tensors(self, start_offs: Any, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, lengths, (number,), (offset,) = field.parts
            kind = (_NEWER_NAMES | _NAMES).get(int(number), f"number {number}")
            known = [name for name in (*LAYOUTS, *FLOATS) if name in _NAMES.values()]
            if kind not in known:
                raise ValueError(
                    f"{field.name} has the type {kind}. These can be read: {', '.join(known)}."
                )
            _at_most(len(lengths), _MOST_AXES, f"axes for {field.name}")
            if not lengths.size or not lengths.all():
                raise ValueError(f"it is damaged: {field.name} is empty.")
            weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            nbytes = math.prod(lengths.tolist()) * size // weights
            self._require_end(int(start_offs) + int(offset) + nbytes)
        super()._build_tensors(start_offs, fields)
        in_order = sorted(self.tensors, key=lambda tensor: tensor.data_offset)
        for first, second in itertools.pairwise(in_order):
            if first.data_offset + first.n_bytes > second.data_offset:
                raise ValueError(f"it is damaged: {first.name} and {second.name} overlap.")


def _value_type(number: Any) -> gguf.GGUFValueType:
    if number not in list(gguf.GGUFValueType):
        raise ValueError(f"it is damaged: a setting has the unknown type {number}.")
    return gguf.GGUFValueType(number)


def _at_most(count: Any, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it is damaged: it declares {count} {what}, and the limit is {most}.")
    return int(count)


def opened(path: Path) -> Reader:
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"it is not a GGUF file: it begins with {magic!r}.")
    try:
        return Reader(path)
    except KeyError as error:  # a setting that is there twice
        raise ValueError(f"it is damaged: {error.args[0]}.") from None
    except UnicodeError:
        raise ValueError("it is damaged: a name in it is not UTF-8.") from None


def read_rows(path: Path, tensor: gguf.ReaderTensor, first: int, count: int) -> np.ndarray:
    """The bytes of some rows. The reader's map of the file would keep them all in memory."""
    row_bytes = tensor.n_bytes * int(tensor.shape[0]) // tensor.n_elements
    offset = tensor.data_offset + first * row_bytes
    return np.fromfile(path, np.uint8, count * row_bytes, offset=offset).reshape(count, row_bytes)

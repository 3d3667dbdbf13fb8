"""Reads the header of a GGUF file, and trusts no size in it."""

import itertools
import math
import mmap
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGUFValueType as ValueType

from bnnjax._core._inputs import shown
from bnnjax.compat.gguf._layouts import FLOATS, LAYOUTS

# The largest models have a few thousand tensors, and vocabularies of some 10**5 strings.
_MOST_ENTRIES, _MOST_STRINGS, _MOST_AXES = 2**14, 2**22, 4
# A whole tokenizer may be one setting, which is skipped. Names and the settings that we read are
# short.
_MOST_SKIPPED_BYTES, _MOST_READ_BYTES = 2**27, 2**12
_VERSIONS = (2, 3)
_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_NEWER_NAMES = {36: "I2_S", 42: "Q2_0"}  # which gguf 0.19 does not know
_FORMATS: dict[int, str] = {  # for `struct`
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}


class Tensor(NamedTuple):
    kind: str  # a key of LAYOUTS or of FLOATS
    shape: tuple[int, ...]  # in NumPy's order
    row_bytes: int
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes


class _Setting(NamedTuple):
    kind: int
    start: int
    nbytes: int
    data: bytes | None  # None if it is too long to be read


class Header:
    """The settings and the tensors of a file. Raises a `ValueError` if it is damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._settings: dict[str, _Setting] = {}
        self.tensors: dict[str, Tensor] = {}
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise ValueError(f"it is not a GGUF file: it begins with {magic!r}.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self._read(_Cursor(data, len(magic)))

    def values(self, *prefixes: str) -> dict[str, Any]:
        """The settings whose names begin with one of these."""
        values = {}
        for name, (kind, _, nbytes, data) in self._settings.items():
            if name.startswith(prefixes):
                _at_most(nbytes, _MOST_READ_BYTES, f"bytes for {shown(name)}")
                values[name] = _Cursor(data, 0).value(kind)
        return values

    def indices(self, name: str, texts: Collection[str]) -> dict[str, int]:
        """The index of each of `texts` that occurs in the setting's array of strings."""
        kind, start, nbytes, _ = self._settings.get(name, (None, 0, 0, None))
        data = np.fromfile(self._path, np.uint8, nbytes, "", start).tobytes()
        wanted = {text.encode() for text in texts}
        if kind != ValueType.ARRAY or struct.unpack_from("<I", data)[0] != ValueType.STRING:
            return {}
        found, end = {}, struct.calcsize("<IQ")
        for index in range(struct.unpack_from("<IQ", data)[1]):
            first, end = end + 8, end + 8 + struct.unpack_from("<Q", data, end)[0]
            if data[first:end] in wanted:
                found[data[first:end].decode()] = index
        return found

    def rows(self, name: str, first: int, count: int) -> np.ndarray:
        """The bytes of some rows of a tensor. A map of the file would keep them all in memory."""
        _, _, row_bytes, start = self.tensors[name]
        data = np.fromfile(self._path, np.uint8, count * row_bytes, "", start + first * row_bytes)
        return data.reshape(count, row_bytes)

    def _read(self, cursor: "_Cursor") -> None:
        if (version := cursor.number("I")) not in _VERSIONS:
            if version and not version % 2**16:
                raise ValueError("it is big-endian. gguf-convert-endian makes it little-endian.")
            raise ValueError(f"it has GGUF version {version}, but only 2 and 3 are known.")
        tensors = _at_most(cursor.number("Q"), _MOST_ENTRIES, "tensors")
        for _ in range(_at_most(cursor.number("Q"), _MOST_ENTRIES, "settings")):
            name = cursor.new_name(self._settings)
            self._settings[name] = cursor.setting(shown(name))
        for _ in range(tensors):
            name = cursor.new_name(self.tensors)
            self.tensors[name] = cursor.tensor(shown(name))

        start = cursor.place + -cursor.place % self._alignment()
        self.tensors = {n: x._replace(start=start + x.start) for n, x in self.tensors.items()}
        in_order = sorted(self.tensors, key=lambda name: self.tensors[name].start)
        cursor.require(max((tensor.end for tensor in self.tensors.values()), default=0))
        for first, second in itertools.pairwise(in_order):
            if self.tensors[first].end > self.tensors[second].start:
                raise ValueError(f"it is damaged: {shown(first)} and {shown(second)} overlap.")

    def _alignment(self) -> int:
        name = "general.alignment"
        if name not in self._settings:
            return gguf.GGUF_DEFAULT_ALIGNMENT
        alignment = self.values(name)[name]
        if self._settings[name].kind != ValueType.UINT32 or alignment.bit_count() != 1:
            raise ValueError(f"its {name} must be a uint32 power of two, got {alignment!r:.80}.")
        return alignment


class _Cursor:
    """Reads little-endian data from `place` on."""

    def __init__(self, data: Any, place: int) -> None:
        self._data, self.place, self._strings = data, place, 0

    def require(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(
                f"it is truncated or damaged: it has {len(self._data)} bytes, and declares data up "
                f"to byte {end}."
            )

    def skip(self, nbytes: int) -> int:
        """Returns where those bytes begin."""
        self.require(self.place + nbytes)
        self.place += nbytes
        return self.place - nbytes

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self.skip(struct.calcsize(code)))[0]

    def string(self) -> str:
        start = self.skip(length := self.number("Q"))
        text = self._data[start : start + min(length, _MOST_READ_BYTES)]
        _at_most(length, _MOST_READ_BYTES, f"bytes for {shown(text.decode(errors='replace'))}")
        try:
            return text.decode()
        except UnicodeError:
            raise ValueError(f"it is damaged: {text!r:.80} is not UTF-8.") from None

    def new_name(self, taken: dict[str, Any]) -> str:
        if (name := self.string()) in taken:
            raise ValueError(f"it is damaged: it has {shown(name)} twice.")
        return name

    def value(self, kind: int) -> Any:
        """Reads the value of a setting that `setting` has checked."""
        if kind == ValueType.ARRAY:
            kind = self.number("I")
            return [self.value(kind) for _ in range(self.number("Q"))]
        return self.string() if kind == ValueType.STRING else self.number(_FORMATS[kind])

    def setting(self, name: str) -> _Setting:
        """Skips over a setting by its lengths alone, and keeps its bytes if they are few."""
        item = kind = self.number("I")
        start, count = self.place, 1
        if kind == ValueType.ARRAY:
            item, count = self.number("I"), self.number("Q")
        if item in _FORMATS:
            self.skip(count * struct.calcsize(_FORMATS[item]))
        elif item == ValueType.STRING:
            self._skip_strings(count)
        elif item == ValueType.ARRAY:
            raise ValueError(f"{name} is an array of arrays, which no language model needs.")
        else:
            raise ValueError(f"it is damaged: {name} has the unknown type {item}.")
        nbytes = _at_most(self.place - start, _MOST_SKIPPED_BYTES, f"bytes for {name}")
        data = self._data[start : self.place] if nbytes <= _MOST_READ_BYTES else None
        return _Setting(kind, start, nbytes, data)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has so many strings that `number` and `skip` would be slow."""
        self._strings = _at_most(self._strings + count, _MOST_STRINGS, "strings")
        end = self.place
        for _ in range(count):
            self.require(end + 8)
            end += 8 + struct.unpack_from("<Q", self._data, end)[0]
        self.skip(end - self.place)

    def tensor(self, name: str) -> Tensor:
        """Reads a tensor's entry. Its start is relative to the first tensor's."""
        axes = _at_most(self.number("I"), _MOST_AXES, f"axes for {name}")
        shape = tuple(self.number("Q") for _ in range(axes))[::-1]
        number, start = self.number("I"), self.number("Q")
        kind = (_NEWER_NAMES | _NAMES).get(number, f"number {number}")
        if kind not in (known := [*LAYOUTS, *FLOATS]):
            raise ValueError(f"{name} has the type {kind}. These can be read: {', '.join(known)}.")
        if not shape or 0 in shape:
            raise ValueError(f"it is damaged: {name} is empty.")
        weights, nbytes = (
            LAYOUTS[kind][:2] if kind in LAYOUTS else (1, jnp.dtype(FLOATS[kind]).itemsize)
        )
        if shape[-1] % weights:
            raise ValueError(
                f"it is damaged: {name} has rows of {shape[-1]}, but {kind} takes a multiple of "
                f"{weights}."
            )
        return Tensor(kind, shape, shape[-1] // weights * nbytes, start)


def _at_most(count: int, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it is damaged: it declares {count} {what}, and the limit is {most}.")
    return count

"""Named tensors in a safetensors file, with a version and a checksum. See docs/file-format.md."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, KeysView, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from bnnjax._core._inputs import shown
from bnnjax._core._memory import aligned_empty

FORMAT, VERSION = "bnnjax", 3
PathLike = str | os.PathLike[str]

# The dtypes that every safetensors can write, by its names for them.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# Version 1 also wrote these, where safetensors knew them.
_READABLE_DTYPES = DTYPES | {
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CHECKSUM_ROW = 512  # words of 64 bits: a page


class Refused(ValueError):
    """What is wrong with a file, to follow its name."""


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got {type(path).__name__}. The calls are "
            "save(model, path, ...) and load(path, ...)."
        )
    return Path(os.path.expanduser(path))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order, without a copy where it has that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """A reader sees the old file or the whole new one, even if the write fails."""
    if "__metadata__" in tensors:
        raise ValueError("The file format needs the name '__metadata__': rename that weight.")
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    metadata = {**metadata, "format": FORMAT, "version": str(VERSION)}
    forms = {name: (array.dtype.name, list(array.shape)) for name, array in arrays.items()}
    metadata["checksum"] = f"{_text_checksum(metadata, forms)} {_data_checksum(arrays)}"
    try:
        with replacing(path) as partial:
            safetensors.numpy.save_file(arrays, partial, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` whole."""
    target = _checked_target(path)
    try:
        # The folder is private, so no one can open the new file before it has its permissions.
        with tempfile.TemporaryDirectory(".partial", ".", target.parent) as folder:
            partial, blank = Path(folder, "file"), Path(folder, "blank")
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            blank.touch()  # has the permissions that the umask gives a new file
            shutil.copymode(target if target.exists() else blank, partial)
            partial.replace(target)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the temporary name


class File:
    """An open file. Its header has been checked, and a tensor is read when it is asked for."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        try:
            # `safe_open` checks every declared size against the file's. It does not read the
            # tensors, because it lacks float8 and would cost another copy.
            with safetensors.safe_open(path, "numpy"):
                self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        except safetensors.SafetensorError as error:
            raise Refused(
                f"is truncated, damaged or not a safetensors file ({shown(error)})."
            ) from None
        self._file, self._start = file, file.tell()
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.version = _checked_version(self.metadata)
        self.tensors: dict[str, np.ndarray] = {}  # those that have been read
        self._checksums = self.metadata.pop("checksum", "").split(" ") if self.version > 2 else []
        forms = {n: (_READABLE_DTYPES.get(x["dtype"]), x["shape"]) for n, x in self._header.items()}
        if self._checksums and self._checksums[0] != _text_checksum(self.metadata, forms):
            raise Refused("is damaged: its metadata do not match their checksum.")

    @property
    def names(self) -> KeysView[str]:
        return self._header.keys()

    def form(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        """A tensor's dtype and shape."""
        if (entry := self._header.get(name, {})).get("dtype") not in _READABLE_DTYPES:
            raise Refused(
                f"is damaged: the tensor {shown(name)} is missing or has an unknown dtype."
            )
        return np.dtype(_READABLE_DTYPES[entry["dtype"]]), tuple(entry["shape"])

    def read(self, name: str) -> np.ndarray:
        dtype, shape = self.form(name)
        first, end = self._header[name]["data_offsets"]
        data = aligned_empty((end - first,), np.uint8)
        self._file.seek(self._start + first)
        self._file.readinto(data)  # type: ignore[attr-defined]
        return self.tensors.setdefault(name, data.view(dtype).reshape(shape))

    def require_intact(self) -> None:
        """Checks the data's checksum. Call it once every tensor has been read."""
        if self._checksums[1:] != [_data_checksum(self.tensors)]:
            raise Refused("is damaged: its contents do not match its checksum.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[File]:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file at {path}.")
    with open(path, "rb") as file:
        try:
            yield File(file, path)
        except Refused as error:
            raise ValueError(f"{path} {error}") from None


def _checked_target(path: Path) -> Path:
    target = path.resolve()  # a link is written through, not replaced
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as model.safetensors.")
    if target.exists() and not target.is_file():
        raise OSError(
            f"{path} is a pipe or a device, which save would replace. Name a regular file."
        )
    return target


def _checked_version(metadata: Mapping[str, str]) -> int:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT:
        raise Refused("is a safetensors file, but not one that bnnjax.save wrote.")
    if version not in map(str, range(1, VERSION + 1)):
        is_newer = version.isdecimal() and float(version) > VERSION
        cause = "It is from a newer bnnjax: upgrade to read it" if is_newer else "It is damaged"
        raise Refused(
            f"has format version {version!r:.20}, and this bnnjax reads 1 to {VERSION}. {cause}."
        )
    return int(version)


def _text_checksum(metadata: Mapping[str, str], forms: Mapping[str, tuple[Any, list[int]]]) -> str:
    text = "".join(f"{key}\n{value}\n" for key, value in sorted(metadata.items()))
    text += "".join(f"{name} {dtype} {shape}\n" for name, (dtype, shape) in sorted(forms.items()))
    return f"{zlib.crc32(text.encode()):08x}"


def _data_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    """CRC-32 of the sum of each page. A CRC of every byte would take longer than the read."""
    crc = 0
    for _, tensor in sorted(tensors.items()):
        data = as_bytes(tensor)
        whole = len(data) - len(data) % (8 * _CHECKSUM_ROW)
        rows = data[:whole].view("<u8").reshape(-1, _CHECKSUM_ROW)
        crc = zlib.crc32(data[whole:], zlib.crc32(rows.sum(1), crc))
    return f"{crc:08x}"

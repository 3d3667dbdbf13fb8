"""Named tensors in a safetensors file, with a version and a checksum. See docs/file-format.md."""

import os
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

FORMAT, VERSION = "bnnjax", 1
_OWN_KEYS = ("format", "version", "crc32")  # a weight may have one of these names too


class Tensor(NamedTuple):
    data: np.ndarray
    description: str  # such as "float32 32", or "1-bit bipolar 3x3x1x32, strides 2x2"


def plain(array: Any) -> str:
    """The description that safetensors itself keeps, and that metadata need not repeat."""
    return describe(array.dtype, array.shape)


def describe(kind: object, shape: tuple[int, ...]) -> str:
    return f"{kind} {'x'.join(map(str, shape)) or 'scalar'}"


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A reader sees the old file or the whole new one, whatever happens on the way."""
    metadata = {name: text for name, (data, text) in tensors.items() if text != plain(data)}
    metadata |= {"format": FORMAT, "version": str(VERSION), "crc32": _checksum(tensors)}
    arrays = {name: np.asarray(tensor.data, order="C") for name, tensor in tensors.items()}
    contents = safetensors.numpy.save(arrays, metadata)
    path = path.resolve()  # through a link, not over it
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as model.safetensors.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Tensor]:
    """safetensors holds every declared size to the file's own, so none can be absurd."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            arrays = {name: _array(file, name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error})."
        ) from None
    texts = {name: text for name, text in metadata.items() if name not in _OWN_KEYS}
    tensors = {name: Tensor(data, texts.get(name, plain(data))) for name, data in arrays.items()}
    if metadata.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors


def _array(file: safetensors.safe_open, name: str) -> np.ndarray:
    try:
        return file.get_tensor(name)
    except (AttributeError, TypeError, ValueError) as error:  # a dtype or shape that NumPy lacks
        raise safetensors.SafetensorError(f"{name}: {error}") from None


def _check_version(path: Path, metadata: Mapping[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not one that bnnjax.save wrote.")
    if version != str(VERSION):
        is_newer = version.isdecimal() and float(version) > VERSION
        cause = "It is from a newer bnnjax: upgrade to read it" if is_newer else "It is damaged"
        raise ValueError(
            f"{path} has format version {version!r}, and this bnnjax reads {VERSION}. {cause}."
        )


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.description}\n".encode(), crc)
        crc = zlib.crc32(tensor.data.tobytes(), crc)
    return f"{crc:08x}"

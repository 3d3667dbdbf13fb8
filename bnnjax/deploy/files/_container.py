"""Named tensors in a safetensors file, with a version and a checksum. See docs/file-format.md."""

import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

FORMAT, VERSION = "bnnjax", 2
_OWN_KEYS = ("format", "version", "crc32")  # a weight may have one of these names too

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
_ALIGNMENT = 64  # JAX's CPU back end adopts a buffer that is aligned to this, and copies any other


class Tensor(NamedTuple):
    data: np.ndarray
    description: str  # such as "float32 32", or "1-bit bipolar 3x3x1x32, strides 2x2"


def plain(array: Any) -> str:
    """The description that safetensors itself keeps, and that metadata need not repeat."""
    return describe(array.dtype, array.shape)


def describe(kind: object, shape: tuple[int, ...]) -> str:
    return f"{kind} {'x'.join(map(str, shape)) or 'scalar'}"


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order, without a copy where it has that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory that `jax.device_put` need not copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A reader sees the old file or the whole new one, whatever happens on the way."""
    metadata = {name: text for name, (data, text) in tensors.items() if text != plain(data)}
    if taken := (metadata.keys() & _OWN_KEYS) | (tensors.keys() & {"__metadata__"}):
        raise ValueError(f"The file format needs the name {min(taken)!r}: rename that weight.")
    metadata |= {"format": FORMAT, "version": str(VERSION), "crc32": _checksum(tensors)}
    arrays = {name: np.asarray(tensor.data, order="C") for name, tensor in tensors.items()}
    target = _checked_target(path)
    try:
        # The folder is private, so no one can open the new file before it has its permissions.
        with tempfile.TemporaryDirectory(".partial", ".", target.parent) as folder:
            partial, blank = Path(folder, "file"), Path(folder, "blank")
            safetensors.numpy.save_file(arrays, partial, metadata)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            blank.touch()  # has the permissions that the umask gives a new file
            shutil.copymode(target if target.exists() else blank, partial)
            partial.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the temporary name


def read(path: Path) -> tuple[int, dict[str, Tensor]]:
    """The file's version and its tensors."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    with path.open("rb") as file:
        try:
            # This holds every declared size to the file's own, so none can be absurd. Its own
            # reading of tensors lacks float8, and would cost another copy.
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            metadata = header.pop("__metadata__", None) or {}
            version, start = _checked_version(path, metadata), file.tell()
            arrays = {name: _read_array(file, start, entry) for name, entry in header.items()}
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a safetensors file ({error})."
            ) from None
    texts = {name: text for name, text in metadata.items() if name not in _OWN_KEYS}
    tensors = {name: Tensor(data, texts.get(name, plain(data))) for name, data in arrays.items()}
    if metadata.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return version, tensors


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


def _read_array(file: BinaryIO, start: int, entry: Mapping[str, Any]) -> np.ndarray:
    first, end = entry["data_offsets"]
    data = aligned_empty((end - first,), np.uint8)
    file.seek(start + first)
    file.readinto(data)  # type: ignore[attr-defined]
    try:
        return data.view(jnp.dtype(_READABLE_DTYPES[entry["dtype"]])).reshape(entry["shape"])
    except (KeyError, ValueError) as error:  # a dtype or a shape that NumPy lacks
        raise safetensors.SafetensorError(str(error)) from None


def _checked_version(path: Path, metadata: Mapping[str, str]) -> int:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not one that bnnjax.save wrote.")
    if version not in map(str, range(1, VERSION + 1)):
        is_newer = version.isdecimal() and float(version) > VERSION
        cause = "It is from a newer bnnjax: upgrade to read it" if is_newer else "It is damaged"
        raise ValueError(
            f"{path} has format version {version!r}, and this bnnjax reads 1 to {VERSION}. {cause}."
        )
    return int(version)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.description}\n".encode(), crc)
        crc = zlib.crc32(as_bytes(tensor.data).data, crc)
    return f"{crc:08x}"

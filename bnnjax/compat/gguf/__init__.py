"""Language models from llama.cpp's GGUF files."""

import importlib.util
import os

from bnnjax.compat import _checkpoint
from bnnjax.models import Decoder

__all__ = ["load"]


def load(path: str | os.PathLike[str], activation_bits: int | None = 8) -> Decoder:
    """A `llama`, `qwen2`, `qwen3` or `bitnet` model, frozen, with exactly the file's weights.

    Quantized tensors stay packed, and float ones become Flax's layers in float32. This needs the
    extra `gguf`.

    Args:
        path: The file, or any of its parts if it is split.
        activation_bits: The bits that the input of a packed layer is rounded to, with a scale for
            each block. None leaves it in float, which is exact and slower.

    Raises:
        ValueError: If the file is damaged, or has an architecture, a type, a setting or a tensor
            that `Decoder` does not know. The message names it.
    """
    bits, file = _checkpoint.checked_bits(activation_bits), _checkpoint.as_path(path, "path")
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("Reading a GGUF file needs the package gguf: pip install gguf.")
    from bnnjax.compat.gguf import _model

    if not file.is_file():
        advice = " For a folder, use compat.huggingface.load." if file.is_dir() else ""
        raise FileNotFoundError(f"There is no file at {file}.{advice}")
    with _checkpoint.naming(file):
        return _checkpoint.decoder_of(_model.GgufFile(file, bits))

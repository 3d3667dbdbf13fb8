"""Networks in QONNX, as Brevitas and QKeras export them, and as FINN and hls4ml take them."""

import importlib.util
from typing import Any

from flax import nnx

from bnnjax.deploy.files._container import PathLike, as_path, replacing

__all__ = ["load", "save"]


def load(path: PathLike) -> nnx.Module:
    """The network in a QONNX file: frozen, in float32, and for any batch size.

    It takes the file's inputs in their order, with their axes as they are there. Products of
    quantized weights run packed. No code is run from the file.

    Raises:
        ValueError: The file is damaged, or has an unsupported operator, which is named.
    """
    _require_onnx()
    from bnnjax.compat.qonnx import _network, _reader

    file = as_path(path)
    try:
        return _network.Network(_reader.read(file))
    except ValueError as error:
        raise ValueError(f"Cannot load {file}: {str(error).rstrip('.')}.") from error


def save(model: Any, path: PathLike, example: Any) -> None:
    """Writes a dense or convolutional network in inference mode, with `Quant` nodes.

    Args:
        model: What `freeze` takes or returns.
        path: The file. A failure leaves an old one whole.
        example: An input, or a tuple of them. The file has their shapes, the batch's included.

    Raises:
        ValueError: The model has an operation that is not supported, which is named.
    """
    _require_onnx()
    from bnnjax.compat.qonnx import _tracing, _writer

    file, proto = as_path(path), _writer.to_onnx(*_tracing.traced(model, example))
    with replacing(file) as partial:
        partial.write_bytes(proto.SerializeToString())


def _require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("QONNX files need the package onnx: pip install onnx.")

"""Other tools' operators and files, on our ops and layers."""

from bnnjax.compat import bitnet, gguf, huggingface, larq, qonnx, tvm, xnor

__all__ = ["bitnet", "gguf", "huggingface", "larq", "qonnx", "tvm", "xnor"]

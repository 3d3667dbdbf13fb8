"""Other tools' operators and files, on our ops and layers."""

from bnnjax.compat import bitnet, gguf, huggingface, larq, tvm, xnor

__all__ = ["bitnet", "gguf", "huggingface", "larq", "tvm", "xnor"]

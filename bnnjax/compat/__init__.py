"""Other tools' operators and files, on our ops and layers."""

from bnnjax.compat import bitnet, larq, tvm, xnor

__all__ = ["bitnet", "larq", "tvm", "xnor"]

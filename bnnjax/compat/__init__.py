"""Other tools' operators and files, as thin adapters over ours."""

from bnnjax.compat import bitnet, larq, tvm, xnor

__all__ = ["bitnet", "larq", "tvm", "xnor"]

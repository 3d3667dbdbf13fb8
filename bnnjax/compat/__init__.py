"""Other tools' operators and files, as thin adapters over ours."""

from bnnjax.compat import tvm, xnor

__all__ = ["tvm", "xnor"]

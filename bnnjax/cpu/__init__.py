"""The `"native"` back end: C++ kernels behind XLA's FFI."""

from bnnjax._problem import Backend

BACKEND = Backend(lambda *_: "its library is not built", None)

"""Finds the compiled kernels and registers them with XLA."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import NamedTuple

import jax

_CALLS = (
    "attention binarize dense extent gradient product reserve round softmax_attention transposed"
)


class Status(NamedTuple):
    isa: str | None  # the instruction set in use
    failure: str | None  # or why there is none
    library: ctypes.CDLL | None = None


@functools.cache
def load() -> Status:
    """Loads the library, once. If that fails, warns, once."""
    status = _register()
    if status.failure:
        warnings.warn(
            f"bnnjax runs on its slower 'xla' back end on this CPU, because {status.failure}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return status


def register_native() -> None:
    """Registers the native kernels with XLA, so that a program exported with them can run.

    Every other use registers them by itself. Raises a `RuntimeError` if they are not built.
    """
    if failure := load().failure:
        raise RuntimeError(f"bnnjax cannot register its native kernels, because {failure}.")


def _register() -> Status:
    advice = "install bnnjax with pip, where a C++ compiler is on the PATH"
    spec = importlib.util.find_spec("bnnjax.cpu._kernels")
    if spec is None:
        return Status(None, f"its native library is not built ({advice})")
    try:
        library = ctypes.CDLL(spec.origin)
        # Registering before the back end starts would be deferred to its start, and a library that
        # does not fit this jaxlib would then take all of JAX down with it.
        jax.devices("cpu")
        for name in (f"bnnjax_{call}" for call in _CALLS.split()):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)))
    except (OSError, AttributeError, RuntimeError) as error:
        return Status(None, f"its native library does not load here: {error} ({advice})")
    library.bnnjax_isa.restype = ctypes.c_char_p
    if (isa := library.bnnjax_isa()) is None:
        raise ValueError(
            "BNNJAX_MAX_ISA must be portable, avx2, avx2_vnni, avx512bw, avx512_vnni or avx512 on "
            f"x86, and portable, neon or neon_dot on Arm, got {os.environ.get('BNNJAX_MAX_ISA')!r}."
        )
    return Status(isa.decode(), None, library)

"""Runs a kernel on the CPU, in Pallas's interpreter, and turns a race into an error."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnjax._dispatch import _internals
from bnnjax.pallas._shared import interpreter_settings
from bnnjax.pallas.gpu._plan import Plan

_lock = threading.Lock()  # the interpreter keeps its memory in globals


def run(launch: Callable[..., jax.Array], plan: Plan, *operands: Any) -> jax.Array:
    """The interpreter has ordered effects, which a lowering rule cannot add: hence a callback."""
    traced = _jitted(launch).trace(plan, *operands)

    def on_host(*operands: Any) -> np.ndarray:
        with _lock, interpreter_settings(), _internals.raising_on_gpu_race(plan):
            return np.asarray(_jitted(launch)(plan, *operands))

    result = jax.ShapeDtypeStruct(traced.out_info.shape, traced.out_info.dtype)
    return jax.pure_callback(on_host, result, *operands)


@functools.cache
def _jitted(launch: Callable[..., jax.Array]) -> Any:
    return jax.jit(launch, static_argnums=0)

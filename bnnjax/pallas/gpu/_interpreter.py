"""Runs a kernel on the CPU, in Pallas's interpreter, and turns a race into an error."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnjax._core._stack import over_items
from bnnjax._dispatch import _internals
from bnnjax.pallas._shared import interpreter_settings
from bnnjax.pallas.gpu._plan import Plan

_lock = threading.Lock()  # the interpreter keeps its memory in globals


def run(launch: Callable[..., jax.Array], plan: Plan, *operands: Any) -> jax.Array:
    """The interpreter has ordered effects, which a lowering rule cannot add: hence a callback."""
    traced, ndim = _jitted(launch).trace(plan, 0, *operands), operands[0].ndim

    def on_host(*operands: Any) -> np.ndarray:
        rank = operands[0].ndim - ndim  # of a stack, which the interpreter runs as one kernel too
        with _lock, interpreter_settings(), _internals.raising_on_gpu_race(plan):
            return np.asarray(_jitted(launch)(plan, rank, *operands))

    result = jax.ShapeDtypeStruct(traced.out_info.shape, traced.out_info.dtype)
    return jax.pure_callback(on_host, result, *operands, vmap_method="expand_dims")


@functools.cache
def _jitted(launch: Callable[..., jax.Array]) -> Any:
    def stacked(plan: Plan, rank: int, *operands: Any) -> jax.Array:
        return over_items(functools.partial(launch, plan), rank, *operands)

    return jax.jit(stacked, static_argnums=(0, 1))

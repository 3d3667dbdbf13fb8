"""Runs a kernel on the CPU, in Pallas's interpreter, and turns a race into an error."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnjax.pallas.gpu._plan import Plan

_lock = threading.Lock()  # the interpreter keeps its memory in globals


def run(launch: Callable[..., jax.Array], plan: Plan, *operands: Any) -> jax.Array:
    """The interpreter has ordered effects, which a lowering rule cannot add: hence a callback."""
    # jax 0.11 only prints a race, and has no public way to ask whether it found one.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    traced = _jitted(launch).trace(plan, *operands)

    def on_host(*operands: Any) -> np.ndarray:
        # The callback runs later, under whatever settings the caller then has.
        with (
            _lock,
            jax.enable_x64(False),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            gpu_callbacks.reset_gpu_interpret_mode_state()
            result = np.asarray(_jitted(launch)(plan, *operands))
            if gpu_callbacks.get_races().races_found:
                raise RuntimeError(f"RACE DETECTED in the kernel for {plan}.")
        return result

    result = jax.ShapeDtypeStruct(traced.out_info.shape, traced.out_info.dtype)
    return jax.pure_callback(on_host, result, *operands)


@functools.cache
def _jitted(launch: Callable[..., jax.Array]) -> Any:
    return jax.jit(launch, static_argnums=0)

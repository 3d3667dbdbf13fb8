"""Runs a kernel in Pallas's TPU interpreter, as a program of its own.

The interpreter cannot be part of the caller's program. It has ordered effects, which our primitives
do not declare, and it simulates one chip's memory for the whole process, so calls must take turns.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from bnnjax.pallas._shared import interpreter_settings

_TURN = threading.Lock()


def interpret(
    call: Callable[..., jax.Array],
    result: jax.ShapeDtypeStruct,
    operands: Sequence[tuple[jax.Array, pl.BlockSpec]],
) -> jax.Array:
    arrays = [_with_overhang(*operand) for operand in operands]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    with ThreadPoolExecutor(1) as outside:  # a new thread is in no mesh and no shard_map
        program = outside.submit(_compile, call, shapes).result()

    def run(*values: jax.Array) -> np.ndarray:
        with _TURN:
            return np.asarray(program(*map(np.asarray, values)))

    return jax.pure_callback(run, result, *arrays)


def _with_overhang(x: jax.Array, spec: pl.BlockSpec) -> jax.Array:
    """The interpreter ignores an `Element`'s padding. Fill it with what would spoil a sum."""
    edges = [a.padding if isinstance(a, pl.Element) else (0, 0) for a in spec.block_shape or ()]
    junk = np.nan if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).max
    return jnp.pad(x, edges, constant_values=x.dtype.type(junk))


def _compile(
    call: Callable[..., jax.Array], shapes: Sequence[jax.ShapeDtypeStruct]
) -> jax.stages.Compiled:
    with jax.default_device("cpu"), interpreter_settings():
        return jax.jit(call).lower(*shapes).compile()

"""Runs a kernel in Pallas's TPU interpreter, as a program of its own.

The interpreter cannot be part of the caller's program. It has ordered effects, which our primitives
do not declare, and it simulates one chip's memory for the whole process, so calls must take turns.

It also pads every array to whole blocks, which would hide a copy that a chip may not survive. So
the blocks are checked here first.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from bnnjax._core._bits import Shape
from bnnjax._core._stack import over_items
from bnnjax.pallas._shared import interpreter_settings

_LOCK = threading.Lock()


def interpret(
    call: Callable[[int], Callable[..., jax.Array]],
    grid: Shape,
    operands: Sequence[tuple[jax.Array, pl.BlockSpec]],
    result: tuple[jax.ShapeDtypeStruct, pl.BlockSpec],
) -> jax.Array:
    """`call(rank)` is the kernel for an item of a stack with so many axes."""
    arrays = [_with_overhang(*operand) for operand in operands]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    with ThreadPoolExecutor(1) as outside:  # a new thread is in no mesh and no shard_map
        blocked = [*((x.shape, spec) for x, spec in operands), (result[0].shape, result[1])]
        outside.submit(_check_untiled_axes, grid, blocked).result()
        program = outside.submit(lambda: _compile(call(0), shapes)).result()

    def run(*values: jax.Array) -> np.ndarray:
        arrays, own = [np.asarray(x) for x in values], program
        if rank := arrays[0].ndim - shapes[0].ndim:  # a stack, which is one kernel here too
            own = _compile(functools.partial(over_items, call(rank), rank), arrays)
        with _LOCK:
            return np.asarray(own(*arrays))

    return jax.pure_callback(run, result[0], *arrays, vmap_method="expand_dims")


def _check_untiled_axes(grid: Shape, blocked: Sequence[tuple[Shape, pl.BlockSpec]]) -> None:
    """Raises if, at any step, a block leaves its array on an axis before the last two."""
    with jax.default_device("cpu"), interpreter_settings():
        for (shape, spec), step in itertools.product(blocked, np.ndindex(grid)):
            assert spec.index_map is not None
            assert spec.block_shape is not None
            indices = spec.index_map(*map(np.int32, step))
            for axis, length in enumerate(shape[:-2]):
                start, stop = _extent(spec.block_shape[axis], int(indices[axis]))
                if start < 0 or stop > length:
                    raise IndexError(
                        f"At step {step} of the grid, a block covers {start}:{stop} of the untiled "
                        f"axis {axis} of an array {shape}. A TPU may not clamp that copy."
                    )


def _extent(size: Any, index: int) -> tuple[int, int]:
    """Where a block starts and stops along one axis."""
    if isinstance(size, pl.Element):
        start = index - size.padding[0]
        return start, start + size.block_size
    size = 1 if size is None else size
    return index * size, (index + 1) * size


def _with_overhang(x: jax.Array, spec: pl.BlockSpec) -> jax.Array:
    """The interpreter ignores an `Element`'s padding. Pad the tiled axes with junk instead."""
    tiled = [a.padding if isinstance(a, pl.Element) else (0, 0) for a in spec.block_shape or ()]
    edges = [(0, 0)] * (x.ndim - 2) + tiled[-2:]
    junk = np.nan if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).max
    return jnp.pad(x, edges, constant_values=x.dtype.type(junk))


def _compile(call: Callable[..., jax.Array], shapes: Sequence[Any]) -> jax.stages.Compiled:
    with jax.default_device("cpu"), interpreter_settings():
        return jax.jit(call).lower(*shapes).compile()

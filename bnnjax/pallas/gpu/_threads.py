"""Indices and addresses that differ from thread to thread, for code that builds MLIR.

An index is a scalar Mosaic array, which has Python's operators.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from bnnjax.pallas.gpu._layouts import LANES, WARPS

Scalar = Any

COUNT = WARPS * LANES


def scalars(arguments: Sequence[Any]) -> list[Any]:
    """The `arg_types` of `inline_mgpu` for scalars."""
    return [plgpu.Layout.WG_SPLAT(())] * len(arguments)


def wrap(number: ir.Value) -> Scalar:
    return mgpu.FragmentedArray.splat(number, (), is_signed=True)


def value(scalar: Scalar) -> ir.Value:
    return scalar.registers.item()


def constant(number: int | np.integer, bits: int = 32) -> Scalar:
    return wrap(mgpu.c(int(number), ir.IntegerType.get_signless(bits)))


def index() -> Scalar:
    """The thread's index in its block. The mask tells the compiler its range."""
    return wrap(mgpu.thread_idx()) & (COUNT - 1)


def unravel(flat: Scalar, shape: Sequence[int]) -> list[Scalar]:
    """Coordinates in a shape whose lengths, after the first that is not 1, are powers of two."""
    coordinates = []
    for axis, length in enumerate(shape):
        coordinate = flat >> (math.prod(shape[axis + 1 :]) - 1).bit_length()
        is_outermost = math.prod(shape[:axis]) == 1 < length
        coordinates.append(coordinate if is_outermost else coordinate & (length - 1))
    return coordinates


def all_below(indices: Iterable[Scalar], limits: Iterable[int]) -> Scalar:
    return functools.reduce(operator.and_, map(operator.lt, indices, map(int, limits)))


def only_if(condition: Scalar) -> contextlib.AbstractContextManager[None]:
    return mgpu.when(value(condition))


def strides(shape: Sequence[int], itemsize: int) -> list[int]:
    """The strides of a row-major array, in bytes."""
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def pointer(ref: ir.Value, indices: Sequence[Scalar], strides: Sequence[int]) -> ir.Value:
    """The address of an element, in shared or in global memory."""
    start, bits = mgpu.utils.memref_ptr(ref), 32
    if not mgpu.utils.is_smem_ref(ref):
        start, bits = llvm.addrspacecast(llvm.PointerType.get(address_space=1), start), 64
    wide = (i.astype(ir.IntegerType.get_signless(bits), is_signed=True) for i in indices)
    return _add(start, functools.reduce(operator.add, map(operator.mul, wide, strides)))


def moved(address: ir.Value, distance: int | np.integer) -> ir.Value:
    """The address `distance` bytes further on."""
    return _add(address, constant(distance, 64))


def _add(address: ir.Value, distance: Scalar) -> ir.Value:
    return mgpu.utils.getelementptr(address, [value(distance)], ir.IntegerType.get_signless(8))

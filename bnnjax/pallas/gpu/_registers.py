"""What Pallas cannot say about registers: new views of the same registers, and popcount.

Each function builds MLIR, from which the compiler picks the instructions. For the interpreter,
which knows arrays but no registers, each has a twin in jnp.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm, vector

from bnnjax.pallas.gpu._layouts import QUAD, sums_layout, words_layout
from bnnjax.pallas.gpu._plan import Plan
from bnnjax.pallas.gpu._tiles import SLAB


def as_operand(plan: Plan, registers: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """Views uint32 arrays [4, columns] as the tensor cores' left operand, [columns, depth].

    A register holds L elements. Element `L (4 j + t) + i` is field `i` of `registers[j][t]`.
    """
    columns, per_register = plan.tiles.columns, 4 // dtype.itemsize
    if plan.interpret:
        fields = lax.bitcast_convert_type(jnp.concatenate(registers), dtype)
        return fields.swapaxes(0, 1).reshape(columns, -1)

    def rename(*arrays: Any) -> np.ndarray:
        words = np.stack([elements(array).reshape(-1, 2) for array in arrays], 1)
        fields = ir.VectorType.get((per_register,), mgpu.utils.dtype_to_ir_type(dtype))
        return _each(lambda word: mgpu.utils.bitcast(word, fields), words)

    shape = columns, len(registers) * QUAD * per_register
    layouts = [words_layout(columns)] * len(registers)
    return inline(rename, layouts, shape, dtype, plan.family.left_layout(dtype))(*registers)


def as_accumulator(plan: Plan, sums: jax.Array, layout: Any) -> jax.Array:
    """Views sums [rows, columns] as the tensor cores' [columns, rows]."""
    if plan.interpret:
        return sums.T

    def rename(array: Any) -> np.ndarray:
        return vectors(in_instruction_order(array).reshape(-1, 2))

    return inline(rename, [sums_layout(sums.shape[1])], sums.shape[::-1], sums.dtype, layout)(sums)


def as_sums(plan: Plan, accumulator: jax.Array, layout: Any) -> jax.Array:
    """The reverse of `as_accumulator`."""
    if plan.interpret:
        return accumulator.T
    columns, rows = accumulator.shape

    def rename(array: Any) -> np.ndarray:
        return from_instruction_order(elements(array), columns)

    result = (rows, columns), accumulator.dtype, sums_layout(columns)
    return inline(rename, [layout], *result)(accumulator)


def popcount(plan: Plan, words: jax.Array, layout: Any) -> jax.Array:
    if plan.interpret:
        return lax.population_count(words).astype(jnp.int32)

    def count(array: Any) -> np.ndarray:
        return _each(llvm.intr_ctpop, array.registers)

    return inline(count, [layout], words.shape, jnp.int32, layout)(words)


def opaque(plan: Plan, constant: np.integer) -> jax.Array:
    """A constant plus a zero that the compilers cannot know: the grid has no third axis."""
    if plan.interpret:
        return jnp.asarray(constant)

    def zero() -> np.ndarray:
        return np.fromiter([nvvm.read_ptx_sreg_ctaid_z()], object)

    return constant + inline(zero, [], (), constant.dtype, plgpu.Layout.WG_SPLAT(()))()


def inline(
    registers_of: Callable[..., np.ndarray],
    arguments: Sequence[Any],
    shape: Sequence[int],
    dtype: Any,
    layout: Any,
) -> Callable[..., jax.Array]:
    """A Pallas function whose result has the registers that `registers_of` builds, in order."""

    def function(_: Any, *arrays: Any) -> Any:
        tiled = layout.to_mgpu()
        return mgpu.FragmentedArray(
            _registers=registers_of(*arrays).reshape(tiled.registers_shape(tuple(shape))),
            _layout=tiled,
            _is_signed=mgpu.utils.is_signed(dtype),
        )

    result = plgpu.ShapeDtypeStruct(tuple(shape), np.dtype(dtype), layout=layout)
    return plgpu.inline_mgpu(arg_types=tuple(arguments), return_type=result)(function)


def read_only() -> Any:
    """The type of a kernel's input, for `inline`. jax 0.11 has no way to say so, and no need."""
    return plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def elements(array: Any) -> np.ndarray:
    """A thread's share of a Mosaic array, as scalars [registers, vector length]."""
    positions = np.arange(math.prod(array.registers.flat[0].type.shape))
    return _each(
        lambda register, i: vector.extract(register, [], [int(i)]),
        array.registers.reshape(-1, 1),
        positions,
    )


def vectors(scalars: np.ndarray) -> np.ndarray:
    """The reverse of `elements`."""
    kind = ir.VectorType.get(scalars.shape[1:], scalars.flat[0].type)
    return _each(lambda *row: vector.from_elements(kind, row), *scalars.T)


def in_instruction_order(sums: Any) -> np.ndarray:
    """A thread's sums as the tensor cores number them: [slab, eight rows, channel, row]."""
    return elements(sums).reshape(-1, 2, sums.shape[1] // SLAB, 2).transpose(2, 0, 3, 1)


def from_instruction_order(scalars: np.ndarray, columns: int) -> np.ndarray:
    """The reverse of `in_instruction_order`: registers for `sums_layout`."""
    slabs = columns // SLAB
    return vectors(scalars.reshape(slabs, -1, 2, 2).transpose(1, 3, 0, 2).reshape(-1, 2 * slabs))


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)

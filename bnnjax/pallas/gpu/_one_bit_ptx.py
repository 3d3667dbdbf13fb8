"""The 1-bit wgmma and mma, which Mosaic does not offer. This is all our hand-written PTX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import mma_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from bnnjax._core._arithmetic import popcount
from bnnjax.pallas.gpu import _hopper
from bnnjax.pallas.gpu._layouts import QUAD, load, rows_layout, sums_layout, words_layout
from bnnjax.pallas.gpu._plan import Plan, Ref
from bnnjax.pallas.gpu._registers import (
    elements,
    from_instruction_order,
    in_instruction_order,
    inline,
    opaque,
)
from bnnjax.pallas.gpu._tiles import ROW_GROUP, SLAB

_INSTRUCTION_WORDS = 2 * QUAD


def add_counts(plan: Plan, sums: jax.Array, words: jax.Array, u: Ref) -> jax.Array:
    """`sums[m, n] + sum(popcount(u[m, k] & words[k, n]) for k)`, awaited."""
    if plan.interpret:
        return sums + popcount(u[...][:, :, None] & words[None]).sum(1, dtype=jnp.int32)
    of_sums, of_words = sums_layout(sums.shape[1]), words_layout(sums.shape[1])
    result = sums.shape, sums.dtype, of_sums
    if plan.family.ASYNCHRONOUS:
        in_place = plgpu.RefType(_hopper.swizzled(plan, u.dtype))
        wgmmas = functools.partial(_wgmmas, swizzle=_hopper.product_bytes(plan))
        return inline(wgmmas, (of_sums, of_words, in_place), *result)(sums, words, u)
    # mma wants its four words in another order than they were loaded in. Without an operation in
    # between, ptxas would move them into place anew for every instruction.
    words ^= opaque(plan, np.uint32(0))
    mmas = inline(_mmas, (of_sums, of_words, rows_layout(1)), *result)
    for k in range(0, len(words), _INSTRUCTION_WORDS):
        depth = slice(k, k + _INSTRUCTION_WORDS)
        # Loaded eight rows at a time, an instruction's two registers arrive side by side.
        groups = (u.at[row : row + ROW_GROUP, depth] for row in range(0, len(sums), ROW_GROUP))
        right = jnp.concatenate([load(group, rows_layout(1)) for group in groups])
        sums = mmas(sums, words[depth], right)
    return sums


def _left_operands(words: Any) -> np.ndarray:
    """[instruction, slab, 4]. Lane `t` has the words `t` and `t + 4` of its two columns."""
    slabs = words.shape[1] // SLAB
    return elements(words).reshape(-1, 2, slabs, 2).transpose(0, 2, 1, 3).reshape(-1, slabs, 4)


def _mmas(sums: Any, words: Any, u: Any) -> np.ndarray:
    """One instruction for each slab and eight rows."""
    totals, (left,), right = in_instruction_order(sums), _left_operands(words), elements(u)
    ptx = (
        "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
        f"{_registers(0, 4)}, {_registers(8, 4)}, {_registers(12, 2)}, {_registers(4, 4)};"
    )
    results = [
        _assembly(ptx, totals[slab, j].flat, [*left[slab], *pair], "r" * 6)
        for slab in range(len(left))
        for j, pair in enumerate(right.reshape(-1, 2))
    ]
    return from_instruction_order(np.concatenate(results), sums.shape[1])


def _wgmmas(sums: Any, words: Any, u: ir.Value, swizzle: int) -> np.ndarray:
    """One instruction for each slab and 256 bits, in one block that ends with their wait."""
    totals, left = in_instruction_order(sums), _left_operands(words)
    instructions, slabs, _ = left.shape
    rows, per_slab, first_word = sums.shape[0], totals[0].size, 2 * totals.size
    lines = ["{", ".reg .b64 right;", "wgmma.fence.sync.aligned;"]
    for k in range(instructions):
        # The descriptor moves 32 bytes on, in units of 16.
        lines.append(f"add.s64 right, ${first_word + left.size}, {2 * k};")
        lines += [
            f"wgmma.mma_async.sync.aligned.m64n{rows}k256.s32.b1.b1.and.popc "
            f"{_registers(slab * per_slab, per_slab)}, "
            f"{_registers(first_word + 4 * (k * slabs + slab), 4)}, right, 1;"
            for slab in range(slabs)
        ]
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;", "}"]
    descriptor = mma_utils.encode_descriptor(
        u, leading_byte_offset=0, stride_byte_offset=ROW_GROUP * swizzle, swizzle=swizzle
    )
    constraints = [*"r" * left.size, "l", "~{memory}"]
    results = _assembly("\n".join(lines), totals.flat, [*left.flat, descriptor], constraints)
    return from_instruction_order(results, sums.shape[1])


def _assembly(
    ptx: str, sums: Any, others: Sequence[ir.Value], constraints: Sequence[str]
) -> np.ndarray:
    """The operands are numbered: the sums out, the sums in, then the others."""
    i32, sums = ir.IntegerType.get_signless(32), list(sums)
    results = llvm.inline_asm(
        llvm.StructType.get_literal([i32] * len(sums)),
        [*sums, *others],
        ptx,
        ",".join([*["=r"] * len(sums), *map(str, range(len(sums))), *constraints]),
        has_side_effects=True,
    )
    return np.fromiter((llvm.extractvalue(i32, results, [i]) for i in range(len(sums))), object)


def _registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"${start + i}" for i in range(count)) + "}"

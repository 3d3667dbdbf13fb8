"""The inner step on the 1-bit tensor cores: `popcount(u & v)` for every pair of planes.

The instruction's operands have the byte layout of the int8 one's, with 256 bits for 32 elements.
A register of its left operand is therefore one stored word, and nothing needs unpacking.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import mma_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from bnnjax._core._arithmetic import popcount
from bnnjax._core._bits import pack_plane, pack_values
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax.pallas.gpu._fragments import merge_planes, swizzled, zero_sums
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref, without_padding
from bnnjax.pallas.gpu._tiles import ROW_GROUP, SLAB, Footprint

_INSTRUCTION_WORDS = 8


@dataclass(frozen=True)
class OneBit:
    lhs: Code
    rhs: Code
    # The offset of bipolar activations becomes one more plane, of ones. That is more to multiply,
    # but spares a second pass over the weights for their sums, and makes padding a true zero.
    small_batch: bool

    @property
    def plane_weights(self) -> tuple[int, ...]:
        code = self.lhs
        return code.plane_weights + (code.offset,) * (self.small_batch and code.offset != 0)

    @property
    def footprint(self) -> Footprint:
        return Footprint(
            word_bytes=4,
            word_choices=(8, 16, 32),
            planes=len(self.plane_weights),
            weight_planes=self.rhs.bits,
            margin=8,  # a warp reads 8 columns of 4 words at once
            several_sums=self.rhs.bits > 1,
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return 1, 0 if self.small_batch else self.lhs.offset

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        if self.small_batch and problem.pad_value != 0:  # so that the image can be cut into strips
            fill = pack_values(jnp.full(problem.depth, problem.pad_value), self.lhs, 0)
            problem, x = without_padding(problem), problem.window.pad(x ^ fill) ^ fill
        u = x.reshape(*x.shape[:-1], self.lhs.bits, -1)
        if len(self.plane_weights) > self.lhs.bits:
            ones = pack_plane(jnp.ones(problem.depth, bool), 0)
            u = jnp.concatenate([u, jnp.broadcast_to(ones, u[..., :1, :].shape)], -2)
        return problem, u

    def row_terms(self, u: jax.Array) -> jax.Array | None:
        if not self.rhs.offset:
            return None
        # Weighted before the sum: after it, XLA would launch another kernel to multiply.
        weights = np.array(self.plane_weights, np.int32)[:, None] * self.rhs.offset
        return (popcount(u) * weights).sum((-2, -1), dtype=jnp.int32)

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        shape = plan.tiles.columns, plan.stacked_rows
        add_counts = _add_counts_in_jnp if plan.interpret else _add_counts
        worth = self.rhs.plane_weights

        def step(weights: Ref, u: Ref, total: jax.Array) -> jax.Array:
            def words(plane: int) -> jax.Array:
                tile = weights.at[plane, :, : plan.tiles.columns]
                return plgpu.load(tile, layout=_left_layout(), optimized=False)

            if self.rhs.bits == 1:
                return add_counts(total, words(0), u)
            # Horner's rule: a plain weighted sum would keep every plane's counts in registers.
            counts = add_counts(zero_sums(shape, jnp.int32), words(self.rhs.bits - 1), u)
            for plane in reversed(range(self.rhs.bits - 1)):
                counts = add_counts(counts * (worth[plane + 1] // worth[plane]), words(plane), u)
            return total + counts

        total = pipeline(step, zero_sums(shape, jnp.int32))
        return merge_planes(total, [worth[0] * weight for weight in self.plane_weights])


def _left_layout() -> Any:
    """[words, columns] as wgmma wants its left operand.

    Lane `4 g + t` of warp `w` holds the words `t` and `t + 4` of the columns `16 w + g` and
    `16 w + g + 8`. See "Register fragments" under wgmma in the PTX manual, for the shape m64nNk256.
    """
    tiling = plgpu.Tiling(((4, SLAB), (16,), (8,), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2, -5), vector_dim=-1)


def _add_counts_in_jnp(sums: jax.Array, words: jax.Array, u: Ref) -> jax.Array:
    """What `_add_counts` does, for the interpreter."""
    return sums + popcount(words.T[:, None] & u[...][None]).sum(-1, dtype=jnp.int32)


def _add_counts(sums: jax.Array, words: jax.Array, u: Ref) -> jax.Array:
    """`sums[n, m] + sum(popcount(words[k, n] & u[m, k]) for k)`, awaited."""
    rows, depth = u.shape
    swizzle = 4 * depth

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA, _left_layout(), plgpu.RefType(swizzled(swizzle, u.dtype))),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout=plgpu.Layout.WGMMA),
    )
    def wgmma(_: Any, sums: Any, words: Any, u: ir.Value) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        slabs = sums.shape[0] // SLAB
        totals = [vector.extract(pair, [], [i]) for pair in sums.registers.flat for i in (0, 1)]
        # From [instruction, word half, slab, column half] to the order in which they are used.
        fragments = words.registers.reshape(-1, 2, slabs, 2).transpose(0, 2, 1, 3)
        left = [vector.extract(word, [], [0]) for word in fragments.flat]
        descriptor = mma_utils.encode_descriptor(
            u, leading_byte_offset=0, stride_byte_offset=ROW_GROUP * swizzle, swizzle=swizzle
        )
        tied = [str(i) for i in range(len(totals))]
        results = llvm.inline_asm(
            llvm.StructType.get_literal([i32] * len(totals)),
            [*totals, *left, descriptor],
            _ptx(slabs, rows, depth // _INSTRUCTION_WORDS),
            ",".join(["=r"] * len(totals) + tied + ["r"] * len(left) + ["l", "~{memory}"]),
            has_side_effects=True,
        )
        pairs = np.empty(sums.registers.size, object)
        for i in range(pairs.size):
            halves = [llvm.extractvalue(i32, results, [2 * i + half]) for half in (0, 1)]
            pairs[i] = vector.from_elements(ir.VectorType.get((2,), i32), halves)
        return mgpu.FragmentedArray(
            _registers=pairs.reshape(sums.registers.shape), _layout=sums.layout, _is_signed=True
        )

    return wgmma(sums, words, u)


def _ptx(slabs: int, rows: int, instructions: int) -> str:
    """Operands: the sums out, the sums in, four words per wgmma, and the descriptor of `u`."""
    per_slab = rows // 2
    first_word = 2 * slabs * per_slab
    descriptor = first_word + 4 * slabs * instructions

    def registers(start: int, count: int) -> str:
        return "{" + ", ".join(f"${start + i}" for i in range(count)) + "}"

    lines = ["{", ".reg .b64 right;", "wgmma.fence.sync.aligned;"]
    for k in range(instructions):
        lines.append(f"add.s64 right, ${descriptor}, {2 * k};")  # 32 bytes on, in units of 16
        for slab in range(slabs):
            sums = registers(slab * per_slab, per_slab)
            left = registers(first_word + 4 * (k * slabs + slab), 4)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{rows}k256.s32.b1.b1.and.popc "
                f"{sums}, {left}, right, 1;"
            )
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;", "}"]
    return "\n".join(lines)

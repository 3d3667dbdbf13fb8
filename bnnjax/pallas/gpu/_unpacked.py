"""The inner step that unpacks weights in registers, into the int8 or 16-bit tensor cores.

A register of the tensor cores' left operand holds L consecutive elements, 4 of int8 or 2 of a
16-bit float. `(word >> q) & 0x01010101` fills all four bytes at once, with bits q, q + 8, q + 16
and q + 24. So element `L q + i` of the operand is bit `q + 32 i / L` of the word, and the
activations are put in the same order beforehand.

Only Pallas's own primitives are used. They cannot view a word as four bytes, so each element
repeats its register's arithmetic and keeps its own field; the compiler computes it once.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._bits import WORD_BITS, unpack_values, word_count
from bnnjax._code import Code
from bnnjax._problem import Conv
from bnnjax.pallas.gpu._fragments import indices, merge_planes, spread, zero_sums
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref
from bnnjax.pallas.gpu._tiles import ROW_GROUP, Form

_MOST_UNROLLED = 32  # weight words per column and step, over all planes


@dataclass(frozen=True)
class Unpacked:
    lhs: Code | np.dtype  # the values of integer activations, or the dtype of float ones
    rhs: Code

    @property
    def dtype(self) -> np.dtype:
        """What the tensor cores multiply."""
        if isinstance(self.lhs, Code):
            return np.dtype(np.int8)
        return np.dtype(np.float16 if self.lhs == np.float16 else jnp.bfloat16)

    @property
    def is_split(self) -> bool:
        """float32 activations become three bfloat16 terms, which add up to them exactly."""
        return not isinstance(self.lhs, Code) and self.lhs.itemsize > 2

    @property
    def form(self) -> Form:
        # Rows of at least 64 bytes: Mosaic rejects narrower ones beside int8 registers.
        least = 2 // self.dtype.itemsize
        return Form(
            word_bytes=WORD_BITS * self.dtype.itemsize,
            word_choices=tuple(
                n for n in (1, 2, 4, 8, 16) if least <= n <= _MOST_UNROLLED // self.rhs.bits
            ),
            planes=3 if self.is_split else 1,
            weight_planes=self.rhs.bits,
            margin=0,
            two_sums=self.is_split,
        )

    @property
    def forms(self) -> tuple[tuple[int, int], tuple[int, int]]:
        if isinstance(self.lhs, Code):
            return self.lhs.int8_form, self.rhs.int8_form
        return (1, 0), (1, 0)

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        (multiplier, shift), _ = self.forms
        if isinstance(problem.lhs, Code):
            x = unpack_values(x, problem.lhs, problem.depth, -1)
        x = x.astype(problem.accumulator)
        # Copies pad with u = 0. Any other value goes in here, if a byte can stand for it.
        if problem.pad_value != shift and (multiplier == 1 or problem.pad_value != 0):
            x = problem.window.pad(x, problem.pad_value)
            unpadded = replace(problem.window, padding=((0, 0),) * problem.window.rank)
            problem = replace(problem, window=unpadded)
        if isinstance(self.lhs, Code):
            x = (x - shift) // multiplier
        u = jnp.stack(_bfloat16_terms(x) if self.is_split else [x], -2).astype(self.dtype)

        words, per_register = word_count(problem.depth), 4 // self.dtype.itemsize
        u = jnp.pad(u, [(0, 0)] * (u.ndim - 1) + [(0, words * WORD_BITS - problem.depth)])
        fields = u.reshape(*u.shape[:-1], words, per_register, -1)
        return problem, fields.swapaxes(-1, -2).reshape(u.shape)

    def row_sums(self, u: jax.Array) -> jax.Array:
        return u.sum((-2, -1), dtype=jnp.int32)

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        shape, dtype = (plan.tiles.columns, plan.stacked_rows), plan.problem.accumulator

        def in_tensor_cores(sums: Ref) -> jax.Array:
            pipeline(lambda weights, u, _: self._multiply(plan, sums, weights, u), None)
            return sums[...]

        # The tensor cores truncate as they add, so a long sum would drift by more than float32
        # allows. Here they sum one step at a time.
        def add_step(weights: Ref, u: Ref, total: jax.Array) -> jax.Array:
            def one_step(sums: Ref) -> jax.Array:
                self._multiply(plan, sums, weights, u)
                return sums[...]

            return total + pl.run_scoped(one_step, plgpu.ACC(shape, dtype))

        if self.is_split:
            return merge_planes(pipeline(add_step, zero_sums(shape, dtype)), (1, 1, 1))
        return pl.run_scoped(in_tensor_cores, plgpu.ACC(shape, dtype))

    def _multiply(self, plan: Plan, sums: Ref, weights: Ref, u: Ref) -> None:
        """Adds one step to `sums`, unpacking each run of words while the last is multiplied."""
        is_integer = isinstance(self.lhs, Code)
        layout = plgpu.Layout.WGMMA_8BIT if is_integer else plgpu.Layout.WGMMA
        words = plgpu.load(weights, layout=layout.reduce(1), optimized=False)
        run = plan.swizzle // self.form.word_bytes
        for start in range(0, plan.tiles.words, run):
            unpacked = [self._unpack(words, start + i, layout) for i in range(run)]
            depth = pl.ds(start * WORD_BITS, run * WORD_BITS)
            _wgmma(plan, sums, jnp.concatenate(unpacked, 1), u.at[:, depth].transpose((1, 0)))
            plgpu.wgmma_wait(1 if start + run < plan.tiles.words else 0)

    def _unpack(self, words: jax.Array, index: int, layout: Any) -> jax.Array:
        """Word `index` of every plane of `words` [planes, words, columns], as [columns, 32]."""
        shape = (words.shape[-1], WORD_BITS)
        per_register, field_bits = 4 // self.dtype.itemsize, 8 * self.dtype.itemsize
        element = indices(shape, 1, layout).astype(jnp.uint32)
        ones = sum(1 << (field_bits * i) for i in range(per_register))
        shift = element >> (per_register.bit_length() - 1)
        zero, patterns = self._bit_patterns()
        first, *rest = (
            ((spread(words[plane, index], shape, 0, layout) >> shift) & ones) * pattern
            for plane, pattern in enumerate(patterns)
        )
        fields = sum(rest, first) ^ np.uint32(zero * ones)
        field = fields >> (element & (per_register - 1)) * field_bits
        if isinstance(self.lhs, Code):
            return field.astype(jnp.int8)
        return self._as_float(field)

    def _bit_patterns(self) -> tuple[int, list[int]]:
        """The field for code 0, and the bits of it that each plane flips, which do not overlap."""
        code = self.rhs
        values = [code.offset, *(code.offset + weight for weight in code.plane_weights)]
        if isinstance(self.lhs, Code):
            multiplier, shift = code.int8_form
            zero, *singles = ((value - shift) // multiplier % 256 for value in values)
        else:  # steps above the lowest value
            zero, *singles = ((value - code.lowest) // code.step for value in values)
        return zero, [single ^ zero for single in singles]

    def _as_float(self, field: jax.Array) -> jax.Array:
        """A count in the fraction of the float 2**nmant adds to it, with no conversion."""
        code = self.rhs
        if code.bits <= jnp.finfo(self.dtype).nmant:
            carrier, count = self.dtype, field.astype(jnp.uint16)
        else:
            carrier, count = np.dtype(np.float32), field & 0xFFFF
        base = np.array(2 ** jnp.finfo(carrier).nmant, carrier)
        steps = lax.bitcast_convert_type(count | int(base.view(count.dtype)), carrier) - base
        return (steps * code.step + code.lowest).astype(self.dtype)


def _wgmma(plan: Plan, sums: Ref, left: jax.Array, right: Ref) -> None:
    if not plan.interpret or jax.__version_info__ >= (0, 12, 1):
        plgpu.wgmma(sums, left, right)
        return

    # Older interpreters take both operands from shared memory only.
    def through_memory(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(sums, staged, right)

    transforms = (
        plgpu.TilingTransform((ROW_GROUP, left.shape[1])),
        plgpu.SwizzleTransform(plan.swizzle),
    )
    pl.run_scoped(through_memory, plgpu.SMEM(left.shape, left.dtype, transforms=transforms))


def _bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """Cut by masking: rounding could overflow, and XLA may skip a round trip through bfloat16."""

    def leading(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFF0000)
        return lax.bitcast_convert_type(bits, jnp.float32)

    finite = jnp.isfinite(x)
    rest = jnp.where(finite, x - leading(x), 0)
    return [jnp.where(finite, leading(x), x), leading(rest), rest - leading(rest)]

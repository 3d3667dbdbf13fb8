"""The inner step for up to 16 rows of integers, where unpacking must keep up with memory.

Pallas takes six instructions to turn a word into a register of four bytes, and can then mask the
bytes but not shift them. So the codes stay packed, F to a byte, until after that. Masking out
field f leaves its code times a power of two; each field gets sums of its own, which are cheap with
so few rows, and the powers come off at the end.

With fields of w bits, a step takes 4 F words. Its element (f, g, r, t, i) is bit `8 i + w f + r` of
word `4 g + t`, and the activations are put in the same order beforehand.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax.pallas.gpu._fragments import indices, multiply, spread
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref
from bnnjax.pallas.gpu._tiles import FEW_ROWS, SLAB, Footprint
from bnnjax.pallas.gpu._unpacked import dense_activations

_FIELD_DEPTH = 128  # the elements of a step that share a field


@dataclass(frozen=True)
class FewRows:
    lhs: Code
    rhs: Code

    @staticmethod
    def suits(problem: Conv, rows: int) -> bool:
        """The depth must fill a step, and its products of whole bytes must fit in int32."""
        return rows <= FEW_ROWS and problem.rhs.bits <= 4 and 1024 <= problem.depth <= 2**17

    @property
    def width(self) -> int:
        return 1 << (self.rhs.bits - 1).bit_length()

    @property
    def fields(self) -> int:
        return 8 // self.width

    @property
    def top_bias(self) -> int:
        """A field holds steps above the lowest value, less this if it includes the byte's sign."""
        return 2 ** (self.width - 1) if self.rhs.bits == self.width else 0

    @property
    def footprint(self) -> Footprint:
        return Footprint(
            word_bytes=WORD_BITS,
            word_choices=(4 * self.fields,),
            planes=1,
            weight_planes=self.rhs.bits,
            margin=0,
            several_sums=True,
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return self.lhs.int8_affine

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        problem, x = dense_activations(problem, x, self.fields * _FIELD_DEPTH)
        u = x.astype(jnp.int8).reshape(-1, self.fields, 4, 4, self.fields, self.width)
        return problem, u.transpose(0, 4, 1, 5, 2, 3).reshape(*x.shape[:-1], 1, -1)

    def row_terms(self, u: jax.Array) -> jax.Array:
        shifts = np.full((self.fields, _FIELD_DEPTH), self.rhs.lowest, np.int32)
        shifts[-1] += self.rhs.step * self.top_bias
        return (u.astype(jnp.int32) * np.resize(shifts, u.shape[-1])).sum((-2, -1), dtype=jnp.int32)

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        def accumulate(*sums: Ref) -> jax.Array:
            def step(weights: Ref, u: Ref, _: None) -> None:
                codes = self._packed_codes(weights)
                for f, field_sums in enumerate(sums):
                    mask = np.uint8((2**self.width - 1) << (f * self.width)).view(np.int8)
                    multiply(plan, field_sums, codes & mask, u, f * _FIELD_DEPTH)

            pipeline(step, None)
            first, *rest = (ref[...] >> (f * self.width) for f, ref in enumerate(sums))
            return self.rhs.step * sum(rest, first)

        accumulator = plgpu.ACC((SLAB, plan.tiles.rows), jnp.int32)
        return pl.run_scoped(accumulate, *[accumulator] * self.fields)

    def _packed_codes(self, weights: Ref) -> jax.Array:
        """From words [planes, 4 F, columns] to bytes [columns, 128]."""
        layout, shape = plgpu.Layout.WGMMA_8BIT, (SLAB, 16)
        words = plgpu.load(weights, layout=layout.reduce(1), optimized=False)
        element = indices(shape, 1, layout).astype(jnp.uint32)
        lane, byte = element >> 2, (element & 3) * 8
        lowest_bits = np.uint32(0xFFFFFFFF // (2**self.width - 1))  # of every field

        def own_word(plane: int, group: int) -> jax.Array:
            word, *others = (
                spread(words[plane, 4 * group + t], shape, 0, layout) for t in range(4)
            )
            for t, other in enumerate(others, 1):
                word = lax.select(lane == t, other, word)
            return word

        pieces = []
        for group in range(self.fields):
            planes = [own_word(plane, group) for plane in range(self.rhs.bits)]
            for r in range(self.width):
                first, *rest = (((word >> r) & lowest_bits) << p for p, word in enumerate(planes))
                pieces.append((sum(rest, first) >> byte).astype(jnp.int8))
        flips = -self.rhs.lowest * int(lowest_bits) % 256 if self.rhs.encoding == "signed" else 0
        flips ^= self.top_bias << (8 - self.width)
        return jnp.concatenate(pieces, 1) ^ np.uint8(flips).view(np.int8)

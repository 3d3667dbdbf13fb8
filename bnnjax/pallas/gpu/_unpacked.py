"""The inner step that unpacks weights in registers, into the int8 or 16-bit tensor cores."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import WORD_BITS, unpack_values, word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax.pallas._shared import bfloat16_parts, round_up
from bnnjax.pallas.gpu._layouts import QUAD, merge_planes, zero_sums
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref, pad_to, without_padding
from bnnjax.pallas.gpu._tiles import WEIGHT_MARGIN, Footprint
from bnnjax.pallas.gpu._unpacker import WIDE_GROUP, Unpacker

_MOST_UNROLLED = 32  # weight words per column and step, over all planes


@dataclass(frozen=True)
class Unpacked:
    lhs: Code | np.dtype  # the values of integer activations, or the dtype of float ones
    unpacker: Unpacker

    @classmethod
    def of(cls, problem: Conv) -> Self:
        lhs, words = problem.lhs_code or problem.lhs, word_count(problem.depth)
        wastes_little = 3 * round_up(words, QUAD) <= 4 * words
        # Magnified weights reach 128, and the sums must still fit.
        has_room = isinstance(lhs, Code) and problem.terms * min(lhs.magnitude, 128) * 128 < 2**31
        group = WIDE_GROUP if wastes_little else WORD_BITS
        return cls(lhs, Unpacker(problem.rhs, operand_dtype(lhs), group, has_room))

    @property
    def is_split(self) -> bool:
        """float32 activations become three bfloat16 terms, which add up to them exactly."""
        return not isinstance(self.lhs, Code) and self.lhs.itemsize > 2

    @property
    def footprint(self) -> Footprint:
        bits, itemsize = self.unpacker.code.bits, self.unpacker.dtype.itemsize
        # Rows of at least 64 bytes: Mosaic rejects narrower ones beside wgmma's int8 registers.
        least = max(2 // itemsize, self.unpacker.group // WORD_BITS)
        return Footprint(
            word_bytes=WORD_BITS * itemsize,
            word_choices=tuple(n for n in (1, 2, 4, 8, 16) if least <= n <= _MOST_UNROLLED // bits),
            planes=3 if self.is_split else 1,
            weight_planes=bits,
            margin=WEIGHT_MARGIN if self.unpacker.group == WIDE_GROUP else 0,
            several_sums=self.is_split,
            cluster=(1, 2),  # the activations are much the larger tile
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return self.lhs.int8_affine if isinstance(self.lhs, Code) else (1, 0)

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        multiplier, shift = self.lhs_affine
        if isinstance(problem.lhs, Code):
            x = unpack_values(x, problem.lhs, problem.depth, -1)
        x = x.astype(problem.accumulator)
        # The kernel pads with u = 0. Any other value goes in here, unless no byte stands for it.
        if problem.pad_value != shift and (multiplier == 1 or problem.pad_value != 0):
            problem, x = without_padding(problem), problem.window.pad(x, problem.pad_value)
        return problem, self.in_order((x - shift) // multiplier if problem.lhs_code else x)

    def in_order(self, x: jax.Array) -> jax.Array:
        """From [..., depth] to [..., planes, depth], in the order of the unpacked weights."""
        x = pad_to(x, -1, max(self.unpacker.group, WORD_BITS))
        u = jnp.stack(bfloat16_parts(x, 3) if self.is_split else [x], -2)
        return self.unpacker.in_order(u.astype(self.unpacker.dtype))

    def row_terms(self, u: jax.Array) -> jax.Array | None:
        _, shift = self.unpacker.affine
        return shift * u.sum((-2, -1), dtype=jnp.int32) if shift else None

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        unpacker = self.unpacker
        nothing = zero_sums(plan.stacked_rows, plan.tiles.columns, plan.problem.accumulator)

        def step(weights: Ref, u: Ref, sums: jax.Array) -> jax.Array:
            products = unpacker.products(plan, weights, 0, u.shape[1])
            narrowed = ((unpacker.narrowed(left), start) for left, start in products)
            return plan.family.multiply(plan, sums, narrowed, u)

        if self.is_split:
            # The tensor cores truncate as they add, so a long sum would drift by more than float32
            # allows. Here they sum one step at a time.
            total = pipeline(lambda weights, u, sums: sums + step(weights, u, nothing), nothing)
            return merge_planes(total, (1, 1, 1))
        total = pipeline(step, nothing)
        if isinstance(self.lhs, Code):
            return (total >> unpacker.magnification) * unpacker.affine[0]
        return total


def operand_dtype(lhs: Code | np.dtype) -> np.dtype:
    """What the tensor cores multiply, given the activations' code or dtype."""
    if isinstance(lhs, Code):
        return np.dtype(np.int8)
    return np.dtype(np.float16 if lhs == np.float16 else jnp.bfloat16)

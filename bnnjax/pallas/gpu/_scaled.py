"""The inner step for block scales: it multiplies one run at a time, and scales its sums.

The weights are unpacked less their zero point. The tensor cores multiply:

| Activations                                                  | Operands                  |
| integers, if both factors fit int8 and runs are 32 or more   | int8                      |
| other integers, which reach 510 with a zero point            | float16, which holds them |
| floats                                                       | as without blocks         |
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import EXACT_IN_BFLOAT16, EXACT_IN_FLOAT32, INT8, Code
from bnnjax._core._problem import Blocks, Conv
from bnnjax.pallas.gpu import _scale_layout
from bnnjax.pallas.gpu._layouts import merge_planes, words_layout, zero_sums
from bnnjax.pallas.gpu._plan import Part, Pipeline, Plan, Product, Ref
from bnnjax.pallas.gpu._tiles import MOST_ROWS, Footprint, Runs
from bnnjax.pallas.gpu._unpacked import Unpacked, operand_dtype
from bnnjax.pallas.gpu._unpacker import WIDE_GROUP, Unpacker

_SHORTEST_INT8_PRODUCT = 64  # of Mosaic's wgmma, which fills up a run of 32 with zero weights
_LONGEST_FLOAT_RUN = 128  # float sums need not be exact, and shorter runs allow shorter steps


@dataclass(frozen=True)
class Scaled:
    unpacked: Unpacked
    parts: tuple[str, ...]  # as in `Blocks`
    run: int  # the elements that are summed before they are scaled
    exact_run: int  # the most elements that the tensor cores sum without rounding

    @classmethod
    def of(cls, problem: Conv, blocks: Blocks) -> "Scaled":
        def method(lhs: Code | np.dtype, run: int, exact_run: int) -> "Scaled":
            group = WIDE_GROUP if exact_run >= WIDE_GROUP else min(exact_run, WORD_BITS)
            unpacked = Unpacked(lhs, Unpacker(problem.rhs, operand_dtype(lhs), group))
            return cls(unpacked, blocks.parts, run, exact_run)

        run = min(blocks.size, max(WORD_BITS, 1 << (problem.depth - 1).bit_length()))
        if problem.lhs_code is None:
            run = min(run, _LONGEST_FLOAT_RUN)
            return method(problem.lhs, run, run)
        lhs = problem.lhs_code.centred_range("lhs_zero_point" in blocks.parts)
        rhs = problem.rhs.centred_range("rhs_zero_point" in blocks.parts)
        if run >= WORD_BITS and INT8.holds([*lhs, *rhs]).all():
            return method(INT8, run, run)
        most = EXACT_IN_FLOAT32 // (max(map(abs, lhs)) * max(map(abs, rhs)))
        return method(np.dtype(np.float16), run, min(run, 1 << (most.bit_length() - 1)))

    @property
    def unpacker(self) -> Unpacker:
        return self.unpacked.unpacker

    @property
    def has_two_terms(self) -> bool:
        """Whether the weights go in as two terms, because bfloat16 would round them."""
        _, highest = self.unpacker.code.centred_range("rhs_zero_point" in self.parts)
        return self.unpacker.dtype == jnp.bfloat16 and highest > EXACT_IN_BFLOAT16

    @property
    def footprint(self) -> Footprint:
        plain, itemsize = self.unpacked.footprint, self.unpacker.dtype.itemsize
        column_parts = sum(name.startswith("rhs") for name in self.parts)
        row_parts = ("lhs_scale" in self.parts) + ("rhs_offset" in self.parts)
        least = max(self.run // WORD_BITS, plain.word_choices[0])
        product = max(self.run, _SHORTEST_INT8_PRODUCT) if itemsize == 1 else self.run
        # At the most rows, three sets of sums leave registers only for the weights.
        lacks_registers = plain.planes == 1 and (row_parts > 0 or self.has_two_terms)
        return replace(
            plain,
            word_choices=(least, *(n for n in plain.word_choices if n > least)),
            several_sums=True,
            most_rows=MOST_ROWS // 2 if lacks_registers else MOST_ROWS,
            widest_product=min(product * itemsize, plain.widest_product),
            runs=Runs(self.run, column_bytes=4 * column_parts, row_bytes=4 * row_parts),
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return 1, 0

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        """Takes what `_scale_layout.centred_activations` gives."""
        return problem, self.unpacked.in_order(x)

    def row_terms(self, u: jax.Array) -> None:
        return None

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        # A step loops over the shortest slices of whole words, runs and products. Unrolled, the
        # compiler would keep the sums of several runs in registers, and spill.
        words = self.footprint.word_choices[0]
        depth = words * WORD_BITS

        def step(weights: Ref, u: Ref, total: jax.Array, **parts: Part) -> jax.Array:
            def add_slice(index: jax.Array, total: jax.Array) -> jax.Array:
                own_weights = weights.at[:, pl.ds(index * words, words)]
                own_u = u.at[:, pl.ds(index * depth, depth)]
                own_parts = _scale_layout.sliced(parts, index * depth, depth)
                for start in range(0, depth, self.run):
                    sums = self._run_sums(plan, own_weights, own_u, own_parts, start)
                    total += _scale_layout.scaled(sums, own_parts, start)
                return total

            return lax.fori_loop(0, plan.tiles.words // words, add_slice, total)

        nothing = zero_sums(plan.tiles.rows, plan.tiles.columns, jnp.float32)
        return pipeline(step, nothing, _scale_layout.period(plan, self.run))

    def _run_sums(
        self, plan: Plan, weights: Ref, u: Ref, parts: Mapping[str, Part], start: int
    ) -> jax.Array:
        """[rows, columns], for the run that begins `start` elements into these tiles."""
        columns, zero_point = plan.tiles.columns, None
        if "rhs_zero_point" in parts:
            zero_point = _scale_layout.entry(parts["rhs_zero_point"], start, words_layout(columns))

        def products(begin: int) -> Iterator[Product]:
            end = begin + self.exact_run
            for left, first in self.unpacker.products(plan, weights, begin, end, zero_point):
                yield from ((term, first) for term in self._exact_terms(left))

        dtype = jnp.int32 if self.unpacker.dtype == np.int8 else jnp.float32
        nothing = zero_sums(plan.stacked_rows, columns, dtype)
        first, *rest = (
            plan.family.multiply(plan, nothing, products(begin), u)
            for begin in range(start, start + self.run, self.exact_run)
        )
        if rest:
            return sum((piece.astype(jnp.int32) for piece in rest), first.astype(jnp.int32))
        return merge_planes(first, (1,) * self.footprint.planes)

    def _exact_terms(self, values: jax.Array) -> list[jax.Array]:
        """The weights as one term, or two near halves: a zero term times infinity would be NaN."""
        if not self.has_two_terms:
            return [self.unpacker.narrowed(values)]
        values = values.astype(jnp.float32)
        half = (values * 0.5).astype(jnp.bfloat16)
        return [half, (values - half.astype(jnp.float32)).astype(jnp.bfloat16)]

"""The inner step on the 1-bit tensor cores: `popcount(u & v)` for every pair of planes.

The instruction's operands have the byte layout of the int8 one's, with 256 bits for 32 elements.
A register of its left operand is therefore one stored word, and nothing needs unpacking.

Bipolar weights have an offset, which multiplies the number of set bits in each row of `u`. The
kernel counts those itself, while the tile is in shared memory.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import clear_unused, word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax.pallas.gpu import _layouts
from bnnjax.pallas.gpu._layouts import QUAD, WARPS, load, zero_sums
from bnnjax.pallas.gpu._one_bit_ptx import add_counts
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref, without_padding
from bnnjax.pallas.gpu._registers import popcount
from bnnjax.pallas.gpu._tiles import ROW_GROUP, WEIGHT_MARGIN, Footprint


@dataclass(frozen=True)
class OneBit:
    lhs: Code
    rhs: Code
    # If set, the offset of bipolar activations becomes one more plane, of ones. That is more to
    # multiply, but spares a pass over the weights for their sums, and makes padding a true zero.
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
            margin=WEIGHT_MARGIN,
            several_sums=self.rhs.bits > 1,
            cluster=(2, 2),
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return 1, 0 if self.small_batch else self.lhs.offset

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        ones = clear_unused(
            np.full(word_count(problem.depth), 2**32 - 1, np.uint32), problem.depth, 0
        )
        if self.small_batch and problem.pad_value != 0:  # so that the image can be cut into strips
            code = (int(problem.pad_value) - self.lhs.offset) // self.lhs.step
            fill = np.concatenate([ones * (code >> plane & 1) for plane in range(self.lhs.bits)])
            problem, x = without_padding(problem), problem.window.pad(x ^ fill) ^ fill
        u = x.reshape(*x.shape[:-1], self.lhs.bits, -1)
        if len(self.plane_weights) > self.lhs.bits:
            u = jnp.concatenate([u, jnp.broadcast_to(ones, u[..., :1, :].shape)], -2)
        return problem, u

    def row_terms(self, u: jax.Array) -> None:
        return None

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        rows, columns, worth = plan.stacked_rows, plan.tiles.columns, self.rhs.plane_weights
        by_row = _layouts.rows_layout(math.gcd(rows // ROW_GROUP, WARPS))

        def add_planes(weights: Ref, u: Ref, total: jax.Array) -> jax.Array:
            def words(plane: int) -> jax.Array:
                return load(weights.at[plane], _layouts.words_layout(columns))

            if self.rhs.bits == 1:
                return add_counts(plan, total, words(0), u)
            # Horner's rule: a plain weighted sum would keep every plane's counts in registers.
            counts = add_counts(plan, zero_sums(rows, columns, jnp.int32), words(len(worth) - 1), u)
            for plane in reversed(range(self.rhs.bits - 1)):
                counts *= worth[plane + 1] // worth[plane]
                counts = add_counts(plan, counts, words(plane), u)
            return total + counts

        def step(weights: Ref, u: Ref, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            total, ones = carry
            if self.rhs.offset:
                counts = popcount(plan, load(u, by_row), by_row)
                ones += sum(counts[:, k : k + QUAD] for k in range(0, u.shape[1], QUAD))
            return add_planes(weights, u, total), ones

        no_ones = _layouts.zeros((rows, QUAD), jnp.int32, by_row)
        total, ones = pipeline(step, (zero_sums(rows, columns, jnp.int32), no_ones))
        total *= worth[0]
        if self.rhs.offset:
            total += _across_columns(ones.sum(1, dtype=jnp.int32) * self.rhs.offset, columns)
        return _layouts.merge_planes(total, self.plane_weights)


def _across_columns(of_rows: jax.Array, columns: int) -> jax.Array:
    """Broadcasts a vector to the sums' layout, in which other threads hold its rows."""
    layout = _layouts.sums_layout(columns)

    def exchange(shared: Ref) -> jax.Array:
        shared[...] = of_rows
        return _layouts.load_along(0, shared, layout)

    exchanged = pl.run_scoped(exchange, plgpu.SMEM(of_rows.shape, of_rows.dtype))
    return _layouts.spread(exchanged, (len(of_rows), columns), 0, layout)

"""The end of the kernel: the corrections of the sums, and the output stage."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from bnnjax.pallas.gpu._layouts import indices, load_along, spread, sums_layout, zeros
from bnnjax.pallas.gpu._masked import load_columns, store
from bnnjax.pallas.gpu._plan import Block, Plan, Ref, Vectors

_MOST_UNROLLED_TAPS = 27  # unrolled, the loads of all taps are in flight together


def finish(plan: Plan, block: Block, dots: jax.Array, vectors: Vectors, result: Ref) -> None:
    tiles, layout = plan.tiles, sums_layout(plan.tiles.columns)
    rows = pl.ds(block.row_tile * tiles.rows, tiles.rows)

    def once(axis: int, terms: jax.Array) -> jax.Array:
        """If several blocks share a sum, only the first adds the correction."""
        terms *= (block.split == 0).astype(jnp.int32)
        return spread(terms, dots.shape, axis, layout)

    sums = dots * plan.method.lhs_affine[0]
    if vectors.row_terms is not None:
        sums += once(0, load_along(0, vectors.row_terms.at[block.position, rows], layout))
    if vectors.tap_sums is not None:
        sums += once(1, _column_terms(plan, block, vectors.tap_sums))
    of_stage = (load_columns(plan, block, vector) for vector in vectors.of_stage)
    values = plan.problem.stage.elementwise(
        sums, *(spread(vector, dots.shape, 1, layout) for vector in of_stage)
    )

    if not plan.packs_bits:
        values = values.astype(result.dtype)
    elif plan.columns % tiles.columns:  # unused bits are written as 0
        values &= indices(dots.shape, 1, layout) < plan.columns - block.column_tile * tiles.columns
    store(plan, block, values, result)


def _column_terms(plan: Plan, block: Block, tap_sums: Ref) -> jax.Array:
    """What the tensor cores missed: the activations' shift, or for padding the whole pad value."""
    problem, layout = plan.problem, sums_layout(plan.tiles.columns)
    shift, pad_value = jnp.int32(plan.method.lhs_affine[1]), jnp.int32(problem.pad_value)

    def add_tap(tap: jax.Array, total: jax.Array) -> jax.Array:
        _, inside = plan.pixel(block.position, tap)
        weight_sums = load_columns(plan, block, tap_sums.at[tap])
        return total + lax.select(inside, shift, pad_value) * weight_sums

    taps, nothing = problem.window.taps, zeros((plan.tiles.columns,), jnp.int32, layout.reduce(0))
    return lax.fori_loop(0, taps, add_tap, nothing, unroll=taps <= _MOST_UNROLLED_TAPS)

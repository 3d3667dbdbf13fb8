"""The kernel that matmul and convolution share: an implicit GEMM, pipelined through shared memory.

A block is one warpgroup. The weights are the tensor cores' left operand, for three reasons. The
left operand comes from registers, so the weights can be read in their stored layout, [words, N],
and unpacked on the way. The right operand is K-major, as activations are. And the right operand may
be as narrow as 8 rows, so a small batch wastes little.

The rows of a tile are batch items at one output position. Each tap of the window is then one box
of the image, whatever the strides and dilation, and starts on a multiple of 8 rows: a swizzled copy
from any other row would be wrong, and the interpreter would not show it.

The loop masks nothing, because copies read zeros beyond the end of any axis.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._stack import stack_shape
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.gpu import _epilogue, _interpreter, _masked
from bnnjax.pallas.gpu._plan import Block, Copy, Corners, Part, Plan, Ref, Vectors, Visit, unravel
from bnnjax.pallas.gpu._registers import opaque

_BOX_BYTES = 128  # TMA copies a multiple of this into shared memory


def launch(
    plan: Plan, activations: jax.Array, weights: jax.Array, vectors: Vectors, parts: dict[str, Part]
) -> jax.Array:
    """Takes activations [rows, pixels, depth] and weights [taps, planes, words, N].

    The result is [rows, positions or splits, N], or with words for N.
    """

    @jax.custom_batching.custom_vmap
    def run(operands: tuple[Any, ...]) -> jax.Array:
        with jax.enable_x64(False):  # indices are 32 bits wide
            if plan.interpret:
                return _interpreter.run(_launch, plan, *operands)
            return _launch(plan, *operands)

    # Pallas's own rule would add axes to the grid, but `_launch` and `opaque` need a 1-D grid.
    @run.def_vmap
    def stacked(_: int, are_mapped: Any, operands: tuple[Any, ...]) -> tuple[jax.Array, bool]:
        return run(jax.tree.map(lambda x, own: x if own else x[None], operands, *are_mapped)), True

    return run((activations, weights, vectors, parts))


def _launch(
    plan: Plan, activations: jax.Array, weights: jax.Array, vectors: Vectors, parts: dict[str, Part]
) -> jax.Array:
    """Every array may have the axes of a stack in front, with a length of 1 where it is shared."""
    tiles, operands = plan.tiles, (activations, weights, vectors, parts)
    items = stack_shape(jax.tree.leaves(operands), activations.ndim - 3)
    # Columns vary fastest, so that blocks which run together read the same activations.
    grid = (
        *items,
        ceil_div(plan.rows, tiles.rows * tiles.cluster[0]),
        plan.positions,
        tiles.splits,
        ceil_div(plan.columns, tiles.columns * tiles.cluster[1]),
    )

    def own(axis: str, index: jax.Array) -> jax.Array:
        """The block's tile, given its cluster's."""
        return index * plan.cluster[axis] + lax.axis_index(axis) if axis in plan.cluster else index

    def product(*refs: Any) -> None:
        *item, rows, position, split, columns = unravel(lax.axis_index("block"), grid)

        def of_item(ref: Ref) -> Ref:
            return ref.at[tuple(i if n > 1 else 0 for i, n in zip(item, ref.shape, strict=False))]

        activations, weights, vectors, parts, result = jax.tree.map(of_item, refs) if item else refs
        block = Block(own("rows", rows), position, split, own("columns", columns))
        pipeline = functools.partial(_pipeline, plan, block, activations, weights, parts)
        _epilogue.finish(plan, block, plan.method.dots(plan, pipeline), vectors, result)

    of_one = _masked.result_type(plan)
    result = plgpu.kernel(
        product,
        out_type=of_one.update(shape=(*items, *of_one.shape)),
        grid=(math.prod(grid),),  # only CUDA's first grid axis may exceed 65,535
        grid_names=("block",),
        cluster=tuple(plan.cluster.values()),
        cluster_names=tuple(plan.cluster),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if plan.interpret else None,
    )(*operands)
    return _masked.trim(plan, result)


def _pipeline(
    plan: Plan,
    block: Block,
    activations: Ref,
    weights: Ref,
    parts: dict[str, Part],
    step: Callable[..., Any],
    carry: Any,
    period: int | None = None,
) -> Any:
    """Folds `step` over the block's tiles."""
    tiles, depth = plan.tiles, plan.step_bytes // activations.dtype.itemsize

    def corners(index: jax.Array) -> Corners:
        taps = plan.problem.window.taps
        tap, chunk = unravel(index, (taps, tiles.steps)) if taps > 1 else (jnp.int32(0), index)
        chunk += block.split * tiles.steps
        pixel, inside = plan.pixel(block.position, tap)
        pixel = lax.select(inside, pixel, jnp.int32(activations.shape[1]))
        row, column = block.row_tile * tiles.rows, block.column_tile * tiles.columns

        def of_part(part: Part) -> tuple[jax.Array, ...]:
            entry = _first_entry(plan, part, chunk)
            return (pixel, entry, row) if part.of_rows else (tap, entry, column)

        return {
            "weights": (tap, 0, chunk * tiles.words, column),
            "activations": (block.row_tile * plan.stacked_rows, pixel, chunk * depth),
            **{name: of_part(part) for name, part in parts.items()},
        }

    def consume(visit: Visit) -> Any:
        def advance(index: jax.Array, carry: Any) -> Any:
            def work(held: dict[str, Ref]) -> Any:
                shares = {name: replace(part, values=held[name]) for name, part in parts.items()}
                own_weights = held["weights"].at[:, :, : tiles.columns]
                return step(own_weights, held["activations"], carry, **shares)

            return visit(index, work)

        if period is None or period >= plan.steps:
            # A loop that is known to be short would be unrolled, and spill.
            return lax.fori_loop(0, opaque(plan, np.int32(plan.steps)), advance, carry)

        def add_period(index: jax.Array, total: jax.Array) -> jax.Array:
            first = index * period
            last = jnp.minimum(first + period, plan.steps)
            return total + lax.fori_loop(first, last, advance, carry)

        return lax.fori_loop(0, ceil_div(plan.steps, period), add_period, carry)

    return plan.family.stream(plan, copies(plan, activations, weights, parts), corners, consume)


def copies(plan: Plan, activations: Ref, weights: Ref, parts: dict[str, Part]) -> dict[str, Copy]:
    """What one step reads."""
    tiles, depth = plan.tiles, plan.step_bytes // activations.dtype.itemsize
    words = weights.shape[1], tiles.words, tiles.columns
    return {
        "weights": Copy(weights, (None, *words), plan.method.footprint.margin),
        "activations": Copy(activations, (plan.stacked_rows, None, depth)),
        **{name: Copy(part.values, (None, *_box(plan, part))) for name, part in parts.items()},
    }


def _box(plan: Plan, part: Part) -> tuple[int, int]:
    """The box that a step copies of `part`: [entries, rows or columns], rounded up for TMA."""
    entries = ceil_div(plan.tiles.words * WORD_BITS, part.span)
    width = plan.tiles.rows if part.of_rows else plan.tiles.columns
    return round_up(entries, ceil_div(_BOX_BYTES, width * part.values.dtype.itemsize)), width


def _first_entry(plan: Plan, part: Part, chunk: jax.Array) -> jax.Array:
    """The first entry of `part` that step `chunk` of a tap reads."""
    depth = plan.tiles.words * WORD_BITS
    return lax.div(chunk, jnp.int32(ceil_div(part.span, depth))) * ceil_div(depth, part.span)

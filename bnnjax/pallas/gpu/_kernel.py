"""The kernel that matmul and convolution share: an implicit GEMM, pipelined through shared memory.

A block is one warpgroup. It computes the transposed tile `weights.T @ activations.T`, for three
reasons. wgmma takes its left operand from registers, so the weights can be read in their stored
layout, [words, N], and unpacked on the way. It wants its right operand K-major, as activations
are. And that operand may be as narrow as 8 rows, so a small batch wastes little.

The rows of a tile are batch items at one output position. Each tap of the window is then one box
of the image, whatever the strides and dilation, and starts on a multiple of 8 rows: a swizzled copy
from any other row would be wrong, and the interpreter would not show it.

Nothing is masked. The copy engine reads zeros beyond the end of any axis, and drops such writes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import WORD_BITS
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.gpu import _interpreter, _stages
from bnnjax.pallas.gpu._fragments import swizzled
from bnnjax.pallas.gpu._plan import Block, Part, Plan, Ref, Vectors

_BOX_BYTES = 128  # Pallas copies a multiple of this into shared memory


def launch(
    plan: Plan, activations: jax.Array, weights: jax.Array, vectors: Vectors, parts: dict[str, Part]
) -> jax.Array:
    """Takes activations [rows, pixels, depth] and weights [taps, planes, words, N].

    The result is [rows, positions or splits, N], or with words for N.
    """
    with jax.enable_x64(False):  # indices are 32 bits wide
        if plan.interpret:
            return _interpreter.run(_launch, plan, activations, weights, vectors, parts)
        return _launch(plan, activations, weights, vectors, parts)


def _launch(
    plan: Plan, activations: jax.Array, weights: jax.Array, vectors: Vectors, parts: dict[str, Part]
) -> jax.Array:
    tiles = plan.tiles
    # Columns vary fastest, so that blocks which run together read the same activations.
    grid = (
        ceil_div(plan.rows, tiles.rows),
        plan.positions,
        tiles.splits,
        ceil_div(plan.columns, tiles.columns),
    )

    def product(
        activations: Ref, weights: Ref, vectors: Vectors, parts: dict[str, Part], result: Ref
    ) -> None:
        block = Block(*_unravel(lax.axis_index("block"), grid))
        pipeline = functools.partial(_pipeline, plan, block, activations, weights, parts)
        _stages.store(plan, block, plan.method.dots(plan, pipeline), vectors, result)

    result = plgpu.kernel(
        product,
        out_type=_stages.result_type(plan),
        grid=(math.prod(grid),),  # only CUDA's first grid axis may exceed 65,535
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if plan.interpret else None,
    )(activations, weights, vectors, parts)
    return _stages.trim(plan, result)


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
    """Folds `step` over the block's tiles. It must await its wgmmas: its tiles are then reused."""
    tiles, footprint = plan.tiles, plan.method.footprint
    steps = plan.problem.window.taps * tiles.steps
    depth = plan.step_bytes // activations.dtype.itemsize
    width = tiles.columns + footprint.margin

    def run(
        weight_slots: Ref, activation_slots: Ref, part_slots: dict[str, Ref], arrived: Ref
    ) -> Any:
        def fetch(index: jax.Array, slot: jax.Array) -> None:
            tap, chunk = _unravel(index, (plan.problem.window.taps, tiles.steps))
            chunk += block.split * tiles.steps
            words = pl.ds(chunk * tiles.words, tiles.words)
            columns = pl.ds(block.column_tile * tiles.columns, width)
            rows = pl.ds(block.row_tile * plan.stacked_rows, plan.stacked_rows)
            pixel = _pixel(plan, block.position, tap, outside=activations.shape[1])
            for source, slots in (
                (weights.at[tap, :, words, columns], weight_slots),
                (activations.at[rows, pixel, pl.ds(chunk * depth, depth)], activation_slots),
            ):
                plgpu.copy_gmem_to_smem(source, slots.at[slot], arrived.at[slot])
            for name, part in parts.items():
                source = _share(plan, block, part, pixel if part.of_rows else tap, chunk)
                plgpu.copy_gmem_to_smem(source, part_slots[name].at[slot], arrived.at[slot])

        def advance(index: jax.Array, carry: Any) -> Any:
            slot = lax.rem(index, jnp.int32(tiles.slots))
            plgpu.barrier_wait(arrived.at[slot])
            shares = {
                name: replace(part, values=part_slots[name].at[slot])
                for name, part in parts.items()
            }
            carry = step(weight_slots.at[slot], activation_slots.at[slot], carry, **shares)
            if steps > tiles.slots:

                @pl.when(index + tiles.slots < steps)
                def refill() -> None:
                    plgpu.commit_smem()  # every warp has read the slot before it is overwritten
                    fetch(index + tiles.slots, slot)

            return carry

        lax.fori_loop(0, tiles.slots, lambda index, _: fetch(index, index), None)
        if period is None or period >= steps:
            return lax.fori_loop(0, steps, advance, carry)

        def add_period(index: jax.Array, total: jax.Array) -> jax.Array:
            first = index * period
            return total + lax.fori_loop(first, jnp.minimum(first + period, steps), advance, carry)

        return lax.fori_loop(0, ceil_div(steps, period), add_period, carry)

    return pl.run_scoped(
        run,
        plgpu.SMEM((tiles.slots, footprint.weight_planes, tiles.words, width), weights.dtype),
        plgpu.SMEM(
            (tiles.slots, plan.stacked_rows, depth),
            activations.dtype,
            transforms=swizzled(plan.swizzle, activations.dtype),
        ),
        {
            name: plgpu.SMEM((tiles.slots, *_box(plan, part)), part.values.dtype)
            for name, part in parts.items()
        },
        plgpu.Barrier(num_arrivals=2 + len(parts), num_barriers=tiles.slots),
    )


def _box(plan: Plan, part: Part) -> tuple[int, int]:
    """At least the entries that one step reads, by the tile's rows or columns."""
    entries = ceil_div(plan.tiles.words * WORD_BITS, part.span)
    width = plan.tiles.rows if part.of_rows else plan.tiles.columns
    return round_up(entries, ceil_div(_BOX_BYTES, width * part.values.dtype.itemsize)), width


def _share(plan: Plan, block: Block, part: Part, outer: jax.Array, chunk: jax.Array) -> Ref:
    """What step `chunk` of a tap or pixel reads of `part`, in global memory."""
    (entries, width), depth = _box(plan, part), plan.tiles.words * WORD_BITS
    first = lax.div(chunk, jnp.int32(ceil_div(part.span, depth))) * ceil_div(depth, part.span)
    tile = block.row_tile if part.of_rows else block.column_tile
    return part.values.at[outer, pl.ds(first, entries), pl.ds(tile * width, width)]


def _pixel(plan: Plan, position: jax.Array, tap: jax.Array, outside: int) -> jax.Array:
    """The flat index of the pixel that a tap sees, or `outside` where it sees padding."""
    window = plan.problem.window
    outputs, offsets = _unravel(position, plan.output), _unravel(tap, window.shape)
    pixel, inside = jnp.int32(0), jnp.bool_(True)
    for axis, length in enumerate(plan.image):
        index = outputs[axis] * window.strides[axis] + offsets[axis] * window.dilation[axis]
        index -= window.padding[axis][0]
        pixel = pixel * length + index
        inside &= (index >= 0) & (index < length)
    return lax.select(inside, pixel, jnp.int32(outside)) if window.is_padded else pixel


def _unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    minor = []
    for length in map(jnp.int32, reversed(shape[1:])):
        minor.append(lax.rem(index, length))
        index = lax.div(index, length)
    return [index, *reversed(minor)]

"""Hopper's instructions: TMA copies whole boxes, and wgmma reads the activations where they land.

Both are asynchronous. A step awaits all its wgmmas, because its slot is then refilled, and because
ptxas before 13.3 may reuse the registers of one that is in flight across a loop's back edge.

Two blocks of a cluster that need the same tile each load half of it, and TMA delivers each half
to both.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax.pallas.gpu._layouts import zeros
from bnnjax.pallas.gpu._plan import Copy, Corners, Plan, Product, Ref, Visit
from bnnjax.pallas.gpu._registers import as_accumulator, as_sums
from bnnjax.pallas.gpu._tiles import ROW_GROUP

ASYNCHRONOUS = True

_SAME_TILE_ALONG = {"weights": "rows", "activations": "columns"}  # axes of a cluster


def product_bytes(plan: Plan) -> int:
    """The bytes of an activation row in one wgmma, which is also the width of the swizzle."""
    return min(plan.step_bytes, plan.method.footprint.widest_product)


def left_layout(dtype: np.dtype) -> Any:
    return plgpu.Layout.WGMMA_8BIT if dtype.itemsize == 1 else plgpu.Layout.WGMMA


def swizzled(plan: Plan, dtype: Any) -> tuple[Any, Any]:
    """The layout in shared memory that wgmma reads, and that has no bank conflicts."""
    row_bytes = product_bytes(plan)
    tiling = ROW_GROUP, row_bytes // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


def multiply(plan: Plan, sums: jax.Array, products: Iterable[Product], u: Ref) -> jax.Array:
    depth, layout = product_bytes(plan) // u.dtype.itemsize, plgpu.Layout.WGMMA
    # Older interpreters take both operands from shared memory only, and start every sum at zero.
    is_limited = plan.interpret and jax.__version_info__ < (0, 12, 1)
    wgmma = functools.partial(_wgmma_through_memory, plan) if is_limited else plgpu.wgmma

    def add_products(accumulator: Ref) -> None:
        for left, start in products:
            first = start - start % depth
            right = u.at[:, first : first + depth].transpose((1, 0))
            wgmma(accumulator, _widened(left, start - first, depth), right)
            plgpu.wgmma_wait(1)  # the next weights are unpacked while these are multiplied
        plgpu.wgmma_wait(0)

    def from_zero(accumulator: Ref) -> jax.Array:
        add_products(accumulator)
        return accumulator[...]

    before = as_accumulator(plan, sums, layout)
    if is_limited:
        after = before + pl.run_scoped(from_zero, plgpu.ACC((len(before), len(sums)), sums.dtype))
    else:
        after = pl.run_state(add_products)(plgpu.ACC.init(before))
    return as_sums(plan, after, layout)


def _widened(left: jax.Array, start: int, depth: int) -> jax.Array:
    """A product spans the swizzle, so zeros go around weights that are narrower."""
    if left.shape[1] == depth:
        return left
    nothing = zeros(left.shape, left.dtype, left_layout(left.dtype))
    pieces = [left if first == start else nothing for first in range(0, depth, left.shape[1])]
    return jnp.concatenate(pieces, 1)


def _wgmma_through_memory(plan: Plan, accumulator: Ref, left: jax.Array, right: Ref) -> None:
    def through_memory(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, staged, right)

    transforms = swizzled(plan, left.dtype)
    pl.run_scoped(through_memory, plgpu.SMEM(left.shape, left.dtype, transforms=transforms))


def stream(
    plan: Plan,
    copies: dict[str, Copy],
    corners: Callable[[jax.Array], Corners],
    consume: Callable[[Visit], Any],
) -> Any:
    slots, cluster = plan.tiles.slots, tuple(plan.cluster)

    def run(buffers: dict[str, Ref], arrived: Ref, released: Ref | None) -> Any:
        def slot_of(index: jax.Array) -> jax.Array:
            return lax.rem(index, jnp.int32(slots))

        def fetch(index: jax.Array, slot: jax.Array) -> None:
            for name, corner in corners(index).items():
                axis = _SAME_TILE_ALONG.get(name)
                plgpu.copy_gmem_to_smem(
                    _box_at(copies[name], corner),
                    buffers[name].at[slot],
                    arrived.at[slot],
                    collective_axes=axis if axis in cluster else None,
                )

        def visit(index: jax.Array, work: Callable[[dict[str, Ref]], Any]) -> Any:
            slot = slot_of(index)
            plgpu.barrier_wait(arrived.at[slot])
            result = work({name: buffer.at[slot] for name, buffer in buffers.items()})
            if plan.steps <= slots:
                return result

            @pl.when(index + slots < plan.steps)
            def release() -> None:
                plgpu.commit_smem()  # every warp has read the slot before it is overwritten
                if released is None:
                    fetch(index + slots, slot)
                else:
                    plgpu.barrier_arrive(released.at[slot])

            if released is not None:
                # The neighbours must release a slot too. One step later, they usually have.
                @pl.when((index > 0) & (index - 1 + slots < plan.steps))
                def refill() -> None:
                    plgpu.barrier_wait(released.at[slot_of(index - 1)])
                    fetch(index - 1 + slots, slot_of(index - 1))

            return result

        lax.fori_loop(0, slots, lambda index, _: fetch(index, index), None)
        return consume(visit)

    def buffer(name: str, copy: Copy) -> Any:
        dtype = copy.source.dtype
        transforms = swizzled(plan, dtype) if name == "activations" else ()
        return plgpu.SMEM((slots, *copy.tile), dtype, transforms=transforms)

    return pl.run_scoped(
        run,
        {name: buffer(name, copy) for name, copy in copies.items()},
        plgpu.Barrier(num_arrivals=len(copies), num_barriers=slots),
        plgpu.ClusterBarrier(collective_axes=cluster, num_barriers=slots) if cluster else None,
    )


def _box_at(copy: Copy, corner: Any) -> Ref:
    """TMA packs the rows of a box tightly, so the margin is copied too."""
    lengths = iter(copy.tile)
    pairs = zip(corner, copy.box, strict=True)
    return copy.source.at[tuple(i if n is None else pl.ds(i, next(lengths)) for i, n in pairs)]

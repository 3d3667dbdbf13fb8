"""The instructions that every GPU from Ampere on has: cp.async copies 16 bytes, mma multiplies.

Pallas's own cp.async cannot fill with zeros, and is not offered on Hopper, so the copy is built in
MLIR here. The interpreter knows neither instruction, and gets twins in jnp.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

from bnnjax.pallas.gpu import _threads
from bnnjax.pallas.gpu._layouts import load
from bnnjax.pallas.gpu._plan import Copy, Corners, Plan, Product, Ref, Visit
from bnnjax.pallas.gpu._registers import as_accumulator, as_sums, read_only
from bnnjax.pallas.gpu._tiles import COPY_BYTES

ASYNCHRONOUS = False

_INSTRUCTION_BYTES = 32


def product_bytes(plan: Plan) -> int:
    """The width of one instruction, because every thread holds its share of both operands."""
    return _INSTRUCTION_BYTES


def left_layout(dtype: np.dtype) -> Any:
    return plgpu.Layout.MMA_LHS(dtype)


def multiply(plan: Plan, sums: jax.Array, products: Iterable[Product], u: Ref) -> jax.Array:
    layout = plgpu.Layout.MMA_ACC(u.dtype)
    total = as_accumulator(plan, sums, layout)
    for left, start in products:
        right = u.at[:, start : start + left.shape[1]]
        if plan.interpret:
            total += jnp.dot(left, right[...].T, preferred_element_type=total.dtype)
        else:
            right = load(right.transpose((1, 0)), plgpu.Layout.MMA_RHS(u.dtype))
            total = plgpu.mma(total, left, right)
    return as_sums(plan, total, layout)


def stream(
    plan: Plan,
    copies: dict[str, Copy],
    corners: Callable[[jax.Array], Corners],
    consume: Callable[[Visit], Any],
) -> Any:
    """Each step is one group of copies. One barrier a step both publishes a slot and frees one."""
    slots, activations = plan.tiles.slots, copies["activations"]
    ahead = slots if plan.steps <= slots else slots - 1
    # ldmatrix reads 16 bytes of eight rows at once. This margin puts them in different banks.
    margin = COPY_BYTES // activations.source.dtype.itemsize
    copies = copies | {"activations": activations._replace(margin=margin)}

    def run(buffers: dict[str, Ref]) -> Any:
        def slot(index: jax.Array) -> dict[str, Ref]:
            position = lax.rem(index, jnp.int32(slots))
            return {name: buffer.at[position] for name, buffer in buffers.items()}

        def fetch(index: jax.Array) -> None:
            targets, copy = slot(index), _copy_in_jnp if plan.interpret else _copy
            for name, corner in corners(index).items():
                copy(copies[name], [jnp.int32(start) for start in corner], targets[name])

        def end_group() -> None:
            _statement(plan, nvvm.cp_async_commit_group)

        def await_oldest_group() -> None:
            nvvm.cp_async_wait_group(ahead - 1)
            mgpu.warpgroup_barrier()

        def visit(index: jax.Array, work: Callable[[dict[str, Ref]], Any]) -> Any:
            _statement(plan, await_oldest_group)
            if plan.steps > slots:
                pl.when(index + ahead < plan.steps)(lambda: fetch(index + ahead))
            end_group()  # even if it is empty, so that every wait counts as many groups
            held = slot(index)
            return work(held | {"activations": held["activations"].at[:, : activations.box[-1]]})

        @pl.loop(0, ahead)
        def fill(index: jax.Array) -> None:
            fetch(index)
            end_group()

        return consume(visit)

    return pl.run_scoped(
        run,
        {name: plgpu.SMEM((slots, *c.tile), c.source.dtype) for name, c in copies.items()},
    )


def _statement(plan: Plan, build: Callable[[], Any]) -> None:
    """Adds an operation that orders copies. The interpreter's copies are done at once."""

    @plgpu.inline_mgpu()
    def statement(_: Any) -> None:
        build()

    if not plan.interpret:
        statement()


def _copy(copy: Copy, corner: Sequence[jax.Array], target: Ref) -> None:
    """Thread `i` copies the pieces `i`, `i + 128` and so on of the box, 16 bytes each.

    All the box's lengths but the first are powers of two. So the coordinates of a piece are those
    of `i` plus constants, and so are its addresses.
    """
    shape, itemsize = copy.source.shape, copy.source.dtype.itemsize
    box = [length or 1 for length in copy.box]
    total, piece = math.prod(box), COPY_BYTES // itemsize
    strides = _threads.strides(shape, itemsize)
    tile_strides = _threads.strides([*box[:-1], copy.tile[-1]], itemsize)

    @plgpu.inline_mgpu(arg_types=(read_only(), plgpu.RefType(), *_threads.scalars(corner)))
    def start(_: Any, source: Any, target: Any, *corner: Any) -> None:
        element = _threads.index() * piece
        own = _threads.unravel(element, box)
        at = [start + offset for start, offset in zip(corner, own, strict=True)]
        read, write = (
            _threads.pointer(source, at, strides),
            _threads.pointer(target, own, tile_strides),
        )
        for first in range(0, total, _threads.COUNT * piece):
            offsets = [int(i) for i in np.unravel_index(first, box)]
            inside = _threads.all_below(at, np.subtract(shape, offsets))
            size = inside.select(_threads.constant(COPY_BYTES), _threads.constant(0))
            with _threads.only_if(element < total - first):
                nvvm.cp_async_shared_global(
                    _threads.moved(write, np.dot(offsets, tile_strides)),
                    _threads.moved(read, np.dot(offsets, strides)),
                    COPY_BYTES,
                    nvvm.LoadCacheModifierKind.CG,
                    cp_size=_threads.value(size),
                )

    start(copy.source, target, *corner)


def _copy_in_jnp(copy: Copy, corner: Sequence[jax.Array], target: Ref) -> None:
    box = copy.source[...]
    for axis, (start, length) in enumerate(zip(corner, copy.box, strict=True)):
        box = box.take(start + jnp.arange(length or 1), axis, mode="fill", fill_value=0)
    target[..., : box.shape[-1]] = box.reshape(*copy.tile[:-1], -1)

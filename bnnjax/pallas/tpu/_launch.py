"""What the kernels share around their inner step: the grid, the sum along K, the output stage."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bnnjax._core._bits import WORD_BITS, Shape, word_count
from bnnjax._core._problem import Operands, Product, Target
from bnnjax._core._stages import Threshold
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.tpu._interpreter import interpret
from bnnjax.pallas.tpu._tiles import LANES, chip_of


def launch(
    step: Callable[..., jax.Array],
    problem: Product,
    target: Target,
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    operands: Operands,
    *,
    name: str,
    shape: Shape,
    tile: Shape,
    steps: int,
    scratch: Sequence[Any] = (),
) -> jax.Array:
    """Runs a kernel over the sums [*positions, N] of `shape`, in tiles of `tile`.

    The grid is (*tile indices, k). `step(k, *input refs, *scratch refs)` returns the k-th of
    `steps` parts of a tile's sums, as [rows, columns]. The output stage reads `operands`.

    A block may overhang the last two axes of its array, which are tiled: what it reads there is
    arbitrary, and what it writes is dropped. It must stay inside the others, where a copy that
    overhangs may halt the core. So along those the result has whole tiles, and is cut afterwards.
    """
    stage = problem.stage
    *positions, columns = shape
    *rows, width = tile
    grid = (*map(ceil_div, shape, tile), steps)
    stored = (*map(round_up, positions[:-1], rows), positions[-1])

    def kernel(*refs: Any) -> None:
        blocks, refs = refs[: len(inputs)], refs[len(inputs) :]
        vectors, (out, *own) = refs[: len(stage.vectors)], refs[len(stage.vectors) :]
        k, columns_left = pl.program_id(len(tile)), columns - pl.program_id(len(rows)) * width

        def finish(sums: jax.Array) -> None:
            result = stage.elementwise(sums, *(vector[...] for vector in vectors))
            if isinstance(stage, Threshold):
                result = _pack_lanes(result, columns_left, out.shape[-1])
            out[...] = result.reshape(out.shape).astype(out.dtype)

        part = step(k, *blocks, *own[: len(scratch)])
        if steps == 1:
            finish(part)
        else:
            total = own[-1]
            total[...] = part + jnp.where(k == 0, 0, total[...])
            pl.when(k == steps - 1)(lambda: finish(total[...]))

    if isinstance(stage, Threshold):
        # A tile's words are too few to be a block of lanes, so each column of tiles has a slab.
        words = word_count(min(width, columns))
        out_shape = jax.ShapeDtypeStruct((grid[-2], *stored, words), jnp.uint32)
        out_spec = pl.BlockSpec((None, *rows, words), lambda *i: (i[-2], *i[:-2], 0))
    else:
        storable = stage.dtype in (jnp.int32, jnp.bfloat16)
        out_shape = jax.ShapeDtypeStruct(
            (*stored, columns), stage.dtype if storable else jnp.float32
        )
        out_spec = pl.BlockSpec(tile, lambda *i: i[:-1])
    vector_spec = pl.BlockSpec((1, width), lambda *i: (0, i[-2]))
    blocked = [*inputs, *((operands[name][None], vector_spec) for name in stage.vectors)]
    arrays, specs = zip(*blocked, strict=True)

    running_sum = pltpu.VMEM((math.prod(rows), width), problem.accumulator)
    interpreted = target.platform == "cpu"

    def call(stack_rank: int = 0) -> Callable[..., jax.Array]:
        # Mosaic knows that the axes which `vmap` adds are parallel. The interpreter must be told.
        parallel = [pltpu.PARALLEL] * (stack_rank + len(tile))
        return pl.pallas_call(
            kernel,
            out_shape,
            grid=grid,
            in_specs=specs,
            out_specs=out_spec,
            scratch_shapes=[*scratch, running_sum] if steps > 1 else scratch,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=(*parallel, pltpu.ARBITRARY),
                vmem_limit_bytes=chip_of(target).vmem,
            ),
            interpret=pltpu.InterpretParams() if interpreted else False,
            name=name,
        )

    with jax.enable_x64(False):  # a TPU has no 64-bit lanes
        if interpreted:
            result = interpret(call, grid, blocked, (out_shape, out_spec))
        else:
            result = call()(*arrays)
    result = result[..., *map(slice, positions), :]
    if isinstance(stage, Threshold):
        return jnp.moveaxis(result, 0, -2).reshape(*positions, -1)[..., : word_count(columns)]
    return result.astype(stage.dtype)


def _pack_lanes(bits: jax.Array, used: jax.Array, words: int) -> jax.Array:
    """The first `used` columns of booleans [M, N] as words [M, words], for N up to 2048.

    Summing neighbouring lanes is the matrix unit's work: a dot with powers of two. float32 cannot
    hold a whole word, so the low halves gather in lanes 0 to 63 and the high ones from lane 64.
    """
    half, starts = LANES // 2, range(0, bits.shape[1], LANES)
    column, lane = (lax.broadcasted_iota(jnp.int32, (LANES, LANES), axis) for axis in (0, 1))
    distance = lane - (column >> 5) - half * ((column >> 4) & 1)
    power = (1 << (column & 15)).astype(jnp.float32)
    powers = jnp.concatenate([jnp.where(distance == i // WORD_BITS, power, 0) for i in starts])
    ones = jnp.where(lax.broadcasted_iota(jnp.int32, (1, bits.shape[1]), 1) < used, 1.0, 0.0)
    halves = jnp.dot(
        jnp.where(bits, ones, 0).astype(jnp.bfloat16),
        powers.astype(jnp.bfloat16),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    ).astype(jnp.int32)
    return halves[:, :words] | (halves[:, half : half + words] << 16)

"""What the kernels share around their inner step: the grid, the sum along K, the output stage."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bnnjax import _arithmetic
from bnnjax._bits import WORD_BITS, word_count
from bnnjax._problem import Product, Shape, Stage, Target
from bnnjax.pallas.tpu._tiles import LANES, chip_of, count

_INTERPRETER = threading.Lock()


def launch(
    step: Callable[..., jax.Array],
    problem: Product,
    target: Target,
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    per_channel: Sequence[jax.Array],
    *,
    name: str,
    shape: Shape,
    tile: Shape,
    steps: int,
    scratch: Sequence[Any] = (),
) -> jax.Array:
    """Runs a kernel over the sums [*positions, N] of `shape`, in tiles of `tile`.

    The grid is (*tile indices, k). `step(k, *input refs, *scratch refs)` returns the k-th of
    `steps` parts of a tile's sums, as [rows, columns]. Tiles may hang over any edge: what they read
    there is arbitrary, and what they write is dropped.
    """
    *positions, columns = shape
    *rows, width = tile
    grid = (*map(count, shape, tile), steps)

    def kernel(*refs: Any) -> None:
        blocks, refs = refs[: len(inputs)], refs[len(inputs) :]
        vectors, (out, total, *own) = refs[: len(per_channel)], refs[len(per_channel) :]
        k, columns_left = pl.program_id(len(tile)), columns - pl.program_id(len(rows)) * width

        def finish(sums: jax.Array) -> None:
            result = _stage(problem, sums, [vector[...] for vector in vectors], columns_left)
            out[...] = result.reshape(out.shape).astype(out.dtype)

        part = step(k, *blocks, *own)
        if steps == 1:
            finish(part)
        else:
            total[...] = part + jnp.where(k == 0, 0, total[...])
            pl.when(k == steps - 1)(lambda: finish(total[...]))

    if problem.stage is Stage.THRESHOLD:
        # A tile's words are too few to be a block of lanes, so each column of tiles has a slab.
        words = width // WORD_BITS
        out_shape = jax.ShapeDtypeStruct((grid[-2], *positions, words), jnp.uint32)
        out_spec = pl.BlockSpec((None, *rows, words), lambda *i: (i[-2], *i[:-2], 0))
    else:
        storable = problem.dtype in (jnp.int32, jnp.bfloat16)
        out_shape = jax.ShapeDtypeStruct(shape, problem.dtype if storable else jnp.float32)
        out_spec = pl.BlockSpec(tile, lambda *i: i[:-1])
    vector_spec = pl.BlockSpec((1, width), lambda *i: (0, i[-2]))
    arrays, specs = zip(*inputs, *((v[None], vector_spec) for v in per_channel), strict=True)

    interpreted = target.platform == "cpu"
    call = pl.pallas_call(
        kernel,
        out_shape,
        grid=grid,
        in_specs=specs,
        out_specs=out_spec,
        scratch_shapes=[pltpu.VMEM((math.prod(rows), width), problem.accumulator), *scratch],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=(*[pltpu.PARALLEL] * len(tile), pltpu.ARBITRARY),
            vmem_limit_bytes=chip_of(target).vmem,
        ),
        interpret=pltpu.InterpretParams() if interpreted else False,
        name=name,
    )
    with jax.enable_x64(False):  # a TPU has no 64-bit lanes
        result = _interpret(call, out_shape, arrays) if interpreted else call(*arrays)
    if problem.stage is Stage.THRESHOLD:
        return jnp.moveaxis(result, 0, -2).reshape(*positions, -1)[..., : word_count(columns)]
    return result.astype(problem.dtype)


def _interpret(
    call: Callable[..., jax.Array], result: jax.ShapeDtypeStruct, arrays: Sequence[jax.Array]
) -> jax.Array:
    """Runs an interpreted kernel as a program of its own, and one at a time.

    The interpreter has ordered effects, which our primitives do not declare, and it simulates one
    chip's memory for the whole process.
    """
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        program = jax.jit(call).lower(*shapes).compile()

    def run(*values: jax.Array) -> np.ndarray:
        with _INTERPRETER:
            return np.asarray(program(*map(np.asarray, values)))

    return jax.pure_callback(run, result, *arrays)


def _stage(
    problem: Product, sums: jax.Array, vectors: Sequence[jax.Array], columns_left: jax.Array
) -> jax.Array:
    match problem.stage:
        case Stage.SUMS:
            return sums
        case Stage.SCALE:
            return _arithmetic.scaled(sums, *vectors)
        case Stage.THRESHOLD:
            inside = lax.broadcasted_iota(jnp.int32, sums.shape, 1) < columns_left
            return _pack_lanes(_arithmetic.thresholded(sums, *vectors) & inside)


def _pack_lanes(bits: jax.Array) -> jax.Array:
    """Booleans [M, N] to words [M, N / 32], for N up to 2048.

    Summing neighbouring lanes is the matrix unit's work: a dot with powers of two. float32 cannot
    hold a whole word, so the low halves gather in lanes 0 to 63 and the high ones from lane 64.
    """
    width, words, half = bits.shape[1], bits.shape[1] // WORD_BITS, LANES // 2
    column, lane = (lax.broadcasted_iota(jnp.int32, (width, LANES), axis) for axis in (0, 1))
    home = (column >> 5) + half * ((column >> 4) & 1)
    powers = jnp.where(lane == home, 1 << (column & 15), 0)
    halves = jnp.dot(
        *(x.astype(jnp.float32).astype(jnp.bfloat16) for x in (bits, powers)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    ).astype(jnp.int32)
    return halves[:, :words] | (halves[:, half : half + words] << 16)

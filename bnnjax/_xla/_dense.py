"""Prepared weights where the native kernels cannot run: in float, a few tiles at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._blocks import Blocking
from bnnjax._core._dense import GATES, Dense
from bnnjax._core._problem import Operands
from bnnjax._core._tiles import TileFormat

_WEIGHTS_AT_ONCE = 2**20


def results(problem: Dense, operands: Operands) -> list[jax.Array]:
    x, rank = operands["lhs"], operands["lhs"].ndim
    if problem.epsilon is not None:
        factor = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + problem.epsilon)
        x *= factor * lax.broadcast_to_rank(operands["gains"], rank)
    if problem.has_grid:
        scale, lowest, highest, _ = operands["grid"]
        x = scale * _steps(x, scale).clip(lowest, highest)
    elif problem.input_bits:
        items = lax.collapse(x, 1)
        x = _rounded(items, problem.input_bits, problem.input_block or items.shape[1]).reshape(
            x.shape
        )
    if problem.window.rank:
        x = lax.collapse(problem.window.patches(x), -2)
    found = []
    for index, matrix in enumerate(problem.matrices):
        y = _product(x, matrix.format, operands[f"tiles{index}"])
        bias = operands.get(f"bias{index}")
        found.append(y if bias is None else y + lax.broadcast_to_rank(bias, rank))
    if problem.gate:
        found = [GATES[problem.gate](found[0]) * found[1]]
    return problem.stage.apply(found[0], operands) if problem.stage.steps else found


def _rounded(x: jax.Array, bits: int, block_size: int) -> jax.Array:
    blocking = Blocking(block_size, -1)
    peak = blocking.split(abs(x), 0).max(-1)
    # XLA would multiply by the reciprocal of a constant or a broadcast, and so move ties.
    scale = peak / lax.optimization_barrier(jnp.full_like(peak, 2 ** (bits - 1) - 1))
    scale = blocking.spread(jnp.where(scale < np.finfo(np.float32).tiny, 1, scale), x.shape)
    return _steps(x, scale) * scale


def _steps(x: jax.Array, scale: jax.Array) -> jax.Array:
    return lax.round(x / lax.optimization_barrier(jnp.broadcast_to(scale, x.shape)))


def _product(x: jax.Array, own: TileFormat, words: jax.Array) -> jax.Array:
    def by_tile(tile: jax.Array) -> jax.Array:
        return jnp.matmul(x, own.values(own.read(tile[None])).T, precision="highest")

    count = max(_WEIGHTS_AT_ONCE * own.tiles // (own.depth * own.columns), 1)
    y = lax.map(by_tile, words.reshape(own.tiles, -1), batch_size=count)
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)[..., : own.columns]

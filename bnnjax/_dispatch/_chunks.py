"""`top_k` for a back end that only multiplies: one chunk of columns after another."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._axes import Axis
from bnnjax._core._problem import Operands, Target
from bnnjax._core._top_k import TopK

# The values in a chunk: on a CPU about what its caches hold, and elsewhere enough to fill the chip.
_VALUES_ON_A_CPU, _VALUES = 2**19, 2**24
_TILE_COLUMNS = 128

Multiply = Callable[[Operands], list[jax.Array]]


def width(problem: TopK, target: Target, rows: int, unpacks: bool) -> int:
    """The columns in a chunk. `unpacks` says whether the back end may unpack them all at once."""
    values = _VALUES_ON_A_CPU if target.platform == "cpu" else _VALUES
    per_column = (1 if jax.export.is_symbolic_dim(rows) else rows) + unpacks * problem.product.depth
    return max(values // per_column, problem.k) // _TILE_COLUMNS * _TILE_COLUMNS + _TILE_COLUMNS


def search(problem: TopK, multiply: Multiply, operands: Operands, width: int) -> list[jax.Array]:
    """`multiply` gives the sums for some of the columns."""
    total = operands["rhs"].shape[-1]
    by_column = {n: operands[n] for n, axes in problem.operands.items() if Axis.COLUMNS in axes}
    width = min(width, total)

    def best_from(first: jax.Array | int) -> list[jax.Array]:
        start = jnp.minimum(first, total - width)  # the last chunk overlaps the one before
        own = {n: lax.dynamic_slice_in_dim(x, start, width, -1) for n, x in by_column.items()}
        chunk = {**operands, **own}
        scores = problem.scores(lax.psum(multiply(chunk)[0], problem.summed), chunk)
        columns = (start + jnp.arange(width)).astype(np.int32)
        columns = jnp.where((columns >= first) & chunk.get("mask", True), columns, -1)
        return problem.best(scores, jnp.broadcast_to(columns, scores.shape))

    def merge(index: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(best, best_from(index * width), strict=True)
        return problem.best(*(jnp.concatenate(pair, -1) for pair in pairs))

    if width == total:
        return best_from(0)
    scores, columns = problem.results(operands)
    nothing = [jnp.full(scores.shape, problem.worst), jnp.full(columns.shape, -1, columns.dtype)]
    return lax.fori_loop(0, -(-total // width), merge, nothing)

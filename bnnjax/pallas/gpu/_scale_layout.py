"""Block scales: their layout for the kernel, and what they do to the sums of a run.

Nothing here depends on the instruction that multiplies. With activations `sx (a - zx)` and weights
`sw (b - zw) + ow`, a run adds

    sx (sw sum((a - zx) (b - zw)) + ow sum(a - zx))

to the result. Both zero points come off before the multiplication, so nothing cancels afterwards,
and an activation of 0 is a true zero: padding and ragged ends need no correction. XLA takes off
`zx` and forms `sum(a - zx)`. The kernel takes off `zw` as it unpacks.

Every part is laid out as [taps or pixels, entries along the depth, columns or rows], so that a
step's share of it is one box.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from bnnjax._core._bits import WORD_BITS, unpack_values
from bnnjax._core._blocks import block_count, repeated
from bnnjax._core._code import Code
from bnnjax._core._problem import Blocks, Conv, Operands
from bnnjax.pallas.gpu._layouts import load_along, spread, sums_layout
from bnnjax.pallas.gpu._plan import Part, Plan, pad_pixels, pad_to, without_padding
from bnnjax.pallas.gpu._tiles import COPY_BYTES

_SHORT_CHAIN = 16  # up to this many float additions in a row round too little to matter


def centred_activations(
    problem: Conv, x: jax.Array, operands: Operands, run: int
) -> tuple[Conv, jax.Array, dict[str, jax.Array]]:
    """The problem, `a - zx` in float32, and the activations' parts as [batch, *image, runs].

    The kernel pads with zeros. Any other pad value goes in here, and the problem loses its padding.
    """
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, problem.depth, -1)
    x = x.astype(jnp.float32)
    parts = {
        name: operands[name].astype(jnp.float32).reshape(*x.shape[:-1], -1)
        for name in ("lhs_scale", "lhs_zero_point")
        if name in operands
    }
    if "lhs_zero_point" in parts:
        x -= repeated(parts.pop("lhs_zero_point"), run, problem.depth, -1)
    if problem.pad_value:
        # A real pad value is the code 1 under that scale.
        x = problem.window.pad(x, 1 if parts else problem.pad_value)
        parts = {name: problem.window.pad(part, problem.pad_value) for name, part in parts.items()}
        problem = without_padding(problem)
    if "rhs_offset" in operands:
        parts["lhs_sum"] = pad_to(x, -1, run).reshape(*x.shape[:-1], -1, run).sum(-1)
    return problem, x, parts


def row_parts(problem: Conv, parts: Operands, run: int) -> dict[str, Part]:
    """From [rows, *image, runs] to [pixels, runs, rows]."""

    def part(x: jax.Array) -> Part:
        x = pad_pixels(problem, x.reshape(len(x), -1, x.shape[-1]))
        return _part(x.transpose(1, 2, 0), run, of_rows=True)

    return {name: part(x) for name, x in parts.items()}


def column_parts(problem: Conv, blocks: Blocks, operands: Operands) -> dict[str, Part]:
    """The weights' parts, as they are stored unless the length of a block has an odd factor."""
    if blocks.rhs_size >= problem.depth:
        span, times = 1 << (max(blocks.size, problem.depth) - 1).bit_length(), 1
    else:  # steps and blocks must nest, so such a block is cut into powers of two
        span = blocks.rhs_size & -blocks.rhs_size
        times = blocks.rhs_size // span

    def part(x: jax.Array) -> Part:
        x = x.reshape(problem.window.taps, *x.shape[-2:])
        return _part(repeated(x, times, block_count(problem.depth, span), 1), span, of_rows=False)

    return {name: part(operands[name]) for name in blocks.parts if name.startswith("rhs")}


def _part(x: jax.Array, span: int, of_rows: bool) -> Part:
    return Part(pad_to(x, -1, COPY_BYTES // x.dtype.itemsize), span, of_rows)


def period(plan: Plan, run: int) -> int:
    """How many steps' runs are added up before they join the total.

    One chain of n float additions would drift. Two chains of about sqrt(n) do not.
    """
    per_step = plan.tiles.words * WORD_BITS // run
    runs = plan.problem.window.taps * plan.tiles.steps * per_step
    return block_count(max(math.isqrt(runs), _SHORT_CHAIN), per_step)


def sliced(parts: Mapping[str, Part], start: jax.Array, depth: int) -> dict[str, Part]:
    """In the kernel: the entries for `depth` elements of a step, from `start`."""

    def own(part: Part) -> Part:
        entries = pl.ds(lax.div(start, jnp.int32(part.span)), block_count(depth, part.span))
        return replace(part, values=part.values.at[entries])

    return {name: own(part) for name, part in parts.items()}


def entry(part: Part, start: int, layout: Any) -> jax.Array:
    """In the kernel: the vector for the run that begins `start` elements into `part`."""
    return load_along(int(not part.of_rows), part.values.at[start // part.span], layout)


def scaled(sums: jax.Array, parts: Mapping[str, Part], start: int) -> jax.Array:
    """In the kernel: what a run with these sums, [rows, columns], adds to the result."""
    layout = sums_layout(sums.shape[1])

    def factor(name: str) -> jax.Array:
        vector = entry(parts[name], start, layout).astype(jnp.float32)
        return spread(vector, sums.shape, int(not parts[name].of_rows), layout)

    term = sums.astype(jnp.float32) * factor("rhs_scale")
    if "rhs_offset" in parts:
        term += factor("lhs_sum") * factor("rhs_offset")
    return term * factor("lhs_scale") if "lhs_scale" in parts else term

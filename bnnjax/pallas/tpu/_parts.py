"""The scales, zero points and offsets of blocks: what a kernel is handed, and how it reads them.

A step gets the weights' parts as [blocks, columns] and the activations' as [rows, runs]. TPUs load
no float16, so such a part goes in as its bits, and the kernel widens it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import unpack_values
from bnnjax._core._blocks import block_count, repeated
from bnnjax._core._code import Code
from bnnjax._core._problem import Blocks, Operands, Product
from bnnjax.pallas.tpu import _tiles, _unpack
from bnnjax.pallas.tpu._tiles import P, is_of_weights

# A float16 has 11 significant bits, so two bfloat16 terms hold its product with up to this much.
_MOST_FOR_TWO_TERMS = 2**5


def for_kernel(problem: P, operands: Operands) -> tuple[P, dict[str, jax.Array]]:
    """The problem as it is fitted to the steps, and its parts with an entry for each new block."""
    fitted = _tiles.fitted(problem)
    if problem.blocks is None or fitted.blocks is None:
        return problem, {}
    size, parts = fitted.blocks.rhs_size, {name: operands[name] for name in fitted.blocks.parts}
    times, count = problem.blocks.rhs_size // size, block_count(problem.depth, size)
    for name, part in parts.items():
        if part.dtype == jnp.float16:
            part = lax.bitcast_convert_type(part, jnp.int16)
        parts[name] = repeated(part, times, count, -2) if is_of_weights(name) else part
    return fitted, parts


def real_activations(problem: Product, operands: Operands) -> jax.Array:
    """`lhs_scale * (code - lhs_zero_point)`, in float32."""
    assert problem.blocks is not None
    x, size = operands["lhs"], problem.blocks.size
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, problem.depth, -1)
    x = x.astype(jnp.int32)
    if "lhs_zero_point" in operands:
        x -= repeated(operands["lhs_zero_point"], size, problem.depth, -1)
    return x.astype(jnp.float32) * repeated(operands["lhs_scale"], size, problem.depth, -1)


@dataclass(frozen=True)
class Parts:
    """A step's parts, in 32-bit lanes.

    The weights' zero points and offsets are `2 ** headroom` times too large, like their bytes.
    """

    blocks: Blocks
    values: Mapping[str, jax.Array]
    weight_terms: int  # how many bfloat16 numbers add up to a scaled weight

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def of_columns(self, name: str, element: int) -> jax.Array:
        """[1, columns], for the block that holds this element of the step."""
        part = self.values[name]
        block = min(element // self.blocks.rhs_size, len(part) - 1)  # a slice may outlast K
        return part[block : block + 1]

    def of_rows(self, name: str, element: int) -> jax.Array:
        """[rows, 1], for the run that holds this element of the step."""
        run = element // self.blocks.size
        return self.values[name][:, run : run + 1]


def load(problem: Product, part_refs: Sequence[Any], used: jax.Array | None) -> Parts:
    """Loads a step's parts. The weights' blocks from element `used` on may be NaN, and become 0."""
    assert problem.blocks is not None
    refs = dict(zip(problem.blocks.parts, part_refs, strict=True))
    values = {name: ref[...] for name, ref in refs.items()}
    for name in filter(is_of_weights, refs):
        part = values[name]
        if name == "rhs_zero_point":
            part = part.astype(jnp.float32)
        elif part.dtype == jnp.int16:
            part = from_float16_bits(part)
        if used is not None:
            first = problem.blocks.rhs_size * lax.broadcasted_iota(jnp.int32, part.shape, 0)
            part = jnp.where(first < used, part, 0)
        values[name] = part if name == "rhs_scale" else part * 2.0 ** _unpack.headroom(problem.rhs)
    code = problem.rhs
    largest = max(map(abs, code.centred_range("rhs_zero_point" in refs)))
    is_short = refs["rhs_scale"].dtype == jnp.int16 and largest <= _MOST_FOR_TWO_TERMS
    return Parts(problem.blocks, values, 2 if is_short and "rhs_offset" not in refs else 3)


def from_float16_bits(bits: jax.Array) -> jax.Array:
    """float32 from int16. Subnormals go by way of integers, since a TPU flushes float32's."""
    bits = bits.astype(jnp.int32)
    magnitude = bits & 0x7FFF
    bias = jnp.where(magnitude >= 0x7C00, 255 - 31, 127 - 15)  # an infinity or NaN stays one
    normal = lax.bitcast_convert_type((magnitude << 13) + (bias << 23), jnp.float32)
    value = jnp.where(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits < 0, -value, value)

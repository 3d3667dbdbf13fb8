"""Attention in one call, and the operands of causal attention over a cache of keys and values.

The cache is a pool of pages, each of 32 slots, which the rows of a batch take as they need them. So
a short row is not padded to the length of a long one.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._problem import Operands, Problem, Shaped

PAGE_SLOTS = 32


@dataclass(frozen=True)
class SoftmaxAttention(Problem):
    """`softmax(scale * queries @ keys.T + bias) @ values`, on float32 [batch, tokens, heads, size].

    The queries are "lhs". Neighbouring heads may share keys and values. "bias" is [batch, heads,
    tokens, keys], or 1 on its middle axes. A bias equal to `hidden` replaces the score.
    """

    scale: float
    has_bias: bool
    hidden: float | None

    unsplit = (Axis.INNER,)

    @property
    def operands(self) -> dict[str, Axes]:
        return dict.fromkeys(
            ["lhs", "keys", "values", "bias"][: 3 + self.has_bias], self.result_axes
        )

    @property
    def result_axes(self) -> Axes:
        return (Axis.BATCH, *[Axis.INNER] * 3)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        shape = *operands["lhs"].shape[:-1], operands["values"].shape[-1]
        return [jax.ShapeDtypeStruct(shape, np.float32)]

    def apply(self, operands: Operands) -> jax.Array:
        queries, bias = operands["lhs"], operands.get("bias", 0)
        group = queries.shape[2] // operands["keys"].shape[2]
        keys, values = (operands[name].repeat(group, 2) for name in ("keys", "values"))
        scores = self.scale * jnp.einsum("bthd,bshd->bhts", queries, keys) + bias
        scores = scores if self.hidden is None else jnp.where(bias == self.hidden, bias, scores)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """One decoder block's pool of pages: float16 or float32 bits, held in uint16 or uint32.

    A slot that is not in use may hold anything, which as a float would trip `jax_debug_nans`.
    """

    keys: jax.Array  # [pages, kv_heads, head_size, PAGE_SLOTS]
    values: jax.Array  # [pages, kv_heads, PAGE_SLOTS, head_size rounded up to PAGE_SLOTS]
    is_native: bool = field(metadata={"static": True})


class Pieces(NamedTuple):
    """Sequences of tokens, padded to one length. If that is 1, no two may be of the same row."""

    first: Any  # int32 [pieces]: the position of each piece's first token in its row
    count: Any  # int32 [pieces]: its tokens, without the padding
    pages: Any  # int32 [pieces, any]: its row's pages, in order

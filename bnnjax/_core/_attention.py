"""The operands of causal attention over a cache of keys and values.

The cache is a pool of pages, each of 32 slots, which the rows of a batch take as they need them. So
a short row costs nothing for lying beside a long one.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

PAGE_SLOTS = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """One block's pool, as the bits of float16 or float32, in uint16 or uint32.

    A slot that is not in use may hold anything, which as a float would trip `jax_debug_nans`.
    """

    keys: jax.Array  # [pages, kv_heads, head_size, PAGE_SLOTS]
    values: jax.Array  # [pages, kv_heads, PAGE_SLOTS, head_size rounded up to PAGE_SLOTS]
    is_native: bool = field(metadata={"static": True})


class Pieces(NamedTuple):
    """Some runs of tokens, padded to one length. Single tokens must be from different rows."""

    first: Any  # int32 [pieces]: the position of each one's first token in its row
    count: Any  # int32 [pieces]: its tokens, without the padding
    pages: Any  # int32 [pieces, any]: its row's pages, in order

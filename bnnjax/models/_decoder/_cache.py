"""What `generate` keeps of earlier tokens, and the pages that hold it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._attention import PAGE_SLOTS, Pages
from bnnjax._core._blocks import block_count
from bnnjax.cpu import _serving as native
from bnnjax.models._decoder._served import Served

# A new pool size means a new compilation. A native pool takes memory only where it is used, so it
# can be large. Any other is as small as the call allows, unless a conversation may follow.
_NATIVE_PAGES, _CONVERSATION_PAGES, _FEWEST_PAGES = 2**10, 2**7, 2**3


class Cache:
    """The keys and values of a conversation. Pass it to each call of `generate`."""

    def __init__(self) -> None:
        self._past: Past | None = None

    def __repr__(self) -> str:
        return f"Cache(tokens={[len(row) for row in self._past.tokens] if self._past else []})"


class Past:
    """A pool of pages for each block, and each row's tokens and pages."""

    def __init__(self, served: Served, is_kept: bool) -> None:
        self.served, self.is_kept = served, is_kept
        self.pools: list[Pages] = []
        self.tokens: list[np.ndarray] = []  # for each row, the tokens that its pages hold
        self._pages: list[list[int]] = []
        self._free: list[int] = []  # the last is the next to be taken

    def keep_prefixes(self, rows: list[np.ndarray]) -> None:
        """Keeps only the prefix that each cached row shares with the new row."""
        while len(self.tokens) > len(rows):
            self.tokens.pop()
            self._free += reversed(self._pages.pop())
        for _ in rows[len(self.tokens) :]:
            self.tokens.append(np.zeros(0, np.int32))
            self._pages.append([])
        for index, (old, new, pages) in enumerate(zip(self.tokens, rows, self._pages, strict=True)):
            length = min(len(old), len(new))
            length = int(np.argmax(np.append(old[:length] != new[:length], True)))
            self.tokens[index], used = old[:length], block_count(length, PAGE_SLOTS)
            self._free += reversed(pages[used:])
            del pages[used:]

    def make_room(self, lengths: np.ndarray) -> None:
        """Gives each row the pages for its length. If the pool grows, pages keep their index."""
        wanted = [block_count(length, PAGE_SLOTS) for length in lengths.tolist()]
        missing = [max(n - len(pages), 0) for n, pages in zip(wanted, self._pages, strict=True)]
        old = len(self.pools[0].keys) if self.pools else 0
        if sum(missing) > len(self._free) or not old:
            needed = max(old + sum(missing) - len(self._free), self._fewest_pages)
            size = 1 << (needed - 1).bit_length()
            self._free[:0] = range(size - 1, old - 1, -1)
            pools = [_pool(size, *form) for form in self.served.forms_of_pools]
            self.pools = list(map(_copy_into, pools, self.pools)) if old else pools
        for count, pages in zip(missing, self._pages, strict=True):
            pages += (self._free.pop() for _ in range(count))

    def table(self) -> np.ndarray:
        """Each row's pages. The table's width changes no more often than the pool's size does."""
        most = max(*map(len, self._pages), min(len(self.pools[0].keys), _NATIVE_PAGES))
        table = np.zeros((len(self._pages), 1 << (most - 1).bit_length()), np.int32)
        for row, pages in zip(table, self._pages, strict=True):
            row[: len(pages)] = pages
        return table

    @property
    def _fewest_pages(self) -> int:
        if self.served.is_native:
            return _NATIVE_PAGES
        return _CONVERSATION_PAGES if self.is_kept else _FEWEST_PAGES


@functools.partial(jax.jit, static_argnums=range(5))
def _pool(pages: int, kv_heads: int, head_size: int, dtype: Any, is_native: bool) -> Pages:
    width = block_count(head_size, PAGE_SLOTS) * PAGE_SLOTS
    shapes = (pages, kv_heads, head_size, PAGE_SLOTS), (pages, kv_heads, PAGE_SLOTS, width)
    forms = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    keys, values = native.reserved(forms) if is_native else map(jnp.zeros_like, forms)
    return Pages(keys, values, is_native)


@functools.partial(jax.jit, donate_argnums=0)
def _copy_into(pool: Pages, smaller: Pages) -> Pages:
    return jax.tree.map(lambda x, old: x.at[: len(old)].set(old), pool, smaller)

"""Attention over a paged cache, in a loop over the spans that are in use."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._attention import PAGE_SLOTS, Pages, Pieces

_SPAN_PAGES = 8
_UNSEEN = -1e30  # finite, because a token that only pads may see nothing at all


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, pieces: Pieces, cache: Pages
) -> tuple[jax.Array, Pages]:
    """The output and the new cache. Inputs and output are float32 [pieces, tokens, heads, size]."""
    (count, tokens, _, size), kv_heads = queries.shape, keys.shape[2]
    positions = pieces.first[:, None] + jnp.arange(tokens)[None]
    ends = jnp.where(pieces.count > 0, pieces.first + pieces.count, 0)
    dtype = np.dtype(f"float{8 * cache.keys.itemsize}")
    keys, values = (x.astype(dtype).view(cache.keys.dtype) for x in (keys, values))
    cache = _written(cache, keys, values, pieces, positions)
    queries = queries.reshape(count, tokens, kv_heads, -1, size) * size**-0.5
    span_slots = _SPAN_PAGES * PAGE_SLOTS

    def add_span(span: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        highest, total, sums = state
        pages = lax.dynamic_slice_in_dim(pieces.pages, span * _SPAN_PAGES, _SPAN_PAGES, 1)
        keys, values = (
            x.at[pages].get(mode="clip").view(dtype).astype(np.float32)
            for x in (cache.keys, cache.values)
        )
        slots = span * span_slots + jnp.arange(span_slots).reshape(1, _SPAN_PAGES, PAGE_SLOTS)
        in_use = slots < ends[:, None, None]
        is_seen = in_use[:, None] & (slots[:, None] <= positions[..., None, None])
        scores = jnp.einsum("nthgd,nphds->nthgps", queries, keys)
        scores = jnp.where(is_seen[:, :, None, None], scores, _UNSEEN)
        higher = jnp.maximum(highest, scores.max((-2, -1)))
        weights, kept = jnp.exp(scores - higher[..., None, None]), jnp.exp(highest - higher)
        values = jnp.where(in_use[:, :, None, :, None], values[..., :size], 0)
        sums = sums * kept[..., None] + jnp.einsum("nthgps,nphsd->nthgd", weights, values)
        return higher, total * kept + weights.sum((-2, -1)), sums

    zeros = jnp.zeros_like(queries)
    start = zeros[..., 0] + _UNSEEN, zeros[..., 0], zeros
    _, total, sums = lax.fori_loop(0, -(-ends.max() // span_slots), add_span, start)
    total = jnp.maximum(total, 1)  # only a padding token has a total below 1
    return (sums / total[..., None]).reshape(count, tokens, -1, size), cache


def _written(
    cache: Pages, keys: jax.Array, values: jax.Array, pieces: Pieces, positions: jax.Array
) -> Pages:
    pages = jnp.take_along_axis(pieces.pages, positions // PAGE_SLOTS, 1, mode="clip")
    pages = jnp.where(positions < (pieces.first + pieces.count)[:, None], pages, len(cache.keys))
    slots = positions % PAGE_SLOTS
    return dataclasses.replace(
        cache,
        keys=cache.keys.at[pages, :, :, slots].set(keys, mode="drop"),
        values=cache.values.at[pages, :, slots, : keys.shape[-1]].set(values, mode="drop"),
    )

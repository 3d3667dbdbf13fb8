"""Causal attention with rotary positions, over a cache of earlier keys and values."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax.models._decoder._config import DecoderConfig

_UNSEEN = -1e30  # finite, because the padding before a prompt sees nothing at all


class Cache(NamedTuple):
    """One block's past, laid out exactly as the products read it.

    With so much as a reshape in between, XLA would copy the whole cache for every token.
    """

    keys: jax.Array  # [batch * kv_heads, head_size, slots]
    values: jax.Array  # [batch * kv_heads, slots, head_size]

    @classmethod
    def empty(cls, config: DecoderConfig, batch: int, slots: int) -> "Cache":
        shapes = (config.head_size, slots), (slots, config.head_size)
        return cls(*(jnp.zeros((batch * config.kv_heads, *shape), jnp.float32) for shape in shapes))

    @property
    def slots(self) -> int:
        return self.values.shape[1]

    def grown(self, slots: int) -> "Cache":
        whole, more = (0, 0), (0, slots - self.slots)
        keys = jnp.pad(self.keys, [whole, whole, more])
        return Cache(keys, jnp.pad(self.values, [whole, more, whole]))

    def written(self, new: "Cache", slot: jax.Array | int) -> "Cache":
        write = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return Cache(write(self.keys, new.keys, slot, 2), write(self.values, new.values, slot, 1))


class Place(NamedTuple):
    """Where some tokens lie. A batch's prompts end together, so shorter ones begin later."""

    slot: jax.Array | int  # of the first of these tokens
    begins: jax.Array  # [batch]: the slot of each row's very first token
    cos: jax.Array  # [batch, tokens, 1, head_size / 2]
    sin: jax.Array

    @classmethod
    def of(
        cls, config: DecoderConfig, slot: jax.Array | int, count: int, begins: jax.Array
    ) -> "Place":
        pairs = config.head_size // 2
        speeds = config.rope_base ** (-np.arange(pairs) / pairs) / (config.rope_divisors or 1)
        positions = (slot + jnp.arange(count))[None] - begins[:, None]
        angles = positions.astype(jnp.float32)[..., None, None] * np.array([[[speeds]]], np.float32)
        gain = config.rope_gain
        return cls(slot, begins, gain * jnp.cos(angles), gain * jnp.sin(angles))


def rotate(x: jax.Array, place: Place) -> jax.Array:
    """Turns the pairs of [batch, tokens, heads, head_size]. A pair has a feature in each half."""
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * place.cos - b * place.sin, b * place.cos + a * place.sin], -1)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, place: Place, cache: Cache | None
) -> tuple[jax.Array, Cache]:
    """Takes [batch, tokens, heads, head_size]. Returns the heads joined, and the new cache."""
    batch, count, heads, size = queries.shape
    kv_heads = keys.shape[2]
    queries, keys, values = (  # each head of keys meets all the queries that share it at once
        _reshape(x.astype(jnp.float32).swapaxes(1, 2), batch * kv_heads, -1, size)
        for x in (queries * size**-0.5, keys, values)
    )
    new = Cache(keys.swapaxes(1, 2), values)
    cache = new if cache is None else cache.written(new, place.slot)

    slots = jnp.arange(cache.slots)[None, None]
    own = jnp.tile(place.slot + jnp.arange(count), heads // kv_heads)[None, :, None]
    begins = jnp.repeat(jnp.broadcast_to(place.begins, batch), kv_heads)[:, None, None]
    scores = jnp.where((begins <= slots) & (slots <= own), queries @ cache.keys, _UNSEEN)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    y = weights @ cache.values / weights.sum(-1, keepdims=True)
    return _reshape(y, batch, heads, count, size).swapaxes(1, 2).reshape(batch, count, -1), cache


def _reshape(x: jax.Array, *shape: int) -> jax.Array:
    """Keeps the sharding of the first axis, which JAX cannot infer when several axes change."""
    sharding = jax.typeof(x).sharding
    first = sharding.spec[0]
    return x.reshape(shape, out_sharding=first and sharding.update(spec=jax.P(first)))

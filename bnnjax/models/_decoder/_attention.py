"""Causal attention with rotary positions."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._attention import Pages, Pieces
from bnnjax._xla import _attention as in_xla
from bnnjax.cpu import _serving as native
from bnnjax.models._decoder._config import DecoderConfig
from bnnjax.models._decoder._dense import Layer, apply, plain_norm


class Place(NamedTuple):
    """The positions of some tokens: their rotary angles, and their slots in a cache."""

    cos: jax.Array  # [batch, tokens, head_size / 2]
    sin: jax.Array
    pieces: Pieces | None  # None without a cache

    @classmethod
    def of(
        cls, config: DecoderConfig, positions: jax.Array, pieces: Pieces | None = None
    ) -> "Place":
        pairs = config.head_size // 2
        speeds = config.rope_base ** (-np.arange(pairs) / pairs) / (config.rope_divisors or 1)
        angles = positions.astype(jnp.float32)[..., None] * np.array([[speeds]], np.float32)
        return cls(config.rope_gain * jnp.cos(angles), config.rope_gain * jnp.sin(angles), pieces)


def attend(
    projections: Sequence[jax.Array], norms: Sequence[Layer], place: Place, pages: Pages | None
) -> tuple[jax.Array, Pages | None]:
    """Takes queries, keys and values [batch, tokens, joined heads], and the query and key norms."""
    plain = [own for own in map(plain_norm, norms) if own]
    epsilons = {epsilon for _, epsilon in plain}
    has_kernel = not any(norms) or (len(plain), len(epsilons)) == (2, 1)
    if pages and pages.is_native and place.pieces and has_kernel:
        floats, gains = [x.astype(np.float32) for x in projections], [own for own, _ in plain]
        return native.attend(
            floats, gains, max(epsilons, default=0), (place.cos, place.sin), place.pieces, pages
        )

    size = 2 * place.cos.shape[-1]
    *turned, values = (x.reshape(*x.shape[:2], -1, size) for x in projections)
    queries, keys = (_rotate(apply(x, n), place) for x, n in zip(turned, norms, strict=True))
    if pages and place.pieces:
        y, pages = in_xla.attend(queries, keys, values.astype(np.float32), place.pieces, pages)
    else:
        y = _causal(queries, keys, values.astype(np.float32))
    return y.reshape(projections[0].shape), pages


def _rotate(x: jax.Array, place: Place) -> jax.Array:
    """Rotates the pairs of [batch, tokens, heads, head_size]. A pair has a feature in each half."""
    a, b = jnp.split(x.astype(np.float32), 2, -1)
    cos, sin = place.cos[:, :, None], place.sin[:, :, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _causal(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    batch, count, kv_heads, size = keys.shape
    queries = queries.reshape(batch, count, kv_heads, -1, size) * size**-0.5
    is_seen = jnp.tri(count, dtype=bool)[None, None, None]
    scores = jnp.where(is_seen, jnp.einsum("nthgd,nshd->nhgts", queries, keys), -jnp.inf)
    return jnp.einsum("nhgts,nshd->nthgd", jax.nn.softmax(scores), values)

"""Chooses the next token from the logits."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs
from bnnjax.models._decoder._config import as_tokens

_COLDEST = 1e-30  # float32 would take a lower temperature for 0


class Sampling(NamedTuple):
    """The settings, as arrays so that new values need no compilation. None skips a feature."""

    is_end: np.ndarray  # bool [vocabulary]
    key: jax.Array | None  # None takes the likeliest token
    temperature: np.float32
    top_p: np.float32 | None

    @classmethod
    def of(
        cls, temperature: Any, top_p: Any, key: Any, end_token: Any, vocabulary: int
    ) -> "Sampling":
        if not 0 <= (temperature := _number(temperature, "temperature")) < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}.")
        if not 0 < (top_p := _number(top_p, "top_p")) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}.")
        if temperature and key is None:
            raise ValueError(
                f"temperature={temperature} samples, so it needs a key, such as "
                "key=jax.random.key(0). Use temperature=0 for the likeliest tokens."
            )
        key = None if key is None else _as_key(key)
        ends = as_tokens(end_token, "end_token")
        if max(ends, default=0) >= vocabulary:
            raise ValueError(f"end_token must be from 0 to {vocabulary - 1}, got {max(ends)}.")
        return cls(
            np.isin(np.arange(vocabulary), ends),
            key if temperature else None,
            np.float32(np.clip(temperature, _COLDEST, 1 / _COLDEST)),
            np.float32(top_p) if temperature and top_p < 1 else None,
        )

    def choose(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        """A token per row of [batch, vocabulary]; -1 if the row has NaN or +inf, or only -inf."""
        chosen = self._draw(logits, step)
        is_possible = jnp.take_along_axis(logits, chosen[:, None], -1)[:, 0] > -jnp.inf
        # A sum, because XLA's `max` may skip a NaN.
        return jnp.where(is_possible & (logits.sum(-1, jnp.float32) < jnp.inf), chosen, -1)

    def _draw(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        """Draws a token for each row. The randomness depends only on the key and the step."""
        if self.key is None:
            return logits.argmax(-1).astype(jnp.int32)
        logits = logits.astype(jnp.float32)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_p is not None:
            logits = jnp.where(_nucleus(jnp.exp(logits), self.top_p), logits, -jnp.inf)
        key = jax.random.fold_in(self.key, step)
        return jax.random.categorical(key, logits).astype(jnp.int32)


def _nucleus(weights: jax.Array, share: Any) -> jax.Array:
    """Marks the fewest largest weights that hold `share` of each row's total, and their equals.

    Sorting a vocabulary takes a CPU longer than the model does. Positive floats are ordered as
    their bits are, so the least weight to keep is found bit by bit instead, from the top.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)
    wanted = share * weights.sum(-1, keepdims=True)

    def try_bit(index: jax.Array, least: jax.Array) -> jax.Array:
        higher = least | jnp.int32(2**29) >> index  # no weight is above 1
        held = jnp.where(bits >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where((held >= wanted) & (held > 0), higher, least)

    return bits >= lax.fori_loop(np.int32(0), np.int32(30), try_bit, jnp.zeros_like(bits[:, :1]))


def _number(value: Any, name: str) -> float:
    is_scalar = getattr(value, "shape", None) == () and not _inputs.is_traced(value)
    if not isinstance(value, numbers.Real) and not is_scalar:
        raise TypeError(f"{name} must be one number, got {value!r:.80}.")
    return float(_inputs.as_array(value, name))


def _as_key(key: Any) -> jax.Array:
    if isinstance(key, numbers.Integral):
        if not -(2**63) <= (seed := int(key)) < 2**63:
            raise ValueError(f"A seed for key must fit int64, got {seed}.")
        high, low = (np.uint32(half) for half in divmod(seed % 2**64, 2**32))
        # Without jax_enable_x64, `jax.random.key` drops the high half.
        return jax.random.fold_in(jax.random.key(low), high) if high else jax.random.key(low)
    if isinstance(key, jax.Array | np.ndarray):  # through the host, as it may be on other devices
        if key.dtype == np.uint32 and key.shape == (2,):  # from jax.random.PRNGKey
            return jax.random.wrap_key_data(jnp.array(np.asarray(key)))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            data = jnp.array(np.asarray(jax.random.key_data(key)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
    raise TypeError(f"key must be an int or one key from jax.random.key, got {key!r:.80}.")

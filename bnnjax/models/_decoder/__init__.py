"""A decoder-only language model, for the `llama`, `qwen2`, `qwen3` and `bitnet` architectures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax._core import _inputs
from bnnjax._core._attention import Pages
from bnnjax.models._decoder import _generation, _prompts
from bnnjax.models._decoder._attention import Place, attend
from bnnjax.models._decoder._cache import Cache
from bnnjax.models._decoder._config import DecoderConfig
from bnnjax.models._decoder._dense import apply, dense
from bnnjax.models._decoder._sampling import Sampling


class Block(nnx.Module):
    """Attention, and then a gated feed-forward network. Each is added to its input."""

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        width, hidden, head_size = config.width, config.hidden, config.head_size
        joined, shared = config.heads * head_size, config.kv_heads * head_size
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)

        def norm(features: int, is_there: bool = True) -> nnx.RMSNorm | None:
            return nnx.RMSNorm(features, epsilon=config.epsilon, rngs=rngs) if is_there else None

        self.attention_norm = norm(width)
        self.query, self.query_norm = linear(width, joined), norm(head_size, config.head_norms)
        self.key, self.key_norm = linear(width, shared), norm(head_size, config.head_norms)
        self.value = linear(width, shared)
        self.out_norm, self.out = norm(joined, config.output_norms), linear(joined, width)
        self.feed_forward_norm = norm(width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down_norm, self.down = norm(hidden, config.output_norms), linear(hidden, width)

    def __call__(self, x: jax.Array, place: Place, pages: Pages | None) -> tuple[jax.Array, Any]:
        projections = dense(x, self.attention_norm, self.query, self.key, self.value)
        y, pages = attend(projections, (self.query_norm, self.key_norm), place, pages)
        (x,) = dense(y, self.out_norm, self.out, residual=x)
        (y,) = dense(x, self.feed_forward_norm, self.gate, self.up, gate=self.activation)
        (x,) = dense(y, self.down_norm, self.down, residual=x)
        return x, pages


class Decoder(nnx.Module):
    """A language model. `compat.gguf.load` and `compat.huggingface.load` return trained ones.

    A new one has Flax's float layers, which `convert` makes low-bit.

    >>> sizes = dict(width=32, hidden=64, layers=2, heads=4, kv_heads=2, head_size=8)
    >>> model = Decoder(DecoderConfig(vocabulary=100, **sizes), rngs=nnx.Rngs(0))
    >>> model.generate([[5, 6, 7], [8]], 4).shape
    (2, 4)

    Attributes:
        config: Its `DecoderConfig`.
        embed: The table of tokens.
        blocks: Each has the dense layers `query`, `key`, `value`, `out`, `gate`, `up` and `down`.
        norm: The norm before the head.
        head: From features to logits: a dense layer, or a method that uses the table if it is tied.
    """

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        if not isinstance(config, DecoderConfig):
            raise TypeError(f"config must be a DecoderConfig, got {type(config).__name__}.")
        self.config = config
        self.embed = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs) for _ in range(config.layers))
        self.norm = nnx.RMSNorm(config.width, epsilon=config.epsilon, rngs=rngs)
        if not config.tied:
            head = nnx.Linear(config.width, config.vocabulary, use_bias=False, rngs=rngs)
            self.head = head  # type: ignore[method-assign, assignment]

    def head(self, x: jax.Array) -> jax.Array:
        return self.embed.attend(x)

    def __call__(self, tokens: _inputs.ArrayLike) -> jax.Array:
        """For tokens [batch, length], the logits [batch, length, vocabulary] of each next one."""
        tokens = _prompts.checked_tokens(tokens, self.config.vocabulary)
        if tokens.ndim == 1:
            return self(tokens[None])[0]
        x = self._embedded(jnp.asarray(tokens))
        place = Place.of(self.config, jnp.arange(tokens.shape[1])[None])
        for block in self.blocks:
            x, _ = block(x, place, None)
        return self._logits(x)

    def cache(self) -> Cache:
        """An empty cache for `generate`, which keeps the past of one conversation between turns."""
        return Cache()

    def generate(
        self,
        tokens: _inputs.ArrayLike,
        steps: int,
        temperature: float = 0.0,
        *,
        top_p: float = 1.0,
        key: jax.Array | int | None = None,
        end_token: int | Sequence[int] | None = None,
        on_token: Callable[[np.ndarray], Any] | None = None,
        cache: Cache | None = None,
        context: int | None = None,
    ) -> jax.Array:
        """The next `steps` tokens of each prompt, as int32 [batch, steps].

        It compiles what it needs, so call it outside `jit`. `freeze` a converted model first,
        or its weights are rounded anew for every token.

        Args:
            tokens: The prompts: [batch, length], or a list of prompts of any lengths. One prompt
                without a batch axis gives a result without one.
            steps: The most tokens to add.
            temperature: The logits are divided by it before sampling. 0 takes the likeliest token.
            top_p: Samples among the fewest likeliest tokens that hold this much probability.
            key: A JAX random key or a seed. Sampling needs one.
            end_token: One or several. A row that has written one repeats it, and the work stops
                once every row has. None stands for `config.end_tokens`, and `()` runs on.
            on_token: Is called with each step's tokens, [batch], as soon as they are known.
            cache: From `cache()`. `tokens` is still the whole conversation, but only what follows
                the part that the cache already holds is computed. The result is the same.
            context: The most tokens that a prompt and its steps may have. By default
                `config.context`, beyond which a model tends to write nonsense.

        Raises:
            FloatingPointError: If the logits are NaN, or overflow.
        """
        prompts = _prompts.Prompts.of(tokens, self.config.vocabulary)
        if end_token is None:
            end_token = [n for n in self.config.end_tokens if n < self.config.vocabulary]
        sampling = Sampling.of(temperature, top_p, key, end_token, self.config.vocabulary)
        steps = prompts.checked_steps(steps, self.config.context if context is None else context)
        return _generation.generate(self, prompts, steps, sampling, on_token, cache)

    def _embedded(self, tokens: jax.Array) -> jax.Array:
        sharding = jax.typeof(tokens).sharding
        if not any(sharding.spec) or not isinstance(self.embed, nnx.Embed):
            return apply(tokens, self.embed)
        rows = sharding.update(spec=jax.P(*sharding.spec, None))  # nnx.Embed cannot infer it
        return self.embed(tokens, out_sharding=rows)

    def _logits(self, x: jax.Array) -> jax.Array:
        return apply(x, self.norm, self.head)

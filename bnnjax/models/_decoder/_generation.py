"""The loop of `Decoder.generate`.

Lengths reach a program only as the size of the cache, which is rounded up, and as one of two sizes
of chunk. Prompts are read in those chunks, by one program that serves every block. Decoding unrolls
all the blocks in one loop on the device, since a call for each would cost more than a small block.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs
from bnnjax.models._decoder._attention import Cache, Place
from bnnjax.models._decoder._config import DecoderConfig
from bnnjax.models._decoder._prompts import Prompts, require_concrete
from bnnjax.models._decoder._sampling import Sampling

MOST_TOKENS = 2**20  # in a row, its prompt included
_SHORT_CHUNK, _LONG_CHUNK = 32, 256
_STEPS_PER_CALL = 64  # Python sees an interrupt only between calls
_STEPS_RESERVED = 1024  # every slot costs time, and an end token usually comes long before `steps`


class _Rows(NamedTuple):
    """How far each row has come."""

    last: Any  # [batch]: the token that the cache does not hold yet, or -1 after NaN logits
    has_ended: Any  # [batch]
    slot: Any  # that of `last`
    step: Any


def generate(
    model: Any,
    prompts: Prompts,
    steps: int,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], Any] | None,
) -> jax.Array:
    batch, length = prompts.tokens.shape
    if length + (steps := _inputs.as_int(steps, "steps", minimum=0)) > MOST_TOKENS:
        raise ValueError(
            f"A prompt and its steps may have {MOST_TOKENS} tokens together, got {length} tokens "
            f"and steps={steps}."
        )
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function or None, got {on_token!r:.80}.")
    of_prompts = slice(None) if prompts.is_batch else 0
    new = np.empty((steps, batch), np.int32)
    if not steps:
        return jax.device_put(new.T[of_prompts])

    weights, tree = jax.tree.flatten(model)  # once, because that takes milliseconds
    require_concrete(weights)
    rebuild, in_mesh = _rebuilder(tree), _mesh_of(weights)
    rows = _Rows(prompts.tokens[:, -1], np.zeros(batch, bool), np.int32(length - 1), np.int32(0))
    with in_mesh():
        caches = _prefill(model, rebuild, weights, prompts, _slots_for(rows, steps))
    require_concrete(caches)
    while (done := int(rows.step)) < steps and not rows.has_ended.all():
        with in_mesh():
            if rows.slot == caches[0].slots:
                caches = [_grown(cache, _slots_for(rows, steps)) for cache in caches]
            most = 1 if on_token else _STEPS_PER_CALL
            count = min(most, steps - done, caches[0].slots - int(rows.slot))
            caches, *results = _decode(
                rebuild, weights, caches, rows, prompts.begins, sampling, count
            )
        rows, tokens = jax.device_get(results)
        if (rows.last < 0).any():
            raise FloatingPointError(
                f"The logits for new token {rows.step - 1} of prompt {rows.last.argmin()} are NaN "
                "or infinite. Check that the model's weights are finite, and that its activations "
                "fit their dtype."
            )
        new[done : rows.step] = tokens[: rows.step - done]
        if on_token:
            on_token(np.array(rows.last[of_prompts]))
    new[rows.step :] = rows.last
    return jax.device_put(new.T[of_prompts])


@functools.lru_cache(64)
def _rebuilder(tree: Any) -> Callable[[Any], Any]:
    """One function for equal trees. `jit` would take a millisecond a call to compare the trees."""
    return functools.partial(jax.tree.unflatten, tree)


def _mesh_of(weights: list[Any]) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    shardings = (getattr(weight, "sharding", None) for weight in weights)
    mesh = next((each.mesh for each in shardings if isinstance(each, jax.NamedSharding)), None)
    if isinstance(mesh, jax.sharding.Mesh):
        return functools.partial(jax.set_mesh, mesh)
    return contextlib.nullcontext


def _slots_for(rows: _Rows, steps: int) -> int:
    """Powers of two up to 512, then steps of 512, and from 4,096 on four sizes per doubling."""
    slot, remaining = int(rows.slot), steps - int(rows.step)
    needed = slot + min(remaining, max(_STEPS_RESERVED, int(rows.step)))
    power = max(1 << (needed - 1).bit_length(), 64)
    unit = min(power, max(512, power // 8))
    return -(-needed // unit) * unit


def _prefill(model: Any, rebuild: Any, weights: Any, prompts: Prompts, slots: int) -> list[Cache]:
    """The caches of all but the last token of each prompt."""
    tokens, (*blocks, last) = prompts.tokens[:, :-1], model.blocks
    batch, length = tokens.shape
    caches = [_empty(model.config, batch, slots) for _ in model.blocks]
    slot = 0
    while slot < length:
        # A long chunk takes as long as five short ones. A large batch fills the kernels without it.
        is_long = length - slot > 5 * _SHORT_CHUNK and batch * _SHORT_CHUNK < _LONG_CHUNK
        size = _LONG_CHUNK if is_long else _SHORT_CHUNK
        chunk = tokens[:, slot : slot + size]
        # What the padding leaves in the cache is overwritten before anything attends to it.
        chunk = np.pad(chunk, [(0, 0), (0, size - chunk.shape[1])])
        x, place = _embedded(rebuild, weights, chunk, slot, prompts.begins)
        for index, block in enumerate(blocks):
            x, caches[index] = _through(block, x, place, caches[index])
        caches[-1] = _cache_alone(last, x, place, caches[-1])
        slot += size
    return caches


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(config: DecoderConfig, batch: int, slots: int) -> Cache:
    return Cache.empty(config, batch, slots)


_grown = jax.jit(Cache.grown, static_argnums=1)


@functools.partial(jax.jit, static_argnums=0)
def _embedded(
    rebuild: Any, weights: Any, tokens: jax.Array, slot: jax.Array, begins: jax.Array
) -> tuple[jax.Array, Place]:
    model = rebuild(weights)
    return model._embedded(tokens), Place.of(model.config, slot, tokens.shape[1], begins)


@functools.partial(jax.jit, donate_argnames="cache")
def _through(block: Any, x: jax.Array, place: Place, cache: Cache) -> tuple[jax.Array, Cache]:
    return block(x, place, cache)


@functools.partial(jax.jit, donate_argnames="cache")
def _cache_alone(block: Any, x: jax.Array, place: Place, cache: Cache) -> Cache:
    """Nothing reads the last block's result for a prompt, so most of that block is not run."""
    return block(x, place, cache)[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="caches")
def _decode(
    rebuild: Any,
    weights: Any,
    caches: list[Cache],
    rows: _Rows,
    begins: jax.Array,
    sampling: Sampling,
    count: jax.Array,
) -> tuple[list[Cache], _Rows, jax.Array]:
    """Takes `count` steps, or fewer if all rows end or one fails. The tokens are [steps, batch]."""
    first = rows.step

    def goes_on(state: Any) -> jax.Array:
        _, rows, _ = state
        return (rows.step < first + count) & ~rows.has_ended.all() & (rows.last >= 0).all()

    def step(state: Any) -> Any:
        (caches, rows, tokens), model = state, rebuild(weights)
        x = model._embedded(rows.last[:, None])
        place, caches = Place.of(model.config, rows.slot, 1, begins), list(caches)
        for index, block in enumerate(model.blocks):
            x, caches[index] = _through(block, x, place, caches[index])
        chosen = sampling.choose(model._logits(x)[:, 0], rows.step)
        last = jnp.where(rows.has_ended, rows.last, chosen)
        tokens = tokens.at[rows.step - first].set(last)
        return caches, _Rows(last, sampling.is_end[last], rows.slot + 1, rows.step + 1), tokens

    tokens = jnp.zeros((_STEPS_PER_CALL, len(begins)), jnp.int32)
    return lax.while_loop(goes_on, step, (caches, rows, tokens))

"""`generate`: a prompt goes through one block after another, and then whole steps are compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._attention import Pages, Pieces
from bnnjax.models._decoder._attention import Place
from bnnjax.models._decoder._cache import Cache, Past
from bnnjax.models._decoder._prompts import Prompts, require_concrete
from bnnjax.models._decoder._sampling import Sampling
from bnnjax.models._decoder._served import Flat, Served

# Prompts are cut into pieces, which go through the model alone or eight at a time.
_PIECE_TOKENS, _MOST_PIECES = 32, 8
_STEPS_PER_CALL = 64  # Python sees an interrupt only between calls
_STEPS_RESERVED = 1024  # an end token usually comes long before `steps`


class _Rows(NamedTuple):
    """How far each row has come."""

    last: Any  # [batch]: the token that the cache does not hold yet, or -1 after NaN logits
    position: Any  # [batch]: the position of `last`
    has_ended: Any  # [batch]
    step: Any


def generate(
    model: Any,
    prompts: Prompts,
    steps: int,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], Any] | None,
    cache: Cache | None,
) -> jax.Array:
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function or None, got {on_token!r:.80}.")
    if cache is not None and not isinstance(cache, Cache):
        raise TypeError(f"cache must be None or from model.cache(), got {type(cache).__name__}.")
    of_prompts, batch = slice(None) if prompts.is_batch else 0, len(prompts.rows)
    new = np.empty((steps, batch), np.int32)
    if not steps:
        return jax.device_put(new.T[of_prompts])

    served, is_kept, cache = Served.of(model), cache is not None, cache or Cache()
    # Each call of a program consumes the pools. So the cache is empty during a call, and stays
    # empty if the call is interrupted or fails.
    past, cache._past = cache._past, None
    if past is None or past.served is not served:
        past = Past(served, is_kept)
    earlier = [row[:-1] for row in prompts.rows]
    lengths = np.array([len(row) for row in earlier], np.int32)
    last = np.array([row[-1] for row in prompts.rows], np.int32)
    rows = _Rows(last, lengths, np.zeros(batch, bool), np.int32(0))
    with served.in_mesh():
        past.keep_prefixes(earlier)
        _prefill(past, earlier, lengths + min(steps, _STEPS_RESERVED))

    while (done := int(rows.step)) < steps and not rows.has_ended.all():
        count = min(1 if on_token else _STEPS_PER_CALL, steps - done)
        before, cache._past = rows, None
        with served.in_mesh():
            past.make_room(rows.position + count)
            past.pools, *results = _decode(
                *served.whole, past.pools, rows, past.table(), sampling, count
            )
        rows, tokens = jax.device_get(results)
        if (rows.last < 0).any():
            raise FloatingPointError(
                f"The logits for new token {rows.step - 1} of prompt {rows.last.argmin()} are NaN "
                "or infinite. Check that the model's weights are finite, and that its activations "
                "fit their dtype. A model that rounds its inputs keeps keys and values in float16, "
                "so if those pass 65504, use activation_bits=None or input_quantizer=None."
            )
        new[done : rows.step] = tokens[: rows.step - done]
        taken = zip(past.tokens, np.vstack([before.last, tokens]).T, rows.position, strict=True)
        past.tokens = [np.append(old, own[: end - len(old)]) for old, own, end in taken]
        cache._past = past
        if on_token:
            on_token(np.array(rows.last[of_prompts]))
    new[rows.step :] = rows.last
    return jax.device_put(new.T[of_prompts])


def _prefill(past: Past, rows: list[np.ndarray], room: np.ndarray) -> None:
    """Adds what the cache lacks of each row."""
    is_first, served = not past.pools, past.served
    past.make_room(room)
    require_concrete(past.pools)
    table = past.table()
    pieces = [
        (index, first, row[first : first + _PIECE_TOKENS])
        for index, (row, known) in enumerate(zip(rows, past.tokens, strict=True))
        for first in range(len(known), len(row), _PIECE_TOKENS)
    ]

    def run(some: list[Any], size: int, blocks: Any) -> None:
        tokens = np.zeros((size, _PIECE_TOKENS), np.int32)
        own, first, count = np.zeros((3, size), np.int32)
        for i, (row, position, piece) in enumerate(some):
            own[i], first[i], count[i], tokens[i, : len(piece)] = row, position, len(piece), piece
        x, place = _embedded(*served.whole, tokens, Pieces(first, count, table[own]))
        for index in blocks:
            is_last = index + 1 == len(served.blocks)
            x, past.pools[index] = _run_block(
                *served.blocks[index], x, place, past.pools[index], is_last
            )

    if is_first and past.is_kept:  # so that no later turn has to compile
        kinds = {block.rebuild: index for index, block in enumerate(served.blocks[:-1])}
        for size in (1, _MOST_PIECES):
            run([], size, [*kinds.values(), len(served.blocks) - 1])
    while pieces:
        size = _MOST_PIECES if len(pieces) >= _MOST_PIECES - 1 else 1
        run(pieces[:size], size, range(len(served.blocks)))
        del pieces[:size]
    past.tokens = [row.copy() for row in rows]


@functools.partial(jax.jit, static_argnums=0)
def _embedded(
    rebuild: Any, weights: Any, tokens: jax.Array, pieces: Pieces
) -> tuple[jax.Array, Place]:
    model, positions = rebuild(weights), pieces.first[:, None] + jnp.arange(tokens.shape[1])[None]
    return model._embedded(tokens), Place.of(model.config, positions, pieces)


@functools.partial(jax.jit, static_argnums=(0, 5), donate_argnames="pool")
def _run_block(
    rebuild: Any, weights: Any, x: jax.Array, place: Place, pool: Pages, is_last: bool = False
) -> tuple[Any, Pages]:
    """Runs one block. For a prompt the last block's result is dropped, so XLA skips most of it."""
    y, pool = rebuild(weights)(x, place, pool)
    return None if is_last else y, pool


@functools.partial(jax.jit, static_argnums=0, donate_argnames="pools")
def _decode(
    rebuild: Any,
    weights: Any,
    pools: list[Pages],
    rows: _Rows,
    table: jax.Array,
    sampling: Sampling,
    count: jax.Array,
) -> tuple[list[Pages], _Rows, jax.Array]:
    """Takes `count` steps, or fewer if all rows end or one fails. The tokens are [steps, batch]."""
    first, model = rows.step, rebuild(weights)
    blocks = [Flat.of(block) for block in model.blocks]

    def goes_on(state: Any) -> jax.Array:
        _, rows, _ = state
        return (rows.step < first + count) & ~rows.has_ended.all() & (rows.last >= 0).all()

    def step(state: Any) -> Any:
        pools, rows, tokens = state
        pieces = Pieces(rows.position, (~rows.has_ended).astype(np.int32), table)
        pools = list(pools)
        x, place = _embedded(rebuild, weights, rows.last[:, None], pieces)
        for index, block in enumerate(blocks):
            x, pools[index] = _run_block(*block, x, place, pools[index])
        chosen = sampling.choose(model._logits(x)[:, 0], rows.step)
        last = jnp.where(rows.has_ended, rows.last, chosen)
        tokens = tokens.at[rows.step - first].set(last)
        rows = _Rows(last, rows.position + pieces.count, sampling.is_end[last], rows.step + 1)
        return pools, rows, tokens

    tokens = jnp.zeros((_STEPS_PER_CALL, len(table)), jnp.int32)
    return lax.while_loop(goes_on, step, (pools, rows, tokens))

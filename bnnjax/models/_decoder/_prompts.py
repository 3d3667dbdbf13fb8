"""Checks tokens as users bring them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs, _scales

MOST_TOKENS = 2**20  # in a row, its prompt included


class Prompts(NamedTuple):
    rows: list[np.ndarray]
    is_batch: bool

    @classmethod
    def of(cls, tokens: Any, vocabulary: int) -> "Prompts":
        require_concrete(tokens)
        if isinstance(tokens, list | tuple) and tokens and all(map(_inputs.is_sequence, tokens)):
            rows, is_batch = [np.asarray(checked_tokens(row, vocabulary)) for row in tokens], True
            if wrong := [row.shape for row in rows if row.ndim != 1]:
                raise ValueError(f"Each prompt in tokens must have one axis, got {wrong[0]}.")
        else:
            array = np.asarray(checked_tokens(tokens, vocabulary))
            rows, is_batch = list(np.atleast_2d(array)), array.ndim == 2
        return cls(rows, is_batch)

    def checked_steps(self, steps: Any, context: Any) -> int:
        length, steps = max(map(len, self.rows)), _inputs.as_int(steps, "steps", minimum=0)
        if length + steps > MOST_TOKENS:
            raise ValueError(
                f"A prompt and its steps may have {MOST_TOKENS} tokens together, got {length} "
                f"tokens and steps={steps}."
            )
        if context is not None and length + steps > _inputs.as_int(context, "context", minimum=1):
            raise ValueError(
                f"A prompt of {length} tokens and steps={steps} exceed the context of {context} "
                f"tokens. Shorten them, or pass context={length + steps} to go beyond what the "
                "model was trained for."
            )
        return steps


def require_concrete(arrays: Any) -> None:
    if any(map(_inputs.is_traced, jax.tree.leaves(arrays))):
        raise TypeError(
            "generate needs to see its tokens, but it is being traced. It compiles what it needs "
            "by itself, so call it outside jit and vmap."
        )


def checked_tokens(tokens: Any, vocabulary: int) -> jax.Array | np.ndarray:
    if isinstance(tokens[0] if isinstance(tokens, list | tuple) and tokens else tokens, str):
        raise TypeError(
            "tokens must be integers, got a str: pass it through the model's tokenizer."
        )
    array = _inputs.as_array(tokens, "tokens")
    if array.ndim not in (1, 2) or 0 in array.shape:
        raise ValueError(
            f"tokens must be [batch, length] or [length], and not empty, got shape {array.shape}."
        )
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"tokens must be integers, got {array.dtype}.")
    if _scales.is_visible(array):
        lowest, highest = int(np.asarray(array).min()), int(np.asarray(array).max())
        if lowest < 0 or highest >= vocabulary:
            raise ValueError(
                f"tokens must be from 0 to {vocabulary - 1}, got values from {lowest} to "
                f"{highest}. Are they from this model's tokenizer?"
            )
    return array.astype(np.int32)

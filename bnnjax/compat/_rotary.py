"""The ways in which checkpoints stretch rotary positions over a longer context.

Both leave the pairs that turn often within the first context as they are, slow the others down by
`factor`, and blend those in between. They return fields of `DecoderConfig`.
"""

import math
from typing import Any

import numpy as np

YARN_TURNS = {"beta_fast": (32,), "beta_slow": (1,)}  # the only bounds of the blend that are known


def llama3(
    base: float, head_size: int, context: float, factor: float, few: float, many: float
) -> dict[str, Any]:
    if few > many:
        raise ValueError(f"its low_freq_factor, {few}, exceeds its high_freq_factor, {many}.")
    turns = context * base ** (-np.arange(0, head_size, 2) / head_size) / math.tau
    return _slowed(np.interp(turns, [few, many], [0, 1]), factor)


def yarn(base: float, head_size: int, context: float, factor: float) -> dict[str, Any]:
    """YaRN (Peng et al., 2023) blends by a pair's index, and sharpens the attention."""
    if base <= 1 or factor < 1:
        raise ValueError(f"yarn needs a base above 1 and a factor from 1, got {base} and {factor}.")
    fast, slow = (
        head_size / 2 * math.log(context / math.tau / turns, base)
        for (turns,) in YARN_TURNS.values()
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_size - 1)
    kept = 1 - np.clip((np.arange(head_size // 2) - first) / max(last - first, 1e-3), 0, 1)
    return _slowed(kept, factor) | {"rope_gain": 1 + math.log(factor) / 10}


def _slowed(kept: np.ndarray, factor: float) -> dict[str, Any]:
    return {"rope_divisors": (1 / (kept + (1 - kept) / factor)).tolist()}

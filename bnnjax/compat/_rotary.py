"""RoPE scaling: how checkpoints extend rotary positions to a longer context."""

import math
from typing import Any

import numpy as np


class Rotary:
    """Each method slows some pairs of features down by `factor`.

    Llama 3 and YaRN keep the pairs that turn often within the `original` context, slow the rest,
    and blend in between.
    """

    def __init__(self, base: float, head_size: int, context: int | None) -> None:
        self._base, self._head_size, self._context = base, head_size, context
        self._divisors, self.gain = np.ones(head_size // 2), 1.0

    def divide(self, divisors: np.ndarray) -> None:
        self._divisors *= divisors

    def linear(self, factor: float) -> None:
        self._slow_down(0, factor, self._context or 0)

    def llama3(self, original: float, factor: float, few: float, many: float) -> None:
        if few > many:
            raise ValueError(f"its low_freq_factor, {few}, exceeds its high_freq_factor, {many}.")
        speeds = self._base ** (-np.arange(0, self._head_size, 2) / self._head_size)
        self._slow_down(
            np.interp(original * speeds / math.tau, [few, many], [0, 1]), factor, original
        )

    def yarn(
        self,
        original: float,
        factor: float,
        turns: tuple[float, float] = (32, 1),
        rounds: bool = True,
    ) -> None:
        """YaRN (Peng et al., 2023) blends by a pair's index, and sharpens the attention."""
        base, size = self._base, self._head_size
        if base <= 1 or factor < 1:
            raise ValueError(
                f"yarn needs a base above 1 and a factor from 1, got {base} and {factor}."
            )
        fast, slow = (size / 2 * math.log(original / math.tau / count, base) for count in turns)
        if rounds:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, size - 1)
        kept = 1 - np.clip((np.arange(size // 2) - fast) / max(slow - fast, 1e-3), 0, 1)
        self._slow_down(kept, factor, original)
        self.gain *= 1 + math.log(factor) / 10

    def fields(self) -> dict[str, Any]:
        """The rotary fields of `DecoderConfig`, and its context."""
        divisors = None if (self._divisors == 1).all() else self._divisors.tolist()
        rope = {"rope_base": self._base, "rope_divisors": divisors, "rope_gain": self.gain}
        return rope | {"context": self._context}

    def _slow_down(self, kept: Any, factor: float, original: float) -> None:
        self.divide(1 / (kept + (1 - kept) / factor))
        if self._context:  # a checkpoint may state the original context, or the extended one
            self._context = max(self._context, int(min(original * factor, 2**24)))

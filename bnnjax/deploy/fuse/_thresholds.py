"""Turns a chain into a threshold per channel, by running it on the sums that could occur.

A closed form for BatchNorm would be shorter, but it disagrees with the rounding of the real thing.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax.deploy.fuse._chains import Chain
from bnnjax.deploy.fuse._constants import digest, on_host
from bnnjax.deploy.fuse._graph import Value

# The most sums, over all channels, that are tried one by one.
_MOST_TRIALS = 2**26
# Float sums are searched up to this magnitude, which leaves the chain room before it overflows.
_LARGEST_FLOAT_SUM = np.float32(2.0**64)


class Thresholds(NamedTuple):
    """Before any pooling, a code counts the tests `(sums >= threshold) != flip` that hold."""

    threshold: np.ndarray  # [tests, channels]; a sign has one test
    flip: np.ndarray
    falling: list[np.ndarray]  # for each pool, the channels in which a larger value means less


# A cache of thresholds, keyed on all that they depend on.
Known = dict[Hashable, Thresholds | None]


def find_thresholds(chains: Sequence[Chain], known: Known) -> list[Thresholds | None]:
    """None for a chain in which some channel's sign changes twice, or might."""
    keys = [_key(chain) for chain in chains]
    by_formula: dict[Hashable, dict[Hashable, Chain]] = collections.defaultdict(dict)
    for key, chain in zip(keys, chains, strict=True):
        if key not in known:
            by_formula[chain.formula][key] = chain
    for alike in by_formula.values():
        known.update(zip(alike, _search(list(alike.values())), strict=True))
    return [known[key] for key in keys]


def _key(chain: Chain) -> Hashable:
    constants = tuple(digest(on_host(value)) for value in chain.constants)
    return chain.formula, chain.channels, _top_rank(chain), constants


def _top_rank(chain: Chain) -> int:
    """The rank of the largest sum. An integer's rank is itself, and a float's is its bits."""
    return int(_LARGEST_FLOAT_SUM.view(np.int32)) if chain.has_float_sums else chain.largest_sum


def _search(chains: list[Chain]) -> list[Thresholds | None]:
    """The thresholds of chains that have the same formula."""
    found: list[Thresholds | None] = [None] * len(chains)
    if chains[0].is_monotone:
        found = _Trial(chains).bisect()
    if chains[0].has_float_sums:
        return found
    # The rest are tried on every sum, as many at a time as the limit allows.
    left = sorted((i for i, one in enumerate(found) if not one), key=lambda i: _top_rank(chains[i]))
    while left:
        channels = np.cumsum([chains[i].channels for i in left]) * (2 ** chains[0].bits - 1)
        trials = channels * [2.0 * _top_rank(chains[i]) + 1 for i in left]
        count = int((trials <= _MOST_TRIALS).sum())
        if batch := left[:count]:
            for i, one in zip(batch, _Trial([chains[i] for i in batch]).try_all(), strict=True):
                found[i] = one
        left = left[max(count, 1) :]
    return found


class _Trial:
    """Evaluates chains with one formula in one program, with their channels concatenated.

    A code of n bits takes 2**n - 1 thresholds, so its chain's channels are repeated that often.
    """

    def __init__(self, chains: list[Chain]) -> None:
        first, self._tests = chains[0], 2 ** chains[0].bits - 1
        self._ends = np.cumsum([chain.channels * self._tests for chain in chains])
        chains = [chain for chain in chains for _ in range(self._tests)]
        widths = [chain.channels for chain in chains]
        levels = np.repeat(np.arange(len(chains), dtype=np.uint32) % self._tests, widths)[None]
        self._is_float = first.has_float_sums
        self._top = np.repeat([_top_rank(chain) for chain in chains], widths)
        each_constant = zip(*(chain.constants for chain in chains), strict=True)
        constants = [_concatenated(values, widths) for values in each_constant]

        @jax.jit  # jitted and eager chains round ties differently
        def run(sums: jax.Array) -> Any:
            values = first.evaluate(sums, constants)
            finite = jnp.stack([jnp.isfinite(value).all(0) for value in values.values()]).all(0)
            pooled = [values[pool.inputs[0]] for pool in first.pools]
            return first.levels(values).astype(np.uint32) > levels, pooled, finite

        self._run = run

    def try_all(self) -> list[Thresholds | None]:
        most, top = self._top.max(), self._top.astype(np.int32)
        ranks = np.arange(-most, most + 1, dtype=np.int32)[:, None]
        signs, pooled, _ = self._at(ranks.clip(-top, top))
        changes_once = np.count_nonzero(signs[1:] != signs[:-1], axis=0) <= 1
        return self._thresholds((signs == signs[-1]).argmax(0) - most, signs, pooled, changes_once)

    def bisect(self) -> list[Thresholds | None]:
        low, high = -self._top, self._top
        signs, pooled, finite = self._at(np.stack([low, high]))
        for _ in range(int(2 * self._top.max()).bit_length()):
            middle = (low + high + 1) // 2
            # Two rows, as above, so that nothing is compiled again.
            is_above = self._at(np.stack([middle, middle]))[0][0] == signs[-1]
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        ranks = np.where(signs[0] == signs[-1], -self._top, high)
        # NaN, from infinity times zero, has no place in the order.
        return self._thresholds(ranks, signs, pooled, finite)

    def _at(self, ranks: np.ndarray) -> Any:
        """For ranks [R, channels]: the signs, each pool's operand, and where all is finite."""
        return jax.device_get(self._run(self._sums(ranks)))

    def _sums(self, ranks: np.ndarray) -> np.ndarray:
        if not self._is_float:
            return ranks.astype(np.int32, copy=False)
        magnitude = abs(ranks).astype(np.int32).view(np.float32)
        return np.where(ranks < 0, -magnitude, magnitude)

    def _thresholds(
        self, ranks: np.ndarray, signs: np.ndarray, pooled: list[np.ndarray], valid: np.ndarray
    ) -> list[Thresholds | None]:
        """`ranks` gives the sum at which each sign changes, in the channels that are `valid`."""
        directions = [
            (_are_below(values, ~signs, signs), _are_below(values, signs, ~signs))
            for values in (values.astype(np.float64) for values in pooled)
        ]
        threshold = self._sums(ranks)
        if self._is_float:
            tiny = np.finfo(np.float32).tiny  # XLA would take a denormal threshold for zero
            threshold = np.where((threshold > 0) & (threshold < tiny), tiny, threshold)
            threshold = np.where(signs[0] == signs[-1], np.float32(-np.inf), threshold)

        def of_chain(start: int, end: int) -> Thresholds | None:
            def own(columns: np.ndarray) -> np.ndarray:
                return columns[start:end].reshape(self._tests, -1)

            # A pool serves all the tests of a channel, so all must rise with it or all fall.
            agreed = [(own(rises).all(0), own(falls).all(0)) for rises, falls in directions]
            if not own(valid).all() or not all((rises | falls).all() for rises, falls in agreed):
                return None
            return Thresholds(own(threshold), own(~signs[-1]), [~rises for rises, _ in agreed])

        return list(map(of_chain, (0, *self._ends), self._ends))


def _concatenated(values: Sequence[Value], widths: Sequence[int]) -> np.ndarray:
    """One entry per channel. A scalar that all share stays one, so that XLA rounds it alike."""
    arrays = [on_host(value).reshape(-1) for value in values]
    if all(array.size == 1 and array.tobytes() == arrays[0].tobytes() for array in arrays):
        return arrays[0]
    return np.concatenate(list(map(np.broadcast_to, arrays, widths)))


def _are_below(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """For each channel, whether all the `lower` values lie below all the `upper` ones."""
    return values.max(0, where=lower, initial=-np.inf) < values.min(0, where=upper, initial=np.inf)

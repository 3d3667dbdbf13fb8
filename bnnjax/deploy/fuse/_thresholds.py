"""Turns a chain into a threshold per channel, by running it on the sums that could occur.

A closed form for BatchNorm would be shorter, but it disagrees with the rounding of the real thing.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import is_nonnegative
from bnnjax.deploy.fuse._chains import Chain
from bnnjax.deploy.fuse._constants import digest, on_host
from bnnjax.deploy.fuse._graph import Value

# The most sums, over all channels, that are tried one by one.
_MOST_TRIALS = 2**26
# Float sums are searched up to this magnitude, which leaves the chain room before it overflows.
_FLOAT_REACH = np.float32(2.0**64)


class Thresholds(NamedTuple):
    """Before any pooling, a sign is +1 where `(sums >= threshold) != flip`. All are [channels]."""

    threshold: np.ndarray
    flip: np.ndarray
    falling: list[np.ndarray]  # for each pool, the channels in which a larger value means -1


# What has been found, by all that it depends on.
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
    return chain.formula, chain.channels, _reach(chain), constants


def _reach(chain: Chain) -> int:
    """The rank of the largest sum: its place in the order of all sums, counting from zero."""
    if (code := chain.problem.lhs_code) and not chain.has_float_sums:
        return chain.problem.terms * code.magnitude * chain.problem.rhs.magnitude
    return int(_FLOAT_REACH.view(np.int32))


def _search(chains: list[Chain]) -> list[Thresholds | None]:
    """For chains with one formula."""
    found: list[Thresholds | None] = [None] * len(chains)
    if chains[0].is_monotone:
        found = _Trial(chains).bisect()
    if chains[0].has_float_sums:
        return found
    # The rest are tried on every sum, as many at a time as the limit allows.
    left = sorted((i for i, one in enumerate(found) if not one), key=lambda i: _reach(chains[i]))
    while left:
        channels = np.cumsum([chains[i].channels for i in left])
        trials = channels * [2.0 * _reach(chains[i]) + 1 for i in left]
        count = int((trials <= _MOST_TRIALS).sum())
        if batch := left[:count]:
            for i, one in zip(batch, _Trial([chains[i] for i in batch]).try_all(), strict=True):
                found[i] = one
        left = left[max(count, 1) :]
    return found


class _Trial:
    """Chains with one formula, side by side as the channels of one, so that they compile once."""

    def __init__(self, chains: list[Chain]) -> None:
        first, widths = chains[0], [chain.channels for chain in chains]
        self._is_float = first.has_float_sums
        self._ends = np.cumsum(widths)
        self._reach = np.repeat([_reach(chain) for chain in chains], widths)
        each_constant = zip(*(chain.constants for chain in chains), strict=True)
        constants = [_side_by_side(values, widths) for values in each_constant]

        @jax.jit  # jitted and eager chains round ties differently
        def run(sums: jax.Array) -> Any:
            values = first.evaluate(sums, constants)
            finite = jnp.stack([jnp.isfinite(value).all(0) for value in values.values()]).all(0)
            pooled = [values[pool.inputs[0]] for pool in first.pools]
            return is_nonnegative(values[first.signed]), pooled, finite

        self._run = run

    def try_all(self) -> list[Thresholds | None]:
        most, reach = self._reach.max(), self._reach.astype(np.int32)
        ranks = np.arange(-most, most + 1, dtype=np.int32)[:, None]
        signs, pooled, _ = self._at(ranks.clip(-reach, reach))
        changes_once = np.count_nonzero(signs[1:] != signs[:-1], axis=0) <= 1
        return self._thresholds((signs == signs[-1]).argmax(0) - most, signs, pooled, changes_once)

    def bisect(self) -> list[Thresholds | None]:
        low, high = -self._reach, self._reach
        signs, pooled, finite = self._at(np.stack([low, high]))
        for _ in range(int(2 * self._reach.max()).bit_length()):
            middle = (low + high + 1) // 2
            # Two rows, as above, so that nothing is compiled again.
            is_above = self._at(np.stack([middle, middle]))[0][0] == signs[-1]
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        ranks = np.where(signs[0] == signs[-1], -self._reach, high)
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
        self, ranks: np.ndarray, signs: np.ndarray, pooled: list[np.ndarray], holds: np.ndarray
    ) -> list[Thresholds | None]:
        """Where a channel `holds`, `ranks` places its first sum that has the last one's sign."""
        falling = []
        for values in (values.astype(np.float64) for values in pooled):
            rises, falls = _splits(values, ~signs, signs), _splits(values, signs, ~signs)
            holds = holds & (rises | falls)
            falling.append(~rises)
        threshold = self._sums(ranks)
        if self._is_float:
            tiny = np.finfo(np.float32).tiny  # XLA would take a denormal threshold for zero
            threshold = np.where((threshold > 0) & (threshold < tiny), tiny, threshold)
            threshold = np.where(signs[0] == signs[-1], np.float32(-np.inf), threshold)
        owns = map(slice, (0, *self._ends), self._ends)
        return [
            Thresholds(threshold[own], ~signs[-1, own], [pool[own] for pool in falling])
            if holds[own].all()
            else None
            for own in owns
        ]


def _side_by_side(values: Sequence[Value], widths: Sequence[int]) -> np.ndarray:
    """A number that all the chains share stays one number, as XLA sees it in the model."""
    arrays = [on_host(value).reshape(-1) for value in values]
    if all(array.size == 1 and array.tobytes() == arrays[0].tobytes() for array in arrays):
        return arrays[0]
    return np.concatenate(list(map(np.broadcast_to, arrays, widths)))


def _splits(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """For each channel, whether all the `lower` values lie below all the `upper` ones."""
    return values.max(0, where=lower, initial=-np.inf) < values.min(0, where=upper, initial=np.inf)

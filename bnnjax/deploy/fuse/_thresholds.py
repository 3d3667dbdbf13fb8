"""Turns a chain into a threshold per channel, by running it on the sums that could occur.

A closed form for BatchNorm would be shorter, but it disagrees with the rounding of the real thing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import is_nonnegative
from bnnjax.deploy.fuse._chains import Chain

# The most sums, over all channels, that are tried one by one.
_MOST_TRIALS = 2**26
# Float sums are searched up to this magnitude, which leaves the chain room before it overflows.
_FLOAT_REACH = np.float32(2.0**64)


class Thresholds(NamedTuple):
    """Before any pooling, a sign is +1 where `(sums >= threshold) != flip`. All are [channels]."""

    threshold: np.ndarray
    flip: np.ndarray
    falling: list[np.ndarray]  # for each pool, the channels in which a larger value means -1


def find_thresholds(chain: Chain) -> Thresholds | None:
    """None if some channel's sign changes twice, or if that cannot be ruled out."""
    if code := chain.problem.lhs_code:
        reach = chain.problem.terms * code.magnitude * chain.problem.rhs.magnitude
    else:
        reach = int(_FLOAT_REACH.view(np.int32))
    if chain.is_monotone and (found := _by_bisection(chain, reach)):
        return found
    if code and (2 * reach + 1) * chain.channels <= _MOST_TRIALS:
        return _by_trying_all(chain, reach)
    return None


def _trial(chain: Chain) -> Callable[[np.ndarray], Any]:
    """Maps ranks [R, 1 or channels] to the signs, each pool's operand, and if all was finite."""

    @jax.jit  # jitted and eager chains round ties differently
    def run(sums: jax.Array) -> Any:
        values = chain.evaluate(jnp.broadcast_to(sums, (len(sums), chain.channels)))
        signs = is_nonnegative(values[chain.binarize.inputs[0]])
        finite = jnp.stack([jnp.isfinite(value).all() for value in values.values()]).all()
        return signs, [values[pool.inputs[0]] for pool in chain.pools], finite

    return lambda ranks: jax.device_get(run(_sums(chain, ranks)))


def _sums(chain: Chain, ranks: np.ndarray) -> np.ndarray:
    """The sums with these places in the order of all possible ones, counting from zero."""
    if chain.problem.lhs_code:
        return ranks.astype(np.int32)
    magnitude = abs(ranks).astype(np.int32).view(np.float32)
    return np.where(ranks < 0, -magnitude, magnitude)


def _by_trying_all(chain: Chain, reach: int) -> Thresholds | None:
    signs, pooled, _ = _trial(chain)(np.arange(-reach, reach + 1)[:, None])
    if (np.count_nonzero(signs[1:] != signs[:-1], axis=0) > 1).any():
        return None
    return _thresholds(chain, (signs == signs[-1]).argmax(0) - reach, signs, pooled)


def _by_bisection(chain: Chain, reach: int) -> Thresholds | None:
    trial = _trial(chain)
    low, high = ends = np.array([[-reach], [reach]]).repeat(chain.channels, axis=1)
    signs, pooled, finite = trial(ends)
    if not finite:  # NaN, from infinity times zero, has no place in the order
        return None
    for _ in range((2 * reach).bit_length()):
        middle = (low + high + 1) // 2
        is_above = trial(np.stack([middle, middle]))[0][0] == signs[-1]  # one shape, one compile
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return _thresholds(chain, np.where(signs[0] == signs[-1], -reach, high), signs, pooled)


def _thresholds(
    chain: Chain, ranks: np.ndarray, signs: np.ndarray, pooled: list[np.ndarray]
) -> Thresholds | None:
    """`ranks` places the first sum that has the last one's sign; the rest are trials in order."""
    falling = []
    for values in (values.astype(np.float64) for values in pooled):
        rises, falls = _splits(values, ~signs, signs), _splits(values, signs, ~signs)
        if not (rises | falls).all():
            return None
        falling.append(~rises)
    threshold = _sums(chain, ranks)
    if not chain.problem.lhs_code:
        tiny = np.finfo(np.float32).tiny  # XLA would take a denormal threshold for zero
        threshold = np.where((threshold > 0) & (threshold < tiny), tiny, threshold)
        threshold = np.where(signs[0] == signs[-1], np.float32(-np.inf), threshold)
    return Thresholds(threshold, ~signs[-1], falling)


def _splits(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """For each channel, whether all the `lower` values lie below all the `upper` ones."""
    return values.max(0, where=lower, initial=-np.inf) < values.min(0, where=upper, initial=np.inf)

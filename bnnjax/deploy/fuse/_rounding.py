"""Finds steps for an epilogue that round exactly as XLA rounds the operations they replace.

One last bit can flip a sign, and a deep binary network then gives other logits. XLA may merge
neighbouring constants, and may fuse a multiplication with the next addition. What it does depends
on its version and its flags, so each way is tried against it on random sums.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._code import BINARY
from bnnjax._core._epilogue import Step
from bnnjax._core._problem import Matmul
from bnnjax._core._stages import Stage
from bnnjax._dispatch import _primitives
from bnnjax.deploy.fuse import _steps
from bnnjax.deploy.fuse._constants import digest
from bnnjax.deploy.fuse._graph import Value
from bnnjax.deploy.fuse._tails import Steps, Tail, epilogue_of
from bnnjax.deploy.fuse._thresholds import side_by_side

_TRIAL_VALUES = 2**16
_NEUTRAL = {Step.ADD: 0, Step.MULTIPLY: 1}

Way = tuple[bool, bool]  # whether multiplications are fused, and whether constants are merged
# What has been found, by all that it depends on.
Known = dict[Hashable, Way | None]


def round_alike(tails: Sequence[Tail], known: Known) -> list[Steps | None]:
    """None for a tail that no way matches."""
    keys = [_key(tail) for tail in tails]
    by_formula: dict[Hashable, dict[Hashable, Tail]] = collections.defaultdict(dict)
    for key, tail in zip(keys, tails, strict=True):
        if key not in known:
            by_formula[key[0]][key] = tail
    for alike in by_formula.values():
        known.update(dict.fromkeys(alike, _matching_way(list(alike.values()))))
    ways = (known[key] for key in keys)
    return [
        way and rounded(tail.scale, tail.steps, way) for tail, way in zip(tails, ways, strict=True)
    ]


def rounded(scale: list[np.ndarray], steps: Steps, way: Way) -> Steps:
    fuses, merges = way
    done: Steps = []
    for step, vectors in steps:
        last, earlier = done[-1] if done else (None, [])
        if _is_neutral(step, vectors):
            continue
        if merges and step == last and step in _NEUTRAL:
            done[-1] = step, [(np.add if step == Step.ADD else np.multiply)(*earlier, *vectors)]
        else:
            done.append((step, vectors))
    steps, done = done, []
    for step, vectors in steps:
        if (
            fuses
            and done
            and done[-1][0] == Step.MULTIPLY
            and step in (Step.ADD, Step.ADD_RESIDUAL)
        ):
            fused = Step.MULTIPLY_ADD if vectors else Step.MULTIPLY_ADD_RESIDUAL
            done[-1] = fused, done[-1][1] + vectors
        else:
            done.append((step, vectors))
    scales = scale and not all(map(_is_neutral, (Step.MULTIPLY, Step.ADD), (scale[:1], scale[1:])))
    return [(Step.MULTIPLY_ADD, scale), *done] if scales else done


def _is_neutral(step: Step, vectors: list[np.ndarray]) -> bool:
    return step in _NEUTRAL and bool((vectors[0] == _NEUTRAL[step]).all())


def _constants(tail: Tail) -> dict[Value, Value]:
    """The operands of the tail's nodes that are constant, and the constant behind each."""
    read = (value for node in tail.nodes for value in node.inputs)
    return {value: found for value in read if (found := _steps.per_channel(value, tail.channels))}


def _key(tail: Tail) -> tuple[Hashable, ...]:
    """Its first entry is equal for tails that differ only in their shapes and their constants."""
    results = (node.outputs[0] for node in (tail.product, *tail.nodes))
    place = {value: i for i, value in enumerate((*_constants(tail), *results))}
    nodes = tuple((node.name, *map(place.get, node.inputs)) for node in tail.nodes)
    formula = nodes, tuple(_is_neutral(*step) for step in tail.steps)
    return formula, *(digest(vector) for _, vectors in tail.steps for vector in vectors)


def _matching_way(tails: list[Tail]) -> Way | None:
    """For tails with one formula, side by side as the channels of one."""
    first, widths = tails[0], [tail.channels for tail in tails]
    channels, rng = sum(widths), np.random.default_rng(0)
    rows = max(_TRIAL_VALUES // channels, 8)
    # As the depth is 1 and the weights are +1, a row's sums are its activation.
    factors = {
        "lhs": (rng.normal(size=(rows, 1)) * 10 ** rng.uniform(-1, 3, (rows, 1))).astype("f4"),
        "rhs": np.ones((1, channels), np.uint32),
        "residual": rng.normal(size=(rows, channels)).astype(np.float32),
    }
    each_constant = zip(*(_constants(tail).values() for tail in tails), strict=True)
    constants = [side_by_side(values, widths) for values in each_constant]

    def kernel(stage: Stage, operands: dict[str, np.ndarray]) -> jax.Array:
        problem = Matmul(lhs=np.dtype(np.float32), rhs=BINARY, depth=1, stage=stage)
        return _primitives.bind(problem, None, factors | operands)[0]

    @jax.jit
    def as_written(sums: jax.Array, residual: jax.Array) -> jax.Array:
        known: dict[Any, jax.Array] = {first.product.outputs[0]: sums, first.residual: residual}
        for value, constant in zip(_constants(first), constants, strict=True):
            known[value] = jnp.broadcast_to(constant.reshape(1, -1), sums.shape)
        _steps.run(first.nodes, known)
        return known[first.result]

    expected = as_written(np.repeat(factors["lhs"], channels, 1), factors["residual"])
    steps = [
        (own[0][0], [np.concatenate(rows) for rows in zip(*(v for _, v in own), strict=True)])
        for own in zip(*(tail.steps for tail in tails), strict=True)
    ]
    for way in itertools.product((True, False), (True, False)):
        stage, vectors = epilogue_of(rounded([], steps, way))
        if np.array_equal(kernel(stage, {"vectors": vectors}), expected, equal_nan=True):
            return way
    return None

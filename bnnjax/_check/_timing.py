"""Times the kernels beside "xla", at one realistic shape for each kind of work."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bnnjax._check._cases import INT4, TERNARY, Case, Comparison
from bnnjax._core._work import Work

_SHAPES = {"matvec": (1, 4096, 4096), "matmul": (1024, 4096, 4096), "conv": (64, 14, 14, 256, 256)}
_FACTORS: dict[str, dict[str, Any]] = {
    "bits": {"stage": "bits"},
    "bytes": {"lhs": "int8", "rhs": TERNARY, "stage": "floats"},
    "floats": {"lhs": "bfloat16", "rhs": TERNARY},
    "blocks": {"lhs": "int8", "rhs": INT4, "block_size": 32},
}
# A kernel can take less time than a call from Python does, so one call runs several layers.
_LAYERS = 8
# A model's weights come from memory. So the layers have copies, which together overflow any cache.
_COPIED_BYTES = 128e6
_MOST_CALLS, _TURNS = 8, 5


def case_for(work: Work) -> Case:
    return Case(_SHAPES[work.op], **_FACTORS[work.factors])


def seconds(work: Work, kernels: list[str]) -> dict[str, float]:
    """Each kernel's time for one product. Leaves out kernels that differ from NumPy here."""
    comparison = Comparison(case_for(work))
    operands = jax.device_put(comparison.operands)
    size = _LAYERS * sum(leaf.nbytes for leaf in jax.tree.leaves(operands))
    calls = [
        [jax.tree.map(jnp.copy, operands) for _ in range(_LAYERS)]
        for _ in range(min(math.ceil(_COPIED_BYTES / size), _MOST_CALLS))
    ]

    def layers(kernel: str, inputs: list[Any]) -> list[jax.Array]:
        return [comparison.product(*own, kernel) for own in inputs]

    def turn(function: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready([function(inputs) for inputs in calls])
        return (time.perf_counter() - start) / (len(calls) * _LAYERS)

    right = filter(comparison.agrees, kernels)
    functions = {kernel: jax.jit(functools.partial(layers, kernel)) for kernel in right}
    turns = [{name: turn(own) for name, own in functions.items()} for _ in range(_TURNS)]
    return {name: min(each[name] for each in turns) for name in functions}

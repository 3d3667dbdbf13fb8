"""Computes, while tracing, everything that depends only on a model's weights."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from bnnjax.deploy.fuse._graph import Graph, Node, Value, needed

T = TypeVar("T")

# These change where a value lies on a mesh, and not what it is.
PLACEMENTS = frozenset({"pvary", "reshard", "sharding_constraint", "device_put"})


def outside_tracing(function: Callable[[], T]) -> T:
    """Calls `function` as if no transform or mesh were active. JAX keeps those per thread."""
    x64 = jax.config.read("jax_enable_x64")

    def call() -> T:
        with jax.enable_x64(x64):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def on_host(value: Value) -> np.ndarray:
    return np.asarray(value.constant, value.aval.dtype)


def fold_constants(graph: Graph) -> None:
    """Replaces each value that is computed from constants alone with its result."""
    fixed: set[Value] = set()  # computed from constants alone
    repeated: set[Value] = set()  # of those, the broadcasts: cheaper to redo than to read

    def is_fixed(value: Value) -> bool:
        return value in fixed or (value.constant is not None and _is_plain(value))

    for node in graph.nodes:
        if _can_run_ahead(node) and all(map(is_fixed, node.inputs)):
            fixed.update(node.outputs)
            sources = [value for value in node.inputs if value not in repeated]
            largest = max((math.prod(value.shape) for value in sources), default=0)
            if node.name == "broadcast_in_dim" or len(sources) < len(node.inputs):
                repeated.update(v for v in node.outputs if math.prod(v.shape) > largest)

    kept = fixed - repeated
    results = [
        value
        for value, users in graph.users().items()
        if value in kept
        and any(user is None or not kept.issuperset(user.outputs) for user in users)
    ]

    def compute() -> list[Any]:
        known: dict[Value, Any] = {}
        for node in needed(graph.nodes, results):
            operands = [known[v] if v.constant is None else on_host(v) for v in node.inputs]
            known.update(zip(node.outputs, node.run_unsharded(*operands), strict=True))
        return [known[value] for value in results]

    if results:
        # Under jit, so that it rounds as the jitted model does.
        arrays = outside_tracing(lambda: jax.device_get(jax.jit(compute)()))
        for value, array in zip(results, arrays, strict=True):
            value.node, value.constant = None, array
        graph.prune()


def _can_run_ahead(node: Node) -> bool:
    if node.equation.effects or node.name in PLACEMENTS or not all(map(_is_plain, node.outputs)):
        return False
    # The body of a loop or the like may name the mesh, which is gone when it runs ahead.
    on_mesh = any(not value.aval.sharding.mesh.empty for value in node.outputs)
    return not (on_mesh and any(True for _ in jaxprs_in_params(node.params)))


def _is_plain(value: Value) -> bool:
    """Whether NumPy can hold the value: not a key or a reference, and of a known shape."""
    return (
        isinstance(value.aval, jax.core.ShapedArray)
        and isinstance(value.aval.dtype, np.dtype)
        and all(isinstance(length, int) for length in value.shape)
    )

"""Computes, while tracing, everything that depends only on a model's weights."""

import hashlib
import math
from collections.abc import Callable, Hashable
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


def is_vector(value: Value) -> bool:
    """Whether at most one axis is longer than 1."""
    return sum(length != 1 for length in value.shape) <= 1


class Folder:
    """Replaces each value that is computed from constants alone with its result.

    It remembers the results by how they were computed, so a later trace computes only new ones.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}  # value numbering: one for each expression
        self._results: dict[int, jax.Array] = {}
        self._sources: dict[int, Any] = {}  # keeps arrays alive that are known by their id

    def fold(self, graph: Graph) -> None:
        self._fold_once(graph)
        while take_known_branches(graph):
            self._fold_once(graph)

    def _fold_once(self, graph: Graph) -> None:
        values = foldable(graph)
        numbers: dict[Value, int] = {}
        for node in needed(graph.nodes, values):
            operands = (
                numbers[v] if v.constant is None else self._identity(v) for v in node.inputs
            )
            expression = node.equation.primitive, *sorted(node.params.items()), *operands
            for place, value in enumerate(node.outputs):
                numbers[value] = self._numbers.setdefault((place, expression), len(self._numbers))
        new = {numbers[value]: value for value in values if numbers[value] not in self._results}
        if new:
            arrays = outside_tracing(lambda: _computed(graph, list(new.values())))
            self._results.update(zip(new, arrays, strict=True))
        for value in values:
            value.node, value.constant = None, self._results[numbers[value]]
        graph.prune()

    def _identity(self, value: Value) -> Hashable:
        if is_vector(value) or not isinstance(value.constant, jax.Array):
            return value.aval.dtype, value.shape, digest(on_host(value))
        self._sources[id(value.constant)] = value.constant
        return "array", id(value.constant)


def take_known_branches(graph: Graph) -> bool:
    """Replaces each `where` on a constant scalar with its branch. Says whether there was any."""
    taken: dict[Value, Value] = {}
    for node in graph.nodes:
        node.inputs = [taken.get(value, value) for value in node.inputs]
        if node.name == "select_n" and node.inputs[0].constant is not None:
            condition, *branches = node.inputs
            if condition.aval.size == 1 and node.outputs[0] not in graph.outputs:
                taken[node.outputs[0]] = branches[int(on_host(condition).item())]
    graph.prune()
    return bool(taken)


def digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def foldable(graph: Graph) -> list[Value]:
    """The values that are computed from constants alone, and read by something that is not."""
    fixed: set[Value] = set()  # computed from constants alone
    repeated: set[Value] = set()  # of those, the broadcasts: cheaper to redo than to read

    def is_fixed(value: Value) -> bool:
        return value in fixed or (value.constant is not None and is_plain(value))

    for node in graph.nodes:
        if _can_fold(node) and all(map(is_fixed, node.inputs)):
            fixed.update(node.outputs)
            sources = [value for value in node.inputs if value not in repeated]
            largest = max((math.prod(value.shape) for value in sources), default=0)
            if node.name == "broadcast_in_dim" or len(sources) < len(node.inputs):
                repeated.update(v for v in node.outputs if math.prod(v.shape) > largest)

    all_users = graph.users()
    # A kernel reads its vectors from memory in any case.
    kept = fixed - {
        value
        for value in repeated
        if not (is_vector(value) and all(user and user.is_product for user in all_users[value]))
    }
    return [
        value
        for value, users in all_users.items()
        if value in kept
        and any(user is None or not kept.issuperset(user.outputs) for user in users)
    ]


def _computed(graph: Graph, values: list[Value]) -> list[jax.Array]:
    """Computes `values` under jit with vectors as constants, to round as the jitted model does."""
    nodes = needed(graph.nodes, values)
    constants = {v: on_host(v) for node in nodes for v in node.inputs if v.constant is not None}
    large = [value for value in constants if not is_vector(value)]

    @jax.jit
    def compute(arguments: list[jax.Array]) -> list[jax.Array]:
        known: dict[Value, Any] = constants | dict(zip(large, arguments, strict=True))
        for node in nodes:
            results = node.run_unsharded(*(known[value] for value in node.inputs))
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in values]

    return compute([constants[value] for value in large])


def _can_fold(node: Node) -> bool:
    if node.equation.effects or node.name in PLACEMENTS or not all(map(is_plain, node.outputs)):
        return False
    if node.name == "dim_as_value":  # a symbolic length, which is known only in the call
        return False
    # The body of a loop or the like may name the mesh, and folding runs without one.
    on_mesh = any(not value.aval.sharding.mesh.empty for value in node.outputs)
    return not (on_mesh and any(True for _ in jaxprs_in_params(node.params)))


def is_plain(value: Value) -> bool:
    """Whether NumPy can hold the value: not a key or a reference, and of a known shape."""
    return (
        isinstance(value.aval, jax.core.ShapedArray)
        and isinstance(value.aval.dtype, np.dtype)
        and all(isinstance(length, int) for length in value.shape)
    )

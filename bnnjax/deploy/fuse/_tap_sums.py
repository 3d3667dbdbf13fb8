"""Forms the sums of constant weights once, for back ends that would form them in every call."""

import dataclasses
import functools
from typing import Any

import jax

from bnnjax._core._arithmetic import tap_sums
from bnnjax._core._problem import Product
from bnnjax.deploy.fuse._constants import outside_tracing
from bnnjax.deploy.fuse._graph import Graph, Value
from bnnjax.deploy.fuse._kernels import backend_of

_jitted = jax.jit(tap_sums, static_argnums=0)


class TapSums:
    """A cache of the sums, which all the programs of a model share."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Any, jax.Array]] = {}  # with the weights, to keep their id

    def add_to(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.name not in ("bnn_matmul", "bnn_conv"):
                continue
            problem = node.params["problem"]
            operands = problem.named(node.inputs)
            weights = operands["rhs"]
            if weights.constant is None or weights.sharding or 0 in weights.shape:
                continue
            if backend_of(node).reads_tap_sums(problem):
                operands["tap_sums"] = Value.of(self._sums(problem, weights.constant))
                problem = dataclasses.replace(problem, has_tap_sums=True)
                node.equation = node.equation.replace(params=node.params | {"problem": problem})
                node.inputs = [operands[name] for name in problem.operands]

    def _sums(self, problem: Product, weights: Any) -> Any:
        key = id(weights), problem.rhs, problem.depth
        if key not in self._known:
            compute = functools.partial(_jitted, problem, weights)
            self._known[key] = weights, outside_tracing(lambda: jax.device_get(compute()))
        return self._known[key][1]

"""A rewritten graph as a jitted function that takes its weights as arguments."""

from typing import Any

import jax
import jax.numpy as jnp

from bnnjax.deploy.fuse._constants import is_plain, is_vector, outside_tracing
from bnnjax.deploy.fuse._graph import Graph, Node
from bnnjax.ops._derivative import without_derivative


class DeviceArrays:
    """One device array for each weight, shared by all the programs of a model."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, jax.Array]] = {}  # with the original, to keep its id

    def get(self, weight: Any) -> jax.Array:
        if id(weight) not in self._by_id:
            self._by_id[id(weight)] = weight, jnp.asarray(weight)
        return self._by_id[id(weight)][1]


@jax.tree_util.register_static
class Program:
    """The fused model for one shape of input. It rewrites `graph`."""

    def __init__(self, graph: Graph, results: Any, on_device: DeviceArrays) -> None:
        # A vector that XLA's own arithmetic reads, such as a BatchNorm's, stays a constant, so
        # that XLA can merge it with its neighbours.
        lifted = [
            value
            for value, users in graph.users().items()
            if value.constant is not None
            and is_plain(value)
            and (not is_vector(value) or all(map(_is_kernel, users)))
        ]
        self._weights = outside_tracing(lambda: [on_device.get(v.constant) for v in lifted])
        for value in lifted:
            value.constant = None
        graph.inputs += lifted

        @jax.jit
        def fused(arrays: list[Any], weights: list[jax.Array]) -> Any:
            outputs = graph(*jax.tree.leaves(without_derivative(arrays)), *weights)
            return jax.tree.unflatten(results, outputs)

        self._run = fused

    def __call__(self, arrays: list[Any]) -> Any:
        return self._run(arrays, self._weights)


def _is_kernel(node: Node | None) -> bool:
    return node is not None and (node.is_product or node.name in ("bnn_dense", "rewritten"))

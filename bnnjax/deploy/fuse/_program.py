"""A rewritten graph as a jitted function that takes its weights as arguments."""

from typing import Any

import jax

from bnnjax.deploy.fuse._constants import is_plain, is_vector, outside_tracing
from bnnjax.deploy.fuse._graph import Graph, Node
from bnnjax.layers._functional import without_derivative


@jax.tree_util.register_static
class Program:
    """A vector that XLA's own arithmetic reads, such as a BatchNorm's, stays a constant.

    XLA merges constants, so as an argument it would round differently than in `jit(model)`.
    """

    def __init__(self, graph: Graph, results: Any) -> None:
        lifted = [
            value
            for value, users in graph.users().items()
            if value.constant is not None
            and is_plain(value)
            and (not is_vector(value) or all(map(_is_kernel, users)))
        ]
        self._weights = outside_tracing(lambda: [_on_device(value.constant) for value in lifted])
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
    return node is not None and node.name in ("bnn_matmul", "bnn_conv", "rewritten")


def _on_device(array: Any) -> jax.Array:
    return array if isinstance(array, jax.Array) else jax.device_put(array)

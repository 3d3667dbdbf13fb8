"""Moves the transposes and reshapes after a product behind the arithmetic that follows them.

The arithmetic can then be the product's epilogue, even if the model keeps its channels first, as
Equinox does, or splits its heads before it adds a bias.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from bnnjax.deploy.fuse._constants import is_plain, on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._steps import ELEMENTWISE, POOLS, is_reshape


def sink_views(graph: Graph) -> None:
    nodes, graph.nodes = graph.nodes, []
    new: dict[Value, Value] = {}
    results: set[Value] = set()  # of products, and of the arithmetic on those
    for node in nodes:
        node.inputs = [new.get(value, value) for value in node.inputs]
        views = [value.node for value in node.inputs if _is_view(value.node)]
        view = next((own for own in views if own and own.inputs[0] in results), None)
        if view and node.name == view.name == "transpose":
            order = np.take(view.params["permutation"], node.params["permutation"])
            new[node.outputs[0]] = graph.append(
                lambda x, order=order: x.transpose(order), *view.inputs
            )
        elif view and node.name in ELEMENTWISE and (result := _before_view(graph, node, view)):
            results.add(result)
            new[node.outputs[0]] = graph.append(lambda x, view=view: view.run(x)[0], result)
        else:
            graph.nodes.append(node)
            follows = node.name in (*ELEMENTWISE, *POOLS) and not results.isdisjoint(node.inputs)
            results.update(
                node.outputs if follows or node.is_product or node.name == "bnn_dense" else ()
            )
    graph.outputs = [new.get(value, value) for value in graph.outputs]
    graph.prune()


def _is_view(node: Node | None) -> bool:
    if node is None or not (node.name == "transpose" or is_reshape(node)):
        return False
    (result,) = node.outputs
    return is_plain(result) and result.aval.sharding.mesh.empty and 0 not in result.shape


def _before_view(graph: Graph, node: Node, view: Node) -> Value | None:
    """The node's result in the shape that `view` starts from, if its operands have such a form."""
    operands = [_operand(value, view) for value in node.inputs]
    if None in operands or node.outputs[0].shape != view.outputs[0].shape:
        return None

    def compute(*operands: Any) -> Any:
        return node.run(*(jnp.broadcast_to(x, view.inputs[0].shape) for x in operands))[0]

    return graph.append(compute, *filter(None, operands))


def _operand(value: Value, view: Node) -> Value | None:
    own, before, after = value.node, view.inputs[0].shape, view.outputs[0].shape
    if (
        own
        and own.name == view.name
        and own.params == view.params
        and own.inputs[0].shape == before
    ):
        return own.inputs[0]
    if (constant := _unrepeated(value)) is None:
        return None
    if constant.size == 1:
        return Value.of(constant.reshape(()))
    if view.name == "transpose":
        return Value.of(constant.transpose(np.argsort(view.params["permutation"])))
    for first in range(len(after)):  # the axes from this one on may be the split channels
        if math.prod(after[first:]) == before[-1] and math.prod(constant.shape[:first]) == 1:
            return Value.of(np.broadcast_to(constant, (1,) * first + after[first:]).reshape(-1))
    return None


def _unrepeated(value: Value) -> np.ndarray | None:
    """A constant, with length 1 on the axes along which it is broadcast."""
    if value.constant is not None:
        return on_host(value) if is_plain(value) else None
    if not value.node or value.node.name != "broadcast_in_dim":
        return None
    axes = value.node.params["broadcast_dimensions"]
    if (constant := _unrepeated(value.node.inputs[0])) is None or list(axes) != sorted(axes):
        return None
    return np.expand_dims(constant, [i for i in range(len(value.shape)) if i not in axes])

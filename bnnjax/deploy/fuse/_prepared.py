"""Prepares the weights of dense layers, and gives those that share an input one call."""

import dataclasses
from typing import Any

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT
from bnnjax.deploy.fuse._graph import Graph, Node
from bnnjax.layers._prepared import prepared


def with_prepared_kernels(frozen: Any) -> Any:
    """A frozen NNX model, or linen's variables. Tied kernels stay one."""
    copy = Copy(frozen)
    found: dict[int, Any] = {}
    for site, kernel in [(site, site.kernel) for site in copy.sites]:
        if id(kernel) not in found:
            found[id(kernel)] = prepared(kernel, site.quantizer(INPUT), site.implementation)
        if found[id(kernel)] is not kernel:
            site.freeze(found[id(kernel)])
    return copy.tree()


def join_products(graph: Graph) -> None:
    """Such as those for queries, keys and values. Their input is then rounded once."""
    firsts: dict[Any, Node] = {}
    for node in [node for node in graph.nodes if node.name == "bnn_dense"]:
        (x, *weights), problem = node.inputs, node.params["problem"]
        is_plain = not (problem.gate or problem.has_residual) and problem.epsilon is None
        if not is_plain or any(value.constant is None for value in weights):
            continue
        kind = x, problem.input_bits, problem.input_block, node.params["implementation"]
        if (first := firsts.setdefault(kind, node)) is node:
            continue
        matrices = first.params["problem"].matrices + problem.matrices
        joined = dataclasses.replace(problem, matrices=matrices)
        first.equation = first.equation.replace(params=first.params | {"problem": joined})
        first.inputs, first.outputs = first.inputs + weights, first.outputs + node.outputs
        for value in node.outputs:
            value.node = first
        graph.nodes.remove(node)

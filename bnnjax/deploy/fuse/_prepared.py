"""Prepares the weights of layers, and gives those that share an input one call."""

import dataclasses
from typing import Any

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node
from bnnjax.layers._prepared import prepared


def prepare_kernels(copy: Copy) -> None:
    """Prepares the kernels of a frozen model. Tied kernels stay one."""
    found: dict[int, Any] = {}
    for site, kernel in [(site, site.kernel) for site in copy.sites]:
        if site.features != site.arrangement.arranged[-2]:  # it has groups
            continue
        if id(kernel) not in found:
            found[id(kernel)] = prepared(kernel, site.quantizer(INPUT), site.implementation)
        if found[id(kernel)] is not kernel:
            site.freeze(found[id(kernel)])


def join_products(graph: Graph) -> None:
    """Joins products of one input, such as queries, keys and values, so it is rounded once."""
    firsts: dict[Any, Node] = {}
    for node in [node for node in graph.nodes if node.name == "bnn_dense"]:
        problem = node.params["problem"]
        (x, *grid), weights = (
            node.inputs[: 1 + problem.has_grid],
            node.inputs[1 + problem.has_grid :],
        )
        is_plain = not (problem.gate or problem.stage.steps) and problem.epsilon is None
        if not is_plain or any(value.constant is None for value in (*grid, *weights)):
            continue
        settings = dataclasses.replace(problem, matrices=()), node.params["implementation"]
        kind = x, settings, *(on_host(value).tobytes() for value in grid)
        if (first := firsts.setdefault(kind, node)) is node:
            continue
        matrices = first.params["problem"].matrices + problem.matrices
        joined = dataclasses.replace(problem, matrices=matrices)
        first.equation = first.equation.replace(params=first.params | {"problem": joined})
        first.inputs, first.outputs = first.inputs + weights, first.outputs + node.outputs
        for value in node.outputs:
            value.node = first
        graph.nodes.remove(node)

"""Prepares the calls that round activations: for thresholds, or to do a little more themselves."""

import dataclasses
import functools

import jax
import numpy as np

from bnnjax._core._epilogue import MOST_BITS
from bnnjax._core._rounding import Round
from bnnjax.arrays._packed import pack_held
from bnnjax.deploy.fuse import _steps
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Value


def open_roundings(graph: Graph) -> None:
    """Writes a `Round` as arithmetic and a packer, wherever that could be the end of a chain."""
    after_products: set[Value] = set()
    of_extents: set[Value] = set()  # the scales that are found in each call
    opened = {}
    for node in graph.nodes:
        is_kernel = node.name.startswith("bnn_")
        if node.name == "bnn_extent" or not (is_kernel or of_extents.isdisjoint(node.inputs)):
            of_extents.update(node.outputs)
        is_reached = not after_products.isdisjoint(node.inputs)
        is_passed = _steps.is_step(node) or node.name in ("concatenate", "transpose")
        if node.is_product or (is_reached and is_passed):
            after_products.update(node.outputs)
        elif is_reached and node.name == "bnn_round":
            problem = node.params["problem"]
            is_fixed = not problem.block_size and node.inputs[1] not in of_extents
            if problem.is_packed and problem.code.bits <= MOST_BITS and is_fixed:
                opened[node] = functools.partial(_rounded_apart, problem)
    graph.expand(opened)


def _rounded_apart(problem: Round, *operands: jax.Array) -> jax.Array:
    return pack_held(problem.levels(*operands), problem.code, -1).words


def normalize_in_roundings(graph: Graph) -> None:
    """Moves a scaling of the input, such as `2 * x - 1`, into the call that rounds it."""
    for node in graph.nodes:
        if node.name == "bnn_round" and not node.params["problem"].block_size:
            x, bias = _without_number(node.inputs[0], ("add", "sub"), 0)
            node.inputs[0], gain = _without_number(x, ("mul",), 1)
            problem = dataclasses.replace(node.params["problem"], gain=gain, bias=bias)
            node.equation = node.equation.replace(params=node.params | {"problem": problem})
    graph.prune()


def _without_number(x: Value, operations: tuple[str, ...], neutral: float) -> tuple[Value, float]:
    """If one of these operations made `x` of an array and a constant: those two."""
    if x.node is None or x.node.name not in operations:
        return x, neutral
    is_difference = x.node.name == "sub"
    for array, other in [x.node.inputs] + [x.node.inputs[::-1]] * (not is_difference):
        if array.shape == x.shape and (constant := _steps.per_channel(other, 1)):
            number = on_host(constant).item()
            if np.isfinite(number):
                return array, -number if is_difference else number
    return x, neutral

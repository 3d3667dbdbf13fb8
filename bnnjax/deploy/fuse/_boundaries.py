"""Tells from shapes alone where `fuse` keeps activations packed, and why not elsewhere."""

from collections.abc import Iterator

import numpy as np
from jax.extend.core import JaxprEqn

from bnnjax._core._code import Code
from bnnjax._core._epilogue import MOST_BITS, Epilogue
from bnnjax.deploy.fuse._chains import SCALED_IN_CALL, Chain, chain_to, is_end
from bnnjax.deploy.fuse._constants import foldable, is_plain, take_known_branches
from bnnjax.deploy.fuse._epilogues import add_epilogues
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._joins import pack_before_joining
from bnnjax.deploy.fuse._kernels import has_epilogues
from bnnjax.deploy.fuse._nans import carry_nans_aside
from bnnjax.deploy.fuse._roundings import open_roundings
from bnnjax.deploy.fuse._signs import pack_in_kernels
from bnnjax.deploy.fuse._thresholds import Thresholds
from bnnjax.deploy.fuse._views import sink_views


def boundaries(graph: Graph, weights: int) -> Iterator[tuple[JaxprEqn, str]]:
    """For each product of packed activations, how it gets them. This rewrites `graph`.

    The first `weights` inputs are the weights, whose values are not known.
    """
    open_roundings(graph)
    for value in filter(is_plain, graph.inputs[:weights]):
        _make_constant(value)
    while True:
        for value in foldable(graph):
            _make_constant(value)
        if not take_known_branches(graph):
            break
    sink_views(graph)
    carry_nans_aside(graph)
    products = [(node, node.equation) for node in graph.nodes if _reads_bits(node)]
    doubtful: set[Node] = set()

    def assume_thresholds(chains: list[Chain]) -> list[Thresholds | None]:
        doubtful.update(chain.end for chain in chains if not chain.is_monotone)
        return [_placeholder(c) if c.is_monotone or not c.has_float_sums else None for c in chains]

    pack_before_joining(graph)
    pack_in_kernels(graph, assume_thresholds)
    add_epilogues(graph)
    pack_in_kernels(graph, assume_thresholds)
    for product, equation in products:
        found = (_describe(graph, end, doubtful) for end in _ends(product.inputs[0]))
        yield equation, "; ".join(dict.fromkeys(found)) or "given packed"


def _make_constant(value: Value) -> None:
    """Sets a stand-in value: 1 for a number, or False for a condition, as in a trained `Lsq`."""
    value.node, dtype = None, value.aval.dtype
    value.constant = np.broadcast_to(np.array(dtype != np.bool_, dtype), value.shape)


def _reads_bits(node: Node) -> bool:
    return node.is_product and isinstance(getattr(node.params["problem"], "lhs", 0), Code)


def _placeholder(chain: Chain) -> Thresholds:
    tests = np.zeros((2**chain.bits - 1, chain.channels), bool)
    return Thresholds(tests, tests, [tests[0]] * len(chain.pools))


def _ends(words: Value) -> list[Node]:
    """The nodes that pack these words, looking through reshapes and pools of bits."""
    found, seen, pending = [], set(), [words]
    while pending:
        if (node := pending.pop().node) and node not in seen:
            seen.add(node)
            is_fused = node.rewritten and node.inputs[0].node.is_product  # type: ignore[union-attr]
            if is_fused or is_end(node) or not any(map(_is_words, node.inputs)):
                found.append(node)
            else:
                pending += filter(_is_words, node.inputs[::-1])
    return found


def _is_words(value: Value) -> bool:
    return value.aval.dtype == np.uint32


def _describe(graph: Graph, end: Node, doubtful: set[Node]) -> str:
    if end.rewritten:
        stage = end.inputs[0].node.params["problem"].stage  # type: ignore[union-attr]
        computes_floats = isinstance(stage, Epilogue) and (stage.steps or stage.writes_values)
        how = "an epilogue" if computes_floats else "thresholds"
        return f"packed by {how}" + ", unless a channel rises and falls" * (end in doubtful)
    if end.name == "bnn_round" and end.params["problem"].code.bits <= MOST_BITS:
        reason = SCALED_IN_CALL if end.params["problem"].block_size else chain_to(graph, end)
        return f"not packed: {reason}"
    if not is_end(end):
        return f"not packed: codes of more than {MOST_BITS} bits, or made by {end.name}"
    chain = chain_to(graph, end)
    if isinstance(chain, str):
        return f"not packed: {chain}"
    if chain.has_float_sums and not chain.is_monotone:
        return "not packed: a step before them may rise and fall"
    if chain.has_epilogue:
        reason = "they are pooled" if chain.pools else "their kernel writes all the bits it can"
        return f"not packed: the floats are needed too, and {reason}"
    reason = "the layer before has a scale that is not a constant per channel"
    if not has_epilogues(chain.product):
        reason = "the layer before has a back end without one"
    elif chain.product.outputs[0].aval.dtype != np.float32:
        reason = "the layer before is not float32"
    return f"not packed: that takes an epilogue, and {reason}"

"""Moves the NaNs that calibrated layers pass on out from between the kernels.

Such a layer looks for NaNs in its input and adds them to its result, which would keep its kernel
from writing the next layer's codes. So a value is split into a finite part, which the kernels pass
on, and a number for each row that is NaN or 0. The two are added where anything else reads them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._inputs import is_float
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._steps import POOLS, pools_positions
from bnnjax.layers._nan import FOUND, IGNORED, SEARCHED

# The result of each is NaN where an operand is, and finite elsewhere.
_ELEMENTWISE = {"add", "sub", "mul", "neg", "max", "min", "clamp", "convert_element_type", "name"}
_KEEP_FINITE = {*_ELEMENTWISE, *POOLS, "broadcast_in_dim", "reshape", "select_n", "reduce_sum"}


def carry_nans_aside(graph: Graph) -> None:
    if any(_name(node) == IGNORED for node in graph.nodes):
        splitter, nodes, graph.nodes = _Splitter(graph), graph.nodes, []
        for node in nodes:
            splitter.add(node)
        graph.outputs = list(map(splitter.whole, graph.outputs))
        graph.prune()


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parts: dict[Value, Value] = {}  # the finite part of each value that is split
        self._nans: dict[Value, Value] = {}  # the NaNs of each split value that can have any

    def whole(self, value: Value) -> Value:
        if value not in self._nans:
            return self._parts.get(value, value)
        parts = self._parts[value], self._nans[value]
        return self._graph.append(lambda x, nans: x + nans.astype(x.dtype), *parts)

    def add(self, node: Node) -> None:
        """Appends `node` to the graph, or what takes its place."""
        inputs, parts = node.inputs, [self._parts.get(value, value) for value in node.inputs]
        nans = [self._nans[value] for value in inputs if value in self._nans]
        is_split = all(map(self._is_split, inputs)) and len(node.outputs) == 1
        if _name(node) == IGNORED:
            self._parts[node.outputs[0]] = parts[0]
            return
        if _adds_nans(node) and inputs[0] in self._parts:
            self._split(node.outputs[0], parts[0], [*nans, self.whole(inputs[1])])
            return
        if is_split and _searches_rows(node):
            rows = (*inputs[0].shape[:-1], 1)
            node.inputs = nans or [self._graph.append(lambda: jnp.zeros(rows, np.float32))]
        elif is_split and nans and pools_positions(node, inputs[0].shape[-1]):
            node.inputs, pooled = parts, self._graph.append(lambda x: _pooled(node, x), *nans)
            self._split(node.outputs[0], node.outputs[0], [pooled])
        elif is_split and _keeps_finite(node, has_nans=bool(nans)):
            node.inputs = parts
            self._split(node.outputs[0], node.outputs[0], nans)
        else:
            node.inputs = list(map(self.whole, inputs))
        self._graph.nodes.append(node)

    def _split(self, value: Value, part: Value, nans: list[Value]) -> None:
        self._parts[value] = part
        if nans:
            self._nans[value] = self._graph.append(lambda *x: jnp.float32(sum(x[1:], x[0])), *nans)

    def _is_split(self, value: Value) -> bool:
        if value in self._parts or not is_float(value.aval):
            return value.aval.sharding.mesh.empty
        return value.constant is not None and bool(np.isfinite(on_host(value)).all())


def _pooled(pool: Node, nans: jax.Array) -> jax.Array:
    """Pools flags in place of the NaNs, which the CPU's max-pool in jax 0.10 drops."""
    (found,) = pool.run(jnp.isnan(nans).astype(nans.dtype))
    return jnp.where(found > 0, np.nan, np.float32(0))


def _name(node: Node | None) -> str | None:
    return node.params["name"] if node and node.name == "name" else None


def _adds_nans(node: Node) -> bool:
    if node.name != "add" or _name(node.inputs[1].node) != FOUND:
        return False
    return node.inputs[1].shape == (*node.inputs[0].shape[:-1], 1)


def _searches_rows(node: Node) -> bool:
    if node.name != "reduce_sum" or _name(node.inputs[0].node) != SEARCHED:
        return False
    return tuple(node.params["axes"]) == (len(node.inputs[0].shape) - 1,)


def _keeps_finite(node: Node, has_nans: bool) -> bool:
    if not has_nans:
        return node.is_product or node.name in _KEEP_FINITE
    (result,) = node.outputs
    is_broadcast = any(x.constant is None and x.shape != result.shape for x in node.inputs)
    return node.name in _ELEMENTWISE and is_float(result.aval) and not is_broadcast

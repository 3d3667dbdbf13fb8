"""Finds softmax attention, however its axes are ordered, and gives it one native call.

The search goes back from the product with the values. Axes are known by labels, which are their
places in the softmax's result. An axis of length 1 has none.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._attention import SoftmaxAttention
from bnnjax._dispatch import _primitives
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Users, Value
from bnnjax.deploy.fuse._steps import ELEMENTWISE, is_reshape, per_channel
from bnnjax.layers._prepared_kernel import can_prepare

_SIZE, _VALUE_SIZE = -1, -2  # the labels of the axes that the scores lack
_HIGHEST_MASKED = -1e4  # a masked score must be at most this


class _Labelled(NamedTuple):
    value: Value
    labels: tuple[int | None, ...]


class _NoAttention(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoAttention


def fuse_attention(graph: Graph) -> None:
    products = [node for node in graph.nodes if node.name == "dot_general"]
    users = graph.users()
    for node in products if products and can_prepare() else ():
        for side in (0, 1):
            try:
                found = _Attention(node, side, users)
            except _NoAttention:
                continue
            graph.replace(node, found.compute, [own.value for own in found.operands.values()])
            break
    graph.prune()


class _Attention:
    """The attention that ends in `product`, whose operand on this `side` is the softmax."""

    def __init__(self, product: Node, side: int, users: Users) -> None:
        self._read = {product}
        self._scale = 1.0
        self._hidden: Any = None  # the score of a masked slot
        weights, values = product.inputs[side], product.inputs[1 - side]
        _require(all(x.aval.dtype == np.float32 for x in (*product.inputs, *product.outputs)))
        _require(all(x.aval.sharding.mesh.empty and 0 not in x.shape for x in product.inputs))
        summed, batch = product.params["dimension_numbers"]
        _require(len(summed[side]) == 1 and weights.shape[summed[side][0]] != 1)
        self._slots = summed[side][0]
        labels = tuple(None if length == 1 else i for i, length in enumerate(weights.shape))
        shared = dict(zip(*((*batch[i], *summed[i]) for i in (1 - side, side)), strict=True))
        of_values = [
            labels[shared[i]] if i in shared else _VALUE_SIZE for i in range(len(values.shape))
        ]
        self.operands = {"values": _labelled(values, of_values)}
        free = [label for i, label in enumerate(labels) if i not in shared.values()]
        of_rest = [
            label for i, label in enumerate(self.operands["values"].labels) if i not in shared
        ]
        self._result = [
            *(labels[i] for i in batch[side]),
            *(of_rest + free if side else free + of_rest),
        ]
        self._shape = product.outputs[0].shape

        self._find_queries(self._scores(self._softmax(_Labelled(weights, labels))))
        inner = self._read - {product}
        _require(all(users[x] <= self._read for node in inner for x in node.outputs))
        queries, keys, values_axes = (
            {*self.operands[n].labels} - {None} for n in ("lhs", "keys", "values")
        )
        _require(keys - {_SIZE} == values_axes - {_VALUE_SIZE} and keys - queries == {self._slots})
        _require(self.operands["values"].labels.count(_VALUE_SIZE) <= 1)
        heads = [n for n in labels if n in keys & queries]
        tokens = [n for n in self.operands["lhs"].labels if n in queries - keys]
        self._batch, self._heads = heads[:-1], heads[-1:]
        self._tokens, self._group = tokens[:1], tokens[1:]

    def _node(self, x: Value, *names: str) -> Node:
        _require(x.node and x.node.name in names and x.aval.dtype == np.float32)
        assert x.node
        self._read.add(x.node)
        return x.node

    def _source(self, x: _Labelled) -> _Labelled:
        """Looks through transposes, and through reshapes that only add or drop axes of length 1."""
        while (node := x.value.node) and (node.name == "transpose" or is_reshape(node)):
            before, labels = node.inputs[0], x.labels
            if node.name == "transpose":
                labels = tuple(labels[i] for i in np.argsort(node.params["permutation"]))
            else:
                _require(
                    [n for n in before.shape if n != 1] == [n for n in x.value.shape if n != 1]
                )
                named = (label for label in labels if label is not None)
                labels = tuple(None if length == 1 else next(named) for length in before.shape)
            self._read.add(node)
            x = _Labelled(before, labels)
        return x

    def _softmax(self, weights: _Labelled) -> _Labelled:
        """Matches a softmax that gives `weights`, and returns the scores that it takes."""
        result, labels = self._source(weights)

        def require_reduction(x: Value, name: str, of: _Labelled) -> None:
            others = tuple(None if label == self._slots else label for label in labels)
            _require([n != 1 for n in x.shape] == [label is not None for label in others])
            x, others = self._source(_Labelled(x, others))
            if (node := self._node(x, name, "max")).name == "max":
                _require(_scalar(node.inputs[0]) == -np.inf)
                node = self._node(node.inputs[1], name)
            axis, *more = node.params["axes"]
            reduced = _Labelled(node.inputs[0], (*others[:axis], self._slots, *others[axis:]))
            _require(not more and self._source(reduced) == of)

        powers, total = self._node(result, "div").inputs
        shifted, highest = self._node(self._node(powers, "exp").inputs[0], "sub").inputs
        _require(shifted.shape == powers.shape == result.shape)
        scores = self._source(_Labelled(shifted, labels))
        require_reduction(total, "reduce_sum", _Labelled(powers, labels))
        require_reduction(highest, "reduce_max", scores)
        return scores

    def _scores(self, x: _Labelled) -> _Labelled:
        """Takes off a mask, then any biases, then any factors."""
        if x.value.node and x.value.node.name == "select_n":
            mask, *branches = self._node(x.value, "select_n").inputs
            fills = [_scalar(branch) for branch in branches]
            _require(mask.aval.dtype == bool and fills.count(None) == 1)
            self._keeps_true = fills[1] is None
            self._hidden = fills[not self._keeps_true]
            _require(self._hidden is not None and self._hidden <= _HIGHEST_MASKED)
            self.operands["mask"] = _broadcast_operand(mask, x.labels)
            x = self._source(_Labelled(branches[self._keeps_true], x.labels))
        while x.value.node and x.value.node.name == "add":
            terms = self._node(x.value, "add").inputs
            scores, bias = (
                terms if _is_product(terms[0]) and terms[0].shape == x.value.shape else terms[::-1]
            )
            _require(scores.shape == x.value.shape)
            self.operands[f"bias{len(self.operands)}"] = _broadcast_operand(bias, x.labels)
            x = self._source(_Labelled(scores, x.labels))
        while found := _unscaled(x.value):
            self._node(x.value, "mul", "div")
            self._scale *= found[1]
            x = self._source(_Labelled(found[0], x.labels))
        return x

    def _find_queries(self, scores: _Labelled) -> None:
        product = self._node(scores.value, "dot_general")
        summed, batch = product.params["dimension_numbers"]
        _require(len(summed[0]) == 1 and all(x.aval.dtype == np.float32 for x in product.inputs))
        free = iter(scores.labels[len(batch[0]) :])
        for side, x in enumerate(product.inputs):
            known = dict(zip(batch[side], scores.labels, strict=False)) | {summed[side][0]: _SIZE}
            labels = [known[i] if i in known else next(free) for i in range(len(x.shape))]
            if found := _unscaled(x):
                x, self._scale = found[0], self._scale * found[1]
            self.operands["keys" if self._slots in labels else "lhs"] = _labelled(x, labels)

    def compute(self, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(self.operands, arrays, strict=True))
        lengths = {
            n: size
            for x in self.operands.values()
            for n, size in zip(x.labels, x.value.shape, strict=True)
        }

        def arranged(name: str, *groups: Sequence[Any]) -> jax.Array:
            return _arranged(given[name], self.operands[name].labels, groups, lengths)

        batch, slots, heads = self._batch, [self._slots], self._heads + self._group
        operands = {
            "lhs": arranged("lhs", batch, self._tokens, heads, [_SIZE]),
            "keys": arranged("keys", batch, slots, self._heads, [_SIZE]),
            "values": arranged("values", batch, slots, self._heads, [_VALUE_SIZE]),
        }
        terms = {
            n: arranged(n, batch, heads, self._tokens, slots) for n in given if n not in operands
        }
        if terms:
            mask = terms.pop("mask", None)
            bias = sum(terms.values(), jnp.zeros((1,) * 4, np.float32))
            if mask is not None:
                # The kernel knows a masked slot by this value, so no other may have it.
                beside = np.nextafter(np.float32(self._hidden), np.float32(0))
                bias = jnp.where((bias == self._hidden) & jnp.isfinite(bias), beside, bias)
                bias = jnp.where(mask == self._keeps_true, bias, self._hidden)
            shape = operands["keys"].shape[0], *bias.shape[1:3], lengths[self._slots]
            operands["bias"] = jnp.broadcast_to(bias, shape)
        problem = SoftmaxAttention(self._scale, "bias" in operands, self._hidden)
        (y,) = _primitives.bind(problem, None, operands)
        order = [n for n in (*batch, *self._tokens, *heads, _VALUE_SIZE) if n in lengths]
        y = y.reshape([lengths[n] for n in order])
        y = y.transpose([order.index(n) for n in self._result if n is not None])
        return y.reshape(self._shape)


def _labelled(x: Value, labels: Sequence[int | None]) -> _Labelled:
    return _Labelled(
        x, tuple(None if n == 1 else own for own, n in zip(labels, x.shape, strict=True))
    )


def _broadcast_operand(x: Value, labels: Sequence[int | None]) -> _Labelled:
    """Labels `x`, except on the axes along which it is only broadcast."""
    varying = _varying_axes(x)
    return _labelled(x, [labels[i] if i in varying else None for i in range(len(x.shape))])


def _varying_axes(x: Value, depth: int = 8) -> set[int]:
    node, own = x.node, {i for i, length in enumerate(x.shape) if length != 1}
    if (
        node is None
        or not depth
        or node.name not in ("broadcast_in_dim", "transpose", *ELEMENTWISE)
    ):
        return own
    axes = set().union(*(_varying_axes(value, depth - 1) for value in node.inputs))
    if node.name == "broadcast_in_dim":
        return {node.params["broadcast_dimensions"][i] for i in axes}
    return {node.params["permutation"].index(i) for i in axes} if node.name == "transpose" else axes


def _arranged(
    x: jax.Array, labels: Sequence[Any], groups: Any, lengths: dict[Any, int]
) -> jax.Array:
    """`x` with one axis for each group of labels, of length 1 if `x` has none of them."""
    x = x[tuple(0 if label is None else slice(None) for label in labels)]
    labels, wanted = [n for n in labels if n is not None], [n for group in groups for n in group]
    x = x.transpose([labels.index(n) for n in wanted if n in labels])
    x = jnp.expand_dims(x, [i for i, n in enumerate(wanted) if n not in labels])
    sizes = [
        [lengths.get(n, 1) if set(group) & set(labels) else 1 for n in group] for group in groups
    ]
    x = jnp.broadcast_to(x, [n for own in sizes for n in own])
    return x.reshape([math.prod(own) for own in sizes])


def _scalar(x: Value) -> float | None:
    constant = per_channel(x, 1)
    return None if constant is None else float(on_host(constant).item())


def _unscaled(x: Value) -> tuple[Value, float] | None:
    """What `x` is a constant multiple of, and that constant."""
    if x.node is None or x.node.name not in ("mul", "div"):
        return None
    for own, other in (x.node.inputs, x.node.inputs[::-1])[: 1 + (x.node.name == "mul")]:
        if own.shape == x.shape and (factor := _scalar(other)) and math.isfinite(factor):
            return own, factor if x.node.name == "mul" else 1 / factor
    return None


def _is_product(x: Value) -> bool:
    """Whether `x` comes from a matrix product through only biases, factors and views."""
    node = x.node
    if node is None or node.name == "dot_general":
        return node is not None
    passes = node.name in ("add", "mul", "div", "transpose") or is_reshape(node)
    return passes and any(_is_product(own) for own in node.inputs if own.aval.size == x.aval.size)

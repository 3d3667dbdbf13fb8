"""Packs the parts of a concatenation one by one, so that each part's kernel can do it."""

import functools

import jax
import jax.numpy as jnp

from bnnjax._core._bits import WORD_BITS, split_planes, word_count
from bnnjax._core._epilogue import MOST_PLANES
from bnnjax.arrays._packed import pack_held
from bnnjax.deploy.fuse import _steps
from bnnjax.deploy.fuse._chains import is_end
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._steps import ELEMENTWISE


def pack_before_joining(graph: Graph) -> None:
    """Applies where only elementwise steps with constants lie between a concatenation and bits."""
    for end in [node for node in graph.nodes if is_end(node)]:
        (real,) = end.inputs
        on_last_axis = end.code or end.params["problem"].axis == -1
        if not on_last_axis or not real.aval.sharding.mesh.empty or 0 in real.shape:
            continue
        if found := _concatenation_before(graph, real):
            parts = _parts(found[0])
            if len(parts) <= MOST_PLANES and any(map(_follows_a_product, parts)):
                graph.replace(end, functools.partial(_words, end, *found), parts)
    graph.prune()


def _joins_channels(node: Node | None) -> bool:
    if node is None or node.name != "concatenate":
        return False
    return node.params["dimension"] == len(node.outputs[0].shape) - 1


def _concatenation_before(graph: Graph, real: Value) -> tuple[Value, list[Node]] | None:
    """The concatenated value that `real` is computed from, and the steps between."""
    members, joined, pending = set(), set(), [real]
    while pending:
        value = pending.pop()
        if value.node in members or _steps.per_channel(value, real.shape[-1]):
            continue
        if value.node is None or value.shape != real.shape:
            return None
        if _joins_channels(value.node):
            joined.add(value)
        elif value.node.name in ELEMENTWISE:
            members.add(value.node)
            pending += value.node.inputs
        else:
            return None
    steps = [node for node in graph.nodes if node in members]
    return (joined.pop(), steps) if len(joined) == 1 else None


def _parts(value: Value) -> list[Value]:
    if value.node is None or not _joins_channels(value.node):
        return [value] if value.shape[-1] else []
    return [part for operand in value.node.inputs for part in _parts(operand)]


def _follows_a_product(value: Value) -> bool:
    seen, pending = set(), [value.node]
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [operand.node for operand in node.inputs if _steps.is_step(node)]
    return any(node.is_product for node in seen)


def _words(end: Node, joined: Value, steps: list[Node], *parts: jax.Array) -> jax.Array:
    channels, bits = joined.shape[-1], end.code.bits if end.code else 1
    read = {value for step in steps for value in step.inputs}
    constants = {value: _steps.per_channel(value, channels) for value in read}
    placed, start = [], 0
    for part in parts:
        known, stop = {joined: part}, start + part.shape[-1]
        for value, constant in constants.items():
            if constant:
                vector = on_host(constant).reshape(*[1] * (part.ndim - 1), -1)
                own = vector[..., start:stop] if vector.size > 1 else vector
                known[value] = jnp.broadcast_to(own, part.shape)
        _steps.evaluate(steps, known)
        real = known[end.inputs[0]]
        words = pack_held(real, end.code, -1).words if end.code else end.run(real)[0]
        placed.append([_shifted(x, start, channels) for x in split_planes(words, bits, -1)])
        start = stop
    planes = (functools.reduce(jnp.bitwise_or, own) for own in zip(*placed, strict=True))
    return jnp.concatenate(list(planes), -1)


def _shifted(words: jax.Array, start: int, channels: int) -> jax.Array:
    """A plane of `channels` bits, with `words` from bit `start` on and zeros elsewhere."""
    first, shift = divmod(start, WORD_BITS)

    def from_word(words: jax.Array, first: int) -> jax.Array:
        edges = (first, word_count(channels) - first - words.shape[-1], 0)
        return jax.lax.pad(words, jnp.uint32(0), [*[(0, 0, 0)] * (words.ndim - 1), edges])

    if not shift:
        return from_word(words, first)
    return from_word(words << shift, first) | from_word(words >> WORD_BITS - shift, first + 1)

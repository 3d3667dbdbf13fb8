"""Moves the arithmetic that follows a product into its kernel, as an epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bnnjax._core._epilogue import MOST_STEPS, Epilogue, Step
from bnnjax._core._stages import Scale, Sums
from bnnjax.deploy.fuse._chains import find_chains, stage_vectors
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._edges import Users, is_rounded, merges_with_readers
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._kernels import has_epilogues, set_stage
from bnnjax.deploy.fuse._steps import per_channel

Steps = list[tuple[Step, list[np.ndarray]]]  # each with the vectors that it reads

_BY_NAME = {"add": Step.ADD, "mul": Step.MULTIPLY, "max": Step.MAX, "min": Step.MIN}


@dataclass
class Tail:
    """What follows a product, for as long as nothing else reads the values on the way."""

    product: Node
    scale: list[np.ndarray]  # and the bias, that the kernel applies as it is
    result: Value
    nodes: list[Node] = field(default_factory=list)
    steps: Steps = field(default_factory=list)  # the same, as they were written
    residual: Value | None = None

    @property
    def channels(self) -> int:
        return self.result.shape[-1]

    def vector(self, value: Value) -> np.ndarray | None:
        found = per_channel(value, self.channels)
        return np.broadcast_to(on_host(found).reshape(-1), self.channels) if found else None

    def grow(self, users: Users) -> bool:
        """Takes in the readers of the result, if they make one more step."""
        nodes = [node for node in users[self.result] if node]
        if len(nodes) < len(users[self.result]) or not nodes or len(self.steps) + 3 > MOST_STEPS:
            return False
        nodes.sort(key=lambda node: node.name)  # so that a PReLU's select_n comes last
        like = (self.result.shape, self.result.aval.sharding)
        if any((v.shape, v.aval.sharding) != like for node in nodes for v in node.outputs):
            return False
        steps = self._step(*nodes) if len(nodes) == 1 else self._prelu(nodes, users)
        if steps is None:
            return False
        self.nodes += nodes
        self.steps += steps
        self.result = nodes[-1].outputs[0]
        return True

    def _step(self, node: Node) -> Steps | None:
        others = [value for value in node.inputs if value is not self.result]
        vectors = [vector for value in others if (vector := self.vector(value)) is not None]
        if len(others) != len(node.inputs) - 1:
            return None
        if len(vectors) < len(others):
            if node.name != "add" or self.residual or not _is_residual(others[0], self.result):
                return None
            self.residual = others[0]
            return [(Step.ADD_RESIDUAL, [])]
        if node.name in _BY_NAME:
            return [(_BY_NAME[node.name], vectors)]
        match node.name, node.inputs.index(self.result):
            case "sub", 0:
                return [(Step.ADD, [-vectors[0]])]
            case "div", 0 if vectors[0].all():  # XLA too multiplies by a constant's reciprocal
                return [(Step.MULTIPLY, [1 / vectors[0]])]
            case "neg", 0:
                return [(Step.MULTIPLY, [np.full(self.channels, -1, np.float32)])]
            case "clamp", 1:
                return [(Step.MAX, vectors[:1]), (Step.MIN, vectors[1:])]
        return None

    def _prelu(self, nodes: list[Node], users: Users) -> Steps | None:
        """`where(x >= 0, x, slope * x)`, or the same with another comparison."""
        if [node.name for node in nodes[1:]] != ["mul", "select_n"]:
            return None
        (test, times, select), x = nodes, self.result
        if test.name not in ("ge", "gt", "le", "lt") or test.inputs[0] is not x:
            return None
        branches = [times.outputs[0], x] if test.name[0] == "g" else [x, times.outputs[0]]
        zero = self.vector(test.inputs[1])
        slope = self.vector(times.inputs[times.inputs[0] is x])
        if zero is None or zero.any() or slope is None:
            return None
        is_private = users[test.outputs[0]] == users[times.outputs[0]] == {select}
        fits = is_private and select.inputs == [test.outputs[0], *branches]
        return [(Step.PRELU, [slope])] if fits else None


def _is_residual(value: Value, like: Value) -> bool:
    return value.aval.update(weak_type=False) == like.aval and is_rounded(value)


def add_epilogues(graph: Graph, round_alike: Callable[[list[Tail]], list[Steps | None]]) -> None:
    """`round_alike` gives steps with the very results of a tail, or None to leave it as it is."""
    users, order = graph.users(), {node: place for place, node in enumerate(graph.nodes)}
    readers = graph.users()  # as written; `users` hides what the tails have taken
    with_chains = {chain.product for chain in find_chains(graph)}
    tails = []
    for product in graph.nodes:
        if tail := _empty_tail(product):
            while tail.grow(users):
                # Where two products are added, the first takes the other's result as its residual.
                users.update({value: {None} for value in tail.nodes[-1].inputs})
            is_worth_it = tail.steps or product in with_chains
            if is_worth_it and not merges_with_readers(tail.result, readers):
                tails.append(tail)

    for tail, steps in zip(tails, round_alike(tails), strict=True):
        if steps is None:
            continue
        stage, vectors = epilogue_of(steps)
        operands = {"vectors": vectors, "residual": tail.residual or vectors}
        set_stage(tail.product, stage, operands)
        tail.product.outputs, tail.result.node = [tail.result], tail.product
        if tail.nodes:  # it takes the place of its last step, by when the residual is there
            order[tail.product] = order[tail.nodes[-1]]
        for node in tail.nodes:
            del order[node]
    graph.nodes = sorted(order, key=order.__getitem__)
    graph.prune()


def epilogue_of(steps: Steps) -> tuple[Epilogue, np.ndarray]:
    """The stage, and its operand "vectors"."""
    vectors = np.array([vector for _, own in steps for vector in own], np.float32)
    return Epilogue(steps=tuple(step for step, _ in steps)), vectors


def _empty_tail(product: Node) -> Tail | None:
    if not product.is_product:
        return None
    stage, result = product.params["problem"].stage, product.outputs[0]
    if not isinstance(stage, Sums | Scale | None) or result.aval.dtype != np.float32:
        return None
    tail = Tail(product, [], result)
    vectors = [tail.vector(value) for value in stage_vectors(product).values()]
    tail.scale = [vector for vector in vectors if vector is not None]
    return tail if len(tail.scale) == len(vectors) and has_epilogues(product) else None

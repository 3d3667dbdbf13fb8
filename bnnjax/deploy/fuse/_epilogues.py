"""Moves the arithmetic that follows a product into its kernel, as an epilogue."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnnjax._core._dense import Matrix
from bnnjax._core._epilogue import MOST_STEPS, Epilogue, Step
from bnnjax._core._stages import Scale, Sums
from bnnjax.deploy.fuse._activations import activation_after
from bnnjax.deploy.fuse._chains import find_chains, stage_vectors
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Users, Value
from bnnjax.deploy.fuse._kernels import has_epilogues, set_stage
from bnnjax.deploy.fuse._steps import per_channel

Steps = list[tuple[Step, list[np.ndarray]]]  # each with the vectors that it reads

_BY_NAME = {"add": Step.ADD, "mul": Step.MULTIPLY, "max": Step.MAX, "min": Step.MIN}
_IDENTITY = {Step.ADD: 0, Step.MULTIPLY: 1}
_AFTER_MULTIPLY = {Step.ADD: Step.MULTIPLY_ADD, Step.ADD_RESIDUAL: Step.MULTIPLY_ADD_RESIDUAL}


@dataclass
class _Fusion:
    """A product and the operations after it, up to the first value that has another reader."""

    product: Node
    scale_and_bias: list[np.ndarray]  # of the product's own stage, if it has them
    result: Value
    nodes: list[Node] = field(default_factory=list)
    steps: Steps = field(default_factory=list)  # what `nodes` compute
    residual: Value | None = None

    @property
    def channels(self) -> int:
        return self.result.shape[-1]

    def vector(self, value: Value) -> np.ndarray | None:
        found = per_channel(value, self.channels)
        return np.broadcast_to(on_host(found).reshape(-1), self.channels) if found else None

    def extend(self, users: Users) -> bool:
        """Adds the readers of the result, if they make a step. Says whether they did."""
        nodes = [node for node in users[self.result] if node]
        if len(nodes) < len(users[self.result]) or not nodes or len(self.steps) + 3 > MOST_STEPS:
            return False
        nodes.sort(key=lambda node: node.name)  # so that a PReLU's select_n comes last
        like = (self.result.shape, self.result.aval.sharding)
        if any((v.shape, v.aval.sharding) != like for node in nodes for v in node.outputs):
            return False
        steps = self._step(*nodes) if len(nodes) == 1 else self._prelu(nodes, users)
        if steps is None and (activation := activation_after(self.result, users)):
            steps, nodes = [(activation[0], [])], activation[1]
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
            case "div", 0 if vectors[0].all():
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
    return value.aval.update(weak_type=False) == like.aval


def add_epilogues(graph: Graph) -> None:
    users, order = graph.users(), {node: place for place, node in enumerate(graph.nodes)}
    with_chains = {chain.product for chain in find_chains(graph)}
    fusions = []
    for product in graph.nodes:
        if fusion := _fusion_of(product):
            while fusion.extend(users):
                # Where two products are added, the first takes the other's result as its residual.
                users.update({value: {None} for value in fusion.nodes[-1].inputs})
            if fusion.steps or product in with_chains:
                fusions.append(fusion)

    for fusion in fusions:
        product, steps = fusion.product, _simplified(fusion.scale_and_bias, fusion.steps)
        changes: dict[str, Any] = {}
        operands: dict[str, Any] = {"residual": fusion.residual} if fusion.residual else {}
        if product.name == "bnn_dense" and steps and steps[0][0] == Step.ADD:
            # Make the addition a bias, so that the product can share its call with others.
            ((layout, _),), (_, (bias,)) = product.params["problem"].matrices, steps.pop(0)
            own = product.params["problem"].named(product.inputs).get("bias0")
            operands["bias0"] = np.float32(bias + (on_host(own) if own else 0))
            changes["matrices"] = (Matrix(layout, True),)
        operands["vectors"] = np.array([vector for _, own in steps for vector in own], np.float32)
        set_stage(product, Epilogue(steps=tuple(step for step, _ in steps)), operands, **changes)
        product.outputs, fusion.result.node = [fusion.result], product
        if fusion.nodes:  # move the product to its last step, after the residual is computed
            order[product] = order[fusion.nodes[-1]]
        for node in fusion.nodes:
            del order[node]
    graph.nodes = sorted(order, key=order.__getitem__)
    graph.prune()


def _fusion_of(product: Node) -> _Fusion | None:
    """A fusion with no steps yet; None unless the node's kernel can have an epilogue."""
    if product.name == "bnn_dense":
        problem, (result, *others) = product.params["problem"], product.outputs
        is_plain = not (others or problem.gate or problem.stage.steps or result.sharding)
        are_known = all(value.constant is not None for value in product.inputs[1:])
        return _Fusion(product, [], result) if is_plain and are_known else None
    if not product.is_product:
        return None
    stage, result = product.params["problem"].stage, product.outputs[0]
    if not isinstance(stage, Sums | Scale | None) or result.aval.dtype != np.float32:
        return None
    fusion = _Fusion(product, [], result)
    vectors = [fusion.vector(value) for value in stage_vectors(product).values()]
    fusion.scale_and_bias = [vector for vector in vectors if vector is not None]
    is_per_channel = len(fusion.scale_and_bias) == len(vectors)
    return fusion if is_per_channel and has_epilogues(product) else None


def _simplified(scale_and_bias: list[np.ndarray], steps: Steps) -> Steps:
    """Drops identities, merges neighbouring constants, and forms fused multiply-adds."""
    merged: Steps = []
    for step, vectors in steps:
        if step in _IDENTITY and (vectors[0] == _IDENTITY[step]).all():
            continue
        if step in _IDENTITY and merged and merged[-1][0] == step:
            combine = np.add if step == Step.ADD else np.multiply
            vectors = [combine(*merged.pop()[1], *vectors)]
        merged.append((step, vectors))
    fused: Steps = []
    if scale_and_bias and ((scale_and_bias[0] != 1).any() or scale_and_bias[1].any()):
        fused.append((Step.MULTIPLY_ADD, scale_and_bias))
    for step, vectors in merged:
        if step in _AFTER_MULTIPLY and fused and fused[-1][0] == Step.MULTIPLY:
            step, vectors = _AFTER_MULTIPLY[step], fused.pop()[1] + vectors
        fused.append((step, vectors))
    return fused

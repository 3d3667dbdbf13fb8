"""Finds the chain of operations from a product's result to where it is binarized or packed.

Along a chain, each element depends only on one sum and on that sum's channel, apart from max-pools
that pick one sum of several. So the whole chain can be tried on sums [R, channels] of our choice.
If the product has an epilogue already, its floats take the place of the sums.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._bits import is_nonnegative
from bnnjax._core._code import Code
from bnnjax._core._epilogue import Epilogue
from bnnjax._core._stages import Scale, Sums
from bnnjax.deploy.fuse import _steps
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._steps import ELEMENTWISE, POOLS

_DESCRIPTIONS = {
    "reduce_window_sum": "an average pool",
    "reduce_sum": "a mean or a sum",
    "dot_general": "a float layer",
    "conv_general_dilated": "a float layer",
}
SCALED_IN_CALL = "they come from a quantizer that finds its scale in each call"


@dataclass(frozen=True)
class Chain:
    product: Node
    steps: list[Node]  # in order; with the broadcasts of their constants
    varying: set[Value]  # the values that depend on the sums
    end: Node  # the node that binarizes or packs

    @property
    def problem(self) -> Any:
        return self.product.params["problem"]

    @property
    def has_epilogue(self) -> bool:
        return isinstance(self.problem.stage, Epilogue)

    @property
    def has_float_sums(self) -> bool:
        """True with float activations, with block scales, and after an epilogue."""
        return self.has_epilogue or self.problem.accumulator == np.float32

    @property
    def largest_sum(self) -> int:
        """A bound on the magnitude of an integer sum."""
        return self.problem.terms * self.problem.lhs_code.magnitude * self.problem.rhs.magnitude

    @property
    def channels(self) -> int:
        return self.product.outputs[0].shape[-1]

    @property
    def bits(self) -> int:
        return self.end.code.bits if self.end.code else 1

    @property
    def pools(self) -> list[Node]:
        return [step for step in self.steps if step.name in POOLS]

    @property
    def is_monotone(self) -> bool:
        """Whether the steps are monotone for any constants, so that a sign changes once at most."""
        return _steps.are_monotone(self.steps, self.product.outputs[0])

    @functools.cached_property
    def constants(self) -> list[Value]:
        """The constants that the chain reads: scalars, or vectors with an entry per channel."""
        read = [*stage_vectors(self.product).values()]
        read += [value for step in self.steps for value in step.inputs]
        return [value for value in dict.fromkeys(read) if value.constant is not None]

    @functools.cached_property
    def formula(self) -> Hashable:
        """Equal for chains that differ only in their shapes and their constants."""
        results = (node.outputs[0] for node in (self.product, *self.steps))
        place = {value: i for i, value in enumerate((*self.constants, *results))}

        def term(step: Node) -> Hashable:
            operands = tuple(place[value] for value in step.inputs)
            if step.name not in ELEMENTWISE:
                return step.name in POOLS, operands
            return step.name, operands, *sorted(step.params.items())

        return (
            None if self.has_epilogue else self.problem.stage,
            self.has_float_sums,
            self.is_monotone,
            self.end.code,
            tuple(value.aval.dtype for value in self.constants),
            tuple(place[value] for value in stage_vectors(self.product).values()),
            tuple(map(term, self.steps)),
        )

    def evaluate(self, sums: jax.Array, constants: Sequence[np.ndarray]) -> dict[Value, jax.Array]:
        """Every varying value, [R, C] like `sums`, with `constants` in place of the chain's own."""
        known = {
            value: jnp.broadcast_to(constant.reshape(1, -1), sums.shape)
            for value, constant in zip(self.constants, constants, strict=True)
        }
        _steps.evaluate((step for step in self.steps if step.outputs[0] not in self.varying), known)
        if not self.has_epilogue:
            vectors = {name: known[value][0] for name, value in stage_vectors(self.product).items()}
            sums = self.problem.stage.apply(sums, vectors)[0]
        # The kernel rounds its result as it writes it, and the barrier makes XLA do the same.
        known[self.product.outputs[0]] = lax.optimization_barrier(sums)
        _steps.evaluate((step for step in self.steps if step.outputs[0] in self.varying), known)
        return {value: known[value] for value in self.varying}

    def levels(self, values: dict[Value, jax.Array]) -> jax.Array:
        """From what `evaluate` gives, each code's level: 0 for the lowest value, and so on."""
        x, code = values[self.end.inputs[0]], self.end.code
        return code.encode(x) ^ top_bit_if_signed(code) if code else is_nonnegative(x)


def top_bit_if_signed(code: Code) -> int:
    """The bit that turns a two's complement code into its level and back, or else 0."""
    return 2 ** (code.bits - 1) * (code.encoding == "signed")


def find_chains(graph: Graph) -> list[Chain]:
    found = (chain_to(graph, node) for node in graph.nodes if is_end(node))
    return [chain for chain in found if isinstance(chain, Chain)]


def is_end(node: Node) -> bool:
    problem = node.params["problem"] if node.name == "bnn_binarize" else None
    is_sign = problem is not None and problem.within is None and problem.planes == 1
    return is_sign or node.code is not None


def chain_to(graph: Graph, end: Node) -> Chain | str:
    """The chain that leads to `end`, or why there is none."""
    members, products, pending = set(), set(), list(end.inputs)
    reads_the_input = False
    while pending:
        value = pending.pop()
        if value.constant is not None or value.node in members:
            continue
        if (node := value.node) is None:
            reads_the_input = True
            continue
        members.add(node)
        if node.is_product:
            products.add(node)
            # Its scale and bias must be constants per channel too.
            pending += stage_vectors(node).values()
        elif _steps.is_step(node):
            pending += node.inputs
        elif node.name in ("optimization_barrier", "reduce_min", "bnn_extent"):
            return SCALED_IN_CALL
        else:
            return f"they come from {_DESCRIPTIONS.get(node.name, node.name)}"
    if not products:
        return "they come from the model's input"
    if len(products) + reads_the_input > 1:
        return "they follow a residual or a gate that no epilogue takes"
    (product,) = products
    stage = product.params["problem"].stage
    if not isinstance(stage, Sums | Scale | Epilogue) or 0 in product.outputs[0].shape:
        return "they come from a float layer"
    steps = [node for node in graph.nodes if node in members and node is not product]
    if (varying := _varying_values(product, steps)) is None:
        return "a step before them mixes channels or positions"
    return Chain(product, steps, varying, end)


def stage_vectors(product: Node) -> dict[str, Value]:
    problem = product.params["problem"]
    names = problem.stage.vectors if problem.stage else ()
    return {name: problem.named(product.inputs)[name] for name in names}


def _varying_values(product: Node, steps: list[Node]) -> set[Value] | None:
    """The values that depend on the sums; None if a step mixes channels or positions."""
    (sums,) = product.outputs
    channels = sums.shape[-1]
    # Each varying value's last reshape or pool: two values line up only if that is the same.
    last_move = {sums: product}
    per_channel: set[Value] = set()  # the constants that are not one number throughout

    for node in (*steps, product):
        operands = list(stage_vectors(product).values()) if node is product else node.inputs
        for value in operands:
            if value.constant is not None and math.prod(value.shape) != 1:
                if value.shape[-1] != channels or math.prod(value.shape) != channels:
                    return None
                per_channel.add(value)
        if node is product:
            break
        (result,), moved = node.outputs, [value for value in operands if value in last_move]
        if not moved:
            if node.name in POOLS:
                return None
            if not per_channel.isdisjoint(operands):
                if not _steps.keeps_last_axis(node):
                    return None
                per_channel.add(result)
        elif node.name in ELEMENTWISE or node.name == "pvary":
            moves = {last_move[value] for value in moved}
            if len(moves) > 1 or any(value.shape != result.shape for value in moved):
                return None
            last_move[result] = moves.pop()
        elif _steps.pools_positions(node, channels) or (
            _steps.is_reshape(node) and not _splits_channels(sums)
        ):
            last_move[result] = node
        else:
            return None
    return set(last_move)


def _splits_channels(sums: Value) -> bool:
    return sums.aval.sharding.spec[-1] is not None

"""Finds the chain of operations from a packed product's sums to the next `binarize`.

Along a chain, each element depends only on one sum and on that sum's channel, apart from max-pools
that pick one sum of several. So the whole chain can be tried on sums [R, channels] of our choice.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._problem import Product
from bnnjax._core._stages import Scale, Sums
from bnnjax.deploy.fuse._constants import PLACEMENTS
from bnnjax.deploy.fuse._graph import Graph, Node, Value

_POOLS = ("reduce_window_max", "reduce_max")

# With all other operands constant, these never rise and then fall, rounding included.
_MONOTONE = frozenset(
    {"add", "sub", "mul", "neg", "max", "min", "clamp", "sign", "round", "floor", "ceil"}
    | {"gt", "ge", "lt", "le", "copy", "name"}
)
_ELEMENTWISE = _MONOTONE.union(
    {"div", "abs", "square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p"}
    | {"tanh", "logistic", "erf", "erfc", "eq", "ne", "and", "or", "not", "xor", "is_finite"}
    | {"select_n", "convert_element_type", "bitcast_convert_type", "reduce_precision"}
)


@dataclass(frozen=True)
class Chain:
    product: Node
    steps: list[Node]  # in order; those that only spread a constant are among them
    varying: set[Value]  # the values that depend on the sums
    signed: Value  # the value whose signs are taken
    binarize: Node

    @property
    def problem(self) -> Product:
        return self.product.params["problem"]

    @property
    def factors(self) -> list[Value]:
        """The operands that the sums come from."""
        operands = self.problem.named(self.product.inputs)
        return [operands[name] for name in self.problem.without_stage().operands]

    @property
    def has_float_sums(self) -> bool:
        """They do with float activations, and with block scales."""
        return self.problem.accumulator == np.float32

    @property
    def channels(self) -> int:
        return self.product.outputs[0].shape[-1]

    @property
    def pools(self) -> list[Node]:
        return [step for step in self.steps if step.name in _POOLS]

    @property
    def is_monotone(self) -> bool:
        """Whether the form of the steps shows that no channel's sign can change twice."""
        return all(self._is_monotone(step) for step in self.steps if self._varies(step))

    @functools.cached_property
    def constants(self) -> list[Value]:
        """Each is one number, or has one for each channel."""
        read = [*_stage_operands(self.product).values()]
        read += [value for step in self.steps for value in step.inputs]
        return [value for value in dict.fromkeys(read) if value.constant is not None]

    @functools.cached_property
    def formula(self) -> Hashable:
        """Equal for chains that differ only in their shapes and their constants."""
        results = (node.outputs[0] for node in (self.product, *self.steps))
        place = {value: i for i, value in enumerate((*self.constants, *results))}

        def term(step: Node) -> Hashable:
            operands = tuple(place[value] for value in step.inputs)
            if step.name not in _ELEMENTWISE:
                return step.name in _POOLS, operands
            return step.name, operands, *sorted(step.params.items())

        return (
            self.problem.stage,
            self.problem.accumulator,
            tuple(value.aval.dtype for value in self.constants),
            tuple(place[value] for value in _stage_operands(self.product).values()),
            tuple(map(term, self.steps)),
        )

    def evaluate(self, sums: jax.Array, constants: Sequence[np.ndarray]) -> dict[Value, jax.Array]:
        """Every varying value, [R, C] like `sums`, with `constants` in place of the chain's own.

        Pools and reshapes pass their operand on unchanged.
        """
        known = {
            value: jnp.broadcast_to(constant.reshape(1, -1), sums.shape)
            for value, constant in zip(self.constants, constants, strict=True)
        }

        def run(steps: list[Node]) -> None:
            for step in steps:
                operands = [known[value] for value in step.inputs]
                results = step.run_unsharded(*operands) if step.name in _ELEMENTWISE else operands
                known[step.outputs[0]] = results[0]

        run([step for step in self.steps if not self._varies(step)])
        vectors = {name: known[value][0] for name, value in _stage_operands(self.product).items()}
        # The barrier stands for the kernel's edge, where its result is rounded and written.
        result = lax.optimization_barrier(self.problem.stage.apply(sums, vectors)[0])
        known[self.product.outputs[0]] = result
        run([step for step in self.steps if self._varies(step)])
        return {value: known[value] for value in self.varying}

    def _varies(self, step: Node) -> bool:
        return step.outputs[0] in self.varying

    def _is_monotone(self, step: Node) -> bool:
        if step.name not in _ELEMENTWISE:
            return True
        first, *rest = (value in self.varying for value in step.inputs)
        dtype = step.outputs[0].aval.dtype  # integers could wrap around
        if sum(rest, first) > 1 or jnp.issubdtype(dtype, jnp.integer):
            return False
        if step.name in ("div", "select_n"):
            return first and (step.name == "div" or len(rest) == 2)
        if step.name == "convert_element_type":
            return bool(jnp.issubdtype(dtype, jnp.floating))
        return step.name in _MONOTONE


def find_chains(graph: Graph) -> list[Chain]:
    users = graph.users()
    ends = (node for node in graph.nodes if node.name == "bnn_binarize")
    return [chain for end in ends if (chain := _chain_to(graph, end, users))]


def _chain_to(graph: Graph, binarize: Node, users: dict[Value, set[Node | None]]) -> Chain | None:
    """The chain that ends in `binarize`, if there is one and nothing else reads its values."""
    members, products, pending = set(), set(), list(binarize.inputs)
    while pending:
        value = pending.pop()
        if value.constant is not None or value.node in members:
            continue
        if (node := value.node) is None:
            return None
        members.add(node)
        if node.name in ("bnn_matmul", "bnn_conv"):
            products.add(node)
            pending += _stage_operands(
                node
            ).values()  # its scale and bias must be constants per channel too
        elif _is_step(node):
            pending += node.inputs
        else:
            return None
    if len(products) != 1:
        return None
    (product,) = products
    if (
        not isinstance(product.params["problem"].stage, Sums | Scale)
        or 0 in product.outputs[0].shape
    ):
        return None

    steps = [n for n in graph.nodes if n in members and n is not product]
    varying = _varying_values(product, steps)
    if varying is None or any(not users[value] <= {*steps, binarize} for value in varying):
        return None
    return Chain(product, steps, varying, binarize.inputs[0], binarize)


def _stage_operands(product: Node) -> dict[str, Value]:
    problem = product.params["problem"]
    return {name: problem.named(product.inputs)[name] for name in problem.stage.vectors}


def _is_step(node: Node) -> bool:
    names = (*_POOLS, "broadcast_in_dim", *PLACEMENTS, *_ELEMENTWISE)
    return len(node.outputs) == 1 and (node.name in names or _is_reshape(node))


def _is_reshape(node: Node) -> bool:
    """Whether the node keeps its operand's elements, in their order."""
    if node.name == "broadcast_in_dim":
        axes = list(node.params["broadcast_dimensions"])
        return axes == sorted(axes) and node.inputs[0].aval.size == node.outputs[0].aval.size
    return node.name == "squeeze" or (node.name == "reshape" and node.params["dimensions"] is None)


def _varying_values(product: Node, steps: list[Node]) -> set[Value] | None:
    """The values that depend on the sums; None if a step mixes channels or positions."""
    (sums,) = product.outputs
    channels = sums.shape[-1]
    # Each varying value's last reshape or pool: two values line up only if that is the same.
    last_move = {sums: product}
    per_channel: set[Value] = set()  # the constants that are not one number throughout

    for node in (*steps, product):
        operands = list(_stage_operands(product).values()) if node is product else node.inputs
        for value in operands:
            if value.constant is not None and math.prod(value.shape) != 1:
                if value.shape[-1] != channels or math.prod(value.shape) != channels:
                    return None
                per_channel.add(value)
        if node is product:
            break
        (result,), moved = node.outputs, [value for value in operands if value in last_move]
        if not moved:
            if node.name in _POOLS:
                return None
            if not per_channel.isdisjoint(operands):
                if not _keeps_last_axis(node):
                    return None
                per_channel.add(result)
        elif node.name in _ELEMENTWISE or node.name == "pvary":
            moves = {last_move[value] for value in moved}
            if len(moves) > 1 or any(value.shape != result.shape for value in moved):
                return None
            last_move[result] = moves.pop()
        elif _pools_positions(node, channels) or (_is_reshape(node) and not _splits_channels(sums)):
            last_move[result] = node
        else:
            return None
    return set(last_move)


def _keeps_last_axis(node: Node) -> bool:
    """For a step on constants that vary along their last axis alone."""
    if node.name in _ELEMENTWISE or node.name in PLACEMENTS:
        return True
    operand, result = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return node.params["broadcast_dimensions"][-1] == len(result) - 1
    return operand[-1] == result[-1]


def _pools_positions(node: Node, channels: int) -> bool:
    """Whether this is a max-pool within each channel, with no window that is all padding."""
    if node.name not in _POOLS or (shape := node.inputs[0].shape)[-1] != channels:
        return False
    params = node.params
    if node.name == "reduce_max":
        return len(shape) - 1 not in params["axes"]
    window, padding = params["window_dimensions"], params["padding"]
    return (
        window[-1] == params["window_strides"][-1] == 1
        and set(params["base_dilation"]) | set(params["window_dilation"]) == {1}
        and all(
            0 <= edge < size for size, pair in zip(window, padding, strict=True) for edge in pair
        )
    )


def _splits_channels(sums: Value) -> bool:
    return sums.aval.sharding.spec[-1] is not None

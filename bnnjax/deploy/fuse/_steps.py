"""The kinds of operation that may lie between a product and the next layer's bits."""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax.deploy.fuse._constants import PLACEMENTS, on_host
from bnnjax.deploy.fuse._graph import Node, Value

POOLS = ("reduce_window_max", "reduce_max")

# With all other operands constant, these never rise and then fall, rounding included.
_MONOTONE = frozenset(
    {"add", "sub", "mul", "neg", "max", "min", "clamp", "sign", "round", "floor", "ceil"}
    | {"gt", "ge", "lt", "le", "copy", "name"}
)
ELEMENTWISE = _MONOTONE.union(
    {"div", "abs", "square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p"}
    | {"tanh", "logistic", "erf", "erfc", "eq", "ne", "and", "or", "not", "xor", "is_finite"}
    | {"select_n", "convert_element_type", "bitcast_convert_type", "reduce_precision"}
)


def is_step(node: Node) -> bool:
    names = (*POOLS, "broadcast_in_dim", *PLACEMENTS, *ELEMENTWISE)
    return len(node.outputs) == 1 and (node.name in names or is_reshape(node))


def is_reshape(node: Node) -> bool:
    """Whether the node keeps its operand's elements, in their order."""
    if node.name == "broadcast_in_dim":
        axes = list(node.params["broadcast_dimensions"])
        return axes == sorted(axes) and node.inputs[0].aval.size == node.outputs[0].aval.size
    return node.name == "squeeze" or (node.name == "reshape" and node.params["dimensions"] is None)


def keeps_last_axis(node: Node) -> bool:
    """Whether a constant with an entry per channel still has those on its last axis afterwards."""
    if node.name in ELEMENTWISE or node.name in PLACEMENTS:
        return True
    operand, result = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return node.params["broadcast_dimensions"][-1] == len(result) - 1
    return operand[-1] == result[-1]


def pools_positions(node: Node, channels: int) -> bool:
    """Whether this is a max-pool within each channel, with no window that is all padding."""
    if node.name not in POOLS or (shape := node.inputs[0].shape)[-1] != channels:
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


def per_channel(value: Value, channels: int) -> Value | None:
    """The constant that `value` is or broadcasts, if it is a scalar or a vector of channels."""
    node = value.node
    if value.constant is not None:
        size = math.prod(value.shape)
        return value if size == 1 or size == value.shape[-1] == channels else None
    if node is None or node.name != "broadcast_in_dim":
        return None
    found = per_channel(node.inputs[0], channels)
    return found if found and (found.aval.size == 1 or keeps_last_axis(node)) else None


def evaluate(steps: Iterable[Node], known: dict[Value, jax.Array]) -> None:
    """Adds the steps' results to `known`, whose arrays all have one shape.

    Pools, reshapes and broadcasts pass their operand on unchanged.
    """
    for step in steps:
        operands = [known[value] for value in step.inputs]
        results = step.run_unsharded(*operands) if step.name in ELEMENTWISE else operands
        known[step.outputs[0]] = results[0]


def are_monotone(steps: Sequence[Node], source: Value) -> bool:
    """Whether every result is monotone in `source`, whatever the constants are.

    All values are taken to be finite, so a test for NaN or infinity counts as false.
    """
    varying: set[Value] = {source}
    false: set[Value] = set()
    for step in steps:
        operands, (result,) = step.inputs, step.outputs
        if _tests_for_nan_or_infinity(step):
            false.add(result)
        elif step.name == "select_n" and operands[0] in false:
            varying.update([result] if operands[1] in varying else [])
        elif any(flags := [value in varying for value in operands]):
            if step.name in ELEMENTWISE and not _is_monotone(step, flags):
                return False
            varying.add(result)
    return True


def _tests_for_nan_or_infinity(step: Node) -> bool:
    if step.name == "eq" and (other := per_channel(step.inputs[1], 1)):
        return bool(np.isinf(on_host(other).astype(np.float64)))
    return step.name == "ne" and step.inputs[0] is step.inputs[1]


def _is_monotone(step: Node, varying: list[bool]) -> bool:
    before, after = step.inputs[0].aval.dtype, step.outputs[0].aval.dtype
    if step.name == "convert_element_type":  # a float saturates, but an integer wraps around
        return jnp.issubdtype(after, jnp.floating) or (
            jnp.issubdtype(before, jnp.floating) and jnp.issubdtype(after, jnp.integer)
        )
    if sum(varying) > 1 or jnp.issubdtype(after, jnp.integer):
        return False
    if step.name in ("div", "select_n"):
        return varying[0] and (step.name == "div" or len(varying) == 3)
    return step.name in _MONOTONE

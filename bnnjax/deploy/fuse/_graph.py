"""A traced function as one flat list of operations, which is easy to rewrite and to run again."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, Sharding

from bnnjax._core._code import Code, Encoding
from bnnjax._core._epilogue import MOST_BITS
from bnnjax._dispatch import _internals
from bnnjax.arrays._packed import packer_name

# These calls are not inlined, so that they can be told from other arithmetic.
_PACKERS = {
    packer_name(code, -1): code
    for bits in range(1, MOST_BITS + 1)
    for code in (Code(bits, encoding) for encoding in get_args(Encoding))
}


@dataclass(eq=False)
class Value:
    """An input, a constant, or a result of `node`."""

    aval: Any
    node: "Node | None" = None
    constant: Any = None

    @classmethod
    def of(cls, constant: np.ndarray) -> "Value":
        return cls(jax.core.ShapedArray(constant.shape, constant.dtype), constant=constant)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def sharding(self) -> NamedSharding | None:
        """None unless the value is split over an explicit mesh."""
        return self.aval.sharding if any(self.aval.sharding.spec) else None


@dataclass(eq=False)
class Node:
    equation: JaxprEqn  # for its primitive and parameters; `inputs` and `outputs` replace its own
    inputs: list[Value]
    outputs: list[Value]
    rewritten: Callable[..., jax.Array] | None = None  # runs in place of the primitive

    @property
    def name(self) -> str:
        return "rewritten" if self.rewritten else self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def is_product(self) -> bool:
        return self.name in ("bnn_matmul", "bnn_conv", "bnn_float_conv")

    @property
    def code(self) -> Code | None:
        """For a node that packs values of a few bits along their last axis, their code."""
        return _PACKERS.get(self.params["name"]) if self.name == "jit" else None

    def run(self, *operands: Any, **changes: Any) -> list[Any]:
        if self.rewritten:
            return [self.rewritten(*operands)]
        return _internals.bind(self.equation, operands, **changes)

    def run_unsharded(self, *operands: Any) -> list[Any]:
        shardings = (name for name, value in self.params.items() if isinstance(value, Sharding))
        return self.run(*operands, **dict.fromkeys(shardings))


Users = dict[Value, set[Node | None]]


class Graph:
    """The operations of a closed jaxpr in order, with nested calls inlined. Forward pass only."""

    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self._signs: dict[Any, list[Value]] = {}
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr.jaxpr, jaxpr.consts, self.inputs)
        self.prune()

    def prune(self) -> None:
        """Drops the nodes that neither an output nor an effect needs."""
        self.nodes = needed(self.nodes, self.outputs, keep_effects=True)

    def append(self, function: Callable[..., jax.Array], *inputs: Value) -> Value:
        """Adds the operations of `function(*inputs)` at the end, and returns their result."""
        return self._append_all(function, inputs)[0]

    def _append_all(self, function: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        shapes = (jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in inputs)
        traced = jax.make_jaxpr(function)(*shapes)
        return self._inline(traced.jaxpr, traced.consts, inputs)

    def expand(self, functions: Mapping[Node, Callable[..., Any]]) -> None:
        """Puts the operations of each function in the place of its node."""
        nodes, self.nodes = self.nodes, []
        new: dict[Value, Value] = {}
        for node in nodes:
            node.inputs = [new.get(value, value) for value in node.inputs]
            if node in functions:
                results = self._append_all(functions[node], node.inputs)
                new.update(zip(node.outputs, results, strict=True))
            else:
                self.nodes.append(node)
        self.outputs = [new.get(value, value) for value in self.outputs]

    def replace(self, node: Node, function: Callable[..., jax.Array], inputs: list[Value]) -> None:
        """Puts the operations of `function(*inputs)` in the place of a node with one result."""
        place = self.nodes.index(node)
        self.nodes, later = self.nodes[:place], self.nodes[place:]
        self._signs.clear()  # the cached bits may be computed after this node
        node.inputs = [self.append(function, *inputs)]
        node.rewritten = lambda result: result
        self.nodes += later

    def users(self) -> Users:
        """The nodes that read each value. None stands for the caller."""
        users: Users = collections.defaultdict(set)
        for value in self.outputs:
            users[value].add(None)
        for node in self.nodes:
            for value in node.inputs:
                users[value].add(node)
        return users

    def __call__(self, *arguments: Any) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))

        def read(value: Value) -> Any:
            array = known[value] if value.constant is None else value.constant
            # A folded constant was computed off the mesh.
            is_given = value.node is None and isinstance(value.aval, jax.core.ShapedArray)
            if is_given and value.sharding and jax.typeof(array).sharding.mesh.empty:
                return jax.sharding.reshard(array, value.sharding)
            return array

        for node in self.nodes:
            with _internals.settings_of(node.equation):
                known.update(zip(node.outputs, node.run(*map(read, node.inputs)), strict=True))
        return [read(value) for value in self.outputs]

    def _inline(
        self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Value]
    ) -> list[Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, constant=constant)

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            results = self._add(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        node = Node(equation, inputs, [])
        if not node.code and (body := _internals.body_of(equation)):
            return self._inline(*body, inputs)
        if name in ("stop_gradient", "copy"):
            return inputs
        node.outputs = [Value(variable.aval, node) for variable in equation.outvars]
        self.nodes.append(node)
        if name == "bnn_binarize" or node.code:  # branches that pack the same value share its bits
            return self._signs.setdefault((inputs[0], node.code or params["problem"]), node.outputs)
        return node.outputs


def needed(
    nodes: Sequence[Node], values: Iterable[Value], keep_effects: bool = False
) -> list[Node]:
    """Those of `nodes` that `values` are computed by, in order."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        is_read = any(value in wanted and value.constant is None for value in node.outputs)
        if is_read or (keep_effects and node.equation.effects):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]

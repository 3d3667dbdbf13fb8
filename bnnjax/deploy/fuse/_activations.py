"""Recognizes GELU and SiLU by their values, since every library spells them in its own way.

Only smooth operations are followed, so two functions that agree on the probes agree between them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bnnjax._core._epilogue import Step
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Node, Users, Value
from bnnjax.deploy.fuse._steps import per_channel

_MOST_OPERATIONS = 16
_SMOOTH: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(np, name) for name in ("exp", "tanh", "square")},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    **dict.fromkeys(["pow", "integer_pow"], np.power),
    "div": np.divide,
    "logistic": lambda x: (1 + np.tanh(x / 2)) / 2,
}
_X = np.outer([-1, 1], np.geomspace(0.01, 100, 24)).reshape(-1)
_VALUES = {
    Step.GELU: _X * _SMOOTH["erfc"](-_X / 2**0.5) / 2,
    Step.TANH_GELU: _X * (1 + np.tanh((2 / np.pi) ** 0.5 * (_X + 0.044715 * _X**3))) / 2,
    Step.SILU: _X * _SMOOTH["logistic"](_X),
}


def activation_after(x: Value, users: Users) -> tuple[Step, list[Node]] | None:
    """The activation that is the only reader of `x`, and its nodes. The last gives its result."""
    known: dict[Value, Any] = {x: _X}
    nodes: list[Node] = []

    def probed(value: Value) -> Any:
        scalar = per_channel(value, 1)
        return known.get(value) if scalar is None else float(on_host(scalar).item())

    def is_next(node: Node | None) -> bool:
        if node is None or node in nodes or node.name not in _SMOOTH:
            return False
        return node.outputs[0].aval == x.aval and all(probed(v) is not None for v in node.inputs)

    while len(nodes) < _MOST_OPERATIONS:
        readers = [node for value in known for node in users[value]]
        if not (node := next(filter(is_next, readers), None)):
            return None
        exponent = [node.params["y"]] if node.name == "integer_pow" else []
        with np.errstate(all="ignore"):
            y = known[node.outputs[0]] = _SMOOTH[node.name](*map(probed, node.inputs), *exponent)
        nodes.append(node)
        for step, values in _VALUES.items() if set(readers) <= set(nodes) else ():
            if (abs(y - values) <= 2e-7 * abs(_X)).all():
                return step, nodes
    return None

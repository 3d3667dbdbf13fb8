"""Where an epilogue may begin and end without changing a last bit.

A kernel rounds what it reads and writes to float32. XLA does not round a product before it adds it,
and it merges neighbouring constants, even across reshapes. An edge must not cut through either.
"""

from collections.abc import Callable, Iterable

from bnnjax.deploy.fuse._constants import PLACEMENTS
from bnnjax.deploy.fuse._graph import Node, Value
from bnnjax.deploy.fuse._steps import ELEMENTWISE

Users = dict[Value, set[Node | None]]

_SUMS = {"reduce_sum", "reduce_window_sum"}  # XLA merges the arithmetic around these into them
_ADDITIONS = {"add", "sub"} | _SUMS
# XLA looks through these.
_MOVES = (
    {"reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "tile", "neg", "copy", "name"}
    | {"slice", "dynamic_slice", "split", "unstack", "gather", "concatenate", "stack", "pad"}
    | {"convert_element_type", *PLACEMENTS}
)
# Any other function, such as a power, may end in a multiplication.
_ROUNDED = {"add", "sub", "max", "min", "clamp", "select_n", "abs", "sign", "round", "floor"}
_UNROUNDED = ELEMENTWISE - _ROUNDED | _SUMS


def is_rounded(value: Value) -> bool:
    """Whether XLA too would have it in float32, before adding it to another."""
    names = _past_moves([value.node], lambda node: (value.node for value in node.inputs))
    return _UNROUNDED.isdisjoint(names)


def merges_with_readers(value: Value, users: Users) -> bool:
    """Whether XLA would merge the steps that lead to `value` with those that follow it."""
    names = _past_moves(users[value], lambda node: (n for v in node.outputs for n in users[v]))
    if not is_rounded(value):
        return not {*_ADDITIONS, "mul", "div"}.isdisjoint(names)
    return len(names) == 1 and names[0] in _ADDITIONS


def _past_moves(
    first: Iterable[Node | None], beyond: Callable[[Node], Iterable[Node | None]]
) -> list[str]:
    """The names of the nearest nodes that are no moves. An input or an output has an empty one."""
    seen, pending = set(), list(first)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += beyond(node) if node and node.name in _MOVES else ()
    return [name for node in seen if (name := node.name if node else "") not in _MOVES]

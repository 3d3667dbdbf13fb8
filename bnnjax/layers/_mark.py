"""How linen variables say which kernels are quantized, and where they keep calibrated scales.

A linen module shows its layers only when it is called. So a `Mark` lies beside each quantized
kernel in the params, and tells `freeze`, `calibrate`, `save` and `optim` what the layer is.

What `calibrate` chooses lies in the collection `COLLECTION`, where no optimizer reaches it. While
a model runs or is worked on, and once it is frozen, that state is moved into the marks. There a
`nn.scan` that knows only of the params carries it along.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from flax import serialization, traverse_util
from flax.core import FrozenDict

from bnnjax._core._inputs import shown
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import RESTORE_ADVICE
from bnnjax.layers._quantizers import NAMES, AnyQuantizer, fields_of

MARK = "kernel_quantizer"  # its key in a layer's params
COLLECTION = "quantizers"
# In a mark's state: zeros that have a chosen array's shape once the layer is calibrated. They stay
# in the params, so that a layer notices if it is called without the collection.
CALIBRATED = "calibrated"

Variables = Mapping[str, Any]


def not_stored(x: jax.Array) -> jax.Array:
    """Stands for a user's own quantizer in a mark that was loaded from a file."""
    raise NotImplementedError


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Mark:
    """A pytree, whose children are the entries of `state`."""

    input_quantizer: AnyQuantizer = dataclasses.field(compare=False)
    kernel_quantizer: AnyQuantizer
    arrangement: Arrangement
    weight: str  # the kernel's key
    features: int  # of the input
    settings: FrozenDict[str, Any] | None  # the `settings_of` the layer, if they are known
    is_converted: bool = False  # whether the module must put our layer in the place of its own
    is_frozen: bool = False
    implementation: Implementation | None = None
    observer: Callable[..., None] | None = None
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # The input quantizer is compared by this, since each `init` may make a user's function anew.
    _input_fields: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["_input_fields"] = str(fields_of(self.input_quantizer))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _with(self, state: Mapping[str, Any]) -> Self:
        """Quicker than `replace`, since this runs in every call of a jitted function."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), state=state)
        return copy

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = tuple(sorted(self.state))
        children = [(jax.tree_util.DictKey(name), self.state[name]) for name in names]
        return children, (self._with({}), names)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        return static[0]._with(dict(zip(static[1], children, strict=True)))


def _from_state(mark: Mark, state: dict[str, Any]) -> Mark:
    if set(state) != set(mark.state):
        raise ValueError(
            f"The checkpoint has {sorted(state)} at {serialization.current_path()}, but the "
            f"variables have {sorted(mark.state)}. Restore it into a model with the same "
            f"quantizers. {RESTORE_ADVICE}"
        )
    return mark.replace(state=serialization.from_state_dict(dict(mark.state), state))


serialization.register_serialization_state(
    Mark, lambda mark: serialization.to_state_dict(dict(mark.state)), _from_state
)


def is_marked(node: Any) -> bool:
    """Whether this is the params of one quantized layer."""
    return isinstance(node, Mapping) and MARK in node and ("kernel" in node or "embedding" in node)


def mark_in(params: Mapping[str, Any], layer: str) -> Mark:
    if not isinstance(mark := params[MARK], Mark):
        raise ValueError(
            f"The variables no longer say how {shown(layer)} is quantized. Restore a checkpoint "
            "into the tree from the module's init, as flax.serialization.from_bytes and "
            "bnnjax.restore do, not as raw dicts."
        )
    return mark


def with_state_in_marks(variables: Variables) -> Variables:
    if COLLECTION not in variables:
        return variables
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    for key in [key for key in entries if key[0] == COLLECTION and len(key) > 2]:
        _, *path, side, name = key
        if isinstance(mark := entries.get(("params", *path, MARK)), Mark):
            own = {**mark.state.get(side, {}), name: entries.pop(key)}
            entries["params", *path, MARK] = mark.replace(state={**mark.state, side: own})
    return _like(variables, entries)


def with_state_in_collection(variables: Variables) -> Variables:
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    for key, mark in list(entries.items()):
        if key[0] == "params" and isinstance(mark, Mark) and not mark.is_frozen:
            rest = dict(mark.state)
            for side in set(NAMES) & set(rest):
                entries |= {(COLLECTION, *key[1:-1], side, n): x for n, x in rest.pop(side).items()}
            entries[key] = mark.replace(state=rest)
    return _like(variables, entries)


def _like(variables: Variables, entries: dict[Any, Any]) -> Variables:
    nested = traverse_util.unflatten_dict(entries)
    return FrozenDict(nested) if isinstance(variables, FrozenDict) else nested

"""How a tree of params says which weights are quantized, and where it keeps calibrated scales.

A linen module, or a function, shows its layers only when it is called. So a `Mark` lies beside each
quantized weight, and tells `freeze`, `calibrate`, `save` and `optim` what the layer is. A linen
layer's params hold the mark as an entry. Any other weight shares a `Box` with its mark.

What `calibrate` chooses lies where no optimizer reaches it: in linen's collection `COLLECTION`, or
in a converted function. While a model runs or is worked on, and once it is frozen, that state is
moved into the marks. There a `scan` that knows only of the params carries it along.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util
from flax.core import FrozenDict

from bnnjax._core._inputs import Coded, shown
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import RESTORE_ADVICE, computes_on_values
from bnnjax.layers._quantizers import NAMES, AnyQuantizer, fields_of
from bnnjax.quant._uniform import is_chosen

MARK = "kernel_quantizer"  # the mark's key in a layer's params
COLLECTION = "quantizers"
WEIGHTS = ("kernel", "embedding")  # the keys that a marked weight may have
# In a mark's state: zeros that have a chosen array's shape once the layer is calibrated. They stay
# in the params, so that a layer notices if it is called without the collection.
CALIBRATED = "calibrated"

_SIDES = [(side,) for side in NAMES]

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
    is_converted: bool = False  # whether these quantizers take the place of any that a layer has
    is_rewritten: bool = False  # whether the layer is none of ours, so its product is in float
    # Whether only one product reads the weight, so that `calibrate` may adjust it for that product.
    may_move: bool = dataclasses.field(default=True, compare=False)
    is_guessed: bool = dataclasses.field(default=False, compare=False)  # no call reached the layer
    is_frozen: bool = False
    implementation: Implementation | None = None
    observer: Callable[..., None] | None = None
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Compared in place of the input quantizer, since each `init` may make a user's function anew.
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


@jax.tree_util.register_pytree_with_keys_class
class Box:
    """A converted weight, with its mark. It reads as that weight: the latent one, or the frozen."""

    __array_priority__ = 100

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = dict(entries)

    @property
    def weight(self) -> Any:
        return next(self.entries[key] for key in WEIGHTS if key in self.entries)

    shape = property(lambda self: self.weight.shape)
    dtype = property(lambda self: self.weight.dtype)
    ndim = property(lambda self: self.weight.ndim)
    size = property(lambda self: self.weight.size)
    nbytes = property(lambda self: self.weight.nbytes)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.weight[...])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.weight[...], dtype)

    def __repr__(self) -> str:
        return f"Box({self.weight!r})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(self.entries))
        return [(jax.tree_util.DictKey(name), self.entries[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Any) -> Self:
        return cls(dict(zip(names, children, strict=True)))


computes_on_values(Box)
serialization.register_serialization_state(
    Box,
    lambda box: serialization.to_state_dict(box.entries),
    lambda box, state: Box(serialization.from_state_dict(box.entries, state)),
)


def is_marked(node: Any) -> bool:
    """Whether this is the params of one quantized layer, or a box."""
    has_mark = isinstance(node, Mapping) and MARK in node
    return isinstance(node, Box) or (has_mark and any(key in node for key in WEIGHTS))


def entries_of(node: Any) -> Any:
    return node.entries if isinstance(node, Box) else node


def unboxed(tree: Any, where: Callable[[Any], bool] = lambda _: True) -> Any:
    """Replaces each box whose keys `where` accepts with its bare weight."""
    return jax.tree.map_with_path(
        lambda keys, x: x.weight if isinstance(x, Box) and where(keys) else x,
        tree,
        is_leaf=lambda node: isinstance(node, Box),
    )


def mark_in(params: Mapping[str, Any], layer: str) -> Mark:
    if not isinstance(mark := params[MARK], Mark):
        raise ValueError(
            f"The variables no longer say how {shown(layer)} is quantized. Restore a checkpoint "
            "into the tree from the module's init, as flax.serialization.from_bytes and "
            "bnnjax.restore do, not as raw dicts."
        )
    return mark


def _map_marks(function: Callable[[tuple[str, ...], Mark], Mark], tree: Any) -> Any:
    """`function` also gets the path of the mark's layer."""

    def mapped(keys: Any, node: Any) -> Any:
        if not isinstance(node, Mark):
            return node
        return function(tuple(jax.tree_util.keystr((key,), simple=True) for key in keys[:-1]), node)

    return jax.tree.map_with_path(mapped, tree, is_leaf=lambda node: isinstance(node, Mark | Coded))


def with_state(params: Any, collection: Variables) -> tuple[Any, Variables]:
    """Moves the quantizers' state into the marks. Also returns the state that has no mark."""
    left = traverse_util.flatten_dict(collection, is_leaf=lambda path, _: path[-1:] in _SIDES)

    def filled(path: tuple[str, ...], mark: Mark) -> Mark:
        sides = (side for side in NAMES if (*path, side) in left and not mark.is_frozen)
        return mark.replace(state={**mark.state, **{n: dict(left.pop((*path, n))) for n in sides}})

    return (_map_marks(filled, params) if left else params), traverse_util.unflatten_dict(left)


def without_state(params: Any) -> tuple[Any, Variables]:
    """The reverse of `with_state`, for the layers that are not frozen."""
    taken = {}

    def emptied(path: tuple[str, ...], mark: Mark) -> Mark:
        sides = () if mark.is_frozen else mark.state.keys() & NAMES
        taken.update({(*path, side): mark.state[side] for side in sides})
        return mark.replace(state={name: x for name, x in mark.state.items() if name not in sides})

    return _map_marks(emptied, params), traverse_util.unflatten_dict(taken)


def with_state_in_marks(variables: Variables) -> Variables:
    if COLLECTION not in variables:
        return variables
    return _with(variables, *with_state(variables["params"], variables[COLLECTION]))


def with_state_in_collection(variables: Variables) -> Variables:
    params, collection = without_state(variables["params"])
    others = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
    return _with(
        variables,
        params,
        traverse_util.unflatten_dict(others | traverse_util.flatten_dict(collection)),
    )


def _with(variables: Variables, params: Any, collection: Variables) -> Variables:
    own = {**variables, "params": params, COLLECTION: collection}
    own = {name: x for name, x in own.items() if x or name != COLLECTION}
    return FrozenDict(own) if isinstance(variables, FrozenDict) else own


def nested_like(variables: Variables, entries: dict[Any, Any]) -> Variables:
    nested = traverse_util.unflatten_dict(entries)
    return FrozenDict(nested) if isinstance(variables, FrozenDict) else nested


def require_scales(mark: Mark, has_scales: bool, layer: str, stack_rank: int = 0) -> None:
    if is_chosen(mark.state.get(CALIBRATED, 0), stack_rank) and not has_scales:
        raise ValueError(
            f"{layer} is calibrated, but its scales are missing. For linen, they lie in the "
            f"collection {COLLECTION!r}: pass it to apply, and keep it in checkpoints. For a "
            "function, they are the leaves of the one that calibrate returned."
        )

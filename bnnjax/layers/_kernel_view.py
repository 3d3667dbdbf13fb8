"""What `layer.kernel` gives once it is packed: words that can be moved, but not read as weights.

The variable itself stays in the layer, so Flax and `nnx.state` never see these stand-ins.
"""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
from flax import nnx

from bnnjax.layers._frozen import FrozenKernel, KernelFormat, Unreadable

_ABOUT_STORAGE = ("sharding", "device", "devices", "block_until_ready", "delete", "is_deleted")


@dataclasses.dataclass(frozen=True, eq=False)
class Words(FrozenKernel):
    """Stands for `layer.kernel[...]`. It has the shape of the weights."""

    __eq__ = Unreadable._refuse
    __hash__ = object.__hash__

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name) if name in _ABOUT_STORAGE else super().__getattr__(name)


@jax.tree_util.register_pytree_node_class
class KernelView(Unreadable):
    """Stands for the variable, and hands on to it whatever does not read its value."""

    _variable: nnx.Variable
    _format: KernelFormat

    __eq__ = Unreadable._refuse
    __hash__ = object.__hash__

    def __init__(self, variable: nnx.Variable, kernel_format: KernelFormat) -> None:
        vars(self).update(_variable=variable, _format=kernel_format)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._variable)  # so that `isinstance` still finds a variable

    def get_value(self) -> Words:
        return Words(self._variable.get_value(), None, None, self._format)

    def __getitem__(self, index: Any) -> Words:
        return self.get_value() if index is ... else self._refuse()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._variable[index] = unwrapped(value)

    def __getattr__(self, name: str) -> Any:
        if name == "value":
            return self.get_value()
        if name.startswith("__"):
            raise AttributeError(name)
        if (hasattr(jax.Array, name) and not hasattr(nnx.Variable, name)) or name == "shape":
            return getattr(self.get_value(), name)
        found = getattr(self._variable, name)
        return functools.partial(_call_unwrapped, found) if inspect.ismethod(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._variable, name, unwrapped(value))

    def __repr__(self) -> str:
        return repr(self._variable)

    def __reduce__(self) -> Any:
        return KernelView, (self._variable, self._format)

    def tree_flatten(self) -> Any:
        return (self._variable,), self._format

    @classmethod
    def tree_unflatten(cls, kernel_format: KernelFormat, children: Any) -> "KernelView":
        return cls(children[0], kernel_format)


def unwrapped(value: Any) -> Any:
    """The variable or the array that a stand-in is for. Anything else stays as it is."""
    if type(value) is KernelView:
        return value._variable
    return value.data if isinstance(value, Words) else value


def _call_unwrapped(method: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*map(unwrapped, args), **{name: unwrapped(x) for name, x in kwargs.items()})

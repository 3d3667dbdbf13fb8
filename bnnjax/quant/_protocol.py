"""What a quantizer is, how ours hold their state, and how they get their surrogate gradient."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np
from flax import nnx

from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._inputs import ArrayLike
from bnnjax._core._scales import is_visible
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.quant._numeric import floats

Encoded = PackedArray | QuantizedArray
State = dict[str, Any]  # a quantizer's arrays, by name


@runtime_checkable
class Quantizer(Protocol):
    """What a layer needs to run a quantizer packed. It must be hashable, like a frozen dataclass.

    Any other callable works too, as a quantizer that leaves its side of the product in float.
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """The quantized values, in the dtype of `x`, with the surrogate gradient."""

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        """The same values as a `PackedArray`, or as a `QuantizedArray` if they have a scale.

        `axis` is the axis to pack: -2 for kernels, and -1 for activations, whose codes may also be
        plain int8. `layers.einsum` asks for whichever axis it sums. The caller stops the gradient.
        `implementation` is for `binarize`.
        """


class Role(NamedTuple):
    """How an operand takes part in a product."""

    axis: int  # the summed one: -1 for an input, and -2 for a kernel
    rank: int  # the number of last axes that make up one example, or one kernel


class Stateful(abc.ABC):
    """A quantizer that owns arrays. Each layer has its own copy, and tells it the `Role`."""

    @abc.abstractmethod
    def _state(self) -> State: ...

    @abc.abstractmethod
    def _with(self, state: Mapping[str, Any]) -> Self:
        """A copy that owns `state` instead."""

    @abc.abstractmethod
    def _rounded(self, x: jax.Array, role: Role) -> jax.Array:
        """As `Quantizer.__call__`. It leaves the state as it is."""

    @abc.abstractmethod
    def _encoded(self, x: jax.Array, role: Role, implementation: Implementation | None) -> Encoded:
        """As `Quantizer.encode`."""


class Pytree:
    """Makes a frozen dataclass a pytree, whose leaves are the attributes that `_leaves` names."""

    _leaves: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys_class(cls)

    def _state(self) -> State:
        """The leaves, without any NNX variables around them."""
        leaves = {name: getattr(self, name) for name in self._leaves}
        return {n: x.get_value() if isinstance(x, nnx.Variable) else x for n, x in leaves.items()}

    def _with(self, state: Mapping[str, Any]) -> Self:
        _, (settings, _) = self.tree_flatten_with_keys()
        names = tuple(sorted(state))
        return self.tree_unflatten((settings, names), [state[name] for name in names])

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = self._leaves
        settings = tuple(item for item in vars(self).items() if item[0] not in (*names, "_leaves"))
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], (settings, names)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        self, (settings, names) = object.__new__(cls), static
        vars(self).update(settings, **dict(zip(names, leaves, strict=True)), _leaves=names)
        return self


class Surrogate(Pytree, abc.ABC):
    """A quantizer with a derivative of its own choosing. A sharpness that is annealed is a leaf."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return _with_slope(self._with(self._state()), floats(x))

    def _for_inference(self) -> Self:
        """Replaces an annealed sharpness, which only gradients need, by its value or else 1."""
        copy = self._with({})
        for name, value in self._state().items():
            vars(copy)[name] = float(np.mean(np.asarray(value))) if is_visible(value) else 1.0
        return copy

    @abc.abstractmethod
    def _values(self, x: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        """`tangent` times the slope at `x`. Both have the same dtype, and so has the result."""


@custom_jvp
def _with_slope(quantizer: Surrogate, x: jax.Array) -> jax.Array:
    return quantizer._values(x).astype(x.dtype)


@_with_slope.defjvp
def _with_slope_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    quantizer, x = primals
    return _with_slope(quantizer, x), quantizer._tangent(x, tangents[1])

"""What a quantizer is, and how ours get their surrogate gradient."""

import abc
import functools
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
from flax import nnx

from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._inputs import ArrayLike
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.quant._numeric import floats

Encoded = PackedArray | QuantizedArray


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


class Surrogate(abc.ABC):
    """A quantizer with a derivative of its own choosing."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return _with_slope(self, floats(x), {})

    @abc.abstractmethod
    def _values(self, x: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        """`tangent` times the slope at `x`. Both have the same dtype, and so has the result."""


class Annealed(Surrogate):
    """Mixed into a surrogate whose sharpness is traced or an NNX variable. That is its one leaf."""

    _sharpness: ClassVar[str]  # the field's name

    def __call__(self, x: ArrayLike) -> jax.Array:
        moving = nnx.as_pure({self._sharpness: getattr(self, self._sharpness)})
        return _with_slope(self._fixed(), floats(x), moving)

    def _fixed(self) -> Any:
        """The plain surrogate with the same values."""
        return _with_fields(type(self).__bases__[1], vars(self) | {self._sharpness: 1.0})


@functools.cache
def annealed(kind: Any, name: str) -> type:
    own = type(kind.__name__, (Annealed, kind), {"_sharpness": name})

    def flatten(quantizer: Any) -> tuple[list[Any], Any]:
        return [(jax.tree_util.GetAttrKey(name), getattr(quantizer, name))], quantizer._fixed()

    def unflatten(fixed: Any, leaves: Any) -> Any:
        return _with_fields(own, vars(fixed) | {name: leaves[0]})

    jax.tree_util.register_pytree_with_keys(own, flatten, unflatten)
    return own


def _with_fields(kind: Any, fields: dict[str, Any]) -> Any:
    quantizer = object.__new__(kind)
    vars(quantizer).update(fields)
    return quantizer


@functools.partial(custom_jvp, static=1)
def _with_slope(quantizer: Surrogate, x: jax.Array, moving: dict[str, Any]) -> jax.Array:
    """`moving` replaces fields of the quantizer that only the slope reads."""
    return quantizer._values(x).astype(x.dtype)


@_with_slope.defjvp
def _with_slope_jvp(quantizer: Surrogate, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x, moving), (tangent, _) = primals, tangents
    current = _with_fields(type(quantizer), vars(quantizer) | moving)
    return _with_slope(quantizer, x, moving), current._tangent(x, tangent)

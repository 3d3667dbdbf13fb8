"""What a quantizer is, and how ours get their surrogate gradient."""

import abc
import functools
from typing import Any, Protocol, runtime_checkable

import jax

from bnnjax._core._inputs import ArrayLike
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.quant._numeric import floats, wide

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
        plain int8. The caller stops the gradient. `implementation` is for `binarize`.
        """


class Surrogate(abc.ABC):
    """A quantizer whose derivative is `_slope`. `_slope` gets float32 or float64."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return _with_slope(self, floats(x))

    @abc.abstractmethod
    def _values(self, x: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _slope(self, x: jax.Array) -> jax.Array: ...


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_slope(quantizer: Surrogate, x: jax.Array) -> jax.Array:
    return quantizer._values(x).astype(x.dtype)


@_with_slope.defjvp
def _with_slope_jvp(quantizer: Surrogate, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    return _with_slope(quantizer, x), tangent * quantizer._slope(wide(x)).astype(x.dtype)

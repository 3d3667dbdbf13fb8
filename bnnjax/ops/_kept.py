"""What a layer keeps of an operand for its backward pass: the codes, in place of the floats.

Codes have no tangent, but a second derivative needs the operand's. So a shadow goes with the codes:
an array of the operand's shape, whose elements take no memory and whose tangent is the operand's.
Only a transform can ask for that tangent, so concrete values get no shadow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bnnjax._core import _inputs
from bnnjax._dispatch import _internals
from bnnjax.arrays import PackedArray, QuantizedArray


class Kept(NamedTuple):
    codes: PackedArray | QuantizedArray | jax.Array  # floats, for an operand that has no codes
    shadow: jax.Array | None = None

    @classmethod
    def of(cls, real: jax.Array, codes: Any) -> "Kept":
        if not isinstance(codes, PackedArray | QuantizedArray):
            return cls(real)
        if not _inputs.is_traced(real):
            return cls(codes)
        nothing = lax.stop_gradient(real)[..., None][..., :0].astype(np.uint8)
        empty = lax.convert_element_type(nothing, _internals.empty_dtype(real.dtype))
        return cls(codes, _with_tangent_of.bind(empty, real))

    def values(self, dtype: Any) -> jax.Array:
        if not isinstance(self.codes, PackedArray | QuantizedArray):
            return self.codes
        values = self.codes._values().astype(dtype)
        if self.shadow is None:
            return values
        if (sharding := jax.typeof(self.shadow).sharding).mesh.explicit_axes:
            values = jax.sharding.reshard(values, sharding)
        return _with_tangent_of.bind(values, self.shadow)


def times_kept(
    product: Callable[[jax.Array, jax.Array], jax.Array], tangent: jax.Array, kept: Kept
) -> jax.Array:
    """`product(tangent, values)`. A backward pass keeps the codes, and unpacks them by itself."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def unpacking(tangent: jax.Array, kept: Kept) -> jax.Array:
        return product(tangent, kept.values(tangent.dtype))

    if isinstance(kept.codes, PackedArray | QuantizedArray):
        return unpacking(tangent, kept)
    return product(tangent, kept.codes)


# The first operand, with the tangent of the second. As a `custom_jvp` it would lose its rule inside
# `scan` before jax 0.12, and second derivatives would be silently wrong.
_with_tangent_of = Primitive("bnn_with_tangent_of")


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    return _with_tangent_of.bind(*primals), tangents[1]


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    stacked = (
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    )
    return _with_tangent_of.bind(*stacked), 0


_with_tangent_of.def_impl(lambda value, source: value)
_with_tangent_of.def_abstract_eval(lambda value, source: value)
mlir.register_lowering(_with_tangent_of, lambda ctx, value, source: [value])
ad.primitive_jvps[_with_tangent_of] = _jvp
batching.primitive_batchers[_with_tangent_of] = _batch

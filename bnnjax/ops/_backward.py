"""One term of a product's derivative: the tangent of one operand, times the other operand.

Where that other operand is one plane of bits, the term is a primitive whose transpose is a
`Gradient` problem, and so the backward pass runs on packed kernels. Under any transform that such a
kernel does not serve, the primitive turns back into the product in float.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bnnjax._core._code import Code
from bnnjax._core._gradient import Gradient
from bnnjax._core._problem import FloatConv
from bnnjax._core._scales import is_zero, with_rank
from bnnjax._core._window import Window
from bnnjax._dispatch import _internals, _primitives
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.ops._float_products import FloatDot, FloatProduct, float_product
from bnnjax.ops._kept import Kept, times_kept

_NO_WINDOW = Window((), (), (), ())


def term(
    product: FloatProduct,
    tangent: jax.Array,
    kept: Kept,
    of_kernel: bool,
    implementation: str | None,
) -> jax.Array:
    """The product of `tangent`, which is the kernel's or else the input's, with the other one."""
    is_plain = product.groups == 1 if isinstance(product, FloatConv) else type(product) is FloatDot
    found = _bits_and_scale(kept.codes, per_column=not of_kernel)
    on_mesh = jax.typeof(tangent).sharding.mesh.explicit_axes or any(
        jax.typeof(leaf).sharding.mesh.explicit_axes for leaf in jax.tree.leaves(kept)
    )
    pad_value = getattr(product, "pad_value", 0)
    if pad_value and isinstance(kept.codes, QuantizedArray):
        found = None  # the scale is for the pixels, but not for the padding
    if found is None or not is_plain or on_mesh or implementation not in (None, "native"):
        step = -1 if of_kernel else 1
        return times_kept(lambda *pair: float_product(product, *pair[::step]), tangent, kept)

    bits, scale = found
    x = bits if of_kernel else tangent
    window, code = getattr(product, "window", _NO_WINDOW), Code(1, bits.encoding)
    image = x.shape[1 : 1 + window.rank]
    gradient = Gradient(of_kernel, code, x.shape[-1], image, window, pad_value, product.precision)
    # Inside `shard_map`, the transpose of this cast adds up the devices' gradients.
    varying = [_internals.varying_mesh_axes(jax.typeof(a)) for a in (tangent, bits.words, scale)]
    if missing := frozenset().union(*varying) - varying[0]:
        tangent = lax.pcast(tangent, tuple(missing), to="varying")
    shadow = jax.tree.leaves(kept.shadow)
    return _term.bind(tangent, bits.words, scale, *shadow, gradient=gradient, transposed=False)


def _bits_and_scale(codes: Any, per_column: bool) -> tuple[PackedArray, jax.Array] | None:
    """The bits and scale of 1-bit codes with one scale, or one `per_column`. Otherwise None."""
    scale = jnp.ones(1, np.float32)
    if isinstance(codes, QuantizedArray):
        is_linear = is_zero(codes.zero_point) and is_zero(codes.offset) and not codes._codebook
        if codes.block_size or not is_linear:
            return None
        scale = with_rank(jnp.asarray(codes.scale, np.float32), codes.ndim)
        if any(length != 1 for length in scale.shape[: -1 if per_column else None]):
            return None
        codes, scale = codes.codes, scale.reshape(-1)
    if isinstance(codes, PackedArray) and codes.bits == 1 and codes.axis == -1 - per_column:
        return codes, scale
    return None


# Its operands are the tangent, or the cotangent if `transposed`; the other operand's words and its
# scale; and that one's shadow, if it has any. Activations may have any number of batch axes.
_term = Primitive("bnn_derivative")


def _in_float(*operands: jax.Array, gradient: Gradient, transposed: bool) -> jax.Array:
    """The same value, with every derivative."""
    linear, words, scale, *shadow = operands
    code, axis = gradient.code, -1 if gradient.of_kernel else -2
    bits = PackedArray(words, gradient.depth, code.bits, code.encoding, axis)
    kept = Kept(unchecked_quantized(bits, with_rank(scale, words.ndim)), *shadow)
    return times_kept(gradient.transposed if transposed else gradient.product, linear, kept)


@jax.jit(static_argnames=("gradient", "transposed"))
def _compute(*operands: jax.Array, gradient: Gradient, transposed: bool) -> jax.Array:
    if not transposed:
        return _in_float(*operands, gradient=gradient, transposed=False)
    cotangent, words, scale, *_ = operands
    scale = with_rank(scale, cotangent.ndim).astype(cotangent.dtype)
    if not gradient.of_kernel:
        (result,) = _primitives.bind(gradient, None, {"lhs": cotangent * scale, "rhs": words})
        return result
    # The batch axes are what is summed, and a problem sums one axis.
    rank = cotangent.ndim - gradient.window.rank - 1
    words, cotangent = (lax.collapse(x[None], 0, rank + 1) for x in (words, cotangent))
    (result,) = _primitives.bind(gradient, None, {"lhs": words, "rhs": cotangent})
    return result * scale.reshape(())


def _abstract(linear: Any, words: Any, *_: Any, gradient: Gradient, transposed: bool) -> Any:
    x, y = (words, linear) if gradient.of_kernel else (linear, words)
    batch = x.shape[: x.ndim - gradient.window.rank - 1]
    if not transposed:
        shape = (*batch, *gradient.window.output_shape(gradient.image), y.shape[-1])
    elif gradient.of_kernel:
        shape = (*gradient.window.shape, gradient.depth, y.shape[-1])
    else:
        shape = (*batch, *gradient.image, gradient.depth)
    return linear.update(shape=shape, sharding=linear.sharding.update(spec=jax.P()))


def _transpose(
    cotangent: Any, linear: Any, *kept: jax.Array, gradient: Gradient, transposed: bool
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(kept))
    result = _term.bind(cotangent, *kept, gradient=gradient, transposed=not transposed)
    return [result, *[None] * len(kept)]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, jax.Array]) -> jax.Array:
        return _in_float(*(moved.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(function, ({i: primals[i] for i in moving},), (moving,))


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, gradient: Gradient, transposed: bool
) -> tuple[jax.Array, int]:
    params: Any = {"gradient": gradient, "transposed": transposed}
    are_activations = [False, True, False, True] if gradient.of_kernel else [True, *[False] * 3]
    is_one_more_batch_axis = [axis is not None for axis in axes] == are_activations[: len(axes)]
    if not is_one_more_batch_axis or (transposed and gradient.of_kernel):
        return jax.vmap(functools.partial(_in_float, **params), axes)(*arrays), 0
    moved = (x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True))
    return _term.bind(*moved, **params), 0


_term.def_impl(_compute)
_term.def_abstract_eval(_abstract)
mlir.register_lowering(_term, mlir.lower_fun(_compute, multiple_results=False))
ad.primitive_transposes[_term] = _transpose
ad.primitive_jvps[_term] = _jvp
batching.primitive_batchers[_term] = _batch

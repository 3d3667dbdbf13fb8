"""One term of a product's derivative: the tangent of one operand, times the other operand.

Where that other operand is one plane of bits, or a frozen matrix, the term is a primitive whose
transpose runs on a packed kernel. Under any transform that such a kernel does not serve, the
primitive turns back into the product in float.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bnnjax._core._bits import WORD_BITS, word_count
from bnnjax._core._blocks import block_count
from bnnjax._core._code import Code
from bnnjax._core._custom_jvp import jvp_of_moving
from bnnjax._core._gradient import Gradient, Transposed
from bnnjax._core._inputs import Coded
from bnnjax._core._problem import FloatConv
from bnnjax._core._scales import is_zero, with_rank
from bnnjax._core._window import NO_WINDOW
from bnnjax._dispatch import _internals, _primitives
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._quantized import unchecked_quantized, without_codebook
from bnnjax.ops import _operands
from bnnjax.ops._float_products import FloatDot, FloatProduct, float_product
from bnnjax.ops._kept import Kept, times_kept


def term(
    product: FloatProduct,
    tangent: jax.Array,
    kept: Kept,
    of_kernel: bool,
    implementation: str | None,
) -> jax.Array:
    """Multiplies the kernel's tangent (if `of_kernel`) or the input's by the kept operand."""
    is_plain = product.groups == 1 if isinstance(product, FloatConv) else type(product) is FloatDot
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((tangent, kept)))
    has_kernel = is_plain and implementation in (None, "native")
    has_kernel &= not any(mesh.explicit_axes for mesh in meshes)
    found = _bits_and_scale(kept.codes, per_column=not of_kernel) if has_kernel else None
    pad_value = getattr(product, "pad_value", 0)
    if pad_value and isinstance(kept.codes, QuantizedArray):
        found = None  # the scale is for the pixels, but not for the padding
    is_frozen = not of_kernel and kept.shadow is None and isinstance(kept.codes, Coded)
    if has_kernel and is_frozen and not found and isinstance(product, FloatDot):
        leaves, tree = jax.tree.flatten(kept.codes)
        return _bind(_ByFrozen(tree, product), tangent, *leaves)
    if not found:
        step = -1 if of_kernel else 1
        return times_kept(lambda *pair: float_product(product, *pair[::step]), tangent, kept)

    bits, scale = found
    x = bits if of_kernel else tangent
    window, code = getattr(product, "window", NO_WINDOW), Code(1, bits.encoding)
    image = x.shape[1 : 1 + window.rank]
    gradient = Gradient(of_kernel, code, x.shape[-1], image, window, pad_value, product.precision)
    return _bind(_ByBits(gradient), tangent, bits.words, scale, *jax.tree.leaves(kept.shadow))


def _bind(rule: "_ByBits | _ByFrozen", tangent: jax.Array, *kept: jax.Array) -> jax.Array:
    # Inside `shard_map`, the transpose of this cast adds up the devices' gradients.
    varying = [_internals.varying_mesh_axes(jax.typeof(x)) for x in (tangent, *kept)]
    if missing := frozenset().union(*varying) - varying[0]:
        tangent = lax.pcast(tangent, tuple(missing), to="varying")
    return _term.bind(tangent, *kept, rule=rule, transposed=False)


def _bits_and_scale(codes: Any, per_column: bool) -> tuple[PackedArray, jax.Array] | None:
    """The bits and scale of 1-bit codes with one scale, or one `per_column`. Otherwise None."""
    scale = jnp.ones(1, np.float32)
    if hasattr(codes, "tiles"):
        return None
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


@dataclass(frozen=True)
class _ByBits:
    """The rule for a 1-bit operand. `kept` is its words, its scale, and any shadow."""

    gradient: Gradient

    @property
    def of_kernel(self) -> bool:
        return self.gradient.of_kernel

    def in_float(self, transposed: bool, linear: jax.Array, *kept: jax.Array) -> jax.Array:
        gradient, (words, scale, *shadow) = self.gradient, kept
        code, axis = gradient.code, -1 if gradient.of_kernel else -2
        bits = PackedArray(words, gradient.depth, code.bits, code.encoding, axis)
        own = Kept(unchecked_quantized(bits, with_rank(scale, words.ndim)), *shadow)
        return times_kept(gradient.transposed if transposed else gradient.product, linear, own)

    def transpose(self, cotangent: jax.Array, *kept: jax.Array) -> jax.Array:
        gradient, (words, scale, *_) = self.gradient, kept
        scale = with_rank(scale, cotangent.ndim).astype(cotangent.dtype)
        if not gradient.of_kernel:
            return _primitives.bind(gradient, None, {"lhs": cotangent * scale, "rhs": words})[0]
        # The batch axes are what is summed, and a problem sums one axis.
        rank = cotangent.ndim - gradient.window.rank - 1
        words, cotangent = (lax.collapse(x[None], 0, rank + 1) for x in (words, cotangent))
        (result,) = _primitives.bind(gradient, None, {"lhs": words, "rhs": cotangent})
        return result * scale.reshape(())

    def shape(self, transposed: bool, linear: Any, words: Any, *_: Any) -> tuple[int, ...]:
        gradient = self.gradient
        x, y = (words, linear) if gradient.of_kernel else (linear, words)
        batch = x.shape[: x.ndim - gradient.window.rank - 1]
        if not transposed:
            return *batch, *gradient.window.output_shape(gradient.image), y.shape[-1]
        if gradient.of_kernel:
            return *gradient.window.shape, gradient.depth, y.shape[-1]
        return *batch, *gradient.image, gradient.depth


@dataclass(frozen=True)
class _ByFrozen:
    """The rule for a frozen matrix. `kept` is its leaves, in the stored layout or in tiles."""

    tree: Any
    product: FloatDot

    of_kernel = False

    def in_float(self, transposed: bool, linear: jax.Array, *kept: jax.Array) -> jax.Array:
        def product(x: jax.Array, weights: jax.Array) -> jax.Array:
            return float_product(self.product, x, weights.T if transposed else weights)

        return times_kept(product, linear, Kept(self.tree.unflatten(kept)))

    def transpose(self, cotangent: jax.Array, *kept: jax.Array) -> jax.Array:
        weights = self.tree.unflatten(kept)
        if cotangent.dtype.itemsize > 4 or 0 in weights.shape:
            return self.in_float(True, cotangent, *kept)
        if hasattr(weights, "tiles"):
            problem, operands = Transposed(weights.layout, len(weights)), {"rhs": weights.tiles}
        else:
            problem, operands = _stored_transpose(weights)
        operands["lhs"] = cotangent.astype(np.float32)
        return _primitives.bind(problem, None, operands)[0].astype(cotangent.dtype)

    def shape(self, transposed: bool, linear: Any, *kept: Any) -> tuple[int, ...]:
        return *linear.shape[:-1], self.tree.unflatten(kept).shape[not transposed]


def _stored_transpose(weights: Any) -> tuple[Transposed, dict[str, jax.Array]]:
    is_bare = isinstance(weights, PackedArray)
    q = unchecked_quantized(weights, 1.0) if is_bare else without_codebook(weights)
    codes, (depth, columns) = _operands.weights(q, "kernel")[0], q.shape
    code, size = Code(codes.bits, codes.encoding), q.block_size or WORD_BITS * word_count(depth)
    scale, zero_point, offset = (
        jnp.broadcast_to(jnp.asarray(part, np.float32), (block_count(depth, size), columns))
        for part in (q.scale, q.zero_point, q.offset)
    )
    parts = {"scale": scale * code.step, "offset": scale * (code.lowest - zero_point) + offset}
    return Transposed(code, depth, size), {"rhs": codes.words, **parts}


# The operands are the tangent, or the cotangent if `transposed`, and then the rule's `kept`.
# Activations may have any number of batch axes.
_term = Primitive("bnn_derivative")


@jax.jit(static_argnames=("rule", "transposed"))
def _compute(*operands: jax.Array, rule: Any, transposed: bool) -> jax.Array:
    return rule.transpose(*operands) if transposed else rule.in_float(False, *operands)


def _abstract(linear: Any, *kept: Any, rule: Any, transposed: bool) -> Any:
    shape = rule.shape(transposed, linear, *kept)
    return linear.update(shape=shape, sharding=linear.sharding.update(spec=jax.P()))


def _transpose(cotangent: Any, _: Any, *kept: jax.Array, rule: Any, transposed: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(kept))
    return [_term.bind(cotangent, *kept, rule=rule, transposed=not transposed), *[None] * len(kept)]


def _jvp(primals: Any, tangents: Any, *, rule: Any, transposed: bool) -> tuple[Any, Any]:
    return jvp_of_moving(functools.partial(rule.in_float, transposed), primals, tangents)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, rule: Any, transposed: bool
) -> tuple[jax.Array, int]:
    activations = {1, 3} if rule.of_kernel else {0}
    is_one_more_batch_axis = all((i in activations) == (x is not None) for i, x in enumerate(axes))
    if not is_one_more_batch_axis or (transposed and rule.of_kernel):
        return jax.vmap(functools.partial(rule.in_float, transposed), axes)(*arrays), 0
    moved = (x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True))
    return _term.bind(*moved, rule=rule, transposed=transposed), 0


_term.def_impl(_compute)
_term.def_abstract_eval(_abstract)
mlir.register_lowering(_term, mlir.lower_fun(_compute, multiple_results=False))
ad.primitive_transposes[_term] = _transpose
ad.primitive_jvps[_term] = _jvp
batching.primitive_batchers[_term] = _batch

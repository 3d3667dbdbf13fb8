"""`einsum`: a product of two activations, such as attention's, with both sides quantized."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax import quant
from bnnjax._core import _inputs
from bnnjax._core._stages import Scale
from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _nan, _quantizers
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._derivative import with_derivative
from bnnjax.ops._float_products import FloatStackedDot, float_product
from bnnjax.ops._matmul import staged_matmul
from bnnjax.ops._quantized import scales_fit
from bnnjax.quant._protocol import Role

_SIGN = quant.SteSign()
_ROW, _SUM, _COLUMN = "#+|"  # stand in for axes that an einsum lacks


def einsum(
    subscripts: str,
    a: _inputs.ArrayLike,
    b: _inputs.ArrayLike,
    a_quantizer: AnyQuantizer = _SIGN,
    b_quantizer: AnyQuantizer = _SIGN,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jnp.einsum(subscripts, a_quantizer(a), b_quantizer(b))`, on one packed kernel call.

    It has the quantizers' gradients, so the same code serves in training and in inference.

    >>> q, k = [[[0.5, -2.0, 1.0]]], [[[3.0, -1.0, 0.1], [-1.0, 1.0, 1.0]]]
    >>> einsum("hqd,hkd->hqk", q, k).tolist()
    [[[3.0, -1.0]]]

    Args:
        subscripts: As in `jnp.einsum`, for two operands, but without diagonals such as `"ii"`.
            A summed axis has the same length on both sides.
        a: Real numbers.
        b: Real numbers.
        a_quantizer: As a layer's, or None for float. One whose scale varies along the sum, other
            than in blocks, leaves its side in float. `quant.Uniform` scales along the summed axis.
            Several summed axes are merged into one last axis before it is called, so a quantizer
            with a scale or a shift per channel then works on that.
        b_quantizer: Likewise.
        implementation: The back end, as in `matmul`.

    Returns:
        Floats, of the dtype that `a` and `b` promote to. Integers count as float32.
    """
    _backends.check_name(implementation)
    _quantizers.check("a_quantizer", a_quantizer)
    _quantizers.check("b_quantizer", b_quantizer)
    a, b = _floats(a, "a"), _floats(b, "b")
    of_a, of_b, of_result = _letters(subscripts, a, b)
    summed = [c for c in of_a if c in of_b and c not in of_result]
    (a, of_a), (b, of_b) = (_with_one_sum(*each, summed) for each in ((a, of_a), (b, of_b)))
    row = ([c for c in of_a if c not in of_b] or [_ROW])[-1]
    column = ([c for c in of_b if c not in of_a] or [_COLUMN])[-1]
    # Every other axis stacks matrices. An operand that lacks it is shared along it.
    stack = "".join(c for c in dict.fromkeys(of_a + of_b) if c not in (row, _SUM, column))

    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a, b)
    sides = (
        _quantized(a_quantizer, a, of_a, stack + row + _SUM, dtype, implementation),
        _quantized(b_quantizer, b, of_b, stack + _SUM + column, dtype, implementation),
    )
    y, of_y = _product(*sides, implementation), stack + row + column
    y = y.sum([axis for axis, c in enumerate(of_y) if c not in of_result])
    of_y = "".join(c for c in of_y if c in of_result)
    return y.transpose([of_y.index(c) for c in of_result])


def _floats(x: _inputs.ArrayLike, name: str) -> jax.Array:
    array = jnp.asarray(_inputs.as_array(x, name))
    return array if _inputs.is_float(array) else array.astype(np.float32)


def _letters(subscripts: Any, a: jax.Array, b: jax.Array) -> list[str]:
    """A character for each axis of `a`, of `b` and of the result."""
    axes = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
    parts = re.fullmatch(f"{axes},{axes}(?:->{axes})?", str(subscripts).replace(" ", ""))
    if not parts:
        raise ValueError(
            f"subscripts must be like 'bhqd,bhkd->bhqk', for two operands, got {subscripts!r}."
        )
    *operands, result = parts.groups()
    given = "".join(operands).replace(".", "")
    if result is None:
        result = "..." + "".join(sorted(c for c in given if given.count(c) == 1))

    unnamed = [x.ndim - len(own.replace(".", "")) for own, x in zip(operands, (a, b), strict=True)]
    # The axes of "..." line up from the right, as they broadcast.
    names = ["".join(chr(0x100 + i) for i in range(n)[::-1]) for n in (*unnamed, max(unnamed))]
    letters = [own.replace("...", n) for own, n in zip((*operands, result), names, strict=True)]
    got = f"got {subscripts!r} for shapes {a.shape} and {b.shape}"
    if (len(letters[0]), len(letters[1])) != (a.ndim, b.ndim):
        raise ValueError(f"subscripts must name every axis of a and b, {got}.")
    if any(len(set(own)) < len(own) for own in letters) or set(result) - {*given, "."}:
        raise ValueError(
            f"subscripts must have no letter twice in one place, nor only in the result, {got}."
        )
    for letter in set(letters[0]) & set(letters[1]):
        lengths = {a.shape[letters[0].index(letter)], b.shape[letters[1].index(letter)]}
        if len(lengths - {1} if letter in letters[2] else lengths) > 1:
            raise ValueError(f"a and b must agree on the axes that they share, {got}.")
    return letters


def _with_one_sum(x: jax.Array, letters: str, summed: list[str]) -> tuple[jax.Array, str]:
    if len(summed) == 1:
        return x, letters.replace(summed[0], _SUM)
    if not summed:
        return x[None], _SUM + letters
    kept = "".join(c for c in letters if c not in summed)
    x = x.transpose([letters.index(c) for c in (*kept, *summed)])
    return x.reshape(*x.shape[: len(kept)], math.prod(x.shape[len(kept) :])), kept + _SUM


def _quantized(
    quantizer: AnyQuantizer,
    x: jax.Array,
    letters: str,
    wanted: str,
    dtype: Any,
    implementation: Implementation | None,
) -> tuple[jax.Array, Any]:
    """The quantized values with the `wanted` axes; and their codes, if a kernel can take them."""
    axis = letters.index(_SUM) - len(letters)
    missing = "".join(c for c in wanted if c not in letters)
    order = [(missing + letters).index(c) for c in wanted]
    _quantizers.start(quantizer, x)
    role = Role(axis, 1 if isinstance(quantizer, quant.Uniform) else x.ndim)
    real, codes, _ = _quantizers.quantized("", quantizer, x, role, implementation, lambda _: True)
    real = jnp.expand_dims(real.astype(dtype), range(len(missing))).transpose(order)
    if codes is None:
        return real, None
    codes = jax.tree.map(lambda leaf: jnp.array(leaf, copy=False, ndmin=len(wanted)), codes)
    codes = codes.transpose(order)
    matrix = jax.tree.map(lambda leaf: np.empty(leaf.shape[-2:], leaf.dtype), codes)
    return real, codes if scales_fit((), matrix.T if wanted[-1] == _SUM else matrix) else None


def _product(
    a: tuple[jax.Array, Any], b: tuple[jax.Array, Any], implementation: Implementation | None
) -> jax.Array:
    """Multiplies two stacks of matrices, each given as its values and its codes."""
    (real_a, a_codes), (real_b, b_codes), product = a, b, FloatStackedDot()
    if b_codes is None and a_codes is None:
        return float_product(product, real_a, real_b)
    if b_codes is None:  # a kernel's right operand is the packed one
        swap = [*range(real_a.ndim - 2), -1, -2]
        transposed = (real_b.mT, None), (real_a.mT, a_codes.transpose(swap))
        return _product(*transposed, implementation).mT
    lhs = jax.lax.stop_gradient(real_a) if a_codes is None else a_codes
    y = staged_matmul(lhs, b_codes, Scale.of(dtype=real_a.dtype), implementation)
    y = with_derivative(product, implementation, y, real_a, real_b, None, (a_codes, b_codes))
    return _nan.while_training(y, real_a, real_b)

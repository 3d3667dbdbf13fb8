"""`matmul`: activations by packed weights, on either side."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._problem import Matmul
from bnnjax._core._scales import is_static, with_rank
from bnnjax._core._stack import over_items
from bnnjax._core._stages import BoundStage
from bnnjax._dispatch._backends import Implementation, check_name, refused
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code, pack_held
from bnnjax.arrays._quantized import without_codebook
from bnnjax.ops import _block_scales, _operands, _product, _quantized
from bnnjax.ops._float_products import FloatStackedDot, float_product
from bnnjax.ops._operands import Activations, Weights


def matmul(
    a: Activations, b: Activations, implementation: Implementation | None = None
) -> jax.Array:
    """The matrix product `a @ b` with packed weights.

    >>> from bnnjax import pack
    >>> matmul(pack([3, 2, 1, 0], 2, "unsigned"), pack([[1], [-1], [1], [-1]], axis=-2))
    Array([2], dtype=int32)

    Args:
        a: Activations [..., K]: packed on axis -1, or a plain int8, uint8 or float array.
        b: Weights [K, N], packed on axis -2. Or a stack of them, [..., K, N], whose leading axes
            broadcast against those of `a` as in `jnp.matmul`. That is still one kernel call.
            Or a plain array, if `a` holds the weights, as in `weight @ x`. Those may be packed on
            any axis, but only on axis -1 are they sure to use a packed kernel as they are.
        implementation: `"xla"`, `"native"`, `"pallas_gpu"` or `"pallas_tpu"`. A named back end runs
            the call or raises `NotImplementedError` with the reason. `None` picks the best one that
            covers it, and on a GPU or a TPU has passed its check there.

    Returns:
        [..., N]. Integer activations give int32, exactly; a sum that could overflow is refused.
        Float activations give their own dtype, accumulated in float32.

        Either operand may be a `QuantizedArray` of up to 8 bits whose scale is constant along K, or
        within blocks along K. The result is then real: float32, or the dtype of float activations.
    """
    if isinstance(a, Weights) and not isinstance(b, Weights):
        return _weights_first(a, b, implementation)
    return staged_matmul(a, b, None, implementation)  # type: ignore[arg-type]


def _weights_first(a: Weights, b: Any, implementation: str | None) -> jax.Array:
    """`a @ b` for a plain `b`, as the transpose of `b.T @ a.T`."""
    x = _operands.activations(b, "b").data
    if not a.ndim or a.shape[-1] != x.shape[-min(x.ndim, 2)]:
        raise ValueError(
            f"a [..., K] and b [K, N] must agree on K, got shapes {a.shape} and {x.shape}."
        )
    _check_stacks(a.shape, x.shape)
    if isinstance(a, PackedArray):
        code = checked_code(a, "a")
        a = a if a.axis == -1 else pack_held(a._values(), code, -1)
    weights = a[:, None] if a.ndim == 1 else _swapped(a)
    if isinstance(a, PackedArray) or _has_a_kernel(a):
        y = staged_matmul(_swapped(x), weights, None, implementation)
    else:
        check_name(implementation)
        if implementation not in (None, "xla"):
            raise refused(implementation, "a must be packed and scaled for a sum along axis -1")
        dot = FloatStackedDot(precision="highest")
        y = float_product(dot, _swapped(x).astype(np.float32), weights._values())
        y = y.astype(x.dtype) if _inputs.is_float(x) else y
    if a.ndim == 1:
        return y[..., 0]
    return y if x.ndim == 1 else _swapped(y)


def _has_a_kernel(q: QuantizedArray) -> bool:
    """Whether a packed kernel can sum along the last axis."""
    codes = q.codes
    if codes.axis != -1 if isinstance(codes, PackedArray) else codes.dtype.itemsize > 1:
        return False
    if q._blocking:
        return q._blocking.axis == -1
    parts: Any = (q.scale, q.zero_point, q.offset)
    return all(is_static(part) or part.shape[-1:] in ((), (1,)) for part in parts)


def _swapped(x: Any) -> Any:
    """The transpose of each matrix. A vector stays as it is."""
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if x.ndim > 1 else x


def staged_matmul(
    a: Activations, b: Weights, stage: BoundStage | None = None, implementation: str | None = None
) -> jax.Array:
    """`matmul` with an output stage, for layers."""
    a, b, call = checked(a, b, implementation)
    if b.ndim > 2:
        item = functools.partial(staged_matmul, stage=stage, implementation=implementation)
        return over_stack(item, a, b)
    if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
        return _quantized.run(call, stage, _quantized.Factors(a, b))
    return call.run(stage)


def checked(a: Any, b: Weights, implementation: str | None) -> tuple[Any, Weights, _product.Call]:
    """The operands in the forms that kernels take, and the product of their codes."""
    a, b = _block_scales.as_kernel_takes(a), without_codebook(b)
    lhs = _operands.activations(a, "a")
    if isinstance(b, Weights) and b.ndim < 2:
        raise ValueError(
            f"b must be a matrix [K, N] or a stack of them, got shape {b.shape}. Make a vector "
            "[K, 1]."
        )
    rhs, code = _operands.weights(b, "b")
    if lhs.shape[-1] != rhs.size:
        raise ValueError(
            f"a [..., K] and b [K, N] must agree on K, got shapes {lhs.shape} and {b.shape}."
        )
    _check_stacks(lhs.shape, b.shape)
    a, b = _operands.with_codes(a, lhs.data), _operands.with_codes(b, rhs)
    if b.ndim == 2:  # a stack's scales are checked item by item
        _quantized.check_scales_fit(a, b, "a", "b")
    problem = Matmul(lhs=lhs.kind, rhs=code, depth=rhs.size, stage=lhs.default_stage)
    return a, b, _product.Call(problem, implementation, lhs.data, rhs)


def _check_stacks(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if any(len({*lengths} - {1}) > 1 for lengths in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(
            "The leading axes of a [..., M, K] and b [..., K, N] must be equal or 1, got shapes "
            f"{a} and {b}."
        )


def over_stack(function: Callable[..., Any], a: Any, b: Weights, *others: Any) -> Any:
    """Calls `function` on each pair of matrices. `vmap` turns them into one kernel call."""
    if b.ndim == 2:
        return function(a, b, *others)
    ndim = max(a.ndim, b.ndim)
    operands = jax.tree.map(lambda x: with_rank(jnp.asarray(x), ndim), (a, b, *others))
    results = over_items(function, ndim - 2, *operands)
    return jax.tree.map(lambda y: y[..., 0, :], results) if a.ndim == 1 else results

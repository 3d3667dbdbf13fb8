"""`top_k`: exact search, as the best few entries in each row of a matmul."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._problem import Matmul
from bnnjax._core._top_k import TopK, lowest_score
from bnnjax._dispatch import _primitives
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.ops import _matmul, _quantized
from bnnjax.ops._operands import Activations, Weights
from bnnjax.ops._product import Call

# A `k` beyond the corpus only adds padding, so a huge one is a mistake that would exhaust memory.
_MOST_PADDED = 2**20


def top_k(
    a: Activations,
    b: Weights,
    k: int,
    mask: _inputs.ArrayLike | None = None,
    implementation: Implementation | None = None,
    *,
    bias: _inputs.ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest entries in each row of `matmul(a, b)`, which is never formed.

    For K signs on both sides, the Hamming distance is `K // 2 - score // 2`.

    >>> from bnnjax import pack
    >>> corpus = pack([[1, 1, 1], [-1, -1, 1], [1, -1, 1], [1, 1, -1]]).T
    >>> scores, indices = top_k(pack([1, -1, 1]), corpus, 3)
    >>> scores.tolist(), indices.tolist()
    ([3, 1, 1], [2, 0, 1])

    Args:
        a: Queries [..., K], as in `matmul`: packed, int8, uint8, float or quantized.
        b: The corpus [K, N], or a stack of them, as in `matmul`. Transpose codes [N, K] once, with
            `.T` and outside `jit`, since that copies them.
        k: At least 1, and static under `jit`. It may exceed N, up to 2**20.
        mask: bool [N], true for the columns that may be chosen. A stack may have one for each item.
        implementation: The back end, as in `matmul`.
        bias: Real numbers [N], which are added to the columns' scores. Integer scores become
            float32. A stack may have one for each item.

    Returns:
        The scores [..., k], in `matmul`'s dtype, and their columns, as int32. The best comes first,
        ties go to the lowest column, and NaN comes last. Float scores are ranked in float32, before
        they are rounded to a narrower dtype. Where the corpus or the mask leaves fewer than `k`
        columns, a row ends in the column -1, with the lowest score that the dtype holds.
        Float scores can be differentiated, through the chosen columns.
    """
    _check_corpus(a, b)
    a, b, _ = _matmul.checked(a, b, implementation)
    k = _checked_k(k, b.shape)
    mask = None if mask is None else _checked_mask(mask, b.shape)[..., None, :]
    if bias is not None:
        bias = _per_column("bias", _inputs.as_array(bias, "bias"), b.shape)
        bias = bias.astype(np.float32)[..., None, :]
    return _matmul.over_stack(functools.partial(_search, k, implementation), a, b, mask, bias)


def _check_corpus(a: Any, b: Any) -> None:
    """Other libraries take a corpus as rows of bytes, so the errors say how to convert one."""
    if not isinstance(b, Weights):
        raise TypeError(
            f"b must be a PackedArray or a QuantizedArray [K, N], got {type(b).__name__}. For "
            "rows [N, K], use PackedArray.from_bytes(b).T if they are the bytes of np.packbits or "
            "faiss, binarize(b).T if floats, and QuantizedArray(b, 1.0).T if int8 values."
        )
    if b.ndim < 2:
        return
    a = a if isinstance(a, Weights) else _inputs.as_array(a, "a")
    (*_, rows, columns), depth = b.shape, a.shape[-1] if a.ndim else None
    axis = getattr(_codes(b), "axis", -2 if rows == depth else -1)
    if columns == depth and axis == -1:
        raise ValueError(
            f"b must hold the corpus in its columns, packed on axis -2, got shape {b.shape}. If it "
            "lies in the rows, transpose it once, with b.T, and keep the result. Otherwise pass "
            "axis=-2 when packing it."
        )
    is_bytes = not isinstance(a, Weights) and a.dtype in (np.int8, np.uint8)
    if is_bytes and rows != depth == (rows + 7) // 8:
        raise ValueError(
            f"a [..., K] and b [K, N] must agree on K, got shapes {a.shape} and {b.shape}. If a "
            f"holds packed bits, use PackedArray.from_bytes(a, size={rows})."
        )


def _checked_k(k: Any, shape: tuple[int, ...]) -> int:
    k, columns = _inputs.as_int(k, "k", minimum=1), shape[-1]
    if columns > np.iinfo(np.int32).max:
        raise ValueError(f"b must have fewer than 2**31 columns, got {shape}. Search it in parts.")
    if k > max(columns, _MOST_PADDED):
        raise ValueError(
            f"k must be at most {max(columns, _MOST_PADDED)}, which is 2**20 or the columns of b "
            f"{shape} if those are more, got {k}."
        )
    return k


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    mask = mask if isinstance(mask, str | set) else _inputs.as_array(mask, "mask")
    if (kind := getattr(mask, "dtype", type(mask).__name__)) != np.bool_:
        raise TypeError(
            f"mask must be bool, true for the columns that may be chosen, got {kind}. Compare "
            "numbers with 0, and turn indices into np.isin(np.arange(N), list(indices))."
        )
    return _per_column("mask", mask, shape)


def _per_column(name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
    wanted = (*shape[:-2], shape[-1])
    of_stack = zip(values.shape[-2::-1], wanted[-2::-1], strict=False)
    broadcasts = values.ndim <= len(wanted) and all(own in (1, length) for own, length in of_stack)
    if values.shape[-1:] != wanted[-1:] or not broadcasts:
        raise ValueError(
            f"{name} must have the shape {wanted}, an entry for each column of b, got "
            f"{values.shape}. For a {name} per query, use jax.vmap."
        )
    return jnp.asarray(values)


def _search(
    k: int,
    implementation: str | None,
    a: Any,
    b: Weights,
    mask: jax.Array | None,
    bias: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """`top_k` in one corpus of a stack."""
    real = a, b, None if bias is None else bias.reshape(-1)
    a, b, call = _matmul.checked(*lax.stop_gradient((a, b)), implementation)
    problem, operands = _problem_and_operands(
        call, a, b, min(k, b.shape[-1]), lax.stop_gradient(real[2])
    )
    if mask is not None:
        problem, operands["mask"] = dataclasses.replace(problem, has_mask=True), mask.reshape(-1)
    scores, indices = _primitives.bind(problem, implementation, operands)
    if _inputs.is_float(scores) and problem.k:
        scores = _with_derivative(scores, indices, *real)
    dtype = problem.dtype if call.problem.lhs_code else call.lhs.dtype
    if dtype != problem.dtype:
        scores = jnp.where(indices < 0, lowest_score(dtype), scores.astype(dtype))
    if k > problem.k:
        padding = [(0, 0, 0)] * (scores.ndim - 1) + [(0, k - problem.k, 0)]
        scores = lax.pad(scores, lowest_score(dtype), padding)
        indices = lax.pad(indices, np.int32(-1), padding)
    return scores, indices


def _problem_and_operands(
    call: Call, a: Any, b: Weights, k: int, bias: jax.Array | None
) -> tuple[TopK, dict[str, jax.Array]]:
    """The sums are scaled as in `matmul`, so that both ops round alike."""
    parts: dict[str, jax.Array] = {}
    dtype, terms = call.problem.stage.dtype, []
    row_scale = column_scale = None
    if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
        dtype = np.dtype(np.float32) if call.problem.lhs_code else dtype
        call, parts, row_scale, column_scale = _quantized.plan(call, _quantized.Factors(a, b))
        terms = _quantized.zero_point_terms(call, _quantized.Factors(a, b))

    def per_row(value: Any, dtype: Any) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(value, dtype), (*a.shape[:-1], 1))

    operands = call.operands(parts)
    if bias is not None:
        operands["bias"], dtype = bias, np.dtype(np.float32) if dtype == np.int32 else dtype
        row_scale, column_scale = (1.0, 1.0) if row_scale is None else (row_scale, column_scale)
    if row_scale is not None:
        operands["row_scale"] = per_row(row_scale, np.float32)
        operands["column_scale"] = call.per_column(column_scale)
    if terms:
        operands["row_terms"] = jnp.concatenate([per_row(x, np.int32) for x, _ in terms], -1)
        operands["column_terms"] = jnp.stack([call.per_column(x, np.int32) for _, x in terms])
    dtype = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    product = call.problem.without_stage()
    assert isinstance(product, Matmul)
    return TopK(product, k, dtype, row_scale is not None, len(terms), bias is not None), operands


@custom_jvp
def _with_derivative(scores: jax.Array, indices: jax.Array, *operands: Any) -> jax.Array:
    """`scores`, differentiated as the products of the rows with their chosen columns alone."""
    return scores


@_with_derivative.defjvp
def _chosen_products(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    scores, indices, *operands = primals

    def products(indices: jax.Array, a: Any, b: Any, bias: Any) -> jax.Array:
        rows, columns = (_real(x).astype(np.float32) for x in (a, b.T[indices]))
        sums = (rows[..., None, :] * columns).sum(-1) + (0 if bias is None else bias[indices])
        return jnp.where(indices < 0, 0, sums).astype(scores.dtype)

    def on_any_mesh(*operands: Any) -> jax.Array:
        if not (sharding := jax.typeof(scores).sharding).mesh.explicit_axes:
            return products(indices, *operands)
        with jax.sharding.use_abstract_mesh(sharding.mesh):  # the compiler places the gather
            return jax.sharding.auto_axes(products, out_sharding=sharding)(indices, *operands)

    return _with_derivative(*primals), jax.jvp(on_any_mesh, operands, list(tangents[2:]))[1]


def _codes(x: Weights) -> Any:
    return x.codes if isinstance(x, QuantizedArray) else x


def _real(x: Any) -> jax.Array:
    return x._values() if isinstance(x, PackedArray | QuantizedArray) else x

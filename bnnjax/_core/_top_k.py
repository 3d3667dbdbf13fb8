"""The best few scores in each row of a matmul."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._code import EXACT_IN_FLOAT32
from bnnjax._core._problem import Matmul, Operands, Problem, Shaped
from bnnjax._core._scales import with_rank

_INFINITY, _SIGN = 0x7F800000, np.int32(-(2**31))  # as the bits of a float32


def lowest_score(dtype: np.dtype) -> np.ndarray:
    if dtype == np.int32:
        return np.array(-(2**31), np.int32)
    infinity = np.array(-np.inf).astype(dtype)  # which some float8 dtypes lack
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min)


@dataclass(frozen=True)
class TopK(Problem):
    """The results are the scores, best first, and their columns. A score is

        (sum - row_terms[row] @ column_terms[:, column]) * (row_scale[row] * column_scale[column])

    plus bias[column], in `dtype`. The terms correct integer sums for zero points. Ties go to the
    lowest column, and NaN comes last. Where the mask leaves too few columns, the rest are -1.
    """

    product: Matmul  # which ends in its sums
    k: int
    dtype: np.dtype  # of at least 32 bits, since scores that round alike would tie
    is_scaled: bool = False
    corrections: int = 0  # the number of row terms; only with scales
    has_bias: bool = False  # only with scales
    has_mask: bool = False
    summed: tuple[str, ...] = ()  # the mesh axes over which the sums still have to be added

    @property
    def operands(self) -> dict[str, Axes]:
        operands, of_rows = self.product.operands, (Axis.BATCH, Axis.INNER)
        if self.is_scaled:
            operands |= {"row_scale": of_rows, "column_scale": (Axis.COLUMNS,)}
        if self.corrections:
            operands |= {"row_terms": of_rows, "column_terms": (Axis.INNER, Axis.COLUMNS)}
        if self.has_bias:
            operands |= {"bias": (Axis.COLUMNS,)}
        return operands | ({"mask": (Axis.COLUMNS,)} if self.has_mask else {})

    @property
    def result_axes(self) -> Axes:
        return Axis.BATCH, Axis.INNER

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        shape = (*operands["lhs"].shape[:-1], self.k)
        return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (self.dtype, np.int32)]

    @property
    def worst(self) -> np.ndarray:
        """The score that goes with the column -1."""
        return lowest_score(self.dtype)

    def scores(self, sums: jax.Array, operands: Operands) -> jax.Array:
        """The score of every column, in plain jnp."""
        for i in range(self.corrections):
            of_columns = with_rank(operands["column_terms"][i], sums.ndim)
            sums -= operands["row_terms"][..., i, None] * of_columns
        if self.is_scaled:
            scale = operands["row_scale"] * with_rank(operands["column_scale"], sums.ndim)
            sums = sums.astype(jnp.float32) * scale
        if self.has_bias:
            sums += with_rank(operands["bias"], sums.ndim)
        return sums.astype(self.dtype)

    def best(self, scores: jax.Array, columns: jax.Array) -> list[jax.Array]:
        """Picks the best k of the candidates [..., C]. Tied ones must come in column order."""
        _, places = lax.top_k(self._keys(scores, columns >= 0), min(self.k, scores.shape[-1]))
        scores, columns = (jnp.take_along_axis(x, places, -1) for x in (scores, columns))
        return [jnp.where(columns >= 0, scores, self.worst), columns]

    def _keys(self, scores: jax.Array, is_candidate: jax.Array) -> jax.Array:
        """Sort keys for the scores: float32 if possible, since XLA otherwise sorts whole rows."""
        product = self.product
        if self.dtype == np.int32:
            assert product.lhs_code is not None
            largest = product.terms * product.lhs_code.magnitude * product.rhs.magnitude
            if largest > EXACT_IN_FLOAT32 or self.summed:
                return jnp.where(is_candidate, scores, self.worst)
            return jnp.where(is_candidate, scores.astype(jnp.float32), -np.inf)
        bits = lax.bitcast_convert_type(scores.astype(jnp.float32), np.int32)
        magnitude = bits & ~_SIGN
        # Negative numbers move up by two steps, to make room for NaN and for masked columns.
        keys = jnp.where(bits < 0, jnp.where(magnitude > 2, bits - 2, 0), bits)
        keys = jnp.where(magnitude > _INFINITY, _SIGN + (_INFINITY - 1), keys)
        return lax.bitcast_convert_type(
            jnp.where(is_candidate, keys, _SIGN + _INFINITY), np.float32
        )

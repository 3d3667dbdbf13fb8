"""Output stages: what a product does with its sums before it writes them.

A kernel applies the stages that it knows. For any other, it writes the sums and `apply` follows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import pack_plane


class Result(NamedTuple):
    """One of a stage's results. It has the shape of the sums, or words for the columns."""

    dtype: np.dtype
    is_packed: bool = False


@dataclass(frozen=True)
class Stage:
    """By default a stage has one result, and its operands are vectors with an entry per column."""

    dtype: np.dtype  # of the first result

    vectors: ClassVar[tuple[str, ...]] = ()  # their names, in the order that `elementwise` takes

    def operands(self, sums: Axes) -> dict[str, Axes]:
        """The axes of each operand, given those of the sums."""
        return dict.fromkeys(self.vectors, (Axis.COLUMNS,))

    def operand_dtype(self, name: str, accumulator: np.dtype) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.dtype),)

    def elementwise(self, sums: jax.Array, *vectors: jax.Array) -> jax.Array:
        """The result before it is cast or packed. Pallas kernels call this on their tiles."""
        return sums

    def apply(self, sums: jax.Array, operands: Mapping[str, jax.Array]) -> list[jax.Array]:
        """The results, in plain jnp."""
        leading = tuple(range(sums.ndim - 1))
        vectors = (jnp.expand_dims(operands[name], leading) for name in self.vectors)
        values = self.elementwise(sums, *vectors)
        return [pack_plane(values, -1) if self.results[0].is_packed else values.astype(self.dtype)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundStage:
    """A stage with its operands. A vector may be given as one number."""

    stage: Stage = field(metadata={"static": True})
    operands: Mapping[str, Any]


@dataclass(frozen=True)
class Sums(Stage):
    """The sums themselves."""


@dataclass(frozen=True)
class Scale(Stage):
    """`sums * scale + bias`, computed in float32."""

    vectors = ("scale", "bias")

    @classmethod
    def of(cls, scale: Any = 1.0, bias: Any = 0.0, dtype: Any = np.float32) -> BoundStage:
        return BoundStage(cls(jax.dtypes.canonicalize_dtype(dtype)), {"scale": scale, "bias": bias})

    def elementwise(self, sums: jax.Array, *vectors: jax.Array) -> jax.Array:
        scale, bias = vectors
        return sums.astype(jnp.float32) * scale + bias


@dataclass(frozen=True)
class Threshold(Stage):
    """The bits `(sums >= threshold) != flip`, packed along the columns."""

    dtype: np.dtype = np.dtype(np.uint32)  # noqa: RUF009

    vectors = ("threshold", "flip")

    @classmethod
    def of(cls, threshold: Any, flip: Any = False) -> BoundStage:
        return BoundStage(cls(), {"threshold": threshold, "flip": flip})

    def operand_dtype(self, name: str, accumulator: np.dtype) -> np.dtype:
        return accumulator if name == "threshold" else np.dtype(np.int32)

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.dtype, is_packed=True),)

    def elementwise(self, sums: jax.Array, *vectors: jax.Array) -> jax.Array:
        threshold, flip = vectors
        return (sums >= threshold) != (flip != 0)

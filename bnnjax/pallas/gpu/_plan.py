"""Everything that is static about one launch, and the parts that an inner step supplies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from bnnjax._core._problem import Conv
from bnnjax.pallas.gpu._tiles import Footprint, Tiles

Ref = Any  # a Pallas reference to global or shared memory
# `pipeline(step, carry)` calls `carry = step(weights, activations, carry)` on each step's tiles.
Pipeline = Callable[[Callable[[Ref, Ref, Any], Any], Any], Any]


class Method(Protocol):
    """A way to multiply. Activations are `m u + s`, and `sum(u * weights)` is dots + row terms."""

    @property
    def footprint(self) -> Footprint: ...

    @property
    def lhs_affine(self) -> tuple[int, int]:
        """`(m, s)`."""

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        """The problem, without padding if the input was padded here, and `u`.

        `u` is [batch, *image, planes, depth].
        """

    def row_terms(self, u: jax.Array) -> jax.Array | None:
        """[batch, *image]: each row's correction, if the tensor cores see shifted weights."""

    def dots(self, plan: "Plan", pipeline: Pipeline) -> jax.Array:
        """In the kernel: a block's sums, [columns, rows]."""


@dataclass(frozen=True)
class Plan:
    problem: Conv  # a matmul is a convolution over one position
    method: Method
    tiles: Tiles
    image: tuple[int, ...]
    rows: int
    columns: int
    interpret: bool

    @property
    def output(self) -> tuple[int, ...]:
        return self.problem.window.output_shape(self.image)

    @property
    def positions(self) -> int:
        return math.prod(self.output)

    @property
    def step_bytes(self) -> int:
        """Of one activation row."""
        return self.tiles.words * self.method.footprint.word_bytes

    @property
    def swizzle(self) -> int:
        return min(self.step_bytes, 128)

    @property
    def stacked_rows(self) -> int:
        return self.method.footprint.planes * self.tiles.rows

    @property
    def stored_dtype(self) -> np.dtype:
        """Float results that the kernel has no conversion for are left in float32."""
        dtype = np.dtype(self.problem.stage.dtype)
        known = dtype.name in ("int32", "uint32", "bfloat16", "float16")
        return dtype if known else np.dtype(np.float32)


class Block(NamedTuple):
    """Which part of the result a block computes."""

    row_tile: jax.Array
    position: jax.Array
    split: jax.Array
    column_tile: jax.Array


class Vectors(NamedTuple):
    """The small operands of the output stage, padded to whole tiles."""

    row_terms: Any = None  # [positions, rows], added to the sums
    column_terms: Any = None  # [positions or 1, columns], likewise
    of_stage: tuple[Any, ...] = ()  # the stage's own operands, [columns] each


def without_padding(problem: Conv) -> Conv:
    """The problem for an image that has been padded already."""
    return replace(problem, window=problem.window.without_padding())

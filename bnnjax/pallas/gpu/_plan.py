"""Everything that is static about one launch, and the parts that an inner step supplies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax

from bnnjax._core._problem import Conv
from bnnjax.pallas._shared import round_up
from bnnjax.pallas.gpu._tiles import Footprint, Tiles

Ref = Any  # a Pallas reference to global or shared memory


class Pipeline(Protocol):
    def __call__(self, step: Callable[..., Any], carry: Any, period: int | None = None) -> Any:
        """Calls `carry = step(weights, activations, carry, **parts)` on each step's tiles.

        With a `period`, the carry is a sum: it starts afresh that often, and the results are added.
        """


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
        return min(self.step_bytes, self.method.footprint.widest_product)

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """Scales, zero points, offsets or sums of blocks, which go through the pipeline."""

    values: Any  # [taps, entries, columns] or [pixels, entries, rows]; a step's lack the first axis
    span: int = field(metadata={"static": True})  # the depth of one entry: a power of two
    of_rows: bool = field(metadata={"static": True})


def without_padding(problem: Conv) -> Conv:
    """The problem for an image that has been padded already."""
    return replace(problem, window=problem.window.without_padding())


def pad_to(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis], 0)
    return lax.pad(x, np.zeros((), x.dtype), edges)


def pad_pixels(problem: Conv, x: jax.Array) -> jax.Array:
    """Takes [rows, pixels, ...]. Mosaic drops an axis of length 1, and reads no zeros beyond it."""
    return pad_to(x, 1, 2) if problem.window.is_padded and x.shape[1] == 1 else x

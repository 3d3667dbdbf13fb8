"""Everything that is static about one launch, and what a family and an inner step supply."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._problem import Conv, Gpu
from bnnjax.pallas._shared import round_up
from bnnjax.pallas.gpu._tiles import Footprint, Tiles

Ref = Any  # a Pallas reference to global or shared memory
Corners = Mapping[str, Sequence[jax.Array | int]]  # where each copy's box starts
# `visit(index, work)` calls `work` with step `index`'s tiles in shared memory, by name.
Visit = Callable[[jax.Array, Callable[[dict[str, Ref]], Any]], Any]
Product = tuple[jax.Array, int]  # unpacked weights [columns, depth], and where that depth starts


class Copy(NamedTuple):
    """An operand that goes through shared memory a box at a time. Beyond its end lie zeros."""

    source: Ref
    box: tuple[int | None, ...]  # None for an axis of which one item is taken
    margin: int = 0  # unused elements at the end of each row in shared memory

    @property
    def tile(self) -> tuple[int, ...]:
        """The box's shape in shared memory."""
        *outer, width = (length for length in self.box if length is not None)
        return (*outer, width + self.margin)


class Family(Protocol):
    """The instructions that copy and multiply: the module `_hopper` or `_ampere`."""

    ASYNCHRONOUS: bool  # it multiplies with wgmma, and its blocks can form clusters

    def product_bytes(self, plan: "Plan") -> int:
        """The most bytes of an activation row that one `Product` multiplies."""

    def left_layout(self, dtype: np.dtype) -> Any:
        """The register layout of a `Product`'s weights."""

    def multiply(
        self, plan: "Plan", sums: jax.Array, products: Iterable[Product], u: Ref
    ) -> jax.Array:
        """`sums` [rows, columns] plus each product's weights times its slice of `u`."""

    def stream(
        self,
        plan: "Plan",
        copies: dict[str, Copy],
        corners: Callable[[jax.Array], Corners],
        consume: Callable[[Visit], Any],
    ) -> Any:
        """Starts the copies, and returns `consume(visit)`, which must visit every step in order."""


class Device(NamedTuple):
    gpu: Gpu
    family: Family
    interpret: bool


class Pipeline(Protocol):
    def __call__(self, step: Callable[..., Any], carry: Any, period: int | None = None) -> Any:
        """Calls `carry = step(weights, activations, carry, **parts)` on each step's tiles.

        With a `period`, the carry is a sum: it starts afresh that often, and the results are added.
        """


class Method(Protocol):
    """An inner step. Activations are `m u + s`, and `sum(u * weights)` is dots + row terms."""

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
        """[batch, *image]: each row's correction, if `dots` leaves one to make."""

    def dots(self, plan: "Plan", pipeline: Pipeline) -> jax.Array:
        """In the kernel: a block's sums, [rows, columns]."""


@dataclass(frozen=True)
class Plan:
    problem: Conv  # a matmul is a convolution over one position
    method: Method
    tiles: Tiles
    image: tuple[int, ...]
    rows: int
    columns: int
    family: Family
    interpret: bool

    @property
    def output(self) -> tuple[int, ...]:
        return self.problem.window.output_shape(self.image)

    @property
    def positions(self) -> int:
        return math.prod(self.output)

    @property
    def steps(self) -> int:
        """The pipeline steps of one block."""
        return self.problem.window.taps * self.tiles.steps

    @property
    def cluster(self) -> dict[str, int]:
        """The blocks of a cluster along each axis that has several."""
        lengths = zip(("rows", "columns"), self.tiles.cluster, strict=True)
        return {axis: length for axis, length in lengths if length > 1}

    @property
    def step_bytes(self) -> int:
        """The bytes of one activation row that a step reads."""
        return self.tiles.words * self.method.footprint.word_bytes

    @property
    def stacked_rows(self) -> int:
        return self.method.footprint.planes * self.tiles.rows

    @property
    def packs_bits(self) -> bool:
        return self.problem.stage.results[0].is_packed

    @property
    def stored_dtype(self) -> np.dtype:
        """Float results that the kernel has no conversion for are left in float32."""
        dtype = np.dtype(self.problem.stage.dtype)
        known = dtype.name in ("int32", "uint32", "bfloat16", "float16")
        return dtype if known else np.dtype(np.float32)

    def pixel(self, position: jax.Array, tap: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In the kernel: the flat index of the pixel that a tap sees, and whether there is one."""
        window = self.problem.window
        outputs, offsets = unravel(position, self.output), unravel(tap, window.shape)
        pixel, inside = jnp.int32(0), jnp.bool_(True)
        for axis, length in enumerate(self.image):
            index = outputs[axis] * window.strides[axis] + offsets[axis] * window.dilation[axis]
            index -= window.padding[axis][0]
            pixel = pixel * length + index
            if window.is_padded:
                inside &= (index >= 0) & (index < length)
        return pixel, inside


class Block(NamedTuple):
    """Which part of the result a block computes."""

    row_tile: jax.Array
    position: jax.Array
    split: jax.Array
    column_tile: jax.Array


class Vectors(NamedTuple):
    """The small operands of the epilogue."""

    row_terms: Any = None  # [positions, rows in whole tiles], added to the sums
    tap_sums: Any = None  # [taps, columns]: the sums of the weights
    of_stage: tuple[Any, ...] = ()  # the stage's own operands, [columns] each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """Scales, zero points, offsets or sums of blocks, which go through the pipeline."""

    values: Any  # [taps, entries, columns] or [pixels, entries, rows]; no first axis within a step
    span: int = field(metadata={"static": True})  # the depth of one entry: a power of two
    of_rows: bool = field(metadata={"static": True})


def unravel(index: Any, shape: Sequence[int]) -> list[jax.Array]:
    index, minor = jnp.int32(index), []
    for length in map(jnp.int32, reversed(shape[1:])):
        minor.append(lax.rem(index, length))
        index = lax.div(index, length)
    return [index, *reversed(minor)]


def without_padding(problem: Conv) -> Conv:
    """The problem for an image that has been padded already."""
    return replace(problem, window=problem.window.without_padding())


def pad_to(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis], 0)
    return lax.pad(x, np.zeros((), x.dtype), edges)


def pad_pixels(problem: Conv, x: jax.Array) -> jax.Array:
    """Pads [rows, 1, ...] to 2 pixels: Mosaic drops a unit axis, and reads no zeros beyond it."""
    return pad_to(x, 1, 2) if problem.window.is_padded and x.shape[1] == 1 else x

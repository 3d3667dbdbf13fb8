"""Frozen descriptions of a call, and what a back end must offer.

A problem holds what the operands' shapes do not say. It leaves out rows, batch and output
channels, so that one problem serves every slice that `vmap` or a mesh makes of the call.
"""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import Shape, pack_codes, pack_plane, pack_signs, with_length, word_count
from bnnjax._core._code import Code, code_of
from bnnjax._core._stages import Stage, Sums
from bnnjax._core._window import Window
from bnnjax._core._work import Work

T = TypeVar("T")
Operands = Mapping[str, jax.Array]
Shaped = Mapping[str, Any]  # operands of which only the shapes and dtypes are known

MOST_RUN = 256  # float32 holds the sum of so many products of two bytes exactly


class Problem(abc.ABC):
    unsplit: ClassVar[Axes] = ()  # the axes that are gathered, wherever a mesh has split them

    @property
    @abc.abstractmethod
    def operands(self) -> dict[str, Axes]:
        """Each operand's axes, in the order that the primitive takes them. The first is "lhs"."""

    @property
    @abc.abstractmethod
    def result_axes(self) -> Axes:
        """The axes of every result."""

    @abc.abstractmethod
    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]: ...

    def named(self, operands: Iterable[T]) -> dict[str, T]:
        """A primitive's operands, by name."""
        return dict(zip(self.operands, operands, strict=True))


@dataclass(frozen=True)
class Binarize(Problem):
    """The signs of float16, bfloat16, float32 or float64 values, packed along `axis`."""

    axis: int  # negative
    within: float | None = None  # if given, a bit says instead whether `abs(x) <= within`
    planes: int = 1  # if more than 1, x holds codes as uint8, and the axis is the last

    def apply(self, x: jax.Array) -> jax.Array:
        """The words, in plain jnp."""
        if self.planes > 1:
            return pack_codes(x, self.planes, self.axis)
        if self.within is None:
            return pack_signs(x, self.axis)
        wide = x.astype(jnp.promote_types(x.dtype, np.float32))
        return pack_plane(abs(wide) <= self.within, self.axis)

    @property
    def operands(self) -> dict[str, Axes]:
        return {"lhs": self.result_axes}

    @property
    def result_axes(self) -> Axes:
        return (Axis.BATCH, Axis.DEPTH, *[Axis.INNER] * (-1 - self.axis))

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        shape = operands["lhs"].shape
        words = with_length(shape, self.axis, self.planes * word_count(shape[self.axis]))
        return [jax.ShapeDtypeStruct(words, np.uint32)]


@dataclass(frozen=True)
class Blocks:
    """Scales that a kernel applies as it sums. The operands then stand for

        weight = rhs_scale * (code - rhs_zero_point) + rhs_offset
        activation = lhs_scale * (code - lhs_zero_point)

    The depth of each tap is cut into runs of `size` elements, of which the last may be shorter.
    Within a run, integer products are summed exactly. The runs are scaled and added in float32.

    | Operand        | Shape                             | dtype                       |
    | rhs_scale      | [*window, blocks, columns]        | float16 or float32          |
    | rhs_zero_point | the same                          | int8; int16 past code 127   |
    | rhs_offset     | the same                          | float16 or float32          |
    | lhs_scale      | [*batch, *spatial, groups * runs] | float32                     |
    | lhs_zero_point | the same                          | int32                       |

    Only rhs_scale is always there. lhs_scale needs integer activations, and lhs_zero_point needs
    lhs_scale. With lhs_scale, a convolution's pad value is a real one, not a code.
    """

    size: int  # a power of two from 16 to MOST_RUN
    rhs_size: int  # of a block of weights: a multiple of `size`
    parts: tuple[str, ...]  # the names of the operands, in the order of the table


@dataclass(frozen=True, kw_only=True)
class Product(Problem):
    """Activations "lhs" times packed weights "rhs", then an output stage.

    A kernel ignores the unused bits of a packed operand, whatever they hold.
    """

    lhs: Code | np.dtype  # the code of packed activations, or the dtype of plain ones
    rhs: Code
    depth: int  # the logical length of the weights' packed axis: K, or C / groups
    stage: Stage
    blocks: Blocks | None = None
    # Whether the operand "tap_sums", int32 [taps, columns], holds the sums of constant weights.
    has_tap_sums: bool = False

    @property
    def operands(self) -> dict[str, Axes]:
        factors = _factor_axes(self.spatial_rank)
        sums = {"tap_sums": (Axis.WINDOW, Axis.COLUMNS)} if self.has_tap_sums else {}
        return factors | sums | self._block_axes(factors) | self.stage.operands(self.result_axes)

    def _block_axes(self, factors: dict[str, Axes]) -> dict[str, Axes]:
        if self.blocks is None:
            return {}
        if self.blocks.rhs_size >= self.depth:  # one block, which no split of the sum can divide
            factors = factors | {"rhs": (*factors["rhs"][:-2], Axis.INNER, Axis.COLUMNS)}
        return {name: factors[name.partition("_")[0]] for name in self.blocks.parts}

    @property
    def result_axes(self) -> Axes:
        return _sum_axes(self.spatial_rank)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        return _results(self.stage, self.sums_shape(operands))

    @property
    def spatial_rank(self) -> int:
        return 0

    @property
    def terms(self) -> int:
        """The products in one sum."""
        return self.depth

    @property
    def lhs_code(self) -> Code | None:
        return code_of(self.lhs)

    @property
    def accumulator(self) -> np.dtype:
        """The dtype of the sums."""
        return np.dtype(jnp.float32 if self.lhs_code is None or self.blocks else jnp.int32)

    def sums_shape(self, operands: Shaped) -> Shape:
        return (*operands["lhs"].shape[:-1], operands["rhs"].shape[-1])

    def without_stage(self) -> Self:
        """The same product, ending in its sums."""
        return replace(self, stage=Sums(self.accumulator))


@dataclass(frozen=True, kw_only=True)
class Matmul(Product):
    """lhs [M, words or K] by rhs [words, N]."""


@dataclass(frozen=True, kw_only=True)
class Conv(Product):
    """lhs [N, *spatial, words or C] by rhs [*window, words, O]."""

    window: Window
    groups: int
    pad_value: float  # an int for integer activations

    @property
    def spatial_rank(self) -> int:
        return self.window.rank

    @property
    def terms(self) -> int:
        return self.window.taps * self.depth

    def sums_shape(self, operands: Shaped) -> Shape:
        return _conv_shape(self.window, operands)


@dataclass(frozen=True)
class FloatConv(Problem):
    """lhs [N, *spatial, C] by float weights rhs [*window, C / groups, O], of the same dtype.

    Binary networks use these in their stem and shortcuts. At those shapes XLA's CPU convolution
    takes longer than all the binary layers together, so the native driver runs them if it can.
    """

    window: Window
    groups: int
    pad_value: float
    precision: Any = None  # as in `lax`
    stage: Stage | None = None

    @property
    def operands(self) -> dict[str, Axes]:
        of_stage = self.stage.operands(self.result_axes) if self.stage else {}
        return _factor_axes(self.window.rank) | of_stage

    @property
    def result_axes(self) -> Axes:
        return _sum_axes(self.window.rank)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        stage = self.stage or Sums(operands["lhs"].dtype)
        return _results(stage, _conv_shape(self.window, operands))

    def without_stage(self) -> Self:
        return replace(self, stage=None)


def _results(stage: Stage, sums: Shape) -> list[jax.ShapeDtypeStruct]:
    *positions, columns = sums
    return [
        jax.ShapeDtypeStruct((*positions, word_count(columns) if is_packed else columns), dtype)
        for dtype, is_packed in stage.results
    ]


def _factor_axes(rank: int) -> dict[str, Axes]:
    return {
        "lhs": (Axis.BATCH, *[Axis.SPATIAL] * rank, Axis.DEPTH),
        "rhs": (*[Axis.WINDOW] * rank, Axis.DEPTH, Axis.COLUMNS),
    }


def _sum_axes(rank: int) -> Axes:
    return (Axis.BATCH, *[Axis.SPATIAL] * rank, Axis.COLUMNS)


def _conv_shape(window: Window, operands: Shaped) -> Shape:
    positions = operands["lhs"].shape[:-1]
    batch, image = positions[: -window.rank], positions[-window.rank :]
    return (*batch, *window.output_shape(image), operands["rhs"].shape[-1])


class Gpu(NamedTuple):
    capability: tuple[int, int]  # CUDA's compute capability
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may have


class Target(NamedTuple):
    """The device that a call is being compiled for."""

    platform: str  # "cpu", "cuda", "tpu"; empty for any other
    device_kind: str  # such as "NVIDIA H100 80GB HBM3"; empty when unknown
    gpu: Gpu | None = None  # if the device is an NVIDIA GPU, and at hand
    device: Any = None  # a device of that kind on which this process can run


class Backend(NamedTuple):
    """`refusal` and `compute` get one device's operands: not empty, and with one batch axis."""

    # Why the back end does not cover the call, or None. The batch length may be symbolic.
    refusal: Callable[[Problem, Target, Shaped], str | None]
    # The result, or a sequence of several.
    compute: Callable[[Problem, Target, Operands], jax.Array | Sequence[jax.Array]]
    # Whether the kernel applies this stage. If not, it is asked for the sums.
    applies_stage: Callable[[Stage], bool]
    # Whether the weights' sums would save the kernel a pass. If not, it is not given the sums.
    reads_tap_sums: Callable[[Product], bool] = lambda problem: False
    # Whether the kernel selects for this `TopK`. If not, it is asked for chunks of the sums.
    selects: Callable[[Any], bool] = lambda problem: False
    # For a kernel that must pass a check before it is a default: the family of cases that vouches
    # for this work, or None if another kernel does that work in the same way.
    family: Callable[[Work, Target], str | None] | None = None
    # Whether the kernel must be timed as the fastest before it is the default for this work.
    needs_timing: Callable[[Work], bool] = lambda work: False

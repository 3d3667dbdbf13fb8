"""Frozen descriptions of a call, and what a back end must offer.

A problem holds what the operands' shapes do not say. It leaves out rows, batch and output
channels, so that one problem serves every slice that `vmap` or a mesh makes of the call.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import with_length, word_count
from bnnjax._core._code import Code, code_of
from bnnjax._core._window import Window

Shape = tuple[int, ...]


class Stage(enum.IntEnum):
    """What a kernel does with its sums. The last two take two more operands, each of shape [N]."""

    SUMS = 0  # the sums themselves
    SCALE = 1  # float32(sums) * scale + bias, both float32
    THRESHOLD = 2  # the bits (sums >= threshold) != flip, packed along N; flip is int32 0 or 1


@dataclass(frozen=True)
class Binarize:
    """Operand: x, in float16, bfloat16, float32 or float64."""

    axis: int

    def result(self, x: Shape) -> tuple[Shape, np.dtype]:
        return with_length(x, self.axis, word_count(x[self.axis])), np.dtype(np.uint32)


@dataclass(frozen=True, kw_only=True)
class Product:
    """Activations times packed weights, then an output stage."""

    lhs: Code | np.dtype  # the code of packed activations, or the dtype of plain ones
    rhs: Code
    depth: int  # the logical length of the weights' packed axis: K, or C / groups
    stage: Stage
    dtype: np.dtype  # of the result

    @property
    def lhs_code(self) -> Code | None:
        return code_of(self.lhs)

    @property
    def accumulator(self) -> np.dtype:
        """The dtype of the sums, and of a threshold."""
        return np.dtype(jnp.float32 if self.lhs_code is None else jnp.int32)

    @property
    def terms(self) -> int:
        """The products in one sum."""
        return self.depth

    @property
    def item_rank(self) -> int:
        """The trailing axes of the activations that are not batch axes."""
        return 1

    def positions(self, lhs: Shape) -> Shape:
        """The result's shape without its last axis."""
        return lhs[:-1]

    def result(self, lhs: Shape, rhs: Shape, *_: Shape) -> tuple[Shape, np.dtype]:
        columns = word_count(rhs[-1]) if self.stage is Stage.THRESHOLD else rhs[-1]
        return (*self.positions(lhs), columns), self.dtype


@dataclass(frozen=True, kw_only=True)
class Matmul(Product):
    """Operands: a [M, words or K], b [words, N], and the stage's."""


@dataclass(frozen=True, kw_only=True)
class Conv(Product):
    """Operands: x [N, *spatial, words or C], kernel [*window, words, O], and the stage's."""

    window: Window
    groups: int
    pad_value: float  # an int for integer activations

    @property
    def terms(self) -> int:
        return self.window.taps * self.depth

    @property
    def item_rank(self) -> int:
        return self.window.rank + 1

    def positions(self, lhs: Shape) -> Shape:
        batch, image = lhs[: -self.item_rank], lhs[-self.item_rank : -1]
        return (*batch, *self.window.output_shape(image))


Problem = Binarize | Product


class Target(NamedTuple):
    """The device that a call is being compiled for."""

    platform: str  # "cpu", "cuda", "tpu", or another of JAX's lowering platforms
    device_kind: str  # such as "NVIDIA H100 80GB HBM3"; empty when unknown


class Backend(NamedTuple):
    """Both functions get one device's operands, none of them empty, with exactly one batch axis.

    `refusal` says why the back end does not cover the call, or returns None. It reads only the
    operands' shapes and dtypes; the batch length may be symbolic.
    """

    refusal: Callable[[Problem, Target, Sequence[Any]], str | None]
    compute: Callable[[Problem, Target, Sequence[jax.Array]], jax.Array]

"""The two passes over floats that quantizing takes: one finds their extent, and one rounds them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import pack_values, word_count
from bnnjax._core._blocks import Blocking, block_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Operands, Problem, Shaped


def divide(x: jax.Array, divisor: jax.typing.ArrayLike) -> jax.Array:
    """A true division. XLA would multiply by the reciprocal of a broadcast divisor, and move ties.

    The `where` changes no result, but keeps XLA from seeing a broadcast.
    """
    return x / jnp.where(jnp.isnan(x), lax.stop_gradient(x), jnp.asarray(divisor, x.dtype))


@dataclass(frozen=True)
class Extent(Problem):
    """For each block along the last axis of float32 values: the least and the largest, with 0."""

    block_size: int
    sums_magnitudes: bool = False  # returns the sum of magnitudes instead

    @property
    def operands(self) -> dict[str, Axes]:
        return {"lhs": self.result_axes}

    @property
    def result_axes(self) -> Axes:
        return Axis.BATCH, Axis.INNER

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        *rows, depth = operands["lhs"].shape
        result = jax.ShapeDtypeStruct((*rows, block_count(depth, self.block_size)), np.float32)
        return [result] if self.sums_magnitudes else [result, result]

    def apply(self, operands: Operands) -> list[jax.Array]:
        x = Blocking(self.block_size, -1).split(operands["lhs"], 0)
        if self.sums_magnitudes:
            return [abs(x).sum(-1)]
        return [x.min(-1, initial=0), x.max(-1, initial=0)]


@dataclass(frozen=True)
class Round(Problem):
    """The codes `clip(round(lhs / scale) + zero_point)`. All three operands are float32."""

    code: Code  # signed or unsigned
    limits: tuple[int, int]
    ties_to_even: bool  # or away from zero
    of_nan: int
    multiplies: bool = False  # by the scale, in place of the division
    is_packed: bool = True  # on the last axis; or else a byte each
    block_size: int | None = None  # along the last axis; None if one scale serves all elements
    scale_rank: int = 0  # the rank of that single scale
    has_zero_point: bool = False  # it has the scale's shape
    gain: float = 1  # `lhs * gain + bias` takes the place of `lhs`
    bias: float = 0

    @property
    def operands(self) -> dict[str, Axes]:
        names = ("scale", "zero_point") if self.has_zero_point else ("scale",)
        axes = self.result_axes if self.block_size else (Axis.INNER,) * self.scale_rank
        return {"lhs": self.result_axes} | dict.fromkeys(names, axes)

    @property
    def result_axes(self) -> Axes:
        return Axis.BATCH, Axis.INNER

    @property
    def byte(self) -> np.dtype:
        return np.dtype(np.int8 if self.code.highest < 128 else np.uint8)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        *rows, depth = operands["lhs"].shape
        if not self.is_packed:
            return [jax.ShapeDtypeStruct((*rows, depth), self.byte)]
        return [jax.ShapeDtypeStruct((*rows, self.code.bits * word_count(depth)), np.uint32)]

    def levels(self, x: jax.Array, *parts: jax.Array) -> jax.Array:
        """The codes as floats. `parts` are the scale and any zero point."""
        if self.block_size:
            parts = tuple(Blocking(self.block_size, -1).spread(part, x.shape) for part in parts)
        if (self.gain, self.bias) != (1, 0):
            x = x * self.gain + self.bias
        steps = x * parts[0] if self.multiplies else divide(x, parts[0])
        steps = sum(parts[1:], jnp.round(steps) if self.ties_to_even else lax.round(steps))
        return jnp.where(jnp.isnan(steps), self.of_nan, jnp.clip(steps, *self.limits))

    def apply(self, operands: Operands) -> jax.Array:
        x, *parts = (operands[name] for name in self.operands)
        if not self.block_size:
            parts = [part.reshape((1,) * x.ndim) for part in parts]
        levels = self.levels(x, *parts)
        return pack_values(levels, self.code, -1) if self.is_packed else levels.astype(self.byte)

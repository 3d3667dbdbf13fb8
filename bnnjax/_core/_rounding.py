"""Floats, rounded to codes of several bits and packed, in one pass."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import pack_values, word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Operands, Problem, Shaped


def divide(x: jax.Array, divisor: jax.typing.ArrayLike) -> jax.Array:
    """A true division. XLA would multiply by the reciprocal of a broadcast divisor, and move ties.

    The `where` changes no result, but keeps XLA from seeing a broadcast.
    """
    return x / jnp.where(jnp.isnan(x), lax.stop_gradient(x), jnp.asarray(divisor, x.dtype))


@dataclass(frozen=True)
class Round(Problem):
    """The words of `clip(round(lhs / scale))`, packed on the last axis. Both are float32."""

    code: Code  # signed or unsigned
    limits: tuple[int, int]
    ties_to_even: bool  # or away from zero
    of_nan: int
    multiplies: bool = False  # by the scale, in place of the division
    has_row_scales: bool = False  # [..., 1], or else one number

    @property
    def operands(self) -> dict[str, Axes]:
        return {"lhs": self.result_axes, "scale": self.result_axes if self.has_row_scales else ()}

    @property
    def result_axes(self) -> Axes:
        return Axis.BATCH, Axis.INNER

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        *rows, depth = operands["lhs"].shape
        return [jax.ShapeDtypeStruct((*rows, self.code.bits * word_count(depth)), np.uint32)]

    def levels(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        steps = x * scale if self.multiplies else divide(x, scale)
        steps = jnp.round(steps) if self.ties_to_even else lax.round(steps)
        return jnp.where(jnp.isnan(steps), self.of_nan, jnp.clip(steps, *self.limits))

    def apply(self, operands: Operands) -> jax.Array:
        """In plain jnp."""
        return pack_values(self.levels(operands["lhs"], operands["scale"]), self.code, -1)

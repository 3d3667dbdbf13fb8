"""What QONNX's quantizing operators compute, and the quantizer of a layer that follows one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._code import BINARY, Code
from bnnjax._core._inputs import one_of
from bnnjax._core._rounding import Round
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays._quantized import straight_through, unchecked_quantized
from bnnjax.ops._rounding import codes_of
from bnnjax.quant._protocol import Encoded

# Each function's first argument is the module, NumPy or jax.numpy.
ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "ROUND": lambda xp, x: xp.round(x),
    "HALF_EVEN": lambda xp, x: xp.round(x),
    "CEIL": lambda xp, x: xp.ceil(x),
    "FLOOR": lambda xp, x: xp.floor(x),
    "DOWN": lambda xp, x: xp.trunc(x),
    "UP": lambda xp, x: xp.sign(x) * xp.ceil(abs(x)),
    "HALF_UP": lambda xp, x: xp.sign(x) * xp.floor(abs(x) + 0.5),
    "HALF_DOWN": lambda xp, x: xp.sign(x) * xp.ceil(abs(x) - 0.5),
}


def rounding_named(mode: str) -> str:
    return one_of(mode.upper(), "rounding_mode", tuple(ROUNDINGS))


class Grid(NamedTuple):
    """The integers that a `Quant` rounds to. One signed bit is -1 or +1."""

    bits: int
    signed: bool
    narrow: bool = False
    rounding: str = "ROUND"

    @property
    def is_bipolar(self) -> bool:
        return self.bits == 1 and self.signed

    @property
    def code(self) -> Code | None:
        """The packed code, or None if the grid is too wide to pack."""
        if self.is_bipolar:
            return BINARY
        return Code(self.bits, "signed" if self.signed else "unsigned") if self.bits <= 8 else None

    @property
    def limits(self) -> tuple[int, int]:
        if self.signed:
            return self.narrow - 2 ** (self.bits - 1), 2 ** (self.bits - 1) - 1
        return 0, 2**self.bits - 1 - self.narrow

    def clipped(self, xp: Any, x: Any) -> Any:
        return xp.clip(x, *map(float, self.limits))

    def levels(self, xp: Any, x: Any) -> Any:
        if self.is_bipolar:
            return xp.where(x >= 0, np.float32(1), np.float32(-1))
        return ROUNDINGS[self.rounding](xp, self.clipped(xp, x))


SIGNS = Grid(1, True)


@dataclass(frozen=True)
class OnGrid:
    """An input quantizer for values that are in steps of the grid already, with a slope of 1."""

    grid: Grid
    zero_point: int

    def __call__(self, x: jax.Array) -> jax.Array:
        return straight_through(self.grid.levels(jnp, lax.stop_gradient(x)) - self.zero_point, x)

    def encode(
        self, x: jax.Array, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        grid = self.grid
        assert grid.code
        if grid.rounding not in ("ROUND", "HALF_EVEN"):
            x = grid.levels(jnp, x)
        problem = Round(
            grid.code,
            grid.limits,
            ties_to_even=True,
            of_nan=grid.limits[0],
            multiplies=True,
            is_packed=grid.bits < 8,
        )
        codes = codes_of(problem, x, 1, axis)
        return unchecked_quantized(codes, 1.0, self.zero_point)


class Weights(NamedTuple):
    """A constant that is `scale * (levels - zero_point)`. All three have its shape."""

    grid: Grid
    levels: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def of(cls, grid: Grid, *parts: Any) -> "Weights":
        return cls(grid, *np.broadcast_arrays(*(np.asarray(x, np.float32) for x in parts)))

    @property
    def values(self) -> np.ndarray:
        return (self.levels - self.zero_point) * self.scale

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Weights":
        return Weights(self.grid, *(np.asarray(move(part)) for part in self[1:]))


def unrepeated(x: np.ndarray) -> np.ndarray:
    """`x`, cut to length 1 on each axis along which it is constant."""
    for axis in range(x.ndim if x.size else 0):
        first = x.take([0], axis)
        x = first if (x == first).all() else x
    return x

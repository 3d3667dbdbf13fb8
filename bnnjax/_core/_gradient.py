"""The products of a backward pass, as problems for a back end."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import Shape, unpack_values
from bnnjax._core._blocks import repeated
from bnnjax._core._code import Code
from bnnjax._core._problem import Operands, Problem, Shaped
from bnnjax._core._tiles import TileFormat
from bnnjax._core._window import Window


@dataclass(frozen=True)
class Gradient(Problem):
    """The gradient of one operand of a matmul or a convolution, if the other operand is packed.

    | Of         | lhs                           | rhs                           |
    | the input  | the cotangent [N, *output, O] | the kernel [*window, words, O] |
    | the kernel | the input [N, *image, words]  | the cotangent [N, *output, O] |

    The result has the cotangent's dtype. A matmul has a window without axes.
    """

    of_kernel: bool
    code: Code  # of the packed operand
    depth: int  # the input channels
    image: Shape
    window: Window
    pad_value: float
    precision: Any = None  # as in `lax`

    @property
    def operands(self) -> dict[str, Axes]:
        spatial, window = ([role] * self.window.rank for role in (Axis.SPATIAL, Axis.WINDOW))
        if self.of_kernel:
            pixels = Axis.DEPTH, *spatial
            return {"lhs": (*pixels, Axis.INNER), "rhs": (*pixels, Axis.COLUMNS)}
        return {
            "lhs": (Axis.BATCH, *spatial, Axis.DEPTH),
            "rhs": (*window, Axis.COLUMNS, Axis.DEPTH),
        }

    @property
    def result_axes(self) -> Axes:
        if self.of_kernel:
            return (*[Axis.WINDOW] * self.window.rank, Axis.INNER, Axis.COLUMNS)
        return (Axis.BATCH, *[Axis.SPATIAL] * self.window.rank, Axis.COLUMNS)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        cotangent, _ = self.cotangent_and_words(operands)
        return [jax.ShapeDtypeStruct(self.shape_for(cotangent.shape), cotangent.dtype)]

    def cotangent_and_words(self, operands: Shaped) -> tuple[Any, Any]:
        lhs, rhs = operands["lhs"], operands["rhs"]
        return (rhs, lhs) if self.of_kernel else (lhs, rhs)

    def shape_for(self, cotangent: Shape) -> Shape:
        if self.of_kernel:
            return (*self.window.shape, self.depth, cotangent[-1])
        return (*cotangent[: -self.window.rank - 1], *self.image, self.depth)

    def apply(self, operands: Operands) -> jax.Array:
        """The result, in plain jnp."""
        cotangent, words = self.cotangent_and_words(operands)
        values = unpack_values(words, self.code, self.depth, -1 if self.of_kernel else -2)
        return self.transposed(cotangent, values.astype(cotangent.dtype))

    def product(self, tangent: jax.Array, other: jax.Array) -> jax.Array:
        """The forward product in float, for activations with any number of batch axes."""
        x, kernel = (other, tangent) if self.of_kernel else (tangent, other)
        if not self.window.rank:
            return jnp.tensordot(x, kernel, 1, precision=self.precision)
        batch = x.shape[: -self.window.rank - 1]
        x = x.reshape(math.prod(batch), *x.shape[len(batch) :])
        y = self.window.correlate(x, kernel, 1, self.pad_value, self.precision)
        return y.reshape(*batch, *y.shape[1:])

    def transposed(self, cotangent: jax.Array, other: jax.Array) -> jax.Array:
        """The transpose of `product`."""
        anywhere = lax.full_like(cotangent, 0, shape=self.shape_for(cotangent.shape))
        _, pull_back = jax.vjp(lambda tangent: self.product(tangent, other), anywhere)
        return pull_back(cotangent)[0]


@dataclass(frozen=True)
class Transposed(Problem):
    """Float32 "lhs" [..., N] by the transpose of frozen weights [K, N], of any bits and scales.

    "rhs" is the tiles of prepared weights, or the words of stored ones. A stored weight is
    `scale * rank + offset`, where the lowest code has rank 0, with a row of each for every block.
    """

    weights: TileFormat | Code
    depth: int
    block_size: int = 0  # of stored weights

    unsplit = (Axis.DEPTH, Axis.COLUMNS, Axis.INNER)

    @property
    def operands(self) -> dict[str, Axes]:
        names = ["rhs", "scale", "offset"] if isinstance(self.weights, Code) else ["rhs"]
        return {"lhs": (Axis.BATCH, Axis.DEPTH)} | dict.fromkeys(names, (Axis.INNER, Axis.INNER))

    @property
    def result_axes(self) -> Axes:
        return (Axis.BATCH, Axis.COLUMNS)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*operands["lhs"].shape[:-1], self.depth), np.float32)]

    def apply(self, operands: Operands) -> jax.Array:
        # Without the barrier, XLA could unpack every layer's weights before it needs the first.
        own, given = self.weights, lax.optimization_barrier(dict(operands))
        if isinstance(own, TileFormat):
            values = own.values(own.read(given["rhs"].reshape(own.tiles, -1)))[: own.columns]
            return given["lhs"] @ values
        ranks = (unpack_values(given["rhs"], own, self.depth, -2) - own.lowest) // own.step
        scale, offset = (
            repeated(given[name], self.block_size, self.depth, -2) for name in ("scale", "offset")
        )
        return given["lhs"] @ (scale * ranks.astype(np.float32) + offset).T

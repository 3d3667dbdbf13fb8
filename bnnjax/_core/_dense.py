"""A product of floats and prepared weights, fused with the norm, rounding and gate around it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._epilogue import Epilogue
from bnnjax._core._problem import Problem, Shaped
from bnnjax._core._tiles import TileFormat
from bnnjax._core._window import NO_WINDOW, Window

GATES = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


class Matrix(NamedTuple):
    format: TileFormat
    has_bias: bool


@dataclass(frozen=True)
class Dense(Problem):
    """Float32 rows "lhs" go through an RMS norm, are rounded, and multiply each matrix.

    Each matrix gives a result, with its bias added. A gate merges two as `gate(first) * second`.
    An epilogue needs a single result.

    With a window, "lhs" holds images. Each is rounded as a whole, and a row is a window's pixels.
    A "grid" is [scale, lowest, highest, shift], for a fixed range: the input then stands for
    `scale * clip(round(x / scale), lowest, highest)`. Less the shift, those codes fit a signed
    byte. A back end that subtracts the shift corrects for it with "sums", the weights' column sums.
    """

    matrices: tuple[Matrix, ...]
    input_bits: int | None  # rounded as by `quant.Uniform`, or left in float
    input_block: int | None
    epsilon: float | None = None  # if there is a norm
    gate: str | None = None
    stage: Epilogue = Epilogue()  # noqa: RUF009
    window: Window = NO_WINDOW
    has_grid: bool = False

    unsplit = (Axis.SPATIAL, Axis.DEPTH, Axis.COLUMNS, Axis.INNER)

    @property
    def operands(self) -> dict[str, Axes]:
        axes: dict[str, Axes] = {"lhs": (*self.result_axes[:-1], Axis.DEPTH)}
        if self.epsilon is not None:
            axes["gains"] = (Axis.DEPTH,)
        if self.has_grid:
            axes["grid"] = (Axis.INNER,)
        axes |= self.stage.operands(self.result_axes)
        for index, matrix in enumerate(self.matrices):
            axes[f"tiles{index}"] = (Axis.INNER, Axis.INNER)
            if matrix.has_bias:
                axes[f"bias{index}"] = (Axis.COLUMNS,)
            if self.has_grid:
                axes[f"sums{index}"] = (Axis.COLUMNS,)
        return axes

    @property
    def result_axes(self) -> Axes:
        return (Axis.BATCH, *[Axis.SPATIAL] * self.window.rank, Axis.COLUMNS)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        shape, first = operands["lhs"].shape[:-1], -self.window.rank or None
        rows = shape[:first] + (self.window.output_shape(shape[first:]) if first else ())
        written = self.matrices[bool(self.gate) :]
        return [jax.ShapeDtypeStruct((*rows, x.format.columns), np.float32) for x in written]

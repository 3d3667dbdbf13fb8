"""Floats by prepared weights, with all that a transformer does around such a product."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._problem import Problem, Shaped
from bnnjax._core._tiles import TileFormat

GATES = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


class Matrix(NamedTuple):
    format: TileFormat
    has_bias: bool


@dataclass(frozen=True)
class Dense(Problem):
    """Float32 rows "lhs" go through an RMS norm, are rounded, and meet each matrix and its bias.

    There is a result for each matrix; or with a gate, `gate(first) * second`. A "residual" is added
    to the only result.
    """

    matrices: tuple[Matrix, ...]
    input_bits: int | None  # rounded as by `quant.Uniform`, or left in float
    input_block: int | None
    epsilon: float | None = None  # if there is a norm
    gate: str | None = None
    has_residual: bool = False

    unsplit = (Axis.DEPTH, Axis.COLUMNS, Axis.INNER)

    @property
    def operands(self) -> dict[str, Axes]:
        axes: dict[str, Axes] = {"lhs": (Axis.BATCH, Axis.DEPTH)}
        if self.epsilon is not None:
            axes["gains"] = (Axis.DEPTH,)
        if self.has_residual:
            axes["residual"] = self.result_axes
        for index, matrix in enumerate(self.matrices):
            axes[f"tiles{index}"] = (Axis.INNER, Axis.INNER)
            if matrix.has_bias:
                axes[f"bias{index}"] = (Axis.COLUMNS,)
        return axes

    @property
    def result_axes(self) -> Axes:
        return (Axis.BATCH, Axis.COLUMNS)

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        rows, written = operands["lhs"].shape[:-1], self.matrices[bool(self.gate) :]
        return [jax.ShapeDtypeStruct((*rows, x.format.columns), np.float32) for x in written]

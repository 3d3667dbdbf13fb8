"""Runs a product of codes, once its operands have been checked."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._problem import Operands, Product
from bnnjax._core._stages import BoundStage
from bnnjax._dispatch import _primitives
from bnnjax.arrays import PackedArray


class Call(NamedTuple):
    problem: Product
    implementation: str | None
    lhs: jax.Array
    rhs: PackedArray

    def run(self, stage: BoundStage | None = None, parts: Operands | None = None) -> jax.Array:
        """Runs the product. `stage` replaces the problem's. `parts` are the blocks' operands."""
        problem = dataclasses.replace(self.problem, stage=stage.stage) if stage else self.problem
        operands = self.operands(parts)
        for name, value in stage.operands.items() if stage else ():
            dtype = problem.stage.operand_dtype(name, problem.accumulator)
            operands[name] = self.per_column(value, dtype)
        (result,) = _primitives.bind(problem, self.implementation, operands)
        return result

    def operands(self, parts: Operands | None) -> dict[str, jax.Array]:
        _check_fits_int32(self.problem)
        return {"lhs": self.lhs, "rhs": jnp.asarray(self.rhs.words), **(parts or {})}

    def per_column(self, value: Any, dtype: Any = np.float32) -> jax.Array:
        """One number, or one for each column, as a vector."""
        return jnp.broadcast_to(jnp.asarray(value, dtype).reshape(-1), self.rhs.shape[-1:])


def _check_fits_int32(problem: Product) -> None:
    if (code := problem.lhs_code) and not problem.blocks:
        most_terms = np.iinfo(np.int32).max // (code.magnitude * problem.rhs.magnitude)
        if problem.terms > most_terms:
            raise ValueError(
                f"A sum of {problem.terms} products of {code} and {problem.rhs} values could "
                f"overflow int32; at most {most_terms} fit. Split the summed axis, or use fewer "
                "bits or float activations."
            )

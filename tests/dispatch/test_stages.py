"""A new output stage needs no change to the dispatch or to any back end."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from backends import every_backend
from harness import BINARY, random_operand

from bnnjax._core._bits import pack_plane
from bnnjax._core._code import Code
from bnnjax._core._problem import Matmul
from bnnjax._core._stages import Result, Stage
from bnnjax._dispatch import _primitives


@dataclasses.dataclass(frozen=True)
class Residual(Stage):
    """Has an operand of the result's shape, and two results."""

    def operands(self, sums):
        return {"residual": sums}

    @property
    def results(self):
        return Result(self.dtype), Result(np.dtype(np.uint32), is_packed=True)

    def elementwise(self, sums, residual):
        return sums + residual

    def apply(self, sums, operands):
        total = self.elementwise(sums, operands["residual"])
        return [total, pack_plane(total >= 0, -1)]


RNG, CODE = np.random.default_rng(0), Code(*BINARY)
(A_VALUES, A), (B_VALUES, B) = (
    random_operand(RNG, (4, 64), BINARY),
    random_operand(RNG, (64, 64), BINARY, axis=-2),
)
RESIDUALS = RNG.integers(-9, 9, (3, 4, 64), np.int32)


def run(lhs, rhs, residual, implementation=None):
    problem = Matmul(lhs=CODE, rhs=CODE, depth=64, stage=Residual(np.dtype(np.int32)))
    operands = {"lhs": lhs, "rhs": rhs, "residual": residual}
    return _primitives.bind(problem, implementation, operands)


def assert_right(results, residual):
    total = reference.matmul(A_VALUES, B_VALUES) + residual
    np.testing.assert_array_equal(results[0], total)
    np.testing.assert_array_equal(results[1], reference.words(total >= 0, 1, "unsigned"))


@every_backend
def test_a_back_end_falls_back_on_apply(implementation):
    assert_right(run(A.words, B.words, RESIDUALS[0], implementation), RESIDUALS[0])


def test_batching_follows_from_the_axes():
    mapped = jax.vmap(lambda residual: run(A.words, B.words, residual))
    assert_right(mapped(RESIDUALS), RESIDUALS)
    assert "scan" not in str(jax.make_jaxpr(mapped)(RESIDUALS))


@pytest.mark.parametrize(
    "specs", [(jax.P("x"), jax.P(None, "y")), (jax.P("x", "y"), jax.P("y"))], ids=["columns", "sum"]
)
def test_sharding_follows_from_the_axes(specs):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        operands = *jax.device_put((A.words, B.words), specs), RESIDUALS[0]
        compiled = jax.jit(run).lower(*operands).compile()
        assert_right(compiled(*operands), RESIDUALS[0])
    assert "all-gather" not in compiled.as_text()

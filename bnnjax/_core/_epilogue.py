"""The output stage that does a residual block's arithmetic, and packs the next layer's input."""

import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._bits import pack_plane
from bnnjax._core._scales import with_rank
from bnnjax._core._stages import Result, Stage

MOST_STEPS, MOST_PLANES, MOST_BITS = 16, 8, 4  # as in kernels.h


class Step(enum.IntEnum):
    """What becomes of a value x, with vectors a and b. Exported programs hold these numbers."""

    ADD = 0  # x + a
    MULTIPLY = 1  # x * a
    MULTIPLY_ADD = 2  # x * a + b, rounded once where the processor can
    MAX = 3
    MIN = 4
    PRELU = 5  # x if x >= 0 else x * a
    ADD_RESIDUAL = 6  # x + residual
    MULTIPLY_ADD_RESIDUAL = 7  # x * a + residual
    GELU = 8
    TANH_GELU = 9
    SILU = 10


ACTIVATIONS = {
    Step.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Step.TANH_GELU: jax.nn.gelu,
    Step.SILU: jax.nn.silu,
}


@dataclass(frozen=True)
class Epilogue(Stage):
    """Takes the sums through `steps` in float32. Writes the values, codes of them, or both.

    A code of n bits counts how many of 2**n - 1 tests `(x >= threshold) != flip` a value passes.
    Each of its planes is a result of its own, lowest first.

    The operand "vectors" is [rows, columns]: what the steps read, in order, and then a threshold
    and a flip for each test. "residual" has the shape of the sums.
    """

    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    steps: tuple[Step, ...] = ()
    codes: tuple[int, ...] = ()  # the width of each code, in bits
    writes_values: bool = True

    def operands(self, sums: Axes) -> dict[str, Axes]:
        has_vectors = self.codes or set(self.steps) - {Step.ADD_RESIDUAL, *ACTIVATIONS}
        has_residual = {Step.ADD_RESIDUAL, Step.MULTIPLY_ADD_RESIDUAL} & set(self.steps)
        vectors: dict[str, Axes] = {"vectors": (Axis.INNER, Axis.COLUMNS)} if has_vectors else {}
        return vectors | ({"residual": sums} if has_residual else {})

    @property
    def results(self) -> tuple[Result, ...]:
        plane = Result(np.dtype(np.uint32), is_packed=True)
        return (Result(self.dtype),) * self.writes_values + (plane,) * sum(self.codes)

    def apply(self, sums: jax.Array, operands: Mapping[str, jax.Array]) -> list[jax.Array]:
        vectors = (with_rank(row, sums.ndim) for row in operands.get("vectors", ()))
        x = sums.astype(jnp.float32)
        for step in self.steps:
            x = _apply_step(step, x, vectors, operands)
        results = [x] * self.writes_values
        for bits in self.codes:
            tests = ((x >= next(vectors)) != (next(vectors) != 0) for _ in range(2**bits - 1))
            code = sum(test.astype(jnp.int32) for test in tests)
            results += [pack_plane(jnp.asarray(code >> bit & 1), -1) for bit in range(bits)]
        return results


def _apply_step(
    step: Step, x: jax.Array, vectors: Iterator[jax.Array], operands: Mapping[str, jax.Array]
) -> jax.Array:
    if step == Step.ADD_RESIDUAL:
        return x + operands["residual"]
    if step in ACTIVATIONS:
        return ACTIVATIONS[step](x)  # type: ignore[operator]
    a = next(vectors)
    match step:
        case Step.ADD:
            return x + a
        case Step.MULTIPLY:
            return x * a
        case Step.MULTIPLY_ADD:
            return x * a + next(vectors)
        case Step.MAX:
            return jnp.maximum(x, a)
        case Step.MIN:
            return jnp.minimum(x, a)
        case Step.PRELU:
            return jnp.where(x >= 0, x, x * a)
    assert step == Step.MULTIPLY_ADD_RESIDUAL
    return x * a + operands["residual"]

"""The kinds of product for which a kernel is chosen, checked and timed."""

import itertools
from typing import Literal, NamedTuple, Self, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from bnnjax._core._code import Code

Factors = Literal["bits", "bytes", "floats", "blocks"]
Op = Literal["matvec", "matmul", "conv"]

# Up to this many rows, a matmul's time goes to reading the weights.
_FEW_ROWS = 16
# Each pair of planes is one product of bits. With more pairs, one product of bytes costs less.
_MOST_PAIRS = 4


class Work(NamedTuple):
    factors: Factors
    op: Op

    @classmethod
    def of(cls, lhs: Code | DTypeLike, rhs: Code, has_blocks: bool, shape: tuple[int, ...]) -> Self:
        """`shape` is that of the activations, with one batch axis."""
        op: Op = "conv" if len(shape) > 2 else "matvec" if shape[0] <= _FEW_ROWS else "matmul"
        if has_blocks:
            return cls("blocks", op)
        if isinstance(lhs, Code):
            return cls("bits" if lhs.bits * rhs.bits <= _MOST_PAIRS else "bytes", op)
        return cls("floats" if jnp.issubdtype(lhs, jnp.floating) else "bytes", op)

    def __str__(self) -> str:
        return f"{self.factors}-{self.op}"


WORKS = tuple(itertools.starmap(Work, itertools.product(get_args(Factors), get_args(Op))))

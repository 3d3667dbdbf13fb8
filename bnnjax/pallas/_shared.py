"""What the GPU and TPU back ends have in common. Nothing here imports Pallas, which is slow."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import clear_unused
from bnnjax._core._code import Code
from bnnjax._core._gradient import Gradient
from bnnjax._core._problem import (
    Backend,
    Binarize,
    Conv,
    FloatConv,
    Operands,
    Problem,
    Product,
    Shaped,
    Target,
)
from bnnjax._core._stages import Scale, Sums, Threshold

Kernel = Callable[[Product, Target, Operands], jax.Array]


def backend(
    own_refusal: Callable[[Problem, Target, Shaped], str | None], kernel: Kernel
) -> Backend:
    """A back end around a kernel for products."""

    def refusal(problem: Problem, target: Target, operands: Shaped) -> str | None:
        if isinstance(problem, FloatConv):
            return "it has no convolution with float weights"
        if isinstance(problem, Gradient):
            return "it has no kernels for the backward pass"
        if not isinstance(problem, Product | Binarize):
            return "it has kernels only for packed products"
        if isinstance(problem, Conv) and problem.groups > 1:
            return f"it has no grouped convolution, got groups={problem.groups}"
        lengths = (length for operand in operands.values() for length in operand.shape)
        if isinstance(problem, Product) and any(map(jax.export.is_symbolic_dim, lengths)):
            return (
                "it chooses its tiles by shape, so no length, not even the batch, may be symbolic"
            )
        return own_refusal(problem, target, operands)

    def compute(problem: Problem, target: Target, operands: Operands) -> jax.Array:
        lhs = operands["lhs"]
        if isinstance(problem, Binarize):  # no kernel: XLA fuses this into whatever makes its input
            return problem.apply(lhs)
        assert isinstance(problem, Product)
        if isinstance(problem.lhs, Code):
            lhs = clear_unused(lhs, problem.depth, -1)
        return kernel(problem, target, {**operands, "lhs": lhs})

    return Backend(refusal, compute, lambda stage: type(stage) in (Sums, Scale, Threshold))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def bfloat16_parts(x: jax.Array, count: int) -> list[jax.Array]:
    """bfloat16 arrays that add up to float32 `x`, each with the next 8 of its significant bits.

    The parts are cut by masking, because rounding could overflow.
    """
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    top = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(2**16), jnp.float32)
    rest = jnp.where(top == x, 0, x - top)  # an infinity leaves no rest
    return [top.astype(jnp.bfloat16), *bfloat16_parts(rest, count - 1)]


@contextlib.contextmanager
def interpreter_settings() -> Iterator[None]:
    """An interpreted kernel is a program of its own, so the caller's settings must not reach it."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield

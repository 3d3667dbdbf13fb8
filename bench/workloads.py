"""The single operations that the CPU benchmark times, each beside the same work in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import bnnjax as bnn

Contenders = dict[str, Callable[[], object]]

RESNET_CONVS = ((56, 64), (28, 128), (14, 256), (7, 512))  # image side, channels

_rng = np.random.default_rng(0)


def operand(kind: str, shape: tuple[int, ...], axis: int = -1) -> tuple[jax.Array, object]:
    """Random values of a kind: as float32, and as bnnjax takes them."""
    if kind == "float32":
        values = jnp.asarray(_rng.standard_normal(shape, np.float32))
        return values, values
    if kind == "int8":
        codes = jnp.asarray(_rng.integers(-128, 128, shape, np.int8))
        return codes.astype(jnp.float32), codes
    levels, bits, encoding = {
        "1-bit": ([-1, 1], 1, "bipolar"),
        "2-bit": ([0, 1, 2, 3], 2, "unsigned"),
        "ternary": ([-1, 0, 1], 2, "signed"),
        "4-bit": (range(-8, 8), 4, "signed"),
    }[kind]
    values = jnp.asarray(_rng.choice(np.array(levels, np.float32), shape))
    return values, bnn.pack(values, bits, encoding, axis)


def jitted(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    return functools.partial(jax.jit(function), *arguments)


def agreeing(contenders: Contenders, tolerance: float = 0) -> Contenders:
    """The contenders, once their results are seen to agree."""
    first, *others = (np.asarray(call()) for call in contenders.values())
    for result in others:
        np.testing.assert_allclose(result, first, rtol=0, atol=tolerance * np.abs(first).max())
    return contenders


def matmul(
    shape: tuple[int, int, int], lhs: str, rhs: str, implementation: str = "native"
) -> Contenders:
    m, k, n = shape
    (a_float, a), (b_float, b) = operand(lhs, (m, k)), operand(rhs, (k, n), axis=-2)
    contenders = {
        "float32": jitted(jnp.dot, a_float, b_float),
        "bnnjax": jitted(functools.partial(bnn.matmul, implementation=implementation), a, b),
    }
    return agreeing(contenders, tolerance=1e-5 if lhs == "float32" else 0)


def against_int8_dot(shape: tuple[int, int, int], rhs: str) -> Contenders:
    m, k, n = shape
    (_, a), (b_float, b) = operand("int8", (m, k)), operand(rhs, (k, n), axis=-2)
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.int32)
    native = functools.partial(bnn.matmul, implementation="native")
    return agreeing(
        {"XLA's int8": jitted(dot, a, b_float.astype(jnp.int8)), "bnnjax": jitted(native, a, b)}
    )


def conv(side: int, channels: int, lhs: str, batch: int = 1) -> Contenders:
    """3x3 with zero SAME padding. Float input is binarized inside the timing."""
    x_float, x = operand("1-bit" if lhs == "float32" else lhs, (batch, side, side, channels))
    kernel_float, kernel = operand("1-bit", (3, 3, channels, channels), axis=-2)

    def packed(x: jax.Array, kernel: bnn.PackedArray) -> jax.Array:
        bits = bnn.binarize(x, implementation="native") if lhs == "float32" else x
        return bnn.conv(bits, kernel, implementation="native")

    def dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    return agreeing(
        {
            "float32": jitted(dense, x_float, kernel_float),
            "bnnjax": jitted(packed, x_float if lhs == "float32" else x, kernel),
        }
    )

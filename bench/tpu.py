"""Times the TPU kernels beside "xla" and dense int8 and bfloat16: `python -m bench.tpu`.

With `--small` it runs tiny shapes, which on a CPU go through the interpreter. That shows that the
script works, and its times mean nothing.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import bnnjax as bnn
from bench import harness
from checks.tpu.compiler import BINARY, FOUR_BITS, TERNARY, Kind
from checks.tpu.workloads import BLOCK_MATMULS, CONVS, MATMULS, Shape

# A kernel takes microseconds and a call from Python far longer, so one call runs many layers.
LAYERS = 32

_rng = np.random.default_rng(0)


def describe(kind: Kind) -> str:
    if isinstance(kind, str):
        return kind
    return "ternary" if kind == TERNARY else f"{kind[0]}-bit"


def _random(kind: Kind, shape: Shape, axis: int) -> tuple[np.ndarray, Any]:
    """int8 values, and the operand of this kind that holds them."""
    if kind == BINARY:
        values = 2 * _rng.integers(0, 2, shape, np.int8) - 1
    else:
        most = 127 if isinstance(kind, str) else 2 ** (kind[0] - 1) - 1
        values = _rng.integers(-most, most + 1, shape, np.int8)
    if isinstance(kind, str):
        return values, jnp.asarray(values, kind)
    return values, bnn.pack(values, *kind, axis)


def _with_blocks(values: np.ndarray, codes: Any, size: int) -> tuple[np.ndarray, Any]:
    """The scales are small integers, so that the dense int8 product has the same result."""
    scale = _rng.integers(-2, 3, (len(values) // size, values.shape[1]), np.int8)
    weights = bnn.QuantizedArray(codes, scale.astype(np.float16), block_size=size)
    return values * scale.repeat(size, 0), weights


def _dense(x: jax.Array, w: jax.Array) -> jax.Array:
    wide = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    if w.ndim == 2:
        return jnp.dot(x, w, preferred_element_type=wide)
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=layout, preferred_element_type=wide
    )


def _layers(product: Callable[..., jax.Array], x: Any, w: Any, count: int) -> Callable[[], Any]:
    """Each layer has its own copy of the weights, so that all are read from HBM."""
    copies = [jax.tree.map(jnp.copy, w) for _ in range(count)]
    return functools.partial(jax.jit(lambda x, ws: [product(x, w) for w in ws]), x, copies)


def measure(
    x_shape: Shape, w_shape: Shape, lhs: Kind, rhs: Kind, layers: int, block_size: int | None = None
) -> list[str]:
    (x_values, x), (w_values, w) = _random(lhs, x_shape, -1), _random(rhs, w_shape, -2)
    kinds = f"{describe(lhs)} by {describe(rhs)}"
    if block_size:
        w_values, w = _with_blocks(w_values, w, block_size)
        kinds += f" in blocks of {block_size}"
    op = bnn.matmul if len(w_shape) == 2 else bnn.conv
    contenders = {
        name: _layers(functools.partial(op, implementation=name), x, w, layers)
        for name in ("pallas_tpu", "xla")
    }
    for dtype in "int8", "bfloat16":
        dense = jnp.asarray(x_values, dtype), jnp.asarray(w_values, dtype)
        contenders[dtype] = _layers(_dense, *dense, layers)
    got, *others = (call()[0] for call in contenders.values())
    for expected in others:  # every sum is an integer that float32 holds
        np.testing.assert_array_equal(got, expected.astype(got.dtype))
    ours, *theirs = harness.race(contenders).values()
    work = [f"{x_shape} by {w_shape}", kinds]
    return [*work, f"{1e6 * ours / layers:.1f}", *(f"{time / ours:.2f}x" for time in theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes, for any device")
    matmuls, blocks, convs, layers = MATMULS, BLOCK_MATMULS, CONVS, LAYERS
    if parser.parse_args().small:
        matmuls = [((2, 70, 9), BINARY, BINARY), ((9, 70, 9), "bfloat16", TERNARY)]
        blocks = [((2, 64, 9), "int8", FOUR_BITS, 32)]
        convs, layers = [((1, 4, 4, 8), (3, 3, 8, 8))], 1
    elif jax.default_backend() != "tpu":
        parser.error(f"JAX found no TPU, only {jax.default_backend()}. Install the tpu extra.")
    rows = [measure(shape[:2], shape[1:], lhs, rhs, layers) for shape, lhs, rhs in matmuls]
    rows += [measure(s[:2], s[1:], lhs, rhs, layers, size) for s, lhs, rhs, size in blocks]
    rows += [measure(image, kernel, BINARY, BINARY, layers) for image, kernel in convs]
    header = ["Shapes", "Kinds", "us per layer"]
    header += [f"Speed over {rival}" for rival in ('"xla"', "int8", "bfloat16")]
    harness.print_table(f"pallas_tpu on {harness.describe_machine()}", header, rows)


if __name__ == "__main__":
    main()

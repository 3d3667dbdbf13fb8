"""`weights @ x`, against NumPy on the weights' values."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from backends import every_backend

import bnnjax as bnn
from bnnjax.quant import quantize

# How to make the weights, and whether a packed kernel multiplies them.
WEIGHTS = {
    "signs": (bnn.binarize, True),
    "signs on the other axis": (lambda w: bnn.binarize(w, -2), True),
    "a scale per row": (lambda w: quantize(w, 4, scale_axes=-2), True),
    "a zero point": (lambda w: quantize(w, 3, calibration="minmax"), True),
    "blocks": (lambda w: quantize(w, 4, block_size=32), True),
    "int8": (quantize, True),
    "int8 in blocks": (lambda w: quantize(w, block_size=16), True),
    "packed on the other axis": (lambda w: quantize(w, 4, axis=-2, scale_axes=-1), False),
    "blocks on the other axis": (lambda w: quantize(w, axis=-2, block_size=16), False),
    "a scale along the sum": (lambda w: quantize(w, 4, scale_axes=-1), False),
    "int16": (lambda w: quantize(w, dtype="int16"), False),
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_product(found, weights, x, dtype, tolerance=1e-5):
    expected = np.asarray(weights, np.float64) @ np.asarray(x, np.float64)
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(np.float64(found), expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_kind_of_weights(name, dtype):
    make, is_packed = WEIGHTS[name]
    weights, x = make(normal(40, 70)), jnp.asarray(normal(70, 5) * 20, dtype)
    of_integers = "int32" if isinstance(weights, bnn.PackedArray) else "float32"
    tolerance = 1e-2 if dtype == "bfloat16" else 1e-5
    found = jax.jit(bnn.matmul)(weights, x)
    assert_product(found, weights, x, of_integers if dtype == "int8" else dtype, tolerance)
    assert len(programs.products(bnn.matmul, weights, x)) == is_packed


@pytest.mark.parametrize("name", ["signs", "blocks", "a scale along the sum"])
@pytest.mark.parametrize("a", [(40,), (40, 40), (3, 4, 40), (2, 1, 4, 40)], ids=str)
@pytest.mark.parametrize("b", [(40,), (40, 40), (3, 40, 5)], ids=str)
def test_vectors_and_stacks(name, a, b):
    weights, x = WEIGHTS[name][0](normal(*a)), normal(*b)
    assert_product(jax.jit(lambda w, x: w @ x)(weights, x), weights, x, "float32")


@every_backend
def test_a_named_back_end_runs_it_or_says_why_not(implementation):
    weights, x = quantize(normal(8, 64), 2), normal(64, 3)
    assert_product(bnn.matmul(weights, x, implementation), weights, x, "float32", 1e-4)
    if implementation != "xla":
        with pytest.raises(NotImplementedError, match="a must be packed and scaled"):
            bnn.matmul(weights.T, x[:8], implementation)


@pytest.mark.parametrize("name", ["blocks", "packed on the other axis"])
def test_the_floats_have_a_gradient(name):
    weights = WEIGHTS[name][0](normal(40, 70))
    found = jax.grad(lambda x: (weights @ x).sum())(normal(70, 5))
    np.testing.assert_allclose(found, np.asarray(weights).T @ np.ones((40, 5)), atol=1e-4)

"""Codes that index a codebook."""

import jax
import numpy as np
import pytest
from flax import serialization

import bnnjax as bnn
from tests.backends import complete_backends, every_backend


def weights(bits, shape=(70, 9), is_packed=True):
    """With scales that are powers of two, so that every product is exact; and their values."""
    rng = np.random.default_rng(bits)
    codebook, codes = rng.integers(-128, 128, 2**bits), rng.integers(2**bits, size=shape)
    scale = 2.0 ** rng.integers(-2, 2, (*shape[:-2], 3, shape[-1]))
    stored = bnn.pack(codes, bits, "unsigned", axis=-2) if is_packed else np.uint8(codes)
    values = (codebook[codes] + 3) * scale.repeat(32, -2)[..., : shape[-2], :] + 0.5
    return bnn.QuantizedArray(stored, scale, -3, 32, 0.5, codebook=codebook), values


def activations(*shape):
    return np.random.default_rng(0).integers(-8, 8, shape, np.int8)


@every_backend
def test_a_product_is_exact(implementation):
    (q, values), x = weights(4), activations(3, 70)
    np.testing.assert_array_equal(bnn.matmul(x, q, implementation), x @ values)


@pytest.mark.parametrize(("bits", "is_packed"), [(1, True), (3, True), (6, True), (4, False)])
def test_every_use_sees_the_values(bits, is_packed):
    (q, values), x = weights(bits, is_packed=is_packed), activations(3, 70)
    np.testing.assert_array_equal(jax.jit(bnn.quant.dequantize)(q), values)
    np.testing.assert_array_equal(q[32:, 2:].T, values[32:, 2:].T)
    np.testing.assert_array_equal(jax.jit(bnn.matmul)(np.float32(x), q), x @ values)
    np.testing.assert_array_equal(jax.jit(bnn.matmul)(q.T, x.T), values.T @ x.T)


@complete_backends
def test_stacks_convolutions_searches_and_activations_take_one(implementation):
    (q, values), x = weights(2, (2, 70, 9)), activations(2, 1, 70)
    np.testing.assert_array_equal(bnn.matmul(x, q, implementation), x @ values)
    found = bnn.conv(x.reshape(1, 2, 70), q, padding="VALID", implementation=implementation)
    np.testing.assert_array_equal(found[0], (x @ values).sum(0))
    scores, _ = bnn.top_k(x[0], q[0], 1, implementation=implementation)
    assert scores == (x[0] @ values[0]).max()
    rows, signs = (
        bnn.QuantizedArray(np.uint8([[0, 2, 1]]), 0.5, codebook=[7, -9, 4]),
        [[1], [-1], [1]],
    )
    assert bnn.matmul(rows, bnn.pack(signs, axis=-2), implementation) == -3


def test_integer_arithmetic_sees_the_values():
    q = bnn.QuantizedArray(np.uint8([3, 2, 1]), 0.5, codebook=[100, -10, 10, -100])
    assert np.asarray(bnn.quant.requantize(q, scale=1.0)).tolist() == [-50, 5, -5]
    assert np.asarray(bnn.quant.add(q, q, scale=1.0)).tolist() == [-100, 10, -10]


def test_files_and_checkpoints_keep_it(tmp_path):
    (q, _), path = weights(4), tmp_path / "q.safetensors"
    other = bnn.QuantizedArray(q.codes, q.scale, -3, 32, 0.5, codebook=q.codebook[::-1])
    bnn.save({"q": q}, path)
    data = serialization.to_bytes({"q": q})
    raw = serialization.msgpack_restore(data)
    assert bnn.load(path)["q"] == serialization.from_bytes({"q": q}, data)["q"] == q != other
    assert bnn.restore(raw, {"q": q})["q"] == q
    for restore in (
        lambda x: bnn.load(path, x),
        lambda x: serialization.from_bytes(x, data),
        lambda x: bnn.restore(raw, x),
    ):
        with pytest.raises(ValueError, match="codebook"):
            restore({"q": other})


@pytest.mark.parametrize(
    ("codes", "codebook", "message"),
    [
        (bnn.pack([1, 0], 1, "unsigned"), [1, 2, 3], "vector of 2 values"),
        (bnn.pack([1, 0], 1, "unsigned"), [1, 128], "from -128 to 127, got 128"),
        (bnn.pack([1, 0], 1, "unsigned"), [1, 0.5], "got 0.5"),
        (bnn.pack([1, -1]), [1, 2], "needs unsigned packed codes or uint8 ones, got 1-bit bipolar"),
        (np.uint8([2]), [1, 2], "codes has 2, but codebook has only 2"),
    ],
)
def test_a_bad_codebook_is_named(codes, codebook, message):
    with pytest.raises(ValueError, match=message):
        bnn.QuantizedArray(codes, 1.0, codebook=codebook)

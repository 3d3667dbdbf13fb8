"""The shared suite: binarize on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backends import complete_backends, every_backend
from harness import kind_id

import bnnjax as bnn


@complete_backends
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((5, 64), -1),
        ((700, 3), -1),
        ((2, 40_001), -1),
        ((70, 37), -2),
        ((3, 33, 2, 1100), 1),
        ((0, 5), -1),
        ((5, 0), -1),
    ],
    ids=kind_id,
)
def test_any_axis_and_length(implementation, shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    packed = bnn.binarize(x, axis, implementation)
    assert (packed.shape, packed.bits, packed.encoding) == (shape, 1, "bipolar")
    expected = reference.words(np.where(x >= 0, 1, -1), axis=axis)
    np.testing.assert_array_equal(packed.words, expected, strict=True)


@every_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_special_values(implementation, dtype):
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    plus, minus = [0.0, -0.0, tiny, np.inf], [np.nan, -np.nan, -tiny, -np.inf]
    x = np.tile(np.array(plus + minus, jnp.dtype(dtype)), (33, 5))
    expected = np.tile([1] * 4 + [-1] * 4, (33, 5))
    with jax.enable_x64(dtype == "float64"):
        both = jax.jit(lambda x: [bnn.binarize(x, axis, implementation) for axis in (0, 1)])(x)
    for packed in both:
        np.testing.assert_array_equal(bnn.unpack(packed), expected)


@pytest.mark.parametrize(
    "x",
    [
        [1e-60, -1e-60, 0],
        np.array([2**40, -(2**40), 0]),
        np.array([3, -3, 0], np.int8),
        np.array([3, np.nan, -0.0], jnp.float8_e4m3fn),
    ],
    ids=["float64", "int64", "int8", "float8"],
)
def test_narrowing_keeps_the_sign(x):
    assert bnn.unpack(bnn.binarize(x)).tolist() == [1, -1, 1]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "uint64"])
@pytest.mark.parametrize("signs", [bnn.binarize, lambda x: bnn.quant.quantize(x, bits=1)])
def test_a_dtype_without_negative_values_is_refused(signs, dtype):
    for function in (signs, jax.jit(signs)):
        with pytest.raises(TypeError, match=r"x is (bool|uint\d+, which is never negative)"):
            function(np.array([0, 1], dtype))


def test_unsigned_values_may_be_quantized_to_an_unsigned_bit():
    q = bnn.quant.quantize(np.uint8([0, 200, 30]), bits=1, encoding="unsigned")
    assert np.asarray(q).tolist() == [0, 200, 0]

"""Untidy input gives the tidy result, and bad input an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bnnjax as bnn


def ones(*shape, axis=-1, bits=1, encoding="bipolar"):
    return bnn.pack(np.ones(shape), bits, encoding, axis)


def weights(*shape, **code):
    return ones(*shape, axis=-2, **code)


def conv(**options):
    return bnn.conv(ones(1, 4, 4, 6), weights(3, 3, 6, 4), **options)


BAD_CALLS = [
    (lambda: bnn.pack([1], encoding="ternary"), "encoding must be 'bipolar'.*'ternary'"),
    (lambda: bnn.pack([1], bits=9), "bits must be from 1 to 8, got 9"),
    (lambda: bnn.pack([1], bits=1.0), "bits must be an int"),
    (lambda: bnn.pack([1, 0]), r"has 0 at index \(1,\).*only -1 and 1"),
    (lambda: bnn.pack([0.5], 2, "unsigned"), "has 0.5.*integers from 0 to 3"),
    (lambda: bnn.pack([np.nan], 2, "signed"), "has nan"),
    (lambda: bnn.pack([2**32 + 1]), "has 4294967297"),
    (lambda: bnn.pack(jnp.array([2]), 2), "odd integers from -3 to 3"),
    (lambda: bnn.pack([1], axis=1), "axis=1 is out of range.*from -1 to 0"),
    (lambda: bnn.pack(1), "a scalar has no axis"),
    (lambda: bnn.pack([[1], [1, 1]]), "values must be a rectangular"),
    (lambda: bnn.pack(["1"]), "values must be an array of real numbers"),
    (lambda: bnn.unpack(np.ones(3)), "packed must be a PackedArray, got ndarray"),
    (lambda: bnn.binarize([True]), "x is bool"),
    (lambda: bnn.binarize([1j]), "x must be an array of real numbers.*complex"),
    (lambda: bnn.binarize([1], implementation="cuda"), "implementation must be.*'native'.*'cuda'"),
    (lambda: bnn.matmul(ones(2, 33), weights(34, 2)), r"agree on K.*\(2, 33\) and \(34, 2\)"),
    (lambda: bnn.matmul(ones(3, 3), ones(3, 3)), "b must be packed on axis -2, got axis -1"),
    (lambda: bnn.matmul(weights(3, 3), weights(3, 3)), "a must be packed on axis -1"),
    (lambda: bnn.matmul(np.ones(3), np.ones((3, 3))), "b must be a PackedArray.*axis=-2"),
    (lambda: ones(2, 3) @ np.ones((4, 3)), r"agree on K.*\(2, 3\) and \(4, 3\)"),
    (lambda: ones(2, 1, 3) @ np.ones((4, 3, 5)), r"equal or 1.*\(2, 1, 3\) and \(4, 3, 5\)"),
    (lambda: ones(3) @ np.ones(3, bool), "b is bool"),
    (lambda: ones(3) @ 2.0, "b must have at least one axis"),
    (lambda: bnn.matmul(ones(3), ones(3)), "b must be a matrix"),
    (lambda: bnn.matmul([300, 1], weights(2, 1)), "values from 1 to 300"),
    (lambda: jax.jit(bnn.matmul)(np.ones(2, np.int32), weights(2, 1)), "got int32.*astype"),
    (lambda: bnn.matmul([True], weights(1, 1)), "a is bool"),
    (
        lambda: bnn.matmul(np.ones(33_026, np.uint8), weights(33_026, 1, bits=8)),
        "could overflow int32; at most 33025",
    ),
    (
        lambda: bnn.conv(np.ones((1, 3, 12_000), np.uint8), weights(3, 12_000, 1, bits=8)),
        "36000 products.*overflow",
    ),
    (lambda: jax.vmap(bnn.unpack, 1)(ones(3, 64)), "packed axis cannot be mapped"),
    (lambda: bnn.conv(ones(4, 4, 6), weights(3, 3, 6, 4)), r"x must be \[N, \*spatial, C\]"),
    (lambda: conv(groups=2), "groups=2.*needs 12 channels"),
    (lambda: conv(strides=0), "strides must be at least 1, got 0"),
    (lambda: conv(dilation=(1, 1, 1)), "dilation must be an int or 2 of them"),
    (lambda: conv(strides=1.5), "strides must be an int, got 1.5"),
    (lambda: conv(padding="FULL"), "padding must be 'SAME'.*'FULL'"),
    (lambda: conv(padding=[(1, 1)]), "each of the 2 spatial axes"),
    (lambda: bnn.max_pool(bnn.pack([[[1]]]), 1, 1, -1), "padding must be at least 0"),
    (lambda: conv(pad_value=2), r"pad_value must be 0 or.*\(-1 and 1\), got 2"),
    (lambda: jax.jit(lambda v: conv(pad_value=v))(1), "pad_value must be one number"),
    (lambda: bnn.max_pool(np.ones((1, 4, 4)), 2, 2), "x must be a PackedArray"),
    (lambda: bnn.max_pool(ones(4, 4), 2, 2), "1 to 3 spatial axes"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "strides": [1, 1], "pad_value": 1.0},
        {"padding": 1, "strides": np.int64(1), "pad_value": np.int8(1)},
        {"padding": (1, 1), "dilation": np.array([1, 1]), "pad_value": 1},
        {"padding": np.ones((2, 2), int), "pad_value": 1},
    ],
)
def test_untidy_options(options):
    np.testing.assert_array_equal(conv(**options), np.full((1, 4, 4, 4), 54))


@pytest.mark.parametrize(
    ("a", "expected"),
    [
        ([200, 3], np.int32(203)),
        (np.array([-100, 3]), np.int32(-97)),
        ([0.5, 3], np.float32(3.5)),
        (np.array([0.5, 3], np.float16), np.float16(3.5)),
    ],
)
def test_untidy_activations(a, expected):
    np.testing.assert_array_equal(bnn.matmul(a, weights(2, 1))[0], expected, strict=True)

"""Packing, unpacking, and PackedArray as a pytree."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import serialization
from harness import CODES, kind_id
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn


@pytest.mark.parametrize("code", CODES, ids=kind_id)
def test_every_value_survives(code):
    values = np.resize(reference.levels(*code), 257)
    packed = bnn.pack(values, *code)
    np.testing.assert_array_equal(packed.words, reference.words(values, *code), strict=True)
    np.testing.assert_array_equal(bnn.unpack(packed), values.astype(np.int32), strict=True)


@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 31, 32, 33, 65]), min_size=1, max_size=3),
    code=st.sampled_from(CODES),
    axis=st.integers(-3, 2),
)
def test_any_axis_and_length(shape, code, axis):
    axis = max(min(axis, len(shape) - 1), -len(shape))
    values = np.random.default_rng(0).choice(reference.levels(*code), shape)
    packed = bnn.pack(values, *code, axis)
    assert (packed.shape, packed.bits, packed.encoding) == (tuple(shape), *code)
    assert packed.nbytes == packed.words.nbytes
    np.testing.assert_array_equal(packed.words, reference.words(values, *code, axis))
    np.testing.assert_array_equal(bnn.unpack(packed), values)


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 1],
        (1.0, 0.0, 1.0),
        np.array([True, False, True]),
        np.array([1, 0, 1], ">i8"),
        np.array([1, 0, 1], jnp.bfloat16),
    ],
    ids=["list", "tuple", "bool", "big-endian", "bfloat16"],
)
def test_values_as_users_bring_them(values):
    assert bnn.pack(values, encoding="unsigned").words.tolist() == [0b101]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ((1, "bipolar"), [-1, -1, -1, -1, 1, 1, 1]),
        ((2, "bipolar"), [-3, -3, -1, -1, 1, 3, 3]),
        ((2, "unsigned"), [0, 0, 0, 0, 1, 3, 3]),
        ((2, "signed"), [-2, -2, -1, 0, 1, 1, 1]),
    ],
    ids=kind_id,
)
def test_traced_values_saturate(code, expected):
    values = jnp.array([np.nan, -300, -0.6, 0, 1.4, 300, np.inf])
    assert bnn.unpack(jax.jit(lambda x: bnn.pack(x, *code))(values)).tolist() == expected


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32"])
def test_traced_zeros_and_ones_become_signs(dtype):
    assert bnn.unpack(jax.jit(bnn.pack)(np.array([0, 1, 0, 1], dtype))).tolist() == [-1, 1, -1, 1]


@pytest.mark.parametrize("code", CODES, ids=kind_id)
def test_a_traced_value_becomes_the_nearest_or_else_the_lower(code):
    values, levels = np.arange(-260, 260, 0.25), np.sort(reference.levels(*code))
    expected = levels[abs(values[:, None] - levels).argmin(1)]
    np.testing.assert_array_equal(jax.jit(lambda x: bnn.pack(x, *code))(values), expected)


def test_traced_codes_and_zero_points_saturate():
    codes = jax.jit(lambda codes: bnn.QuantizedArray(codes, 1.0))(np.uint32([7, 2**32 - 1])).codes
    assert codes.tolist() == [7, 2**31 - 1]
    blocks = jax.jit(lambda zero: bnn.QuantizedArray(np.zeros(48, np.int8), 1.0, zero, 16))
    assert blocks(np.int32([200, -200, 5])).zero_point.tolist() == [127, -128, 5]


def test_survives_flax_serialization():
    packed = bnn.pack([[1, -1, 0]] * 2, 2, "signed")
    blank = bnn.pack(np.zeros((2, 3)), 2, "signed")
    restored = serialization.from_bytes(blank, serialization.to_bytes(packed))
    assert bnn.unpack(restored).tolist() == [[1, -1, 0]] * 2


def test_survives_pickling():
    packed = bnn.pack([[1, -1, 0]] * 2, 2, "signed")
    assert pickle.loads(pickle.dumps(packed)) == packed


@pytest.mark.parametrize("wrap", [lambda p: p, lambda p: bnn.QuantizedArray(p, 0.5)])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (bnn.pack(np.ones((2, 230))), "size=250, but the target's has size=230"),
        (bnn.pack(np.ones((2, 250)), 2), "bits=1, but the target's has bits=2"),
        (bnn.pack(np.ones((2, 250)), 1, "unsigned"), "encoding='bipolar', but .*'unsigned'"),
        (bnn.pack(np.ones((250, 2)), axis=0), "axis=-1, but the target's has axis=-2"),
    ],
    ids=["size", "bits", "encoding", "axis"],
)
def test_a_checkpoint_of_another_layout_is_refused(target, message, wrap):
    data = serialization.to_bytes(wrap(bnn.pack(np.ones((2, 250)))))
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes(wrap(target), data)


def test_packed_and_plain_codes_do_not_restore_into_each_other():
    both = [bnn.QuantizedArray(codes, 0.5) for codes in (bnn.pack([1, 1]), np.int8([1, 1]))]
    for saved, target in (both, both[::-1]):
        with pytest.raises(ValueError, match="as it was"):
            serialization.from_bytes(target, serialization.to_bytes(saved))


def test_a_released_checkpoint_holds_only_the_words():
    data = serialization.msgpack_serialize({"words": np.uint32([0b101])})
    assert serialization.from_bytes(bnn.pack([1, 1, 1]), data) == bnn.pack([1, -1, 1])


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_round_trip(self):
        values = jnp.arange(-8, 8).reshape(8, 2)
        round_trip = self.variant(lambda x: bnn.unpack(bnn.pack(x, 4, "signed", axis=0)))
        chex.assert_trees_all_equal(round_trip(values), values)


def test_a_bad_value_is_found_far_into_a_big_array():
    values = np.ones((400, 300), np.int8).T
    values[299, 7] = 0
    with pytest.raises(ValueError, match=r"has 0 at index \(299, 7\)"):
        bnn.pack(values)

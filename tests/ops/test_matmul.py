"""The shared suite: matmul on every back end."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backends import complete_backends, every_backend
from harness import BINARY, CODES, PLAIN, STAGES, TERNARY, check_matmul, kind_id
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn

# Every encoding on each side, both extreme widths, and every plain dtype.
PAIRS = [
    ((1, "unsigned"), BINARY),
    ((1, "signed"), (1, "unsigned")),
    ((2, "unsigned"), BINARY),
    (BINARY, TERNARY),
    ((3, "bipolar"), (4, "signed")),
    ((8, "bipolar"), (8, "unsigned")),
    ((8, "signed"), (8, "bipolar")),
    ("int8", TERNARY),
    ("uint8", (3, "bipolar")),
    ("float32", BINARY),
    ("bfloat16", TERNARY),
    ("float16", (4, "unsigned")),
]


@every_backend
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 5), (2, 3, 65, 70), (129, 40)], ids=kind_id)
def test_ragged_shapes(implementation, shape):
    check_matmul(implementation, shape)


@every_backend
@pytest.mark.parametrize(("lhs", "rhs"), PAIRS, ids=kind_id)
def test_operand_kinds(implementation, lhs, rhs):
    check_matmul(implementation, (19, 77, 37), lhs, rhs)


@every_backend
@pytest.mark.parametrize("stage", ["scale", "bfloat16", "threshold"])
@pytest.mark.parametrize(("lhs", "rhs"), [(BINARY, BINARY), ("float32", TERNARY)], ids=kind_id)
def test_output_stages(implementation, lhs, rhs, stage):
    check_matmul(implementation, (19, 77, 37), lhs, rhs, stage)


@every_backend
@pytest.mark.parametrize("lhs", [BINARY, (2, "unsigned"), "int8", "float32"], ids=kind_id)
def test_single_row(implementation, lhs):
    check_matmul(implementation, (1, 300, 70), lhs, TERNARY)


@complete_backends
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("shape", [(150, 2100, 270), (2, 4200, 1100)], ids=kind_id)
def test_many_tiles(implementation, shape, stage):
    check_matmul(implementation, shape, stage=stage)


@complete_backends
@pytest.mark.parametrize("rows", [3, 8, 60])
@pytest.mark.parametrize("lhs", ["uint8", "float32"])
def test_wide_activations_by_many_columns_of_bits(implementation, lhs, rows):
    check_matmul(implementation, (rows, 4200, 270), lhs, stage="scale")


@complete_backends
@pytest.mark.parametrize(
    ("shape", "lhs", "rhs"),
    [
        ((70, 500, 40), (2, "unsigned"), TERNARY),
        ((1, 1100, 300), (5, "signed"), BINARY),
        ((5, 300, 260), (3, "bipolar"), TERNARY),
        ((21, 2700, 270), (6, "signed"), (2, "bipolar")),
    ],
    ids=kind_id,
)
def test_few_bits_by_few_planes(implementation, shape, lhs, rhs):
    check_matmul(implementation, shape, lhs, rhs)


@complete_backends
@pytest.mark.parametrize("rows", [1, 34])
@pytest.mark.parametrize(
    "lhs", [BINARY, (2, "unsigned"), (4, "signed"), (6, "unsigned")], ids=kind_id
)
def test_no_narrow_sum_overflows(implementation, lhs, rows):
    """Random operands stay far from the limits of a kernel's sums of 4, 8 and 16 bits."""
    ends = np.resize(np.take(reference.levels(*lhs), [0, -1]), (rows, 1))
    a = np.repeat(ends, 6400, 1)
    for rhs in (BINARY, TERNARY, (4, "unsigned")):
        b = np.tile(np.take(reference.levels(*rhs), [0, -1, 1, 0]), (6400, 64))
        got = bnn.matmul(bnn.pack(a, *lhs), bnn.pack(b, *rhs, -2), implementation)
        np.testing.assert_array_equal(got, a[:, :1] * b[:1] * 6400)


@complete_backends
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 300), st.integers(1, 140)),
    lhs=st.sampled_from(CODES + PLAIN),
    rhs=st.sampled_from(CODES),
    stage=st.sampled_from(STAGES),
)
def test_any_product(implementation, shape, lhs, rhs, stage):
    check_matmul(implementation, shape, lhs, rhs, stage)


@every_backend
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("shape", [(0, 40, 3), (2, 0, 3), (2, 40, 0)], ids=kind_id)
def test_empty(implementation, shape, stage):
    check_matmul(implementation, shape, stage=stage)


@every_backend
@pytest.mark.parametrize("length", [1, 31, 33, 65, 129])
def test_unused_bits_add_nothing(implementation, length):
    weights = bnn.pack(np.ones((length, 1)) * [1, -1], axis=-2)
    assert bnn.matmul(bnn.pack(np.ones(length)), weights, implementation).tolist() == [
        length,
        -length,
    ]


@every_backend
def test_mixed_encodings(implementation):
    def dot(a, bits, b):
        weights = bnn.pack(np.array(b)[:, None], axis=-2)
        return bnn.matmul(bnn.pack(a, bits, "unsigned"), weights, implementation).item()

    assert dot([3, 2, 1, 0], 2, [1, -1, 1, -1]) == 2
    assert dot([1, 0, 1, 1], 1, [1, 1, -1, 1]) == 1


@every_backend
def test_accumulators_are_wide(implementation):
    weights = bnn.pack(np.ones((6912, 1)) * [1, -1], axis=-2)
    extremes = (np.ones(6912) * [[127], [-128]]).astype(np.int8)
    assert bnn.matmul(extremes, weights, implementation).diagonal().tolist() == [877_824, 884_736]
    ones = bnn.pack(np.ones((1, 40_000))), bnn.pack(np.ones((40_000, 1)), axis=-2)
    assert bnn.matmul(*ones, implementation).item() == 40_000


@complete_backends
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("encoding", ["bipolar", "unsigned"])
def test_largest_sum_that_fits(implementation, encoding, rows):
    length = (2**31 - 1) // 255**2
    a = bnn.pack(np.full((rows, length), 255), 8, encoding)
    b = bnn.pack(np.full((length, 1), 255) * [1, -1], 8, axis=-2)
    expected = [[length * 255**2, -length * 255**2]] * rows
    assert bnn.matmul(a, b, implementation).tolist() == expected


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_binarize_then_multiply(self):
        x, w = np.random.default_rng(0).normal(size=(2, 50, 50)).astype(np.float32)
        for name in (None, "xla", "native"):

            def layer(x, w, name=name):
                return bnn.matmul(bnn.binarize(x, -1, name), bnn.binarize(w, -2, name), name)

            expected = jnp.asarray(np.sign(x) @ np.sign(w), jnp.int32)
            chex.assert_trees_all_equal(self.variant(layer)(x, w), expected, strict=True)

"""Inputs on which a careless kernel returns a wrong number without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backends import complete_backends, every_backend
from harness import BINARY, FLOAT_TOLERANCE, TERNARY, kind_id, random_operand

import bnnjax as bnn

pytestmark = pytest.mark.usefixtures("xla_optimizer")


def with_unused_bits_set(array):
    if not isinstance(array, bnn.PackedArray):
        return array
    all_ones = reference.levels(array.bits, array.encoding)[-1]
    used = reference.words(np.full(array.shape, all_ones), array.bits, array.encoding, array.axis)
    return array.replace(words=array.words | ~used)


def check_unused_bits(op, implementation, shapes, lhs, rhs, **options):
    rng = np.random.default_rng(0)
    a_values, a = random_operand(rng, shapes[0], lhs)
    b_values, b = random_operand(rng, shapes[1], rhs, axis=-2)
    run = jax.jit(lambda a, b: getattr(bnn, op)(a, b, implementation=implementation, **options))
    got = run(with_unused_bits_set(a), with_unused_bits_set(b))
    np.testing.assert_array_equal(got, getattr(reference, op)(a_values, b_values, **options))


@every_backend
@pytest.mark.parametrize(
    ("op", "shapes", "lhs", "rhs"),
    [
        ("matmul", ((2, 37), (37, 5)), BINARY, BINARY),
        ("matmul", ((20, 37), (37, 5)), "uint8", TERNARY),
        ("conv", ((20, 3, 5), (3, 5, 4)), BINARY, TERNARY),
    ],
    ids=kind_id,
)
def test_unused_bits_are_ignored(implementation, op, shapes, lhs, rhs):
    check_unused_bits(op, implementation, shapes, lhs, rhs)


@complete_backends
@pytest.mark.parametrize("depth", [1, 3])
def test_unused_bits_are_ignored_in_groups(implementation, depth):
    shapes = (2, 5, 6), (3, depth, 6)
    check_unused_bits("conv", implementation, shapes, BINARY, BINARY, groups=6 // depth)


def test_inverted_words_are_negated_signs():
    ones = bnn.pack(np.ones((5, 1)), axis=-2)
    assert bnn.matmul(jax.tree.map(jnp.invert, bnn.pack(-np.ones(5))), ones).tolist() == [5]
    zero_points = bnn.QuantizedArray(np.int8([1] * 5), 1.0, zero_point=3)
    assert bnn.matmul(zero_points, with_unused_bits_set(ones)).tolist() == [-10]


@every_backend
@pytest.mark.parametrize("kind", [(8, "unsigned"), (8, "bipolar"), TERNARY], ids=kind_id)
def test_a_zero_point_does_not_cancel_in_float(implementation, kind):
    """The huge activation meets weights that are exactly zero."""
    levels = reference.levels(*kind)
    zero_point = np.array([levels.min(), levels.max(), levels[1]])
    codes = np.stack([zero_point, zero_point[[1, 0, 0]]])
    weights = bnn.QuantizedArray(bnn.pack(codes, *kind, axis=-2), 1.0, zero_point)
    got = bnn.matmul(np.float32([[1e7, 1]]), weights, implementation)
    np.testing.assert_array_equal(got, [codes[1] - zero_point])


@complete_backends
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_zero_point_does_not_cancel_in_a_convolution(implementation, groups):
    zero_point = np.array([128, 7, 255, 0])
    steps = np.zeros((2, 4 // groups, 4), int)
    steps[1] = [1, -1, -1, 1]
    x = np.broadcast_to(np.float32([[1e7], [1]]), (9, 2, 4))
    kernel = bnn.QuantizedArray(np.uint8(zero_point + steps), 1.0, zero_point)
    options = {"padding": "VALID", "groups": groups}
    got = bnn.conv(x, kernel, implementation=implementation, **options)
    np.testing.assert_array_equal(got, reference.conv(x, steps, **options))


@complete_backends
@pytest.mark.parametrize("bits", [1, 4])
@pytest.mark.parametrize(
    ("x", "kernel", "groups"),
    [
        ((2, 4096), (4096, 2), 1),
        ((2, 2**18), (2**18, 2), 1),
        ((9, 2**18), (2**18, 2), 1),
        ((1, 11, 4, 2000), (3, 3, 2000, 2), 1),
        ((1, 1001, 32), (1000, 32, 2), 1),
        ((1, 1010, 32), (1000, 32, 2), 1),
        ((1, 2010, 2), (2000, 1, 2), 2),
    ],
    ids=kind_id,
)
def test_the_error_of_a_float_sum_does_not_grow(implementation, bits, x, kernel, groups):
    """Equal terms round the same way at every step, so their errors add up."""
    tenths, ones = np.full(x, 0.1, np.float32), bnn.pack(np.ones(kernel, np.int8), bits, axis=-2)
    if len(kernel) == 2:
        got = bnn.matmul(tenths, ones, implementation)
    else:
        got = bnn.conv(tenths, ones, 1, "VALID", groups=groups, implementation=implementation)
    exact = np.prod(kernel[:-1]) * float(np.float32(0.1))
    np.testing.assert_allclose(got, exact, rtol=FLOAT_TOLERANCE)

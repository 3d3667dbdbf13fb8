"""QuantizedArray as a pytree, and as an operand of matmul and conv."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import serialization
from harness import BINARY, STAGED, TERNARY, is_float, random_operand

import bnnjax as bnn
from bnnjax._core._stages import Scale
from bnnjax.arrays import QuantizedArray
from bnnjax.ops._quantized import scales_fit


def quantized(shape, kind, parts, zero=False, axis=-1):
    """Real values and their operand. `parts` is a shape, "static", or None for bare codes."""
    rng = np.random.default_rng(shape)
    values, codes = random_operand(rng, shape, kind, axis)
    if parts is None:
        return values, codes
    size = None if parts == "static" else parts
    scale = rng.uniform(0.5, 2, size)
    zero_point = rng.integers(values.min(), values.max(), size) if zero else 0
    return scale * (values - zero_point), QuantizedArray(codes, scale, zero_point)


def assert_real(op, lhs, rhs, **options):
    (a_values, a), (b_values, b) = quantized(*lhs), quantized(*rhs, axis=-2)
    scale, bias = np.random.default_rng(0).normal(size=(2, b.shape[-1])).astype(np.float32)
    expected = getattr(reference, op)(a_values, b_values, **options)

    @jax.jit
    def run(a, b):
        staged = STAGED[op](a, b, Scale.of(scale, bias), **options)
        return getattr(bnn, op)(a, b, **options), staged

    with jax.numpy_dtype_promotion("strict"):
        plain, staged = run(a, b)
    chex.assert_shape([plain, staged], expected.shape)
    chex.assert_type([plain, staged], np.float32)
    atol = (1e-5 if is_float(lhs[1]) else 1e-6) * abs(expected).max()
    np.testing.assert_allclose(plain, expected, atol=atol)
    np.testing.assert_allclose(staged, expected * scale + bias, atol=3 * atol)


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (((3, 40), BINARY, None), ((40, 5), BINARY, (1, 5), False)),
        (((3, 40), (2, "unsigned"), "static"), ((40, 5), TERNARY, None, False)),
        (((2, 3, 40), "int8", (2, 3, 1)), ((40, 5), TERNARY, (1, 1), False)),
        (((40,), "int8", (1,), True), ((40, 5), "int8", (5,), True)),
        (((3, 40), "uint8", (3, 1), True), ((40, 5), (4, "unsigned"), (1, 5), True)),
        (((3, 40), (3, "bipolar"), (), True), ((40, 5), "uint8", "static", True)),
        (((3, 40), "float32", None), ((40, 5), (4, "unsigned"), (1, 5), True)),
    ],
)
def test_matmul_is_real(lhs, rhs):
    assert_real("matmul", lhs, rhs)


IMAGE = (2, 5, 4, 6)


@pytest.mark.parametrize(
    ("lhs", "rhs", "options"),
    [
        ((IMAGE, BINARY, (1, 1, 1, 1)), ((3, 3, 6, 4), BINARY, (4,), False), {"pad_value": 0.7}),
        ((IMAGE, "uint8", "static", True), ((3, 2, 6, 4), "int8", (4,), True), {"strides": 2}),
        (
            (IMAGE, (2, "unsigned"), (2, 1, 1, 1), True),
            ((3, 3, 3, 4), (3, "signed"), (4,), True),
            {"groups": 2, "pad_value": -1.5},
        ),
        ((IMAGE, "int8", (6,), True), ((3, 3, 1, 12), BINARY, "static", False), {"groups": 6}),
        ((IMAGE, "int8", (2, 5, 4, 1), True), ((1, 1, 6, 4), TERNARY, None, False), {"strides": 2}),
        (((2, 7, 3), "float32", None), ((3, 3, 4), TERNARY, (4,), True), {"pad_value": 1}),
    ],
)
def test_conv_is_real(lhs, rhs, options):
    assert_real("conv", lhs, rhs, **options)


@pytest.mark.parametrize(("outputs", "expected"), [(4, (2, 0, 0, 4)), (0, (2, 0, 0, 0))])
def test_empty_results_with_zero_points(outputs, expected):
    x = QuantizedArray(np.ones((2, 1, 2, 3), np.uint8), 0.5, 7)
    kernel = QuantizedArray(np.ones((3, 3, 3, outputs), np.int8), 0.5, 7)
    result = jax.jit(lambda x, k: bnn.conv(x, k, 2, "VALID"))(x, kernel)
    assert (result.shape, result.dtype) == (expected, np.float32)


def test_scales_per_channel_and_held_padding_stay_in_the_kernel():
    x = QuantizedArray(bnn.pack(np.full((1, 3, 3, 1), 3), 2, "unsigned"), 1 / 3)
    kernel = QuantizedArray(bnn.pack(np.ones((3, 3, 1, 2)), axis=-2), [1.0, 2.0])
    jaxpr = jax.make_jaxpr(lambda x, k: bnn.conv(x, k, pad_value=1))(x, kernel)
    assert jaxpr.eqns[-1].primitive.name == "bnn_conv"
    np.testing.assert_allclose(bnn.conv(x, kernel, pad_value=1)[0, 0, 0], [9, 18], rtol=1e-6)


def test_float_activations_keep_their_dtype():
    _, b = quantized((8, 3), BINARY, (1, 3), axis=-2)
    chex.assert_type(bnn.matmul(jnp.ones((2, 8), jnp.bfloat16), b), jnp.bfloat16)


def test_scales_that_vary_along_the_sum_are_refused():
    (_, a), (_, b) = quantized((3, 8), "int8", (1, 8)), quantized((8, 2), "int8", (8, 1))
    (_, rows), (_, columns) = quantized((3, 8), "int8", (3, 1)), quantized((8, 2), "int8", (1, 2))
    (_, image), (_, kernel) = (
        quantized(IMAGE, "int8", (5, 1, 1)),
        quantized((3, 3, 6, 2), "int8", ()),
    )
    assert scales_fit(rows, columns)
    for op, x, w in [(bnn.matmul, a, columns), (bnn.matmul, rows, b), (bnn.conv, image, kernel)]:
        assert not scales_fit(x, w)
        with pytest.raises(ValueError, match="varies along the sum"):
            op(x, w)


def test_wide_codes_and_sums_are_refused():
    b = QuantizedArray(np.zeros((40_000, 1), np.int8), 1.0, 127)
    with pytest.raises(TypeError, match="int16 codes"):
        bnn.matmul(QuantizedArray(np.zeros(40_000, np.int16), 1.0), b)
    with pytest.raises(ValueError, match="overflow int32"):
        bnn.matmul(QuantizedArray(np.zeros(40_000, np.int8), 1.0, 127), b)


def test_a_number_stays_static_and_an_array_is_a_leaf():
    q = jax.jit(lambda q: q)(QuantizedArray(np.int8([[1, 2]]), 0.1, [3, 4]))
    assert (type(q.scale), q.scale, q.zero_point.tolist(), q.nbytes) == (float, 0.1, [[3, 4]], 10)
    assert len(jax.tree.leaves(jax.tree.map(lambda leaf: 0, q))) == 2


def test_vmap_and_scan():
    values, stack = quantized((4, 40, 5), TERNARY, (4, 1, 5), axis=-2)
    x = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
    mapped = jax.vmap(lambda b: bnn.matmul(x, b))(stack)
    _, scanned = jax.lax.scan(lambda _, b: (None, bnn.matmul(x, b)), None, stack)
    np.testing.assert_allclose([mapped, scanned], [x @ values] * 2, atol=1e-4)


def test_flax_serialization_keeps_static_parts():
    codes = bnn.pack([[1, -1]])
    saved = QuantizedArray(codes, 0.1, [0, 1])
    like = QuantizedArray(bnn.pack([[1, 1]]), 7.0, [0, 0])
    chex.assert_trees_all_equal(
        serialization.from_bytes(like, serialization.to_bytes(saved)), saved
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((scale,), "scale must be positive") for scale in (0, -1.0, np.nan, np.inf, [1, 0])),
        (([1, 2, 3],), r"scale of shape \(3,\) does not broadcast"),
        ((1.0, 128), "zero_point must be a whole number in the codes' range, -128 to 127"),
        ((1.0, 0.5), "zero_point must be a whole number"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        QuantizedArray(np.int8([1, 2]), *arguments)

"""quantize and the integer arithmetic, beyond LiteRT's own cases in test_conformance.py."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import nnx

import bnnjax as bnn
from bnnjax import QuantizedArray, ops, quant

RNG = np.random.default_rng(0)
X = RNG.normal(0.5, 1, size=(6, 40)).astype(np.float32)


@pytest.fixture(autouse=True)
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


def codes_of(q):
    return bnn.unpack(q.codes) if isinstance(q.codes, bnn.PackedArray) else q.codes


def test_the_first_example():
    @jax.jit
    def run(x, w):
        a, b = quant.quantize(x, bits=2), quant.quantize(w, bits=1, axis=-2, scale_axes=-1)
        return bnn.matmul(a, b)

    peak = abs(X).max()
    expected = peak * np.rint(X / peak) @ (np.sign(X.T) * abs(X.T).mean(0))
    np.testing.assert_allclose(run(X, X.T), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "levels", "scale"),
    [
        ({}, np.arange(-127, 128), abs(X).max() / 127),
        ({"bits": 4, "scale_axes": 0}, np.arange(-7, 8), abs(X).max(1, keepdims=True) / 7),
        ({"bits": 3, "encoding": "bipolar"}, reference.levels(3, "bipolar"), abs(X).max() / 7),
        ({"bits": 3, "calibration": "absmean"}, np.arange(-3, 4), abs(X).mean() / 2),
        ({"bits": 2, "calibration": "minmax", "axis": 0}, np.arange(4), np.ptp(X) / 3),
        (
            {"dtype": "uint8", "scale_axes": [-1]},
            np.arange(256),
            (X.max(0, initial=0) - X.min(0, initial=0)) / 255,
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.usefixtures("xla_optimizer")
def test_calibration_and_nearest_codes(options, levels, scale):
    @jax.jit
    def run(x):
        q = quant.quantize(x, **options)
        return q, codes_of(q), quant.dequantize(q)

    q, codes, real = run(X)
    np.testing.assert_allclose(q.scale, np.broadcast_to(scale, q.scale.shape), rtol=1e-6)
    exact = X / np.asarray(q.scale) + np.asarray(q.zero_point)
    np.testing.assert_array_equal(codes, levels[abs(exact[..., None] - levels).argmin(-1)])
    if options.get("calibration") != "absmean":
        assert (abs(real - X) <= 0.5001 * np.diff(levels)[0] * np.asarray(q.scale)).all()
    np.testing.assert_array_equal(run(np.zeros_like(X))[2], 0)


@pytest.mark.parametrize(
    ("rounding", "signed", "bipolar"),
    [
        ("away", [-3, -2, -1, 0, 2, 3], [-3, -3, -1, 1, 3, 3]),
        ("even", [-2, -2, 0, 0, 2, 2], [-3, -3, -1, 1, 1, 3]),
        ("floor", [-3, -2, -1, 0, 2, 2], [-3, -3, -1, -1, 1, 1]),
        ("ceil", [-2, -2, 0, 0, 2, 3], [-1, -1, 1, 1, 3, 3]),
        ("trunc", [-2, -2, 0, 0, 2, 2], [-1, -1, -1, 1, 1, 1]),
    ],
)
@pytest.mark.usefixtures("xla_optimizer")
def test_rounding(rounding, signed, bipolar):
    def run(x):
        options = {"scale": 1.0, "rounding": rounding}
        return [
            codes_of(quant.quantize(x, 3, encoding=e, **options)) for e in ("signed", "bipolar")
        ]

    got = jax.jit(run)(np.float32([-2.5, -2, -0.5, 0, 2, 2.5]))
    np.testing.assert_array_equal(got, [signed, bipolar])


@pytest.mark.parametrize("block_size", [None, 16, 96])
@pytest.mark.parametrize("kind", [{"bits": 3}, {"dtype": "int8"}, {"dtype": "uint8"}], ids=str)
@pytest.mark.parametrize("calibration", ["absmax", "minmax"])
def test_rows_and_columns_quantize_alike(calibration, kind, block_size):
    """Rows go to a back end, and columns through plain jnp."""
    x = np.float32(RNG.integers(-40, 90, (3, 200)) / 4)
    options = kind | {"calibration": calibration, "block_size": block_size}
    rows = quant.quantize(x, scale_axes=0, **options)
    columns = quant.quantize(x.T, axis=0, scale_axes=1, **options)
    np.testing.assert_array_equal(rows.scale, columns.scale.T)
    np.testing.assert_array_equal(codes_of(rows), codes_of(columns).T)
    x[1, 199] = -np.nan
    scale = jax.jit(lambda x: quant.quantize(x, scale_axes=0, **options).scale)(x)
    assert np.isnan(scale[:, -1]).tolist() == [False, True, False]


def test_extremes_saturate_and_one_bit_of_zeros_is_zero():
    q = jax.jit(lambda x: quant.quantize(x, scale=0.1))(np.float32([np.inf, -3e38, np.nan]))
    assert q.codes.tolist() == [127, -128, -128]
    zeros = jax.jit(lambda x: quant.dequantize(quant.quantize(x, 1)))(np.zeros(3))
    assert zeros.tolist() == [0, 0, 0]


@pytest.mark.parametrize("zero", [0, np.int32(0)], ids=repr)
def test_a_zero_point_of_zero_is_symmetric(zero):
    assert codes_of(quant.quantize([-1, 1], 4, scale=0.5, zero_point=zero)).tolist() == [-2, 2]


def test_plain_weights_with_one_scale_may_name_their_axis():
    assert quant.quantize([[-1], [1]], axis=-2, scale=0.5).codes.tolist() == [[-2], [2]]


def test_parameters_of_a_module_count_as_arrays():
    run = nnx.jit(lambda w, scale: quant.dequantize(quant.quantize(w, scale=scale)))
    assert run(nnx.Param(jnp.float32([0.6, -2])), nnx.Param(jnp.float32(0.5))).tolist() == [0.5, -2]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_binary_zeros_add_up_to_zero():
    zeros = quant.quantize(np.zeros(3), 1)
    assert (
        jax.jit(lambda: quant.add(zeros, zeros, 1.0, 7, dtype="int8").codes)().tolist() == [7] * 3
    )


def rescale(x, ratio):
    """LiteRT's rule, in Python's unbounded integers."""
    fraction, exponent = math.frexp(ratio)
    m = math.floor(fraction * 2**31 + 0.5)
    high, right = ((x << max(exponent, 0)) * m + 2**30) >> 31, max(-exponent, 0)
    return int(math.copysign((abs(high) + (1 << right >> 1)) >> right, high))


@pytest.mark.usefixtures("xla_optimizer")
def test_requantize_is_exact_for_any_sums_and_ratios():
    sums = RNG.integers(-(2**31) + 1, 2**31, (200, 60)) >> RNG.integers(32, size=(200, 60))
    scales = np.float32(2 ** np.linspace(-40, 35, 60))
    run = jax.jit(lambda x: quant.requantize(QuantizedArray(x, scales), 0.75, dtype="int16").codes)
    expected = np.frompyfunc(rescale, 2, 1)(sums.astype(object), scales.astype(float) / 0.75)
    np.testing.assert_array_equal(run(sums.astype(np.int32)), expected.clip(-(2**15), 2**15 - 1))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_plain_arithmetic(dtype):
    a, b = (5 * X).astype(dtype), (5 * X[0]).astype(dtype)

    @jax.jit
    def run(a, b):
        return [
            quant.add(a, b, activation="relu6"),
            quant.subtract(a, b, activation="RELU_N1_TO_1"),
            quant.multiply(a, b, activation="RELU"),
            quant.add(a, 1),
        ]

    expected = [(a + b).clip(0, 6), (a - b).clip(-1, 1), (a * b).clip(0), a + 1]
    np.testing.assert_array_equal(np.array(run(a, b)), np.array(expected), strict=True)


def test_a_donated_operand_is_reused():
    a, b = (QuantizedArray(jnp.full(4096, value, jnp.int8), 0.5) for value in (3, 4))
    address = a.codes.unsafe_buffer_pointer()
    total = jax.jit(functools.partial(quant.add, scale=0.5), donate_argnums=0)(a, b)
    assert total.codes.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(total.codes, 7)


@pytest.mark.parametrize("sqrt_mode", [False, True])
def test_ascend_quantize(sqrt_mode):
    scale, offset = np.float32(1.7), np.float32(0.3)
    ties = (np.arange(-140, 140, 0.5) - offset) / (scale * scale if sqrt_mode else scale)
    x = ties.astype(np.float32)
    modes = {"Round": np.rint, "Floor": np.floor, "Ceil": np.ceil, "Trunc": np.trunc}
    run = jax.jit(lambda x: [quant.ascend_quantize(x, scale, offset, sqrt_mode, m) for m in modes])
    real = (x * scale * scale if sqrt_mode else x * scale) + offset
    expected = [function(real).clip(-128, 127) for function in modes.values()]
    np.testing.assert_array_equal(np.array(run(x)), np.int8(expected), strict=True)


def test_ascend_dequantize_and_requantize():
    sums = RNG.integers(-100_000, 100_000, (2, 3, 50), np.int32)
    scale = np.float32([2**-10, 3 * 2**-9, 0.5])  # so few bits that a scale word holds them
    words = scale.view(np.uint32).astype(np.uint64) | (1 << 46) | 0x1FFF

    @jax.jit
    def run(x, scale):
        return [
            quant.ascend_dequantize(x, 0.1),
            quant.ascend_dequantize(x, scale, sqrt_mode=True, relu=True, axis=1),
            quant.ascend_requantize(x, scale, axis=1),
            quant.ascend_requantize(x, words, relu=True, axis=1),
        ]

    real, column = sums.astype(np.float32), scale[:, None]
    codes = np.rint(real * column).clip(-128, 127).astype(np.int8)
    halves = np.float16([real * np.float32(0.1), (real * column * column).clip(0)])
    for got, expected in zip(run(sums, scale), [*halves, codes, codes.clip(0)], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


WORD = 1 << 46 | 0x3F000000  # Ascend's scale word for 0.5


def int8(*shape):
    return QuantizedArray(np.zeros(shape, np.int8), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant.quantize(X, scale=0), "scale must be positive"),
        (lambda: quant.quantize(X, 2, scale=1, zero_point=4), "codes' range, 0 to 3"),
        (lambda: quant.quantize(X, scale=[1, 2], scale_axes=0), r"scale needs shape \(6,\)"),
        (lambda: quant.quantize(X, scale=np.ones(6), axis=0), "pass scale_axes=0"),
        (lambda: quant.quantize(X, zero_point=3), "zero_point needs a scale"),
        (lambda: quant.quantize(X, 4, dtype="int8"), "not both"),
        (lambda: quant.quantize(X, 9), "bits must be from 1 to 8"),
        (lambda: quant.quantize(X, rounding="up"), "rounding must be one of"),
        (lambda: quant.quantize([1, np.nan]), "not finite"),
        (lambda: quant.dequantize(X), "must be a QuantizedArray"),
        (lambda: quant.add(int8(2), int8(3), 1.0), "must broadcast"),
        (lambda: quant.add(int8(2), int8(2)), "scale is missing"),
        (lambda: quant.add(int8(2), int8(2), np.inf), "scale must be positive"),
        (lambda: quant.add(int8(2), int8(2), 1.0, 200), "-128 to 127"),
        (lambda: quant.add(np.int8([1]), np.int8([1])), "has no scale"),
        (lambda: jax.jit(quant.requantize)(int8(2), 1.0), "scale is traced"),
        (lambda: quant.multiply(*[QuantizedArray(np.int16([1]), 1, 5)] * 2, 1), "must be 0"),
        (lambda: quant.ascend_quantize(X, np.inf), "scale must be finite"),
        (lambda: quant.ascend_quantize(X, 1.0, np.ones((3, 40))), "offset of shape"),
        (lambda: quant.ascend_dequantize([1], WORD), "a number or a scale word"),
        (lambda: jax.jit(quant.ascend_requantize)([1], np.uint64(WORD)), "close over the word"),
        (lambda: bnn.unpack(int8(2)), "got a QuantizedArray: pass its .codes"),
        (lambda: quant.ascend_dequantize(X, 1.0), "integer array"),
        (lambda: quant.ascend_requantize([2**40], 1.0), "must fit int32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


CALIBRATED = [{"bits": 1}, {"dtype": "uint8"}, {"block_size": 16, "scale_dtype": "float16"}]
CONSTANT_SCALES = [{"bits": 1, "scale": 0.25}, {"bits": 4, "scale": np.full(40, 0.25)}]
ROUTES = {
    "directly": lambda f: f,
    "jit": jax.jit,
    "tree.map": lambda f: lambda x: jax.tree.map(jnp.asarray, f(x)),
    "vmap": jax.vmap,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "remat": jax.checkpoint,
}


def refuses_a_gradient():
    return pytest.raises(TypeError, match=r"quant\.Uniform.*quantize\(jax.lax.stop_gradient\(x\)\)")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", CALIBRATED + CONSTANT_SCALES)
def test_the_rounding_refuses_a_gradient(options, route):
    quantize = ROUTES[route](functools.partial(quant.quantize, **options))

    def loss(x):
        return quant.dequantize(quantize(x)).sum()

    for derivative in (jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,))):
        for run in (derivative, jax.jit(derivative)):
            with refuses_a_gradient():
                run(X)


@pytest.mark.parametrize(
    "product",
    [ops.matmul, lambda a, b: ops.conv(a[None], b[None]), lambda a, b: ops.top_k(a, b, 2)[0]],
    ids=["matmul", "conv", "top_k"],
)
def test_products_refuse_a_gradient_through_the_rounding(product):
    def loss(x, w):
        return product(quant.quantize(x), quant.quantize(w, 4).T).sum()

    for operand in (0, 1):
        with refuses_a_gradient():
            jax.jit(jax.grad(loss, operand))(X, X)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", CALIBRATED)
def test_a_gradient_may_stop_after_the_rounding(options, route):
    quantize = ROUTES[route](functools.partial(quant.quantize, **options))

    def loss(x):
        rounded = x + jax.lax.stop_gradient(quant.dequantize(quantize(x)) - x)
        return (rounded**2).sum() / 2

    for run in (jax.grad(loss), jax.jit(jax.grad(loss))):
        np.testing.assert_allclose(run(X), np.asarray(quantize(X)), atol=1e-5)


def test_a_given_scale_has_a_gradient():
    def loss(scale, x):
        return quant.dequantize(quant.quantize(x, scale=scale)).sum()

    for run in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert run(0.25, X) == np.rint(X * 4).sum()
    with refuses_a_gradient():
        jax.grad(loss, (0, 1))(0.25, X)
    found = jax.grad(lambda scale, x: loss(scale, jax.lax.stop_gradient(x)), (0, 1))(0.25, X)
    assert found[0] == np.rint(X * 4).sum()
    assert not found[1].any()


@pytest.mark.parametrize("calibration", ["absmax", "absmean", "minmax"])
@pytest.mark.parametrize("scale_axes", [None, 0, 1])
def test_calibrating_in_slabs_changes_nothing(calibration, scale_axes, monkeypatch):
    x = np.random.default_rng(0).integers(-99, 50, (7, 4)).astype(np.float32)
    whole = quant.quantize(x, 4, calibration=calibration, scale_axes=scale_axes)
    monkeypatch.setattr("bnnjax.quant._slabs._SLAB_ELEMENTS", 9)
    assert quant.quantize(x, 4, calibration=calibration, scale_axes=scale_axes) == whole


def test_ascend_scales_may_be_negative():
    assert quant.ascend_dequantize([[4, 4, 4]], [0.5, -0.5, 0]).tolist() == [[2, -2, 0]]
    assert quant.ascend_requantize([[4, 4]], [0.5, -0.5]).tolist() == [[2, -2]]

"""XNOR-Net and BitNet against NumPy models, and what TVM's vectors leave out."""

import functools

import jax
import numpy as np
import pytest
import reference
from flax import nnx

import bnnjax as bnn
from bnnjax.compat import bitnet, tvm, xnor

RNG = np.random.default_rng(0)


def assert_same(got, expected):
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def tvm_words(codes, bits, pack_axis, bit_axis, dtype):
    planes = [np.packbits((np.moveaxis(codes, pack_axis, -1) >> i) & 1, -1) for i in range(bits)]
    big_endian = np.dtype(dtype).newbyteorder(">")
    planes = [np.ascontiguousarray(plane).view(big_endian).astype(dtype) for plane in planes]
    return np.stack([np.moveaxis(plane, -1, pack_axis) for plane in planes], bit_axis)


def test_tvm_negative_axes():
    codes = RNG.integers(4, size=(32, 64), dtype=np.int32)
    planes, signs = jax.jit(lambda x: (tvm.bitpack(x, 2, -1), tvm.binarize_pack(x - 1, -2)))(codes)
    assert_same(planes, tvm_words(codes, 2, -1, -1, "uint32"))
    assert_same(signs, tvm_words(np.sign(codes), 1, 0, 0, "uint32")[0])


@pytest.mark.parametrize(
    ("layout", "word", "channels"), [("OIHW", "uint8", 40), ("HWIO", "uint64", 64)]
)
def test_tvm_prepacked_convolution(layout, word, channels):
    x, w = RNG.integers(2, size=(1, 4, 5, channels)), RNG.integers(4, size=(2, 3, channels, 3))
    laid_out = w.transpose(["HWIO".index(letter) for letter in layout])
    conv = functools.partial(
        tvm.bitserial_conv2d,
        padding=1,
        channels=3,
        kernel_size=[2, 3],
        weight_bits=2,
        data_layout="NHWC",
        kernel_layout=layout,
        pack_dtype=word,
    )
    with jax.enable_x64(word == "uint64"):
        got = jax.jit(conv)(x, tvm_words(laid_out, 2, layout.index("I"), 4, word))
    assert_same(got, reference.conv(x, 2 * w - 3, padding=[(1, 1)] * 2).astype(np.int16))


def test_tvm_sums_wrap_even_in_int32():
    x = np.full((1, 2**18), 255, np.uint8)
    options = {"data_bits": 6, "weight_bits": 8, "out_dtype": "int32", "unipolar": False}
    got = jax.jit(functools.partial(tvm.bitserial_dense, **options))(x, x)
    assert_same(got, np.array([[2**18 * 63 * 255]]).astype(np.int32))


def xnor_signs(x):
    return np.where(x > 0, 1, -1)


def q88(dots, bias, alpha):
    codes = dots * np.trunc(256 * alpha.astype(float)) + np.trunc(256 * bias.astype(float))
    return codes.clip(-(2**15), 2**15 - 1).astype(np.int16)


def test_xnor_linear():
    x, w = RNG.normal(size=(2, 5, 300)).astype(np.float32)
    x[0, :5], x[1] = [0.0, -0.0, np.nan, 1e-45, -1e-45], w[0]
    # A dot of 300, past Q8.8, comes back into range; the last products overflow int32.
    alpha, bias = np.float32([[0.3, 1.0, -0.71, 200.0, 3e6], [0.1, -100.0, -0.3, 50.0, 0.0]])

    @jax.jit
    def run(x, w, bias, alpha):
        rows = xnor.encode_rows(w)
        return rows, [f(x, rows, bias, alpha) for f in (xnor.bin_linear, xnor.fpbin_linear)]

    with jax.numpy_dtype_promotion("strict"):
        rows, (real, fixed) = run(x, w, bias, alpha)
    dots = xnor_signs(x) @ xnor_signs(w).T
    assert_same(rows, reference.words(xnor_signs(w)).view(np.int32))
    np.testing.assert_allclose(real, dots * alpha + bias, rtol=1e-6, atol=1e-5)
    assert_same(fixed, q88(dots, bias, alpha))


@pytest.mark.parametrize("word", [-1, 0xFFFFFFFF])
def test_xnor_listed_words_may_have_a_sign(word):
    assert xnor.bin_linear(np.ones(32), [[word]], None, None).tolist() == [32]


def test_xnor_convolution_pads_with_minus_one():
    x, w = RNG.integers(-2, 3, (2, 5, 6, 7), np.int16), RNG.normal(size=(2, 5, 3, 2))
    bias, alpha = RNG.normal(size=(2, 2))
    arguments = xnor.encode_rows(w), bias, alpha.reshape(2, 1, 1, 1), (3, 2), (2, 1), 1
    real, fixed = jax.jit(
        lambda x: (xnor.bin_conv2d(x, *arguments), xnor.fpbin_conv2d(x[1], *arguments))
    )(x)
    image, kernel = xnor_signs(x).transpose(0, 2, 3, 1), xnor_signs(w).transpose(2, 3, 1, 0)
    dots = reference.conv(image, kernel, (2, 1), [(1, 1)] * 2, pad_value=-1)
    np.testing.assert_allclose(real, (dots * alpha + bias).transpose(0, 3, 1, 2), atol=1e-5)
    assert_same(fixed, q88(dots, bias, alpha)[1].transpose(2, 0, 1))


@pytest.mark.parametrize(("linear_class", "unit"), [("autobitlinear", 2.0), ("bitlinear", 0.5)])
def test_bitnet_layout_and_scale_direction(linear_class, unit):
    layer = bitnet.linear(np.uint8([[152], [9]]), np.float32([2]), linear_class=linear_class)
    column = unit * np.array([-1, 0, 1, 1, 0, -1, 1, -1])
    np.testing.assert_allclose(layer(np.float32([1])), column, rtol=1e-6)


def test_bitnet_layer_matches_the_formula_and_saves(tmp_path):
    w, x, bias = RNG.integers(-1, 2, (8, 40)), RNG.normal(size=(3, 40)), RNG.normal(size=8)
    packed = sum((part + 1) << 2 * i for i, part in enumerate(np.split(w, 4))).astype(np.uint8)
    layer = bitnet.linear(packed, 1.5, bias, linear_class="bitlinear")
    bnn.save(layer, tmp_path / "layer")
    loaded = bnn.load(tmp_path / "layer", like=layer)
    multiplier = 127 / abs(x).max(-1, keepdims=True)
    expected = np.rint(x * multiplier) @ w.T / (multiplier * 1.5) + bias
    np.testing.assert_allclose(nnx.jit(lambda m, x: m(x))(loaded, x), expected, atol=1e-5)


@pytest.mark.parametrize(("linear_class", "expected"), [("autobitlinear", 2), ("bitlinear", 1)])
def test_bitnet_scales_the_bias_as_transformers_does(linear_class, expected):
    layer = bitnet.linear(np.uint8([[85]]), 2.0, [1.0] * 4, linear_class=linear_class)
    assert layer([1.0]).tolist() == [expected] * 4


def test_bitnet_keeps_the_dtype_and_has_its_norm():
    ones, x = np.uint8([[0b10101010] * 2]), np.float32([30, 40])
    options = {"linear_class": "bitlinear", "use_rms_norm": True}
    layer = bitnet.linear(ones, 1.0, **options)
    np.testing.assert_allclose(layer(x), 1.98, atol=0.005)
    assert layer(x.astype(jax.numpy.bfloat16)).dtype == jax.numpy.bfloat16
    weighted = bitnet.linear(ones, 1.0, rms_norm_weight=[2, -1], rms_norm_eps=1250, **options)
    np.testing.assert_allclose(weighted(x), (60 - 40) / 50, atol=0.005)


CODES, IMAGE = np.ones((2, 32), np.int8), np.ones((1, 32, 3, 3), np.int8)
BITLINEAR = functools.partial(bitnet.linear, linear_class="bitlinear")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tvm.binarize_pack(np.ones(33)), "multiple of 32, got 33"),
        (lambda: tvm.binary_dense(CODES, CODES), "must be uint32"),
        (lambda: tvm.bitpack(np.ones((2, 32))), "integer codes"),
        (lambda: tvm.bitpack(CODES, bits=9), "from 1 to 8"),
        (lambda: tvm.bitpack(CODES, pack_type="uint64"), "needs jax_enable_x64"),
        (lambda: tvm.bitserial_dense(CODES, CODES, units=3), "units=3, but weight has 2"),
        (lambda: tvm.bitserial_dense(CODES, np.ones((2, 2, 1), np.uint32)), "2 planes.*bit_axis=1"),
        (lambda: tvm.bitserial_conv2d(IMAGE, IMAGE, channels=2), "channels=2"),
        (lambda: tvm.bitserial_conv2d(IMAGE, IMAGE, kernel_size=1), "kernel_size="),
        (lambda: tvm.bitserial_conv2d(IMAGE, IMAGE, data_layout="NHWC"), "input channels"),
        (lambda: xnor.bin_linear(CODES, np.ones((2, 32)), None, 1), "encode_rows"),
        (lambda: xnor.bin_linear(1.0, [[1]], None, 1), "input must be.*scalar"),
        (lambda: xnor.bin_linear(CODES[:, :3], [[255]], None, 1), "bits set past"),
        (lambda: xnor.bin_linear(CODES, [[1]], [1, 2], 1), "one number per output"),
        (lambda: BITLINEAR(np.uint8([[3]]), 1), "bit pair 3"),
        (lambda: BITLINEAR(np.ones((4, 4)), 1), "master weights"),
        (lambda: BITLINEAR(np.uint8([[0]]), 0), "weight_scale must be positive"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

"""The training quantizers. Larq's own values and gradients are in test_conformance.py."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bnnjax as bnn
from bnnjax import quant

X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
QUANTIZERS = [
    quant.SteSign(),
    quant.ApproxSign(),
    quant.SwishSign(),
    quant.SteHeaviside(),
    quant.SteTern(ternary_weight_networks=True),
    quant.MagnitudeAwareSign(),
    quant.XnorSign(center=True),
    quant.DoReFa(1),
    quant.DoReFa(3, "weights"),
    quant.AbsmeanTernary(),
    quant.AbsmaxInt8(),
]


def decode(encoded):
    if isinstance(encoded, bnn.PackedArray):
        return bnn.unpack(encoded).astype(jnp.float32)
    return quant.dequantize(encoded)


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
def test_codes_hold_the_values(quantizer):
    assert isinstance(quantizer, quant.Quantizer)
    x = np.stack([X, np.zeros_like(X)])

    @jax.jit
    @jax.vmap
    def run(x):
        return quantizer(x), [decode(quantizer.encode(x, axis)) for axis in (-1, -2)]

    with jax.numpy_dtype_promotion("strict"):
        values, decoded = run(x)
        half = jax.eval_shape(lambda x: jax.jvp(quantizer, (x,), (x,)), X.astype(jnp.bfloat16))
    np.testing.assert_allclose(decoded, [values] * 2, rtol=1e-6, equal_nan=False)
    chex.assert_type(list(half), jnp.bfloat16)


def test_sign_agrees_with_binarize_but_passes_nan():
    x = np.float32([0.0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(quant.SteSign())(x), [1, 1, 1, -1, 1, -1, np.nan])
    assert bnn.unpack(quant.SteSign().encode(x, -1)).tolist() == [1, 1, 1, -1, 1, -1, -1]


def test_second_derivatives():
    def second(quantizer, x):
        return jax.jit(jax.vmap(jax.grad(jax.grad(quantizer))))(np.float32(x))

    assert second(quant.ApproxSign(), [-0.5, 0.5, 3]).tolist() == [2, -2, 0]
    x, step = np.array([0.3, -0.1, 100]), 1e-6
    z = 5 * np.array([x + step, x - step])
    ahead, behind = 5 * (2 - z * np.tanh(z / 2)) / (1 + np.cosh(z))
    expected = (ahead - behind) / (2 * step)
    np.testing.assert_allclose(second(quant.SwishSign(), x), expected, rtol=1e-4, atol=1e-6)


def test_xnor_scale_has_a_gradient():
    dy = np.cos(X)
    y, dx = jax.jit(lambda x: (quant.XnorSign()(x), jax.vjp(quant.XnorSign(), x)[1](dy)[0]))(X)
    alpha, sign = abs(X).mean((0, 1), keepdims=True), np.sign(X)
    np.testing.assert_allclose(y, alpha * sign, rtol=1e-6)
    through_alpha = sign * (dy * sign).mean((0, 1), keepdims=True)
    np.testing.assert_allclose(dx, alpha * dy * (abs(X) <= 1) + through_alpha, atol=1e-6)
    w = np.clip(X - X.mean(1, keepdims=True), -1, 1)
    centred = jax.jit(quant.XnorSign(center=True))(X)
    np.testing.assert_allclose(centred, abs(w).mean((0, 1)) * np.sign(w), rtol=1e-6)


def test_ternary_has_no_fourth_level():
    x = np.float32([-2, -0.1, 0.1, 1.8])
    encoded = jax.jit(lambda x: quant.AbsmeanTernary().encode(x, -1))(x)
    for q in (encoded, jax.jit(lambda x: quant.quantize(x, 2, calibration="absmean"))(x)):
        assert bnn.unpack(q.codes).tolist() == [-1, 0, 0, 1]
        assert q.scale.item() == pytest.approx(1.0)


def test_bitnet_activations_have_a_scale_per_token_and_a_slope_of_one():
    y, slope = jax.jit(lambda x: jax.jvp(quant.AbsmaxInt8(), (x,), (jnp.ones_like(x),)))(X)
    multiplier = 127 / abs(X).max(-1, keepdims=True)
    np.testing.assert_allclose(y, np.rint(X * multiplier) / multiplier, rtol=1e-6)
    np.testing.assert_array_equal(slope, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant.SteSign(-1), "clip_value must be one number"),
        (lambda: quant.DoReFa(0), "k_bit must be at least 1"),
        (lambda: quant.DoReFa(mode="weight"), "mode must be"),
        (lambda: quant.DoReFa(9).encode(X, -1), "does not pack"),
        (lambda: quant.XnorSign(center=True)(X[:, :1]), "several input channels"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("quantizer", [quant.AbsmaxInt8(), quant.SteTern(0, True)], ids=repr)
def test_float64_keeps_its_range(quantizer):
    with jax.enable_x64():
        values = np.asarray(quantizer(np.resize([1e39, -1e39, 0.0], (2, 70))))
    np.testing.assert_array_equal(np.sign(values), np.resize([1, -1, 0], (2, 70)))

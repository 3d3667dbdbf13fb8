"""The backward pass: its two packed products, what it keeps, and every transform of it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import reference
from backends import complete_backends
from flax import nnx
from harness import BINARY, FLOAT_TOLERANCE, random_operand

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._code import Code
from bnnjax._core._gradient import Gradient
from bnnjax._core._window import Window
from bnnjax._dispatch import _primitives

# The input's shape, the kernel's, and the options of a convolution.
SHAPES = {
    "one row": ((1, 16), (16, 1), {}),
    "ragged": ((37, 70), (70, 45), {}),
    "wide": ((130, 1400), (1400, 90), {}),
    "a sum in parts": ((9000, 33), (33, 17), {}),
    "1-D": ((3, 20, 33), (5, 33, 7), {"padding": "CAUSAL", "dilation": 2}),
    "2-D": ((5, 9, 7, 40), (3, 3, 40, 35), {"padding": "SAME"}),
    "padded with ones": ((2, 6, 6, 32), (3, 3, 32, 16), {"padding": "SAME", "pad_value": 1}),
    "strided past pixels": ((2, 11, 10, 17), (2, 1, 17, 20), {"strides": 3, "padding": "VALID"}),
    "3-D": ((2, 4, 5, 3, 16), (2, 3, 2, 16, 9), {"strides": (1, 2, 1), "padding": "SAME"}),
}


def gradients_by_definition(x, kernel, cotangent, options):
    """Of the input and of the kernel."""
    if x.ndim == 2:
        return cotangent @ kernel.T, x.T @ cotangent
    window, sums = kernel.shape[:-2], [range(x.ndim - 1)] * 2
    of_kernel = np.zeros(kernel.shape)
    for tap, view in reference.windows(x, window, **options):
        of_kernel[tap] = np.tensordot(view, cotangent, sums)
    of_x = np.zeros(x.size + 1)  # the last element stands for the padding
    places = np.arange(x.size).reshape(x.shape)
    for tap, view in reference.windows(places, window, **options | {"pad_value": -1}):
        np.add.at(of_x, view.astype(int), cotangent @ kernel[tap].T)
    return of_x[:-1].reshape(x.shape), of_kernel


@complete_backends
@pytest.mark.parametrize("name", SHAPES)
def test_both_products_match_their_definition(name, implementation):
    (x_shape, kernel_shape, options), rng = SHAPES[name], np.random.default_rng(0)
    code = (1, "unsigned") if name in ("wide", "1-D") else BINARY
    x, x_bits = random_operand(rng, x_shape, code)
    kernel, kernel_bits = random_operand(rng, kernel_shape, code, axis=-2)
    geometry = {"strides": 1, "padding": "VALID", "pad_value": 0} | options
    pad_value = geometry.pop("pad_value")
    image = x_shape[1:-1]
    window = Window.over(image, kernel_shape[:-2], **geometry)
    shape = (len(x), *window.output_shape(image), kernel_shape[-1])
    cotangent = rng.normal(size=shape).astype(np.float32)

    wide = cotangent.astype(np.float64)
    expected = gradients_by_definition(x, kernel, wide, options)
    magnitudes = gradients_by_definition(x**0, kernel**0, abs(wide), options | {"pad_value": 1})
    pairs = (cotangent, kernel_bits.words), (x_bits.words, cotangent)
    for of_kernel, (lhs, rhs) in enumerate(pairs):
        problem = Gradient(bool(of_kernel), Code(*code), x_shape[-1], image, window, pad_value)
        (found,) = _primitives.bind(problem, implementation, {"lhs": lhs, "rhs": rhs})
        slack = FLOAT_TOLERANCE * magnitudes[of_kernel] + 1e-30
        np.testing.assert_array_less(abs(found - expected[of_kernel]), slack)


def layer_function(is_conv, input_quantizer, kernel_quantizer, **options):
    """`f(kernel, x)`, and its arguments."""
    kind = functools.partial(bnn.layers.Conv, kernel_size=(2, 2)) if is_conv else bnn.layers.Linear
    options |= {"input_quantizer": input_quantizer, "kernel_quantizer": kernel_quantizer}
    layer = kind(32, 32, use_bias=False, rngs=nnx.Rngs(0), **options)

    def function(kernel, x):
        copy = nnx.clone(layer)
        copy.kernel = nnx.Param(kernel)
        return copy(x)

    rng = np.random.default_rng(1)
    shapes = layer.kernel.shape, (4, 3, 3, 32) if is_conv else (4, 32)
    return function, *(jnp.asarray(rng.normal(size=shape), np.float32) for shape in shapes)


def twins(is_conv, input_quantizer, kernel_quantizer, **options):
    """A packed layer, the same in float, and their arguments. A plain function has no codes."""
    packed, *arguments = layer_function(is_conv, input_quantizer, kernel_quantizer, **options)
    plain = (q and q.__call__ for q in (input_quantizer, kernel_quantizer))
    return packed, layer_function(is_conv, *plain, **options)[0], arguments


def loss_of(function):
    return lambda *arguments: jnp.sin(function(*arguments) / 7).sum()


def both_gradients(function):
    return jax.grad(loss_of(function), (0, 1))


def assert_close(found, expected):
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-4)


QUANTIZERS = {
    "signs": (quant.SteSign(), quant.SteSign()),
    "a scale per filter": (quant.ApproxSign(), quant.MagnitudeAwareSign()),
    "a scale in all": (quant.AbsmeanTernary(), quant.XnorSign()),
    "one bit with a step": (quant.Lsq(1), quant.Lsq(1)),
    "zeros and ones": (quant.SteHeaviside(), quant.SteSign(None)),
    "two bits": (quant.DoReFa(2), quant.SteTern()),
    "float input": (None, quant.SteSign()),
}


@pytest.mark.parametrize("pad_value", [None, 0, 1], ids=["dense", "conv", "conv padded with 1"])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_gradients_are_those_of_the_float_product(name, pad_value):
    options = {} if pad_value is None else {"pad_value": pad_value}
    packed, plain, arguments = twins(bool(options), *QUANTIZERS[name], **options)
    assert_close(*(jax.jit(both_gradients(f))(*arguments) for f in (packed, plain)))


@pytest.mark.parametrize("is_conv", [False, True])
def test_no_float_product_is_left_in_the_backward_pass(is_conv):
    function, *arguments = layer_function(is_conv, quant.SteSign(), quant.MagnitudeAwareSign())
    text = jax.jit(both_gradients(function)).lower(*arguments).compile().as_text()
    assert text.count('custom_call_target="bnnjax_gradient"') == 2
    assert " convolution(" not in text


@pytest.mark.parametrize("implementation", [None, "xla", "pallas_tpu"])
@pytest.mark.parametrize("is_conv", [False, True])
def test_a_sign_layer_keeps_two_bits_a_value(is_conv, implementation):
    signs = quant.SteSign(), quant.SteSign()
    function, kernel, x = layer_function(is_conv, *signs, implementation=implementation)
    y, pull_back = jax.jit(functools.partial(jax.vjp, function))(kernel, x)
    assert programs.nbytes(pull_back) <= (x.size + kernel.size) * 2 // 8 + 16
    plain = layer_function(is_conv, *(q.__call__ for q in signs))[0]
    assert_close(pull_back(y), jax.vjp(plain, kernel, x)[1](y))


def in_scan(function):
    def twice(kernel, x):
        # The shift keeps a sum of 0 from taking the sign of its rounding error.
        return jax.lax.scan(lambda x, _: (function(kernel, x) / 9 + 0.01, None), x, length=2)[0]

    return twice


def in_cond(function):
    return lambda kernel, x: jax.lax.cond(x.sum() < 1e9, function, lambda _, x: x, kernel, x)


def second_derivative(function):
    return both_gradients(
        lambda *arguments: sum(map(jnp.sum, both_gradients(function)(*arguments)))
    )


def forward_over_reverse(function):
    return lambda *arguments: jax.jvp(both_gradients(function), arguments, arguments)


def over_items(function, axes):
    def mapped(*arguments):
        pairs = zip(arguments, axes, strict=True)
        stacks = (x if axis is None else jnp.stack([x, -x / 2]) for x, axis in pairs)
        return jax.vmap(function, axes)(*stacks)

    return mapped


TRANSFORMS = {
    "jvp": lambda f: lambda *arguments: jax.jvp(f, arguments, arguments),
    "reverse over reverse": second_derivative,
    "forward over reverse": forward_over_reverse,
    "second derivative of scan": lambda f: second_derivative(in_scan(f)),
    "second derivative of cond": lambda f: forward_over_reverse(in_cond(f)),
    "remat": lambda f: both_gradients(jax.checkpoint(f)),
    "grad of vmap": lambda f: both_gradients(over_items(f, (None, 0))),
    "a gradient per example": lambda f: over_items(both_gradients(f), (None, 0)),
    "an ensemble": lambda f: over_items(both_gradients(f), (0, None)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_float_product(name):
    is_conv = list(TRANSFORMS).index(name) % 2 == 0
    packed, plain, arguments = twins(is_conv, quant.ApproxSign(), quant.MagnitudeAwareSign())
    found, expected = (jax.jit(TRANSFORMS[name](f))(*arguments) for f in (packed, plain))
    assert all(np.any(leaf) for leaf in jax.tree.leaves(expected))
    assert_close(found, expected)


def test_without_jit_and_while_looking_for_nans():
    packed, plain, arguments = twins(False, *QUANTIZERS["signs"])
    with jax.debug_nans():
        for inner in (packed, jax.jit(packed)):
            assert_close(both_gradients(inner)(*arguments), both_gradients(plain)(*arguments))


@pytest.mark.parametrize("mode", ["explicit", "auto", "shard_map"])
def test_on_a_mesh(mode):
    packed, plain, (kernel, x) = twins(True, *QUANTIZERS["signs"])
    expected = jax.jit(both_gradients(plain))(kernel, x)
    kind = jax.sharding.AxisType.Auto if mode == "auto" else jax.sharding.AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        if mode == "shard_map":
            packed = jax.shard_map(packed, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
        arguments = jax.device_put((kernel, x), (jax.P(), jax.P("x")))
        compiled = jax.jit(both_gradients(packed)).lower(*arguments).compile()
        assert_close(jax.device_get(compiled(*arguments)), jax.device_get(expected))
    assert "all-gather" not in compiled.as_text()
    assert ("bnnjax_gradient" in compiled.as_text()) == (mode == "shard_map")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_mask_has_the_edge_of_the_clip(dtype):
    edge = np.array(0.3, dtype)
    near = [np.nextafter(edge, np.array(to, dtype)) for to in (0, 1)]
    x = np.array([edge, *near, 0, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x])
    slope = jax.grad(lambda x: quant.SteSign(0.3)(x).sum())(jnp.asarray(x))
    np.testing.assert_array_equal(slope.astype("f4"), abs(x.astype("f4")) <= np.float32(0.3))

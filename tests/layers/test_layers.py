"""The layers in training: values, gradients, Flax's conventions and bad input."""

import dataclasses
import inspect
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import reference
from backends import complete_backends
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._code import BINARY, INT8, Code
from bnnjax.layers import Conv, Linear, linen

NORMAL = nnx.initializers.normal(0.7)


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def make(kind, *args, **options):
    return kind(*args, kernel_init=NORMAL, bias_init=NORMAL, rngs=nnx.Rngs(0), **options)


def sign(x):
    return np.where(np.asarray(x) >= 0, 1, -1)


@dataclasses.dataclass(frozen=True)
class Int8:
    """A user's quantizer, with a zero point and a scale for each index of `axis`."""

    axis: int

    def encode(self, x, axis, implementation=None):
        others = tuple(i for i in range(x.ndim) if i != self.axis % x.ndim)
        scale = abs(x).max(others, keepdims=True) / 100
        return bnn.QuantizedArray((jnp.round(x / scale) + 3).astype(jnp.int8), scale, 3)

    def __call__(self, x):
        q = self.encode(jax.lax.stop_gradient(x), -1)
        return q.scale * (q.codes - 3) + (x - jax.lax.stop_gradient(x))


FLOAT = np.dtype("float32")
# The two quantizers, and what reaches the packed kernel as activations (None: no packed kernel).
PAIRS = {
    "binary": (quant.SteSign(), quant.SteSign(), BINARY),
    "xnor": (quant.ApproxSign(), quant.XnorSign(), BINARY),
    "dorefa": (quant.DoReFa(2), quant.DoReFa(2, "weights"), Code(2, "unsigned")),
    "weights only": (None, quant.SteTern(0.3), FLOAT),
    "float-only input quantizer": (jnp.tanh, quant.SteSign(), FLOAT),
    "input scale along the sum": (Int8(-1), quant.SteSign(), FLOAT),
    "user's kernel quantizer": (quant.SteHeaviside(), Int8(-1), Code(1, "unsigned")),
    "inputs only": (quant.SteSign(), None, None),
    "float-only kernel quantizer": (None, jnp.tanh, None),
    "kernel scale along the sum": (quant.SteSign(), Int8(-2), None),
}


@complete_backends
def test_linear_is_the_product_of_signs(implementation):
    layer, x = make(Linear, 70, 5, implementation=implementation), random(2, 3, 70)
    expected = reference.matmul(sign(x), sign(layer.kernel[...])) + np.asarray(layer.bias[...])
    np.testing.assert_array_equal(layer(x), expected.astype(np.float32), strict=True)


@pytest.mark.filterwarnings("ignore:The kernel of")
@pytest.mark.parametrize("pair", PAIRS)
def test_values_and_gradients_are_those_of_the_float_formula(pair):
    quantize_x, quantize_kernel, lhs = PAIRS[pair]
    options = {"input_quantizer": quantize_x, "kernel_quantizer": quantize_kernel}
    layer = make(Conv, 4, 3, 3, strides=2, pad_value=1, **options)
    x, cotangent = random(2, 7, 4), random(2, 4, 3)

    def formula(layer, x):
        kernel = (quantize_kernel or jnp.asarray)(layer.kernel[...])
        x = jnp.pad((quantize_x or jnp.asarray)(x), [(0, 0), (1, 1), (0, 0)], constant_values=1)
        y = jax.lax.conv_general_dilated(x, kernel, [2], "VALID", None, None, ("NWC", "WIO", "NWC"))
        return y + layer.bias[None, None]

    @jax.jit
    def compare(layer, x):
        (y, pull), (y_ref, pull_ref) = (jax.vjp(f, layer, x) for f in (Conv.__call__, formula))
        return (y, bnn.freeze(layer)(x), pull(cotangent)), (y_ref, y_ref, pull_ref(cotangent))

    chex.assert_trees_all_close(*compare(layer, x), rtol=1e-5, atol=1e-5)
    for model in (layer, bnn.freeze(layer)):
        reached = {problem.lhs for problem in programs.products(model, x)}
        assert reached == (set() if lhs is None else {lhs})


def test_training_multiplies_no_floats():
    layer, x = make(Linear, 40, 3), random(2, 40)
    assert not programs.FLOAT_PRODUCTS & set(programs.primitives(layer, x))
    step = jax.grad(jax.checkpoint(lambda layer, x: (layer(x) ** 2).sum()), argnums=(0, 1))
    names = programs.primitives(step, layer, x)
    assert "bnn_matmul" in names
    assert names.count("bnn_derivative") == 2
    assert not programs.FLOAT_PRODUCTS & set(names)


def test_a_quantizer_may_have_parameters_of_its_own():
    class ShiftedSign(nnx.Module):
        def __init__(self):
            self.shift = nnx.Param(random(8) / 4)

        def __call__(self, x):
            return quant.SteSign()(x - self.shift[...])

        def encode(self, x, axis, implementation=None):
            return bnn.binarize(x - self.shift[...], axis, implementation)

    layer = Linear(8, 3, input_quantizer=ShiftedSign(), use_bias=False, rngs=nnx.Rngs(0))
    x, gradient = random(8), nnx.jit(nnx.grad(lambda layer, x: layer(x).sum()))
    window = abs(x - x / 4) <= 1
    expected = -np.sign(layer.kernel[...]).sum(-1) * window
    np.testing.assert_array_equal(gradient(layer, x).input_quantizer.shift[...], expected)
    assert programs.products(layer, x)[0].lhs == BINARY
    np.testing.assert_array_equal(
        gradient(bnn.freeze(layer), x).input_quantizer.shift[...], expected
    )


def test_forward_and_second_derivatives():
    layer, x = make(Linear, 5, 2, input_quantizer=None), random(5)
    signs = sign(layer.kernel[...])
    np.testing.assert_allclose(jax.jit(jax.jacfwd(layer))(x), signs.T)
    hessian = jax.jit(jax.hessian(lambda x: (layer(x) ** 2).sum()))(x)
    np.testing.assert_allclose(hessian, 2 * signs @ signs.T)


def test_bitnet_runs_int8_by_ternary():
    quantizers = {"input_quantizer": quant.AbsmaxInt8(), "kernel_quantizer": quant.AbsmeanTernary()}
    layer, x = make(Linear, 50, 4, use_bias=False, **quantizers), random(3, 50)
    w = np.asarray(layer.kernel[...], np.float64)
    step, scale = abs(x).max(-1, keepdims=True) / 127, abs(w).mean()
    expected = (np.rint(x / step) * step) @ (np.clip(np.rint(w / scale), -1, 1) * scale)
    np.testing.assert_allclose(jax.jit(layer)(x), expected, rtol=1e-5)
    (problem,) = programs.products(layer, x)
    assert (problem.lhs_code, problem.rhs) == (INT8, Code(2, "signed"))


@pytest.mark.parametrize(
    ("shape", "kernel_size", "options"),
    [
        ((9, 4), 3, {"padding": "CAUSAL", "kernel_dilation": 2}),
        ((2, 2, 7, 4), 4, {"padding": "CIRCULAR", "strides": 2}),
        ((1, 5, 6, 4), (3, 2), {"padding": "REFLECT", "feature_group_count": 2}),
        ((2, 5, 5, 4), (1, 1), {"strides": 2}),
        ((2, 7, 6, 4), (3, 3), {"strides": (2, 1), "feature_group_count": 4}),
        ((1, 3, 4, 3, 4), (2, 2, 3), {"padding": [1, (0, 2), 0], "strides": None}),
        ((2, 6, 5, 4), (2, 4), {"padding": "SAME_LOWER", "precision": "highest"}),
        ((2, 7, 3, 4), (2, 2), {"padding": [(-1, -2), (4, -4)]}),
    ],
)
def test_conv_takes_the_arguments_of_flax(shape, kernel_size, options):
    x = random(*shape)
    theirs = make(nnx.Conv, 4, 8, kernel_size, **options)
    floats = make(Conv, 4, 8, kernel_size, input_quantizer=None, kernel_quantizer=None, **options)
    binary = make(Conv, 4, 8, kernel_size, **options)
    in_linen = linen.Conv(8, kernel_size, **options)
    params = {"kernel": theirs.kernel[...], "bias": theirs.bias[...]}
    signs = nnx.clone(theirs)
    signs.kernel[...] = sign(signs.kernel[...]).astype(np.float32)

    @jax.jit
    def compare(x, x_signs):
        ours = floats(x), binary(x), in_linen.apply({"params": params}, x)
        return ours, (theirs(x), signs(x_signs), signs(x_signs))

    ours, expected = compare(x, sign(x).astype(np.float32))
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, expected)
    chex.assert_trees_all_close(ours, expected, atol=1e-5)


def test_a_float_depthwise_conv_avoids_xlas_convolution():
    options = {"input_quantizer": None, "kernel_quantizer": None, "feature_group_count": 4}
    layer, x = make(Conv, 4, 8, (3, 3), use_bias=False, pad_value=2, **options), random(1, 5, 5, 4)
    assert "conv_general_dilated" not in programs.primitives(layer, x)
    expected = reference.conv(x, np.asarray(layer.kernel[...]), pad_value=2, groups=4)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16", "uint8", "int32"])
@pytest.mark.parametrize("dtype", [None, jnp.float16])
@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_dtypes_follow_flax(x_dtype, dtype, param_dtype):
    x, options = jax.ShapeDtypeStruct((2, 3), x_dtype), {"dtype": dtype, "param_dtype": param_dtype}
    expected = jax.eval_shape(make(nnx.Linear, 3, 2, **options), x)
    inputs = {"input_quantizer": quant.SteHeaviside()} if x_dtype == "uint8" else {}
    for quantizers in (inputs, {"input_quantizer": None}, inputs | {"kernel_quantizer": None}):
        layer = make(Linear, 3, 2, **options, **quantizers)
        assert layer.kernel.dtype == param_dtype
        with jax.numpy_dtype_promotion("strict"):
            assert jax.eval_shape(layer, x) == expected
            assert jax.eval_shape(bnn.freeze(layer), x) == expected


def test_bytes_reach_the_kernel_as_they_are():
    layer = make(Linear, 3, 2, input_quantizer=None, use_bias=False)
    x = np.uint8([[255, 0, 7]])
    assert programs.products(layer, x)[0].lhs == np.uint8
    np.testing.assert_array_equal(layer(x), reference.matmul(x, sign(layer.kernel[...])))


def test_linen_dense_trains_like_linear():
    layer, x = make(Linear, 6, 3), random(4, 6)
    params = {"kernel": layer.kernel[...], "bias": layer.bias[...]}
    ours = jax.jit(jax.grad(lambda p: (linen.Dense(3).apply({"params": p}, x) ** 2).sum()))(params)
    expected = nnx.jit(nnx.grad(lambda layer: (layer(x) ** 2).sum()))(layer)
    chex.assert_trees_all_close(ours, nnx.to_pure_dict(expected))
    key = jax.random.key(0)
    chex.assert_trees_all_equal(
        *(jax.tree.leaves(dense(3).init(key, x)) for dense in (linen.Dense, nn.Dense))
    )


def test_untidy_arguments_make_the_same_layer():
    tidy = make(Conv, 2, 2, (3, 3), strides=(2, 2), padding="SAME")
    untidy = make(Conv, np.int64(2), 2, [3, 3], strides=[2, 2], padding="same")
    assert nnx.graphdef(tidy) == nnx.graphdef(untidy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(Linear, 2, 2, input_quantizer=quant.SteSign), "input_quantizer.*parentheses"),
        (lambda: make(Linear, 2, 2, kernel_quantizer="ste_sign"), "kernel_quantizer.*ste_sign"),
        (lambda: make(Linear, 2, 2, implementation="cuda"), "implementation must be"),
        (lambda: make(Linear, 2.5, 2), "in_features must be an int"),
        (lambda: make(Linear, 2, 2)(random(2, 3)), r"2 features.*\(2, 3\)"),
        (lambda: make(Linear, 2, 2, dtype=jnp.int32)(random(2)), "dtype must be a float"),
        (lambda: make(Conv, 4, 6, 3, feature_group_count=4), "feature_group_count=4 must divide"),
        (lambda: make(Conv, 2, 2, (1, 1, 1, 1)), "kernel_size must have 1 to 3"),
        (lambda: make(Conv, 2, 2, (3, 3), strides=(1, 1, 1)), "strides must be"),
        (lambda: make(Conv, 2, 2, 3, padding="FULL"), "padding must be"),
        (lambda: make(Conv, 2, 2, (3, 3))(random(5, 2)), "2 spatial axes"),
        (lambda: make(Conv, 2, 2, 3, pad_value=0.5)(random(5, 2)), "pad_value must be 0 or"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class RunningRange(nnx.Module):
    """4-bit codes for a range that each call moves, before it rounds or afterwards."""

    def __init__(self, updates_first):
        self.peak, self.updates_first = nnx.BatchStat(jnp.float32(1)), updates_first
        self.use_running_average = False

    def encode(self, x, axis, implementation=None):
        return quant.quantize(x, 4, axis=axis, scale=self.peak[...] / 7)

    def rounded(self, x):
        constant = jax.lax.stop_gradient(x)
        return quant.dequantize(self.encode(constant, -1)) + (x - constant)

    def __call__(self, x):
        before = self.rounded(x)
        if not self.use_running_average:
            self.peak[...] = jax.lax.stop_gradient(self.peak[...] + abs(x).max()) / 2
        return self.rounded(x) if self.updates_first else before


@pytest.mark.parametrize("updates_first", [True, False])
@pytest.mark.parametrize("name", ["input_quantizer", "kernel_quantizer"])
def test_a_quantizer_with_state_is_called_once(name, updates_first):
    layer, x = make(Linear, 8, 3, **{name: RunningRange(updates_first)}), random(2, 8)
    twin = nnx.clone(layer)

    def formula(layer, x):
        product = layer.input_quantizer(x) @ layer.kernel_quantizer(layer.kernel[...])
        return product + layer.bias[None]

    def step(function, layer):
        loss = nnx.value_and_grad(lambda layer: (function(layer, x) ** 2).sum())
        return nnx.jit(loss)(layer), nnx.state(layer)

    chex.assert_trees_all_close(step(Linear.__call__, layer), step(formula, twin), rtol=1e-5)
    layer.eval()
    assert isinstance(programs.products(layer, x)[0].lhs, Code)


@pytest.mark.parametrize("updates_first", [True, False])
@pytest.mark.parametrize("name", ["input_quantizer", "kernel_quantizer"])
def test_a_quantizer_that_never_rests_freezes_as_it_runs(name, updates_first):
    class Restless(RunningRange):
        use_running_average = property(lambda self: False, lambda self, value: None)

    layer, x = make(Linear, 8, 3, **{name: Restless(updates_first)}), random(2, 8)
    frozen = bnn.freeze(layer)
    assert isinstance(frozen.kernel.get_value(), bnn.QuantizedArray)
    np.testing.assert_allclose(jax.jit(frozen)(x), layer(x), atol=1e-5)


def test_a_quantizer_can_be_set_later():
    layer, x = make(Linear, 8, 3, kernel_quantizer=None), random(2, 8)
    for quantizer in (RunningRange(True), quant.SteSign()):
        layer.set_attributes(kernel_quantizer=quantizer)
        expected = make(Linear, 8, 3, kernel_quantizer=quantizer)
        assert jax.tree.structure(layer) == jax.tree.structure(expected)
        assert nnx.jit(Linear.__call__)(layer, x).shape == (2, 3)


@pytest.mark.parametrize(
    "quantizer",
    [
        lambda w: quant.quantize(w, 4, scale_axes=-1),
        jax.jit(lambda w: quant.quantize(w, 4, scale_axes=-1)),
    ],
)
def test_a_function_that_returns_codes_is_straight_through(quantizer):
    def by_hand(w):
        return w + jax.lax.stop_gradient(quant.dequantize(quant.quantize(w, 4, scale_axes=-1)) - w)

    step = nnx.jit(nnx.value_and_grad(lambda layer: (layer(random(2, 8)) ** 2).sum()))
    got, expected = (step(make(Linear, 8, 3, kernel_quantizer=q)) for q in (quantizer, by_hand))
    chex.assert_trees_all_close(got, expected, rtol=1e-5)


def test_quantizers_that_would_lose_their_operand_are_refused():
    layer = make(Linear, 2, 2, kernel_quantizer=quant.DoReFa(4))
    for call in (lambda: layer([1.0, 2.0]), lambda: bnn.freeze(layer)):
        with pytest.raises(ValueError, match=r"use DoReFa\(4, 'weights'\)"):
            call()
    for call in (bnn.binarize, make(Linear, 2, 2)):
        with pytest.raises(TypeError, match=r"uint8, which is never negative.*Centre it"):
            call(np.uint8([0, 200]))


def test_metadata_precision_and_out_sharding_are_those_of_flax():
    x = random(4, 64)
    options = {"kernel_metadata": {"out_sharding": ("k", None)}, "bias_metadata": {"tag": 1}}
    expected = make(Linear, 64, 8)(x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "k"))):
        layer = make(Linear, 64, 8, precision="highest", **options)
        x = jax.device_put(x, jax.P(None, "k"))

        def call(layer):
            return layer(x, out_sharding=jax.P("batch"))

        for model in (layer, bnn.freeze(layer)):
            assert (model.kernel.sharding.spec, model.bias.tag) == (jax.P("k", None), 1)
            y = nnx.jit(call)(model)
            assert y.sharding.spec[0] == "batch"
            np.testing.assert_array_equal(y, expected)
        assert "HIGHEST" in str(jax.make_jaxpr(jax.grad(lambda layer: call(layer).sum()))(layer))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Linear, nnx.Linear), (Conv, nnx.Conv), (linen.Dense, nn.Dense), (linen.Conv, nn.Conv)],
)
def test_the_manual_lists_the_arguments_of_flax_that_are_missing(ours, theirs):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    own, flaxs = (set(inspect.signature(kind.__init__).parameters) for kind in (ours, theirs))
    assert [name for name in flaxs - own if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Linear", (8, 4), {}, (5, 8)),
        (
            "Conv",
            (8, 4, (3, 2), (1, 2)),
            {"kernel_dilation": (2, 1), "feature_group_count": 2},
            (2, 7, 6, 8),
        ),
        ("ConvTranspose", (8, 4, 3, 2), {}, (2, 5, 8)),
        ("LinearGeneral", (8, (2, 2)), {}, (5, 8)),
    ],
)
@pytest.mark.parametrize("side", ["input", "kernel"])
def test_a_trainable_layer_gives_nan_where_flaxs_does(name, arguments, options, shape, side):
    ours, theirs = (
        getattr(own, name)(*arguments, **options, rngs=nnx.Rngs(0)) for own in (bnn.layers, nnx)
    )
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    if side == "input":
        x.flat[11] = np.nan
    else:
        ours.kernel[...] = theirs.kernel[...] = (
            theirs.kernel[...].at[(1,) * theirs.kernel.ndim].set(np.nan)
        )
    found, expected = (np.isnan(jax.jit(layer)(x)) for layer in (ours, theirs))
    assert found.any()
    assert not found.all()
    if name == "ConvTranspose":  # XLA may multiply the zeros between the pixels, or not
        assert (found >= expected).all()
    else:
        np.testing.assert_array_equal(found, expected)
    if side == "input":
        assert np.isnan(jax.jit(jax.grad(lambda layer: layer(x).sum()))(ours).kernel[...]).any()


def test_a_nan_reaches_the_loss_through_attention():
    q, k = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)
    q[1, 2] = np.nan
    scores, _ = jax.vjp(lambda k: bnn.layers.einsum("qd,kd->qk", q, k), k)
    np.testing.assert_array_equal(np.isnan(scores), np.isnan(q @ k.T))

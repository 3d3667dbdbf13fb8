"""`load` refuses a `like` that would compute something else, and needs no more than it must."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from released.models import Affine, Net, X, waves

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Conv, Linear, linen
from tests.deploy.files.common import weights, with_header


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: Net(width=34), "conv.kernel is 1-bit bipolar 3x3x3x33 in the file and .*x34 in"),
        (lambda: Net(dense_quantizer=quant.SteSign()), "2-bit signed 33x5 in the file and 1-bit"),
        (lambda: Net(param_dtype=jnp.float32), "bfloat16 2 in the file and float32 2"),
        (lambda: Linear(3, 2, rngs=nnx.Rngs(0)), "kernel is missing in the file"),
    ],
)
def test_another_architecture_is_named(path, like, message):
    with pytest.raises(ValueError, match=f"another architecture.*{message}"):
        bnn.load(path, like=nnx.eval_shape(like))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"strides": (1, 2)}, "strides is the default in the file and [1, 2]"),
        ({"kernel_dilation": 2}, "kernel_dilation is the default in the file and [2, 2]"),
        ({"padding": "VALID"}, "padding is the default in the file and VALID"),
        ({"padding": [1, (0, 2)]}, "[[1, 1], [0, 2]]"),
        ({"pad_value": -1}, "pad_value is the default in the file and -1.0"),
        ({"input_quantizer": None}, "input_quantizer is SteSign() in the file and None"),
        ({"input_quantizer": jnp.tanh}, "custom()"),
        ({"input_quantizer": quant.DoReFa(2)}, "DoReFa(k_bit=2, mode='activations')"),
    ],
)
def test_other_settings_are_noticed(change, text, tmp_path):
    def in_nnx(**options):
        return Conv(3, 2, (3, 3), kernel_init=waves, **options, rngs=nnx.Rngs(0))

    def in_linen(**options):
        return linen.Conv(2, (3, 3), kernel_init=waves, **options)

    key = jax.random.key(0)
    for frozen, like in (
        (bnn.freeze(in_nnx()), in_nnx(**change)),
        (
            bnn.freeze(in_linen(), in_linen().init(key, X)),
            jax.eval_shape(in_linen(**change).init, key, X),
        ),
    ):
        bnn.save(frozen, tmp_path / "layer")
        with pytest.raises(ValueError, match=re.escape(f"{text} in like")):
            bnn.load(tmp_path / "layer", like=like)


def test_settings_count_in_a_float_layer_and_gradients_do_not(tmp_path):
    def layer(**options):
        return Conv(2, 2, 3, kernel_quantizer=None, kernel_init=waves, **options, rngs=nnx.Rngs(0))

    bnn.save(bnn.freeze(layer(strides=2)), tmp_path / "layer")
    like = layer(strides=[2], padding="same", input_quantizer=quant.ApproxSign())
    chex.assert_trees_all_equal(weights(bnn.load(tmp_path / "layer", like)), weights(like))
    with pytest.raises(ValueError, match=r"strides is \[2\] in the file"):
        bnn.load(tmp_path / "layer", like=layer())
    with_header(tmp_path / "layer", lambda header: header["kernel"].update(dtype="I32"))
    with pytest.raises(ValueError, match="is damaged"):
        bnn.load(tmp_path / "layer", like=like)


def test_a_length_within_the_same_word_count_is_noticed(tmp_path):
    bnn.save(bnn.freeze(Linear(250, 2, rngs=nnx.Rngs(0))), tmp_path / "layer")
    with pytest.raises(ValueError, match=r"250x2 in the file and .* 230x2"):
        bnn.load(tmp_path / "layer", like=nnx.eval_shape(lambda: Linear(230, 2, rngs=nnx.Rngs(0))))


W = waves(None, (40, 6))


class Holder(nnx.Module):
    def __init__(self, value, wrap=nnx.data):
        self.held = wrap(value)


@pytest.mark.parametrize("wrap", [nnx.Variable, nnx.data, lambda value: nnx.data([value])])
@pytest.mark.parametrize("abstract", [False, True])
def test_own_arrays_in_a_module_are_restored_or_refused(wrap, abstract, tmp_path):
    def like(**options):
        def make():
            return Holder(quant.quantize(0 * W, 4, axis=-2, scale=1.0, **options), wrap)

        return nnx.eval_shape(make) if abstract else make()

    q = quant.quantize(W, 4, axis=-2, scale=0.25)
    bnn.save(Holder(q, wrap), tmp_path / "own")
    held = bnn.load(tmp_path / "own", like()).held
    assert jax.tree.leaves(held, lambda x: isinstance(x, bnn.QuantizedArray)) == [q]
    with pytest.raises(ValueError, match=r"4-bit signed 40x6, .* in the file and 4-bit bipolar"):
        bnn.load(tmp_path / "own", like(encoding="bipolar"))


def test_a_bare_array_attribute_loads_into_an_abstract_like(tmp_path):
    bnn.save(Holder(W, jnp.asarray), tmp_path / "bare")
    like = nnx.eval_shape(lambda: Holder(jnp.zeros((40, 6)), jnp.asarray))
    np.testing.assert_array_equal(bnn.load(tmp_path / "bare", like).held, W)


def test_a_custom_input_quantizers_width_is_noticed(tmp_path):
    def in_nnx(bits):
        return (Linear(3, 2, input_quantizer=Affine(bits), rngs=nnx.Rngs(0)),)

    def in_linen(bits):
        layer = linen.Dense(2, input_quantizer=Affine(bits))
        return layer, jax.jit(layer.init)(jax.random.key(0), X)

    for make in (in_nnx, in_linen):
        bnn.save(bnn.freeze(*make(4)), tmp_path / "layer")
        bnn.load(tmp_path / "layer", make(4)[-1])
        with pytest.raises(ValueError, match="computes other values"):
            bnn.load(tmp_path / "layer", make(2)[-1])


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (jnp.tanh, lambda x: jnp.tanh(x), nnx.relu),
        (nnx.relu, lambda x: x.clip(0), nnx.relu6),
        (lambda x: jnp.sign(x - 0.5), lambda x: -jnp.sign(0.5 - x), lambda x: jnp.sign(x - 0.7)),
    ],
)
def test_a_users_input_quantizer_is_told_by_what_it_computes(saved, same, other, tmp_path):
    def layer(quantizer):
        return Linear(3, 2, input_quantizer=quantizer, rngs=nnx.Rngs(0))

    bnn.save(bnn.freeze(layer(saved)), tmp_path / "layer")
    np.testing.assert_array_equal(bnn.load(tmp_path / "layer", layer(same))(X), layer(saved)(X))
    with pytest.raises(ValueError, match=r"input_quantizer .* computes other values"):
        bnn.load(tmp_path / "layer", layer(other))
    with pytest.raises(ValueError, match="quantizer from outside"):
        bnn.load(tmp_path / "layer", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))


def test_linen_needs_like_to_check_a_users_input_quantizer(tmp_path):
    layer = bnn.layers.linen.Dense(2, input_quantizer=jnp.tanh)
    bnn.save(bnn.freeze(layer, layer.init(jax.random.key(0), X)), tmp_path / "layer")
    with pytest.raises(ValueError, match="Load it with like="):
        layer.clone(input_quantizer=nnx.relu).apply(bnn.load(tmp_path / "layer"), X)


def test_the_settings_of_flaxs_own_layers_are_noticed(tmp_path):
    def model(strides=1, epsilon=1e-5):
        conv = nnx.Conv(3, 2, (3, 3), strides, rngs=nnx.Rngs(0))
        return nnx.Sequential(conv, nnx.LayerNorm(2, epsilon=epsilon, rngs=nnx.Rngs(0)))

    bnn.save(model(), tmp_path / "model")
    for name, value in (("strides", 2), ("epsilon", 1e-3)):
        with pytest.raises(ValueError, match=name):
            bnn.load(tmp_path / "model", model(**{name: value}))


class Dilated(nn.Module):
    dilation: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(4, (2, 2), kernel_dilation=self.dilation)(x)
        return nn.Dense(2)(x.reshape(len(x), -1))


@pytest.mark.parametrize("example", [None, (X, False)], ids=["guessed", "traced"])
def test_a_converted_linen_model_loads_into_the_plain_one_with_its_settings(example, tmp_path):
    variables = Dilated(1).init(jax.random.key(0), X, False)
    low, other = (
        bnn.convert(Dilated(n), variables, input_quantizer=quant.Lsq(4), example=example)
        for n in (1, 2)
    )
    module, frozen = bnn.freeze(bnn.calibrate(low, [(X, False)], progress=False))
    bnn.save(frozen, tmp_path / "model")
    expected = module.apply(frozen, X, False)
    plain, loaded = bnn.load(tmp_path / "model", (Dilated(1), variables))
    np.testing.assert_array_equal(plain.apply(loaded, X, False), expected)
    np.testing.assert_array_equal(module.apply(bnn.load(tmp_path / "model"), X, False), expected)
    for like in (other, (Dilated(2), variables)):
        with pytest.raises(ValueError, match="kernel_dilation"):
            bnn.load(tmp_path / "model", like)
    with pytest.raises(ValueError, match="kernel_dilation"):
        other[0].apply(bnn.load(tmp_path / "model", variables), X, False)


def test_settings_that_convert_could_not_see_are_not_left_out(tmp_path):
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return nn.Conv(4, (2, 2))(inputs["image"])

    low = bnn.convert(Pair(), Pair().init(jax.random.key(0), {"image": X}))
    with pytest.raises(ValueError, match="example=x"):
        bnn.save(bnn.freeze(low), tmp_path / "model")
    bnn.save(bnn.freeze(bnn.convert(low, example={"image": X})), tmp_path / "model")


def test_the_plain_float_model_is_enough(tmp_path):
    def plain(seed=0):
        rngs = nnx.Rngs(seed)
        first, second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        second.kernel = first.kernel
        others = (
            nnx.Conv(3, 4, (2, 2), 2, rngs=rngs),
            nnx.relu,
            nnx.LinearGeneral(4, (2, 2), rngs=rngs),
        )
        return nnx.Sequential(first, second, *others, nnx.Linear(2, 2, rngs=rngs))

    quantizers = {"kernel_quantizer": quant.Uniform(4), "input_quantizer": quant.Uniform(8)}
    low = bnn.convert(plain(), **quantizers, where=lambda path, _: path[1] < 5)
    low = bnn.convert(
        low, quant.Lsq(2), input_quantizer=quant.RSign(), where=lambda path, _: path[1] == 4
    )
    bnn.save(frozen := bnn.freeze(bnn.calibrate(low, [X], progress=False)), tmp_path / "model")
    for like in (plain(1), nnx.eval_shape(plain)):
        loaded = bnn.load(tmp_path / "model", like)
        np.testing.assert_array_equal(loaded(X), frozen(X))
        assert loaded.layers[0].kernel is loaded.layers[1].kernel
        assert type(like.layers[0]) is type(loaded.layers[5]) is nnx.Linear


def test_weights_that_were_not_tied_do_not_load_into_tied_ones(tmp_path):
    model = nnx.Sequential(*(Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1)))
    bnn.save(bnn.freeze(model), tmp_path / "model")
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="tied in like"):
        bnn.load(tmp_path / "model", model)

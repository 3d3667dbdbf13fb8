"""Gradients pass through frozen layers as through trainable ones, and keep no float weights."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import programs
import pytest
from flax import nnx
from float_models import error, normal

import bnnjax as bnn
from bnnjax import layers, quant
from bnnjax.deploy._copy import Copy
from bnnjax.deploy.fuse._prepared import prepare_kernels
from bnnjax.quant import Uniform
from tests.backends import complete_backends

X = normal(2, 5, 72)


def linear(kernel, inputs, **options):
    options |= {"bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    return layers.Linear(72, 40, kernel_quantizer=kernel, input_quantizer=inputs, **options)


def prepared(model):
    prepare_kernels(copy := Copy(bnn.freeze(model)))
    return copy.tree()


@jax.jit
def gradients(layer, x):
    def loss(bias, x):
        (own := nnx.clone(layer)).bias.set_value(bias)
        y = own(x)
        return (y * normal(*y.shape)).sum()

    return jax.grad(loss, (0, 1))(layer.bias[...], x)


@pytest.mark.parametrize(
    "layer",
    [
        linear(quant.SteSign(), quant.ApproxSign()),
        linear(quant.SteSign(), quant.SwishSign(nnx.Variable(jnp.float32(3)))),
        linear(quant.AbsmeanTernary(), quant.AbsmaxInt8()),
        linear(Uniform(3, 16, "minmax", "float16"), None),
        linear(Uniform(1, 32), Uniform(8, 32)),
        linear(Uniform(8), Uniform(8)),
        layers.Conv(
            72, 8, 3, kernel_quantizer=Uniform(4), input_quantizer=Uniform(8), rngs=nnx.Rngs(0)
        ),
    ],
    ids=lambda layer: f"{layer.kernel_quantizer} by {type(layer.input_quantizer).__name__}",
)
def test_they_are_the_trainable_layers(layer):
    expected = gradients(layer, X)
    assert expected[1].any()
    for frozen in (bnn.freeze(layer), prepared(layer)):
        chex.assert_trees_all_close(gradients(frozen, X), expected, atol=2e-5)


@complete_backends
def test_the_input_gets_the_cotangent_times_the_transposed_weights(implementation):
    frozen = bnn.freeze(linear(Uniform(5, 32, "minmax"), None), implementation)
    weights, cotangent = np.float64(frozen.kernel[...]), normal(2, 5, 40)
    (found,) = jax.jit(lambda x: jax.vjp(frozen, x)[1](cotangent))(X)
    assert error(found, cotangent @ weights.T) < 1e-6
    assert error(jax.jvp(frozen, [X], [X])[1], X @ weights) < 1e-6
    hessian = jax.jit(jax.hessian(lambda x: (frozen(x) ** 2).sum() / 2))(X[0, 0])
    assert error(hessian, weights @ weights.T) < 1e-5


def test_no_float_copy_of_a_weight_is_kept_or_made():
    frozen = bnn.freeze(linear(Uniform(3, 32), Uniform(8)))
    kept = jax.tree.leaves(jax.jit(lambda own, x: jax.vjp(own, x)[1])(frozen, X))
    assert programs.nbytes(kept) <= frozen.kernel.nbytes
    backward = jax.jit(jax.grad(lambda x, own: own(x).sum())).lower(X, frozen)
    assert "f32[72,40]" not in backward.compile().as_text()


def test_the_packed_weights_themselves_have_none():
    frozen = bnn.freeze(linear(Uniform(4), None))
    with pytest.raises(TypeError, match="packed weights of a frozen model cannot be"):
        jax.grad(lambda own: own(X).sum(), allow_int=True)(frozen)


@pytest.mark.parametrize("activation_bits", [8, None])
def test_adapters_train_around_the_weights_of_a_gguf_file(activation_bits):
    path = Path(__file__).parents[1] / "language_models/llama-Q2_K.gguf"
    model, tokens = bnn.compat.gguf.load(path, activation_bits), np.arange(12)[None] * 7 % 31
    block, rngs = model.blocks[0], nnx.Rngs(0)
    size = block.query.in_features, 2, block.query.out_features
    block.query = nnx.LoRA(*size, base_module=block.query, rngs=rngs)
    block.query.lora_b[...] = 0.01 * normal(*block.query.lora_b.shape)
    floats = nnx.clone(model)
    for _, layer in nnx.iter_modules(floats):
        if isinstance(layer, layers.Linear):
            layer.kernel = nnx.Param(layer.kernel[...])

    @nnx.jit
    def of_adapters(model):
        def loss(own):
            return optax.softmax_cross_entropy_with_integer_labels(own(tokens), tokens).mean()

        return nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)

    for found, expected in zip(
        *(jax.tree.leaves(of_adapters(own)) for own in (model, floats)), strict=True
    ):
        assert error(found, expected) < (0.1 if activation_bits else 1e-3)

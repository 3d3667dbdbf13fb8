"""`fuse` on what lies between a transformer's products: attention, activations and transposes."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from flax import linen as nn
from float_models import error, normal
from jax import lax

import bnnjax as bnn
from bnnjax._core._epilogue import Step
from bnnjax.quant import Uniform

Q, K, V = normal(2, 7, 4, 8), normal(2, 37, 4, 8), normal(2, 37, 4, 8, seed=1)
MASK, BIAS = normal(2, 1, 7, 37) > 0, normal(1, 4, 7, 37)


def by_hand(q, k, v, between=lambda scores: scores, axis=-1):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax(between(q @ k.mT / 3), axis) @ v


ATTENTION = {
    "jax": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, BIAS, MASK),
    "shared heads": lambda q, k, v: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True
    ),
    "one query": lambda q, k, v: jax.nn.dot_product_attention(q[:1, :1], k[:1], v[:1]),
    "flax": lambda q, k, v: nn.dot_product_attention(q, k, v, BIAS, MASK),
    "vmap": jax.vmap(nn.dot_product_attention),
    "by hand": lambda q, k, v: by_hand(q, k, v[..., :3], lambda s: jnp.where(MASK, -1e9, BIAS + s)),
    "all masked": lambda *x: by_hand(*x, lambda s: jnp.where(MASK & MASK[..., :1], s, -1e30)),
    "one head": lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
}
OTHERS = {
    "capped": lambda *x: by_hand(*x, jnp.tanh),
    "over the queries": lambda *x: by_hand(*x, axis=-2),
    "a mask that shows": lambda *x: by_hand(*x, lambda s: jnp.where(MASK, s, 0)),
    "scaled after its bias": lambda *x: by_hand(*x, lambda s: 2 * (s + BIAS)),
}


@pytest.mark.parametrize("name", ATTENTION | OTHERS)
def test_attention_is_one_call(name):
    function = (ATTENTION | OTHERS)[name]
    fused, expected = bnn.fuse(function), jax.jit(function)(Q, K, V)
    assert programs.primitives(fused, Q, K, V).count("bnn_attention") == (name in ATTENTION)
    assert error(fused(Q, K, V), expected) < 1e-6
    if name == "jax":
        assert error(jax.export.export(jax.jit(fused))(Q, K, V).call(Q, K, V), expected) < 1e-6


@pytest.mark.parametrize(
    ("function", "step"),
    [
        (lambda x: jax.nn.gelu(x, approximate=False), Step.GELU),
        (lambda x: x * 0.5 * (1 + lax.erf(x / np.sqrt(2))), Step.GELU),
        (jax.nn.gelu, Step.TANH_GELU),
        (jax.nn.silu, Step.SILU),
        (lambda x: x * jax.nn.sigmoid(1.702 * x), None),
        (lambda x: jax.nn.gelu(x) + jnp.sin(x), None),
    ],
)
@pytest.mark.parametrize("inputs", [Uniform(8), None], ids=["prepared", "stored"])
def test_a_bias_an_activation_and_a_residual_are_the_epilogue(function, step, inputs):
    def apply(params, x):
        return x + function(x @ params["w"] + params["b"])

    x, params = normal(5, 40), {"w": normal(40, 40), "b": normal(1, 40)}
    own, packed = bnn.freeze(bnn.convert(apply, params, input_quantizer=inputs, example=x))
    fused = bnn.fuse(own, packed)
    (problem,) = programs.prepared(fused, x) + programs.products(fused, x)
    assert (problem.stage.steps[-2:] == (step, Step.ADD_RESIDUAL)) == bool(step)
    np.testing.assert_allclose(fused(x), jax.jit(own)(packed, x), atol=1e-5)


def test_a_bias_that_equals_the_masks_fill_is_no_mask():
    def function(*x):
        return by_hand(*x, lambda s: jnp.where(MASK, s + np.float32(-1e4) * (BIAS < 9), -1e4))

    assert error(bnn.fuse(function)(Q, K, V), function(Q, K, V)) < 2e-3


def test_a_model_with_its_channels_first_transposes_only_at_its_ends():
    def apply(params, x):
        for w, gains in zip(params["kernels"], params["gains"], strict=True):
            x = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME") * gains[None, :, None, None])
        return x

    x = normal(2, 6, 6, 6)
    params = {"kernels": [normal(6, 6, 3, 3, seed=i) for i in range(3)], "gains": normal(3, 6)}
    low = bnn.convert(apply, params, bits=8, example=x)
    fused = bnn.fuse(low)
    assert [len(problem.stage.steps) for problem in programs.prepared(fused, x)] == [2, 2, 2]
    assert programs.primitives(fused, x).count("transpose") == 2
    assert error(fused(x), low[0](low[1], x)) < 1e-3

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import optim, quant
from bnnjax.layers import Linear, linen

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


def nnx_model():
    rngs = nnx.Rngs(0)
    float_kernel = Linear(4, 4, kernel_quantizer=None, rngs=rngs)
    return nnx.Sequential(Linear(6, 4, rngs=rngs), float_kernel, nnx.Linear(4, 2, rngs=rngs))


def selected(mask):
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, chosen in jax.tree.leaves_with_path(mask)
        if chosen
    ]


def test_bop_flips_when_the_average_gradient_passes_the_threshold():
    w = jnp.array([1.0, 1.0, -1.0, -1.0, -1.0, 0.0, -0.25])
    gradient = jnp.array([4.0, 1.0, -4.0, 4.0, -2.0, 4.0, 0.0])
    tx = optim.bop(threshold=1.0, gamma=0.5)
    updates, state = tx.update(gradient, tx.init(w), w)
    np.testing.assert_array_equal(w + updates, [-1, 1, 1, -1, 1, 1, -1])
    _, state = tx.update(gradient, state, w + updates)
    np.testing.assert_array_equal(state.momentum, 0.75 * gradient)


def test_bop_takes_schedules_and_narrow_weights():
    tx = optax.inject_hyperparams(optim.bop)(gamma=optax.linear_schedule(1e-4, 0, 10))
    w = jnp.ones(2, jnp.bfloat16)
    updates, _ = jax.jit(tx.update)(jnp.array([1, -1], w.dtype), tx.init(w), w)
    chex.assert_trees_all_equal(w + updates, jnp.array([-1, 1], w.dtype), strict=True)


def test_clipping_stops_at_the_edge_and_leaves_other_updates_alone():
    w, steps = np.random.default_rng(0).uniform(-1, 1, (2, 10_000)).astype(np.float32)
    tx = optim.clip_latent_weights()
    updates, _ = tx.update(3 * steps, tx.init(w), w)
    inside = abs(w + 3 * steps) < 0.999
    np.testing.assert_array_equal(updates[inside], 3 * steps[inside])
    np.testing.assert_allclose(w + updates, np.clip(w + 3 * steps, -1, 1), atol=1e-6)
    assert abs(w + updates).max() == 1  # one rounding beyond would stop the gradient


@pytest.mark.parametrize("method", ["bop", "clip"])
def test_an_nnx_optimizer_treats_only_quantized_kernels(method):
    model = nnx_model()
    mask = optim.quantized_kernels(model)
    assert selected(mask) == ["layers.0.kernel"]
    tx = {
        "bop": optax.partition({True: optim.bop(), False: optax.adam(5.0)}, mask),
        "clip": optax.chain(optax.adam(5.0), optax.masked(optim.clip_latent_weights(), mask)),
    }[method]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))

    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    assert abs(model.layers[0].kernel[...]).max() == pytest.approx(1)
    assert abs(model.layers[2].kernel[...]).max() > 2


def test_only_kernels_whose_quantizer_needs_it_are_clipped():
    def straight_through(w):
        return w + jax.lax.stop_gradient(w.round() - w)

    bounded = [quant.SteSign(None), quant.XnorSign(), quant.SteTern(), quant.SteSign().__call__]
    free = [quant.Uniform(4), quant.Lsq(4), quant.AbsmeanTernary(), straight_through]
    options = {"kernel_init": nnx.initializers.normal(3), "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(*(Linear(6, 6, kernel_quantizer=q, **options) for q in bounded + free))
    mask = optim.quantized_kernels(model)
    assert selected(mask) == [f"layers.{index}.kernel" for index in range(4)]
    assert len(selected(optim.quantized_kernels(model, which="quantized"))) == 8

    low = bnn.convert(nnx.Linear(6, 4, **options), quant.Uniform(4))
    tx = optax.masked(optim.clip_latent_weights(), optim.quantized_kernels(low))
    before = low(X)
    optimizer = nnx.Optimizer(low, optax.chain(optax.adam(0.0), tx), wrt=nnx.Param)
    optimizer.update(low, nnx.grad(lambda low: low(X).sum())(low))
    np.testing.assert_array_equal(low(X), before)


def test_kernels_that_are_still_in_float_must_be_asked_for():
    layer, module = (
        Linear(6, 4, kernel_quantizer=None, rngs=nnx.Rngs(0)),
        linen.Dense(4, kernel_quantizer=None),
    )
    for model in (layer, module.init(jax.random.key(0), X)["params"]):
        with pytest.raises(ValueError, match="which='all'"):
            optim.quantized_kernels(model)
        assert selected(optim.quantized_kernels(model, which="all")) == ["kernel"]


def test_linen_kernels_are_found_from_the_params_alone():
    boxed = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    model = nn.Sequential(
        [linen.Dense(4, kernel_init=boxed), linen.Dense(4, kernel_quantizer=None), nn.Dense(2)]
    )
    params = jax.jit(model.init)(jax.random.key(0), X)["params"]
    mask = optim.quantized_kernels(params)
    assert selected(mask) == ["layers_0.kernel.value"]
    tx = optax.partition({True: optim.bop(), False: optax.sgd(0.1)}, mask)

    @jax.jit
    def step(params):
        gradients = jax.grad(lambda p: model.apply({"params": p}, X).sum())(params)
        return optax.apply_updates(params, tx.update(gradients, tx.init(params), params)[0])

    np.testing.assert_allclose(abs(step(params)["layers_0"]["kernel"].value), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.bop(gamma=2), "gamma must be one number from 0 to 1"),
        (lambda: optim.bop(threshold=optax.constant_schedule(1)), "inject_hyperparams"),
        (lambda: optim.clip_latent_weights(-1), "clip_value"),
        (lambda: optim.clip_latent_weights().update(X, ()), "needs the weights"),
        (lambda: optim.quantized_kernels(nnx.state(nnx_model())), "NNX module"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

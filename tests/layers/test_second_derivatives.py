"""Second derivatives of `scan`, in which jax before 0.12 drops the rules of a `custom_jvp`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax.arrays._quantized import straight_through

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
CORPUS = bnn.binarize(np.random.default_rng(1).normal(size=(4, 9)), -2)


def test_a_straight_through_square_has_the_second_derivative_two():
    def square(x):
        return jax.lax.scan(lambda x, _: (straight_through(jnp.sign(x), x) ** 2, None), x, length=1)

    assert jax.grad(jax.grad(lambda x: square(x)[0]))(0.5) == 2


def layer(w, x):
    model = bnn.layers.Linear(4, 4, input_quantizer=quant.ApproxSign(), rngs=nnx.Rngs(0))
    model.kernel.set_value(w)
    return model(x)


STEPS = {
    "top_k": lambda w, x: bnn.top_k(x @ w, CORPUS, 4)[0],
    "vmap": lambda w, x: jax.vmap(lambda x: straight_through(jnp.round(x), x), 1)(x @ w),
    "a surrogate": lambda w, x: quant.ApproxSign()(x @ w),
    "Uniform": lambda w, x: quant.Uniform(4)(x @ w),
    "a layer": layer,
}


@pytest.mark.parametrize("name", STEPS)
def test_scan_agrees_with_a_python_loop(name):
    def step(w, x):
        return jnp.sin(STEPS[name](w, x) + 0.1)

    def looped(w, x):
        return step(w, step(w, x)).sum()

    def scanned(w, x):
        return jax.lax.scan(lambda x, _: (step(w, x), None), x, length=2)[0].sum()

    def second_derivatives(loss):
        penalty = jax.grad(lambda w, x: (jax.grad(loss, 1)(w, x) ** 2).sum(), (0, 1))
        return jax.jit(lambda w, x: (penalty(w, x), jax.hessian(loss)(w, x)))(X.T / 2, X)

    found, expected = map(second_derivatives, (scanned, looped))
    assert all(np.any(leaf) for leaf in jax.tree.leaves(expected))
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-3)

"""Small networks for the tests of `fuse`, and how their results are compared."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._stages import Threshold
from bnnjax.layers import Conv, Linear

X = np.random.default_rng(0).normal(size=(4, 6, 6, 5)).astype(np.float32)
BYTES = np.random.default_rng(0).integers(-128, 128, X.shape, np.int8)


def normal(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def batch_norm(channels, spread=3.0, **options):
    """As if trained, with positive, negative and zero gammas."""
    norm = nnx.BatchNorm(channels, rngs=nnx.Rngs(0), **options)
    mean, log_var, gamma, beta = np.random.default_rng(1).normal(size=(4, channels)).astype("f")
    gamma[::7] = 0
    norm.mean.set_value(jnp.asarray(spread * mean))
    norm.var.set_value(jnp.asarray(spread**2 * np.exp(log_var)))
    norm.scale.set_value(jnp.asarray(gamma))
    norm.bias.set_value(jnp.asarray(beta))
    return norm


class Net(nnx.Module):
    """A convolution, then whatever `between` does, then a dense layer."""

    def __init__(self, between, channels=40, features=None, dtype=None, spread=3.0, **options):
        common = {"kernel_init": normal, "bias_init": normal, "dtype": dtype, "rngs": nnx.Rngs(0)}
        head = {"input_quantizer": options.pop("head", quant.SteSign())}
        self.conv = Conv(5, channels, (3, 3), **options, **common)
        self.norm = batch_norm(channels, spread, dtype=dtype)
        self.other_norm = batch_norm(channels, 0.5, dtype=dtype)
        self.head = Linear(features or channels, 7, **head, **common)
        self.between = between

    def __call__(self, x):
        return self.head(self.between(self, self.conv(x)))


def pool(x, padding="VALID"):
    return nnx.max_pool(x, (2, 2), (2, 2), padding)


def flatten(x):
    return x.reshape(x.shape[0], -1)


def normed(net, y):
    return net.norm(y)


def pooled_and_flat(net, y):
    return flatten(net.norm(pool(y)))


def kernel_inputs_are_packed(function, x):
    """Whether each product but the first reads bits, with no float array since the one before."""
    equations = programs.equations(function, x)
    first, *_, last = (
        i for i, e in enumerate(equations) if e.primitive.name in ("bnn_matmul", "bnn_conv")
    )
    made = [v.aval for equation in equations[first:last] for v in equation.outvars]
    return not any(jnp.issubdtype(aval.dtype, jnp.floating) and aval.ndim > 1 for aval in made)


def assert_equal_but_for_rounding(found, expected):
    """Within a few last bits of the largest value. One wrong sign moves a result much further."""
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, rtol=0, atol=2**-21 * abs(y).max(), equal_nan=False)


def check(model, x=X, packed=True):
    frozen = bnn.freeze(model)
    fused = bnn.fuse(frozen)
    chex.assert_trees_all_equal(fused(x), jax.jit(frozen)(x), strict=True)
    assert isinstance(programs.products(fused, x)[0].stage, Threshold) == packed
    assert kernel_inputs_are_packed(fused, x) == packed
    return fused

"""A backward pass and binary attention, each beside the same work in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bnnjax as bnn
from bench.workloads import Contenders, agreeing, jitted, operand

SIGN = bnn.quant.SteSign()
DEPTH = 4


def _gradient(layer: Callable[..., nnx.Module], x: jax.Array, **options: object) -> Callable:
    """Of the parameters of a few layers, each with a BatchNorm."""
    rngs, features = nnx.Rngs(0), x.shape[-1]
    blocks = [
        (layer(features, features, rngs=rngs, **options), nnx.BatchNorm(features, rngs=rngs))
        for _ in range(DEPTH)
    ]
    graph, parameters, rest = nnx.split(nnx.Sequential(*sum(blocks, ())), nnx.Param, ...)

    def loss(parameters: nnx.State, x: jax.Array, weights: jax.Array) -> jax.Array:
        return (nnx.merge(graph, parameters, rest, copy=True)(x) * weights).mean()

    weights = jax.random.normal(jax.random.key(0), x.shape)
    return jitted(jax.grad(loss), nnx.as_pure(parameters), x, weights)


def gradient(shape: tuple[int, ...]) -> Contenders:
    """Dense layers for a matrix, and 3x3 convolutions for images."""
    x, _ = operand("float32", shape)
    theirs, ours = (
        (nnx.Linear, bnn.layers.Linear) if len(shape) == 2 else (nnx.Conv, bnn.layers.Conv)
    )
    options = {"use_bias": False} | ({} if len(shape) == 2 else {"kernel_size": (3, 3)})
    packed = _gradient(ours, x, **options)
    # A quantizer that is a plain function has no codes, so its layer runs in float.
    in_float = dict.fromkeys(["input_quantizer", "kernel_quantizer"], SIGN.__call__)
    emulated = _gradient(ours, x, **options, **in_float)
    for found, wanted in zip(*(jax.tree.leaves(f()) for f in (packed, emulated)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * abs(wanted).max())
    return {"float32": _gradient(theirs, x, **options), "bnnjax": packed}


def attention_scores(shape: tuple[int, ...]) -> Contenders:
    """From float queries and keys [batch, heads, tokens, features]."""
    q, k = (operand("1-bit", shape)[0] for _ in range(2))
    return agreeing(
        {
            name: jitted(functools.partial(einsum, "bhqd,bhkd->bhqk"), q, k)
            for name, einsum in (("float32", jnp.einsum), ("bnnjax", bnn.layers.einsum))
        }
    )

"""Small float Flax models with every kind of layer that `convert` knows."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

TOKENS = np.random.default_rng(0).integers(50, size=(4, 6))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def error(got, expected):
    """Relative to the norm."""
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def run(model, x=TOKENS):
    if isinstance(model, tuple):
        return jax.jit(model[0].apply)(model[1], x)
    return nnx.jit(lambda model, x: model(x))(model, x)


class Zoo(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(50, 32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.conv = nnx.Conv(32, 32, 3, 2, feature_group_count=2, rngs=rngs)
        self.up = nnx.ConvTranspose(32, 32, 3, 2, transpose_kernel=True, rngs=rngs)
        self.experts = nnx.Einsum("btd,tfd->btf", (6, 32, 32), (6, 32), rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(32, 32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(x)
        x += self.experts(self.up(self.conv(x)))
        return self.embed.attend(self.blocks[1](self.blocks[0](x)))


class LinenZoo(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, tokens, train=False):
        embed = nn.Embed(50, self.width)
        x = embed(tokens)
        x += nn.MultiHeadAttention(2)(x)
        x += nn.ConvTranspose(self.width, (3,), (2,))(nn.Conv(self.width, (3,), 2)(x))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return embed.attend(nn.LayerNorm()(nn.Dense(self.width, name="last")(x)))


class Stack(nnx.Module):
    """Three dense layers under `scan`, whose inputs grow from one to the next."""

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        return nnx.scan(lambda x, layer: 4 * layer(x), out_axes=nnx.Carry)(
            jnp.asarray(x), self.layers
        )


class _LinenStep(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return 4 * nn.Dense(32)(x), None


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        scanned = nn.scan(_LinenStep, {"params": 0}, split_rngs={"params": True}, length=3)
        return scanned()(x, None)[0]

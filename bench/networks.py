"""Whole networks, fused, each beside the same network in plain float32 JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bnnjax as bnn
from bench.workloads import Contenders, jitted


class Plain(nnx.Module):
    """What a bnnjax layer computes, as Flax's own layers would, with the weights' signs taken."""

    def __init__(self, layer: bnn.layers.Linear | bnn.layers.Conv) -> None:
        self.layer = layer
        if layer.kernel_quantizer:
            layer.kernel[...] = layer.kernel_quantizer(layer.kernel[...])

    def __call__(self, x: jax.Array) -> jax.Array:
        layer, kernel = self.layer, self.layer.kernel[...]
        x = jnp.where(x >= 0, 1.0, -1.0) if layer.input_quantizer else x
        if isinstance(layer, bnn.layers.Linear):
            return x @ kernel + (layer.bias[...] if layer.use_bias else 0)
        padding = layer.padding
        if layer.pad_value:
            edges = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], layer.strides, padding)
            x, padding = (
                jnp.pad(x, [(0, 0), *edges, (0, 0)], constant_values=layer.pad_value),
                "VALID",
            )
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            layer.strides,
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=layer.feature_group_count,
        )


def in_float32(model: nnx.Module) -> nnx.Module:
    def swap(_: object, node: object) -> object:
        return Plain(node) if isinstance(node, bnn.layers.Linear | bnn.layers.Conv) else node

    return nnx.recursive_map(swap, nnx.clone(model))


def random_image(side: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal((1, side, side, 3), np.float32))


def check_logits(ours: object, theirs: object) -> None:
    """Float rounding flips a few signs in a deep network, so the logits agree only closely."""
    correlation = np.corrcoef(np.ravel(ours), np.ravel(theirs))[0, 1]
    assert correlation > 0.99, f"the logits disagree: correlation {correlation:.3f}"


def network(model: nnx.Module, side: int) -> Contenders:
    model.eval()
    image = random_image(side)
    contenders = {
        "float32": jitted(in_float32(model), image),
        "bnnjax": jitted(bnn.fuse(bnn.freeze(model, implementation="native")), image),
    }
    check_logits(*(call() for call in contenders.values()))
    return contenders

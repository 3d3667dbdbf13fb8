"""BinaryNet's network for CIFAR-10 (Courbariaux et al., 2016)."""

import functools
import itertools

import jax
from flax import nnx

from bnnjax import layers, quant
from bnnjax.models._parts import use_float_weights

_Norm = functools.partial(nnx.BatchNorm, momentum=0.9, epsilon=1e-4)


class BinaryNet(nnx.Module):
    """Maps images [N, 32, 32, in_features] to logits. 14,022,016 binary weights for CIFAR-10.

    Every kernel is binary, and so is every layer's input but the first's.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_features: int = 3,
        *,
        binary_weights: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        widths = (in_features, 128, 128, 256, 256, 512, 512)
        self.convs = nnx.List(
            layers.Conv(
                before,
                after,
                (3, 3),
                input_quantizer=quant.SteSign() if i else None,
                use_bias=False,
                rngs=rngs,
            )
            for i, (before, after) in enumerate(itertools.pairwise(widths))
        )
        self.conv_norms = nnx.List(_Norm(width, rngs=rngs) for width in widths[1:])
        units = (4 * 4 * 512, 1024, 1024, num_classes)
        self.linears = nnx.List(
            layers.Linear(before, after, use_bias=False, rngs=rngs)
            for before, after in itertools.pairwise(units)
        )
        self.linear_norms = nnx.List(_Norm(width, rngs=rngs) for width in units[1:])
        if not binary_weights:
            use_float_weights(self)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = images
        for i, (conv, norm) in enumerate(zip(self.convs, self.conv_norms, strict=True)):
            x = norm(nnx.max_pool(conv(x), (2, 2), (2, 2)) if i % 2 else conv(x))
        x = jax.lax.collapse(x, -3)
        for linear, norm in zip(self.linears, self.linear_norms, strict=True):
            x = norm(linear(x))
        return x

"""ReActNet-A (Liu et al., 2020): MobileNet's layout with binary convolutions and learned shifts."""

import functools
import itertools

import jax
import jax.numpy as jnp
from flax import nnx

from bnnjax import layers, quant
from bnnjax.models._parts import FloatConv, head, use_float_weights

_WIDTHS = (32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)
_Norm = functools.partial(nnx.BatchNorm, momentum=0.9, epsilon=1e-5)


class Stem(nnx.Module):
    def __init__(self, in_features: int, features: int, rngs: nnx.Rngs) -> None:
        self.conv = FloatConv(in_features, features, (3, 3), 2, padding=1, rngs=rngs)
        self.norm = _Norm(features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Unit(nnx.Module):
    """One binary convolution, with a real-valued path around it that has no weights.

    To double the channels, the paper runs two convolutions on the same signs, adds the input to
    each, and joins them. Here they are the two halves of one.
    """

    def __init__(self, before: int, after: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.stride, self.copies = stride, after // before
        self.conv = layers.Conv(
            before,
            after,
            (size, size),
            stride,
            padding=size // 2,
            input_quantizer=quant.RSign(before),
            kernel_quantizer=quant.MagnitudeAwareSign(),
            use_bias=False,
            rngs=rngs,
        )
        self.norm = _Norm(after, rngs=rngs)
        self.activation = layers.RPReLU(after)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.norm(self.conv(x))
        if self.stride > 1:
            x = nnx.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False)
        return self.activation(y + jnp.concatenate([x] * self.copies, -1))


class Block(nnx.Module):
    def __init__(self, before: int, after: int, stride: int, rngs: nnx.Rngs) -> None:
        self.spatial = Unit(before, before, 3, stride, rngs)
        self.pointwise = Unit(before, after, 1, 1, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.pointwise(self.spatial(x))


class ReActNet(nnx.Module):
    """Maps images to logits, with `QuickNet`'s arguments. 29.3 million parameters for ImageNet."""

    def __init__(
        self,
        num_classes: int | None = 1000,
        in_features: int = 3,
        *,
        binary_weights: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.stem = Stem(in_features, _WIDTHS[0], rngs)
        # Every widening but the first halves the image.
        self.blocks = nnx.List(
            Block(before, after, 2 if _WIDTHS[0] < before < after else 1, rngs)
            for before, after in itertools.pairwise(_WIDTHS)
        )
        self.head = head(_WIDTHS[-1], num_classes, rngs)
        if not binary_weights:
            use_float_weights(self)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return x if self.head is None else self.head(x.mean((-3, -2)))

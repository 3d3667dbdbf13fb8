"""Bi-Real Net 18 (Liu et al., 2018), as Larq Zoo builds it."""

import functools

import jax
from flax import nnx

from bnnjax import layers, quant
from bnnjax.models._parts import FloatConv, head, use_float_weights

_Norm = functools.partial(nnx.BatchNorm, momentum=0.8, epsilon=1e-3)


class Stem(nnx.Module):
    def __init__(self, in_features: int, features: int, rngs: nnx.Rngs) -> None:
        self.conv = FloatConv(in_features, features, (7, 7), 2, rngs=rngs)
        self.norm = _Norm(features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.max_pool(self.norm(self.conv(x)), (3, 3), (2, 2), "SAME")


class Shortcut(nnx.Module):
    """Halves the image and widens it, in float."""

    def __init__(self, before: int, after: int, rngs: nnx.Rngs) -> None:
        self.conv = FloatConv(before, after, (1, 1), rngs=rngs)
        self.norm = _Norm(after, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False)
        return self.norm(self.conv(x))


class Block(nnx.Module):
    """One binary convolution, with a real-valued path around it."""

    def __init__(self, before: int, after: int, rngs: nnx.Rngs) -> None:
        self.conv = layers.Conv(
            before,
            after,
            (3, 3),
            strides=after // before,
            input_quantizer=quant.ApproxSign(),
            kernel_quantizer=quant.MagnitudeAwareSign(),
            use_bias=False,
            rngs=rngs,
        )
        self.norm = _Norm(after, rngs=rngs)
        self.shortcut = None if before == after else Shortcut(before, after, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x)) + (x if self.shortcut is None else self.shortcut(x))


class BiRealNet(nnx.Module):
    """Maps images to logits, with `QuickNet`'s arguments. 11,699,112 parameters for ImageNet."""

    def __init__(
        self,
        num_classes: int | None = 1000,
        in_features: int = 3,
        *,
        binary_weights: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        widths = [width for width in (64, 128, 256, 512) for _ in range(4)]
        self.stem = Stem(in_features, 64, rngs)
        self.blocks = nnx.List(
            Block(before, after, rngs) for before, after in zip([64, *widths], widths, strict=False)
        )
        self.head = head(512, num_classes, rngs)
        if not binary_weights:
            use_float_weights(self)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return x if self.head is None else self.head(x.mean((-3, -2)))

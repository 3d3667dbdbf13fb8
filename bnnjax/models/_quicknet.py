"""QuickNet, from Larq Compute Engine's paper (Bannink et al., 2021), as Larq Zoo builds it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax.models._parts import FloatConv, fix, head, use_float_weights

_SIGN = quant.SteSign(clip_value=1.25)
_Norm = functools.partial(nnx.BatchNorm, momentum=0.9, epsilon=1e-5)
_StemNorm = functools.partial(nnx.BatchNorm, momentum=0.99, epsilon=1e-3)


class Stem(nnx.Module):
    """Three cheap float convolutions that shrink the image four times."""

    def __init__(self, in_features: int, features: int, rngs: nnx.Rngs) -> None:
        narrow = features // 4
        self.conv = FloatConv(in_features, narrow, (3, 3), 2, rngs=rngs)
        self.norm = _StemNorm(narrow, rngs=rngs)
        self.depthwise = FloatConv(narrow, narrow, (3, 3), 2, feature_group_count=narrow, rngs=rngs)
        self.depthwise_norm = _StemNorm(narrow, use_scale=False, use_bias=False, rngs=rngs)
        self.pointwise = FloatConv(narrow, features, (1, 1), rngs=rngs)
        self.pointwise_norm = _StemNorm(features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm(self.conv(x)))
        x = self.depthwise_norm(self.depthwise(x))
        return self.pointwise_norm(self.pointwise(x))


class Residual(nnx.Module):
    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.conv = layers.Conv(
            features,
            features,
            (3, 3),
            pad_value=1,
            input_quantizer=_SIGN,
            kernel_quantizer=_SIGN,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = _Norm(features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.norm(nnx.relu(self.conv(x)))


class Transition(nnx.Module):
    """Halves the image with an antialiased max-pool, then widens it in float."""

    def __init__(self, before: int, after: int, rngs: nnx.Rngs) -> None:
        self.blur = FloatConv(
            before, before, (3, 3), 2, feature_group_count=before, kernel_init=_binomial, rngs=rngs
        )
        fix(self.blur)
        self.conv = FloatConv(before, after, (1, 1), rngs=rngs)
        self.norm = _Norm(after, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.blur(nnx.max_pool(nnx.relu(x), (2, 2), strides=(1, 1)))
        return self.norm(self.conv(x))


def _binomial(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
    taps = np.outer([1, 2, 1], [1, 2, 1]) / 16
    return jnp.asarray(np.broadcast_to(taps[:, :, None, None], shape), dtype)


class QuickNet(nnx.Module):
    """Maps images [N, H, W, in_features] to logits. 13,234,088 parameters for ImageNet.

    Args:
        num_classes: None leaves out the pooling and the head, to return the last feature map.
        in_features: The channels of an image.
        binary_weights: False for the first of two stages of training. The state is the same.
    """

    _depths = (4, 4, 4, 4)
    _widths = (64, 128, 256, 512)

    def __init__(
        self,
        num_classes: int | None = 1000,
        in_features: int = 3,
        *,
        binary_weights: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        features = self._widths[0]
        self.stem = Stem(in_features, features, rngs)
        self.blocks = nnx.List[Transition | Residual]()
        for depth, width in zip(self._depths, self._widths, strict=True):
            if width != features:
                self.blocks.append(Transition(features, width, rngs))
            self.blocks.extend(Residual(width, rngs) for _ in range(depth))
            features = width
        self.head = head(features, num_classes, rngs)
        if not binary_weights:
            use_float_weights(self)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return x if self.head is None else self.head(nnx.relu(x).mean((-3, -2)))


class QuickNetSmall(QuickNet):
    """`QuickNet` with narrower early sections. 12,655,688 parameters for ImageNet."""

    _widths = (32, 64, 256, 512)


class QuickNetLarge(QuickNet):
    """`QuickNet` with twice the blocks. 23,342,248 parameters for ImageNet."""

    _depths = (6, 8, 12, 6)

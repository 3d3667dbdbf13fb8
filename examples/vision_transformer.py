"""Trains a small binary vision transformer on Fashion-MNIST, then runs it packed.

In its blocks, every product is of bits by bits: the projections, and both products of attention.
The data set is by Xiao, Rasul and Vollgraf (Zalando Research, 2017).
"""

from pathlib import Path

import fashion_mnist
import jax
import numpy as np
import training
from flax import nnx

import bnnjax as bnn
from bnnjax.layers import einsum

PATCH, TOKENS, WIDTH, HEADS, DEPTH = 7, 16, 128, 4, 3


class Projection(nnx.Module):
    def __init__(self, before: int, after: int, rngs: nnx.Rngs) -> None:
        self.linear = bnn.layers.Linear(before, after, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(after, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.linear(x))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.query, self.key, self.value, self.mix = (
            Projection(WIDTH, WIDTH, rngs) for _ in range(4)
        )
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.up, self.down = Projection(WIDTH, 2 * WIDTH, rngs), Projection(2 * WIDTH, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = (*x.shape[:-1], HEADS, -1)
        q, k, v = (project(x).reshape(heads) for project in (self.query, self.key, self.value))
        scores = einsum("bqhd,bkhd->bhqk", q, k) / (WIDTH // HEADS) ** 0.5
        # There is no softmax: a token attends to those whose score is positive.
        attended = einsum("bhqk,bkhd->bqhd", scores, v, a_quantizer=bnn.quant.SteHeaviside())
        x += self.mix(self.norm(attended.reshape(x.shape)))
        return x + self.down(self.up(x))


class VisionTransformer(nnx.Module):
    """The patches' embedding and the head are small, and stay in float."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(PATCH**2, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((1, TOKENS, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        patches = images.reshape(-1, 4, PATCH, 4, PATCH).swapaxes(2, 3)
        x = self.embed(patches.reshape(-1, TOKENS, PATCH**2)) + self.positions[...]
        return self.head(self.norm(self.blocks(x).mean(1)))


def main(folder: Path, epochs: int) -> None:
    (images, labels), (test_images, test_labels) = fashion_mnist.read(folder)
    model = VisionTransformer(nnx.Rngs(0))
    seconds = training.train(model, images, labels, epochs, batch_size=100)
    frozen = bnn.freeze(model)
    print(f"Training: {seconds:.0f} s")
    for name, function in (("trained", jax.jit(model)), ("fused", jax.jit(bnn.fuse(frozen)))):
        accuracy = np.mean(training.classify(function, test_images) == test_labels)
        print(f"Accuracy, {name}: {accuracy:.2%} on {len(test_labels)} test images")
    before, after = training.kibibytes(model), training.kibibytes(frozen)
    print(f"Size: {before:.1f} KiB trained, {after:.1f} KiB packed")


if __name__ == "__main__":
    main(**vars(fashion_mnist.parser(__doc__).parse_args()))

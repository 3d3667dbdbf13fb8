"""Trains a binary CNN on scikit-learn's 8 x 8 handwritten digits, then runs it packed."""

import functools

import jax
import numpy as np
import training
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import bnnjax as bnn
from bnnjax.layers import Conv, Linear


class DigitNet(nnx.Module):
    """With `binary=False`, the same network in float32."""

    def __init__(self, *, binary: bool = True, binary_weights: bool = True, rngs: nnx.Rngs) -> None:
        sign = bnn.quant.SteSign() if binary else None
        options = {
            "kernel_quantizer": sign if binary_weights else None,
            "use_bias": False,
            "rngs": rngs,
        }
        norm = functools.partial(nnx.BatchNorm, momentum=0.9, rngs=rngs)
        # The pixels stay in float; every other activation is one bit.
        self.conv1, self.norm1 = Conv(1, 64, (3, 3), input_quantizer=None, **options), norm(64)
        self.conv2, self.norm2 = Conv(64, 64, (3, 3), input_quantizer=sign, **options), norm(64)
        self.conv3, self.norm3 = Conv(64, 128, (3, 3), input_quantizer=sign, **options), norm(128)
        self.dense, self.norm4 = Linear(512, 10, input_quantizer=sign, **options), norm(10)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm1(self.conv1(x))
        x = self.norm2(nnx.max_pool(self.conv2(x), (2, 2), (2, 2)))
        x = self.norm3(nnx.max_pool(self.conv3(x), (2, 2), (2, 2)))
        return self.norm4(self.dense(x.reshape(x.shape[0], -1)))


def read_digits() -> list[np.ndarray]:
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    return train_test_split(images, digits.target, test_size=0.2, random_state=0)


def main(epochs: int = 15) -> None:
    train_images, test_images, train_labels, test_labels = read_digits()
    model = DigitNet(rngs=nnx.Rngs(0))
    training.train(model, train_images, train_labels, epochs, batch_size=64)

    frozen = bnn.freeze(model)
    predict = jax.jit(bnn.fuse(frozen))
    print(f"\n{bnn.summary(frozen, test_images[:1])}\n")

    packed, trained = (training.classify(f, test_images) for f in (predict, jax.jit(model)))
    print(f"Accuracy: {np.mean(packed == test_labels):.1%} on {len(packed)} held-out digits")
    print(f"Agreement of the trained and the packed model: {np.mean(packed == trained):.1%}")
    before, after = training.kibibytes(model), training.kibibytes(frozen)
    print(f"Size: {before:.1f} KiB trained, {after:.1f} KiB packed ({before / after:.1f}x)")
    float32 = DigitNet(binary=False, rngs=nnx.Rngs(0))  # only timed, so left untrained
    float32.eval()
    training.print_speeds(predict, jax.jit(float32), test_images)


if __name__ == "__main__":
    main()

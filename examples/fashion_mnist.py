"""Trains a binary CNN on Fashion-MNIST, then freezes, saves, reloads and fuses it.

The data set is by Xiao, Rasul and Vollgraf (Zalando Research, 2017).
"""

import argparse
import functools
import gzip
import math
from pathlib import Path

import jax
import numpy as np
import training
from flax import nnx

import bnnjax as bnn


class FashionNet(nnx.Module):
    """With `binary=False`, the same network in float32, with a ReLU in place of each sign."""

    def __init__(self, *, binary: bool = True, rngs: nnx.Rngs) -> None:
        layers, options = bnn.layers if binary else nnx, {"use_bias": False, "rngs": rngs}
        self.binary = binary
        norm = functools.partial(nnx.BatchNorm, momentum=0.9, rngs=rngs)
        # As in most binary networks, the first layer is small and stays in float.
        self.stem, self.norm1 = nnx.Conv(1, 32, (4, 4), 2, **options), norm(32)
        self.conv, self.norm2 = layers.Conv(32, 64, (3, 3), padding="VALID", **options), norm(64)
        self.dense, self.norm3 = layers.Linear(6 * 6 * 64, 512, **options), norm(512)
        self.head, self.norm4 = layers.Linear(512, 10, **options), norm(10)

    def __call__(self, x: jax.Array) -> jax.Array:
        activation = (lambda x: x) if self.binary else nnx.relu  # a binary layer takes signs itself
        x = self.conv(activation(self.norm1(self.stem(x))))
        # A 2 x 2 max-pool. On a CPU it trains much faster in this form than as nnx.max_pool.
        x = self.norm2(x.reshape(-1, 6, 2, 6, 2, 64).max((2, 4)))
        x = self.norm3(self.dense(activation(x).reshape(x.shape[0], -1)))
        return self.norm4(self.head(activation(x)))


def read_idx(folder: Path, name: str) -> np.ndarray:
    """An IDX file of bytes, gzipped or not."""
    path = next((p for p in (folder / name, folder / f"{name}.gz") if p.is_file()), None)
    if path is None:
        raise SystemExit(
            f"{folder} has no {name} or {name}.gz. Pass the folder that holds Fashion-MNIST's four "
            "IDX files; Debian's package dataset-fashion-mnist installs them."
        )
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if len(data) > 16 and data[:4] in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
        if values.size == math.prod(shape):
            return values.reshape(shape)
    raise SystemExit(f"{path} is truncated, or is not an IDX file of bytes.")


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder, f"{split}-images-idx3-ubyte")[..., None].astype(np.float32)
    return images / 127.5 - 1, read_idx(folder, f"{split}-labels-idx1-ubyte").astype(np.int32)


def read(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The images and the labels to train on, and those to test with."""
    return [read_split(folder, split) for split in ("train", "t10k")]


def main(folder: Path, output: Path, epochs: int, train_float: bool = False) -> None:
    (images, labels), (test_images, test_labels) = read(folder)
    model = FashionNet(rngs=nnx.Rngs(0))
    seconds = training.train(model, images, labels, epochs, batch_size=100)

    bnn.save(bnn.freeze(model), output)
    frozen = bnn.load(output, like=nnx.eval_shape(lambda: FashionNet(rngs=nnx.Rngs(0))))
    predict = jax.jit(bnn.fuse(frozen))
    print(f"\n{bnn.summary(frozen, test_images[:1])}\n")

    for name, function in (("trained", jax.jit(model)), ("reloaded and fused", predict)):
        accuracy = np.mean(training.classify(function, test_images) == test_labels)
        print(f"Accuracy, {name}: {accuracy:.2%} on {len(test_labels)} test images")
    saved = output.stat().st_size / 1024
    print(f"Size: {training.kibibytes(model):.1f} KiB trained, {saved:.1f} KiB in {output}")
    print(f"Training: {seconds:.0f} s")
    float32 = FashionNet(binary=False, rngs=nnx.Rngs(0))
    if train_float:
        seconds = training.train(float32, images, labels, epochs, batch_size=100)
        accuracy = np.mean(training.classify(jax.jit(float32), test_images) == test_labels)
        print(f"In float32: {accuracy:.2%} after {seconds:.0f} s of training")
    float32.eval()
    training.print_speeds(predict, jax.jit(float32), test_images)


def parser(description: str) -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    debian = "/usr/share/datasets/fashion-mnist"
    options.add_argument("folder", nargs="?", type=Path, default=debian, help="of the IDX files")
    options.add_argument("--epochs", type=positive, default=12, help="passes over the training set")
    return options


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--output", type=Path, default="fashion_mnist.safetensors", help="to save")
    options.add_argument("--train-float", action="store_true", help="train the float32 twin too")
    arguments = options.parse_args()
    if not arguments.output.parent.is_dir():
        options.error(f"--output needs a folder that exists, got {arguments.output}")
    main(**vars(arguments))

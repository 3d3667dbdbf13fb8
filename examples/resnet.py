"""Turns a pretrained float ResNet-18 into one with 4-bit weights and 8-bit activations.

It is converted, calibrated, fine-tuned, saved, reloaded and served. The weights are timm's
resnet18.a1_in1k (Wightman, Touvron and Jégou, 2021), 47 MB from the Hugging Face Hub.
"""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax
import photographs
import safetensors.numpy
import training
from flax import nnx
from tqdm import tqdm

import bnnjax as bnn


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    window = (size, size)
    return nnx.Conv(inputs, outputs, window, stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        norm = functools.partial(nnx.BatchNorm, outputs, rngs=rngs)
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), norm()
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), norm()
        self.downsample = (
            nnx.Sequential(conv(inputs, outputs, 1, stride, rngs), norm()) if stride > 1 else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (self.downsample(x) if self.downsample else x))


class ResNet18(nnx.Module):
    """Plain Flax, with timm's names."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, outputs: int, stride: int) -> nnx.Sequential:
            first = Block(inputs, outputs, stride, rngs)
            return nnx.Sequential(first, Block(outputs, outputs, 1, rngs))

        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((1, 2)))


def pretrained() -> ResNet18:
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    tensors = safetensors.numpy.load_file(file)
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    model = nnx.eval_shape(lambda: ResNet18(rngs=nnx.Rngs(0)))
    for (*path, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        name = ".".join(str(key) for key in (*path, names.get(leaf, leaf)) if key != "layers")
        tensor = tensors[name]
        # PyTorch's kernels are [out, in, height, width], and Flax's [height, width, in, out].
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        variable.set_value(jax.device_put(tensor))
    model.eval()
    return model


def to_low_bit(model: ResNet18) -> ResNet18:
    # At 4 bits, a scale per block loses much less than one per channel.
    kernels = bnn.quant.Uniform(4, block_size=32, calibration="minmax")
    return bnn.convert(model, kernel_quantizer=kernels, input_quantizer=bnn.quant.Uniform(8))


def distil(student: ResNet18, teacher: ResNet18, batches: list[np.ndarray]) -> None:
    """Fine-tunes towards the teacher's logits, which needs no labels."""
    optimizer = nnx.Optimizer(student, optax.adam(1e-5), wrt=nnx.Param)

    @nnx.jit
    def step(student: ResNet18, teacher: ResNet18, optimizer: nnx.Optimizer, x: jax.Array) -> None:
        gradients = nnx.grad(lambda model, y: optax.l2_loss(model(x), y).mean())(
            student, teacher(x)
        )
        optimizer.update(student, gradients)

    for batch in tqdm(batches, desc="Fine-tuning", unit="step"):
        step(student, teacher, optimizer, batch)


def main(model: ResNet18, batches: list[np.ndarray], images: np.ndarray, output: Path) -> None:
    """Learns from `batches`, and compares with the float model on `images`."""
    expected = jax.jit(model)(images)

    def compare(name: str, logits: jax.Array) -> None:
        correlation = np.corrcoef(logits.ravel(), expected.ravel())[0, 1]
        same = np.mean(logits.argmax(-1) == expected.argmax(-1))
        print(f"{name}: logits correlate by {correlation:.4f}; same top class for {same:.1%}")

    low = to_low_bit(model)
    compare("Converted", bnn.fuse(low)(images))
    low = bnn.calibrate(low, batches)
    compare("Calibrated", bnn.fuse(low)(images))
    distil(low, model, batches)
    bnn.save(bnn.freeze(low), output)

    predict = bnn.fuse(bnn.load(output, like=to_low_bit(model)))
    compare("Fine-tuned and reloaded", predict(images))
    saved = output.stat().st_size / 2**20
    print(f"Size: {training.kibibytes(model) / 1024:.1f} MiB in float32, {saved:.1f} in {output}")
    training.print_speeds(predict, jax.jit(model), images[:8])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--output", type=Path, default="resnet18.safetensors", help="to save")
    output = parser.parse_args().output
    if not output.parent.is_dir():
        parser.error(f"--output needs a folder that exists, got {output}")
    batches = np.split(photographs.crops(photographs.TRAIN, 64), 8)
    main(pretrained(), batches, photographs.crops(photographs.TEST, 48), output)

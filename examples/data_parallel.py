"""Trains and serves a binary network with the batch split over every device.

Run alone, it uses the devices of one machine: two pretend ones on a CPU. For several processes,
start each with `--coordinator HOST:PORT --processes N --process I`.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import bnnjax as bnn
from bnnjax.layers import Linear

BATCH, TRAINING, STEPS = 128, 1536, 200


def make_model(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        Linear(64, 256, input_quantizer=None, rngs=rngs),
        nnx.BatchNorm(256, momentum=0.9, rngs=rngs),
        Linear(256, 256, rngs=rngs),
        nnx.BatchNorm(256, momentum=0.9, rngs=rngs),
        Linear(256, 10, rngs=rngs),
        nnx.BatchNorm(10, momentum=0.9, rngs=rngs),
    )


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main() -> None:
    digits = load_digits()
    images = (digits.data / 8 - 1).astype(np.float32)
    labels = np.eye(10, dtype=np.float32)[digits.target]
    print(f"{jax.device_count()} devices in {jax.process_count()} processes")

    # The axes of jax.make_mesh are explicit, so each device runs the packed kernels on its rows.
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("batch",))):
        model = make_model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        for rows in np.random.default_rng(0).integers(TRAINING, size=(STEPS, BATCH)):
            train_step(model, optimizer, *jax.device_put((images[rows], labels[rows]), P("batch")))
            jax.block_until_ready(nnx.state(model))  # CPU collectives must not overlap

        model.eval()
        held_out = slice(TRAINING, TRAINING + 2 * BATCH)
        x, y = jax.device_put((images[held_out], labels[held_out]), P("batch"))
        predict = jax.jit(bnn.fuse(bnn.freeze(model)))
        packed, trained = predict(x).argmax(-1), nnx.jit(lambda m, x: m(x))(model, x).argmax(-1)
        print(f"Accuracy: {(packed == y.argmax(-1)).mean():.1%}")
        print(f"Agreement of the trained and the packed model: {(packed == trained).mean():.1%}")
        program = predict.lower(x).compile().as_text()
        calls, gathers = program.count('target="bnnjax_product"'), program.count("all-gather")
        print(f"Native kernel calls per device: {calls}; all-gathers: {gathers}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    main()

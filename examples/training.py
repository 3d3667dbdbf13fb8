"""What the examples share: a training loop, and measurements of a trained model."""

import time
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import bnnjax as bnn


def train(
    model: nnx.Module,
    images: np.ndarray,
    labels: np.ndarray,
    epochs: int,
    batch_size: int,
    weight_decay: float = 0,
) -> float:
    """Adam on the latent weights, which are clipped to [-1, 1]. Ends in inference mode.

    The labels are classes, or a teacher's probabilities for them. Weight decay is for a
    model whose weights are in float.
    Returns the seconds that it took, compiling included.
    """
    start = time.perf_counter()
    batches = len(images) // batch_size
    kernels = bnn.optim.quantized_kernels(model, which="all" if weight_decay else "bounded")
    schedule = optax.cosine_decay_schedule(1e-2, epochs * batches)
    transformation = optax.chain(
        optax.adamw(schedule, weight_decay=weight_decay, mask=kernels),
        optax.masked(bnn.optim.clip_latent_weights(), kernels),
    )
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    def loss(model: nnx.Module, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = model(x)
        wanted = y if y.ndim > 1 else jax.nn.one_hot(y, logits.shape[-1])
        return optax.softmax_cross_entropy(logits, wanted).mean()

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss)(model, x, y)
        optimizer.update(model, gradients)
        return value

    rng = np.random.default_rng(0)
    with tqdm(total=epochs * batches, desc="Training", unit="step", mininterval=1) as progress:
        for _ in range(epochs):
            for batch in rng.permutation(len(images))[: batches * batch_size].reshape(batches, -1):
                value = step(model, optimizer, images[batch], labels[batch])
                progress.set_postfix(loss=f"{value:.3f}", refresh=False)
                progress.update()
    model.eval()
    return time.perf_counter() - start


def classify(predict: Callable[[jax.Array], jax.Array], images: np.ndarray) -> np.ndarray:
    batches = (images[start : start + 500] for start in range(0, len(images), 500))
    return np.concatenate([np.argmax(predict(batch), axis=-1) for batch in batches])


def kibibytes(model: nnx.Module) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model))) / 1024


def print_speeds(packed: Callable, float32: Callable, images: np.ndarray) -> None:
    for batch_size in (1, min(256, len(images))):
        ours, theirs = milliseconds([packed, float32], jax.device_put(images[:batch_size]))
        print(
            f"Speed at batch {batch_size}: {ours:.3f} ms packed, {theirs:.3f} ms in float32 "
            f"({theirs / ours:.1f}x)"
        )


def milliseconds(functions: list[Callable], x: jax.Array) -> np.ndarray:
    """Times the functions in turns, so that a busy machine slows them alike."""
    return np.min([[_one_turn(function, x) for function in functions] for _ in range(5)], axis=0)


def _one_turn(function: Callable, x: jax.Array) -> float:
    times = []
    for _ in range(9):  # the median leaves out the first call, which compiles
        start = time.perf_counter()
        function(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))

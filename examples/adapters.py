"""Tunes LoRA adapters around the packed weights of a 3-bit SmolLM2-135M.

They learn the float model's predictions and not the text, so what they gain is what rounding lost.
"""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax
import smollm
from flax import nnx
from tqdm import tqdm

import bnnjax as bnn
from bnnjax.models import Decoder

ADAPTED = ("query", "key", "value", "out", "gate", "up", "down")
RANK, STEPS, LENGTH = 8, 150, 256


def with_adapters(model: Decoder) -> Decoder:
    model, rngs = nnx.clone(model), nnx.Rngs(0)
    for block in model.blocks:
        for name in ADAPTED:
            layer = getattr(block, name)
            sizes = layer.in_features, RANK, layer.out_features
            setattr(block, name, nnx.LoRA(*sizes, base_module=layer, rngs=rngs))
    return model


class Tuner:
    def __init__(self, model: Decoder, steps: int) -> None:
        self._graph, self._adapters, self._rest = nnx.split(model, nnx.LoRAParam, ...)
        self._optimizer = optax.adam(optax.cosine_decay_schedule(2e-4, steps))
        self._moments = self._optimizer.init(self._adapters)

    @functools.partial(jax.jit, static_argnums=0)
    def _updated(
        self, adapters: nnx.State, moments: optax.OptState, rest: nnx.State, *batch: jax.Array
    ) -> tuple[nnx.State, optax.OptState]:
        def loss(adapters: nnx.State, tokens: jax.Array, wanted: jax.Array) -> jax.Array:
            logits = nnx.merge(self._graph, adapters, rest)(tokens)
            return optax.softmax_cross_entropy(logits, jax.nn.softmax(wanted)).mean()

        updates, moments = self._optimizer.update(jax.grad(loss)(adapters, *batch), moments)
        return optax.apply_updates(adapters, updates), moments

    def step(self, tokens: np.ndarray, wanted: jax.Array) -> nnx.State:
        state = self._adapters, self._moments, self._rest
        self._adapters, self._moments = self._updated(*state, tokens, wanted)
        return self._adapters


def main(model: Decoder, seen: np.ndarray, unseen: np.ndarray, steps: int = STEPS) -> None:
    teacher, tests = functools.partial(jax.jit(Decoder.__call__), model), smollm.passages(unseen, 8)
    expected = smollm.perplexity(teacher, tests)

    def compare(name: str, own: Decoder) -> None:
        ratio = smollm.perplexity(bnn.fuse(own), tests) / expected
        print(f"{name}: perplexity is {ratio:.3f} times the float model's {expected:.2f}")

    low = bnn.freeze(bnn.calibrate(bnn.convert(model, bits=3), smollm.passages(seen, 8)))
    compare("Calibrated", low)

    low = with_adapters(low)
    tuner, batches = Tuner(low, steps), smollm.passages(seen, steps, LENGTH)
    for index in tqdm(np.random.default_rng(0).permutation(steps), desc="Tuning", unit="step"):
        adapters = tuner.step(batches[index], teacher(batches[index]))
    nnx.update(low, adapters)
    compare("With adapters", low)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=smollm.OPTICKS, help="any long text file")
    texts = smollm.halves(parser.parse_args().text)
    main(smollm.pretrained(), *texts)

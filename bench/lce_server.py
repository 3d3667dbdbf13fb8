"""Serves QuickNet on Larq Compute Engine, from an environment of its own. See `peers.py`.

Writes the weights and the logits for `image.npy` into the given folder, prints the fastest mode,
and then runs the model once for each line that it reads.
"""

import itertools
import os
import sys
import timeit
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"  # or TensorFlow looks for a cloud metadata server

import larq_zoo
import numpy as np
import tensorflow as tf
from larq_compute_engine import convert_keras_model, testing


def main(folder: Path, threads: int) -> None:
    tf.keras.utils.set_random_seed(0)
    model = larq_zoo.sota.QuickNet(weights=None)
    model.save_weights(folder / "weights.h5")
    flatbuffer = convert_keras_model(tf.keras.Model(model.input, model.layers[-1].input))
    image = np.load(folder / "image.npy")

    engines = {}
    for count, indirect, xnnpack in itertools.product({1, threads}, (False, True), (False, True)):
        mode = {"num_threads": count, "use_indirect_bgemm": indirect, "use_xnnpack": xnnpack}
        engines[str(mode)] = testing.Interpreter(flatbuffer, **mode).interpreter
    times = {
        mode: min(timeit.repeat(lambda engine=engine: engine.predict([image]), number=1, repeat=8))
        for mode, engine in engines.items()
    }
    best = min(times, key=times.__getitem__)
    engine = engines[best]
    engines.clear()  # the others' threads
    np.save(folder / "logits.npy", engine.predict([image])[0])
    print("ready", best, flush=True)
    for _ in sys.stdin:
        engine.predict([image])
        print(flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""Trains a binary CNN as ReActNet was: first binary activations, then binary weights too.

Both stages learn from a float teacher's probabilities, and only the first decays its weights.
"""

import jax
import numpy as np
import training
from digits import DigitNet, read_digits
from flax import nnx

import bnnjax as bnn


def main(epochs: int = 10) -> None:
    images, test_images, labels, test_labels = read_digits()

    def report(name: str, model: nnx.Module) -> None:
        found = training.classify(bnn.fuse(model), test_images)
        print(f"Accuracy {name}: {np.mean(found == test_labels):.1%}")

    teacher = DigitNet(binary=False, rngs=nnx.Rngs(0))
    training.train(teacher, images, labels, epochs, 64, weight_decay=0.01)
    report("of the float teacher", teacher)
    probabilities = np.asarray(jax.nn.softmax(jax.jit(teacher)(images)))

    first = DigitNet(binary_weights=False, rngs=nnx.Rngs(1))
    training.train(first, images, probabilities, epochs, 64, weight_decay=0.01)
    report("with binary activations", first)

    second = DigitNet(rngs=nnx.Rngs(1))
    nnx.update(second, nnx.state(first))
    training.train(second, images, probabilities, epochs, 64)
    report("with binary weights too", second)


if __name__ == "__main__":
    main()

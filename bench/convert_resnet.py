"""A pretrained ResNet-18 at 8 and 4 bits, beside qwix: `python -m bench.convert_resnet`.

There are no labels, so every model is compared with the float one: on photographs that calibration
did not see, and on other crops of those that it did.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

import bnnjax as bnn
from bench import chart, harness

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import photographs
import resnet

BATCH, CROPS = 8, 200
BITS = [8, 4]

Predict = Callable[[jax.Array], jax.Array]


def jitted(model: nnx.Module) -> Predict:
    """With the weights as arguments, as `bnn.fuse` has them."""
    graph, state = nnx.split(model)
    weights, tree = jax.tree.flatten(state)
    call = jax.jit(lambda weights, x: nnx.merge(graph, tree.unflatten(weights))(x))
    return functools.partial(call, weights)


def with_qwix(model: nnx.Module, bits: int, x: np.ndarray) -> nnx.Module:
    model = nnx.clone(model)
    if bits == 4:  # qwix refuses to convolve int8 by int4, so it rounds to int4 and holds int8
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Conv | nnx.Linear):
                w = layer.kernel[...]
                rounded = qwix.quantize(w, jnp.int4, channelwise_axes=[w.ndim - 1])
                layer.kernel[...] = qwix.dequantize(rounded)
    rule = qwix.QuantizationRule(weight_qtype=jnp.int8, act_qtype=jnp.int8)
    return qwix.quantize_model(model, qwix.PtqProvider([rule]), x)


def contenders(model: nnx.Module, bits: int, images: np.ndarray) -> Iterator[tuple[str, Predict]]:
    low, batches = bnn.convert(model, bits=bits), np.split(images, len(images) // BATCH)
    yield "converted", bnn.fuse(low)
    yield "calibrated", bnn.fuse(bnn.calibrate(low, batches))
    if bits == 4:
        low = bnn.convert(model, bits=4, kernel_quantizer=bnn.quant.Uniform(4))
        yield "calibrated, a scale per channel", bnn.fuse(bnn.calibrate(low, batches))
    name = "qwix" if bits == 8 else "qwix, held as int8"
    yield name, jitted(with_qwix(model, bits, images[:1]))


def logits(predict: Predict, images: np.ndarray) -> np.ndarray:
    return np.concatenate([predict(batch) for batch in np.split(images, len(images) // BATCH)])


def agreement(ours: np.ndarray, theirs: np.ndarray) -> list[str]:
    correlation = np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]
    worst = min(np.corrcoef(a, b)[0, 1] for a, b in zip(ours, theirs, strict=True))
    same = np.mean(ours.argmax(-1) == theirs.argmax(-1))
    return [f"{correlation:.4f}", f"{worst:.4f}", f"{same:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=BITS, default=BITS)
    parser.add_argument("--only", choices=["accuracy", "time"], help="by default, both")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{harness.describe_machine()}, qwix {qwix.__version__}\n")
    model, images = resnet.pretrained(), photographs.crops(photographs.TEST, CROPS)
    seen, alike = np.split(photographs.crops(photographs.TRAIN, 64 + CROPS), [64])
    float32 = jitted(model)
    models = {(bits, name): f for bits in options.bits for name, f in contenders(model, bits, seen)}

    if options.only != "time":
        header = ["Bits", "Model", "Correlation", "Worst crop's", "Same top class"]
        for source, crops in (("other photographs", images), ("the same photographs", alike)):
            expected, rows = logits(float32, crops), []
            for (bits, name), predict in models.items():
                rows.append([str(bits), name, *agreement(logits(predict, crops), expected)])
            harness.print_table(
                f"Logits against float32's: {CROPS} crops of {source}", header, rows
            )
    if options.only != "accuracy":
        timed = {"float32": float32} | {f"{b} bits, {name}": f for (b, name), f in models.items()}
        columns, shown = [], {}
        for x in jax.device_put([images[:1], images[:BATCH]]):
            times = harness.race({name: functools.partial(f, x) for name, f in timed.items()}, 15)
            columns.append([f"{1e3 * t:.1f} ({times['float32'] / t:.2f}x)" for t in times.values()])
            for bits, name in models:
                if name.startswith("calibrated"):
                    theirs = min(t for n, t in times.items() if "qwix" in n or n == "float32")
                    label = (
                        f"ResNet-18, {bits} bits{name.removeprefix('calibrated')}, batch {len(x)}"
                    )
                    shown[label] = theirs / times[f"{bits} bits, {name}"]
        if options.bits == BITS:
            chart.draw(shown, "the better of qwix and float32", chart.FOLDER / "converting.svg")
        rows = list(zip(timed, *columns, strict=True))
        harness.print_table(
            "Milliseconds, and speed-up", ["Model", "Batch 1", f"Batch {BATCH}"], rows
        )


if __name__ == "__main__":
    main()

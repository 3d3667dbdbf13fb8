"""Big weights and deep models: `python -m bench.big`. Memory needs Linux."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

import bnnjax as bnn
from bench import harness

SIDES = (16384, 5184)  # the second has a tenth of the weights
LAYERS, WIDTH = 200, 256

_rng = np.random.default_rng(0)


def _signs(side: int) -> np.ndarray:
    return 2 * _rng.integers(2, size=(side, side), dtype=np.int8) - 1


def _layer(side: int) -> bnn.layers.Linear:
    return bnn.layers.Linear(side, side, use_bias=False, rngs=nnx.Rngs(0))


def _frozen(side: int) -> bnn.layers.Linear:
    """With random words, and without ever holding the latent weights."""
    frozen = nnx.eval_shape(lambda: bnn.freeze(_layer(side)))
    words = jax.device_put(_rng.integers(2**32, size=(side // 32, side), dtype="u4"))
    frozen.kernel.set_value(jax.tree.map(lambda _: words, frozen.kernel.get_value()))
    return frozen


def _call(work: str, side: int, path: Path) -> tuple[Callable[[], object], int, int]:
    """The call, the bytes of its input, and those of its data: the larger of input and result."""
    if work == "pack":
        values = _signs(side)
        return functools.partial(bnn.pack, values, axis=-2), values.nbytes, values.nbytes
    if work.startswith("quantize"):
        w = _rng.standard_normal((side, side), np.float32)
        scales = {"scale_axes": -1} if work == "quantize" else {"block_size": 32}
        return functools.partial(bnn.quant.quantize, w, 4, axis=-2, **scales), w.nbytes, w.nbytes
    frozen = _frozen(side)
    size = frozen.kernel.nbytes
    if work == "save":
        return functools.partial(bnn.save, frozen, path), size, size
    bnn.save(frozen, path)
    return functools.partial(bnn.load, path, nnx.eval_shape(lambda: _layer(side))), 0, size


def _memory(work: str, side: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _call(work, 64, Path(folder, "small"))[0]()  # so that JAX's start is not counted
        call, given, data = _call(work, side, Path(folder, "model"))
        return (given + harness.peak_growth(call)) / data


def memory() -> None:
    rows = [
        [work, *(f"{harness.in_new_process(_memory, work, side):.2f}x" for side in SIDES)]
        for work in ("pack", "quantize", "quantize in blocks", "save", "load")
    ]
    header = ["Peak memory over the data", *(f"{side} x {side}" for side in SIDES)]
    harness.print_table("Memory", header, rows)


def _file_rows(side: int, folder: str) -> list[list[str]]:
    frozen, like = _frozen(side), nnx.eval_shape(lambda: _layer(side))
    words = {"kernel": np.asarray(frozen.kernel.codes.words)}
    ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
    races = {
        "save": (
            lambda: safetensors.numpy.save_file(words, theirs),
            lambda: bnn.save(frozen, ours),
        ),
        "load without like": (lambda: safetensors.numpy.load_file(theirs), lambda: bnn.load(ours)),
        "load": (lambda: safetensors.numpy.load_file(theirs), lambda: bnn.load(ours, like)),
    }
    for call in races["save"]:
        call()
    peer_words, loaded = (call() for call in races["load"])
    np.testing.assert_array_equal(loaded.kernel.codes.words, peer_words["kernel"])
    rows = []
    for work, calls in races.items():
        peer, own = harness.race(
            dict(zip(("safetensors", "bnnjax"), calls, strict=True)), 3
        ).values()
        times = (f"{1e3 * seconds:.3g}" for seconds in (peer, own))
        rows.append([f"{work}, {side} x {side}", *times, f"{own / peer:.2g}x"])
    return rows


def files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for side in SIDES for row in _file_rows(side, folder)]
    harness.print_table("Files", ["Work", "safetensors, ms", "bnnjax, ms", "Ratio"], rows)


def _deep_model(layers: int) -> nnx.Module:
    rngs, blocks = nnx.Rngs(0), []
    for _ in range(layers):
        norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        for variable in (norm.mean, norm.scale, norm.bias):
            variable.set_value(jax.device_put(_rng.standard_normal(WIDTH, np.float32)))
        blocks += [bnn.layers.Linear(WIDTH, WIDTH, rngs=rngs), norm]
    return bnn.freeze(nnx.Sequential(*blocks))


def _first_call(function: Callable[..., jax.Array], batch: int) -> tuple[float, np.ndarray]:
    x = np.random.default_rng(batch).standard_normal((batch, WIDTH), np.float32)
    start = time.perf_counter()
    result = np.asarray(function(x))
    return time.perf_counter() - start, result


def fusing() -> None:
    rows = []
    for layers in (LAYERS, LAYERS // 10):
        frozen = _deep_model(layers)
        jax.clear_caches()
        jitted, start = jax.jit(frozen), time.perf_counter()
        fused, setup = bnn.fuse(frozen), time.perf_counter() - start
        for label, batch, extra in (("first call", 8, setup), ("another batch size", 3, 0)):
            (peer, expected), (own, result) = _first_call(jitted, batch), _first_call(fused, batch)
            np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)
            times = (f"{seconds:.2g}" for seconds in (peer, own + extra))
            rows.append([f"{layers} layers, {label}", *times, f"{(own + extra) / peer:.2g}x"])
    harness.print_table("Compiling", ["Work", "jit(frozen), s", "fuse, s", "Ratio"], rows)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"{harness.describe_machine()}\n")
    memory()
    files()
    fusing()


if __name__ == "__main__":
    main()

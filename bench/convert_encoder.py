"""all-MiniLM-L6-v2 at 8 and 4 bits, beside ONNX Runtime's int8: `python -m bench.convert_encoder`.

The first half of a text calibrates, and the second measures. ONNX Runtime runs the quantized
export in Xenova/all-MiniLM-L6-v2.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import safetensors.flax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bnnjax as bnn
from bench import harness, peers

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import minilm
import smollm

PEER, SHAPES = "ONNX Runtime, int8", [(1, 32), (16, 128)]
Embed = Callable[[np.ndarray, np.ndarray], np.ndarray]


def apply(weights: dict[str, jax.Array], tokens: jax.Array, is_text: jax.Array) -> jax.Array:
    return minilm.encode(weights, 6, 12, tokens, is_text)


def onnx_runtime() -> Embed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = peers.THREADS
    # Or its threads would go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def embed(tokens: np.ndarray, is_text: np.ndarray) -> np.ndarray:
        given = {"input_ids": tokens, "attention_mask": is_text, "token_type_ids": 0 * tokens}
        total = session.run(None, {name: np.int64(x) for name, x in given.items()})[0].sum(1)
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return embed


def batch(tokens: np.ndarray, rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Passages between BERT's first and last token, and their mask."""
    x = np.concatenate(smollm.passages(tokens, rows, length))
    x[:, 0], x[:, -1] = 101, 102
    return x, np.ones(x.shape, bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=smollm.OPTICKS, help="any long text file")
    text = smollm.read(parser.parse_args().text)
    jax.config.update("jax_platforms", "cpu")
    folder = minilm.pretrained()
    weights = safetensors.flax.load_file(folder / "model.safetensors")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    seen, unseen = np.array_split(np.int32(tokenizer.encode(text).ids), 2)
    batches = [batch(part, 8, 128) for part in np.array_split(seen, 16)]

    models = {"float32": functools.partial(jax.jit(apply), weights), PEER: onnx_runtime()}
    for bits in (8, 4):
        low = bnn.convert(apply, weights, bits=bits, example=batches[0])
        models[f"{bits} bits"] = bnn.fuse(bnn.calibrate(low, batches))

    columns = []
    for rows, length in SHAPES:
        many = batch(unseen, 64, length)
        embeddings = [np.asarray(embed(*many)) for embed in models.values()]
        columns.append([f"{(own * embeddings[0]).sum(-1).mean():.4f}" for own in embeddings])
        x = batch(unseen, rows, length)
        times = harness.race({name: functools.partial(f, *x) for name, f in models.items()}, 10)
        columns.append([f"{1e3 * t:.2f} ({times[PEER] / t:.2f}x)" for t in times.values()])
    print(f"{harness.describe_machine()}, onnxruntime {onnxruntime.__version__}\n")
    header = [name for shape in SHAPES for name in (f"Cosine, {shape[1]} tokens", f"ms, {shape}")]
    table = list(zip(models, *columns, strict=True))
    harness.print_table(
        "Against float32's embeddings, and the peer's time", ["Model", *header], table
    )


if __name__ == "__main__":
    main()

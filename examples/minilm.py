"""all-MiniLM-L6-v2 in plain JAX: a BERT encoder whose tokens' mean stands for the sentence.

The model is by the Sentence Transformers project (Reimers and Gurevych, 2019), and a download of
91 MB from the Hugging Face Hub.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

BATCH, LONGEST = 64, 256  # sentences, and the tokens read of each


def pretrained() -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))


@functools.partial(jax.jit, static_argnums=(1, 2))
def encode(
    weights: dict[str, jax.Array], layers: int, heads: int, tokens: jax.Array, is_text: jax.Array
) -> jax.Array:
    """Unit vectors [batch, width], from tokens [batch, length]."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][None, None]

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale, bias = (weights[f"{name}.LayerNorm.{p}"][None, None] for p in ("weight", "bias"))
        return jax.nn.standardize(x, epsilon=1e-12) * scale + bias

    rows = {"word": tokens, "position": jnp.arange(tokens.shape[1])[None], "token_type": 0 * tokens}
    x = norm("embeddings", sum(weights[f"embeddings.{n}_embeddings.weight"][rows[n]] for n in rows))
    for layer in (f"encoder.layer.{i}" for i in range(layers)):
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*tokens.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(q, k, v, mask=is_text[:, None, None]).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", y))
        y = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", y))
    total = (x * is_text[..., None]).sum(1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def embed(folder: Path, sentences: list[str]) -> np.ndarray:
    config = json.loads((folder / "config.json").read_text())
    weights = safetensors.flax.load_file(folder / "model.safetensors")
    run = functools.partial(
        encode, weights, config["num_hidden_layers"], config["num_attention_heads"]
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(LONGEST)
    tokenizer.enable_padding(pad_to_multiple_of=16)  # few lengths, and so few programs to compile

    embeddings = np.empty((len(sentences), config["hidden_size"]), np.float32)
    by_length = np.argsort([len(sentence) for sentence in sentences])
    for start in tqdm(range(0, len(sentences), BATCH), desc="Embedding", unit="batch"):
        batch = np.resize(by_length[start : start + BATCH], BATCH)  # the last one repeats itself
        encoded = tokenizer.encode_batch([sentences[i] for i in batch])
        tokens, is_text = np.swapaxes([(e.ids, e.attention_mask) for e in encoded], 0, 1)
        embeddings[batch] = run(tokens, is_text > 0)
    return embeddings

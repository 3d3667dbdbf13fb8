"""SmolLM2-135M-Instruct, and its perplexity on a text.

The model is by Hugging Face (Allal et al., 2025), and a download of 270 MB from their Hub. The
default text is Newton's Opticks, which is in the public domain. Debian's golang-src installs it.
"""

import re
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import bnnjax as bnn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTICKS = Path("/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt")


def pretrained() -> bnn.models.Decoder:
    files = ["config.json", "model.safetensors"]
    return bnn.compat.huggingface.load(snapshot_download(MODEL, allow_patterns=files))


def read(path: Path) -> str:
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Pass --text, or install Debian's golang-src.")
    return re.sub(r"(?<!\n)\n(?!\n)", " ", path.read_text("utf-8", "replace"))  # unwraps lines


def halves(path: Path) -> list[np.ndarray]:
    """The tokens of a text: one half to learn from, and one to measure on."""
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(read(path), verbose=False)
    return np.array_split(np.int32(tokens), 2)


def passages(tokens: np.ndarray, count: int, length: int = 512) -> list[np.ndarray]:
    """Batches of one passage, each from the middle of an equal part of the text."""
    if len(tokens) < count * length:
        raise SystemExit(f"Each half of the text needs {count * length} tokens, got {len(tokens)}.")
    return [p[None, (len(p) - length) // 2 :][:, :length] for p in np.array_split(tokens, count)]


def perplexity(predict: Callable[[np.ndarray], jax.Array], batches: list[np.ndarray]) -> float:
    loss = jax.jit(optax.softmax_cross_entropy_with_integer_labels)
    losses = [np.asarray(loss(predict(tokens)[:, :-1], tokens[:, 1:])) for tokens in batches]
    return float(np.exp(np.mean(losses)))

"""What rounding costs a language model: `python -m bench.convert_llm`. Memory needs Linux.

Converts the matrices in the blocks of SmolLM2-135M-Instruct (270 MB from the Hugging Face Hub). The
first half of a text calibrates, and the second measures. The default text is Newton's Opticks,
which is in the public domain, and which Debian's package golang-src installs.
"""

import argparse
import functools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.flax
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bnnjax as bnn
from bench import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTICKS = Path("/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt")
LENGTH = 512  # tokens in a passage
TARGETS = {4: "1.05", 3: "1.30"}

Config = dict[str, Any]


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary position embedding of [batch, tokens, heads, features]."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * theta ** (-np.arange(half) / half)
    cos, sin, a, b = np.cos(angles), np.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.head_size, self.theta = width // config["num_attention_heads"], config["rope_theta"]
        shared = config["num_key_value_heads"] * self.head_size
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, shared), linear(width, shared)
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.input_layernorm(x)
        q, k, v = (
            project(y).reshape(*x.shape[:2], -1, self.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, self.theta), rotate(k, self.theta)
        x += self.o_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        y = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(y)) * self.up_proj(y))


class Llama(nnx.Module):
    """Plain Flax, with the checkpoint's names and a head tied to the embedding."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config["num_hidden_layers"]))
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x)
        return self.embed_tokens.attend(self.norm(x))


def pretrained() -> Llama:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tensors = safetensors.flax.load_file(hf_hub_download(MODEL, "model.safetensors"))
    tensors = {re.sub(r"model\.|self_attn\.|mlp\.|\.weight", "", k): v for k, v in tensors.items()}
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    for (*path, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        tensor = tensors.pop(".".join(map(str, path))).astype(np.float32)
        variable.set_value(tensor.T if leaf == "kernel" else tensor)
    return model


def tokenize(path: Path) -> np.ndarray:
    text = re.sub(r"(?<!\n)\n(?!\n)", " ", path.read_text("utf-8", "replace"))  # unwraps lines
    return np.int32(Tokenizer.from_pretrained(MODEL).compile().encode(text).ids)


def passages(tokens: np.ndarray, count: int) -> list[np.ndarray]:
    """Batches of one passage, each from the middle of an equal part of the text."""
    if len(tokens) < count * LENGTH:
        raise SystemExit(f"Each half of the text needs {count * LENGTH} tokens, got {len(tokens)}.")
    return [p[None, (len(p) - LENGTH) // 2 :][:, :LENGTH] for p in np.array_split(tokens, count)]


def perplexity(predict: Callable[[np.ndarray], jax.Array], batches: list[np.ndarray]) -> float:
    loss = jax.jit(optax.softmax_cross_entropy_with_integer_labels)
    losses = [np.asarray(loss(predict(tokens)[:, :-1], tokens[:, 1:])) for tokens in batches]
    return float(np.exp(np.mean(losses)))


def to_low_bit(model: Llama, bits: int) -> Llama:
    quantizer = bnn.quant.Uniform(bits, block_size=32, calibration="minmax")
    return bnn.convert(model, kernel_quantizer=quantizer, where=lambda path, _: path[0] == "layers")


def calibrate(model: Llama, batches: list[np.ndarray]) -> tuple[Llama, float, int]:
    """The calibrated model, the seconds it took, and the most bytes it added to the process."""
    results = []

    def run() -> nnx.State:
        results.append(bnn.calibrate(model, batches))
        return nnx.state(results[0])

    start = time.perf_counter()
    growth = harness.peak_growth(run)
    return results[0], time.perf_counter() - start, growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=OPTICKS, help="any text file")
    parser.add_argument("--bits", type=int, nargs="+", choices=range(1, 9), default=[4, 3])
    parser.add_argument("--only", choices=["accuracy", "time"], help="by default, both")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no {options.text}. Pass --text, or install Debian's golang-src.")
    jax.config.update("jax_platforms", "cpu")
    seen, unseen = (passages(half, 8) for half in np.array_split(tokenize(options.text), 2))
    model = pretrained()
    print(f"{harness.describe_machine()}. {8 * LENGTH} tokens calibrate, and as many measure.\n")

    accuracy, cost = [], []
    if options.only != "time":
        expected = perplexity(functools.partial(nnx.jit(Llama.__call__), model), unseen)
    for bits in options.bits:
        low = to_low_bit(model, bits)
        calibrated, seconds, growth = calibrate(low, seen)
        cost.append([str(bits), f"{seconds:.0f}", "300", f"{growth / 2**20:.0f}"])
        if options.only != "time":
            ratios = (perplexity(bnn.fuse(m), unseen) / expected for m in (low, calibrated))
            accuracy.append([str(bits), *(f"{r:.3f}" for r in ratios), TARGETS.get(bits, "")])
    if options.only != "time":
        title = f"Perplexity on {options.text.name}, as a multiple of float32's {expected:.2f}"
        harness.print_table(title, ["Bits", "Converted", "Calibrated", "Target"], accuracy)
    if options.only != "accuracy":
        harness.print_table("Calibration", ["Bits", "Seconds", "Target", "Peak growth, MiB"], cost)


if __name__ == "__main__":
    main()

"""Streams a language model's answer: `python examples/generate.py [MODEL] [PROMPT]`.

MODEL is a name on the Hugging Face Hub, a folder or a GGUF file. A float model's blocks are
converted to 4 bits first. By default it is SmolLM2-135M-Instruct, a download of 270 MB.
"""

import argparse
import os
import time
from pathlib import Path

import gguf
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TextStreamer, TokenizersBackend
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

import bnnjax as bnn
from bnnjax.quant import Uniform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"


def tokenizer_in(path: Path) -> PreTrainedTokenizerBase:
    """`AutoTokenizer` can read a GGUF file too, but only with PyTorch installed."""
    fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    own = {name.removeprefix("tokenizer."): value for name, value in fields.items()}
    if "ggml.tokens" not in own:
        raise ValueError(f"{path} holds no tokenizer, so it cannot read a prompt.")
    settings, options = (
        {new: own[old] for old, new in GGUF_TOKENIZER_MAPPING[part].items() if old in own}
        for part in ("tokenizer", "tokenizer_config")
    )
    options.setdefault("add_bos_token", settings["tokenizer_type"] == "llama")
    for name in ("bos_token", "eos_token"):
        if f"{name}_id" in settings:
            options[name] = settings["tokens"][settings[f"{name}_id"]]
    backend, _ = convert_gguf_tokenizer(fields["general.architecture"], settings)
    return TokenizersBackend(tokenizer_object=backend, **options)


def load(name: str) -> tuple[bnn.models.Decoder, PreTrainedTokenizerBase]:
    path = Path(os.path.expanduser(name))
    if path.suffix == ".gguf" or path.is_file():
        return bnn.compat.gguf.load(path), tokenizer_in(path)
    if not path.is_dir():
        path = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    model = bnn.compat.huggingface.load(path)
    return model, AutoTokenizer.from_pretrained(path, trust_remote_code=False)


def packed(model: bnn.models.Decoder) -> bnn.models.Decoder:
    """Packs what is still in float. The table and the head suffer most, so they get 8 bits."""
    inputs, floats = Uniform(8, block_size=32), (nnx.Linear, nnx.Embed)
    in_blocks = Uniform(4, block_size=32, calibration="minmax")
    for quantizer, where in (
        (in_blocks, lambda path, layer: type(layer) in floats and path[0] == "blocks"),
        (Uniform(8), lambda _, layer: type(layer) in floats),
    ):
        if any(where(*found) for found in nnx.iter_modules(model)):
            model = bnn.convert(
                model, kernel_quantizer=quantizer, input_quantizer=inputs, where=where
            )
    return bnn.freeze(model)


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def main(name: str, prompt: str, steps: int, temperature: float, seed: int) -> None:
    model, tokenizer = load(name)
    model, tokens = packed(model), encode(tokenizer, prompt)
    streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), []

    def show(token: np.ndarray) -> None:
        times.append(time.perf_counter())
        streamer.put(token[None])

    start, ends = time.perf_counter(), model.config.end_tokens
    model.generate(tokens, steps, temperature, top_p=0.9, key=seed, end_token=ends, on_token=show)
    streamer.end()
    if times:
        print(f"\nThe first token took {times[0] - start:.1f} s, compiling included.")
    if more := len(times[1:]):
        print(f"{more} more came at {more / (times[-1] - times[0]):.1f} tokens per second.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="MODEL", nargs="?", default=MODEL)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", default=PROMPT)
    parser.add_argument("--steps", type=int, default=200, help="the most tokens to write")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None

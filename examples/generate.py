"""Streams a language model's answer: `python examples/generate.py [MODEL] [PROMPT]`.

MODEL is a name on the Hugging Face Hub, a folder or a GGUF file. A float model's blocks are
converted to 4 bits first. By default it is SmolLM2-135M-Instruct, a download of 270 MB.
With --chat, each line that you then type is another turn.
"""

import argparse
import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from chat import Encoder, Message, explaining, tokenizer_in
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase, TextStreamer

import bnnjax as bnn
from bnnjax.quant import Uniform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"


def load(name: str) -> tuple[bnn.models.Decoder, PreTrainedTokenizerBase]:
    path = Path(os.path.expanduser(name))
    if path.suffix == ".gguf" or path.is_file():
        return bnn.compat.gguf.load(path), tokenizer_in(path)
    if not path.is_dir():
        path = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    return bnn.compat.huggingface.load(path), tokenizer_in(Path(path))


def packed(model: bnn.models.Decoder) -> bnn.models.Decoder:
    """Packs what is still in float. The table and the head suffer most, so they get 8 bits."""
    inputs, floats = Uniform(8, block_size=32), (nnx.Linear, nnx.Embed)
    if not any(type(layer) in floats for _, layer in nnx.iter_modules(model)):
        return model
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


def turns(prompt: str | None, chat: bool) -> Iterator[str]:
    if prompt is not None or not chat:
        yield PROMPT if prompt is None else prompt
    with contextlib.suppress(EOFError):
        while chat:
            if line := input("\n> "):
                yield line


def main(
    name: str, prompt: str | None, steps: int, temperature: float, seed: int, chat: bool = False
) -> None:
    model, tokenizer = load(name)
    with explaining(f"Cannot use the tokenizer of {name}"):
        encode = Encoder(tokenizer)
    model, streamer = packed(model), TextStreamer(tokenizer, skip_special_tokens=True)
    cache, messages, written, times = model.cache(), list[Message](), list[int](), list[float]()

    def show(token: np.ndarray) -> None:
        times.append(time.perf_counter())
        if token not in model.config.end_tokens:
            written.append(int(token))
            streamer.put(token[None])

    for turn, text in enumerate(turns(prompt, chat)):
        messages.append({"role": "user", "content": text})
        tokens, start = encode(messages), time.perf_counter()
        if (room := min(steps, (context := model.config.context or math.inf) - len(tokens))) < 0:
            raise ValueError(
                f"The conversation has {len(tokens)} tokens, and the model takes {context}."
            )
        options = {"top_p": 0.9, "key": seed + turn, "on_token": show, "cache": cache}
        model.generate(tokens, room, temperature, **options)
        streamer.end()
        answer = tokenizer.decode(written, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        if times:
            print(f"\nThe first token took {times[0] - start:.1f} s.")
        if more := len(times[1:]):
            print(f"{more} more came at {more / (times[-1] - times[0]):.1f} tokens per second.")
        del written[:], times[:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="MODEL", nargs="?", default=MODEL)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?")
    parser.add_argument("--chat", action="store_true", help="go on with the lines that are typed")
    parser.add_argument("--steps", type=int, default=200, help="the most tokens to write")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    try:
        main(**vars(parser.parse_args()))
    except (FloatingPointError, OSError, ValueError) as error:
        raise SystemExit(error) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None

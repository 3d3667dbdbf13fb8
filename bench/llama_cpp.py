"""llama.cpp as a rival, and as the maker of the files that both sides run."""

import ctypes
import subprocess
from pathlib import Path

import gguf
import numpy as np

from bench import peers

HEADS, KV_HEADS, HEAD_SIZE = 16, 8, 128


def write_random_model(
    path: Path, layers: int, width: int = 1024, vocabulary: int = 151_936
) -> None:
    """A tied `qwen3` in float16, with Qwen3-0.6B's shapes; or at a width of 2048, Qwen3-1.7B's."""
    file, rng = gguf.GGUFWriter(path, "qwen3", use_temp_file=True), np.random.default_rng(0)
    sizes = {
        "vocab_size": vocabulary,
        "context_length": 4096,
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
    }
    for name, size in sizes.items():
        file.add_uint32(f"qwen3.{name}", size)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("no_vocab")

    joined, shared = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    block = {"attn_norm": (width,), "attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
    block |= {"attn_q": (joined, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    block |= {"attn_output": (width, joined), "ffn_norm": (width,), "ffn_down": (width, 3 * width)}
    block |= {"ffn_gate": (3 * width, width), "ffn_up": (3 * width, width)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (vocabulary, width), "output_norm": (width,)}
    for name, shape in shapes.items():
        x = rng.standard_normal(shape, np.float32)
        file.add_tensor(
            f"{name}.weight", np.float16(x / shape[1] ** 0.5) if shape[1:] else 1 + x / 4
        )
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


class LlamaCpp:
    """A source tree, with `llama-quantize` and its libraries built in the folder `build`."""

    def __init__(self, source: Path) -> None:
        self._programs = source.resolve() / "build/bin"
        if not (self._programs / "llama-quantize").is_file():
            raise SystemExit(
                f"There is no llama-quantize in {self._programs}. Build it there first."
            )
        options = "-w", f"-I{source}/include", f"-I{source}/ggml/include"
        linked = f"-L{self._programs}", f"-Wl,-rpath,{self._programs}", "-lllama"
        self.library = peers.built("llama_session.cc", *options, *linked)
        self.library.open_session.restype = ctypes.c_void_p
        self.library.run_tokens.restype = ctypes.c_bool

    def quantized(self, source: Path, kind: str) -> Path:
        """With llama.cpp's own mix of types. Published Q1_0 files have that type alone."""
        path, pure = source.with_name(f"{kind}.gguf"), ["--pure"] * (kind == "Q1_0")
        command = [self._programs / "llama-quantize", *pure, source, path, kind]
        subprocess.run(command, check=True, capture_output=True)
        return path


class Session:
    """A model in llama.cpp, and its cache."""

    def __init__(self, rival: LlamaCpp, path: Path, slots: int, flash_attention: bool) -> None:
        self._library, self._path = rival.library, path
        context = rival.library.open_session(bytes(path), peers.THREADS, slots, flash_attention)
        if not context:
            raise SystemExit(f"llama.cpp cannot open {path}.")
        self._context = ctypes.c_void_p(context)

    def run(self, tokens: np.ndarray, at_once: int, kept: int = 0) -> None:
        """Adds tokens to the first `kept` that the cache has."""
        own = np.int32(tokens)
        if not self._library.run_tokens(self._context, kept, own.ctypes, len(own), at_once):
            raise SystemExit(f"llama.cpp cannot run {self._path}.")

    def logits(self, vocabulary: int) -> np.ndarray:
        logits = np.empty(vocabulary, np.float32)
        self._library.last_logits(self._context, logits.ctypes, vocabulary)
        return logits

    def close(self) -> None:
        self._library.close_session(self._context)

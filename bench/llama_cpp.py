"""llama.cpp as a rival, and as the maker of the files that both sides run."""

import ctypes
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np

from bench import peers

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 2048, 6144, 16, 8, 128, 32000


def write_random_model(path: Path, layers: int) -> None:
    """A tied `qwen3` in float16, whose blocks have the shapes of Qwen3-1.7B's."""
    file, rng = gguf.GGUFWriter(path, "qwen3", use_temp_file=True), np.random.default_rng(0)
    sizes = {
        "vocab_size": VOCABULARY,
        "context_length": 4096,
        "block_count": layers,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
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
    block = {"attn_norm": (WIDTH,), "attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
    block |= {"attn_q": (joined, WIDTH), "attn_k": (shared, WIDTH), "attn_v": (shared, WIDTH)}
    block |= {"attn_output": (WIDTH, joined), "ffn_norm": (WIDTH,), "ffn_down": (WIDTH, HIDDEN)}
    block |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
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
    """A source tree, with `llama-bench` and `llama-quantize` built in its folder `build`."""

    def __init__(self, source: Path) -> None:
        self.programs = source.resolve() / "build/bin"
        if not (self.programs / "llama-bench").is_file():
            raise SystemExit(f"There is no llama-bench in {self.programs}. Build it there first.")
        options = "-w", f"-I{source}/include", f"-I{source}/ggml/include"
        library = f"-L{self.programs}", f"-Wl,-rpath,{self.programs}", "-lllama"
        self._last_logits = peers.built("llama_logits.cc", *options, *library).last_logits
        self._last_logits.restype = ctypes.c_bool

    def _run(self, program: str, *arguments: object) -> str:
        command = [self.programs / program, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def quantized(self, source: Path, kind: str) -> Path:
        path = source.with_name(f"{kind}.gguf")
        self._run("llama-quantize", "--pure", source, path, kind)
        return path

    def logits(self, path: Path, prompt: np.ndarray, vocabulary: int) -> np.ndarray:
        tokens, logits = np.int32(prompt), np.empty(vocabulary, np.float32)
        if not self._last_logits(bytes(path), tokens.ctypes, len(tokens), logits.ctypes):
            raise SystemExit(f"llama.cpp cannot run {path}.")
        return logits

    def tokens_per_second(self, path: Path, prompt: int, steps: int, depth: int = 0) -> float:
        """The best of three, with flash attention or without."""
        work = "-p", prompt, "-n", steps, "-d", depth, "-fa", "0,1", "-r", 3
        report = self._run("llama-bench", "-m", path, "-t", peers.THREADS, *work, "-o", "json")
        return max(max(run["samples_ts"]) for run in json.loads(report))

"""What the settings and the tensors of a GGUF file mean."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax.arrays import QuantizedArray
from bnnjax.compat import _checkpoint, _planes, _rotary
from bnnjax.compat._checkpoint import Settings
from bnnjax.compat.gguf import _container
from bnnjax.compat.gguf._layouts import FLOATS, LAYOUTS
from bnnjax.layers._nnx import frozen_layer
from bnnjax.models import DecoderConfig

# These leave the model as `Decoder` has it.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
    **{f"rope.scaling.yarn_{name}": turns for name, turns in _rotary.YARN_TURNS.items()},
}
_WITHOUT_EFFECT = (
    "context_length",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
)
_END_TOKENS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
_FEWEST_PER_SCALE = 32  # activations: smaller blocks gain nothing


class GgufFile(_checkpoint.Checkpoint):
    names = {  # noqa: RUF012
        "embed": "token_embd",
        "norm": "output_norm",
        "head": "output",
        "blocks": "blk",
        "attention_norm": "attn_norm",
        "query": "attn_q",
        "query_norm": "attn_q_norm",
        "key": "attn_k",
        "key_norm": "attn_k_norm",
        "value": "attn_v",
        "out_norm": "attn_sub_norm",
        "out": "attn_output",
        "feed_forward_norm": "ffn_norm",
        "gate": "ffn_gate",
        "up": "ffn_up",
        "down_norm": "ffn_sub_norm",
        "down": "ffn_down",
    }

    def __init__(self, path: Path, activation_bits: int | None) -> None:
        self._header, self._activation_bits = _container.Header(path), activation_bits
        self.unread = {name: tensor.shape for name, tensor in self._header.tensors.items()}
        self.config = self._config()

    def _config(self) -> DecoderConfig:
        values = self._header.values
        general = Settings(values("general.architecture", "general.type", "split.count", "prism."))
        self._architecture = general.choice("general.architecture", _checkpoint.ARCHITECTURES)
        general.finish({"general.type": ("model",), "split.count": (0, 1)})

        own = Settings(values(f"{self._architecture}."), f"{self._architecture}.")
        width, heads = own.size("embedding_length"), own.size("attention.head_count")
        head_size = own.head_size("attention.key_length", width // heads)
        config = DecoderConfig(
            vocabulary=own.size("vocab_size", self.shape("token_embd.weight")[0]),
            width=width,
            hidden=own.size("feed_forward_length"),
            layers=own.size("block_count"),
            heads=heads,
            kv_heads=own.size("attention.head_count_kv", heads),
            head_size=head_size,
            tied="output.weight" not in self.unread,
            head_norms=self._architecture == "qwen3",
            output_norms=self._architecture == "bitnet",
            epsilon=own.number("attention.layer_norm_rms_epsilon"),
            **self._rope(own, head_size),
            end_tokens=tuple(dict.fromkeys(values(*_END_TOKENS).values())),
        )
        whole_heads = dict.fromkeys(
            ["attention.value_length", "rope.dimension_count"], (head_size,)
        )
        own.finish(_NEUTRAL | whole_heads, _WITHOUT_EFFECT)
        return config

    def _rope(self, own: Settings, head_size: int) -> dict[str, Any]:
        base = own.number("rope.freq_base", 1e4)
        scaling: dict[str, Any] = {}
        if own.choice("rope.scaling.type", ("none", "linear", "yarn"), "none") == "yarn":
            names = "rope.scaling.original_context_length", "rope.scaling.factor"
            scaling = _rotary.yarn(base, head_size, *own.numbers_for("yarn", *names))
        elif self._architecture == "llama" and "rope_freqs.weight" in self.unread:
            scaling["rope_divisors"] = self.floats("rope_freqs.weight", (head_size // 2,)).tolist()
        return {"rope_base": base, **scaling}

    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.take(name, shape)
        if (kind := self._header.tensors[name].kind) not in FLOATS:
            raise ValueError(f"{name} must have a float type, got {kind}.")
        rows = self._header.rows(name, 0, shape[0] if shape[1:] else 1)
        return _checkpoint.finite(rows.view(jnp.dtype(FLOATS[kind])).reshape(shape), name)

    def embed(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        table = self._matrix(f"{name}.weight", shape, np.arange(shape[0]))
        if isinstance(table, QuantizedArray):
            return frozen_layer(layers.Embed, table, *shape, **self._quantizers(table))
        return _checkpoint.float_embed(table)

    def linear(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        order = np.arange(shape[0])
        if self._architecture == "llama" and name.endswith((".attn_q", ".attn_k")):
            # These files rotate neighbouring features, and `Decoder` the halves of a head.
            order = order.reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).reshape(-1)
        kernel, bias = self._matrix(f"{name}.weight", shape, order), None
        if f"{name}.bias" in self.unread:
            bias = self.floats(f"{name}.bias", shape[:1])[order]
        if not isinstance(kernel, QuantizedArray):
            return _checkpoint.float_linear(kernel, bias)
        settings = self._quantizers(kernel) | _checkpoint.bias_settings(bias)
        return frozen_layer(layers.Linear, kernel, *kernel.shape, **settings)

    def _matrix(
        self, name: str, shape: tuple[int, int], order: np.ndarray
    ) -> QuantizedArray | np.ndarray:
        """The file's floats, or else a kernel. Output `i` is the file's row `order[i]`."""
        factor = None
        if (scale_name := name.replace(".weight", ".scale")) in self.unread:
            factor = self.floats(scale_name, (1,)).astype(np.float32)
        self.shape(name)
        if (layout := LAYOUTS.get(self._header.tensors[name].kind)) is None:
            weights = self.floats(name, shape)[order]
            with np.errstate(over="ignore"):
                return weights if factor is None else _checkpoint.finite(weights * factor, name)
        self.take(name, shape)

        def read(outputs: slice) -> _planes.Rows:
            rows = order[outputs]
            first = int(rows.min())
            data = self._header.rows(name, first, int(rows.max()) + 1 - first)
            records = data[rows - first].reshape(-1, layout.record_bytes)
            with np.errstate(invalid="ignore"):
                parts = [part(records) for part in (layout.scales, layout.offsets) if part]
            parts = parts if factor is None else [part * factor for part in parts]
            if not all(np.isfinite(part).all() for part in parts):
                raise ValueError(f"it is damaged: {name} has scales that are not finite.")
            return _planes.Rows(
                *(x.reshape(len(rows), -1) for x in (layout.codes(records), *parts))
            )

        return _planes.kernel_of(read, shape, layout.code, layout.block_size)

    def _quantizers(self, kernel: QuantizedArray) -> dict[str, Any]:
        """The input gets the kernel's blocks, so that it adds no runs to the sum."""
        size, bits = kernel.block_size or 0, self._activation_bits
        inputs = None if bits is None else quant.Uniform(bits, max(size, _FEWEST_PER_SCALE))
        codes: Any = kernel.codes
        calibration: Any = "minmax" if codes.encoding == "unsigned" else None
        own = quant.Uniform(codes.bits, size, calibration)
        return {"input_quantizer": inputs, "kernel_quantizer": own}

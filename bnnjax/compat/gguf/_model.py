"""What the settings and the tensors of a GGUF file mean."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax._core._tiles import Columns
from bnnjax.compat import _checkpoint, _planes, _rotary
from bnnjax.compat._checkpoint import Settings
from bnnjax.compat.gguf import _end_tokens, _parts
from bnnjax.compat.gguf._layouts import FLOATS, LAYOUTS
from bnnjax.deploy._walk import cloned
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._embedding import table_arrangement
from bnnjax.layers._nnx import frozen_layer
from bnnjax.layers._packed_kernel import Format, PackedKernel
from bnnjax.models import DecoderConfig
from bnnjax.models._decoder._config import positive

# Settings, and the values at which they change nothing.
_NEUTRAL: dict[str, Any] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "rope.scaling.yarn_truncate": (True,),
}
# llama.cpp reads YaRN's own settings only for architectures that are not known here.
_WITHOUT_EFFECT = (
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    *(f"rope.scaling.yarn_{name}" for name in ("attn_factor", "beta_fast", "beta_slow")),
)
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
        self._header, self._files = _parts.opened(path)
        self._tensors = {name: file.tensors[name] for name, file in self._files.items()}
        self._activation_bits = activation_bits
        self.unread = {name: tensor.shape for name, tensor in self._tensors.items()}
        self._layers: dict[tuple[Format, bool], layers.Linear] = {}
        self.config = self._config()

    def _config(self) -> DecoderConfig:
        values = self._header.values
        general = Settings(values("general.architecture", "general.type", "prism."))
        self._architecture = general.choice("general.architecture", _checkpoint.ARCHITECTURES)
        general.finish({"general.type": ("model",)})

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
            **self._positions(own, head_size),
            end_tokens=_end_tokens.of(self._header),
        )
        whole_heads = dict.fromkeys(
            ["attention.value_length", "rope.dimension_count"], (head_size,)
        )
        own.finish(_NEUTRAL | whole_heads, _WITHOUT_EFFECT)
        return config

    def _positions(self, own: Settings, head_size: int) -> dict[str, Any]:
        context = own.size("context_length") if own.has("context_length") else None
        rotary = _rotary.Rotary(own.number("rope.freq_base", 1e4), head_size, context)
        if self._architecture == "llama" and "rope_freqs.weight" in self.unread:
            rotary.divide(self.floats("rope_freqs.weight", (head_size // 2,)))
        kind = own.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
        factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 0))
        factor = positive(factor or 1, "rope.scaling.factor")
        if kind == "yarn":
            rotary.yarn(own.number("rope.scaling.original_context_length", context), factor)
        elif kind == "linear":
            rotary.linear(factor)
        rotary.gain *= own.number("rope.scaling.attn_factor", 1)
        return rotary.fields()

    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.take(name, shape)
        if (kind := self._tensors[name].kind) not in FLOATS:
            raise ValueError(f"{name} must have a float type, got {kind}.")
        rows = self._files[name].rows(name, 0, shape[0] if shape[1:] else 1)
        return _checkpoint.finite(rows.view(jnp.dtype(FLOATS[kind])).reshape(shape), name)

    def embed(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        table = self._matrix(f"{name}.weight", table_arrangement(*shape), np.arange(shape[0]))
        if isinstance(table, PackedKernel):
            return frozen_layer(layers.Embed, table, *shape, **self._quantizers(table))
        return _checkpoint.float_embed(table)

    def linear(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        order = np.arange(shape[0])
        if self._architecture == "llama" and name.endswith((".attn_q", ".attn_k")):
            # These files rotate neighbouring features, and `Decoder` the halves of a head.
            order = order.reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).reshape(-1)
        kernel, bias = self._matrix(f"{name}.weight", Arrangement.plain(shape[::-1]), order), None
        if f"{name}.bias" in self.unread:
            bias = self.floats(f"{name}.bias", shape[:1])[order]
        if not isinstance(kernel, PackedKernel):
            return _checkpoint.float_linear(kernel, bias)
        # Flax takes longer to make a layer than its weights take to read, so one is copied.
        if (form := (kernel._format, bias is None)) not in self._layers:
            settings = self._quantizers(kernel) | _checkpoint.bias_settings(bias)
            self._layers[form] = frozen_layer(layers.Linear, kernel, *kernel.shape, **settings)
        layer = cloned(self._layers[form], {})
        layer.kernel.set_raw_value(kernel)
        if bias is not None:
            layer.bias.set_raw_value(_checkpoint.on_device(bias))
        return layer

    def _matrix(
        self, name: str, arrangement: Arrangement, order: np.ndarray
    ) -> PackedKernel | np.ndarray:
        """The file's floats, or else a kernel. Output `i` is the file's row `order[i]`."""
        shape, factor = arrangement.arranged[::-1], None
        if (scale_name := name.replace(".weight", ".scale")) in self.unread:
            factor = self.floats(scale_name, (1,)).astype(np.float32)
        self.shape(name)
        if (layout := LAYOUTS.get(self._tensors[name].kind)) is None:
            weights = self.floats(name, shape)[order]
            with np.errstate(over="ignore"):
                return weights if factor is None else _checkpoint.finite(weights * factor, name)
        self.take(name, shape)
        parts = ("scale", "offset") if layout.offsets else ("scale",)

        def read(outputs: slice) -> Columns:
            rows = order[outputs]
            first = int(rows.min())
            data = self._files[name].rows(name, first, int(rows.max()) + 1 - first)
            is_in_order = (np.diff(rows) == 1).all()
            records = (data if is_in_order else data[rows - first]).reshape(-1, layout.record_bytes)
            found = Columns(*(x and x(records).reshape(len(rows), -1) for x in layout.readings))
            with np.errstate(invalid="ignore", over="ignore"):
                reals = {n: getattr(found, n) for n in parts}
                reals = reals if factor is None else {n: x * factor for n, x in reals.items()}
            if not all(np.isfinite(x).all() for x in reals.values()):
                raise ValueError(f"it is damaged: {name} has scales that are not finite.")
            return found._replace(**reals)

        own = layout.code, layout.block_size, parts, arrangement, np.dtype(np.float32)
        return _planes.kernel_of(read, Format(*own, layout.codebook))

    def _quantizers(self, kernel: PackedKernel) -> dict[str, Any]:
        """The input gets the kernel's blocks, so that it adds no runs to the sum."""
        size, bits = kernel.block_size or 0, self._activation_bits
        inputs = None if bits is None else quant.Uniform(bits, max(size, _FEWEST_PER_SCALE))
        code = kernel._format.code
        calibration: Any = "minmax" if "offset" in kernel._format.parts else None
        own = quant.Uniform(code.bits, size, calibration)
        return {"input_quantizer": inputs, "kernel_quantizer": own}

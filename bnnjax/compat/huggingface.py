"""Language models from Hugging Face's folders of safetensors."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from bnnjax import quant
from bnnjax._core._inputs import shown
from bnnjax.compat import _bitlinear, _checkpoint, _rotary
from bnnjax.compat._checkpoint import Settings
from bnnjax.models import Decoder, DecoderConfig

__all__ = ["load"]

_INDEX = "model.safetensors.index.json"
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_JSON_BYTES = 2**26
_DTYPES = ("F64", "F32", "F16", "BF16", "U8")
# What `transformers` assumes where a config is silent, if that differs between architectures.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"class": "LlamaForCausalLM", "act": "silu", "eps": 1e-6, "theta": 1e4},
    "qwen2": {"class": "Qwen2ForCausalLM", "act": "silu", "eps": 1e-6, "theta": 1e4},
    "qwen3": {"class": "Qwen3ForCausalLM", "act": "silu", "eps": 1e-6, "theta": 1e4, "head": 128},
    "bitnet": {"class": "BitNetForCausalLM", "act": "relu2", "eps": 1e-5, "theta": 5e5},
}
# Settings, and the values at which they change nothing.
_NEUTRAL = {
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "partial_rotary_factor": (1,),
    "pruned_heads": ({},),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "use_sliding_window": (False,),
}
# These concern training, tokenizing, sampling or the library that wrote the file.
_WITHOUT_EFFECT = """
    attention_dropout auto_map bos_token_id chunk_size_feed_forward do_sample dtype id2label
    initializer_range is_bitnet_config is_decoder is_llama_config label2id max_length
    max_sequence_length max_window_layers output_attentions
    output_hidden_states pad_token_id pretraining_tp return_dict temperature top_k top_p torch_dtype
    transformers.js_config transformers_version unk_token_id unsloth_fixed unsloth_version use_cache
""".split()  # noqa: SIM905


def load(folder: str | os.PathLike[str], activation_bits: int | None = 8) -> Decoder:
    """A `llama`, `qwen2`, `qwen3` or `bitnet` model, from its `config.json` and safetensors.

    Float weights become Flax's layers in float32, ready for `convert`. BitNet's become frozen
    ternary layers. No code in the folder is run.

    Args:
        folder: A local folder, such as `huggingface_hub.snapshot_download` returns.
        activation_bits: The bits that the input of a ternary layer is rounded to, with a scale for
            each token. BitNet is trained with 8. None leaves it in float.

    Raises:
        ValueError: If a file is damaged, or has an architecture, a type, a setting or a tensor that
            `Decoder` does not know. The message names it.
    """
    bits, path = _checkpoint.checked_bits(activation_bits), _checkpoint.as_path(folder, "folder")
    if not (path / "config.json").is_file():
        raise FileNotFoundError(
            f"There is no config.json in {path}. Pass a model's folder, as "
            "huggingface_hub.snapshot_download returns it, or a GGUF file to compat.gguf.load."
        )
    with _checkpoint.naming(path):
        return _checkpoint.decoder_of(_Folder(path, bits))


class _BitNet(NamedTuple):
    """A `quantization_config`."""

    linear_class: Any
    is_online: bool  # the weights are floats, which each call would round
    norm_epsilon: float | None  # if each layer normalizes its input
    in_float: list[str]  # parts of the names of the layers that are not ternary

    @classmethod
    def of(cls, settings: Settings) -> "_BitNet":
        settings.choice("quant_method", ["bitnet"])
        kind = settings.choice("linear_class", ["bitlinear", "autobitlinear"], "bitlinear")
        mode = settings.choice("quantization_mode", ["offline", "online"], "offline")
        has_norm = settings.choice("use_rms_norm", [False, True], False)
        epsilon = settings.number("rms_norm_eps", 1e-6)
        is_online = kind == "autobitlinear" and mode == "online"
        if is_online:  # no scales then show which layers are ternary
            settings.choice("modules_to_not_convert", [["lm_head"]], ["lm_head"])
        in_float = ["lm_head", *settings.strings("modules_to_not_convert")]
        settings.finish()
        return cls(kind, is_online, epsilon if has_norm else None, in_float)

    def leaves_float(self, layer: str) -> bool:
        return any(part in layer for part in self.in_float)


class _Folder(_checkpoint.Checkpoint):
    names = {  # noqa: RUF012
        "embed": "model.embed_tokens",
        "norm": "model.norm",
        "head": "lm_head",
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "query_norm": "self_attn.q_norm",
        "key": "self_attn.k_proj",
        "key_norm": "self_attn.k_norm",
        "value": "self_attn.v_proj",
        "out_norm": "self_attn.attn_sub_norm",
        "out": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down_norm": "mlp.ffn_sub_norm",
        "down": "mlp.down_proj",
    }

    def __init__(self, folder: Path, activation_bits: int | None) -> None:
        self._activation_bits = activation_bits
        values = {k: v for k, v in _read_json(folder / "config.json").items() if k[:1] != "_"}
        settings = Settings(values)
        self._has_bias = {
            f".{half}.": settings.choice(name, [False, True], False)
            for half, name in (("self_attn", "attention_bias"), ("mlp", "mlp_bias"))
        }
        if values.get("model_type") == "qwen2":
            self._has_bias = dict.fromkeys([".q_proj", ".k_proj", ".v_proj"], True)
        quantization = settings.get("quantization_config", {})
        self._bitnet = quantization and _BitNet.of(Settings(quantization, "quantization_config."))
        self.config = _config_of(settings, folder)
        self._files, self.unread = _tensors_in(folder)
        if values.get("tie_word_embeddings", _HEAD not in self.unread):
            self.config = dataclasses.replace(self.config, tied=self._is_one_table())
        for name in [name for name in self.unread if name.endswith(".rotary_emb.inv_freq")]:
            # Old files hold this table, and `transformers` computes it anew.
            self.floats(name, self.shape(name))

    def _is_one_table(self) -> bool:
        """Tied weights are stored under either name or both. Two tables that differ are untied."""
        if _TABLE not in self.unread or _HEAD not in self.unread:
            return True
        shape = self.shape(_TABLE)
        is_copy = np.array_equal(self.floats(_TABLE, shape), self.floats(_HEAD, shape))
        self.unread |= dict.fromkeys([_TABLE] if is_copy else [_TABLE, _HEAD], shape)
        return is_copy

    def _tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.take(name, shape)
        with safetensors.safe_open(self._files[name], "numpy") as file:  # unmaps what it has read
            if (kind := file.get_slice(name).get_dtype()) not in _DTYPES:
                raise ValueError(
                    f"{shown(name)} has the type {kind}, but must be float or BitNet's U8."
                )
            return file.get_tensor(name)

    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not jnp.issubdtype((tensor := self._tensor(name, shape)).dtype, jnp.floating):
            raise ValueError(f"{shown(name)} must have a float type, got {tensor.dtype}.")
        return _checkpoint.finite(tensor, name)

    def embed(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        is_under_head = self.config.tied and _HEAD in self.unread
        return _checkpoint.float_embed(self.floats(_HEAD if is_under_head else _TABLE, shape))

    def linear(self, name: str, shape: tuple[int, int]) -> nnx.Module:
        has_bias = any(has for half, has in self._has_bias.items() if half in name)
        bias = self.floats(f"{name}.bias", shape[:1]) if has_bias else None
        rule, weight, scale = self._bitnet, f"{name}.weight", f"{name}.weight_scale"
        if not rule or (rule.leaves_float(name) and scale not in self.unread):
            return _checkpoint.float_linear(self.floats(weight, shape), bias)

        bits, linear_class = self._activation_bits, rule.linear_class
        inputs = quant.AbsmaxInt8() if bits == 8 else None if bits is None else quant.Uniform(bits)
        if rule.is_online:
            latent = _checkpoint.on_device(self.floats(weight, shape))
            codes, step = quant.AbsmeanTernary()._codes_and_scale(latent)
            ternary, stated = np.asarray(codes, np.int8), np.asarray(1 / step)
            linear_class = "bitlinear"  # which leaves the bias unscaled, as this mode does
        else:
            ternary = self._ternary(weight, shape)
            stated = self.floats(scale, () if self.shape(scale) == () else (1,))
        layer = _bitlinear.scaled_layer(ternary, stated, bias, linear_class, inputs)
        if rule.norm_epsilon:
            gains = self.floats(f"{name}.rms_norm.weight", shape[1:])
            _bitlinear.add_norm(layer, gains, rule.norm_epsilon)
        return layer

    def _ternary(self, name: str, shape: tuple[int, int]) -> np.ndarray:
        if self.shape(name) != shape and shape[0] % 4 == 0:
            return _bitlinear.unpacked(self._tensor(name, (shape[0] // 4, shape[1])))
        weights = self.floats(name, shape)  # as `transformers` saves an "autobitlinear" again
        if not ((weights == 0) | (abs(weights) == 1)).all():
            raise ValueError(f"{name} should be ternary, but is neither packed nor -1, 0 and 1.")
        return weights.astype(np.int8)


def _config_of(settings: Settings, folder: Path) -> DecoderConfig:
    architecture = settings.choice("model_type", _checkpoint.ARCHITECTURES)
    default = _DEFAULTS[architecture]
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.head_size("head_dim", default.get("head", width // heads))
    layers = settings.size("num_hidden_layers")
    ends = settings.get("eos_token_id", ())
    if (path := folder / "generation_config.json").is_file():
        ends = Settings(_read_json(path)).get("eos_token_id", ends)
    config = DecoderConfig(
        vocabulary=settings.size("vocab_size"),
        width=width,
        hidden=settings.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_size=head_size,
        tied=settings.choice("tie_word_embeddings", [False, True], False),
        activation=settings.choice("hidden_act", ["silu", "relu2"], default["act"]),
        head_norms=architecture == "qwen3",
        output_norms=architecture == "bitnet",
        epsilon=settings.number("rms_norm_eps", default["eps"]),
        **_positions(settings, default["theta"], head_size),
        end_tokens=ends,
    )
    if other := set(settings.strings("layer_types")) - {"full_attention"}:
        raise ValueError(
            f"its layer_types has {min(other)!r:.80}, but only 'full_attention' is known."
        )
    # Qwen reads its sliding_window only with use_sliding_window.
    unused = ["sliding_window"] if architecture.startswith("qwen") else []
    settings.finish(_NEUTRAL | {"architectures": ([default["class"]],)}, _WITHOUT_EFFECT + unused)
    return config


def _positions(settings: Settings, base: float, head_size: int) -> dict[str, Any]:
    """`transformers` 5 has moved the base and the scaling into `rope_parameters`."""
    name, values = "rope_scaling", settings.get("rope_scaling", {})
    if not values:
        name, values = "rope_parameters", settings.get("rope_parameters", {})
    own = Settings(values, f"{name}.")
    base = own.number("rope_theta", settings.number("rope_theta", base))
    name = "max_position_embeddings"
    context = settings.size(name) if settings.has(name) else None
    rotary = _rotary.Rotary(base, head_size, context)
    kinds = "default", "linear", "llama3", "yarn"
    names = "original_max_position_embeddings", "factor"
    if (kind := own.choice("rope_type", kinds, own.choice("type", kinds, "default"))) == "linear":
        rotary.linear(*own.numbers_for(kind, "factor"))
    elif kind == "llama3":
        rotary.llama3(*own.numbers_for(kind, *names, "low_freq_factor", "high_freq_factor"))
    elif kind == "yarn":
        first = own.number(names[0], context) if context else own.numbers_for(kind, names[0])[0]
        turns = own.number("beta_fast", 32), own.number("beta_slow", 1)
        (factor,) = own.numbers_for(kind, "factor")
        rotary.yarn(first, factor, turns, own.choice("truncate", [False, True], True))
        rotary.gain = own.number("attention_factor", rotary.gain)
    # Some published configs have an attn_factor, which `transformers` does not read.
    own.finish({"partial_rotary_factor": (1,)}, ["attn_factor"])
    return rotary.fields()


def _tensors_in(folder: Path) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    """The file and the shape of each tensor."""
    names = ["model.safetensors"]
    if not (folder / names[0]).is_file() and (folder / _INDEX).is_file():
        shards = _read_json(folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"its {_INDEX} has no weight_map.")
        names = sorted(set(map(str, shards.values())))
    files: dict[str, Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for name in names:
        text = shown(name)
        if Path(name).name != name:
            raise ValueError(f"its {_INDEX} names {text}, which is not directly in the folder.")
        if not os.path.isfile(path := folder / name):  # Path.is_file raises for a long name
            raise FileNotFoundError(
                f"There is no {text} in {folder}, though its {_INDEX} names it."
                if (folder / _INDEX).is_file()
                else f"There is no {text} in {folder}. Only safetensors are read, since loading a "
                "pickled checkpoint can run code."
            )
        try:
            with safetensors.safe_open(path, "numpy") as file:
                own = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{text} is truncated, damaged or not safetensors ({shown(error)})."
            ) from None
        if twice := own.keys() & shapes.keys():
            other = shown(files[min(twice)].name)
            raise ValueError(f"{shown(min(twice))} is in both {other} and {text}.")
        files |= dict.fromkeys(own, path)
        shapes |= own
    return files, shapes


def _read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MOST_JSON_BYTES:
        raise ValueError(f"{path.name} has {size} bytes, and the limit is {_MOST_JSON_BYTES}.")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is truncated, damaged or not JSON ({error}).") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path.name} must hold settings, got {values!r:.80}.")
    return values

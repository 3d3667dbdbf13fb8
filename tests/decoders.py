"""Tiny language models as checkpoints store them, and a NumPy decoder to hold ours to."""

import contextlib
import json
import traceback

import gguf
import numpy as np
import pytest
import safetensors.numpy

TOKENS = np.random.RandomState(0).randint(96, size=12)
VOCABULARY = [*map(chr, range(33, 127)), "ab", "Ġ"]  # in which the last stands for a space
HOSTILE = {"escapes": "\x1b[2J\n", "long": "a" * 3000, "a megabyte": "\x1b[2J" * 2**18}

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_TUNED = {
    "attention_factor": 1.5,
    "attn_factor": 0.5,
    "beta_fast": 8,
    "beta_slow": 2,
    "truncate": False,
}


def _case(model_type, ternary=None, **settings):
    quantization = {"quantization_config": {"quant_method": "bitnet", **ternary}} if ternary else {}
    return {"model_type": model_type, **_SIZES, **quantization, **settings}


CASES = {
    "llama": _case("llama"),
    "llama3": _case("llama", rope_theta=100.0, rope_scaling=_LLAMA3, tie_word_embeddings=True),
    "llama_biased": _case("llama", attention_bias=True, mlp_bias=True, rms_norm_eps=0.1),
    "qwen3": _case(
        "qwen3", head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 50}
    ),
    "qwen3_yarn": _case("qwen3", head_dim=16, rope_theta=100.0, rope_scaling=_YARN),
    "qwen3_yarn_tuned": _case("qwen3", head_dim=16, rope_theta=100.0, rope_scaling=_YARN | _TUNED),
    "qwen2": _case("qwen2", tie_word_embeddings=True, sliding_window=4, use_sliding_window=False),
    "llama_linear": _case("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "bitnet_float": _case("bitnet"),
    "bitnet_dividing": _case("bitnet", {"linear_class": "bitlinear"}, attention_bias=True),
    "bitnet_multiplying": _case("bitnet", {"linear_class": "autobitlinear"}, attention_bias=True),
    "bitnet_online": _case(
        "bitnet",
        {"linear_class": "autobitlinear", "quantization_mode": "online"},
        attention_bias=True,
        tie_word_embeddings=True,
    ),
    "llama_ternary": _case(
        "llama", {"use_rms_norm": True, "rms_norm_eps": 0.1}, is_bitnet_config=True
    ),
}
_GGUF_YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
ROTARY_SETTINGS = {
    name: {"context_length": 1024} | {f"rope.{key}": value for key, value in settings.items()}
    for name, settings in {
        "linear": {"scaling.type": "linear", "scaling.factor": 3.0},
        "linear by default": {"scale_linear": 2.0, "scaling.attn_factor": 1.25},
        "none": {"scaling.type": "none", "scaling.factor": 3.0},
        "yarn": {f"scaling.{key}": x for key, x in (_GGUF_YARN | {"attn_factor": 0.75}).items()},
        "yarn with betas": {
            f"scaling.{key}": x
            for key, x in (_GGUF_YARN | {"yarn_beta_fast": 8.0, "yarn_attn_factor": 1.5}).items()
        },
    }.items()
}


def tensors_for(settings):
    """RandomState's numbers never change, so stored logits stay valid."""
    rng, tensors = np.random.RandomState(1), {}
    width, hidden = settings["hidden_size"], settings["intermediate_size"]
    size = settings.get("head_dim", width // settings["num_attention_heads"])
    joined, shared = (size * settings[f"num_{n}_heads"] for n in ("attention", "key_value"))
    ternary = settings.get("quantization_config")

    def norm(name, length):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, length)

    def matrix(name, outputs, inputs):
        tensors[f"{name}.weight"] = rng.standard_normal((outputs, inputs)) / np.sqrt(inputs)

    def linear(name, outputs, inputs):
        matrix(name, outputs, inputs)
        is_qwen2s = settings["model_type"] == "qwen2" and name.endswith(
            ("q_proj", "k_proj", "v_proj")
        )
        if is_qwen2s or settings.get("mlp_bias" if ".mlp." in name else "attention_bias"):
            tensors[f"{name}.bias"] = rng.standard_normal(outputs)
        if ternary and ternary.get("use_rms_norm"):
            norm(f"{name}.rms_norm", inputs)
        if ternary and ternary.get("quantization_mode") != "online":
            pairs = rng.randint(3, size=(4, outputs // 4, inputs))
            tensors[f"{name}.weight"] = sum(pairs[i] << 2 * i for i in range(4)).astype(np.uint8)
            power = -1 if ternary.get("linear_class") == "autobitlinear" else 1
            tensors[f"{name}.weight_scale"] = (rng.uniform(0.5, 1.5, 1) * inputs**0.5) ** power

    matrix("model.embed_tokens", settings["vocab_size"], width)
    norm("model.norm", width)
    if not settings.get("tie_word_embeddings"):
        matrix("lm_head", settings["vocab_size"], width)
    for block in (f"model.layers.{i}" for i in range(settings["num_hidden_layers"])):
        norm(f"{block}.input_layernorm", width)
        norm(f"{block}.post_attention_layernorm", width)
        for name, outputs in (("q", joined), ("k", shared), ("v", shared)):
            linear(f"{block}.self_attn.{name}_proj", outputs, width)
        linear(f"{block}.self_attn.o_proj", width, joined)
        linear(f"{block}.mlp.gate_proj", hidden, width)
        linear(f"{block}.mlp.up_proj", hidden, width)
        linear(f"{block}.mlp.down_proj", width, hidden)
        if settings["model_type"] == "qwen3":
            norm(f"{block}.self_attn.q_norm", size)
            norm(f"{block}.self_attn.k_norm", size)
        if settings["model_type"] == "bitnet":
            norm(f"{block}.self_attn.attn_sub_norm", joined)
            norm(f"{block}.mlp.ffn_sub_norm", hidden)
    return {name: x if x.dtype == np.uint8 else np.float32(x) for name, x in tensors.items()}


def write_folder(folder, settings, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    names = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {tensor: names[i % shards] for i, tensor in enumerate(tensors)}
    for name in names:
        own = {key: x for key, x in tensors.items() if places[key] == name}
        safetensors.numpy.save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, case="llama", replaced={}, settings={}, architecture=None, texts=(), **split):  # noqa: B006
    """One of `CASES`, as llama.cpp's converter writes it. `replaced` holds (array, type)."""
    config = CASES[case] if isinstance(case, str) else case
    architecture = architecture or config["model_type"]
    file = gguf.GGUFWriter(path, architecture, **split)
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    values = {
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": heads["attn_q"],
        "attention.head_count_kv": heads["attn_k"],
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope.freq_base": config.get("rope_theta", 1e4),
    }
    for name, value in (values | settings).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        file.add_key_value(f"{architecture}.{name}", value, kind)
    file.add_tokenizer_model("gpt2")
    file.add_token_list([*texts, *VOCABULARY[len(texts) :]])
    file.add_token_merges(["a b"])
    file.add_eos_token_id(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], 2)
    tensors = {}
    for name, x in tensors_for(config).items():
        name = name.replace("self_attn.attn_sub_norm", "self_attn.inner_attn_ln")
        name = names.get_name(name.replace("ffn_sub_norm", "ffn_layernorm"), (".weight", ".bias"))
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            x = x.reshape(count, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        tensors[name] = x, None
    for name, (x, kind) in (tensors | replaced).items():
        file.add_tensor(name, x, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def llama_logits(settings, tensors, tokens):
    """Of one prompt under a float `llama` without options, in float64, a head at a time."""
    weights = {name.removesuffix(".weight"): np.float64(x) for name, x in tensors.items()}
    heads, kv_heads = settings["num_attention_heads"], settings["num_key_value_heads"]
    half = settings["hidden_size"] // heads // 2
    turns = np.exp(1j * np.outer(np.arange(len(tokens)), 1e4 ** -(np.arange(half) / half)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[name]

    def attention(q, k, v):
        q, k = ((x[:, :half] + 1j * x[:, half:]) * turns for x in (q, k))
        shares = np.tril(np.exp((q @ k.conj().T).real / np.sqrt(2 * half)))
        return shares @ v / shares.sum(-1, keepdims=True)

    x = weights["model.embed_tokens"][tokens]
    for block in (f"model.layers.{i}" for i in range(settings["num_hidden_layers"])):
        y = norm(x, f"{block}.input_layernorm")
        q, k, v = (
            np.split(y @ weights[f"{block}.self_attn.{name}_proj"].T, count, axis=-1)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        shared = np.arange(heads) * kv_heads // heads
        y = np.hstack([attention(q[own], k[i], v[i]) for own, i in enumerate(shared)])
        x = x + y @ weights[f"{block}.self_attn.o_proj"].T
        y = norm(x, f"{block}.post_attention_layernorm")
        gate, up = (y @ weights[f"{block}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{block}.mlp.down_proj"].T
    return norm(x, "model.norm") @ weights.get("lm_head", weights["model.embed_tokens"]).T


@contextlib.contextmanager
def raises_a_plain_message():
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        yield
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000
    assert len("".join(traceback.format_exception(caught.value))) < 10_000


def distance(logits, expected):
    """Relative to the norm of what is expected."""
    return np.linalg.norm(np.asarray(logits) - expected) / np.linalg.norm(expected)

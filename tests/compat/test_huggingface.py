"""Folders of safetensors give the logits of `transformers`, or an error that says why not."""

import dataclasses
import json
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bnnjax as bnn
from bnnjax.compat import huggingface
from tests import decoders, programs
from tests.decoders import CASES, HOSTILE, TOKENS, distance, tensors_for, write_folder

EXPECTED = np.load(Path(__file__).parents[1] / "language_models/transformers.npz")
LLAMA = CASES["llama"]
logits_of = jax.jit(lambda model: model(TOKENS))


def loaded(folder, settings, tensors=None, **options):
    tensors = tensors or tensors_for(settings)
    return huggingface.load(write_folder(folder, settings, tensors), **options)


def assert_same_weights(model, other):
    chex.assert_trees_all_equal(jax.tree.leaves(model), jax.tree.leaves(other), strict=True)


def test_the_numpy_decoder_agrees_with_transformers():
    logits = decoders.llama_logits(LLAMA, tensors_for(LLAMA), TOKENS)
    assert distance(logits, EXPECTED["llama"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_logits_are_those_of_transformers(name, tmp_path):
    model = loaded(tmp_path, CASES[name])
    is_ternary = "quantization_config" in CASES[name]
    # An activation that lies between two codes may round the other way.
    assert distance(logits_of(model), EXPECTED[name]) < (3e-3 if is_ternary else 1e-5)
    assert len(programs.products(model, TOKENS)) == 14 * is_ternary
    assert (type(model.blocks[0].query) is nnx.Linear) != is_ternary


def test_ternary_layers_can_take_float_activations(tmp_path):
    settings = LLAMA | {"quantization_config": {"quant_method": "bitnet"}}
    tensors = tensors_for(settings)
    model = loaded(tmp_path, settings, tensors, activation_bits=None)
    for name in [name for name in tensors if name.endswith("_scale")]:
        packed = tensors[name.removesuffix("_scale")]
        ternary = np.vstack([packed >> shift & 3 for shift in (0, 2, 4, 6)]) - 1.0
        tensors[name.removesuffix("_scale")] = ternary / tensors.pop(name)
    assert distance(logits_of(model), decoders.llama_logits(LLAMA, tensors, TOKENS)) < 1e-5


def test_shards_and_narrow_floats_give_the_same_model(tmp_path):
    narrow = {name: x.astype(jnp.bfloat16) for name, x in tensors_for(LLAMA).items()}
    sharded = huggingface.load(str(write_folder(tmp_path / "sharded", LLAMA, narrow, shards=3)))
    wide = {name: np.float32(x) for name, x in narrow.items()}
    assert_same_weights(sharded, loaded(tmp_path / "whole", LLAMA, wide))


def test_end_tokens_come_from_the_generation_config_first(tmp_path):
    assert loaded(tmp_path, LLAMA).config.end_tokens == (2,)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 7]}))
    assert huggingface.load(tmp_path).config.end_tokens == (5, 7)


TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("names", [[TABLE], [HEAD], [TABLE, HEAD]], ids=str)
def test_tied_weights_load_under_either_name_or_both(names, tmp_path):
    tensors = tensors_for(settings := LLAMA | {"tie_word_embeddings": True})
    expected, table = loaded(tmp_path, settings, tensors), tensors.pop(TABLE)
    assert_same_weights(loaded(tmp_path, settings, tensors | dict.fromkeys(names, table)), expected)


def test_the_tensors_decide_where_the_config_is_silent_or_wrong_about_tying(tmp_path):
    tied = LLAMA | {"tie_word_embeddings": True}
    assert_same_weights(loaded(tmp_path, tied, tensors_for(LLAMA)), loaded(tmp_path, LLAMA))
    assert loaded(tmp_path, LLAMA, tensors_for(tied)).config.tied
    with pytest.raises(ValueError, match="lacks the tensor lm_head"):
        loaded(tmp_path, LLAMA | {"tie_word_embeddings": False}, tensors_for(tied))


@pytest.mark.parametrize(
    ("name", "context"), [("llama", 300), ("llama_linear", 900), ("qwen3_yarn", 1024)]
)
def test_the_context_is_the_stretched_one(name, context, tmp_path):
    assert (
        loaded(tmp_path, CASES[name] | {"max_position_embeddings": 300}).config.context == context
    )


@pytest.mark.parametrize("name", ["llama3", "qwen2", "bitnet_online", "llama_ternary"])
@pytest.mark.slow
def test_a_loaded_model_saves_and_reloads(name, tmp_path):
    model = loaded(tmp_path, CASES[name])
    bnn.save(model, tmp_path / "ours.safetensors")
    blank = jax.tree.map(jnp.zeros_like, model)
    assert_same_weights(bnn.load(tmp_path / "ours.safetensors", like=blank), model)
    alone = bnn.load(tmp_path / "ours.safetensors")
    assert_same_weights(alone, model)
    np.testing.assert_array_equal(jax.jit(alone)(TOKENS), jax.jit(model)(TOKENS))


@pytest.mark.parametrize("change", [{"rope_base": 1e4}, {"rope_divisors": None}, {"epsilon": 1}])
def test_saved_weights_do_not_load_under_other_settings(change, tmp_path):
    model = loaded(tmp_path, CASES["llama3"])
    bnn.save(model, tmp_path / "ours.safetensors")
    other = bnn.models.Decoder(dataclasses.replace(model.config, **change), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=f"another architecture: .*{min(change)}"):
        bnn.load(tmp_path / "ours.safetensors", like=other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "'yarn', but it lacks"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_theta": 10**400}, "rope_theta must be a positive, finite number"),
        ({"head_dim": 2**24}, "head_dim must be at most 4096"),
        ({"layer_types": 3}, "layer_types must be a list"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "neither packed nor -1, 0 and 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"sliding_window": 4}, "sliding_window=4"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"logit_softcap": 30}, "logit_softcap=30"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method='gptq'"),
        ({"hidden_size": None}, "lacks the setting hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": 10**12}, "vocab_size must be at most"),
        ({"intermediate_size": 2**24}, r"shape \(.*96.*\), but the settings call for"),
        ({"num_hidden_layers": 2**24}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "tensors that are not known: model.layers.1"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn...proj.bias"),
    ],
)
def test_what_is_not_known_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot load {tmp_path}: .*{message}"):
        loaded(tmp_path, LLAMA | change, tensors_for(LLAMA))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(name, tmp_path):
    path = write_folder(tmp_path, LLAMA, tensors_for(LLAMA)) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        huggingface.load(tmp_path)


@pytest.mark.parametrize("case", ["llama_biased", "llama_ternary", "bitnet_online"])
def test_every_float_tensor_is_checked_for_nan(case, tmp_path):
    tensors = tensors_for(CASES[case]) | {"model.rotary_emb.inv_freq": np.ones(8, np.float32)}
    for name, x in tensors.items():
        if x.dtype != np.uint8 and re.search("^(?!model.layers)|0.(input|self_attn.k)", name):
            x = x.copy()
            x.flat[-1] = np.nan
            with pytest.raises(ValueError, match=f"{name} is not finite"):
                loaded(tmp_path, CASES[case], tensors | {name: x})


def test_a_number_beyond_float32_is_refused(tmp_path):
    largest = np.full(64, -np.finfo(np.float32).max, np.float64)
    loaded(tmp_path, LLAMA, tensors_for(LLAMA) | {"model.norm.weight": largest})
    with pytest.raises(ValueError, match=r"model\.norm\.weight is not finite"):
        loaded(tmp_path, LLAMA, tensors_for(LLAMA) | {"model.norm.weight": 2 * largest})


@pytest.mark.parametrize("text", HOSTILE.values(), ids=HOSTILE)
def test_text_from_a_folder_is_quoted_and_cut_short(text, tmp_path):
    tensors = tensors_for(LLAMA)
    names = "hidden_size", "rms_norm_eps", "eos_token_id", "model_type", text
    for change in (*({name: text} for name in names), {"layer_types": [text]}):
        with decoders.raises_a_plain_message():
            loaded(tmp_path, LLAMA | change, tensors)
    for name in (text, f"{text}.rotary_emb.inv_freq"):
        with decoders.raises_a_plain_message():
            loaded(tmp_path, LLAMA, tensors | {name: np.ones(1, np.int8)})
    index = write_folder(tmp_path / "sharded", LLAMA, tensors, 2) / "model.safetensors.index.json"
    for name in (text, f"../{text}"):
        index.write_text(json.dumps({"weight_map": {"w": name}}))
        with decoders.raises_a_plain_message():
            huggingface.load(index.parent)


def test_only_safetensors_inside_the_folder_are_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        huggingface.load(tmp_path)
    index = write_folder(tmp_path, LLAMA, tensors_for(LLAMA), 2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-1", "../model-1"))
    with pytest.raises(ValueError, match="not directly in the folder"):
        huggingface.load(tmp_path)
    index.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Only safetensors are read"):
        huggingface.load(tmp_path)

"""GGUF files load without loss and give llama.cpp's logits, or an error that says why not."""

import struct
from pathlib import Path

import chex
import gguf
import jax
import numpy as np
import pytest
from flax import nnx
from gguf import GGMLQuantizationType as Type

import bnnjax as bnn
from bnnjax.compat.gguf import load
from bnnjax.compat.gguf._layouts import LAYOUTS
from tests import decoders, programs
from tests.decoders import CASES, TOKENS, distance, write_gguf

FOLDER = Path(__file__).parent / "language_models"
FILES = ["qwen3-Q1_0", "llama-TQ1_0", "llama-Q2_K"]
logits_of = jax.jit(lambda model, tokens: model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_logits_are_those_of_llama_cpp(name):
    case, path = np.load(FOLDER / f"{name}.npz"), FOLDER / f"{name}.gguf"
    exact, rounded = load(path, activation_bits=None), load(str(path))
    assert distance(logits_of(exact, case["tokens"]), case["logits"]) < 1e-5
    theirs = distance(case["llama_cpp_logits"], case["logits"])
    assert 1e-4 < distance(logits_of(rounded, case["tokens"]), case["logits"]) < 1.5 * theirs
    assert len(programs.products(rounded, case["tokens"])) == 15
    assert programs.nbytes(rounded) < 2 * path.stat().st_size


def test_biases_and_rotary_divisors_give_the_logits_of_transformers(tmp_path):
    expected = np.load(FOLDER / "transformers.npz")
    model = load(write_gguf(tmp_path / "biased.gguf", "llama_biased"))
    assert distance(logits_of(model, TOKENS), expected["llama_biased"]) < 1e-5
    assert model.config.end_tokens == (2,)

    folder = decoders.write_folder(tmp_path, CASES["llama3"], decoders.tensors_for(CASES["llama3"]))
    divisors = np.float32(bnn.compat.huggingface.load(folder).config.rope_divisors)
    model = load(write_gguf(tmp_path / "3.gguf", "llama3", {"rope_freqs.weight": (divisors, None)}))
    assert distance(logits_of(model, TOKENS), expected["llama3"]) < 1e-5

    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
    settings = {f"rope.scaling.{name}": value for name, value in yarn.items()}
    model = load(write_gguf(tmp_path / "yarn.gguf", "qwen3_yarn", settings=settings))
    assert distance(logits_of(model, TOKENS), expected["qwen3_yarn"]) < 1e-5


def test_bitnet_has_its_norms_and_a_scale_per_tensor(tmp_path):
    case = CASES["bitnet_float"] | {"tie_word_embeddings": True, "hidden_act": "silu"}
    case |= {"rms_norm_eps": 1e-5, "rope_theta": 5e5}
    tensors = decoders.tensors_for(case)
    tensors["model.layers.1.mlp.up_proj.weight"] *= -3
    expected = bnn.compat.huggingface.load(decoders.write_folder(tmp_path, case, tensors))
    scale = {"blk.1.ffn_up.scale": (np.float32([-3]), None)}
    model = load(write_gguf(tmp_path / "model.gguf", case, scale))
    assert distance(logits_of(model, TOKENS), logits_of(expected, TOKENS)) < 1e-5


def dequantized(data, kind):
    if kind != Type.Q1_0:
        return gguf.dequantize(data, kind)
    records = data.reshape(-1, 18)  # a scale, and then signs from the lowest bit up
    signs = np.unpackbits(records[:, 2:], axis=-1, bitorder="little") * np.float32(2) - 1
    return (records[:, :2].view(np.float16) * signs).reshape(len(data), -1)


@pytest.mark.parametrize("name", [*(name for name in LAYOUTS if name != "Q2_0"), "F16", "BF16"])
def test_every_type_loads_without_loss(name, tmp_path):
    kind, rng = Type[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    # Any bytes are a valid record, unless a float among them is not finite.
    data = rng.integers(256, size=(64 * 512 // weights, size), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        data[~np.isfinite(dequantized(data, kind)).all(-1)] = 0
    data, case = data.reshape(64, -1), CASES["llama"] | {"intermediate_size": 512}
    path = write_gguf(tmp_path / "model.gguf", case, {"blk.0.ffn_down.weight": (data, kind)})
    layer = load(path).blocks[0].down
    if name in LAYOUTS:
        kernel = bnn.layers._nnx.kernel_of(layer).encoded
        blocks = np.asarray(kernel.codes).reshape(-1, kernel.block_size, 64).astype(np.float32)
        scale, offset = (
            np.float32(x) * np.ones_like(blocks[:, 0]) for x in (kernel.scale, kernel.offset)
        )
        values = (blocks * scale[:, None] + offset[:, None]).reshape(512, 64)
    else:
        values = layer.kernel[...]
    np.testing.assert_array_equal(values.T, dequantized(data, kind))


def test_q2_0_is_ready_for_a_package_that_opens_it():
    record = np.hstack([np.float16([0.5]).view(np.uint8), np.uint8([0b11100100] * 16)])[None]
    codes = (LAYOUTS["Q2_0"].codes(record) << 6).view(np.int8) >> 6
    assert (codes * LAYOUTS["Q2_0"].scales(record)).tolist() == [[-0.5, 0, 0.5, 1] * 16]


@pytest.mark.parametrize("name", ["qwen3-Q1_0", "llama-Q2_K"])
def test_a_loaded_model_saves_and_reloads(name, tmp_path):
    model = load(FOLDER / f"{name}.gguf")
    bnn.save(model, tmp_path / "model.safetensors")
    again = bnn.load(tmp_path / "model.safetensors", like=nnx.eval_shape(lambda: model))
    chex.assert_trees_all_equal(again, model, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gemma"}, "general.architecture='gemma'"),
        ({"settings": {"rope.scaling.type": "yarn"}}, "'yarn', but it lacks"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "rope.scaling.type='longrope'"),
        ({"replaced": {"output.scale": (np.float32([np.nan]), None)}}, "scale is not finite"),
        ({"settings": {"rope.scaling.factor": 4.0}}, "rope.scaling.factor=4"),
        ({"settings": {"rope.dimension_count": 8}}, "rope.dimension_count=8"),
        ({"settings": {"expert_count": 8}}, "expert_count=8"),
        ({"settings": {"logit_scale": 0.5}}, "llama.logit_scale=0.5"),
        ({"settings": {"block_count": 2**24}}, "lacks the tensor blk.2"),
        ({"settings": {"embedding_length": 2**30}}, "embedding_length must be at most"),
        ({"settings": {"feed_forward_length": 32}}, "but the settings call for"),
        ({"replaced": {"blk.0.extra": (np.ones(4, np.float32), None)}}, "not known: blk.0.extra"),
        ({"replaced": {"output.weight": (np.ones((96, 36), np.uint8), Type.IQ4_NL)}}, "IQ4_NL"),
        ({"replaced": {"output.weight": (np.full((96, 36), 255, np.uint8), Type.Q4_0)}}, "finite"),
    ],
)
def test_what_is_not_known_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot load .*model.gguf: .*{message}"):
        load(write_gguf(tmp_path / "model.gguf", **change))


def test_a_truncated_file_is_refused(tmp_path):
    whole = write_gguf(tmp_path / "model.gguf").read_bytes()
    for length in [*range(0, 2000, 97), len(whole) // 2, len(whole) - 40]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|not a GGUF file"):
            load(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("after", "skipped"),
    [
        (b"GGUF", 4),  # the number of tensors
        (b"GGUF", 12),  # of settings
        (b"GGUF", 20),  # the length of a name
        (b"tokenizer.ggml.tokens", 8),  # the number of strings
        (b"tokenizer.ggml.tokens", 16),  # the length of one
        (b"token_embd.weight", 4),  # a tensor's width
        (b"token_embd.weight", 24),  # its place
    ],
)
@pytest.mark.parametrize("size", [2**40, 2**64 - 1])
def test_an_absurd_size_is_refused(after, skipped, size, tmp_path):
    data = bytearray(write_gguf(tmp_path / "model.gguf").read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skipped, size)
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model.gguf")


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"use compat\.huggingface\.load"):
        load(tmp_path)
    with pytest.raises(TypeError, match="path must be a str or a Path"):
        load(3)
    with pytest.raises(ValueError, match="activation_bits must be from 2 to 8"):
        load(FOLDER / "qwen3-Q1_0.gguf", activation_bits=16)

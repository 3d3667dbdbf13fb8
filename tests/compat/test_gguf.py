"""GGUF files load without loss and give llama.cpp's logits, or an error that says why not."""

import struct
import tracemalloc
from pathlib import Path

import chex
import gguf
import jax
import numpy as np
import pytest
from flax import nnx
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

import bnnjax as bnn
from bnnjax.compat.gguf import _container, load
from bnnjax.compat.gguf._layouts import LAYOUTS
from tests import decoders, programs
from tests.decoders import CASES, HOSTILE, TOKENS, distance, write_gguf

Q2_0 = 42  # which gguf 0.19 does not know
FOLDER = Path(__file__).parents[1] / "language_models"
FILES = ["qwen3-Q1_0", "llama-TQ1_0", "llama-Q2_K", "qwen2-IQ4_XS", "llama-IQ4_NL", "qwen3-Q2_0"]
logits_of = jax.jit(lambda model, tokens: model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_logits_are_those_of_llama_cpp(name):
    case, path = np.load(FOLDER / f"{name}.npz"), FOLDER / f"{name}.gguf"
    exact, rounded = load(path, activation_bits=None), load(str(path))
    assert distance(logits_of(exact, case["tokens"]), case["logits"]) < 1e-5
    theirs = distance(case["llama_cpp_logits"], case["logits"])
    assert 1e-4 < distance(logits_of(rounded, case["tokens"]), case["logits"]) < 1.5 * theirs
    assert len(programs.prepared(rounded, case["tokens"])) == 9
    assert programs.nbytes(rounded) < (1.3 if "TQ1_0" in name else 1.1) * path.stat().st_size
    assert "PreparedKernel" in repr(rounded)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-Q2_K", "qwen2-IQ4_XS"])
def test_a_device_without_the_native_kernels_gets_the_stored_layout(name, monkeypatch):
    case, path = np.load(FOLDER / f"{name}.npz"), FOLDER / f"{name}.gguf"
    unprepared = bnn.freeze(load(path, activation_bits=None), implementation="xla")
    monkeypatch.setattr("bnnjax.compat._planes.can_prepare", lambda: False)
    stored = load(path, activation_bits=None)
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (stored, unprepared)), strict=True)
    assert distance(logits_of(stored, case["tokens"]), case["logits"]) < 1e-5


@pytest.mark.parametrize("name", decoders.ROTARY_SETTINGS)
def test_rotary_scaling_gives_the_logits_of_llama_cpp(name, tmp_path):
    model = load(write_gguf(tmp_path / "model.gguf", settings=decoders.ROTARY_SETTINGS[name]))
    assert distance(logits_of(model, TOKENS), np.load(FOLDER / "llama_cpp.npz")[name]) < 1e-5


def test_end_tokens_are_also_known_by_their_text(tmp_path):
    texts = ["<|im_start|>", "<|im_end|>", "</s>", "<|endoftext|>", "<|file_sep|>", "<|end|>"]
    assert load(write_gguf(tmp_path / "a.gguf", texts=texts)).config.end_tokens == (2, 4, 1, 3, 5)
    texts = ["<|end|>", "<|call|>", "<|return|>"]  # where the first ends only a part of an answer
    assert load(write_gguf(tmp_path / "a.gguf", texts=texts)).config.end_tokens == (2, 1)


def test_a_file_in_parts_loads_from_any_of_them(tmp_path):
    whole = load(write_gguf(tmp_path / "whole.gguf"))
    write_gguf(tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("model-*"))
    for part in (first, third):
        chex.assert_trees_all_equal(load(part), whole, strict=True)
    with pytest.raises(ValueError, match="one of 3 parts, which need the names"):
        load(second.rename(tmp_path / "other.gguf"))
    with pytest.raises(FileNotFoundError, match=f"there is no {second}"):
        load(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match="is not part 2 of the same model"):
        load(first)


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
    if kind == Q2_0:
        records = data.reshape(-1, 18)  # a scale, and then pairs of bits from the lowest up
        pairs = np.stack([records[:, 2:] >> shift & 3 for shift in (0, 2, 4, 6)], -1).reshape(
            -1, 64
        )
        return (records[:, :2].view(np.float16) * (pairs - np.float32(1))).reshape(len(data), -1)
    if kind != Type.Q1_0:
        return gguf.dequantize(data, kind)
    records = data.reshape(-1, 18)  # a scale, and then signs from the lowest bit up
    signs = np.unpackbits(records[:, 2:], axis=-1, bitorder="little") * np.float32(2) - 1
    return (records[:, :2].view(np.float16) * signs).reshape(len(data), -1)


@pytest.mark.parametrize("name", [*LAYOUTS, "F16", "BF16"])
def test_every_type_loads_without_loss(name, tmp_path, monkeypatch):
    monkeypatch.setitem(gguf.quants.GGML_QUANT_SIZES, Q2_0, (64, 18))
    kind, rng = getattr(Type, name, Q2_0), np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    # Any bytes are a valid record, unless a float among them is not finite.
    data = rng.integers(256, size=(64 * 512 // weights, size), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        data[~np.isfinite(dequantized(data, kind)).all(-1)] = 0
    data, case = data.reshape(64, -1), CASES["llama"] | {"intermediate_size": 512}
    path = write_gguf(tmp_path / "model.gguf", case, {"blk.0.ffn_down.weight": (data, kind)})
    layer = load(path).blocks[0].down
    if name in LAYOUTS:
        kernel = layer.kernel.get_value()
        codes = np.asarray(kernel.codes)
        codes = codes if kernel.codebook is None else kernel.codebook[codes]
        blocks = codes.reshape(-1, kernel.block_size, 64).astype(np.float32)
        scale, offset = (
            np.float32(x) * np.ones_like(blocks[:, 0]) for x in (kernel.scale, kernel.offset)
        )
        values = (blocks * scale[:, None] + offset[:, None]).reshape(512, 64)
    else:
        values = layer.kernel[...]
    np.testing.assert_array_equal(values.T, dequantized(data, kind))


@pytest.mark.parametrize("name", ["qwen2-IQ4_XS", "llama-Q2_K"])
def test_a_loaded_model_saves_and_reloads(name, tmp_path):
    model = load(FOLDER / f"{name}.gguf")
    bnn.save(model, tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").stat().st_size < 1.3 * programs.nbytes(model)
    again = bnn.load(tmp_path / "model.safetensors", like=nnx.eval_shape(lambda: model))
    chex.assert_trees_all_equal(again, model, strict=True)
    alone = bnn.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(jax.jit(alone)(TOKENS), jax.jit(model)(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gemma"}, "general.architecture='gemma'"),
        ({"settings": {"rope.scaling.type": "yarn"}}, "lacks the setting llama.rope.scaling.orig"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "rope.scaling.type='longrope'"),
        ({"replaced": {"output.scale": (np.float32([np.nan]), None)}}, "scale is not finite"),
        ({"settings": {"rope.scaling.factor": -4.0}}, "rope.scaling.factor must be a positive"),
        ({"settings": {"rope.dimension_count": 8}}, "rope.dimension_count=8"),
        ({"settings": {"expert_count": 8}}, "expert_count=8"),
        ({"settings": {"logit_scale": 0.5}}, "llama.logit_scale=0.5"),
        ({"settings": {"block_count": 2**24}}, "lacks the tensor blk.2"),
        ({"settings": {"embedding_length": 2**30}}, "embedding_length must be at most"),
        ({"settings": {"feed_forward_length": 32}}, "but the settings call for"),
        ({"replaced": {"blk.0.extra": (np.ones(4, np.float32), None)}}, "not known: blk.0.extra"),
        ({"replaced": {"output.weight": (np.ones((96, 34), np.uint8), Type.MXFP4)}}, "MXFP4"),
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


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16])
@pytest.mark.parametrize(
    ("name", "shape"), [("blk.1.ffn_norm.weight", (64,)), ("token_embd.weight", (96, 64))]
)
def test_a_tensor_that_is_not_finite_is_named(name, shape, kind, value, tmp_path):
    values = -np.ones(shape, np.float32)
    values.flat[-3] = value
    path = write_gguf(tmp_path / "model.gguf", replaced={name: (gguf.quantize(values, kind), kind)})
    with pytest.raises(ValueError, match=f"{name} is not finite"):
        load(path)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(*entries, version=3, tensors=0):
    """The last `tensors` of the entries describe tensors, and the others are settings."""
    counts = struct.pack("<IQQ", version, tensors, len(entries) - tensors)
    return b"GGUF" + counts + b"".join(entries)


def setting(name, kind, data):
    return text(name) + struct.pack("<I", kind) + data


def tensor(name, shape, kind=Type.F32, start=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, start)


LLAMA = setting(b"general.architecture", Value.STRING, text(b"llama"))
DAMAGED = {
    "big-endian": header(version=3 << 24),
    "version 1": header(version=1),
    "general.architecture twice": header(LLAMA, LLAMA),
    "has w twice": header(tensor(b"w", [8]), tensor(b"w", [8], start=32), tensors=2),
    "v and w overlap": header(tensor(b"v", [9]), tensor(b"w", [8], start=32), tensors=2),
    "not UTF-8": header(setting(b"\xff", Value.BOOL, b"\0")),
    "a has the unknown type 13": header(setting(b"a", 13, b"")),
    "array of arrays": header(setting(b"a", Value.ARRAY, struct.pack("<IQ", Value.ARRAY, 1))),
    "power of two, got 3": header(setting(b"general.alignment", Value.UINT32, b"\3\0\0\0")),
    "uint32 power of two": header(setting(b"general.alignment", Value.UINT8, b"\4")),
    "5 axes for w": header(tensor(b"w", [1] * 5), tensors=1),
    "w is empty": header(tensor(b"w", [4, 0]), tensors=1),
    "w has the type I2_S": header(tensor(b"w", [64], 36), tensors=1),
    "rows of 48, but Q4_0": header(tensor(b"w", [48, 2], Type.Q4_0), tensors=1),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_header_is_refused(message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(DAMAGED[message] + bytes(256))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model.gguf")


def test_the_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    file = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    file.add_custom_alignment(256)
    for kind in set(Value) - {Value.STRING, Value.ARRAY}:
        value = -3 if kind.name.startswith(("INT", "FLOAT")) else 1 if kind == Value.BOOL else 200
        file.add_key_value(f"x.{kind.name}", value, kind)
        file.add_key_value(f"x.many_{kind.name}", [value] * 3, Value.ARRAY, kind)
    file.add_array("x.strings", ["é", "", "abc"])
    file.add_tensor("w", np.arange(6, dtype=np.float16).reshape(2, 3))
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file()
    file.close()
    for path in (tmp_path / "model.gguf", FOLDER / "llama-Q2_K.gguf"):
        ours, theirs = _container.Header(path), gguf.GGUFReader(path)
        prefixes = "x.", "llama.", "general."
        expected = {n: x.contents() for n, x in theirs.fields.items() if n.startswith(prefixes)}
        assert ours.values(*prefixes) == expected
        for x in theirs.tensors:
            assert ours.tensors[x.name].shape == tuple(x.shape[::-1])
            assert ours.rows(x.name, 0, np.prod(x.shape[1:])).tobytes() == x.data.tobytes()


@pytest.mark.parametrize(
    ("name", "nbytes"), [(b"llama.block_count", 2**26), (b"llama.x", 2**29), (b"other", 2**29)]
)
@pytest.mark.parametrize("kind", [Value.ARRAY, Value.STRING])
def test_a_huge_setting_is_refused_without_being_read(name, nbytes, kind, tmp_path):
    item = struct.pack("<I", Value.UINT8) if kind == Value.ARRAY else b""
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(header(LLAMA, setting(name, kind, item + struct.pack("<Q", nbytes))))
        file.truncate(file.tell() + nbytes)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"bytes for {name.decode()}, and the limit is"):
            load(tmp_path / "model.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", HOSTILE.values(), ids=HOSTILE)
def test_text_from_a_file_is_quoted_and_cut_short(name, tmp_path):
    for change in (
        {"settings": {name: 1}},
        {"settings": {"block_count": name}},
        {"settings": {"rope.freq_base": name}},
        {"replaced": {name: (np.ones(4, np.float32), None)}},
        {"replaced": {name: (np.ones(4, np.int8), None)}},
    ):
        with decoders.raises_a_plain_message():
            load(write_gguf(tmp_path / "model.gguf", **change))


def test_a_path_may_begin_with_a_tilde(tmp_path, monkeypatch):
    write_gguf(tmp_path / "~backup.gguf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load("~backup.gguf").config == load("~/~backup.gguf").config


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"use compat\.huggingface\.load"):
        load(tmp_path)
    with pytest.raises(TypeError, match="path must be a str or a Path"):
        load(3)
    with pytest.raises(ValueError, match="activation_bits must be from 2 to 8"):
        load(FOLDER / "qwen3-Q1_0.gguf", activation_bits=16)

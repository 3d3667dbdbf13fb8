"""Runs each example, cut short."""

import gzip
import importlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from flax import nnx

import bnnjax as bnn
from tests import decoders

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.setattr("training.print_speeds", lambda *_: None)  # tests measure no speed
    monkeypatch.setattr("training.milliseconds", lambda functions, _: [0] * len(functions))
    return importlib.import_module


def percentages(text, label):
    return [float(number) for number in re.findall(rf"^{label}.*?: ([\d.]+)%", text, re.MULTILINE)]


def write_idx(path, values):
    data = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    data += values.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_digits_learns_and_the_packed_model_agrees(example, capsys):
    example("digits").main(epochs=1)
    text = capsys.readouterr().out
    assert percentages(text, "Accuracy")[0] > 50
    assert percentages(text, "Agreement") == [100]


def test_both_stages_learn(example, capsys):
    example("two_stages").main(epochs=1)
    assert min(percentages(capsys.readouterr().out, "Accuracy")) > 50


@pytest.fixture
def ten_images(tmp_path):
    """A folder like Fashion-MNIST's, with one image for each label."""
    labels = np.arange(100) % 10
    images = np.random.default_rng(0).integers(256, size=(10, 28, 28))[labels]
    for split, suffix in (("train", ".gz"), ("t10k", "")):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{suffix}", labels)
    return tmp_path


def test_fashion_mnist_survives_saving_and_fusing(example, ten_images, capsys):
    example("fashion_mnist").main(ten_images, ten_images / "model.safetensors", epochs=4)
    trained, deployed = percentages(capsys.readouterr().out, "Accuracy")
    assert trained == deployed > 50


def test_the_vision_transformer_learns(example, ten_images, capsys, monkeypatch):
    monkeypatch.setattr("vision_transformer.DEPTH", 1)
    example("vision_transformer").main(ten_images, epochs=20)
    trained, deployed = percentages(capsys.readouterr().out, "Accuracy")
    assert trained == deployed > 50


def test_fashion_mnist_names_a_missing_or_truncated_file(example, tmp_path):
    read_idx = example("fashion_mnist").read_idx
    with pytest.raises(SystemExit, match="has no labels"):
        read_idx(tmp_path, "labels")
    (tmp_path / "labels").write_bytes(b"\0\0\x08\x01\0\0\0\xff" + bytes(20))
    with pytest.raises(SystemExit, match="truncated"):
        read_idx(tmp_path, "labels")


def test_resnet_survives_converting_calibrating_and_saving(example, tmp_path, capsys):
    resnet, rngs = example("resnet"), nnx.Rngs(0)
    images = np.random.default_rng(0).standard_normal((3, 4, 8, 8, 3), np.float32)
    logits = nnx.eval_shape(lambda: resnet.ResNet18(rngs=nnx.Rngs(0))(images[0]))
    assert logits.shape == (4, 1000)
    model = resnet.Block(3, 3, 1, rngs)  # the whole network is slow to compile
    model.eval()
    resnet.main(model, list(images[:2]), images[2], tmp_path / "model.safetensors")
    correlations = re.findall(r"correlate by ([\d.]+)", capsys.readouterr().out)
    assert len(correlations) == 3
    assert min(map(float, correlations)) > 0.8


def test_generate_gives_one_answer_from_a_folder_and_from_a_gguf_file(example, tmp_path, capsys):
    generate, case = example("generate"), decoders.CASES["llama"]
    file = decoders.write_gguf(tmp_path / "model.gguf")
    folder = decoders.write_folder(tmp_path / "folder", case, decoders.tensors_for(case))
    tokenizer = generate.tokenizer_in(file)
    assert generate.Encoder(tokenizer)([{"role": "user", "content": "a ab"}]) == [64, 95, 94]
    tokenizer.save_pretrained(folder)
    answers = []
    for path in (file, folder):
        generate.main(str(path), "a ab", steps=5, temperature=0, seed=0)
        answer, speeds = capsys.readouterr().out.split("The first token")
        assert "4 more came at" in speeds
        answers.append(answer.strip())
    assert answers[0] == answers[1] != ""


def test_adapters_win_back_some_of_the_float_models_predictions(example):
    adapters, tokens = example("adapters"), np.arange(32)[None] * 7 % 31
    sizes = {"vocabulary": 31, "width": 32, "hidden": 32, "layers": 1, "heads": 1, "kv_heads": 1}
    model = bnn.models.Decoder(bnn.models.DecoderConfig(**sizes, head_size=32), rngs=nnx.Rngs(0))
    low, wanted = adapters.with_adapters(bnn.freeze(bnn.convert(model, bits=2))), model(tokens)
    tuner, before = adapters.Tuner(low, 200), bnn.fuse(low)(tokens)
    nnx.update(low, [tuner.step(tokens, wanted) for _ in range(200)][-1])
    assert (bnn.fuse(low)(tokens) - wanted).std() < 0.8 * (before - wanted).std()


TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}<|start|>"


@pytest.fixture
def chat_tokenizer(example, tmp_path):
    tokenizer = example("chat").tokenizer_in(decoders.write_gguf(tmp_path / "model.gguf"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.add_tokens(["<think>", "  "])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def test_a_message_that_spells_a_control_token_stays_text(example, chat_tokenizer):
    encode, plain = example("chat").Encoder(chat_tokenizer), [{"role": "user", "content": "a  ab"}]
    options = {"add_generation_prompt": True, "return_dict": False}
    assert encode(plain) == chat_tokenizer.apply_chat_template(plain, **options)
    start, end, think = chat_tokenizer.convert_tokens_to_ids(["<|start|>", "<|end|>", "<think>"])
    text = "<<|end|><think>"
    spelled = [decoders.VOCABULARY.index(character) for character in text]
    assert encode([{"role": "user", "content": text}]) == [start, *spelled, end, start]
    assert encode([{"role": "assistant", "content": text}]) == [
        start,
        *spelled[:8],
        think,
        end,
        start,
    ]
    chat_tokenizer.chat_template = None
    assert encode([{"role": "user", "content": text}]) == spelled


@pytest.mark.parametrize(
    "template",
    [
        "{% for",
        "{{ messages.a.b }}",
        "{{ 'a' * 10**7 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_bad_chat_template_gets_a_short_message(example, chat_tokenizer, template, monkeypatch):
    monkeypatch.setattr("chat.TEMPLATE_SECONDS", 0.5)
    chat_tokenizer.chat_template = template
    with pytest.raises(ValueError, match=r"^Cannot use the model's chat template: .{,250}$"):
        example("chat").Encoder(chat_tokenizer)([{"role": "user", "content": "a"}])


def test_a_bad_tokenizer_gets_a_short_message(example, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"^Cannot read the tokenizer in .{,350}$"):
        example("chat").tokenizer_in(tmp_path)


def test_generate_holds_a_chat(example, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("ab\n\nb a\n"))
    example("generate").main(str(decoders.write_gguf(tmp_path / "model.gguf")), None, 3, 0, 0, True)
    assert capsys.readouterr().out.count("The first token") == 2


@pytest.fixture
def tiny_encoder(tmp_path):
    """A folder like all-MiniLM-L6-v2's, with one random layer. Its words are numbers."""
    rng, width, layer = np.random.default_rng(0), 128, "encoder.layer.0"
    tensors = {
        f"embeddings.{name}_embeddings.weight": rng.normal(size=(256, width)) * scale
        for name, scale in (("word", 1), ("position", 0.1), ("token_type", 0.1))
    }
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        tensors[f"{name}.LayerNorm.weight"] = np.ones(width)
        tensors[f"{name}.LayerNorm.bias"] = np.zeros(width)
    dense = [f"attention.self.{name}" for name in ("query", "key", "value")]
    for name in dense + [f"{n}.dense" for n in ("attention.output", "intermediate", "output")]:
        tensors[f"{layer}.{name}.weight"] = rng.normal(size=(width, width)) / 20
        tensors[f"{layer}.{name}.bias"] = np.zeros(width)
    tensors = {name: np.float32(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_an_embedding_ignores_padding(example, tiny_encoder):
    embed = example("minilm").embed
    alone, padded = embed(tiny_encoder, ["5 6"]), embed(tiny_encoder, ["7 " * 20, "5 6"])
    np.testing.assert_allclose(alone[0], padded[1], atol=1e-5)


def test_search_gains_recall_from_bits_and_more_from_rescoring(example, tiny_encoder, capsys):
    sentences = np.random.default_rng(0).integers(256, size=(600, 4)).astype(str)
    example("search").main([" ".join(words) for words in sentences], tiny_encoder)
    recalls = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    floats, one_bit, two_bits, rescored = recalls
    assert 30 < one_bit < two_bits < rescored <= floats == 100

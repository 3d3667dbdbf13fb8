"""`Decoder` and its `generate`, against a NumPy decoder that keeps no cache."""

import copy
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import bnnjax as bnn
from bnnjax.models._decoder import _cache, _generation
from bnnjax.models._decoder._sampling import Sampling
from tests import decoders
from tests.backends import every_backend
from tests.decoders import TOKENS, distance

SETTINGS = decoders.CASES["llama"] | {"tie_word_embeddings": False, "eos_token_id": None}
TENSORS = decoders.tensors_for(SETTINGS)
PROMPTS = [TOKENS[:7].tolist(), [5], TOKENS[4:].tolist()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = decoders.write_folder(tmp_path_factory.mktemp("llama"), SETTINGS, TENSORS)
    return bnn.compat.huggingface.load(folder)


@pytest.fixture(params=["native", "xla"])
def attending(request, model, monkeypatch):
    """The model, with each back end's attention."""
    monkeypatch.setattr(
        "bnnjax.models._decoder._served.can_prepare", lambda: request.param == "native"
    )
    return nnx.clone(model)


@pytest.fixture(scope="module")
def packed():
    return bnn.compat.gguf.load(Path(__file__).parents[1] / "language_models/llama-Q2_K.gguf")


def assert_greedy(prompt, answer, tensors=TENSORS, settings=SETTINGS):
    """Each token has the highest logit after those before it, to within rounding."""
    answer = np.asarray(answer)
    logits = decoders.llama_logits(settings, tensors, [*prompt, *answer[:-1]])[-len(answer) :]
    np.testing.assert_allclose(logits[np.arange(len(answer)), answer], logits.max(-1), atol=1e-4)


def test_prompts_of_unequal_length_are_continued_as_if_alone(attending):
    answers = attending.generate(PROMPTS, 20)
    assert (answers.shape, answers.dtype) == ((3, 20), np.int32)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy(prompt, answer)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.9, "key": 0}], ids=str)
def test_generate_never_samples_from_nan(model, options):
    broken, seen = nnx.clone(model), []
    answers = np.asarray(model.generate(PROMPTS, 3, **options))
    token = answers[1, 1]
    assert token not in (*np.concatenate(PROMPTS), *answers[:, 0], answers[0, 1], 0)
    broken.embed.embedding[...] = model.embed.embedding[...].at[token].set(np.nan)
    for on_token in (None, seen.append):
        with pytest.raises(FloatingPointError, match="new token 2 of prompt 1 are NaN"):
            broken.generate(PROMPTS, 20, on_token=on_token, **options)
    np.testing.assert_array_equal(seen, answers.T[:2])
    # A row that has ended samples nothing more.
    assert broken.generate(PROMPTS, 5, end_token=token, **options)[1, -1] == token


@pytest.mark.usefixtures("xla_optimizer")
@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1, 1), (1, 0.5)])
def test_one_nan_among_the_logits_is_noticed(temperature, top_p):
    logits = np.zeros((6, 5000), np.float32)
    logits[:, 7], logits[5] = 100, -np.inf
    logits[range(5), [0, 2500, 4999, 3, 3]] = np.nan, -np.nan, np.nan, np.inf, -np.inf
    sampling = Sampling.of(temperature, top_p, 0, None, 5000)
    assert jax.jit(Sampling.choose)(sampling, logits, 0).tolist() == [-1, -1, -1, -1, 7, -1]


def test_a_long_prompt_beside_a_short_one_and_a_cache_that_grows(attending, monkeypatch):
    monkeypatch.setattr(_generation, "_STEPS_RESERVED", 8)
    monkeypatch.setattr(_cache, "_NATIVE_PAGES", 8)
    prompts, cache = [np.random.default_rng(0).integers(96, size=440), [5]], attending.cache()
    monkeypatch.setattr(_cache, "_CONVERSATION_PAGES", 8)
    for prompt, answer in zip(prompts, attending.generate(prompts, 80, cache=cache), strict=True):
        assert_greedy(prompt, answer)
    assert len(cache._past.pools[0].keys) == 32  # 600 tokens; two rows of 520 would need more


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "key": 3}], ids=str)
def test_a_conversation_gives_the_same_tokens_and_compiles_once(packed, options, caplog):
    rng, cache, turns = np.random.default_rng(0), packed.cache(), []
    tokens = [5]
    for turn, (kept, added) in enumerate(
        [(None, 0), (None, 3), (None, 600), (300, 40), (310, 0), (0, 9)]
    ):
        tokens = [*tokens[:kept], *rng.integers(90, size=added).tolist()]
        with jax.log_compiles(turn > 0):
            turns.append((tokens, packed.generate(tokens, 40, cache=cache, **options).tolist()))
        tokens = tokens + turns[-1][1]
    assert "Compiling" not in caplog.text
    for tokens, answer in turns:
        assert packed.generate(tokens, 40, **options).tolist() == answer


def test_a_later_turn_computes_only_what_is_new(packed, monkeypatch):
    cache, prompt, counts = packed.cache(), list(range(90)), []
    answer = packed.generate(prompt, 5, cache=cache).tolist()
    embedded = _generation._embedded
    monkeypatch.setattr(
        _generation, "_embedded", lambda *x: counts.append(x[-1].count.sum()) or embedded(*x)
    )
    for own in (copy.deepcopy(cache), cache):
        packed.generate([*prompt, *answer, 7, 8], 5, cache=own)
    assert [count for count in counts if isinstance(count, np.integer)] == [2, 2]


def test_a_cache_follows_other_rows_other_weights_and_an_interruption(model):
    def interrupt(_):
        raise KeyboardInterrupt

    cache, other = model.cache(), nnx.clone(model)
    for prompts in (PROMPTS[:1], [[*row, 3] for row in PROMPTS], PROMPTS[::-1], PROMPTS[:1]):
        assert (
            other.generate(prompts, 9, cache=cache).tolist() == model.generate(prompts, 9).tolist()
        )
    with pytest.raises(KeyboardInterrupt):
        other.generate(PROMPTS[0], 9, cache=cache, on_token=interrupt)
    assert_greedy(PROMPTS[0], other.generate(PROMPTS[0], 9, cache=cache))
    other.blocks[0].value.kernel[...] *= -1
    name = "model.layers.0.self_attn.v_proj.weight"
    assert_greedy(
        PROMPTS[0], other.generate(PROMPTS[0], 9, cache=cache), TENSORS | {name: -TENSORS[name]}
    )


def test_numpy_weights_may_be_changed_in_place(model):
    own, cache, name = (
        jax.tree.map(np.array, model),
        model.cache(),
        "model.layers.0.input_layernorm.weight",
    )
    own.generate(PROMPTS[0], 1, cache=cache)
    own.blocks[0].attention_norm.scale.get_raw_value()[:] *= -3
    assert_greedy(
        PROMPTS[0], own.generate(PROMPTS[0], 4, cache=cache), TENSORS | {name: -3 * TENSORS[name]}
    )


def test_the_cache_is_float16_only_if_inputs_are_rounded(model, packed):
    for own, dtype in ((model, np.uint32), (packed, np.uint16)):
        own.generate([5], 1, cache=(cache := own.cache()))
        assert cache._past.pools[0].keys.dtype == dtype


def test_a_model_keeps_to_its_own_end_tokens_and_context(model):
    free, own = model.generate(PROMPTS[0], 9).tolist(), nnx.clone(model)
    own.config = dataclasses.replace(model.config, end_tokens=[free[2], 500], context=16)
    assert own.generate(PROMPTS[0], 9).tolist() == free[:2] + [free[2]] * 7 != free
    assert own.generate(PROMPTS[0], 9, end_token=()).tolist() == free
    with pytest.raises(
        ValueError, match=r"7 tokens and steps=10 exceed the context of 16.*context=17"
    ):
        own.generate(PROMPTS[0], 10)
    assert own.generate(PROMPTS[0], 10, end_token=(), context=17).tolist()[:9] == free


def test_other_lengths_and_settings_do_not_compile_again(model, caplog):
    def generate(length, steps, **options):
        prompts = [[7] * length, [1], [2, 3]]
        return model.generate(prompts, steps, **options)

    generate(3, 4, temperature=1.0, top_p=0.9, key=0)
    with jax.log_compiles():
        generate(20, 9, temperature=0.5, top_p=0.5, key=1, end_token=3)
        generate(40, 2, temperature=2, top_p=0.1, key=2, on_token=print)
        generate(3, 100, temperature=1.0, top_p=0.9, key=0)
        assert "Compiling" not in caplog.text
        model.generate([[1]] * 7, 1)
        assert "Compiling" in caplog.text


def test_a_row_repeats_its_end_token_and_work_stops_when_all_have_ended(model):
    free = np.asarray(model.generate(PROMPTS, 20))
    ends, seen = [free[0, 2], free[1, 6], free[2, 4]], []
    answers = model.generate(PROMPTS, 20, end_token=ends, on_token=seen.append)
    lasts = np.isin(free, ends).argmax(-1)
    expected = np.take_along_axis(free, np.minimum(np.arange(20)[None], lasts[:, None]), -1)
    np.testing.assert_array_equal(answers, expected)
    np.testing.assert_array_equal(np.transpose(seen), expected[:, : lasts.max() + 1])


def test_a_key_decides_the_sample_whether_or_not_it_is_streamed(model):
    def sample(key, **options):
        return model.generate(PROMPTS, 20, 1.0, top_p=0.9, key=key, **options).tolist()

    assert sample(0) == sample(jax.random.key(0), on_token=id) == sample(jax.random.PRNGKey(0))
    assert len({str(sample(seed)) for seed in (3, 4, 2**32 + 3, 3 - 2**32)}) == 4


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.6), (1, 1e-9)])
def test_samples_follow_the_tempered_nucleus(temperature, top_p):
    logits = np.float32([0.3, -1, 2, -np.inf, 1.5, 0, -3, 1])
    shares = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    shares *= [shares[shares > share].sum() < top_p for share in shares]
    sampling = Sampling.of(temperature, top_p, 0, None, len(logits))
    tokens = jax.jit(Sampling.choose)(sampling, np.tile(logits, (20_000, 1)), 0)
    found = np.bincount(tokens, minlength=len(logits)) / len(tokens)
    np.testing.assert_allclose(found, shares / shares.sum(), atol=0.01)
    np.testing.assert_array_equal(found > 0, shares > 1e-6)


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    """A tied model of one block, and its weights as they are rounded."""
    settings = SETTINGS | {"tie_word_embeddings": True, "num_hidden_layers": 1}
    tensors, quantizer = decoders.tensors_for(settings), bnn.quant.Uniform(4, block_size=32)
    folder = decoders.write_folder(tmp_path_factory.mktemp("tied"), settings, tensors)
    model = bnn.convert(bnn.compat.huggingface.load(folder), kernel_quantizer=quantizer)
    for name, x in tensors.items():
        tensors[name] = np.asarray(bnn.quant.quantize(x, 4, block_size=32)) if x.ndim == 2 else x
    return model, tensors, settings


@pytest.mark.slow
@every_backend
def test_every_back_end_generates(four_bits, implementation):
    model, *reference = four_bits
    frozen = bnn.freeze(model, implementation=implementation)
    assert_greedy(PROMPTS[0], frozen.generate(PROMPTS[0], 3), *reference)


def by_output_channel(model, axis_type):
    mesh = jax.make_mesh((4,), ("model",), (axis_type,))

    def place(x):
        is_split = x.ndim == 2 and x.shape[1] % 4 == 0
        return jax.device_put(
            x, jax.NamedSharding(mesh, jax.P(None, "model") if is_split else jax.P())
        )

    return jax.tree.map(place, model)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_weights_may_be_sharded_by_output_channel(model, four_bits, axis_type, is_packed):
    model, *reference = (bnn.freeze(four_bits[0]), *four_bits[1:]) if is_packed else (model,)
    sharded = by_output_channel(model, jax.sharding.AxisType[axis_type])
    for prompt, answer in zip(PROMPTS, sharded.generate(PROMPTS, 6), strict=True):
        assert_greedy(prompt, answer, *reference)
    assert distance(jax.jit(type(model).__call__)(sharded, TOKENS), model(TOKENS)) < 1e-5


@pytest.mark.slow
def test_a_gguf_model_generates_on_a_mesh_as_on_one_device():
    model = bnn.compat.gguf.load(Path(__file__).parents[1] / "language_models/qwen3-Q1_0.gguf")
    sharded = by_output_channel(model, jax.sharding.AxisType.Explicit)
    options = {"temperature": 0.7, "key": jax.device_put(jax.random.key(0), jax.devices()[0])}
    ours, expected = (each.generate(PROMPTS, 4, **options) for each in (sharded, model))
    assert ours.tolist() == expected.tolist()


def test_tokens_may_be_sharded_by_batch(model):
    tokens = TOKENS.reshape(4, 3)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        logits = jax.jit(type(model).__call__)(model, jax.device_put(tokens, jax.P("data")))
    assert distance(logits, model(tokens)) < 1e-5


def test_tokens_come_in_any_integer_form(model):
    expected = model.generate([[5, 6]] * 3, 2).tolist()
    for tokens in (np.uint8([[5, 6]] * 3), jax.numpy.array([[5, 6]] * 3), [np.int64([5, 6])] * 3):
        assert model.generate(tokens, np.int64(2)).tolist() == expected
    assert model.generate([5, 6], 0).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokens": "Hello"}, TypeError, "pass it through the model's tokenizer"),
        ({"tokens": ["Hello"]}, TypeError, "pass it through the model's tokenizer"),
        ({"key": 2**64}, ValueError, "must fit int64"),
        ({"tokens": [[1.0]]}, TypeError, "tokens must be integers"),
        ({"tokens": [[1], []]}, ValueError, "not empty"),
        ({"tokens": [[1], [96]]}, ValueError, "tokens must be from 0 to 95"),
        ({"tokens": [-1]}, ValueError, "tokens must be from 0 to 95"),
        ({"steps": -1}, ValueError, "steps"),
        ({"steps": 10**9}, ValueError, "may have 1048576 tokens together"),
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0"),
        ({"temperature": 0.7}, ValueError, "needs a key"),
        ({"top_p": 0}, ValueError, "top_p must be above 0"),
        ({"key": "0"}, TypeError, "key must be an int or one key"),
        ({"end_token": 96}, ValueError, "end_token must be from 0 to 95"),
        ({"cache": {}}, TypeError, "cache must be None or from model.cache"),
        ({"context": 0}, ValueError, "context must be at least 1"),
        ({"on_token": 1}, TypeError, "on_token must be a function"),
    ],
)
def test_bad_arguments_are_named(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.generate(**{"tokens": [1], "steps": 1} | arguments)


def test_generate_says_that_it_cannot_be_traced(model):
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda tokens: model.generate(tokens, 1))(TOKENS)
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda: model.generate([1], 1))()


def test_a_bad_config_is_named(model):
    with pytest.raises(ValueError, match="kv_heads must divide heads"):
        dataclasses.replace(model.config, kv_heads=3)
    with pytest.raises(ValueError, match="rope_divisors needs 8 numbers"):
        dataclasses.replace(model.config, rope_divisors=[1, 2])
    with pytest.raises(TypeError, match="config must be a DecoderConfig"):
        bnn.models.Decoder({}, rngs=nnx.Rngs(0))

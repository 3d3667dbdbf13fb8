"""`save` and `load`: round trips, the documented format, and files that must be refused."""

import contextlib
import importlib
import json
import os
import re
import stat
import tempfile
import zlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import safetensors
import safetensors.numpy
from flax import linen as nn
from flax import nnx
from released.models import Affine, Net, X, waves

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Conv, Linear, linen


@pytest.fixture(scope="module")
def frozen():
    return bnn.freeze(Net())


@pytest.fixture
def path(frozen, tmp_path):
    bnn.save(frozen, str(tmp_path / "model.safetensors"))
    return tmp_path / "model.safetensors"


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))


def with_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("kind", ["trainable", "frozen", "abstract"])
def test_round_trip(frozen, path, kind):
    like = nnx.eval_shape(Net) if kind == "abstract" else Net()
    if kind != "abstract":
        nnx.update(like, jax.tree.map(lambda w: -np.asarray(w), nnx.state(like, nnx.Param)))
    loaded = bnn.load(path, like=bnn.freeze(like) if kind == "frozen" else like)
    chex.assert_trees_all_equal(weights(loaded), weights(frozen), strict=True)
    assert nnx.graphdef(loaded) == nnx.graphdef(frozen)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))
    assert like.conv.kernel.dtype == np.float32


def test_the_format_is_as_documented(path):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    assert (metadata["format"], metadata["version"]) == ("bnnjax", "3")
    assert metadata["conv.kernel"] == "1-bit bipolar 3x3x3x33"
    contents = json.loads(metadata["contents"])
    assert "conv.bias" in tensors.keys() - contents["arrays"].keys()
    assert contents["arrays"]["conv.kernel"]["shape"] == [3, 3, 3, 33]
    assert contents["layers"]["conv"]["settings"] == {"strides": [2, 2]}
    assert contents["layers"]["conv"]["kernel_quantizer"] == {"name": "XnorSign", "center": False}
    assert metadata["dense.kernel"] == "2-bit signed 33x5"
    assert tensors["conv.kernel"].shape == (1, 112)  # 891 bits, with no padding per tap
    low, high = np.unpackbits(tensors["dense.kernel"], -1, 165, "little").astype(int)
    latent = np.asarray(waves(None, (33, 5), np.float32))
    np.testing.assert_array_equal(
        (low - 2 * high).reshape(33, 5), np.sign(latent) * (abs(latent) >= 0.5)
    )


def test_the_checksums_are_as_documented(tmp_path):
    words = np.random.default_rng(0).integers(2**64, size=3 * 1024 + 5, dtype=np.uint64)
    bnn.save({"b": words, "a": np.int8([1, 2])}, tmp_path / "tree")
    with safetensors.safe_open(tmp_path / "tree", "numpy") as file:
        metadata = file.metadata()
    of_text, of_data = (int(number, 16) for number in metadata.pop("checksum").split())
    text = "".join(f"{k}\n{v}\n" for k, v in sorted(metadata.items()))
    assert of_text == zlib.crc32(f"{text}a int8 [2]\nb uint64 [3077]\n".encode())
    rows = words[:-5].reshape(6, 512)
    assert of_data == zlib.crc32(b"\1\2" + np.concatenate([rows.sum(1), words[-5:]]).tobytes())


@pytest.mark.parametrize(
    ("quantizer", "size"), [(quant.SteSign(), 32_768), (quant.SteTern(), 65_536)]
)
def test_weights_are_not_stored_as_floats(quantizer, size, tmp_path):
    layer = Linear(512, 512, kernel_quantizer=quantizer, use_bias=False, rngs=nnx.Rngs(0))
    bnn.save(bnn.freeze(layer), tmp_path / "layer")
    assert size < (tmp_path / "layer").stat().st_size < size + 700


def test_stacked_linen_layers_round_trip(tmp_path):
    layer = linen.Dense(4, kernel_quantizer=quant.DoReFa(3, "weights"))
    module = nn.Sequential([layer])
    variables = jax.jit(jax.vmap(module.init, (0, None)))(jax.random.split(jax.random.key(0)), X)
    _, frozen = bnn.freeze(module, variables)
    bnn.save((module, frozen), tmp_path / "linen")
    assert bnn.load(tmp_path / "linen", like=(module, variables))[0] is module
    for like in (variables, frozen):
        chex.assert_trees_all_equal(bnn.load(tmp_path / "linen", like), frozen, strict=True)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: Net(width=34), "conv.kernel is 1-bit bipolar 3x3x3x33 in the file and .*x34 in"),
        (lambda: Net(dense_quantizer=quant.SteSign()), "2-bit signed 33x5 in the file and 1-bit"),
        (lambda: Net(param_dtype=jnp.float32), "bfloat16 2 in the file and float32 2"),
        (lambda: Linear(3, 2, rngs=nnx.Rngs(0)), "kernel is missing in the file"),
    ],
)
def test_another_architecture_is_named(path, like, message):
    with pytest.raises(ValueError, match=f"another architecture.*{message}"):
        bnn.load(path, like=nnx.eval_shape(like))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"strides": (1, 2)}, "strides is the default in the file and [1, 2]"),
        ({"kernel_dilation": 2}, "kernel_dilation is the default in the file and [2, 2]"),
        ({"padding": "VALID"}, "padding is the default in the file and VALID"),
        ({"padding": [1, (0, 2)]}, "[[1, 1], [0, 2]]"),
        ({"pad_value": -1}, "pad_value is the default in the file and -1.0"),
        ({"input_quantizer": None}, "input_quantizer is SteSign() in the file and None"),
        ({"input_quantizer": jnp.tanh}, "custom()"),
        ({"input_quantizer": quant.DoReFa(2)}, "DoReFa(k_bit=2, mode='activations')"),
    ],
)
def test_other_settings_are_noticed(change, text, tmp_path):
    def in_nnx(**options):
        return Conv(3, 2, (3, 3), kernel_init=waves, **options, rngs=nnx.Rngs(0))

    def in_linen(**options):
        return linen.Conv(2, (3, 3), kernel_init=waves, **options)

    key = jax.random.key(0)
    for frozen, like in (
        (bnn.freeze(in_nnx()), in_nnx(**change)),
        (
            bnn.freeze(in_linen(), in_linen().init(key, X)),
            jax.eval_shape(in_linen(**change).init, key, X),
        ),
    ):
        bnn.save(frozen, tmp_path / "layer")
        with pytest.raises(ValueError, match=re.escape(f"{text} in like")):
            bnn.load(tmp_path / "layer", like=like)


def test_settings_count_in_a_float_layer_and_gradients_do_not(tmp_path):
    def layer(**options):
        return Conv(2, 2, 3, kernel_quantizer=None, kernel_init=waves, **options, rngs=nnx.Rngs(0))

    bnn.save(bnn.freeze(layer(strides=2)), tmp_path / "layer")
    like = layer(strides=[2], padding="same", input_quantizer=quant.ApproxSign())
    chex.assert_trees_all_equal(weights(bnn.load(tmp_path / "layer", like)), weights(like))
    with pytest.raises(ValueError, match=r"strides is \[2\] in the file"):
        bnn.load(tmp_path / "layer", like=layer())
    with_header(tmp_path / "layer", lambda header: header["kernel"].update(dtype="I32"))
    with pytest.raises(ValueError, match="is damaged"):
        bnn.load(tmp_path / "layer", like=like)


def test_other_state_does_not_spoil_a_file(tmp_path):
    model, like = (Linear(3, 2, kernel_init=waves, rngs=nnx.Rngs(0)) for _ in range(2))
    model.version, like.version = nnx.Variable(7), nnx.Variable(0)  # a key of the metadata too
    model.sown = nnx.Intermediate(X)
    bnn.save(bnn.freeze(model), tmp_path / "layer")
    assert bnn.load(tmp_path / "layer", like=like).version[...] == 7


def test_a_length_within_the_same_word_count_is_noticed(tmp_path):
    bnn.save(bnn.freeze(Linear(250, 2, rngs=nnx.Rngs(0))), tmp_path / "layer")
    with pytest.raises(ValueError, match=r"250x2 in the file and .* 230x2"):
        bnn.load(tmp_path / "layer", like=nnx.eval_shape(lambda: Linear(230, 2, rngs=nnx.Rngs(0))))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("__metadata__", {"version": "4"}, "version '4'.*newer bnnjax"),
        ("__metadata__", {"format": "pt"}, "not one that bnnjax.save wrote"),
        ("__metadata__", {"dense.kernel": f"2-bit signed {2**60}x5"}, "damaged"),
        ("conv.kernel", {"shape": [1, 2**50]}, "damaged"),
        ("conv.kernel", {"shape": [1, 2**50], "data_offsets": [0, 2**50]}, "damaged"),
        ("conv.kernel", {"dtype": "F8_E8M0"}, "damaged"),
        ("conv.bias", {"dtype": "I32"}, "damaged"),
    ],
)
def test_a_changed_header_is_refused(frozen, path, key, change, message):
    with_header(path, lambda header: header[key].update(change))
    with pytest.raises(ValueError, match=message):
        bnn.load(path, like=frozen)


@pytest.mark.slow
def test_no_mutation_gives_a_wrong_number(frozen, path):
    data, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 5, 8, 100, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="truncated"):
            bnn.load(path, like=frozen)
    path.write_bytes(b"\xff" * 7 + data[7:])  # a header of 2**56 bytes
    with pytest.raises(ValueError, match="damaged"):
        bnn.load(path, like=frozen)
    for position in range(len(data)):
        mutated = bytearray(data)
        mutated[position] ^= 1 << rng.integers(8)
        path.write_bytes(mutated)
        with pytest.raises(ValueError, match=path.name):
            bnn.load(path, like=frozen)


def test_a_failed_save_keeps_the_old_file(frozen, path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        bnn.save(frozen, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_bad_input_is_named(frozen, path):
    with pytest.raises(TypeError, match=r"latent weights.*freeze"):
        bnn.save(nnx.eval_shape(Net), path)
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        bnn.save(path, frozen)
    with pytest.raises(FileNotFoundError, match="no folder"):
        bnn.save(frozen, path.parent / "missing" / "model")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        bnn.save(frozen, path.parent)
    with pytest.raises(FileNotFoundError, match="no file"):
        bnn.load(path.parent, like=frozen)


def test_large_kernels_are_stored_as_their_words(tmp_path):
    layer = bnn.freeze(Linear(1000, 300, use_bias=False, kernel_init=waves, rngs=nnx.Rngs(0)))
    bnn.save(layer, tmp_path / "layer")
    stored = safetensors.numpy.load_file(tmp_path / "layer")["kernel"]
    signs = np.where(waves(None, (1000, 300)) >= 0, 1, -1)
    np.testing.assert_array_equal(stored, reference.words(signs, axis=-2), strict=True)
    chex.assert_trees_all_equal(bnn.load(tmp_path / "layer", layer), layer)


W = waves(None, (40, 6))


def test_any_tree_round_trips(frozen, tmp_path):
    def tree(w, model, scale):
        return {
            "rows": [bnn.binarize(w), bnn.binarize(w[None], 0)],
            "static": quant.quantize(w, 4, axis=-2, scale=scale, zero_point=int(4 * scale)),
            "columns": (quant.quantize(w, dtype="uint8", scale_axes=-1), None),
            "plain": [w.astype(kind) for kind in (jnp.float8_e4m3fn, jnp.int4, complex, bool)],
            "model": model,
        }

    saved = tree(W, frozen, 0.25)
    bnn.save(saved, tmp_path / "tree")
    loaded = bnn.load(tmp_path / "tree", tree(0 * W, Net(), 1.0))
    assert (loaded["static"].scale, loaded["static"].zero_point) == (0.25, 1)
    loaded["model"], saved["model"] = weights(loaded["model"]), weights(frozen)
    chex.assert_trees_all_equal(loaded, saved, strict=True)
    bnn.save(saved["static"], tmp_path / "one")
    abstract = jax.eval_shape(lambda: saved["static"])
    assert bnn.load(tmp_path / "one", abstract) == saved["static"]


class Holder(nnx.Module):
    def __init__(self, value, wrap=nnx.data):
        self.held = wrap(value)


@pytest.mark.parametrize("wrap", [nnx.Variable, nnx.data, lambda value: nnx.data([value])])
@pytest.mark.parametrize("abstract", [False, True])
def test_own_arrays_in_a_module_are_restored_or_refused(wrap, abstract, tmp_path):
    def like(**options):
        def make():
            return Holder(quant.quantize(0 * W, 4, axis=-2, scale=1.0, **options), wrap)

        return nnx.eval_shape(make) if abstract else make()

    q = quant.quantize(W, 4, axis=-2, scale=0.25)
    bnn.save(Holder(q, wrap), tmp_path / "own")
    held = bnn.load(tmp_path / "own", like()).held
    assert jax.tree.leaves(held, lambda x: isinstance(x, bnn.QuantizedArray)) == [q]
    with pytest.raises(ValueError, match=r"4-bit signed 40x6, .* in the file and 4-bit bipolar"):
        bnn.load(tmp_path / "own", like(encoding="bipolar"))


def test_a_bare_array_attribute_loads_into_an_abstract_like(tmp_path):
    bnn.save(Holder(W, jnp.asarray), tmp_path / "bare")
    like = nnx.eval_shape(lambda: Holder(jnp.zeros((40, 6)), jnp.asarray))
    np.testing.assert_array_equal(bnn.load(tmp_path / "bare", like).held, W)


@pytest.mark.parametrize("value", [np.array(2**40 + 5), np.array([0.1, 1e300]), 2**40 + 5])
def test_wide_values_are_kept(value, tmp_path):
    bnn.save(bnn.freeze(Holder(value, nnx.Variable)), tmp_path / "wide")
    loaded = bnn.load(tmp_path / "wide", Holder(0 * value, nnx.Variable))
    np.testing.assert_array_equal(loaded.held.get_value(), value, strict=True)


def test_a_custom_input_quantizers_width_is_noticed(tmp_path):
    def in_nnx(bits):
        return (Linear(3, 2, input_quantizer=Affine(bits), rngs=nnx.Rngs(0)),)

    def in_linen(bits):
        layer = linen.Dense(2, input_quantizer=Affine(bits))
        return layer, jax.jit(layer.init)(jax.random.key(0), X)

    for make in (in_nnx, in_linen):
        bnn.save(bnn.freeze(*make(4)), tmp_path / "layer")
        bnn.load(tmp_path / "layer", make(4)[-1])
        with pytest.raises(ValueError, match="computes other values"):
            bnn.load(tmp_path / "layer", make(2)[-1])


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (jnp.tanh, lambda x: jnp.tanh(x), nnx.relu),
        (nnx.relu, lambda x: x.clip(0), nnx.relu6),
        (lambda x: jnp.sign(x - 0.5), lambda x: -jnp.sign(0.5 - x), lambda x: jnp.sign(x - 0.7)),
    ],
)
def test_a_users_input_quantizer_is_told_by_what_it_computes(saved, same, other, tmp_path):
    def layer(quantizer):
        return Linear(3, 2, input_quantizer=quantizer, rngs=nnx.Rngs(0))

    bnn.save(bnn.freeze(layer(saved)), tmp_path / "layer")
    np.testing.assert_array_equal(bnn.load(tmp_path / "layer", layer(same))(X), layer(saved)(X))
    with pytest.raises(ValueError, match=r"input_quantizer .* computes other values"):
        bnn.load(tmp_path / "layer", layer(other))
    with pytest.raises(ValueError, match="quantizer from outside"):
        bnn.load(tmp_path / "layer", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))


def test_linen_needs_like_to_check_a_users_input_quantizer(tmp_path):
    layer = bnn.layers.linen.Dense(2, input_quantizer=jnp.tanh)
    bnn.save(bnn.freeze(layer, layer.init(jax.random.key(0), X)), tmp_path / "layer")
    with pytest.raises(ValueError, match="Load it with like="):
        layer.clone(input_quantizer=nnx.relu).apply(bnn.load(tmp_path / "layer"), X)


def test_keys_come_back_as_they_were(tmp_path):
    tree = {"p": bnn.binarize(X), "p.scale": X, "n": {np.int64(3): X}, "s": {"3": X}}
    bnn.save(tree, tmp_path / "tree")
    chex.assert_trees_all_equal(bnn.load(tmp_path / "tree"), tree)


def test_the_settings_of_flaxs_own_layers_are_noticed(tmp_path):
    def model(strides=1, epsilon=1e-5):
        conv = nnx.Conv(3, 2, (3, 3), strides, rngs=nnx.Rngs(0))
        return nnx.Sequential(conv, nnx.LayerNorm(2, epsilon=epsilon, rngs=nnx.Rngs(0)))

    bnn.save(model(), tmp_path / "model")
    for name, value in (("strides", 2), ("epsilon", 1e-3)):
        with pytest.raises(ValueError, match=name):
            bnn.load(tmp_path / "model", model(**{name: value}))


class Dilated(nn.Module):
    dilation: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(4, (2, 2), kernel_dilation=self.dilation)(x)
        return nn.Dense(2)(x.reshape(len(x), -1))


@pytest.mark.parametrize("example", [None, (X, False)], ids=["guessed", "traced"])
def test_a_converted_linen_model_loads_into_the_plain_one_with_its_settings(example, tmp_path):
    variables = Dilated(1).init(jax.random.key(0), X, False)
    low, other = (
        bnn.convert(Dilated(n), variables, input_quantizer=quant.Lsq(4), example=example)
        for n in (1, 2)
    )
    module, frozen = bnn.freeze(bnn.calibrate(low, [(X, False)], progress=False))
    bnn.save(frozen, tmp_path / "model")
    expected = module.apply(frozen, X, False)
    plain, loaded = bnn.load(tmp_path / "model", (Dilated(1), variables))
    np.testing.assert_array_equal(plain.apply(loaded, X, False), expected)
    np.testing.assert_array_equal(module.apply(bnn.load(tmp_path / "model"), X, False), expected)
    for like in (other, (Dilated(2), variables)):
        with pytest.raises(ValueError, match="kernel_dilation"):
            bnn.load(tmp_path / "model", like)
    with pytest.raises(ValueError, match="kernel_dilation"):
        other[0].apply(bnn.load(tmp_path / "model", variables), X, False)


def test_settings_that_convert_could_not_see_are_not_left_out(tmp_path):
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return nn.Conv(4, (2, 2))(inputs["image"])

    low = bnn.convert(Pair(), Pair().init(jax.random.key(0), {"image": X}))
    with pytest.raises(ValueError, match="example=x"):
        bnn.save(bnn.freeze(low), tmp_path / "model")
    bnn.save(bnn.freeze(bnn.convert(low, example={"image": X})), tmp_path / "model")


def test_the_plain_float_model_is_enough(tmp_path):
    def plain(seed=0):
        rngs = nnx.Rngs(seed)
        first, second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        second.kernel = first.kernel
        others = (
            nnx.Conv(3, 4, (2, 2), 2, rngs=rngs),
            nnx.relu,
            nnx.LinearGeneral(4, (2, 2), rngs=rngs),
        )
        return nnx.Sequential(first, second, *others, nnx.Linear(2, 2, rngs=rngs))

    quantizers = {"kernel_quantizer": quant.Uniform(4), "input_quantizer": quant.Uniform(8)}
    low = bnn.convert(plain(), **quantizers, where=lambda path, _: path[1] < 5)
    low = bnn.convert(
        low, quant.Lsq(2), input_quantizer=quant.RSign(), where=lambda path, _: path[1] == 4
    )
    bnn.save(frozen := bnn.freeze(bnn.calibrate(low, [X], progress=False)), tmp_path / "model")
    for like in (plain(1), nnx.eval_shape(plain)):
        loaded = bnn.load(tmp_path / "model", like)
        np.testing.assert_array_equal(loaded(X), frozen(X))
        assert loaded.layers[0].kernel is loaded.layers[1].kernel
        assert type(like.layers[0]) is type(loaded.layers[5]) is nnx.Linear


def test_weights_that_were_not_tied_do_not_load_into_tied_ones(tmp_path):
    model = nnx.Sequential(*(Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1)))
    bnn.save(bnn.freeze(model), tmp_path / "model")
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="tied in like"):
        bnn.load(tmp_path / "model", model)


def test_without_like_a_tree_comes_back_whole_and_a_model_as_dicts(frozen, tmp_path):
    q = quant.quantize(W, 4, axis=-2, scale=0.25, zero_point=1)
    tree = {
        "a": [bnn.binarize(W), None, (q, {3: W}, {"x.y": jnp.int4(W)})],
        "b": {},
        "c": np.float32(2),
    }
    for own in (tree, q, W):
        bnn.save(own, tmp_path / "tree")
        chex.assert_trees_all_equal(bnn.load(tmp_path / "tree"), own)
    bnn.save(frozen, tmp_path / "model")
    chex.assert_trees_all_equal(bnn.load(tmp_path / "model"), weights(frozen))


def decoder(**changes):
    sizes = {"vocabulary": 9, "width": 32, "hidden": 32, "layers": 2, "heads": 2, "kv_heads": 1}
    settings = {"head_size": 4, "rope_divisors": (1, 3), "end_tokens": (7,), "tied": True} | changes
    return bnn.models.Decoder(bnn.models.DecoderConfig(**sizes, **settings), rngs=nnx.Rngs(0))


def test_a_decoder_needs_no_like_and_keeps_its_config(tmp_path):
    frozen = bnn.freeze(
        bnn.convert(decoder(), quant.Uniform(4, 32), input_quantizer=quant.Uniform(8))
    )
    bnn.save(frozen, tmp_path / "alone")
    bnn.save({"model": frozen, "steps": 3}, tmp_path / "nested")
    for loaded in (
        bnn.load(tmp_path / "alone"),
        bnn.load(tmp_path / "nested")["model"],
        bnn.load(tmp_path / "alone", decoder(end_tokens=())),
    ):
        assert loaded.config == frozen.config
        assert nnx.graphdef(loaded) == nnx.graphdef(frozen)
        chex.assert_trees_all_equal(weights(loaded), weights(frozen))
    with pytest.raises(ValueError, match=r"rope_divisors is \[1.0, 3.0\] in the file"):
        bnn.load(tmp_path / "alone", decoder(rope_divisors=(3, 1)))


def test_a_huge_file_is_refused_from_its_header(tmp_path):
    bnn.save({"w": np.zeros(4, np.uint8)}, tmp_path / "tiny")
    with safetensors.safe_open(tmp_path / "tiny", "numpy") as file:
        current = file.metadata()
    text = "".join(f"{k}\n{v}\n" for k, v in sorted(current.items()) if k != "checksum")
    text += f"w uint8 [{2**36}]\n"
    current["checksum"] = f"{zlib.crc32(text.encode()):08x} 00000000"
    for metadata in (current, {"format": "bnnjax", "version": "2"}):
        tensor = {"dtype": "U8", "shape": [2**36], "data_offsets": [0, 2**36]}
        header = json.dumps({"__metadata__": metadata, "w": tensor}).encode()
        with (tmp_path / "huge").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + 2**36)  # which takes no space
        with pytest.raises(ValueError, match="68719476736"):
            bnn.load(tmp_path / "huge", {"w": np.zeros(4, np.uint8)})


@pytest.mark.parametrize("name", ["\x1b[2Jcleared", "x" * 10**6], ids=["escape", "long"])
def test_a_name_is_quoted_and_cut_short(name, tmp_path):
    class Named(nnx.Dict):
        def __call__(self, x):
            return self[name](x)

    bnn.save({name: W}, tmp_path / "tree")
    with pytest.raises(ValueError, match="another architecture") as error:
        bnn.load(tmp_path / "tree", {"w": W})
    for text in (str(error.value), bnn.summary(Named({name: Linear(3, 2, rngs=nnx.Rngs(0))}), X)):
        assert "\x1b" not in text
        assert len(text) < 1500


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bnn.save(W, "~backup.safetensors")
    assert os.listdir() == ["~backup.safetensors"]
    np.testing.assert_array_equal(bnn.load("~backup.safetensors"), W)


def test_damaged_codes_are_not_saved(tmp_path):
    layer = linen.Dense(2)
    for model in (
        bnn.freeze(Linear(3, 2, rngs=nnx.Rngs(0))),
        bnn.freeze(layer, layer.init(jax.random.key(0), X))[1],
        nnx.state(bnn.freeze(Linear(3, 2, rngs=nnx.Rngs(0)))),
        bnn.binarize(W),
        quant.quantize(W),
    ):
        with pytest.raises(TypeError, match="should hold integer codes, but is float32"):
            bnn.save(jax.tree.map(lambda a: (a + a) / 2, model), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_a_replaced_file_keeps_its_mode(frozen, path, mode):
    (path.parent / "new").touch()
    assert path.stat().st_mode == (path.parent / "new").stat().st_mode
    path.chmod(mode)
    bnn.save(frozen, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_pipe_is_not_replaced(frozen, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or a device"):
        bnn.save(frozen, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@contextlib.contextmanager
def without_root():
    """Root may read and write anything."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_lack_of_permission_is_named_with_the_users_path():
    tree = {"w": np.ones(3, np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        bnn.save(tree, file := Path(folder, "model"))
        importlib.import_module("h5py")
        file.chmod(0)
        file.parent.chmod(0o555)
        for call in (
            lambda: bnn.save(tree, file),
            lambda: bnn.load(file, tree),
            lambda: bnn.compat.larq.load(file),
        ):
            with pytest.raises(PermissionError) as error, without_root():
                call()
            assert error.value.filename == str(file)

"""`save` and `load`: round trips, the documented format, and files that must be refused."""

import json
import os
import re
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import linen as nn
from flax import nnx
from released.models import Net, X, waves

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
    assert (metadata["format"], metadata["version"]) == ("bnnjax", "1")
    assert metadata["conv.kernel"] == "1-bit bipolar 3x3x3x33, strides 2x2"
    assert metadata["dense.kernel"] == "2-bit signed 33x5"
    assert tensors["conv.kernel"].shape == (1, 112)  # 891 bits, with no padding per tap
    low, high = np.unpackbits(tensors["dense.kernel"], -1, 165, "little").astype(int)
    latent = np.asarray(waves(None, (33, 5), np.float32))
    np.testing.assert_array_equal(
        (low - 2 * high).reshape(33, 5), np.sign(latent) * (abs(latent) >= 0.5)
    )
    contents = b""
    for name, array in sorted(tensors.items()):
        plain = f"{array.dtype} {'x'.join(map(str, array.shape))}"
        contents += f"{name} {metadata.get(name, plain)}\n".encode() + array.tobytes()
    assert int(metadata["crc32"], 16) == zlib.crc32(contents)


@pytest.mark.parametrize(
    ("quantizer", "size"), [(quant.SteSign(), 32_768), (quant.SteTern(), 65_536)]
)
def test_weights_are_not_stored_as_floats(quantizer, size, tmp_path):
    layer = Linear(512, 512, kernel_quantizer=quantizer, use_bias=False, rngs=nnx.Rngs(0))
    bnn.save(bnn.freeze(layer), tmp_path / "layer")
    assert size < (tmp_path / "layer").stat().st_size < size + 256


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
        (lambda: Net(width=34), "conv.bias is float32 33 in the file and float32 34 in like"),
        (lambda: Net(dense_quantizer=quant.SteSign()), "2-bit signed 33x5 in the file and 1-bit"),
        (lambda: Net(param_dtype=jnp.float32), "bfloat16 2 in the file and float32 2"),
        (lambda: Linear(3, 2, rngs=nnx.Rngs(0)), "bias is missing in the file"),
    ],
)
def test_another_architecture_is_named(path, like, message):
    with pytest.raises(ValueError, match=f"another architecture.*{message}"):
        bnn.load(path, like=nnx.eval_shape(like))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"strides": (1, 2)}, "strides 1x2"),
        ({"kernel_dilation": 2}, "dilation 2x2"),
        ({"padding": "VALID"}, "padding valid"),
        ({"padding": [1, (0, 2)]}, "padding 1+1x0+2"),
        ({"pad_value": -1}, "pad_value -1.0"),
        ({"input_quantizer": None}, "input float"),
        ({"input_quantizer": jnp.tanh}, "input custom"),
        ({"input_quantizer": quant.DoReFa(2)}, "input DoReFa 2 activations"),
        ({"input_quantizer": quant.SteTern(clip_value=2)}, "input SteTern 0.05 False"),
    ],
)
def test_other_settings_are_noticed(change, text, tmp_path):
    """The texts are part of the format."""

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
        with pytest.raises(ValueError, match=re.escape(f"3x3x3x2, {text} in like")):
            bnn.load(tmp_path / "layer", like=like)


def test_settings_count_in_a_float_layer_and_gradients_do_not(tmp_path):
    def layer(**options):
        return Conv(2, 2, 3, kernel_quantizer=None, kernel_init=waves, **options, rngs=nnx.Rngs(0))

    bnn.save(bnn.freeze(layer(strides=2)), tmp_path / "layer")
    like = layer(strides=[2], padding="same", input_quantizer=quant.ApproxSign())
    chex.assert_trees_all_equal(weights(bnn.load(tmp_path / "layer", like)), weights(like))
    with pytest.raises(ValueError, match="float32 3x2x2, strides 2 in the file"):
        bnn.load(tmp_path / "layer", like=layer())
    with_header(tmp_path / "layer", lambda header: header["kernel"].update(dtype="I32"))
    with pytest.raises(ValueError, match=r"damaged.*as int32 3x2x2"):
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
        ("__metadata__", {"version": "2"}, "version '2'.*newer bnnjax"),
        ("__metadata__", {"format": "pt"}, "not one that bnnjax.save wrote"),
        ("__metadata__", {"dense.kernel": f"2-bit signed {2**60}x5"}, "damaged"),
        ("conv.kernel", {"shape": [1, 2**50]}, "damaged"),
        ("conv.kernel", {"shape": [1, 2**50], "data_offsets": [0, 2**50]}, "damaged"),
        ("conv.kernel", {"dtype": "F8_E8M0"}, "damaged"),
        ("conv.bias", {"dtype": "I32"}, "checksum"),
    ],
)
def test_a_changed_header_is_refused(frozen, path, key, change, message):
    with_header(path, lambda header: header[key].update(change))
    with pytest.raises(ValueError, match=message):
        bnn.load(path, like=frozen)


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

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
    assert (metadata["format"], metadata["version"]) == ("bnnjax", "2")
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
        ("__metadata__", {"version": "3"}, "version '3'.*newer bnnjax"),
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
    with pytest.raises(
        ValueError, match=r"4-bit signed 40x6, axis -2 in the file and 4-bit bipolar"
    ):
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
        with pytest.raises(
            ValueError, match=r"codes 4-bit unsigned in the file.*2-bit unsigned in"
        ):
            bnn.load(tmp_path / "layer", make(2)[-1])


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

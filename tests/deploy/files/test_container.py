"""The file itself: its documented format, damage to it, and how it is written."""

import contextlib
import importlib
import json
import os
import stat
import tempfile
import zlib
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import reference
import safetensors
import safetensors.numpy
from flax import nnx
from released.models import Net, X, waves

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Linear, linen
from tests.deploy.files.common import with_header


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

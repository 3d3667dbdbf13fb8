"""Keras files that Larq wrote, and damaged or hostile ones. See larq_models/README.md."""

import functools
import json
import operator
import os
import shutil
from pathlib import Path

import chex
import h5py
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import bnnjax as bnn
from bnnjax import models
from bnnjax.compat import larq
from bnnjax.compat.larq import _hdf5

FOLDER = Path(__file__).parents[1] / "larq_models"
FASHION, BLOCKS = FOLDER / "fashion_mnist.h5", FOLDER / "zoo_blocks.h5"
MODELS = sorted(Path(os.environ.get("BNNJAX_LARQ_MODELS") or FOLDER).glob("*.h5"))

load_once = functools.cache(larq.load)


def recorded(path):
    """The inputs, and the outputs that Larq gave."""
    arrays = np.load(path.with_name(f"{path.name.partition('.')[0]}.npz"))
    return ([arrays[name] for name in sorted(arrays, key=len) if name[0] == c] for c in "xy")


def run(model, *inputs):
    return jax.tree.leaves(nnx.jit(lambda model, *inputs: model(*inputs))(model, *inputs))


@pytest.mark.slow
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_model_reproduces_larq_once_frozen_saved_and_fused(path, tmp_path):
    model, (inputs, expected) = load_once(path), recorded(path)
    bnn.save(bnn.freeze(model), tmp_path / "model.safetensors")
    deployed = jax.jit(bnn.fuse(bnn.load(tmp_path / "model.safetensors", like=model)))
    for outputs in (run(model, *inputs), jax.tree.leaves(deployed(*inputs))):
        if "weights-only" in path.name:
            outputs = [jax.nn.softmax(outputs[0])]
        chex.assert_trees_all_equal_shapes(outputs, expected)
        chex.assert_trees_all_close(outputs, expected, atol=1e-4, rtol=1e-5)


def test_the_saved_file_is_as_small_as_larq_promises(tmp_path):
    bnn.save(bnn.freeze(load_once(FASHION)), tmp_path / "model.safetensors")
    content = (tmp_path / "model.safetensors").read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    assert len(content) - header <= 15.2 * 1024
    assert header <= 4096


def test_every_layer_with_binary_weights_is_packed():
    frozen = bnn.freeze(load_once(FOLDER / "quantizers.h5"))
    kernels = {name: layer.kernel.get_value() for name, layer in frozen.layers.items()}
    assert [n for n, x in kernels.items() if not isinstance(x, bnn.QuantizedArray)] == ["dense"]


def test_a_loaded_model_trains_and_keeps_fixed_layers_fixed():
    model, ((x,), _) = nnx.clone(load_once(BLOCKS)), recorded(BLOCKS)
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model))["layers"])
    model.train()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: -model(x)[:, 0].sum())(model))

    step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    after = nnx.to_pure_dict(nnx.state(model))["layers"]
    for name, key in [("quant_conv2d", "kernel"), ("batch_normalization", "mean")]:
        assert (after[name][key] != before[name][key]).any()
    np.testing.assert_array_equal(after["blur"]["kernel"], before["blur"]["kernel"])


def test_inputs_are_checked_as_in_keras():
    model = load_once(FASHION)
    assert jax.eval_shape(lambda: model(np.zeros((2, 28, 28), np.uint8))).shape == (2, 10)
    with pytest.raises(ValueError, match=r"items of shape \(28, 28, 1\), got \(1, 32, 32, 1\)"):
        model(np.zeros((1, 32, 32, 1)))


@pytest.mark.parametrize("has_top", [True, False])
def test_zoo_weights_load_into_our_model(tmp_path, has_top):
    """The file has the layer order, names and shapes of a real one, and numbers its weights."""
    layout = json.loads((FOLDER / "birealnet_layout.json").read_text())
    if not has_top:
        layout = dict(list(layout.items())[:-4])  # the pooling, flatten, dense and softmax
    numbers = {}
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file.attrs["layer_names"] = list(layout)
        for layer, shapes in layout.items():
            file.create_group(layer).attrs["weight_names"] = list(shapes)
            for name, shape in shapes.items():
                numbers[name] = len(numbers)
                file[layer][name] = np.full(shape, numbers[name], np.uint8)
    model = larq.load(tmp_path / "weights.h5")
    assert type(model) is models.BiRealNet
    block = model.blocks[4]
    for variable, name in [
        (block.conv.kernel, "quant_conv2d_4/kernel:0"),
        (block.norm.var, "batch_normalization_6/moving_variance:0"),
        (block.shortcut.conv.kernel, "conv2d_1/kernel:0"),
        (block.shortcut.norm.scale, "batch_normalization_5/gamma:0"),
        (model.blocks[-1].norm.mean, "batch_normalization_19/moving_mean:0"),
    ]:
        np.testing.assert_array_equal(variable[...], numbers[name])
    assert block.norm.use_running_average
    if has_top:
        np.testing.assert_array_equal(model.head.bias[...], numbers["dense/bias:0"])
    else:
        assert model.head is None


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(BLOCKS, tmp_path / "copy.h5"))


def layers_of(config):
    return {layer["name"]: layer for layer in config["config"]["layers"]}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("flatten", {"class_name": "LSTM"}, r"no support for the layer 'flatten' \(LSTM\)"),
        ("flatten", {"class_name": "Lambda"}, r"'flatten' \(Lambda\)"),
        ("activation", {"activation": "os.system"}, "'os.system', in the layer 'activation'"),
        ("quant_conv2d", {"input_quantizer": "Mine"}, "quantizer 'Mine', in the layer"),
        ("tf.__operators__.add", {"function": "io.write_file"}, "function 'io.write_file'"),
        ("conv2d", {"data_format": "channels_first"}, "channels_first"),
        ("conv2d", {"filters": 10**12}, "its config says"),
        ("max_pooling2d", {"pool_size": [10**9, 1]}, "absurdly large"),
        ("input_1", {"batch_input_shape": [None, 10**9, 10**9, 3]}, "takes 16 features"),
    ],
)
def test_what_cannot_load_is_named(copy, name, change, message):
    with h5py.File(copy, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        layer = layers_of(config)[name]
        (layer if "class_name" in change else layer["config"]).update(change)
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(ValueError, match=message):
        larq.load(copy)


def test_signs_with_no_quantizer_are_packed(copy, monkeypatch):
    with h5py.File(copy, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        layers_of(config)["quant_conv2d"]["config"]["kernel_quantizer"] = None
        file.attrs["model_config"] = json.dumps(config)
        kernel = file["model_weights/quant_conv2d/quant_conv2d/kernel:0"]
        kernel[...] = np.where(kernel[...] >= 0, 1, -1)
    monkeypatch.setenv("HOME", str(copy.parent))
    model, ((x,), expected) = larq.load(f"~/{copy.name}"), recorded(BLOCKS)
    frozen = bnn.freeze(model)
    assert frozen.layers["quant_conv2d"].kernel.codes.bits == 1
    chex.assert_trees_all_close(run(frozen, x), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("fault", ["external link", "external file", "absurd", "no architecture"])
def test_hostile_weights_are_refused(copy, tmp_path, fault):
    other, name = shutil.copy(BLOCKS, tmp_path / "other.h5"), "model_weights/conv2d/conv2d/kernel:0"
    with h5py.File(copy, "r+") as file:
        shape = file[name].shape
        if fault == "no architecture":
            del file.attrs["model_config"]
        else:
            del file[name]
        if fault == "external link":
            file[name] = h5py.ExternalLink(str(other), name)
        elif fault == "external file":
            file.create_dataset(name, shape, "f4", external=[(other, 0, h5py.h5f.UNLIMITED)])
        elif fault == "absurd":
            file.create_dataset(name, (10**6, 10**6), "f4", chunks=True)
    message = {"external link": "external or soft link", "absurd": "more than it holds"}
    with pytest.raises(ValueError, match=message.get(fault, fault)):
        larq.load(copy)


def test_other_files_are_refused(copy, tmp_path):
    copy.write_bytes(copy.read_bytes()[:50_000])
    for path, message in [(copy, "truncated"), (__file__, "not an HDF5"), (tmp_path, "not a file")]:
        with pytest.raises(ValueError, match=message):
            larq.load(path)
    with pytest.raises(FileNotFoundError):
        larq.load(tmp_path / "absent.h5")


def test_damaged_bytes_give_errors(copy):
    """Aims at the starts of HDF5's own structures, since a changed weight is still a weight."""
    sound = np.fromfile(BLOCKS, np.uint8)
    starts = np.flatnonzero(np.isin(sound[: len(sound) // 4 * 4].view("S4"), [b"GCOL", b"SNOD"]))
    rng = np.random.default_rng(0)
    for _ in range(6):
        damaged = sound.copy()
        damaged[4 * rng.choice(starts, 40) + rng.integers(48, size=40)] = rng.integers(256, size=40)
        damaged.tofile(copy)
        with pytest.raises(ValueError, match="Cannot load"):
            larq.load(copy)


def test_a_mangled_config_gives_errors(monkeypatch):
    text, weights = _hdf5.read(BLOCKS)
    rng, refused = np.random.default_rng(0), 0
    junk = [None, -1, 10**30, 0.5, "x", [], [[0]], {}]
    paths = [path for path, _ in jax.tree.leaves_with_path(json.loads(text))]
    paths = [path for path in paths if "initializer" not in jax.tree_util.keystr(path)]
    for _ in range(25):
        config = json.loads(text)
        for index in rng.integers(len(paths), size=2):
            *keys, last = (getattr(k, "key", getattr(k, "idx", None)) for k in paths[index])
            functools.reduce(operator.getitem, keys, config)[last] = junk[rng.integers(len(junk))]
        monkeypatch.setattr(_hdf5, "read", lambda _, c=config: (json.dumps(c), weights))
        try:
            larq.load(BLOCKS)
        except ValueError as error:
            refused += str(error).startswith("Cannot load")
    assert refused > 12  # the rest hit entries that mean nothing here, or that any value suits

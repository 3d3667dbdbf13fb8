"""What users stored with a release keeps opening: files, checkpoints and exported programs."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from released import models, models_version2
from released.generate import EXPORTED, MODELS, TRAINABLE, plain_state_of, state_of

import bnnjax as bnn

RELEASED = Path(__file__).parents[2] / "released"
VERSION_1, VERSION_2, LATEST = (RELEASED / name for name in ("version1", "version2", "0.2.0"))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the models are unusual on purpose


@functools.cache
def like(name):
    """With other weights, and not calibrated."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bnn, "calibrate", lambda *model: model[0] if len(model) == 2 else model[:2])
        return MODELS[name](models.zeros)


def folders_with(name):
    return [f for f in (VERSION_1, VERSION_2, LATEST) if (f / f"{name}.safetensors").exists()]


def assert_same_output(model, name, folder=LATEST):
    function = model
    if isinstance(model, tuple):
        function = functools.partial(_jitted(name), model[1])
    elif isinstance(model, nnx.Module):
        function = functools.partial(_call, model)
    with np.load(folder / "outputs.npz") as outputs:
        np.testing.assert_allclose(function(models.X), outputs[name], rtol=1e-5, atol=1e-5)


_call = jax.jit(lambda model, x: model(x))  # one program serves all the copies of a model
_jitted = functools.cache(lambda name: jax.jit(like(name)[0].apply))


def from_flax(name, folder=LATEST):
    return serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())


@pytest.fixture(scope="module")
def from_orbax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    shutil.unpack_archive(LATEST / "orbax.tar.xz", folder, filter="data")
    with ocp.StandardCheckpointer() as checkpointer:
        yield lambda name, *target: checkpointer.restore(folder / name, *target)


def test_no_recorded_model_is_left_out():
    assert {path.stem for path in RELEASED.glob("*/*.safetensors")} == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_files_and_frozen_checkpoints_open(name, from_orbax, tmp_path):
    for folder in folders_with(name):
        loaded = bnn.load(folder / f"{name}.safetensors", like(name))
        assert_same_output(loaded, name, folder)
        # A checkpoint does not show that kernels of floats are frozen, so like has to.
        assert_same_output(bnn.restore(from_flax(name, folder), loaded), name, folder)
    target = loaded if name in ("float_signs", "shaped_floats") else like(name)
    assert_same_output(bnn.restore(from_orbax(name), target), name)
    bnn.save(loaded, tmp_path / "again")
    assert_same_output(bnn.load(tmp_path / "again", like(name)), name)


@pytest.mark.parametrize("name", TRAINABLE)
def test_trained_and_calibrated_checkpoints_open(name, from_orbax):
    for checkpoint in (from_flax(f"{name}_trainable"), from_orbax(f"{name}_trainable")):
        model = bnn.restore(checkpoint, like(name))
        if not isinstance(model, tuple):
            model.eval()
        assert_same_output(model, name)


@pytest.mark.parametrize("name", ["net", "learned", "linen", "learned_linen"])
def test_trained_state_without_uniform_needs_no_migration(name, from_orbax):
    model, data = like(name), (LATEST / f"{name}_trainable.msgpack").read_bytes()
    for state in (
        serialization.from_bytes(plain_state_of(model), data),
        from_orbax(f"{name}_trainable", state_of(model)),
    ):
        if isinstance(model, tuple):
            own = model[0], state
        else:
            nnx.update(own := nnx.clone(model), state)
            own.eval()
        assert_same_output(own, name)


@pytest.mark.parametrize(
    "name",
    ["net", "shaped_floats", "linen", "calibrated_trainable", "converted_linen_trainable"],
)
def test_a_checkpoint_that_needs_migrating_is_not_half_restored(name, from_orbax):
    model = like(name.removesuffix("_trainable"))
    model = model if name.endswith("_trainable") else bnn.freeze(model)
    with pytest.raises(ValueError, match=r"restore|target dict keys"):
        serialization.from_state_dict(plain_state_of(model), from_flax(name))
    with pytest.raises(ValueError, match="do not match"):
        from_orbax(name, state_of(model))


def test_released_state_that_is_forced_into_a_model_is_refused():
    for name, model in (
        ("net", bnn.freeze(like("net"))),
        ("calibrated_trainable", like("calibrated")),
    ):
        with pytest.raises(AttributeError, match=r"bnnjax\.restore"):
            nnx.update(nnx.clone(model), nnx.restore_int_paths(from_flax(name)))
    with pytest.raises(ValueError, match=r"bnnjax\.restore"):
        like("converted_linen")[0].apply(from_flax("converted_linen_trainable"), models.X)


def test_an_optimizers_state_for_a_calibrated_linen_model_opens():
    params, adam = from_flax("converted_linen_trainable")["params"], optax.adam(1e-3)
    stored = serialization.to_state_dict(adam.init(params))
    _, variables = bnn.restore({"params": params}, like("converted_linen"))
    state = bnn.restore(stored, adam.init(like("converted_linen")[1]["params"]))
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, adam.init(variables["params"]))
    with pytest.raises(ValueError, match="all the module's variables"):
        bnn.restore(params, variables["params"])


@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("name", EXPORTED)
def test_exported_programs_run(name, implementation):
    bnn.register_native()
    program = (LATEST / f"{name}_{implementation}.export").read_bytes()
    assert_same_output(jax.export.deserialize(bytearray(program)).call, name)


def test_earlier_files_open_without_like():
    for name in ("own_arrays", "own_blocks"):
        tree, model = bnn.load(VERSION_2 / f"{name}.safetensors"), MODELS[name](models.waves)
        assert set(tree) == set(nnx.state(model))
        for key, array in tree.items():
            np.testing.assert_array_equal(array, getattr(model, key).get_value())
    layers = bnn.load(VERSION_2 / "blocks.safetensors")["layers"]
    for index, layer in enumerate(bnn.freeze(models_version2.blocks(models.waves)).layers):
        np.testing.assert_allclose(layers[index]["kernel"], layer.kernel[...], atol=1e-6)
    assert bnn.load(VERSION_1 / "linen.safetensors")["params"]["Dense_0"]["kernel"].shape == (33, 6)
    with pytest.raises(ValueError, match="Pass like"):
        bnn.load(VERSION_1 / "own_arrays.safetensors")


def test_an_earlier_file_is_still_checked(tmp_path):
    with pytest.raises(ValueError, match=r"2-bit signed 33x5 in the file and 1-bit bipolar 33x5"):
        bnn.load(VERSION_2 / "net.safetensors", models.Net(dense_quantizer=bnn.quant.SteSign()))
    other = models.Net()
    other.conv.strides = (1, 1)
    with pytest.raises(ValueError, match="strides 2x2 in the file"):
        bnn.load(VERSION_2 / "net.safetensors", other)
    data = (VERSION_2 / "net.safetensors").read_bytes()
    (tmp_path / "net").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match="checksum"):
        bnn.load(tmp_path / "net", like("net"))


def test_what_version_1_did_not_record_is_pointed_out():
    with pytest.warns(UserWarning, match="version 1, which does not record the encoding"):
        bnn.load(VERSION_1 / "own_arrays.safetensors", like("own_arrays"))


def test_float_signs_load_into_a_layer_that_packs_them():
    model = models.float_signs(models.zeros, bnn.quant.SteSign(None))
    for loaded in (
        bnn.load(VERSION_1 / "float_signs.safetensors", model),
        bnn.restore(from_flax("float_signs", VERSION_1), bnn.freeze(model)),
    ):
        assert loaded.layers[0].kernel.codes.bits == 1
        assert_same_output(loaded, "float_signs", VERSION_1)

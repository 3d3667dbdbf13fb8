"""Programs written against a release keep working, and the files that it wrote keep opening."""

import functools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, serialization
from released import models
from released.generate import LINEN_MODELS, NNX_MODELS, layout, weights
from released.interface import interface

import bnnjax as bnn
from bnnjax.layers._quantizers import name_of

RELEASES = sorted(Path(__file__).parent.glob("released/version*"))
VERSION_1 = RELEASES[0]
LAYOUTS = {folder: json.loads((folder / "layouts.json").read_text()) for folder in RELEASES}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the models are unusual on purpose


def folders_with(name):
    return [folder for folder in RELEASES if name in LAYOUTS[folder]]


def assert_same_output(function, name, folder):
    with np.load(folder / "outputs.npz") as outputs:
        np.testing.assert_allclose(jax.jit(function)(models.X), outputs[name], rtol=1e-5, atol=1e-5)


def test_no_recorded_model_is_left_out():
    assert set().union(*LAYOUTS.values()) == {*NNX_MODELS, *LINEN_MODELS}


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_signatures_only_gain_optional_arguments_at_the_end(folder):
    today = interface()
    for name, released in json.loads((folder / "interface.json").read_text()).items():
        assert name in today, f"{name} is gone"
        if released is None:
            continue
        positional = [parameter for parameter in released if parameter.startswith("positional")]
        assert today[name][: len(positional)] == positional, name
        assert set(released) <= set(today[name]), name
        assert all("=" in parameter for parameter in set(today[name]) - set(released)), name


@pytest.mark.parametrize("name", NNX_MODELS)
def test_nnx_files_load_and_checkpoints_restore(name):
    like = NNX_MODELS[name](models.zeros)
    for folder in folders_with(name):
        assert_same_output(bnn.load(folder / f"{name}.safetensors", like), name, folder)
        frozen = bnn.freeze(like)
        state = weights(frozen)
        assert layout(state) == LAYOUTS[folder][name]
        data = (folder / f"{name}.msgpack").read_bytes()
        nnx.update(frozen, serialization.from_bytes(nnx.to_pure_dict(state), data))
        assert_same_output(frozen, name, folder)


@pytest.mark.parametrize("name", LINEN_MODELS)
def test_linen_files_and_checkpoints_load(name):
    module, like = LINEN_MODELS[name](models.zeros)
    module, frozen = bnn.freeze(module, like)
    for folder in folders_with(name):
        assert layout(frozen) == LAYOUTS[folder][name]
        for variables in (
            bnn.load(folder / f"{name}.safetensors", like),
            serialization.from_bytes(frozen, (folder / f"{name}.msgpack").read_bytes()),
            pickle.loads((folder / f"{name}.pickle").read_bytes()),
        ):
            assert_same_output(functools.partial(module.apply, variables), name, folder)


def test_what_version_1_did_not_record_is_pointed_out():
    with pytest.warns(UserWarning, match="version 1, which does not record the encoding"):
        bnn.load(VERSION_1 / "own_arrays.safetensors", models.OwnArrays(models.zeros))


def test_float_signs_load_into_a_layer_that_packs_them():
    like = models.float_signs(models.zeros, bnn.quant.SteSign(None))
    loaded = bnn.load(VERSION_1 / "float_signs.safetensors", like)
    assert loaded.layers[0].kernel.dtype == np.uint32
    assert_same_output(loaded, "float_signs", VERSION_1)


def test_every_quantizer_has_a_name_of_its_own_in_files():
    classes = (getattr(bnn.quant, name) for name in bnn.quant.__all__ if name[0].isupper())
    bits = {bnn.quant.Uniform: [4], bnn.quant.Lsq: [4]}
    names = [name_of(k(*bits.get(k, []))) for k in classes if k is not bnn.quant.Quantizer]
    assert len(names) >= 10
    assert "custom" not in names

"""Programs written against a release keep working, and the files that it wrote keep opening."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, serialization
from released import models
from released.generate import layout, weights
from released.interface import interface

import bnnjax as bnn
from bnnjax.layers._quantizers import name_of

VERSION_1 = Path(__file__).parent / "released" / "version1"
LAYOUTS = json.loads((VERSION_1 / "layouts.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the models are unusual on purpose


def assert_same_output(function, name):
    with np.load(VERSION_1 / "outputs.npz") as outputs:
        np.testing.assert_allclose(jax.jit(function)(models.X), outputs[name], rtol=1e-5, atol=1e-5)


def test_signatures_only_gain_optional_arguments_at_the_end():
    today = interface()
    for name, released in json.loads((VERSION_1 / "interface.json").read_text()).items():
        assert name in today, f"{name} is gone"
        if released is None:
            continue
        positional = [parameter for parameter in released if parameter.startswith("positional")]
        assert today[name][: len(positional)] == positional, name
        assert set(released) <= set(today[name]), name
        assert all("=" in parameter for parameter in set(today[name]) - set(released)), name


@pytest.mark.parametrize("name", models.NNX_MODELS)
def test_nnx_files_load(name):
    like = models.NNX_MODELS[name](models.zeros)
    assert_same_output(bnn.load(VERSION_1 / f"{name}.safetensors", like), name)


@pytest.mark.parametrize("name", models.NNX_MODELS)
def test_nnx_checkpoints_restore(name):
    frozen = bnn.freeze(models.NNX_MODELS[name](models.zeros))
    state = weights(frozen)
    assert layout(state) == LAYOUTS[name]
    data = (VERSION_1 / f"{name}.msgpack").read_bytes()
    nnx.update(frozen, serialization.from_bytes(nnx.to_pure_dict(state), data))
    assert_same_output(frozen, name)


def test_linen_files_and_checkpoints_load():
    module = models.LinenNet(models.zeros)
    like = jax.jit(module.init)(jax.random.key(0), models.X)
    _, frozen = bnn.freeze(module, like)
    assert layout(frozen) == LAYOUTS["linen"]
    for variables in (
        bnn.load(VERSION_1 / "linen.safetensors", like),
        serialization.from_bytes(frozen, (VERSION_1 / "linen.msgpack").read_bytes()),
        pickle.loads((VERSION_1 / "linen.pickle").read_bytes()),
    ):
        assert_same_output(lambda x, variables=variables: module.apply(variables, x), "linen")


def test_what_version_1_did_not_record_is_pointed_out():
    with pytest.warns(UserWarning, match="version 1, which does not record the encoding"):
        bnn.load(VERSION_1 / "own_arrays.safetensors", models.OwnArrays(models.zeros))


def test_float_signs_load_into_a_layer_that_packs_them():
    like = models.float_signs(models.zeros, bnn.quant.SteSign(None))
    loaded = bnn.load(VERSION_1 / "float_signs.safetensors", like)
    assert loaded.layers[0].kernel.dtype == np.uint32
    assert_same_output(loaded, "float_signs")


def test_every_quantizer_has_a_name_of_its_own_in_files():
    classes = (getattr(bnn.quant, name) for name in bnn.quant.__all__ if name[0].isupper())
    bits = {bnn.quant.Uniform: [4], bnn.quant.Lsq: [4]}
    names = [name_of(k(*bits.get(k, []))) for k in classes if k is not bnn.quant.Quantizer]
    assert len(names) >= 10
    assert "custom" not in names

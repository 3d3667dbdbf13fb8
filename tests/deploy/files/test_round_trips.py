"""What `save` writes, `load` gives back."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from released.models import Net, X, waves

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Linear, linen
from tests.deploy.files.common import weights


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


def test_other_state_does_not_spoil_a_file(tmp_path):
    model, like = (Linear(3, 2, kernel_init=waves, rngs=nnx.Rngs(0)) for _ in range(2))
    model.version, like.version = nnx.Variable(7), nnx.Variable(0)  # a key of the metadata too
    model.sown = nnx.Intermediate(X)
    bnn.save(bnn.freeze(model), tmp_path / "layer")
    assert bnn.load(tmp_path / "layer", like=like).version[...] == 7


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


@pytest.mark.parametrize("value", [np.array(2**40 + 5), np.array([0.1, 1e300]), 2**40 + 5])
def test_wide_values_are_kept(value, tmp_path):
    bnn.save(bnn.freeze(Holder(value, nnx.Variable)), tmp_path / "wide")
    loaded = bnn.load(tmp_path / "wide", Holder(0 * value, nnx.Variable))
    np.testing.assert_array_equal(loaded.held.get_value(), value, strict=True)


def test_a_name_may_be_that_of_a_part_which_has_no_tensor(tmp_path):
    tree = {"w": quant.quantize([1.0, 2.0], scale=0.5), "w.scale": np.ones(2, np.float32)}
    bnn.save(tree, tmp_path / "tree")
    chex.assert_trees_all_equal(bnn.load(tmp_path / "tree"), tree)


def test_keys_come_back_as_they_were(tmp_path):
    tree = {"p": bnn.binarize(X), "p.scale": X, "n": {np.int64(3): X}, "s": {"3": X}}
    bnn.save(tree, tmp_path / "tree")
    chex.assert_trees_all_equal(bnn.load(tmp_path / "tree"), tree)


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

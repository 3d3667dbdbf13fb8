"""LinearGeneral, Einsum, ConvTranspose and Embed: Flax's layers on quantized operands."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from flax import linen as nn
from flax import nnx
from harness import normal
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn
from bnnjax import layers
from bnnjax.layers import linen
from bnnjax.quant import SteSign, Uniform

NORMAL = {"kernel_init": nn.initializers.normal(1), "bias_init": nn.initializers.normal(1)}


def signs(x):
    return np.where(np.asarray(x) >= 0, np.float32(1), np.float32(-1))


def close(got, expected):
    chex.assert_equal_shape([got, expected])
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=2e-5)


NNX_CASES = [
    ("LinearGeneral", (40, (3, 5)), {}, (2, 7, 40)),
    ("LinearGeneral", ((3, 12), 9), {"axis": (-2, -1)}, (4, 3, 12)),
    ("LinearGeneral", ((3, 12), (2, 2)), {"axis": (1, 3), "batch_axis": {0: 2}}, (2, 3, 5, 12)),
    ("Einsum", ("...d,hdk->...hk", (3, 40, 5), (3, 5)), {}, (2, 7, 40)),
    ("Einsum", ("btd,vd->bvt", (6, 40), (6,)), {}, (2, 7, 40)),
    ("Einsum", ("ted,edf->fte", (3, 40, 5), (5, 3)), {}, (7, 3, 40)),
    ("ConvTranspose", (5, 6, (3, 3), 2), {}, (2, 4, 3, 5)),
    ("ConvTranspose", (5, 6, (2, 3), (3, 1)), {"padding": "VALID"}, (4, 3, 5)),
    ("ConvTranspose", (5, 6, (4,), 2), {"transpose_kernel": True}, (2, 2, 7, 5)),
    ("ConvTranspose", (5, 6, (4, 3), 2), {"padding": "CIRCULAR"}, (1, 3, 4, 5)),
    ("ConvTranspose", (5, 6, 4, 3), {"padding": "CIRCULAR", "transpose_kernel": True}, (1, 4, 5)),
]


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), NNX_CASES, ids=str)
def test_nnx_layers_are_those_of_flax_on_the_signs(name, arguments, options, shape):
    ours, theirs = (
        getattr(home, name)(*arguments, **options, **NORMAL, rngs=nnx.Rngs(0))
        for home in (layers, nnx)
    )
    chex.assert_trees_all_equal(nnx.state(ours), nnx.state(theirs))
    x, latent = normal(*shape), theirs.kernel[...]

    def expected(x, kernel):
        copy = nnx.clone(theirs)
        copy.kernel.set_value(SteSign()(kernel))
        return copy(SteSign()(x))

    def trained(x, kernel):
        copy = nnx.clone(ours)
        copy.kernel.set_value(kernel)
        return copy(x)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, x, latent)
        return y, *pull_back(normal(*y.shape))

    frozen, wanted = bnn.freeze(ours), jax.jit(lambda: with_gradients(expected))()
    jax.tree.map(close, jax.jit(lambda: with_gradients(trained))(), wanted)
    close(bnn.fuse(frozen)(x), wanted[0])
    assert frozen.kernel.codes.bits == 1
    assert not programs.FLOAT_PRODUCTS & set(programs.primitives(frozen, x))


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("DenseGeneral", ((3, 5),), {}, (2, 40)),
        ("DenseGeneral", (4,), {"axis": (1, 3), "batch_dims": (0,)}, (2, 3, 5, 12)),
        ("Einsum", ((3, 40, 5), "ted,edf->fte"), {}, (7, 3, 40)),
        ("ConvTranspose", (6, (3, 2), (2, 2)), {"transpose_kernel": True}, (2, 4, 3, 5)),
    ],
    ids=str,
)
def test_linen_layers_are_those_of_flax_on_the_signs(name, arguments, options, shape, tmp_path):
    ours, theirs = (getattr(home, name)(*arguments, **options, **NORMAL) for home in (linen, nn))
    x = normal(*shape)
    variables, params = ours.init(jax.random.key(0), x), theirs.init(jax.random.key(0), x)["params"]
    chex.assert_trees_all_equal(jax.tree.leaves(variables), jax.tree.leaves(params))
    expected = theirs.apply({"params": params | {"kernel": signs(params["kernel"])}}, signs(x))
    close(jax.jit(ours.apply)(variables, x), expected)
    bnn.save(bnn.freeze(ours, variables), tmp_path / "layer")
    close(jax.jit(ours.apply)(bnn.load(tmp_path / "layer", variables), x), expected)


@given(
    length=st.integers(1, 5),
    taps=st.integers(1, 5),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 3),
    padding=st.sampled_from(["SAME", "VALID"]) | st.tuples(st.tuples(*[st.integers(0, 13)] * 2)),
)
def test_transposed_convolutions_of_any_geometry(length, taps, stride, dilation, padding):
    options = {"padding": padding, "kernel_dilation": dilation, **NORMAL}
    ours, theirs = (
        home.ConvTranspose(3, 2, taps, stride, **options, rngs=nnx.Rngs(0))
        for home in (layers, nnx)
    )
    theirs.kernel.set_value(signs(theirs.kernel[...]))
    x = normal(2, length, 3)
    close(*jax.jit(lambda x: (ours(x), theirs(SteSign()(x))))(x))


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    layer = layers.ConvTranspose(8, 4, (4, 4), 2, kernel_quantizer=Uniform(4, 16), rngs=nnx.Rngs(0))
    total = bnn.summary(layer, normal(1, 5, 5, 8)).split("\n\n")[0].splitlines()[-1]
    assert f" {5 * 5 * 4 * 4 * 8 * 4:,} " in total


@pytest.mark.parametrize("quantizer", [SteSign(), Uniform(4), Uniform(3, 16, "minmax")], ids=str)
def test_embed(quantizer, tmp_path):
    embed = layers.Embed(11, 40, kernel_quantizer=quantizer, rngs=nnx.Rngs(0))
    latent = nnx.Embed(11, 40, rngs=nnx.Rngs(0)).embedding[...]
    np.testing.assert_array_equal(embed.embedding[...], latent)
    table, ids, query = quantizer(latent.T).T, np.array([[0, 10, -1], [3, 3, 11]]), normal(2, 40)
    bnn.save(bnn.freeze(embed), tmp_path / "table")
    frozen = bnn.load(tmp_path / "table", embed)

    in_linen = linen.Embed(11, 40, kernel_quantizer=quantizer, embedding_init=lambda *_: latent)
    variables = in_linen.init(jax.random.key(0), ids)
    bound = [in_linen.bind(own) for own in (variables, bnn.freeze(in_linen, variables)[1])]
    for layer in (embed, frozen, *bound):
        close(layer(ids), jnp.take(table, ids, 0))
        close(layer.attend(query), query @ table.T)
    assert programs.primitives(frozen.attend, query).count("bnn_matmul") == 1


def test_a_frozen_embed_unpacks_only_what_it_reads():
    embed = bnn.freeze(layers.Embed(1000, 64, kernel_quantizer=Uniform(4, 32), rngs=nnx.Rngs(0)))
    equations = programs.equations(embed, np.arange(3))
    results = [v.aval for e in equations for v in e.outvars if 1000 not in v.aval.shape]
    assert max(result.size for result in results) <= 4 * 3 * 64
    assert all(v.aval.size <= 8000 for e in equations for v in e.outvars)


def test_an_embed_trains_only_the_entries_that_it_read():
    embed = layers.Embed(5, 4, kernel_quantizer=Uniform(4), rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda embed: embed([1, 1, 3]).sum())(embed).embedding[...]
    np.testing.assert_array_equal(gradient, np.repeat([[0], [2], [0], [1], [0]], 4, 1))


def test_rprelu():
    x, layer, in_linen = normal(4, 3), layers.RPReLU(3), linen.RPReLU()
    params = dict(zip(["input_shift", "slope", "output_shift"], normal(3, 3), strict=True))
    close(layer(x), np.maximum(x, x / 4))
    close(in_linen.apply(in_linen.init(jax.random.key(0), x), x), layer(x))
    nnx.update(layer, params)
    shifted = x - params["input_shift"]
    expected = np.where(shifted < 0, shifted * params["slope"], shifted) + params["output_shift"]
    close(layer(x), expected)
    close(in_linen.apply({"params": params}, x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: layers.Einsum("ab,bc", (2, 3), rngs=r), "einsum_str must be like"),
        (lambda r: layers.Einsum("ab,bb->ab", (2, 2), rngs=r), "at most once"),
        (lambda r: layers.Einsum("ab,bc->ac", (2, 3), rngs=r)(normal(2)), "the axes 'ab'"),
        (
            lambda r: layers.Einsum("ab,bc->ac", (2, 2), rngs=r)(normal(2, 2), "ab,cb->ac"),
            "same axes",
        ),
        (lambda r: layers.LinearGeneral((2, 3), 4, rngs=r), "one entry for each"),
        (lambda r: layers.LinearGeneral(3, 4, axis=0, rngs=r)(normal(2, 3)), r"lengths \(3,\)"),
        (lambda r: layers.ConvTranspose(3, 4, 2, padding="REFLECT", rngs=r), "padding must be"),
        (lambda r: layers.Embed(3, 4, rngs=r)([0.5]), "integer indices"),
        (lambda r: layers.RPReLU(3)(normal(3, 1)), r"shape \(3,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(nnx.Rngs(0))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_an_index_beyond_32_bits_is_beyond_the_table(dtype):
    rows = bnn.layers.Embed(10, 4, rngs=nnx.Rngs(0))(np.array([1, 2**32 + 1], dtype))
    assert np.isnan(rows).all(1).tolist() == [False, True]

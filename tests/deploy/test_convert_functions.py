"""`convert` of any function with its params: plain JAX, Equinox and Haiku."""

import functools
import re

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import programs
import pytest
from flax import nnx, serialization
from float_models import error, normal
from jax import lax

import bnnjax as bnn
from bnnjax.quant import Lsq, Uniform

X, IMAGES, IDS = normal(6, 32), normal(2, 8, 5, 4), np.array([[0, 3], [-1, 31]])


@jax.custom_jvp
def steep(w, x):
    return x @ w


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[1] @ primals[0]))


@jax.custom_vjp
def reversing(w, x):
    return x @ w


reversing.defvjp(lambda w, x: (x @ w, w), lambda w, cotangent: (None, -cotangent @ w.T))


def over_layers(w, x):
    return lax.scan(jax.checkpoint(lambda x, own: (jnp.tanh(x @ own), None)), x, w)[0]


# The weight's shape, the axes of it that are summed, the function and its input.
USES = {
    "on the right": ((32, 8), 0, lambda w, x: x @ w, X),
    "on the left": ((8, 32), 1, lambda w, x: w @ x.T, X),
    "transposed": ((8, 32), 1, lambda w, x: x @ w.T, X),
    "cast": ((32, 8), 0, lambda w, x: x @ w.astype(jnp.float16).astype(jnp.float32), X),
    "heads": ((2, 4, 32), 2, lambda w, x: jnp.einsum("hkd,td->kth", w, x), X),
    "two sums": (
        (8, 3, 4),
        (0, 2),
        lambda w, x: jnp.einsum("tab,bna->tn", x.reshape(6, 4, 8), w),
        X,
    ),
    "split": ((32, 8), 0, lambda w, x: jnp.tensordot(x, w.reshape(32, 2, 4).swapaxes(1, 2), 1), X),
    "vmap of inputs": ((8, 32), 1, jax.vmap(lambda w, x: w @ x, (None, 0)), X),
    "vmap of both": ((6, 32, 8), 1, jax.vmap(lambda w, x: x @ w), X),
    "jit": ((32, 8), 0, jax.jit(lambda w, x: x @ jax.jit(jnp.transpose)(w).T), X),
    "cond": ((32, 8), 0, lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w), X),
    "while": (
        (32, 32),
        0,
        lambda w, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1],
        X,
    ),
    "scan and remat": ((3, 32, 32), 1, over_layers, X),
    "indexed layers": (
        (2, 32, 32),
        1,
        lambda w, x: x @ w[0] + lax.fori_loop(0, 2, lambda i, x: x @ w[i], x),
        X,
    ),
    "unstacked": ((2, 32, 32), 1, lambda w, x: functools.reduce(jnp.matmul, w, x), X),
    "custom_jvp": ((32, 8), 0, steep, X),
    "custom_vjp": ((32, 8), 0, reversing, X),
    "channels first": (
        (3, 8, 2, 3),
        (1, 2, 3),
        lambda w, x: lax.conv(x, w, (2, 1), "SAME"),
        IMAGES,
    ),
    "groups": (
        (4, 4, 1, 1),
        (1, 2, 3),
        lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "VALID", feature_group_count=2),
        IMAGES,
    ),
    "transposed convolution": (
        (3, 2, 6, 4),
        (0, 1, 3),
        lambda w, x: lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True),
        IMAGES,
    ),
    "rows": ((32, 8), 1, lambda w, ids: w[ids], IDS),
    "columns, filled": ((8, 31), 0, lambda w, ids: jnp.take(w, ids, 1, fill_value=7), IDS),
    "a row under vmap": ((32, 8), 1, jax.vmap(lambda w, i: w[i], (None, 0)), IDS[1]),
}


def rounded(w, summed):
    scale = abs(w).max(summed, keepdims=True) / 7
    return np.round(w / scale) * scale


@pytest.mark.parametrize("name", USES)
def test_a_weight_runs_packed_however_it_reaches_its_product(name):
    shape, summed, function, x = USES[name]
    w, apply = normal(*shape) / 4, lambda params, x: function(params["w"], x)
    low = bnn.convert(apply, {"w": w}, kernel_quantizer=Uniform(4), example=x)
    frozen, values = bnn.freeze(low), {"w": rounded(w, summed)}
    np.testing.assert_allclose(frozen[1]["w"], values["w"], atol=1e-6)
    assert not programs.FLOAT_PRODUCTS & set(programs.primitives(*frozen, x))
    expected = jax.jit(apply)(values, x)
    for own, params in (low, frozen):
        assert error(jax.jit(own)(params, x), expected) < (1e-3 if name == "cast" else 1e-5)


@pytest.mark.parametrize("name", ["on the left", "scan and remat", "custom_jvp", "custom_vjp"])
def test_gradients_are_those_of_the_rounded_weights(name):
    shape, summed, function, x = USES[name]
    w = normal(*shape) / 4

    def gradients(apply, params, argnums):
        return jax.jit(jax.grad(lambda *own: (apply(*own) ** 2).sum(), argnums))(params, x)

    low = bnn.convert(function, w, kernel_quantizer=Uniform(4), example=x)
    of_weights, of_input = gradients(function, rounded(w, summed), (0, 1))
    chex.assert_trees_all_close(np.asarray(gradients(*low, 0)), of_weights, atol=2e-4)
    for pair in (low, bnn.freeze(low)):
        assert error(gradients(*pair, 1), of_input) < 1e-5


def test_a_weight_may_be_reshaped_across_its_axes():
    def apply(w, x):
        return x @ w.reshape(32, 6) + w.T.reshape(32, 6)[:1]

    w = normal(12, 16)
    apply_low, frozen = bnn.freeze(bnn.convert(apply, w, kernel_quantizer=Uniform(4), example=X))
    values = rounded(w.reshape(32, 6), 0).reshape(12, 16)
    np.testing.assert_allclose(frozen, values, atol=1e-6)
    assert error(apply_low(frozen, X), apply(values, X)) < 1e-5


def language_model(params, ids, doubled=False):
    x = params["table"][ids]
    x = jnp.tanh(x @ params["layers"][0] + x @ (params["masked"] * np.tri(32)))
    x = x @ params["layers"][0].T + (x @ x.mT) @ x / 32 + x @ np.eye(32, dtype=np.float32)
    return (x @ params["head"].T) * (2 if doubled else 1)


@pytest.fixture(scope="module")
def params():
    table = jnp.asarray(normal(40, 32))
    return {"table": table, "head": table, "layers": [normal(32, 32) / 6], "masked": normal(32, 32)}


def test_any_other_use_reads_the_values_and_summary_says_why(params):
    paths = []
    low = bnn.convert(
        language_model,
        params,
        kernel_quantizer=Uniform(3),
        example=IDS,
        where=lambda path, w: paths.append((path, w.shape)) or True,
    )
    assert paths == [(("head",), (40, 32)), (("layers", 0), (32, 32)), (("table",), (40, 32))]
    frozen = bnn.freeze(low)
    values = jax.tree.map(np.asarray, frozen[1], is_leaf=lambda node: hasattr(node, "shape"))
    for apply, own in (low, frozen):
        assert error(apply(own, IDS, doubled=True), language_model(values, IDS, True)) < 1e-5
    text = bnn.summary(frozen, IDS)
    assert text == bnn.summary(*low, IDS)
    assert re.findall(r"^(\S+).*not packed: (.*)", text, re.MULTILINE) == [
        ("masked", "its weights go through mul first"),
        ("layers.0", "its weights are packed for a product that sums other axes"),
        *[("(no", "it multiplies two activations")] * 2,
        ("(no", "its weights are not in the params"),
    ]
    assert "not converted" in bnn.summary(language_model, params, IDS)


def test_a_tied_weight_is_stored_once_and_a_file_fills_any_like(params, tmp_path):
    low = bnn.convert(
        language_model, params, bits=4, example=IDS, where=lambda path, _: path[0] != "layers"
    )
    low = bnn.convert(low, kernel_quantizer=Uniform(4), example=IDS)
    apply, packed = bnn.freeze(bnn.calibrate(*low, [IDS, IDS + 2], progress=False))
    bnn.save(packed, path := tmp_path / "model")
    assert len({id(x) for x in jax.tree.leaves(packed) if x.dtype == np.uint32}) == 2
    assert path.read_bytes().count(b'"U32"') == 2
    expected = apply(packed, IDS)
    for loaded in (bnn.load(path), bnn.load(path, params), bnn.load(path, low[1])):
        np.testing.assert_array_equal(apply(loaded, IDS), expected)
    assert error(bnn.fuse(bnn.load(path, (language_model, params)))(IDS), expected) < 0.01


def test_calibrated_scales_lie_in_the_function_and_cannot_be_lost(tmp_path):
    w, x = normal(3, 32, 32) / 5, normal(300, 4) @ normal(4, 32) + normal(300, 32) / 5
    low = bnn.convert(over_layers, w, kernel_quantizer=Uniform(3), example=x)
    apply, params = fitted = bnn.calibrate(*low, [x], progress=False)
    expected = over_layers(w, x)
    assert error(y := apply(params, x), expected) < 0.8 * error(low[0](low[1], x), expected)
    assert jax.tree.structure(fitted) == jax.tree.structure(low)
    assert sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.any()) == w.size
    for use in (lambda: low[0](params, x), lambda: bnn.freeze(low[0], params)):
        with pytest.raises(ValueError, match="scales are missing"):
            use()
    raw = serialization.msgpack_restore(serialization.to_bytes(fitted))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "pair", fitted)
        checkpointer.wait_until_finished()
        pairs = [bnn.restore(own, low) for own in (raw, checkpointer.restore(tmp_path / "pair"))]
    for own, restored in (*pairs, serialization.from_bytes(low, serialization.to_bytes(fitted))):
        assert error(own(restored, x), y) < 1e-6
    with pytest.raises(ValueError, match="lacks its scales"):
        bnn.restore(raw["1"], low)


def test_learned_steps_train_with_the_weights():
    apply, params = bnn.convert(
        over_layers, normal(3, 32, 32) / 5, kernel_quantizer=Lsq(3), example=X
    )
    loss = jax.jit(jax.value_and_grad(lambda own: (apply(own, X) ** 2).mean()))
    before, gradients = loss(params)
    assert [leaf.shape for leaf in jax.tree.leaves(gradients) if leaf.any()] == [(3, 32, 32), (3,)]
    assert loss(optax.apply_updates(params, jax.tree.map(lambda x: -x, gradients)))[0] < before


class EquinoxNet(eqx.Module):
    layers: list

    def __init__(self, key):
        self.layers = [
            eqx.nn.Conv2d(8, 32, 3, padding=1, key=key),
            eqx.nn.Embedding(32, 32, key=key),
            eqx.nn.MultiheadAttention(2, 32, inference=True, key=key),
            eqx.nn.MLP(32, 3, 32, 1, jax.nn.gelu, key=key),
        ]

    def __call__(self, image, token):
        conv, embedding, attention, mlp = self.layers
        x = jax.nn.relu(conv(image)).reshape(32, -1).T + embedding(token)[None]
        return jax.vmap(mlp)(attention(x, x, x))


def in_equinox():
    return lambda model, *inputs: jax.vmap(model)(*inputs), EquinoxNet(jax.random.key(0))


def in_haiku():
    def net(images, tokens):
        x = hk.Conv2D(32, 3)(images).reshape(2, -1, 32) + hk.Embed(32, 32)(tokens)[:, None]
        return hk.nets.MLP([32, 3])(
            hk.MultiHeadAttention(2, 16, w_init=hk.initializers.VarianceScaling())(x, x, x)
        )

    own = hk.without_apply_rng(hk.transform(net))
    return own.apply, jax.jit(own.init)(jax.random.key(0), IMAGES, IDS[0])


@pytest.mark.parametrize("make", [in_equinox, in_haiku])
@jax.numpy_rank_promotion("allow")
def test_other_libraries_go_the_whole_way(make, tmp_path):
    (apply, params), inputs = make(), (IMAGES, IDS[0])
    low = bnn.calibrate(
        bnn.convert(apply, params, bits=8, example=inputs), [inputs], progress=False
    )
    bnn.save(bnn.freeze(low), tmp_path / "model")
    predict = bnn.fuse(bnn.load(tmp_path / "model", (apply, params)))
    assert 1e-4 < error(predict(*inputs), apply(params, *inputs)) < 0.05
    assert not programs.FLOAT_PRODUCTS & set(programs.primitives(predict, *inputs))
    assert bnn.summary(low, *inputs).count("not packed: it multiplies two activations") == 2


def test_the_state_of_an_nnx_model_is_params_too():
    graph, state = nnx.split(
        layer := nnx.LoRA(
            32, 2, 8, base_module=nnx.Linear(32, 8, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)
        )
    )
    low = bnn.convert(
        lambda own, x: nnx.merge(graph, own)(x),
        state,
        example=X,
        where=lambda path, _: path == ("base_module", "kernel"),
    )
    assert 0 < error(bnn.fuse(low)(X), layer(X)) < 0.02
    assert len(programs.products(*bnn.freeze(low), X)) == 1
    assert type(state["base_module"]["kernel"].get_value()) is type(layer.lora_a[...])


def test_on_an_explicit_mesh():
    def apply(w, x):
        return jnp.tanh(x @ w) + 1

    w = normal(32, 8)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        split, x = jax.device_put(w, jax.P(None, "model")), jax.device_put(X, jax.P("data"))
        low = bnn.convert(apply, split, kernel_quantizer=Uniform(4), example=x)
        results = [jax.jit(own)(params, x) for own, params in (low, bnn.freeze(low))]
    for y in results:
        assert error(np.asarray(y), apply(rounded(w, 0), X)) < 1e-5


def test_bad_arguments(params):
    with pytest.raises(TypeError, match="needs example="):
        bnn.convert(language_model, params)
    with pytest.raises(ValueError, match="must be in its params"):
        bnn.convert(lambda _, x: x @ normal(32, 4), params, example=X)
    with pytest.raises(TypeError, match=r"function apply\(params, ...\) and its params"):
        bnn.convert(language_model)
    with pytest.raises(ValueError, match="no quantized layer"):
        bnn.freeze(language_model, params)


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_bits_suit_weights_of_any_size(size):
    w = size * normal(32, 8)
    apply, low = bnn.convert(lambda w, x: x @ w, w, bits=4, example=X)
    assert error(apply(low, X), X @ w) < 0.12

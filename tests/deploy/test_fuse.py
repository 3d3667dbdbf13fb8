"""`fuse` must equal `jit(frozen)`, and must really keep the activations packed."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from backends import complete_backends
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._epilogue import Epilogue
from bnnjax._core._stages import Threshold
from bnnjax.deploy.fuse import _constants, _thresholds
from bnnjax.layers import Conv, Linear, linen
from tests.deploy.networks import (
    BYTES,
    Net,
    X,
    assert_equal_but_for_rounding,
    batch_norm,
    check,
    flatten,
    kernel_inputs_are_packed,
    normal,
    normed,
    pool,
    pooled_and_flat,
)

pytestmark = pytest.mark.usefixtures("xla_optimizer")

FUSED = {
    "nothing between": (lambda net, y: y, {}),
    "relu before BatchNorm": (lambda net, y: net.norm(nnx.relu(y)), {}),
    "leaky relu, tanh and clip": (
        lambda net, y: jnp.clip(jnp.tanh(net.norm(nnx.leaky_relu(y, 0.3))), -0.5, 0.5),
        {},
    ),
    "pool after BatchNorm": (lambda net, y: pool(net.norm(y)), {}),
    "pools on both sides": (
        lambda net, y: net.other_norm(pool(net.norm(pool(y)), "SAME")),
        {},
    ),
    "pool by reshape": (lambda net, y: net.norm(y.reshape(4, 3, 2, 3, 2, -1).max((2, 4))), {}),
    "pool after a float sign": (lambda net, y: -pool(quant.SteSign()(net.norm(y))), {}),
    "flatten of whole words": (pooled_and_flat, {"channels": 32, "features": 288}),
    "flatten of ragged words": (pooled_and_flat, {"features": 360}),
    "jit and remat": (lambda net, y: jax.checkpoint(jax.jit(lambda y: net.norm(y)))(y), {}),
    "bfloat16": (lambda net, y: net.norm(pool(y)), {"dtype": jnp.bfloat16}),
    "scaled kernel": (normed, {"kernel_quantizer": quant.XnorSign()}),
    "two bits": (normed, {"input_quantizer": quant.DoReFa(2), "kernel_quantizer": quant.SteTern()}),
    "Heaviside": (normed, {"head": quant.SteHeaviside()}),
    "float input": (lambda net, y: net.norm(pool(y)), {"input_quantizer": None}),
    "depthwise": (normed, {"feature_group_count": 5}),
}

LEFT_ALONE = {
    "residual": lambda net, y: net.norm(y) + X.sum(-1, keepdims=True),
    "a sign that changes twice": lambda net, y: abs(y) - 4,
    "a pool that is neither OR nor AND": lambda net, y: -abs(pool(jnp.where(y >= 0, 0, y + 5))),
    "a pool across channels": lambda net, y: jax.lax.reduce_window(
        y, -np.inf, jax.lax.max, (1, 1, 1, 2), (1, 1, 1, 1), "SAME"
    ),
    "a window of padding alone": lambda net, y: -pool(y, ((2, 0), (0, 0))),
    "average pool": lambda net, y: net.norm(nnx.avg_pool(y, (2, 2))),
    "a constant per position": lambda net, y: y + np.arange(6, dtype="f").reshape(1, 6, 1, 1),
    "channels moved": lambda net, y: net.norm(y.reshape(4, 6, 40, 6).swapaxes(2, 3)),
    "a pool of a constant": lambda net, y: pool(y) - pool(jnp.ones_like(y)),
    "layer norm": lambda net, y: y - y.mean(-1, keepdims=True),
}


@complete_backends
def test_pooling_before_batch_norm_runs_on_bits(implementation):
    fused = check(Net(lambda net, y: net.norm(pool(y)), implementation=implementation))
    names = programs.primitives(fused, X)
    assert names.count("bnn_binarize") == 1
    assert "reduce_window_max" not in names


@pytest.mark.parametrize("name", FUSED)
def test_chains_become_thresholds(name):
    between, options = FUSED[name]
    check(Net(between, **options))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_anything_else_is_left_as_it_is(name):
    check(Net(LEFT_ALONE[name]), packed=False)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_int8_activations_get_thresholds_too(dtype):
    check(Net(pooled_and_flat, features=360, spread=300, input_quantizer=None, dtype=dtype), BYTES)


def test_a_float_sum_of_exactly_zero_keeps_its_sign():
    net = Net(lambda net, y: -y, input_quantizer=None, use_bias=False)
    check(net, X * (np.arange(4) % 2).reshape(4, 1, 1, 1).astype("f"))


def test_a_value_used_twice():
    frozen = bnn.freeze(Net(normed))

    def also_returned(x):
        y = frozen.norm(frozen.conv(x))
        return frozen.head(y), y

    def two_branches(x):
        y = frozen.norm(frozen.conv(x))
        return frozen.head(y), frozen.head(y) * 2

    for function, stage in ((also_returned, Epilogue), (two_branches, Threshold)):
        fused = bnn.fuse(function)
        chex.assert_trees_all_close(fused(X), jax.jit(function)(X), rtol=1e-6, atol=1e-6)
        first, *rest = programs.products(fused, X)
        assert isinstance(first.stage, stage)
        assert all(problem.spatial_rank == 0 for problem in rest)  # the convolution runs once


def test_packing_is_not_lost_after_zero_padding():
    options = {"kernel_init": normal, "rngs": nnx.Rngs(0)}
    check(nnx.Sequential(Conv(5, 8, (3, 3), 2, **options), Conv(8, 3, (3, 3), **options)))


def test_a_negative_batch_norm_scale():
    norm = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    norm.scale[...] = -norm.scale[...]
    ones = bnn.pack([[1], [1]], axis=-2)

    def signs(x, between):
        return bnn.binarize(norm(between(bnn.matmul(bnn.binarize(x), ones))))

    for between, x, expected in (
        (lambda y: nnx.max_pool(y, (2,), (2,)), [[-1, -1], [1, 1]], [-1]),
        (lambda y: y, [[-1, -1], [1, -1], [1, 1]], [1, 1, -1]),
    ):
        fused, x = bnn.fuse(lambda x, between=between: signs(x, between)), np.float32(x)
        assert bnn.unpack(fused(x)).ravel().tolist() == expected
        assert isinstance(programs.products(fused, x)[0].stage, Threshold)


def test_work_on_the_weights_is_done_once():
    frozen = bnn.freeze(Net(lambda net, y: net.norm(y) + y, kernel_quantizer=quant.XnorSign()))
    fused = bnn.fuse(lambda x: frozen.norm(frozen.conv(x)))
    arithmetic = [name for name in programs.primitives(fused, X) if "jit" not in name]
    assert arithmetic[arithmetic.index("bnn_conv") :] == ["bnn_conv"]
    assert not {"mul", "rsqrt"} & set(arithmetic[: arithmetic.index("bnn_conv")])


@pytest.mark.parametrize("padding", ["SAME", ((3, 0), (0, 1))])
def test_a_float_pool_is_unrolled_exactly(padding):
    def function(x):
        return nnx.max_pool(x, (3, 2), (2, 1), padding)

    x, fused = np.where(X > 2, np.nan, X), bnn.fuse(function)
    np.testing.assert_array_equal(fused(x), function(x))
    assert "reduce_window_max" not in programs.primitives(fused, x)


def test_fuse_takes_a_snapshot():
    frozen = bnn.freeze(Net(normed))
    snapshots, expected = (bnn.fuse(frozen), bnn.fuse(frozen.__call__)), jax.jit(frozen)(X)
    frozen.norm.scale[...] *= -1
    for fused in snapshots:
        np.testing.assert_array_equal(fused(X), expected)


def test_fuse_refuses_traced_models_and_gradients():
    frozen = bnn.freeze(Net(normed))
    for traced in (lambda m: bnn.fuse(m)(X), lambda m: bnn.fuse(lambda x: m(x))(X)):
        with pytest.raises(TypeError, match="concrete weights"):
            jax.jit(traced)(frozen)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda x: bnn.fuse(frozen)(x).sum())(X)


def test_a_fused_model_under_transforms():
    frozen = bnn.freeze(Net(pooled_and_flat, features=360))
    expected = jax.jit(frozen)(X)
    np.testing.assert_array_equal(jax.jit(lambda x: bnn.fuse(frozen)(x))(X), expected)
    fused = bnn.fuse(frozen)
    np.testing.assert_array_equal(jax.vmap(fused)(X[:, None])[:, 0], expected)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(fused(X), expected)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 6, 5"), X.dtype)
    np.testing.assert_array_equal(jax.export.export(jax.jit(fused))(batch).call(X), expected)
    assert kernel_inputs_are_packed(fused, batch)


@pytest.mark.parametrize("how", ["batch", "shard_map", "channels"])
def test_a_fused_model_on_a_mesh(how):
    frozen = bnn.freeze(Net(pooled_and_flat, 64, features=576))
    expected, spec = jax.jit(frozen)(X), jax.P("data")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        x = jax.device_put(X, spec)
        if how == "channels":
            for module in (frozen.conv, frozen.norm):
                split = lambda w: jax.device_put(w, jax.P(*[None] * (w.ndim - 1), "model"))  # noqa: E731
                nnx.update(module, jax.tree.map(split, nnx.state(module)))
            fused = bnn.fuse(lambda x: bnn.binarize(frozen.norm(pool(frozen.conv(x)))).words)
        else:
            fused = bnn.fuse(frozen)
        fused = jax.shard_map(fused, out_specs=spec) if how == "shard_map" else fused
        compiled = jax.jit(fused).lower(x).compile()
        assert isinstance(programs.products(fused, x)[0].stage, Threshold)
        result = np.asarray(compiled(x))
    assert "all-gather" not in compiled.as_text()
    if how == "channels":
        result = frozen.head(flatten(bnn.unpack(bnn.PackedArray(result, 64, 1, "bipolar", -1))))
    np.testing.assert_array_equal(result, expected)


def test_a_linen_model_fuses():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = pool(linen.Conv(32, (3, 3), bias_init=normal)(x))
            x = nn.BatchNorm(use_running_average=not train, scale_init=normal)(x)
            return linen.Dense(3)(flatten(x))

    variables = jax.jit(Model().init, static_argnums=2)(jax.random.key(0), X, False)
    fused = bnn.fuse(bnn.freeze(Model(), variables))
    expected = jax.jit(Model().apply, static_argnums=2)(variables, X, False)
    np.testing.assert_array_equal(fused(X, train=False), expected)
    assert kernel_inputs_are_packed(lambda x: fused(x, train=False), X)


def deep_model():
    """Its chains have one formula or another, with other widths and other numbers."""
    options, layers = {"kernel_init": normal, "bias_init": normal, "rngs": nnx.Rngs(0)}, []
    widths = (5, 40, 33, 70, 64, 20, 3)
    for i in range(6):
        # These turn negative values up or keep them down, so one chain's sign changes twice.
        leaky = functools.partial(nnx.leaky_relu, negative_slope=(0.3, 0.1, -1)[i // 2])
        layers += [Linear(widths[i], widths[i + 1], **options), *[leaky] * (i % 2 == 0)]
        layers.append(batch_norm(widths[i + 1]))
    return bnn.freeze(nnx.Sequential(*layers))


def test_a_deep_model_finds_its_thresholds_once(monkeypatch):
    frozen, work = deep_model(), []
    for owner, name in ((_thresholds, "_Trial"), (_constants, "_computed")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=original: work.append(f.__name__) or f(*a))
    fused = bnn.fuse(frozen)
    for x in (X, X[:1]):
        assert_equal_but_for_rounding(fused(x), jax.jit(frozen)(x))
    stages = [type(problem.stage) for problem in programs.products(fused, X)]
    assert stages == [Threshold] * 4 + [Epilogue] * 2
    assert work == ["_computed", "_Trial", "_Trial", "_Trial"]  # the last is for an epilogue's sign


def test_weights_are_arguments_of_the_program():
    fused = bnn.fuse(bnn.freeze(Net(normed)))
    *_, call = jax.make_jaxpr(fused)(X).eqns
    arguments = [(str(atom.aval.dtype), atom.aval.shape) for atom in call.invars]
    assert {("uint32", (3, 3, 1, 40)), ("uint32", (2, 7)), ("int32", (40,))} <= set(arguments)
    assert all(constant.size == 1 for constant in call.params["jaxpr"].consts)

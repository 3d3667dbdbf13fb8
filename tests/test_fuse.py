"""`fuse` must equal `jit(frozen)`, and must really keep the activations packed."""

import functools
import types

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

pytestmark = pytest.mark.usefixtures("xla_optimizer")

X = np.random.default_rng(0).normal(size=(4, 6, 6, 5)).astype(np.float32)
BYTES = np.random.default_rng(0).integers(-128, 128, X.shape, np.int8)


def normal(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def batch_norm(channels, spread=3.0, **options):
    """As if trained, with positive, negative and zero gammas."""
    norm = nnx.BatchNorm(channels, rngs=nnx.Rngs(0), **options)
    mean, log_var, gamma, beta = np.random.default_rng(1).normal(size=(4, channels)).astype("f")
    gamma[::7] = 0
    norm.mean.set_value(jnp.asarray(spread * mean))
    norm.var.set_value(jnp.asarray(spread**2 * np.exp(log_var)))
    norm.scale.set_value(jnp.asarray(gamma))
    norm.bias.set_value(jnp.asarray(beta))
    return norm


class Net(nnx.Module):
    """A convolution, then whatever `between` does, then a dense layer."""

    def __init__(self, between, channels=40, features=None, dtype=None, spread=3.0, **options):
        common = {"kernel_init": normal, "bias_init": normal, "dtype": dtype, "rngs": nnx.Rngs(0)}
        head = {"input_quantizer": options.pop("head", quant.SteSign())}
        self.conv = Conv(5, channels, (3, 3), **options, **common)
        self.norm = batch_norm(channels, spread, dtype=dtype)
        self.other_norm = batch_norm(channels, 0.5, dtype=dtype)
        self.head = Linear(features or channels, 7, **head, **common)
        self.between = between

    def __call__(self, x):
        return self.head(self.between(self, self.conv(x)))


def pool(x, padding="VALID"):
    return nnx.max_pool(x, (2, 2), (2, 2), padding)


def flatten(x):
    return x.reshape(x.shape[0], -1)


def normed(net, y):
    return net.norm(y)


def pooled_and_flat(net, y):
    return flatten(net.norm(pool(y)))


def kernel_inputs_are_packed(function, x):
    """Whether each product but the first reads bits, with no float array since the one before."""
    equations = programs.equations(function, x)
    first, *_, last = (
        i for i, e in enumerate(equations) if e.primitive.name in ("bnn_matmul", "bnn_conv")
    )
    made = [v.aval for equation in equations[first:last] for v in equation.outvars]
    return not any(jnp.issubdtype(aval.dtype, jnp.floating) and aval.ndim > 1 for aval in made)


def assert_equal_but_for_rounding(found, expected):
    """Within a few last bits of the largest value. One wrong sign moves a result much further."""
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, rtol=0, atol=2**-21 * abs(y).max(), equal_nan=False)


def check(model, x=X, packed=True):
    frozen = bnn.freeze(model)
    fused = bnn.fuse(frozen)
    chex.assert_trees_all_equal(fused(x), jax.jit(frozen)(x), strict=True)
    assert isinstance(programs.products(fused, x)[0].stage, Threshold) == packed
    assert kernel_inputs_are_packed(fused, x) == packed
    return fused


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


def call(layer, x):
    return layer(x)


class Server:
    def __init__(self, model):
        self.models = {"only": model}

    def predict(self, x):
        return self.models["only"](x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: model(x),
        lambda model: lambda x, model=model: model(x),
        lambda model: eval("lambda x: model(x)", {"model": model}),
        lambda model: functools.partial(
            lambda held, x: held.model(x), types.SimpleNamespace(model=model)
        ),
        lambda model: Server(model).predict,
        jax.vmap,
        jax.jit,
        lambda model: type("Service", (), {"model": model, "run": lambda s, x: s.model(x)})().run,
        lambda model: functools.partial(jax.lax.map, jax.jit(model)),
    ],
    ids=["closure", "default", "global", "partial", "method", "vmap", "jit", "class", "map"],
)
def test_a_function_is_a_snapshot_too(wrap):
    frozen = bnn.freeze(Linear(5, 3, rngs=nnx.Rngs(0)))
    fused, expected = bnn.fuse(wrap(frozen)), frozen(X)
    np.testing.assert_array_equal(fused(X), expected)
    nnx.update(frozen, jax.tree.map(jnp.ones_like, nnx.state(frozen)))
    assert (frozen(X) != expected).any()
    for x in (X[:1], X, X[:3]):
        np.testing.assert_array_equal(fused(x), expected[: len(x)])


@pytest.mark.parametrize("shape", [(), (5,), (6, 5)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: functools.partial(jax.lax.map, jax.jit(f))],
    ids=["plain", "map"],
)
def test_a_numpy_array_that_is_overwritten(shape, dtype, wrap):
    gain = np.full(shape, 8, dtype)
    inner = wrap(lambda x: x * jnp.broadcast_to(gain, x.shape))
    fused = bnn.fuse(lambda x: inner(x) + len(x))  # a constant that depends on the batch
    fused(X)
    gain[...] = 16
    for x in (X[:1], X[:2], X):
        for function in (fused, jax.jit(fused)):
            np.testing.assert_array_equal(function(x), x * 8 + len(x))


def test_weights_that_only_a_later_call_reads():
    gains = {"a": np.full(5, 2, "f"), "b": np.full(5, 4, "f")}
    fused = bnn.fuse(lambda x, name: x * gains[name][None, None, None])
    table = np.ones((4, 1, 1, 1), "f")
    by_row = bnn.fuse(lambda x: x * table[: len(x)])
    fused(X, "a"), fused(X, "b"), by_row(X[:1]), by_row(X[:3])
    gains["b"] *= 2
    table[1] = 2
    np.testing.assert_array_equal(fused(X[:1], "a"), X[:1] * 2)
    np.testing.assert_array_equal(fused(X[:1], "b"), X[:1] * 4)
    with pytest.raises(ValueError, match="Call fuse again"):
        by_row(X[:2])


@pytest.mark.parametrize("change", [{"gain": 7.0}, {"activation": jnp.sin}])
def test_a_change_that_cannot_be_undone_is_refused(change):
    state = {"gain": 5.0, "activation": jnp.tanh}
    fused = bnn.fuse(lambda x: state["activation"](x) * (state["gain"] / len(x)))
    expected = fused(X)
    state |= change
    with pytest.raises(ValueError, match=r"has changed since an earlier call.*Call fuse again"):
        fused(X[:2])
    np.testing.assert_array_equal(fused(X), expected)


class ByShape(nnx.Module):
    """Its constants and its operations depend on the shape of its input."""

    def __init__(self, offset):
        self.layer, self.offset = Linear(5, 3, rngs=nnx.Rngs(0)), lambda: offset

    def __call__(self, x):
        y = self.layer(x) + np.arange(len(x), dtype="f").reshape(-1, 1, 1, 1)
        return (y.mean(0) if len(x) > 1 else y[0]) + self.offset()


def test_constants_may_depend_on_the_shape():
    offset = np.full((6, 6, 3), 9, "f")
    frozen = bnn.freeze(ByShape(offset))
    expected = {rows: np.asarray(frozen(X[:rows])) for rows in (4, 1, 2, 3)}
    fused = bnn.fuse(frozen), bnn.fuse(lambda x: frozen(x))
    for rows, wanted in expected.items():
        assert_equal_but_for_rounding([function(X[:rows]) for function in fused], [wanted] * 2)
        offset += 1


@pytest.mark.parametrize("first", ["mesh", "shard_map", "x64", "symbolic"])
def test_an_earlier_call_is_traced_again_as_it_was_made(first):
    frozen = bnn.freeze(Linear(5, 3, rngs=nnx.Rngs(0)))
    fused, expected = bnn.fuse(lambda x: frozen(x).mean(0, keepdims=True)), frozen(X)
    spec, batch = jax.P("data"), jax.export.symbolic_shape("b, 6, 6, 5")
    if first == "symbolic":
        jax.eval_shape(fused, jax.ShapeDtypeStruct(batch, X.dtype))
    elif first == "x64":
        with jax.enable_x64():
            fused(X.astype(np.float64))
    else:
        with jax.set_mesh(jax.make_mesh((2,), ("data",))):
            function = jax.shard_map(fused, out_specs=spec) if first == "shard_map" else fused
            jax.eval_shape(function, jax.device_put(X, spec))
    assert_equal_but_for_rounding(fused(X[:3]), expected[:3].mean(0, keepdims=True))


def test_a_function_may_hold_keys_and_references():
    key, count = jax.random.key(0), jax.new_ref(jnp.zeros(()))

    def function(x):
        count[...] += 1
        return x.mean(0) + jax.random.bits(key, (), np.uint8)

    fused = bnn.fuse(function)
    for x in (X, X[:2]):
        assert_equal_but_for_rounding(fused(x), function(x))
    assert count[...] == 4


def test_linen_variables_in_a_closure_are_a_snapshot_too():
    layer = linen.Dense(3)
    _, variables = bnn.freeze(layer, layer.init(jax.random.key(0), X))
    fused, expected = bnn.fuse(lambda x: layer.apply(variables, x)), layer.apply(variables, X)
    np.testing.assert_array_equal(fused(X), expected)
    variables["params"]["bias"] = jnp.ones(3)
    np.testing.assert_array_equal(fused(X[:1]), expected[:1])


def test_a_snapshot_is_of_the_first_call_and_keeps_identities():
    layer = bnn.freeze(Linear(5, 3, rngs=nnx.Rngs(0)))
    fused = bnn.fuse(lambda x: net(x) * gains[net.layers[0]])
    net, gains = nnx.Sequential(layer), {layer: 2.0}
    expected = 2 * layer(X)
    np.testing.assert_array_equal(fused(X), expected)
    layer.kernel[...].delete()  # as donation does
    np.testing.assert_array_equal(fused(X), expected)


class Transformed(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0))
        self.stack = nnx.vmap(lambda key: Linear(5, 5, rngs=nnx.Rngs(key)))(keys)
        self.layer = Linear(5, 5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        x = nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.stack, x)
        x = nnx.vmap(call, in_axes=(0, None))(self.stack, x).sum(0)
        self.sow(nnx.Intermediate, "seen", x)
        x = nnx.jit(call)(self.layer, nnx.remat(call)(self.layer, x))
        return nnx.cond(x.sum() > 0, call, lambda layer, x: -layer(x), self.layer, x)


def test_nnx_transforms_inside_a_model():
    frozen = bnn.freeze(Transformed())
    expected = nnx.clone(frozen)(X)
    for fused in (bnn.fuse(frozen), jax.jit(bnn.fuse(frozen.__call__))):
        np.testing.assert_array_equal(fused(X), expected)

"""A fused function keeps one set of weights, whatever becomes of those that it closed over."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bnnjax as bnn
from bnnjax.layers import Linear, linen
from tests.deploy.networks import (
    X,
    assert_equal_but_for_rounding,
)

pytestmark = pytest.mark.usefixtures("xla_optimizer")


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

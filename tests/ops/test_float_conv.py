"""The float convolutions of the layers, which run on the native driver."""

import jax
import numpy as np
import pytest
import reference
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import bnnjax as bnn


def float_conv(*arguments, **options):
    quantizers = {"input_quantizer": None, "kernel_quantizer": None}
    return bnn.layers.Conv(*arguments, use_bias=False, rngs=nnx.Rngs(0), **quantizers, **options)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def is_native(function, *arguments):
    return "bnnjax_product" in jax.jit(function).lower(*arguments).as_text()


@pytest.mark.parametrize(
    ("image", "features", "window", "groups", "native"),
    [
        ((2, 9, 8, 3), 16, (3, 3), 1, True),
        ((1, 3, 3, 200), 70, (1, 1), 1, True),
        ((2, 9, 70), 70, (3,), 70, True),
        ((1, 4, 3, 5, 6), 4, (2, 2, 2), 2, False),
    ],
    ids=["stem", "pointwise", "depthwise", "grouped"],
)
def test_matches_the_reference(image, features, window, groups, native):
    layer = float_conv(image[-1], features, window, 2, pad_value=0.5, feature_group_count=groups)
    x, kernel = normal(*image), np.asarray(layer.kernel[...])
    expected = reference.conv(x, kernel, strides=2, pad_value=0.5, groups=groups)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)
    assert is_native(layer, x) == native


def test_transforms_agree_with_plain_jax():
    ours, plain = (float_conv(3, 5, (3,), implementation=name) for name in (None, "xla"))
    x = normal(2, 4, 6, 3)
    assert not is_native(plain, x)

    def transformed(layer):
        stack = jax.tree.map(lambda kernel: np.stack([kernel, -kernel]), layer)
        gradients = jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))(layer, x)
        mapped = jax.vmap(layer, 1)(x), jax.vmap(lambda layer: layer(x))(stack)
        return jax.tree.leaves([gradients, mapped])

    for got, expected in zip(transformed(ours), transformed(plain), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_exports_and_meshes_use_plain_jax():
    layer, x = float_conv(3, 5, (3,)), normal(4, 6, 3)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 3"), np.float32)
    exported = jax.export.export(jax.jit(layer))(batch)
    np.testing.assert_allclose(exported.call(x), layer(x), atol=1e-5)
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.jit(layer, in_shardings=NamedSharding(mesh, P("batch")))
    assert "all-gather" not in sharded.lower(x).compile().as_text()
    np.testing.assert_allclose(sharded(x), layer(x), atol=1e-5)


@pytest.mark.parametrize("precision", ["highest", "default"])
def test_it_follows_the_default_precision_where_it_was_called(precision):
    layer = float_conv(3, 8, (3, 3))

    def call(x):
        with jax.default_matmul_precision(precision):
            return layer(x)

    traced = jax.jit(call).trace(np.ones((1, 5, 5, 3), np.float32))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("HIGHEST" in program) == (precision == "highest")

"""The reference networks. test_larq_files.py can hold them to Larq Zoo's outputs."""

import functools

import jax
import pytest
from flax import nnx

from bnnjax import layers, models, summary


@functools.cache
def abstract(kind, *arguments):
    return nnx.eval_shape(lambda: kind(*arguments, rngs=nnx.Rngs(0)))


def output_shape(model, *shape):
    return nnx.eval_shape(lambda m, x: m(x), model, jax.ShapeDtypeStruct(shape, "float32")).shape


def size(state):
    return sum(leaf.size for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        (models.QuickNet, 13_234_088),
        (models.QuickNetSmall, 12_655_688),
        (models.QuickNetLarge, 23_342_248),
    ],
)
def test_quicknet_has_the_published_parameters(kind, published):
    """Larq Zoo counts every kernel and bias, and the two numbers that a BatchNorm folds into."""
    modules = [module for _, module in nnx.iter_modules(abstract(kind))]
    products = [m for m in modules if isinstance(m, layers.Conv | layers.Linear)]
    channels = sum(m.num_features for m in modules if isinstance(m, nnx.BatchNorm))
    assert size(nnx.state(nnx.List(products))) + 2 * channels == published


def test_birealnet_has_the_published_parameters():
    """Here Larq Zoo counts all four numbers of a BatchNorm."""
    assert size(nnx.state(abstract(models.BiRealNet))) == 11_699_112


def test_reactnet_has_the_papers_binary_operations():
    model = abstract(models.ReActNet)
    images = jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")
    lines = [line.split() for line in summary(model, images).split("\n\n")[0].splitlines()]
    binary = sum(int(line[6].replace(",", "")) for line in lines if "bipolar" in line)
    assert round(binary / 1e9, 2) == 4.82
    assert output_shape(abstract(models.ReActNet, None, 1), 2, 65, 50, 1) == (2, 3, 2, 1024)


def test_binarynet_has_the_papers_weights():
    model = abstract(models.BinaryNet)
    kernels = [layer.kernel for layer in (*model.convs, *model.linears)]
    assert size(kernels) == 14_022_016
    assert output_shape(model, 2, 32, 32, 3) == (2, 10)


@pytest.mark.parametrize("kind", [models.QuickNetSmall, models.BiRealNet])
def test_shapes_with_and_without_a_head(kind):
    assert output_shape(abstract(kind, 7, 1), 2, 64, 50, 1) == (2, 7)
    assert output_shape(abstract(kind, None), 2, 224, 224, 3) == (2, 7, 7, 512)


@pytest.mark.parametrize(
    ("kind", "paths"),
    [
        (
            models.QuickNet,
            "stem.conv stem.norm stem.depthwise stem.depthwise_norm stem.pointwise "
            "stem.pointwise_norm blocks.blur blocks.conv blocks.norm head",
        ),
        (
            models.BiRealNet,
            "stem.conv stem.norm blocks.conv blocks.norm blocks.shortcut.conv "
            "blocks.shortcut.norm head",
        ),
        (
            models.ReActNet,
            "stem.conv stem.norm blocks.spatial.conv blocks.spatial.norm blocks.pointwise.conv "
            "blocks.pointwise.norm head",
        ),
        (models.BinaryNet, "convs conv_norms linears linear_norms"),
    ],
)
def test_the_names_in_saved_files_stay(kind, paths):
    found = {
        ".".join(part for part in path if isinstance(part, str))
        for path, module in nnx.iter_modules(abstract(kind))
        if isinstance(module, layers.Conv | layers.Linear | nnx.BatchNorm)
    }
    assert found == set(paths.split())


@pytest.mark.parametrize("name", ["QuickNet", "BiRealNet", "ReActNet", "BinaryNet"])
def test_the_first_stage_has_float_weights_and_the_same_state(name):
    first, second = (
        nnx.eval_shape(lambda b=b: getattr(models, name)(binary_weights=b, rngs=nnx.Rngs(0)))
        for b in (False, True)
    )
    assert jax.tree.structure(nnx.state(first)) == jax.tree.structure(nnx.state(second))
    layers = [own for _, own in nnx.iter_modules(first) if hasattr(own, "kernel_quantizer")]
    assert any(own.input_quantizer for own in layers)
    assert not any(own.kernel_quantizer for own in layers)

"""The GPU kernels beyond the shared suite: every path through them, in the interpreter."""

import types

import blocks
import jax
import numpy as np
import programs
import pytest
import reference
from backends import needs_mosaic
from harness import BINARY, FLOAT_TOLERANCE, TERNARY, check_conv, check_matmul, kind_id

import bnnjax as bnn
from bnnjax._core import _arithmetic
from bnnjax.pallas import gpu

both = pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu:b1"])


@pytest.fixture
def small_chip(monkeypatch):
    """Makes the widest tiles fill the chip at shapes that the interpreter can afford."""
    monkeypatch.setattr(gpu, "_ASSUMED", gpu._ASSUMED._replace(multiprocessors=1))


@pytest.fixture
def plans(monkeypatch):
    """What was launched, so that a test can show that it took the path it is about."""
    from bnnjax.pallas.gpu import _kernel

    launched, launch = [], _kernel.launch

    def record(plan, *operands):
        launched.append(plan)
        return launch(plan, *operands)

    monkeypatch.setattr(_kernel, "launch", record)
    return launched


@pytest.mark.slow
@needs_mosaic
@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage", "tile"),
    [
        ("pallas_gpu", (130, 1100, 161), BINARY, BINARY, "threshold", (128, 128)),
        ("pallas_gpu", (130, 900, 131), "uint8", (8, "bipolar"), "sums", (128, 128)),
        ("pallas_gpu", (130, 900, 131), "bfloat16", (8, "signed"), "float16", (128, 128)),
        ("pallas_gpu", (35, 900, 97), "float32", TERNARY, "threshold", (32, 64)),
        ("pallas_gpu:b1", (130, 5100, 161), BINARY, BINARY, "threshold", (128, 128)),
        ("pallas_gpu:b1", (35, 5100, 70), (3, "bipolar"), (3, "bipolar"), "scale", (32, 64)),
        ("pallas_gpu:mma", (130, 900, 131), "int8", TERNARY, "threshold", (128, 128)),
        ("pallas_gpu:mma_b1", (130, 5100, 161), BINARY, BINARY, "sums", (128, 128)),
    ],
    ids=kind_id,
)
def test_several_tiles_and_steps(plans, implementation, shape, lhs, rhs, stage, tile):
    check_matmul(implementation, shape, lhs, rhs, stage)
    ((tiles, rows, columns),) = [(p.tiles, p.rows, p.columns) for p in plans]
    assert (tiles.rows, tiles.columns) == tile
    assert rows > tiles.rows
    assert columns > tiles.columns
    assert tiles.steps > tiles.slots > 1


@needs_mosaic
@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage"),
    [
        ("pallas_gpu", (3, 8400, 40), "uint8", TERNARY, "threshold"),
        ("pallas_gpu", (2, 4400, 9), "float16", (4, "signed"), "scale"),
        ("pallas_gpu:b1", (17, 17100, 40), BINARY, BINARY, "sums"),
    ],
    ids=kind_id,
)
def test_long_sums_are_split(plans, implementation, shape, lhs, rhs, stage):
    check_matmul(implementation, shape, lhs, rhs, stage)
    assert [plan.tiles.splits > 1 for plan in plans] == [True]


@pytest.mark.slow
@needs_mosaic
@both
@pytest.mark.usefixtures("small_chip")
def test_convolution_of_several_tiles_and_steps(plans, implementation):
    check_conv(implementation, (130, 2, 1, 300), (3, 3, 300, 130), stage="threshold")
    (plan,) = plans
    assert (plan.tiles.rows, plan.tiles.columns) == (128, 128)
    assert 9 * plan.tiles.steps > plan.tiles.slots


@needs_mosaic
@both
def test_small_batch_is_cut_into_strips(plans, implementation):
    options = {"strides": 2, "dilation": 3, "pad_value": 1}
    check_conv(implementation, (2, 261, 35), (3, 35, 9), **options)
    assert [(plan.rows, plan.positions) for plan in plans] == [(88, 3)]


@needs_mosaic
@pytest.mark.parametrize(
    ("implementation", "image", "kernel", "lhs", "pad_value"),
    [
        ("pallas_gpu", (1, 2, 3, 2, 33), (2, 2, 2, 33, 5), "int8", 0),
        ("pallas_gpu", (2, 3, 9), (3, 9, 5), (8, "bipolar"), -255),
        ("pallas_gpu:b1", (17, 3, 2, 40), (2, 2, 40, 5), (2, "bipolar"), 3),
        ("pallas_gpu:b1", (17, 3, 2, 40), (2, 2, 40, 5), (2, "signed"), -1),
    ],
    ids=kind_id,
)
def test_other_convolutions(implementation, image, kernel, lhs, pad_value):
    check_conv(implementation, image, kernel, lhs, (2, "bipolar"), pad_value=pad_value)


@needs_mosaic
def test_padding_alone_is_not_a_matmul():
    check_conv("pallas_gpu", (2, 65, 3), (1, 3, 2), padding=[(1, 1)], pad_value=1)


@needs_mosaic
def test_float32_keeps_every_bit_and_its_special_values():
    x = np.float32([[1 + 2**-23], [np.finfo(np.float32).max], [np.inf], [np.nan], [-1e-20]])
    y = bnn.matmul(x, bnn.pack(np.array([[1, -1]]), axis=-2), "pallas_gpu")
    np.testing.assert_array_equal(y, x * np.float32([1, -1]), strict=True)


@pytest.mark.slow
@needs_mosaic
@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("shape", "case", "dtype"),
    [
        ((130, 1250), {"rhs": (7, "signed"), "size": 64, "parts": ["zero_point"]}, "int8"),
        ((70, 700), {"lhs": "uint8", "rhs": BINARY, "size": 192, "parts": ["offset"]}, "float16"),
    ],
    ids=kind_id,
)
def test_blocks_over_several_tiles_and_steps(plans, shape, case, dtype):
    blocks.check("matmul", "pallas_gpu", shape, (shape[1], 70), **case)
    (plan,) = plans
    assert plan.method.unpacker.dtype == dtype
    assert plan.rows > plan.tiles.rows
    assert plan.columns > plan.tiles.columns
    assert plan.tiles.steps > plan.tiles.slots > 1


@needs_mosaic
def test_a_long_sum_of_blocks_is_split(plans):
    case = {"rhs": (3, "bipolar"), "size": 1024, "parts": ["zero_point", "offset"], "lhs_size": 128}
    blocks.check("matmul", "pallas_gpu", (2, 5600), (5600, 9), dtype="float32", **case)
    assert [plan.tiles.splits > 1 for plan in plans] == [True]


@needs_mosaic
@pytest.mark.parametrize(
    ("implementation", "shape", "case"),
    [
        ("pallas_gpu", (1, 1100), {"lhs_size": 32, "parts": ["offset"], "exact": True}),
        ("pallas_gpu", (3, 1210), {"lhs": "bfloat16", "size": 96, "dtype": "bfloat16"}),
        ("pallas_gpu:mma", (9, 550), {"size": 16, "parts": ["zero_point"], "dtype": "float32"}),
    ],
    ids=kind_id,
)
def test_few_rows_by_many_runs_are_split(plans, implementation, shape, case):
    blocks.check("matmul", implementation, shape, (shape[1], 70), **case)
    assert [plan.tiles.splits > 1 for plan in plans] == [True]


@needs_mosaic
def test_each_item_of_a_stack_adds_its_own_splits(plans):
    rng = np.random.default_rng(0)
    x, codes = rng.integers(-128, 128, (2, 1, 1100), np.int8), rng.integers(-8, 8, (2, 1100, 9))
    scale = rng.integers(-2, 3, (2, 35, 9)).astype(np.float32)
    weights = bnn.QuantizedArray(bnn.pack(codes, 4, "signed", -2), scale, block_size=32)
    y = jax.jit(jax.vmap(lambda x, w: bnn.matmul(x, w, "pallas_gpu")))(x, weights)
    np.testing.assert_array_equal(y, x @ (codes * scale.repeat(32, 1)[:, :1100]))
    assert [plan.tiles.splits > 1 for plan in plans] == [True]


@needs_mosaic
def test_scales_of_pixels_are_cut_into_strips(plans):
    case = {"lhs_size": 32, "parts": ["offset"], "strides": 2, "dilation": 3}
    with jax.enable_x64():
        blocks.check("conv", "pallas_gpu", (2, 200, 35), (2, 35, 9), **case)
    assert [(plan.rows, plan.positions) for plan in plans] == [(100, 2)]


@needs_mosaic
def test_centred_weights_beyond_bfloat16_keep_every_bit():
    codes = reference.levels(8, "bipolar")[None]
    weights = bnn.QuantizedArray(bnn.pack(codes, 8, "bipolar", -2), 1.0, zero_point=-254)
    x = np.float32([[1], [-np.inf]])
    y = jax.jit(bnn.matmul, static_argnums=2)(x, weights, "pallas_gpu")
    np.testing.assert_array_equal(y, x * np.float32(codes + 254), strict=True)


@needs_mosaic
def test_a_run_beyond_float32_is_rounded_once():
    rng = np.random.default_rng(0)
    a, b = (2 * rng.integers(100, 128, shape) + 1 for shape in [(8, 255), (255, 20)])
    x = bnn.QuantizedArray(bnn.pack(a, 8, "bipolar"), 1.0, -254)
    weights = bnn.QuantizedArray(bnn.pack(b, 8, "bipolar", -2), np.ones((1, 20)), -254, 256)
    y = jax.jit(bnn.matmul, static_argnums=2)(x, weights, "pallas_gpu")
    np.testing.assert_array_equal(y, np.float32((a + 254) @ (b + 254)), strict=True)


@needs_mosaic
@pytest.mark.usefixtures("small_chip")
def test_small_blocks_after_a_large_one_are_not_lost():
    """Added to the first one by one, each of the others would round away."""
    scale = np.float32([[1]] + [[2**-26]] * 99)
    weights = bnn.QuantizedArray(bnn.pack(np.ones((3200, 1)), axis=-2), scale, block_size=32)
    y = jax.jit(bnn.matmul, static_argnums=2)(np.ones((1, 3200), np.int8), weights, "pallas_gpu")
    np.testing.assert_allclose(y, 32 * scale.sum(dtype=np.float64), rtol=FLOAT_TOLERANCE)


@needs_mosaic
@both
def test_under_x64(implementation):
    with jax.enable_x64():
        check_matmul(implementation, (3, 40, 5), stage="threshold")


@needs_mosaic
@both
def test_binarize(implementation):
    x = np.random.default_rng(0).normal(size=(3, 70)).astype(np.float32)
    expected = reference.words(np.where(x >= 0, 1, -1), *BINARY)
    np.testing.assert_array_equal(bnn.binarize(x, implementation=implementation).words, expected)


@needs_mosaic
@pytest.mark.usefixtures("small_chip")
def test_a_race_is_an_error(monkeypatch):
    from bnnjax.pallas.gpu import _hopper

    # Without its fence, the pipeline refills a slot that may still be being read.
    unfenced = types.SimpleNamespace(**vars(_hopper.plgpu) | {"commit_smem": lambda: None})
    monkeypatch.setattr(_hopper, "plgpu", unfenced)
    with pytest.raises(Exception, match="RACE DETECTED"):
        check_matmul("pallas_gpu:b1", (17, 11000, 11))


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize("implementation", ["pallas_gpu:b1", "pallas_gpu:mma"])
def test_a_fused_model_brings_the_sums_of_its_weights(plans, monkeypatch, implementation):
    def model(implementation):
        def call(x):
            y = bnn.conv(bnn.pack(x, 8, "unsigned"), kernel, implementation=implementation, **pad)
            return bnn.matmul(bnn.binarize(y - 0.5), weights, implementation)

        return call

    rng, pad = np.random.default_rng(0), {"pad_value": 3}
    kernel = bnn.pack(rng.choice([-1, 1], (3, 35, 40)), axis=-2)
    weights = bnn.pack(rng.choice([-1, 1], (40, 9)), axis=-2)
    x = rng.integers(256, size=(20, 2, 35)).astype(np.float32)
    expected, fused = jax.jit(model("xla"))(x), bnn.fuse(model(implementation))
    monkeypatch.setattr(_arithmetic, "tap_sums", None)  # the kernels' own way to them
    np.testing.assert_array_equal(fused(x), expected, strict=True)
    assert [plan.problem.has_tap_sums for plan in plans] == [True, "b1" in implementation]
    assert not any(p.has_tap_sums for p in programs.products(bnn.fuse(model("xla")), x))

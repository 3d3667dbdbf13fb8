"""The GPU kernels beyond the shared suite: every path through them, in the interpreter."""

import itertools
import types

import blocks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from harness import BINARY, FLOAT_TOLERANCE, TERNARY, check_conv, check_matmul, kind_id
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn
from bnnjax._core._code import Code
from bnnjax._core._problem import Blocks, Matmul, Target
from bnnjax._core._stages import Sums
from bnnjax._dispatch import _backends
from bnnjax.pallas.gpu import _tiles

HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="the GPU kernels need jax 0.11.2")
both = pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu_b1"])


@pytest.fixture
def small_chip(monkeypatch):
    """Makes the widest tiles fill the chip at shapes that the interpreter can afford."""
    monkeypatch.setattr(_tiles, "MULTIPROCESSORS", 1)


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


@needs_mosaic
@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage", "tile"),
    [
        ("pallas_gpu", (130, 1100, 161), BINARY, BINARY, "threshold", (128, 128)),
        ("pallas_gpu", (130, 900, 131), "uint8", (8, "bipolar"), "sums", (128, 128)),
        ("pallas_gpu", (130, 900, 131), "bfloat16", (8, "signed"), "float16", (128, 128)),
        ("pallas_gpu", (35, 900, 97), "float32", TERNARY, "threshold", (32, 64)),
        ("pallas_gpu_b1", (130, 5100, 161), BINARY, BINARY, "threshold", (128, 128)),
        ("pallas_gpu_b1", (35, 5100, 70), (3, "bipolar"), (3, "bipolar"), "scale", (32, 64)),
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
    ("shape", "lhs", "rhs", "stage"),
    [
        ((8, 1100, 70), "int8", TERNARY, "scale"),
        ((16, 1030, 70), BINARY, BINARY, "threshold"),
        ((3, 1030, 5), (8, "bipolar"), (3, "signed"), "sums"),
        ((1, 1030, 5), "uint8", (4, "unsigned"), "sums"),
    ],
    ids=kind_id,
)
def test_small_batch(plans, shape, lhs, rhs, stage):
    check_matmul("pallas_gpu", shape, lhs, rhs, stage)
    assert [type(plan.method).__name__ for plan in plans] == ["FewRows"]


@needs_mosaic
@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage"),
    [
        ("pallas_gpu", (3, 4400, 40), "uint8", TERNARY, "threshold"),
        ("pallas_gpu", (2, 4400, 9), "float16", BINARY, "scale"),
        ("pallas_gpu_b1", (17, 9100, 40), BINARY, BINARY, "sums"),
    ],
    ids=kind_id,
)
def test_long_sums_are_split(plans, implementation, shape, lhs, rhs, stage):
    check_matmul(implementation, shape, lhs, rhs, stage)
    assert [plan.tiles.splits > 1 for plan in plans] == [True]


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
        ("pallas_gpu_b1", (17, 3, 2, 40), (2, 2, 40, 5), (2, "bipolar"), 3),
        ("pallas_gpu_b1", (17, 3, 2, 40), (2, 2, 40, 5), (2, "signed"), -1),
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
    assert plan.method.unpacked.dtype == dtype
    assert plan.rows > plan.tiles.rows
    assert plan.columns > plan.tiles.columns
    assert plan.tiles.steps > plan.tiles.slots > 1


@needs_mosaic
def test_a_long_sum_of_blocks_is_split(plans):
    case = {"rhs": (3, "bipolar"), "size": 1024, "parts": ["zero_point", "offset"], "lhs_size": 128}
    blocks.check("matmul", "pallas_gpu", (2, 2100), (2100, 9), dtype="float32", **case)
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
    from bnnjax.pallas.gpu import _kernel

    # Without its fence, the pipeline refills a slot that may still be being read.
    unfenced = types.SimpleNamespace(**vars(_kernel.plgpu) | {"commit_smem": lambda: None})
    monkeypatch.setattr(_kernel, "plgpu", unfenced)
    with pytest.raises(Exception, match="RACE DETECTED"):
        check_matmul("pallas_gpu_b1", (17, 11000, 11))


@needs_mosaic
@both
@pytest.mark.parametrize("rows", [1, 100])
def test_only_b1_has_inline_code(monkeypatch, implementation, rows):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    inlined, inline = [], plgpu.inline_mgpu
    monkeypatch.setattr(plgpu, "inline_mgpu", lambda **types: inlined.append(1) or inline(**types))
    a, b = bnn.pack(np.ones((rows, 1024))), bnn.pack(np.ones((1024, 8)), axis=-2)
    traced = jax.jit(lambda a, b: bnn.matmul(a, b, implementation)).trace(a, b)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert bool(inlined) == (implementation == "pallas_gpu_b1")


@pytest.mark.parametrize(
    ("kind", "is_hopper"),
    [
        ("NVIDIA H100 80GB HBM3", True),
        ("NVIDIA H200", True),
        ("NVIDIA GH200 480GB", True),
        ("NVIDIA H20", True),
        ("NVIDIA A100-SXM4-80GB", False),
        ("NVIDIA B200", False),
        ("NVIDIA GeForce RTX 4090", False),
    ],
)
def test_default_by_device(kind, is_hopper):
    code = Code(*BINARY)
    problem = Matmul(lhs=code, rhs=code, depth=32, stage=Sums(np.dtype(np.int32)))
    operands = dict.fromkeys(["lhs", "rhs"], np.zeros((1, 1), np.uint32))
    chosen = _backends.choose(None, problem, Target("cuda", kind), operands)
    assert chosen == ("pallas_gpu" if is_hopper and HAS_MOSAIC else "xla")


@needs_mosaic
@both
def test_refusals(implementation):
    kernel = bnn.pack(np.ones((1, 2, 2)), axis=-2)
    with pytest.raises(NotImplementedError, match="grouped"):
        bnn.conv(np.ones((1, 3, 4), np.int8), kernel, groups=2, implementation=implementation)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 2"), jnp.int8)
    with pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(jax.jit(lambda x: bnn.conv(x, kernel, implementation=implementation)))(x)


@both
def test_old_jax_is_refused(monkeypatch, implementation):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(NotImplementedError, match=r"jax 0\.11\.2 or later"):
        bnn.binarize(np.ones((2, 13), np.float32), implementation=implementation)


@given(
    footprint=st.builds(
        _tiles.Footprint,
        word_bytes=st.just(4),
        word_choices=st.just((8, 16, 32)),
        planes=st.integers(1, 9),
        weight_planes=st.integers(1, 8),
        margin=st.just(8),
        several_sums=st.booleans(),
    ),
    lengths=st.tuples(*[st.integers(1, 10) | st.integers(1, 100_000)] * 5),
)
def test_tiles_cover_the_sum_and_fit_twice_on_a_multiprocessor(footprint, lengths):
    tiles, words = _tiles.choose(footprint, *lengths), lengths[3]
    per_split = tiles.steps * tiles.words
    assert (tiles.splits - 1) * per_split < words <= tiles.splits * per_split
    assert footprint.planes * tiles.rows in (8, 24, *range(16, 145, 16))  # shapes that wgmma has
    row_bytes = (
        footprint.planes * tiles.rows * 4 + footprint.weight_planes * (tiles.columns + 8) * 4
    )
    assert 0 < tiles.slots * tiles.words * row_bytes <= 110 * 1024


@needs_mosaic
def test_every_step_with_blocks_has_two_slots_and_fits_twice_on_a_multiprocessor():
    from bnnjax.pallas.gpu._scaled import Scaled

    kinds = map(np.dtype, ["int8", "uint8", "bfloat16", "float32"])
    parts = "rhs_scale", "rhs_zero_point", "rhs_offset", "lhs_scale", "lhs_zero_point"
    for lhs, bits, size, count, rows in itertools.product(
        kinds, [1, 4, 8], [16, 32, 64, 128, 256], range(1, 6), [8, 32, 4096]
    ):
        of_blocks = Blocks(size, size, parts[:count])
        rhs, stage = Code(bits, "signed"), Sums(np.dtype(np.float32))
        method = Scaled.of(Matmul(lhs=lhs, rhs=rhs, depth=4096, stage=stage), of_blocks)
        footprint = method.footprint
        tiles = _tiles.choose(footprint, rows, 1, 1, 128, 2**16)
        per_word = footprint.planes * tiles.rows * footprint.word_bytes + 4 * bits * tiles.columns
        runs = 32 * tiles.words // method.run
        of_rows = (count > 2) + (count > 3)
        per_step = tiles.words * per_word + 4 * runs * min(count, 3) * tiles.columns
        per_step += of_rows * max(4 * runs * tiles.rows, 128)
        assert tiles.slots > 1
        assert tiles.slots * per_step <= 110 * 1024

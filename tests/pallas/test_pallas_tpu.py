"""What the shared suite leaves out on "pallas_tpu": several tiles, both matrix units, refusals.

The kernels run in the TPU interpreter. checks/tpu compiles them.
"""

import subprocess
import sys
from unittest import mock

import blocks
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from harness import BINARY, CODES, TERNARY, check_conv, check_matmul, kind_id
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import bnnjax as bnn
from bnnjax._core._code import Code
from bnnjax._dispatch import _internals
from bnnjax.pallas.tpu import _parts, _tiles, _unpack

TPU = "pallas_tpu"
V4, V5E, V6E = "TPU v4", "TPU v5 lite", "TPU v6 lite"
ALL_PARTS = ("float16", "zero_point", "offset")


@pytest.fixture
def play(monkeypatch):
    """Has the interpreter play a chip, with changes. Little work per step means small tiles."""

    def play(kind, **changes):
        monkeypatch.setitem(_tiles.CHIPS, kind, _tiles.CHIPS[kind]._replace(**changes))
        monkeypatch.setattr(_internals, "device", lambda _: (kind, None))

    return play


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "shape", "lhs", "rhs", "stage"),
    [
        (V5E, (130, 600, 260), BINARY, BINARY, "threshold"),
        (V5E, (130, 600, 260), "int8", TERNARY, "scale"),
        (V5E, (9, 1024, 40), (3, "signed"), (7, "bipolar"), "sums"),
        (V5E, (9, 600, 40), "float32", (8, "bipolar"), "sums"),
        (V4, (130, 600, 260), (2, "bipolar"), (3, "unsigned"), "sums"),
        (V4, (9, 600, 40), "int8", BINARY, "threshold"),
        # These have few enough rows for popcounts.
        (V5E, (8, 600, 260), BINARY, BINARY, "threshold"),
        (V5E, (2, 600, 40), (1, "signed"), (3, "bipolar"), "sums"),
    ],
    ids=kind_id,
)
def test_matmul_of_several_tiles(play, chip, shape, lhs, rhs, stage):
    play(chip, step_work=0)
    check_matmul(TPU, shape, lhs, rhs, stage)


@pytest.mark.parametrize(("rows", "lhs"), [(2, BINARY), (9, BINARY), (3, "int8")], ids=kind_id)
def test_long_and_wide_tiles(rows, lhs):
    check_matmul(TPU, (rows, 1300, 600), lhs, stage="threshold")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "image", "kernel", "lhs", "stage", "options"),
    [
        (V5E, (2, 3, 9, 5), (2, 3, 5, 3), BINARY, "sums", {"pad_value": -1}),
        (V5E, (1, 2, 3, 140), (2, 2, 140, 270), (2, "signed"), "threshold", {}),
        (V5E, (1, 70, 130), (2, 130, 3), "int8", "scale", {"padding": [(40, 50)], "strides": 2}),
        (V4, (1, 4, 5, 3), (2, 9, 3, 4), "float32", "sums", {"strides": (3, 1), "pad_value": 2}),
        (V4, (1, 2, 520), (1, 520, 2), (8, "bipolar"), "sums", {}),
    ],
    ids=["pixels", "channels", "tiles-in-the-padding", "taps", "words"],
)
def test_conv_of_several_tiles(play, chip, image, kernel, lhs, stage, options):
    play(chip, step_work=0)
    check_conv(TPU, image, kernel, lhs, TERNARY, stage, **options)


@pytest.mark.parametrize("bits", [7, 8])
def test_sums_too_large_for_float32_are_exact_on_the_bfloat16_unit(play, bits):
    play(V4)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(2**bits - 3, 2**bits, shape) for shape in [(3, 2500), (2500, 20)])
    expected = a @ b
    assert (expected.astype(np.float32) != expected).any()
    got = bnn.matmul(bnn.pack(a, bits, "unsigned"), bnn.pack(b, bits, "unsigned", -2), TPU)
    np.testing.assert_array_equal(got, expected)


def test_float32_keeps_every_bit_and_infinities():
    x = np.append(np.random.default_rng(0).normal(size=14), [np.inf, np.nan]).astype(np.float32)
    got = bnn.matmul(x[:, None], bnn.pack([[1, -1]], axis=-2), TPU)
    np.testing.assert_array_equal(got, x[:, None] * [1, -1])


@pytest.mark.parametrize("kind", CODES, ids=kind_id)
def test_every_code_unpacks_to_its_values(kind, monkeypatch):
    def rows_of_bytes(words, dtype):
        return np.asarray(words)[..., None].view(dtype).swapaxes(1, 2).reshape(-1, words.shape[1])

    monkeypatch.setattr(_unpack.pltpu, "bitcast", rows_of_bytes)  # it runs only in a kernel
    code, values = Code(*kind), np.resize(reference.levels(*kind), (256, 1))
    words = reference.words(values, *kind, axis=-2).reshape(code.bits, 8, 1)
    got = _unpack.for_unit(_unpack.weights_in_order(words, code), code, np.dtype(np.float32))
    np.testing.assert_array_equal(got, values * 2 ** _unpack.headroom(code))


@pytest.mark.parametrize(
    ("chip", "shape", "lhs", "rhs", "size", "parts", "options"),
    [
        (V5E, (130, 600, 9), "int8", BINARY, 512, ALL_PARTS, {"lhs_size": 128}),
        (V4, (3, 600, 260), "float32", BINARY, 32, ["float16"], {}),
        (V6E, (3, 70, 9), (2, "bipolar"), BINARY, None, ["zero_point"], {"lhs_size": 32}),
        # These scale the weights, into three terms and into two.
        (V6E, (64, 100, 9), "float32", TERNARY, 96, ALL_PARTS, {}),
        (V4, (40, 100, 9), "float32", (5, "unsigned"), 16, ["float16", "zero_point"], {}),
    ],
    ids=["tiles", "last-step", "one-block", "three-terms", "two-terms"],
)
def test_matmul_with_blocks(play, chip, shape, lhs, rhs, size, parts, options):
    play(chip, step_work=0)
    blocks.check("matmul", TPU, shape[:2], shape[1:], lhs, rhs, size, parts, **options)


@pytest.mark.parametrize(
    ("chip", "image", "kernel", "lhs", "size"),
    [(V5E, (1, 2, 3, 300), (2, 1, 300, 3), "int8", 256), (V6E, (1, 9, 5), (17, 5, 3), BINARY, 16)],
    ids=["two-patches", "taps"],
)
def test_conv_with_blocks_in_several_steps(play, chip, image, kernel, lhs, size):
    play(chip, step_work=0)
    blocks.check("conv", TPU, image, kernel, lhs, TERNARY, size, ["zero_point"], pad_value=1)


def test_a_run_of_the_widest_codes_less_their_zero_points_is_exact():
    """The run's sum is small, but float32 cannot hold it until both zero points are taken off."""
    a, b = np.full((1, 255), 255), np.full((255, 1), 255)
    x = bnn.QuantizedArray(bnn.pack(a, 8, "bipolar"), 1.0, -254)
    w = bnn.QuantizedArray(bnn.pack(b, 8, "bipolar", -2), [[1.0]], 254, block_size=256)
    np.testing.assert_array_equal(bnn.matmul(x, w, TPU), (a + 254) @ (b - 254))


def test_floats_meet_weights_that_bfloat16_cannot_hold():
    x, codes = np.float32([[1.5], [np.inf]]), np.array([[255, -255, 1]])
    w = bnn.QuantizedArray(bnn.pack(codes, 8, "bipolar", -2), 1.0, -254)
    np.testing.assert_array_equal(bnn.matmul(x, w, TPU), x * (codes + 254))


def test_every_float16_is_widened():
    bits = np.arange(-(2**15), 2**15).astype(np.int16)
    got = jax.jit(_parts.from_float16_bits)(bits)
    np.testing.assert_array_equal(got, bits.view(np.float16).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [
        (bnn.matmul, ((8, 512), "int8"), (512, 256)),
        (bnn.matmul, ((256, 512), "float32"), (512, 256)),
        (bnn.conv, ((8, 56, 56, 64), "int8"), (3, 3, 64, 64)),
    ],
    ids=["integers", "floats", "conv"],
)
def test_blocks_lower_to_one_mosaic_kernel(op, x, w):
    """The interpreter takes any primitive and any shape of block. Mosaic does not."""

    def call(x, codes, part):
        codes = bnn.pack(codes, 4, "unsigned", -2)
        return op(x, bnn.QuantizedArray(codes, part, 3, 32, part), implementation=TPU)

    shapes = x, (w, "int8"), ((*w[:-2], w[-2] // 32, w[-1]), "float16")
    arguments = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    with mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as pallas_call:
        module = jax.export.export(jax.jit(call), platforms=["tpu"])(*arguments).mlir_module()
    assert module.count("@tpu_custom_call") == 1
    untiled = [
        n for spec in pallas_call.call_args.kwargs["in_specs"] for n in spec.block_shape[:-2]
    ]
    assert all(n.padding == (0, 0) for n in untiled if isinstance(n, pl.Element))


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [(bnn.matmul, (197, 64), (64, 197)), (bnn.conv, (8, 14, 14, 64), (3, 3, 64, 64))],
    ids=["matmul", "conv"],
)
def test_a_stack_lowers_to_one_mosaic_kernel(op, x, w):
    def call(x, w):
        return op(bnn.binarize(x), bnn.binarize(w, -2), implementation=TPU)

    arguments = (jax.ShapeDtypeStruct((4, 6, *shape), "float32") for shape in (x, w))
    stacked = jax.jit(jax.vmap(jax.vmap(call)))
    module = jax.export.export(stacked, platforms=["tpu"])(*arguments).mlir_module()
    assert (module.count("@tpu_custom_call"), module.count("stablehlo.while")) == (1, 0)


def test_each_shard_runs_the_kernel_in_strict_modes():
    x, w = np.random.default_rng(0).choice([-1.0, 1.0], (2, 40, 40))
    modes = jax.enable_x64(True), jax.numpy_dtype_promotion("strict")
    with modes[0], modes[1], jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        a = bnn.binarize(jax.device_put(x, P("batch")), implementation=TPU)
        got = bnn.matmul(a, bnn.pack(w, axis=-2), TPU)
    chex.assert_type(got, np.int32)
    np.testing.assert_array_equal(got, x @ w)


@pytest.mark.parametrize(
    ("image", "kernel", "options", "reason"),
    [
        ((1, 4, 4, 4), (1, 1, 2, 2), {"groups": 2}, "no grouped convolution"),
        ((1, 2, 2, 2, 1), (1, 1, 1, 1, 1), {}, "no 3-D one"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"dilation": 500}, "too large for the chip's VMEM"),
    ],
)
def test_refuses_with_the_reason(image, kernel, options, reason):
    x, kernel = jnp.ones(image), bnn.pack(np.ones(kernel), axis=-2)
    with pytest.raises(NotImplementedError, match=reason):
        bnn.conv(x, kernel, **options, implementation=TPU)


def test_refuses_a_symbolic_batch():
    weights = bnn.pack(np.ones((3, 2)), axis=-2)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), jnp.float32)
    with pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(jax.jit(lambda x: bnn.matmul(x, weights, TPU)))(x)


def test_pallas_is_imported_only_for_a_kernel():
    program = "import sys, bnnjax.pallas.tpu; assert 'jax.experimental.pallas' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)

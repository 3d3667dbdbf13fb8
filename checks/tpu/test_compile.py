"""The real compiler accepts every kernel on every chip, and a TPU gets the right defaults.

Only this finds a VMEM overflow, or an operation or alignment that a chip lacks.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import bnnjax as bnn
from bnnjax._core._stages import Scale, Threshold
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul
from checks.tpu.compiler import (
    BINARY,
    FOUR_BITS,
    TERNARY,
    TOPOLOGIES,
    compile_for,
    devices,
    kernels,
    operand,
)
from checks.tpu.workloads import CONVS, MATMULS

pytestmark = pytest.mark.parametrize("chip", TOPOLOGIES)

STAGES = {
    "sums": None,
    "scale": Scale.of(0.5, 1.0),
    "bfloat16": Scale.of(0.5, 1.0, jnp.bfloat16),
    "threshold": Threshold.of(1, True),
}
POPCOUNT, MATMUL, CONV = "bnn_popcount_matmul", "bnn_matmul", "bnn_conv"
ALL_PARTS = {"scale": "float16", "zero_point": "int32", "offset": "float32"}


def brief(value):
    return str(value).replace(" ", "").replace("'", "")


def matmul_kernels(chip, shape, lhs, rhs, stage="sums"):
    call = functools.partial(staged_matmul, stage=STAGES[stage])
    return kernels(compile_for(chip, call, operand(lhs, shape[:2]), operand(rhs, shape[1:], -2)))


def conv_kernels(chip, image, kernel, lhs=BINARY, rhs=BINARY, stage="sums", **options):
    """This names the kernel unless told otherwise, since many shapes default to "xla"."""
    options.setdefault("implementation", "pallas_tpu")
    call = functools.partial(staged_conv, stage=STAGES[stage], **options)
    return kernels(compile_for(chip, call, operand(lhs, image), operand(rhs, kernel, -2)))


@pytest.mark.parametrize(("shape", "lhs", "rhs"), MATMULS, ids=brief)
def test_benchmark_matmul(chip, shape, lhs, rhs):
    expected = POPCOUNT if lhs == BINARY and shape[0] <= 8 else MATMUL
    assert matmul_kernels(chip, shape, lhs, rhs) == [expected]


@pytest.mark.parametrize(("image", "kernel"), CONVS, ids=brief)
def test_benchmark_conv(chip, image, kernel):
    assert conv_kernels(chip, image, kernel) == [CONV]
    assert conv_kernels(chip, image, kernel, implementation="xla") == []


def test_a_convolution_goes_to_xla_by_default(chip):
    assert conv_kernels(chip, *CONVS[0], stage="threshold", implementation=None) == []
    assert conv_kernels(chip, *CONVS[0], "int8", implementation=None) == []


@pytest.mark.parametrize(
    ("shape", "lhs", "rhs", "stage", "expected"),
    [
        ((1, 1, 1), BINARY, BINARY, "sums", POPCOUNT),
        ((3, 4200, 2100), BINARY, BINARY, "threshold", POPCOUNT),
        ((2, 300, 70), (1, "unsigned"), (3, "bipolar"), "bfloat16", POPCOUNT),
        ((1, 1, 1), "int8", BINARY, "scale", MATMUL),
        ((19, 77, 37), (2, "unsigned"), TERNARY, "threshold", MATMUL),
        ((33, 600, 130), (8, "bipolar"), (8, "unsigned"), "sums", MATMUL),
        ((270, 300, 130), "uint8", (3, "bipolar"), "bfloat16", MATMUL),
        ((5, 4100, 130), "float32", TERNARY, "threshold", MATMUL),
        ((9, 77, 300), "float16", (4, "unsigned"), "sums", MATMUL),
        ((8, 65_536, 1024), BINARY, BINARY, "sums", POPCOUNT),
        ((512, 65_536, 2048), BINARY, BINARY, "threshold", MATMUL),
        ((512, 65_536, 2048), (8, "signed"), (8, "signed"), "sums", MATMUL),
        ((512, 65_536, 2048), "float32", (8, "bipolar"), "scale", MATMUL),
    ],
    ids=brief,
)
def test_ragged_and_large_matmul(chip, shape, lhs, rhs, stage, expected):
    assert matmul_kernels(chip, shape, lhs, rhs, stage) == [expected]


@pytest.mark.parametrize(
    ("image", "kernel", "lhs", "rhs", "stage", "options"),
    [
        ((1, 1, 1, 1), (3, 3, 1, 1), "int8", BINARY, "sums", {}),
        ((3, 7, 6, 35), (3, 3, 35, 37), BINARY, BINARY, "threshold", {"pad_value": 1}),
        ((1, 9, 8, 70), (2, 3, 70, 4), "uint8", TERNARY, "bfloat16", {"dilation": (3, 2)}),
        ((2, 5, 6, 700), (3, 2, 700, 300), (8, "bipolar"), (3, "signed"), "scale", {"strides": 3}),
        ((2, 5000, 200), (17, 200, 64), "int8", TERNARY, "sums", {"padding": "CAUSAL"}),
        ((1, 3000, 40), (2, 40, 9), "bfloat16", BINARY, "sums", {"dilation": 512}),
        ((2, 224, 224, 3), (7, 7, 3, 64), "float32", BINARY, "threshold", {"strides": 2}),
        ((2, 224, 224, 64), (3, 3, 64, 64), BINARY, BINARY, "sums", {}),
        ((1, 224, 224, 3), (16, 16, 3, 96), "uint8", TERNARY, "sums", {"strides": 16}),
        ((1, 7, 7, 8192), (3, 3, 8192, 512), BINARY, BINARY, "sums", {"padding": "VALID"}),
        # No tile divides this height, or this batch.
        ((1, 113, 113, 64), (3, 3, 64, 64), BINARY, BINARY, "threshold", {}),
        ((13, 11, 11, 64), (3, 3, 64, 64), "int8", BINARY, "sums", {}),
    ],
    ids=brief,
)
def test_ragged_and_large_conv(chip, image, kernel, lhs, rhs, stage, options):
    assert conv_kernels(chip, image, kernel, lhs, rhs, stage, **options) == [CONV]
    assert conv_kernels(chip, image, kernel, lhs, rhs, stage, implementation="xla", **options) == []


def with_blocks(kind, shape, axis, size, **dtypes):
    """An operand without data, that has the named parts for each block."""
    of_parts = list(shape)
    of_parts[axis] = -(-shape[axis] // size)
    parts = {name: operand(dtype, tuple(of_parts)) for name, dtype in dtypes.items()}
    quantized = functools.partial(bnn.QuantizedArray, block_size=size)
    return jax.eval_shape(quantized, operand(kind, shape, axis), **parts)


@pytest.mark.parametrize(
    ("x", "w", "lhs", "lhs_size", "rhs", "size", "parts"),
    [
        ((8, 4096), (4096, 4096), "int8", None, FOUR_BITS, 32, {"scale": "float16"}),
        ((1, 4100), (4100, 130), "float32", None, (4, "unsigned"), 96, ALL_PARTS),
        ((9, 77), (77, 300), "float16", None, (8, "bipolar"), 256, ALL_PARTS),
        ((19, 600), (600, 37), (8, "bipolar"), 128, TERNARY, 256, ALL_PARTS),
        # Short runs with every part, and many rows, need the most VMEM.
        ((512, 65_536), (65_536, 2048), "int8", 16, BINARY, 16, ALL_PARTS),
        ((512, 65_536), (65_536, 2048), "bfloat16", None, FOUR_BITS, 32, ALL_PARTS),
        ((8, 14, 14, 300), (3, 3, 300, 256), "int8", None, TERNARY, 256, ALL_PARTS),
        ((3, 7, 6, 30), (3, 3, 30, 37), BINARY, None, FOUR_BITS, 16, ALL_PARTS),
        ((2, 56, 56, 70), (3, 3, 70, 64), "uint8", 32, FOUR_BITS, 16, {"scale": "float32"}),
    ],
    ids=brief,
)
def test_block_scales(chip, x, w, lhs, lhs_size, rhs, size, parts):
    op, expected = (bnn.matmul, "bnn_block_matmul") if len(w) == 2 else (bnn.conv, "bnn_block_conv")
    a, b = operand(lhs, x), with_blocks(rhs, w, -2, size, **parts)
    if lhs_size:
        a = with_blocks(lhs, x, -1, lhs_size, scale="float32", zero_point="int32")
    assert kernels(compile_for(chip, functools.partial(op, implementation="pallas_tpu"), a, b)) == [
        expected
    ]


def test_64_bit_mode(chip):
    with jax.enable_x64(True):
        assert matmul_kernels(chip, (9, 4200, 40), "float64", BINARY, "threshold") == [MATMUL]
        assert matmul_kernels(chip, (2, 300, 40), BINARY, TERNARY) == [POPCOUNT]
        assert conv_kernels(chip, (1, 5, 5, 140), (3, 7, 140, 8), (2, "signed")) == [CONV]


def test_groups_go_to_xla(chip):
    assert conv_kernels(chip, (1, 4, 4, 4), (1, 1, 2, 2), groups=2, implementation=None) == []


def test_each_shard_runs_the_kernel(chip):
    mesh = Mesh(np.array(devices(chip)), ("batch",), axis_types=(AxisType.Explicit,))
    a = jax.ShapeDtypeStruct((256, 300), jnp.int8, sharding=NamedSharding(mesh, P("batch")))
    weights = bnn.pack(np.ones((300, 70)), axis=-2)
    hlo = jax.jit(lambda a: bnn.matmul(a, weights)).lower(a).compile().as_text()
    assert kernels(hlo) == [MATMUL]
    assert "all-gather" not in hlo


@pytest.mark.parametrize("deploy", [lambda model: model, bnn.fuse], ids=["frozen", "fused"])
def test_a_frozen_model_reaches_the_kernels_by_default(chip, deploy):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        bnn.layers.Conv(3, 40, (3, 3), input_quantizer=None, rngs=rngs),
        bnn.layers.Conv(40, 64, (3, 3), strides=2, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
        bnn.layers.Linear(64, 32, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        bnn.layers.Linear(512, 10, rngs=rngs),
    )
    predict = deploy(bnn.freeze(model))
    hlo = compile_for(chip, lambda x: predict(x), operand("float32", (2, 8, 8, 3)))
    assert kernels(hlo) == [MATMUL, POPCOUNT]  # the convolutions go to "xla"

"""What the jnp fallback promises about memory, and how it uses a GPU's or TPU's matrix units."""

import re
from unittest import mock

import blocks
import jax
import numpy as np
import pytest
from harness import BINARY, TERNARY, check_conv, kind_id

import bnnjax as bnn
from bnnjax._core._problem import Target
from bnnjax._xla import _matrix_unit, _run_sums


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def packed(*shape, axis):
    return jax.eval_shape(lambda x: bnn.binarize(x, axis), jax.ShapeDtypeStruct(shape, np.float32))


@pytest.mark.parametrize("depth", [1024, 8192])
def test_matmul_holds_no_array_per_word(depth):
    a, b = packed(512, depth, axis=-1), packed(depth, 512, axis=-2)
    assert temporary_bytes(lambda a, b: bnn.matmul(a, b, "xla"), a, b) <= 3 * 512 * 512 * 4


@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_conv_makes_no_float_patches(implementation, is_packed):
    shape = (1, 64, 64, 64)
    x = packed(*shape, axis=-1) if is_packed else jax.ShapeDtypeStruct(shape, np.float32)
    kernel = packed(3, 3, 64, 64, axis=-2)
    used = temporary_bytes(lambda x, k: bnn.conv(x, k, implementation=implementation), x, kernel)
    assert used <= 3 * 4 * np.prod(shape)  # patches would be nine images


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    is_faster, sums = _matrix_unit.is_faster, mock.Mock(wraps=_matrix_unit.sums)
    monkeypatch.setattr(_matrix_unit, "is_faster", lambda p, _: is_faster(p, Target("tpu", "")))
    monkeypatch.setattr(_matrix_unit, "sums", sums)
    return sums


@pytest.mark.parametrize(
    ("image", "window", "lhs", "rhs", "stage", "options"),
    [
        ((2, 5, 6, 70), (3, 3), BINARY, BINARY, "threshold", {}),
        ((2, 9, 33), (3,), (3, "signed"), TERNARY, "scale", {"padding": "CAUSAL", "dilation": 2}),
        ((1, 3, 4, 3, 1), (2, 2, 2), "int8", (8, "signed"), "sums", {"pad_value": -128}),
        ((1, 6, 5, 3), (3, 2), "uint8", BINARY, "sums", {"strides": (2, 1), "pad_value": 255}),
        ((1, 4, 4, 40), (2, 3), (8, "bipolar"), (8, "bipolar"), "sums", {"pad_value": -255}),
        ((1, 4, 4, 40), (3, 3), (7, "bipolar"), (8, "unsigned"), "sums", {}),
        ((2, 5, 4, 35), (3, 3), "bfloat16", (8, "bipolar"), "scale", {"pad_value": 1.5}),
        ((2, 0, 3, 5), (2, 2), BINARY, TERNARY, "sums", {"padding": [(2, 1)] * 2, "pad_value": 1}),
    ],
    ids=kind_id,
)
def test_a_tpus_convolution_is_exact(as_on_a_tpu, image, window, lhs, rhs, stage, options):
    check_conv("xla", image, (*window, image[-1], 37), lhs, rhs, stage, **options)
    as_on_a_tpu.assert_called_once()


@pytest.mark.parametrize(("lhs", "groups"), [("float32", 1), ("float16", 1), ("int8", 2)])
def test_a_tpu_keeps_the_other_ways_for_the_rest(as_on_a_tpu, lhs, groups):
    check_conv("xla", (1, 4, 4, 6), (3, 3, 6 // groups, 4), lhs, groups=groups)
    as_on_a_tpu.assert_not_called()


def test_a_tpus_convolution_ignores_unused_bits_and_exceeds_float32(as_on_a_tpu):
    ones = np.full((1, 1, 8 * 9), 2**32 - 1, np.uint32)
    x = bnn.PackedArray(ones, 261, 8, "bipolar", -1)
    w = bnn.PackedArray(ones.reshape(1, -1, 1), 261, 8, "bipolar", -2)
    got = jax.jit(lambda x, w: bnn.conv(x, w, implementation="xla"))(x, w)
    assert got.item() == 261 * 255 * 255  # odd, and above 2 ** 24
    as_on_a_tpu.assert_called_once()


@pytest.mark.parametrize(("platform", "count"), [("tpu", 1), ("cuda", 0), ("cpu", 0)])
def test_only_a_tpu_gets_an_integer_convolution(platform, count):
    x = packed(*jax.export.symbolic_shape("batch"), 8, 8, 64, axis=-1)
    export = jax.export.export(jax.jit(lambda x, w: bnn.conv(x, w)), platforms=[platform])
    module = export(x, packed(3, 3, 64, 64, axis=-2)).mlir_module()
    assert len(re.findall(r"stablehlo.convolution.*xi8>.*xi8>.*xi32>", module)) == count


WIDEST, FOUR_BITS = (8, "bipolar"), (4, "unsigned")
CENTRED = {"parts": ["zero_point"], "lhs_parts": ["zero_point"]}


@pytest.fixture
def dot_dtypes(monkeypatch):
    """Multiplies blocks as a GPU or a TPU would, and collects the dtypes that were chosen."""
    chosen, choose = set(), _run_sums._dot_dtype

    def as_on_a_gpu(problem, _):
        dtype = choose(problem, Target("cuda", ""))
        chosen.add(np.dtype(dtype).name)
        return dtype

    monkeypatch.setattr(_run_sums, "_dot_dtype", as_on_a_gpu)
    return chosen


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("shape", "case", "dtype"),
    [
        ((1, 300), {"lhs_size": 32, "parts": ["float16", "offset"]}, "int8"),
        ((3, 75), {"rhs": (8, "signed"), "size": 16}, "int8"),
        ((3, 75), {"lhs": BINARY, "rhs": (7, "unsigned"), "parts": ["zero_point"]}, "int8"),
        ((3, 75), {"rhs": (8, "unsigned")}, "bfloat16"),
        ((3, 75), {"rhs": (7, "bipolar"), "parts": ["zero_point"]}, "bfloat16"),
        ((5, 200), {"lhs_size": 64, "rhs": FOUR_BITS} | CENTRED, "bfloat16"),
        ((5, 200), {"lhs": "uint8", "rhs": WIDEST, "size": 96}, "bfloat16"),
        ((3, 75), {"rhs": WIDEST, "parts": ["zero_point"]}, "float32"),
        ((3, 75), {"lhs": WIDEST, "lhs_size": 32} | CENTRED, "float32"),
        ((1, 300), {"lhs": "bfloat16", "parts": ["zero_point", "offset"]}, "bfloat16"),
        ((16, 300), {"lhs": "bfloat16", "rhs": WIDEST, "dtype": "float32"}, "bfloat16"),
        ((2, 75), {"lhs": "bfloat16", "rhs": WIDEST, "parts": ["zero_point"]}, "float32"),
    ],
    ids=kind_id,
)
def test_blocks_on_matrix_units(dot_dtypes, shape, case, dtype, exact):
    exact &= "dtype" not in case  # a random `Scale` rounds
    blocks.check("matmul", "xla", shape, (shape[1], 37), exact=exact, **case)
    assert dot_dtypes == {dtype}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ({"pad_value": -128, "groups": 2}, "int8"),
        ({"lhs": "uint8", "pad_value": 255}, "bfloat16"),
        ({"lhs": TERNARY, "lhs_size": 32, "pad_value": 0.3} | CENTRED, "int8"),
    ],
    ids=kind_id,
)
def test_a_convolution_of_blocks_on_matrix_units(dot_dtypes, case, dtype):
    image = 2, 4, 3, 70 * case.get("groups", 1)
    blocks.check("conv", "xla", image, (3, 2, 70, 6), **case)
    assert dot_dtypes == {dtype}


@pytest.mark.parametrize("lhs", ["int8", "bfloat16"])
def test_scales_have_gradients_beside_matrix_units(dot_dtypes, lhs):
    rng = np.random.default_rng(0)
    x, codes = rng.integers(-128, 128, (3, 320)), rng.integers(-8, 8, (320, 5))
    scale = rng.normal(size=(10, 5)).astype(np.float32)

    def loss(scale):
        weights = bnn.QuantizedArray(bnn.pack(codes, 4, "signed", -2), scale, block_size=32)
        return bnn.matmul(jax.numpy.asarray(x, lhs), weights, "xla").sum(dtype=np.float32)

    expected = (x.sum(0)[:, None] * codes).reshape(10, 32, 5).sum(1)
    np.testing.assert_array_equal(jax.jit(jax.value_and_grad(loss))(scale)[1], expected)
    assert dot_dtypes == {lhs}


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
@pytest.mark.parametrize(
    ("rows", "lhs", "types"),
    [
        (1, "int8", ("i8", "i8", "i32")),
        (300, "int8", ("i8", "i8", "i32")),
        (1, "uint8", ("bf16", "bf16", "f32")),
        (16, "bfloat16", ("bf16", "bf16", "f32")),
        (17, "bfloat16", None),
        (1, "float16", None),
        (1, "float32", None),
    ],
    ids=kind_id,
)
def test_only_gpus_and_tpus_get_narrow_dots_of_blocks(platform, rows, lhs, types):
    weights = jax.eval_shape(
        lambda codes, scale: bnn.QuantizedArray(codes, scale, block_size=32),
        packed(8192, 64, axis=-2),
        np.ones((256, 64), np.float16),
    )
    x = jax.ShapeDtypeStruct((rows, 8192), lhs)
    with jax.default_matmul_precision("highest"):  # must not bring the six passes back
        traced = jax.jit(lambda x, w: bnn.matmul(x, w, "xla")).trace(x, weights)
        module = traced.lower(lowering_platforms=(platform,)).as_text()
    dots = re.findall(r"stablehlo.dot_general.*precision = \[(\w+).*: (.*)", module)
    found = {(precision, *re.findall(r"x([a-z]+\d+)>", signature)) for precision, signature in dots}
    if types and platform != "cpu":
        assert found == {("DEFAULT", *types)}
    else:
        assert found in ({("HIGHEST", *[wide] * 3)} for wide in ("f32", "f64"))

"""What the jnp fallback promises about memory, and how it convolves on a TPU."""

import re
from unittest import mock

import jax
import numpy as np
import pytest
from harness import BINARY, TERNARY, check_conv, kind_id

import bnnjax as bnn
from bnnjax._core._problem import Target
from bnnjax._xla import _matrix_unit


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

"""Products with block scales, on every back end."""

import blocks
import jax
import numpy as np
import pytest
from backends import complete_backends, every_backend
from harness import BINARY, CODES, TERNARY, kind_id

import bnnjax as bnn

FOUR_BITS, ALL_PARTS = (4, "unsigned"), ("float16", "zero_point", "offset")


@every_backend
@pytest.mark.parametrize(
    "case",
    [
        {"lhs_shape": (1, 300), "rhs": BINARY, "size": 128, "parts": ["float16"]},
        {"lhs_shape": (21, 600), "rhs": TERNARY, "size": 256, "dtype": "bfloat16"},
        {"lhs_shape": (2, 75), "rhs": (6, "signed"), "size": 16, "lhs_size": 32},
        {"lhs_shape": (19, 200), "rhs": FOUR_BITS, "parts": ALL_PARTS, "lhs_size": 64},
        {"lhs_shape": (9, 200), "lhs": "uint8", "size": 96, "lhs_parts": ["zero_point"]},
        {"lhs_shape": (9, 100), "lhs": BINARY, "rhs": (8, "unsigned"), "parts": ["zero_point"]},
        {"lhs_shape": (3, 130), "lhs": "float32", "rhs": FOUR_BITS, "parts": ALL_PARTS},
        {"lhs_shape": (20, 130), "lhs": "bfloat16", "rhs": BINARY, "size": 16},
    ],
    ids=kind_id,
)
def test_matmul(implementation, case):
    blocks.check("matmul", implementation, rhs_shape=(case["lhs_shape"][-1], 70), **case)


@every_backend
@pytest.mark.parametrize(
    "case",
    [
        {"parts": ["float16"], "pad_value": 3},
        {"lhs": BINARY, "rhs": TERNARY, "size": 16, "parts": ["offset"], "strides": 2},
        {"lhs": "uint8", "lhs_size": 32, "lhs_parts": ["zero_point"], "pad_value": 0.3},
        {"lhs": "float32", "rhs": FOUR_BITS, "size": 64, "parts": ALL_PARTS, "pad_value": -1.5},
    ],
    ids=kind_id,
)
def test_conv(implementation, case):
    blocks.check("conv", implementation, (2, 5, 4, 70), (3, 2, 70, 9), **case)


@every_backend
def test_the_sum_of_a_block_is_exact(implementation):
    """Each block's products cancel, which they would not if the weights were scaled first."""
    rng = np.random.default_rng(0)
    a = np.repeat(rng.integers(-42, 43, (5, 32)), 4, axis=1) * np.tile([3, -1, -2, 0], 32)
    codes = np.tile([5, 7, 4, 1], 32)[:, None].repeat(3, axis=1)  # 15 - 7 - 8
    scale = rng.normal(size=(4, 3))
    b = bnn.QuantizedArray(bnn.pack(codes, 4, "signed", -2), scale, block_size=32)
    got = jax.jit(bnn.matmul, static_argnums=2)(a.astype(np.int8), b, implementation)
    np.testing.assert_array_equal(got, np.zeros((5, 3), np.float32), strict=True)


@complete_backends
@pytest.mark.parametrize(
    "case",
    [
        {"size": 128, "parts": ["float16"]},
        {"lhs": "uint8", "lhs_size": 32, "lhs_parts": ["zero_point"], "parts": ALL_PARTS},
        {"lhs": "float32", "size": 96, "parts": ["offset"]},
    ],
    ids=kind_id,
)
def test_many_rows_by_many_columns_of_bits(implementation, case):
    blocks.check("matmul", implementation, (60, 2100), (2100, 270), rhs=BINARY, **case)


def random_case(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    lhs = pick("int8", "int8", "uint8", "float32", "float16", pick(*CODES))
    case = {
        "lhs": lhs,
        "rhs": pick(*CODES),
        "size": pick(16, 32, 64, 96, 128, 256, 512, None),
        "parts": [part for part in ALL_PARTS if rng.random() < 0.4],
        "dtype": pick(None, None, "float32", "bfloat16"),
    }
    if "float" not in lhs and (rng.random() < 0.5 or not case["size"]):
        case["lhs_size"] = pick(16, 32, 64, 160, *[None] * bool(case["size"]))
        case["lhs_parts"] = [part for part in ALL_PARTS if rng.random() < 0.25]
    return case


@complete_backends
@pytest.mark.parametrize("seed", range(24))
def test_random_matmul(implementation, seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([1, 2, 5, 40]), rng.integers(1, 1200), rng.integers(1, 150)
    case = random_case(rng)
    blocks.check("matmul", implementation, (rows, depth), (depth, columns), **case)


@complete_backends
@pytest.mark.parametrize("seed", range(12))
def test_random_conv(implementation, seed):
    rng = np.random.default_rng(seed)
    groups, depth = [(1, 100), (2, 64), (3, 40), (20, 1)][seed % 4]
    image, window = rng.integers(3, 6, seed % 3 + 1), rng.integers(1, 3, seed % 3 + 1)
    case = random_case(rng) | {"groups": groups, "strides": int(rng.integers(1, 3))}
    case["size"] = case["size"] or 32
    shapes = (2, *image, groups * depth), (*window, depth, groups * int(rng.integers(1, 4)))
    blocks.check("conv", implementation, *shapes, **case)


@complete_backends
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("lhs", ["int8", "float32"])
@pytest.mark.usefixtures("xla_optimizer")
def test_nothing_rounds_where_nothing_has_to(implementation, lhs, rows):
    shapes = (rows, 1000), (1000, 130)
    blocks.check("matmul", implementation, *shapes, lhs, FOUR_BITS, parts=ALL_PARTS, exact=True)

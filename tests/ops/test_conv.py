"""The shared suite: convolution on every back end."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backends import complete_backends, every_backend
from harness import BINARY, CODES, PLAIN, STAGES, TERNARY, check_conv, kind_id
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn


@every_backend
@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 7, 6, 35), (3, 3, 35, 37), {}),
        ((1, 8, 7, 3), (3, 2, 3, 5), {"strides": 2}),
        ((1, 9, 8, 33), (2, 3, 33, 4), {"dilation": (3, 2), "padding": "VALID"}),
        ((2, 5, 6, 8), (3, 3, 8, 9), {"padding": [(0, 4), (2, 1)], "strides": (1, 3)}),
        ((2, 4, 4, 70), (1, 1, 70, 6), {}),
        ((2, 11, 40), (3, 40, 7), {"padding": "CAUSAL", "dilation": 2}),
    ],
    ids=kind_id,
)
def test_geometry(implementation, image, kernel, options):
    check_conv(implementation, image, kernel, **options)


@every_backend
@pytest.mark.parametrize(
    ("lhs", "rhs", "pad_value"),
    [
        ((2, "unsigned"), BINARY, 0),
        ((3, "signed"), (2, "bipolar"), -3),
        ((8, "bipolar"), (1, "unsigned"), 0),
        ("int8", TERNARY, -7),
        ("uint8", (8, "bipolar"), 0),
        ("float32", BINARY, 0.5),
        ("bfloat16", TERNARY, 0),
    ],
    ids=kind_id,
)
def test_operand_kinds(implementation, lhs, rhs, pad_value):
    check_conv(implementation, (1, 5, 4, 35), (3, 2, 35, 9), lhs, rhs, pad_value=pad_value)


@every_backend
@pytest.mark.parametrize("stage", ["scale", "threshold"])
def test_output_stages(implementation, stage):
    check_conv(implementation, (2, 5, 4, 35), (3, 3, 35, 41), stage=stage)


@complete_backends
@pytest.mark.parametrize("lhs", [BINARY, (2, "unsigned"), "int8", "float32"], ids=kind_id)
@pytest.mark.parametrize(
    ("image", "kernel", "groups", "stage"),
    [
        ((1, 4, 5, 3, 33), (2, 3, 2, 33, 5), 1, "sums"),
        ((2, 5, 4, 60), (3, 3, 20, 39), 3, "threshold"),
        ((1, 5, 4, 128), (2, 2, 64, 64), 2, "scale"),
        ((2, 5, 4, 37), (3, 3, 1, 37), 37, "sums"),
        ((1, 9, 20), (3, 1, 60), 20, "threshold"),
    ],
    ids=["3d", "groups", "whole-word-groups", "depthwise", "depth-multiplier"],
)
def test_groups_and_volumes(implementation, lhs, image, kernel, groups, stage):
    check_conv(implementation, image, kernel, lhs, BINARY, stage, groups=groups)


@complete_backends
@pytest.mark.parametrize(("lhs", "groups"), [(BINARY, 1), ("int8", 1), ("float32", 6)], ids=kind_id)
def test_large_windows(implementation, lhs, groups):
    kernel = (7, 6, 6 // groups, 12)
    check_conv(
        implementation, (2, 9, 12, 6), kernel, lhs, strides=(1, 2), dilation=(2, 1), groups=groups
    )


@complete_backends
@pytest.mark.parametrize("stage", STAGES)
def test_many_tiles(implementation, stage):
    check_conv(implementation, (3, 20, 19, 130), (3, 3, 130, 150), stage=stage)


@complete_backends
@given(data=st.data(), lhs=st.sampled_from(CODES + PLAIN), rhs=st.sampled_from(CODES))
def test_any_convolution(implementation, data, lhs, rhs):
    rank = data.draw(st.integers(1, 3))

    def per_axis(values):
        return data.draw(st.tuples(*[values] * rank))

    groups, depth = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 70))
    edges = st.tuples(st.integers(0, 3), st.integers(0, 3))
    held = reference.levels(*lhs).tolist() if lhs in CODES else [1, 3]
    check_conv(
        implementation,
        (data.draw(st.integers(1, 2)), *per_axis(st.integers(1, 7)), groups * depth),
        (*per_axis(st.integers(1, 3)), depth, groups * data.draw(st.integers(1, 40))),
        lhs,
        rhs,
        data.draw(st.sampled_from(STAGES)),
        strides=per_axis(st.integers(1, 3)),
        dilation=per_axis(st.integers(1, 2)),
        padding=data.draw(st.sampled_from(["SAME", "CAUSAL", "VALID", per_axis(edges)])),
        pad_value=data.draw(st.just(0) | st.sampled_from(held)),
        groups=groups,
    )


@every_backend
@pytest.mark.parametrize(
    ("pad_value", "expected"),
    [
        (0, [[4, 6, 4], [6, 9, 6], [4, 6, 4]]),
        (1, [[9, 9, 9]] * 3),
        (-1, [[-1, 3, -1], [3, 9, 3], [-1, 3, -1]]),
    ],
)
def test_a_bit_cannot_hold_a_zero(implementation, pad_value, expected):
    x, kernel = bnn.pack(np.ones((1, 3, 3, 1))), bnn.pack(np.ones((3, 3, 1, 1)), axis=-2)
    y = bnn.conv(x, kernel, pad_value=pad_value, implementation=implementation)
    assert y[0, :, :, 0].tolist() == expected


@every_backend
def test_image_smaller_than_the_window(implementation):
    x, kernel = bnn.pack(np.ones((1, 1, 1, 32))), bnn.pack(np.ones((3, 3, 32, 1)), axis=-2)
    assert bnn.conv(x, kernel, implementation=implementation).item() == 32


@every_backend
@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((0, 4, 5), (3, 5, 2), {}),
        ((1, 4, 0), (3, 0, 2), {}),
        ((1, 4, 5), (3, 5, 0), {}),
        ((1, 2, 5), (3, 5, 2), {"padding": "VALID"}),
        ((1, 0, 5), (3, 5, 2), {"padding": [(2, 2)], "pad_value": 1}),
    ],
    ids=kind_id,
)
def test_empty(implementation, image, kernel, options):
    check_conv(implementation, image, kernel, **options)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_binarize_then_convolve(self):
        rng = np.random.default_rng(0)
        x, w = (rng.normal(size=s).astype(np.float32) for s in [(2, 6, 5, 40), (3, 3, 40, 7)])
        expected = jnp.asarray(reference.conv(np.sign(x), np.sign(w), strides=2), jnp.int32)
        for name in (None, "xla", "native"):

            def layer(x, w, name=name):
                operands = bnn.binarize(x, -1, name), bnn.binarize(w, -2, name)
                return bnn.conv(*operands, strides=2, implementation=name)

            chex.assert_trees_all_equal(self.variant(layer)(x, w), expected, strict=True)

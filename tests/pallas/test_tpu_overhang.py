"""No block of a TPU kernel leaves its array on an untiled axis, and none can do so unnoticed."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from harness import BINARY, TERNARY, check_conv
from jax.experimental import pallas as pl

import bnnjax as bnn
from bnnjax._core._stages import Scale, Threshold
from bnnjax._dispatch import _internals
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul
from bnnjax.pallas.tpu import _interpreter, _tiles

TPU, V5E = "pallas_tpu", "TPU v5 lite"


def elements(padding):
    block = pl.Element(2, padding), pl.Element(8), pl.Element(128)
    return pl.BlockSpec(block, lambda i: (2 * i, 0, 0))


WHOLE = pl.BlockSpec((3, 8, 128), lambda i: (0, 0, 0))
PAIRS = pl.BlockSpec((2, 8, 128), lambda i: (i, 0, 0))


@pytest.mark.parametrize(
    ("in_spec", "out_spec", "extent"),
    [
        (elements((0, 1)), WHOLE, "2:4"),
        (elements((0, 0)), WHOLE, "2:4"),
        (elements((1, 0)), WHOLE, "-1:1"),
        (PAIRS, WHOLE, "2:4"),
        (WHOLE, PAIRS, "2:4"),
        (pl.BlockSpec((None, 8, 128), lambda i: (3 * i, 0, 0)), WHOLE, "3:4"),
    ],
    ids=["declared", "undeclared", "in-front", "blocked", "result", "squeezed"],
)
def test_a_planted_overhang_raises(in_spec, out_spec, extent):
    x = np.zeros((3, 8, 128), np.int32)
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    with pytest.raises(IndexError, match=f"covers {extent} of the untiled axis 0"):
        _interpreter.interpret(lambda x: x, (2,), [(x, in_spec)], (result, out_spec))


def test_only_tiled_axes_are_padded_for_the_interpreter():
    spec = pl.BlockSpec((pl.Element(2, (0, 1)), pl.Element(8, (0, 3)), pl.Element(128, (0, 4))))
    assert _interpreter._with_overhang(np.zeros((3, 5, 124), np.int32), spec).shape == (3, 8, 128)


def test_a_convolution_that_overhangs_raises(monkeypatch):
    monkeypatch.setattr(_tiles, "_kept_inside", lambda span, _: span)
    monkeypatch.setattr(_tiles.ConvTile, "pads_image", False)
    with pytest.raises(IndexError, match="untiled axis 1"):
        check_conv(TPU, (1, 56, 56, 64), (3, 3, 64, 64))


@pytest.mark.parametrize(
    ("image", "stage", "options"),
    [
        ((1, 20, 8, 3), "sums", {"pad_value": 1}),
        ((1, 33, 8, 3), "threshold", {"strides": (2, 1)}),
        ((1, 19, 8, 3), "sums", {"padding": [(20, 30), (1, 1)], "pad_value": -1}),
        ((5, 5, 8, 3), "scale", {}),
    ],
    ids=["early-block", "ragged-height", "tiles-in-the-padding", "ragged-batch"],
)
def test_the_last_tiles_are_exact(monkeypatch, image, stage, options):
    chip = _tiles.CHIPS[V5E]._replace(step_work=128 * 3 * 32 * 128)  # tiles of up to 128 pixels
    monkeypatch.setitem(_tiles.CHIPS, V5E, chip)
    monkeypatch.setattr(_internals, "device", lambda _: (V5E, None))
    check_conv(TPU, image, (3, 1, 3, 5), BINARY, TERNARY, stage, **options)


def test_a_window_that_leaves_no_room_for_slack_has_its_image_padded(monkeypatch):
    tiles, conv_tile = [], _tiles.conv_tile
    monkeypatch.setitem(_tiles.CHIPS, V5E, _tiles.CHIPS[V5E]._replace(vmem=440_000))
    monkeypatch.setattr(_internals, "device", lambda _: (V5E, None))
    monkeypatch.setattr(_tiles, "conv_tile", lambda *a: tiles.append(conv_tile(*a)) or tiles[-1])
    options = {"dilation": (20, 1), "strides": (20, 1), "padding": [(0, 20), (0, 0)]}
    check_conv(TPU, (1, 41, 8, 3), (2, 1, 3, 5), **options, pad_value=1)
    assert tiles[-1].pads_image


def sweep(count):
    """The op, the shapes of its operands, and its options."""
    yield staged_conv, (8, 56, 56, 64), (3, 3, 64, 64), {}
    rng = np.random.default_rng(0)

    def draw(*limits):
        return [int(rng.integers(1, limit + 1)) for limit in limits]

    for i in range(count):
        if i % 4 == 0:
            rows, depth, columns = draw(rng.choice([8, 600]), 9000, 2500)
            yield staged_matmul, (rows, depth), (depth, columns), {}
            continue
        image = draw(*[(3, 90, 60), (60, 9, 9), (11, 300)][i % 4 - 1])
        (depth, columns), rank = draw(300, 300), len(image) - 1
        options = {
            "strides": draw(*[2] * rank),
            "dilation": draw(*[2] * rank),
            "padding": "SAME" if rng.integers(2) else [draw(5, 30) for _ in range(rank)],
        }
        yield staged_conv, (*image, depth), (*draw(*[3] * rank), depth, columns), options


def test_no_shape_overhangs(monkeypatch):
    """Nothing runs: the blocks are checked as the call is lowered, and its kernel is left out."""
    rng, compiled = np.random.default_rng(1), mock.Mock()
    monkeypatch.setattr(_interpreter, "_compile", compiled)

    def call(op, kind, stage, block_size, options, x, w):
        x, w = bnn.pack(x, *kind) if kind else x, bnn.pack(w, *TERNARY, -2)
        if block_size:
            shape = *w.shape[:-2], -(-w.shape[-2] // block_size), w.shape[-1]
            w = bnn.QuantizedArray(w, np.ones(shape, np.float32), block_size=block_size)
        return op(x, w, stage, TPU, **options)

    for op, x, w, options in sweep(32):
        chip, kind, stage, block_size = (
            choices[rng.integers(len(choices))]
            for choices in (
                list(_tiles.CHIPS),
                [BINARY, TERNARY, None],
                [None, Scale.of(), Threshold.of(0)],
                [None, None, 32, 256],
            )
        )
        monkeypatch.setattr(_internals, "device", lambda _, chip=chip: (chip, None))
        function = jax.jit(functools.partial(call, op, kind, stage, block_size, options))
        function.lower(*(jax.ShapeDtypeStruct(shape, np.int8) for shape in (x, w)))
    assert compiled.call_count == 33


@pytest.mark.parametrize("image", [(8, 56, 56, 64), (13, 11, 11, 64), (1, 113, 113, 64)], ids=str)
def test_mosaic_is_told_of_no_overhang(image):
    def call(x, w):
        return bnn.conv(bnn.binarize(x), bnn.binarize(w, -2), implementation=TPU)

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (image, (3, 3, 64, 64)))
    with mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as pallas_call:
        module = jax.export.export(jax.jit(call), platforms=["tpu"])(*shapes).mlir_module()
    assert module.count("@tpu_custom_call") == 1
    images, rows, *_ = pallas_call.call_args.kwargs["in_specs"][0].block_shape
    assert images.padding == rows.padding == (0, 0)

"""Which calls a TPU gives to its kernels when no back end is named."""

import jax
import numpy as np
import pytest

import bnnjax as bnn
from bnnjax._core._bits import word_count
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Blocks, Conv, Matmul, Target
from bnnjax._core._stages import Sums, Threshold
from bnnjax._core._window import Window
from bnnjax._dispatch import _backends, _internals
from bnnjax.pallas.tpu import _tiles

TPU = "pallas_tpu"
V4, V5E, V6E = "TPU v4", "TPU v5 lite", "TPU v6 lite"
INT8, SUMS = np.dtype(np.int8), Sums(np.dtype(np.int32))


@pytest.fixture(autouse=True)
def trusted(monkeypatch):
    """As if every family had passed its check."""
    monkeypatch.setenv("BNNJAX_KERNELS", TPU)


def chosen(*call):
    return tuple(_backends.choose(name, *call).kernel for name in (None, TPU))


def conv(image, lhs=BINARY, stage=SUMS, groups=1):
    """The problem and the operands of a 3 x 3 convolution that keeps the image's shape."""
    *pixels, channels = image
    depth, window = channels // groups, Window.over(pixels[1:], 3, 1, "SAME")
    problem = Conv(
        lhs=lhs, rhs=BINARY, depth=depth, stage=stage, window=window, groups=groups, pad_value=0
    )
    x = ((*pixels, word_count(channels)), np.uint32) if isinstance(lhs, Code) else (image, lhs)
    w = (*window.shape, word_count(depth), channels), np.uint32
    return problem, {"lhs": jax.ShapeDtypeStruct(*x), "rhs": jax.ShapeDtypeStruct(*w)}


@pytest.mark.parametrize(("kind", "expected"), [(V4, TPU), ("TPU7x", TPU), ("TPU v3", "xla")])
def test_is_the_default_on_the_chips_it_knows(kind, expected):
    problem = Matmul(lhs=BINARY, rhs=BINARY, depth=32, stage=SUMS)
    operands = dict.fromkeys(["lhs", "rhs"], np.zeros((1, 1), np.uint32))
    assert _backends.choose(None, problem, Target("tpu", kind), operands).kernel == expected


def test_blocks_need_a_chip_to_be_checked_on(monkeypatch):
    stage, blocks = Sums(np.dtype(np.float32)), Blocks(32, 32, ("rhs_scale",))
    problem = Matmul(lhs=BINARY, rhs=BINARY, depth=32, stage=stage, blocks=blocks)
    operands = dict.fromkeys(["lhs", "rhs"], np.zeros((1, 1), np.uint32))
    call = problem, Target("tpu", V4), operands | {"rhs_scale": np.ones((1, 1), np.float32)}
    assert chosen(*call) == (TPU, TPU)
    monkeypatch.delenv("BNNJAX_KERNELS")
    assert chosen(*call) == ("xla", TPU)


@pytest.mark.parametrize("kind", _tiles.CHIPS)
@pytest.mark.parametrize(
    ("image", "lhs", "stage"),
    [((8, 5000, 256), INT8, SUMS), ((8, 56, 56, 64), BINARY, Threshold())],
    ids=["1-D", "packed-result"],
)
def test_a_convolution_goes_to_xla_unless_named(kind, image, lhs, stage):
    problem, operands = conv(image, lhs, stage)
    call = problem, Target("tpu", kind), operands
    assert chosen(*call) == ("xla", TPU)


@pytest.mark.parametrize(
    ("image", "groups", "reason"),
    [
        ((8, 14, 14, 256), 2, "no grouped"),
        ((1, 4, 4, 4, 32), 1, "no 3-D"),
        ((*jax.export.symbolic_shape("batch"), 4, 4, 32), 1, "symbolic"),
    ],
)
def test_says_why_not(image, groups, reason):
    problem, operands = conv(image, groups=groups)
    assert reason in _backends.choose(None, problem, Target("tpu", V5E), operands).reason


@pytest.mark.parametrize(("implementation", "kernels"), [(None, 0), (TPU, 1)])
def test_the_choice_reaches_the_program(monkeypatch, implementation, kernels):
    monkeypatch.setattr(_internals, "device", lambda _: (V5E, None))
    w = bnn.pack(np.ones((3, 3, 128, 128)), axis=-2)
    call = jax.jit(lambda x: bnn.conv(x, w, implementation=implementation))
    traced = call.trace(jax.ShapeDtypeStruct((8, 28, 28, 128), np.int8))
    module = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert module.count("@tpu_custom_call") == kernels
    assert module.count("stablehlo.convolution") == 1 - kernels

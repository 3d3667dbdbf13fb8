"""Every kind of kernel, compiled and then run in the emulator, against the tests' NumPy reference.

The shapes are ragged. On a GPU of one multiprocessor, they get the tiles of large products.
"""

import functools
import re
from dataclasses import dataclass, field

import blocks
import emulator
import jax
import numpy as np
import pytest
import reference
from harness import BINARY, TERNARY, check_conv, check_matmul, is_float, kind_id, random_operand
from soundness import assert_sound, instruction_for

import bnnjax as bnn
from bnnjax._core._code import Code
from bnnjax._core._problem import Gpu, Matmul, Target
from bnnjax._core._stack import over_items
from bnnjax._core._stages import Scale, Threshold
from bnnjax._dispatch._backends import BACKENDS
from bnnjax.pallas import gpu as backend
from bnnjax.pallas.gpu import _call, _kernel

WIDEST, FOUR_BITS = (8, "bipolar"), (4, "unsigned")
UNPACKED, B1 = "pallas_gpu:unpacked", "pallas_gpu:b1"


@dataclass
class Launches:
    plans: list = field(default_factory=list)
    kernels: list = field(default_factory=list)
    edit: object = str  # changes the PTX before it runs


@pytest.fixture
def launches(gpu, monkeypatch):
    """Sends every kernel that a call on the CPU would interpret to the emulator instead."""
    seen, compute = Launches(), _call.compute

    def compiled(problem, operands, device, one_bit):
        return compute(problem, operands, device._replace(interpret=False), one_bit)

    def launch(plan, *operands):
        with jax.enable_x64(False):
            run = emulator.prepare(gpu, functools.partial(_kernel._launch, plan), *operands)
        seen.plans.append(plan)
        seen.kernels.append(run.kernel)
        result = jax.ShapeDtypeStruct(run.results.shape, run.results.dtype)
        return jax.pure_callback(run.with_ptx(seen.edit(run.kernel.ptx)), result, *operands)

    monkeypatch.setattr(backend, "_ASSUMED", Gpu(gpu.capability, 1, gpu.shared_memory))
    monkeypatch.setattr(_call, "compute", compiled)
    monkeypatch.setattr(_kernel, "launch", launch)
    return seen


@pytest.fixture(params=["own", "mma"])
def named(request):
    """Gives a back end's name for the GPU's own family of instructions, and for mma."""
    with_mma = {UNPACKED: "pallas_gpu:mma", B1: "pallas_gpu:mma_b1"}
    return lambda name: name if request.param == "own" else with_mma[name]


@pytest.fixture
def passed(gpu, launches, tally):
    """Checks the machine code of the one kernel that ran, and returns its plan."""

    def check(implementation, operands):
        (kernel,), (plan,) = launches.kernels, launches.plans
        assert_sound(gpu, kernel, instruction_for(gpu, implementation, operands), tally)
        tally.emulated += 1
        return plan

    return check


def operands_of(lhs):
    return "bits" if isinstance(lhs, tuple) else "floats" if is_float(lhs) else "integers"


@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage"),
    [
        # The most registers that each inner step takes.
        (UNPACKED, (130, 900, 161), BINARY, BINARY, "threshold"),
        (UNPACKED, (130, 700, 132), "uint8", WIDEST, "sums"),
        (UNPACKED, (130, 500, 131), "bfloat16", (8, "signed"), "bfloat16"),
        (UNPACKED, (130, 500, 200), "float16", (4, "signed"), "float16"),
        (UNPACKED, (35, 900, 97), "float32", TERNARY, "threshold"),
        (B1, (130, 5100, 161), BINARY, BINARY, "threshold"),
        (B1, (130, 3100, 130), (2, "unsigned"), TERNARY, "scale"),
        (B1, (130, 1100, 130), BINARY, WIDEST, "sums"),
    ],
    ids=kind_id,
)
def test_several_tiles_and_steps(named, passed, implementation, shape, lhs, rhs, stage):
    check_matmul(named(implementation), shape, lhs, rhs, stage)
    plan = passed(named(implementation), operands_of(lhs))
    assert plan.rows > plan.tiles.rows
    assert plan.columns > plan.tiles.columns
    assert plan.steps > plan.tiles.slots > 1


@pytest.mark.parametrize(
    ("implementation", "shape", "lhs", "rhs", "stage"),
    [
        (UNPACKED, (1, 1, 1), BINARY, (1, "unsigned"), "sums"),
        (UNPACKED, (8, 3100, 390), "int8", TERNARY, "scale"),
        (B1, (9, 1100, 257), BINARY, BINARY, "threshold"),
        (UNPACKED, (3, 1100, 41), "bfloat16", TERNARY, "threshold"),
        (UNPACKED, (13, 150, 37), "int8", (5, "bipolar"), "threshold"),
        (B1, (5, 300, 70), WIDEST, (3, "bipolar"), "threshold"),
    ],
    ids=kind_id,
)
def test_few_rows(named, passed, implementation, shape, lhs, rhs, stage):
    check_matmul(named(implementation), shape, lhs, rhs, stage)
    passed(named(implementation), operands_of(lhs))


def test_a_long_sum_is_split(gpu, passed, monkeypatch):
    monkeypatch.setattr(backend, "_ASSUMED", Gpu(gpu.capability, 2, gpu.shared_memory))
    check_matmul(UNPACKED, (2, 9000, 9), "uint8", TERNARY, "threshold")
    assert passed(UNPACKED, "integers").tiles.splits > 1


@pytest.mark.parametrize(("depth", "magnification"), [(2**17 - 1, 6), (2**17, 0)])
def test_weights_are_magnified_only_while_the_sums_fit(passed, depth, magnification):
    x, weights = np.full((1, depth), -128, np.int8), np.full((depth, 1), -2)
    y = jax.jit(lambda x, w: bnn.matmul(x, w, UNPACKED))(x, bnn.pack(weights, *TERNARY, axis=-2))
    np.testing.assert_array_equal(y, x @ weights)
    assert passed(UNPACKED, "integers").method.unpacker.magnification == magnification


@pytest.mark.parametrize(
    ("implementation", "shape", "rhs", "cluster"),
    [
        (B1, (400, 7300, 130), BINARY, (2, 2)),
        (B1, (130, 7300, 260), BINARY, (2, 1)),
        (UNPACKED, (300, 1300, 130), (3, "signed"), (1, 2)),
    ],
    ids=kind_id,
)
def test_blocks_share_their_loads_on_hopper(gpu, passed, implementation, shape, rhs, cluster):
    if gpu.arch != "sm_90a":
        pytest.skip("only TMA copies to several blocks")
    check_matmul(implementation, shape, BINARY, rhs)
    plan = passed(implementation, "bits")
    assert plan.tiles.cluster == cluster
    assert plan.steps > 2 * plan.tiles.slots


@pytest.mark.parametrize(
    ("implementation", "image", "kernel", "lhs", "stage", "options"),
    [
        (B1, (130, 2, 1, 260), (3, 3, 260, 130), BINARY, "threshold", {}),
        (B1, (1, 1, 1, 32), (3, 3, 32, 1), BINARY, "sums", {"pad_value": 1}),
        (UNPACKED, (2, 261, 35), (3, 35, 9), "float32", "scale", {"strides": 2, "dilation": 3}),
        (UNPACKED, (3, 2, 3, 2, 33), (2, 2, 2, 33, 5), WIDEST, "sums", {"strides": 2}),
    ],
    ids=kind_id,
)
def test_convolutions(named, passed, implementation, image, kernel, lhs, stage, options):
    check_conv(named(implementation), image, kernel, lhs, BINARY, stage, **options)
    passed(named(implementation), operands_of(lhs))


@pytest.mark.parametrize(
    ("implementation", "items", "stage"),
    [(UNPACKED, (2,), Scale(np.dtype(np.float32))), (B1, (2, 2), Threshold())],
    ids=["scale", "threshold"],
)
def test_a_stack_is_one_kernel(gpu, tally, named, implementation, items, stage):
    """The activations are shared along the last axis of the stack."""
    rng, shared = np.random.default_rng(0), (*items[:-1], 1)
    a_values, a = random_operand(rng, (*shared, 27, 70), BINARY)
    b_values, b = random_operand(rng, (*items, 70, 41), BINARY, axis=-2)
    first, second = rng.integers(0, 2, (2, *items, 41)).astype(stage.operand_dtype("", np.int32))
    operands = {"lhs": a.words, "rhs": b.words} | dict(
        zip(stage.vectors, (first, second), strict=True)
    )
    problem = Matmul(lhs=Code(*BINARY), rhs=Code(*BINARY), depth=70, stage=stage)
    target = Target("cuda", gpu.name, Gpu(gpu.capability, 1, gpu.shared_memory))
    item = functools.partial(BACKENDS[named(implementation)].compute, problem, target)
    run = emulator.prepare(gpu, functools.partial(over_items, item, len(items)), operands)

    sums, first, second = a_values @ b_values, first[..., None, :], second[..., None, :]
    bits = reference.words((sums >= first) != second, 1, "unsigned")
    np.testing.assert_array_equal(
        run(operands), bits if stage == Threshold() else sums * first + second
    )
    assert_sound(gpu, run.kernel, instruction_for(gpu, named(implementation), "bits"), tally)
    tally.emulated += 1


ALL = ["float16", "zero_point", "offset"]
CENTRED = {"lhs_parts": ["zero_point"], "parts": ALL}


@pytest.mark.parametrize(
    ("rows", "depth", "case", "operands"),
    [
        (130, 700, {"rhs": (7, "unsigned"), "parts": ["zero_point"]}, "integers"),
        (130, 1100, {"rhs": TERNARY, "size": 256, "dtype": "bfloat16"}, "integers"),
        (3, 2100, {"rhs": BINARY, "size": 96, "lhs_size": 32, "parts": ["offset"]}, "integers"),
        (130, 300, {"lhs": "uint8", "rhs": FOUR_BITS, "size": 16, "parts": ALL[:2]}, "floats"),
        (70, 700, {"lhs": "bfloat16", "rhs": WIDEST, "size": 128, "parts": ALL[:2]}, "floats"),
        (35, 300, {"lhs": "float32", "rhs": WIDEST, "size": 16, "parts": ALL}, "floats"),
        (70, 700, {"lhs": WIDEST, "rhs": WIDEST, "size": 256, "lhs_size": 256} | CENTRED, "floats"),
    ],
    ids=kind_id,
)
def test_blocks(named, passed, rows, depth, case, operands):
    blocks.check("matmul", named(UNPACKED), (rows, depth), (depth, 70), **case)
    passed(named(UNPACKED), operands)


@pytest.mark.parametrize(
    ("case", "operands"),
    [
        ({"lhs_size": 32, "parts": ["float16", "offset"], "exact": True}, "integers"),
        ({"lhs": "bfloat16", "parts": ALL[:2], "dtype": "bfloat16"}, "floats"),
    ],
    ids=kind_id,
)
def test_one_row_by_many_runs_is_split(gpu, named, passed, monkeypatch, case, operands):
    monkeypatch.setattr(backend, "_ASSUMED", Gpu(gpu.capability, 8, gpu.shared_memory))
    blocks.check("matmul", named(UNPACKED), (1, 1250), (1250, 70), **case)
    tiles = passed(named(UNPACKED), operands).tiles
    assert (tiles.splits, tiles.steps * tiles.words) == (5, 8)


def test_blocks_in_a_convolution(named, passed):
    case = {"lhs": "uint8", "rhs": BINARY, "size": 16, "lhs_size": 16} | CENTRED
    with jax.enable_x64():
        blocks.check("conv", named(UNPACKED), (2, 1, 1, 35), (3, 3, 35, 67), **case)
    passed(named(UNPACKED), "floats")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"shfl\.sync\.bfly", "shfl.sync.idx"),
        (r"cp\.async\.wait_group\s+\d+;|wgmma\.wait_group\.sync\.aligned 0;", ""),
        (r"\b(bar|barrier)\.sync\b[^;]*;", ""),
    ],
    ids=["wrong lanes", "no wait", "no barrier"],
)
def test_a_planted_bug_is_found(launches, old, new):
    launches.edit = functools.partial(re.sub, old, new)
    with pytest.raises(Exception, match=r"Arrays are not equal|Fault"):
        check_matmul(UNPACKED, (130, 900, 161), BINARY, BINARY, "threshold")

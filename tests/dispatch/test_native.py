"""The native library: that it is there, its instruction sets, its checks, and life without it."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import bnnjax as bnn
from bnnjax.cpu import _library

ARM = platform.machine() in ("aarch64", "arm64")
# `make check-cpu` covers those that add only VNNI to one of these.
LESSER_SETS = ["portable", *(["neon"] if ARM else ["avx2", "avx512bw"])]


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_is_the_default():
    assert _library.load().failure is None
    layer = jax.jit(lambda x: bnn.matmul(bnn.binarize(x), bnn.binarize(x, -2)))
    program = layer.lower(np.ones((4, 4), np.float32)).as_text()
    assert "custom_call @bnnjax_binarize" in program
    assert "custom_call @bnnjax_product" in program


@pytest.mark.slow
@pytest.mark.parametrize("isa", LESSER_SETS)
def test_shared_suite_on_a_lesser_instruction_set(isa):
    report = "from bnnjax.cpu import _library; print(_library.load().isa)"
    chosen = python("-c", report, BNNJAX_MAX_ISA=isa).stdout.strip()
    if chosen == _library.load().isa:
        pytest.skip(f"{isa} is not below this processor's best")
    assert chosen == isa
    suite = [f"tests/ops/test_{op}.py" for op in ("binarize", "matmul", "conv", "block_products")]
    result = python("-m", "pytest", "-q", "-k", "native", *suite, BNNJAX_MAX_ISA=isa)
    assert result.returncode == 0, result.stdout


def test_unknown_instruction_set():
    result = python("-c", "import bnnjax; bnnjax.binarize([1.0])", BNNJAX_MAX_ISA="sse9")
    assert "BNNJAX_MAX_ISA must be portable, avx2" in result.stderr


WITHOUT_LIBRARY = """
import importlib.util, types, warnings, jax, pytest, bnnjax as bnn
warnings.simplefilter("always")
find_spec = importlib.util.find_spec
{sabotage}
for length in (3, 40):
    x = bnn.binarize([[1.0] * length] * length)
    assert bnn.matmul(x, bnn.pack([[1]] * length, axis=-2))[0, 0] == length
with pytest.raises(NotImplementedError, match="'native' cannot run this call: its native library"):
    bnn.binarize([1.0], implementation="native")
"""


@pytest.mark.parametrize(
    ("spec", "reason"),
    [("None", "is not built"), ("types.SimpleNamespace(origin=bnn.__file__)", "does not load")],
    ids=["missing", "broken"],
)
def test_without_the_library_xla_runs_after_one_warning(spec, reason):
    sabotage = (
        "importlib.util.find_spec = lambda name, *rest: "
        f"{spec} if name.endswith('_kernels') else find_spec(name, *rest)"
    )
    result = python("-c", WITHOUT_LIBRARY.format(sabotage=sabotage))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("slower 'xla' back end") == 1
    assert reason in result.stderr


def words(*shape):
    return np.zeros(shape, np.uint32)


def call_product(operands=None, result=(2, 5), dtype=np.int32, **changes):
    attributes = {"lhs_code": [1, 0], "rhs_code": [1, 0], "depth": 64, "groups": 1, "window": []}
    attributes |= {"stage": 0, **changes}
    _library.load()
    return jax.ffi.ffi_call("bnnjax_product", jax.ShapeDtypeStruct(result, dtype))(
        *(operands or (words(2, 2), words(2, 5))),
        pad_value=np.float64(0),
        **{name: np.array(value, np.int64)[()] for name, value in attributes.items()},
    ).block_until_ready()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": 65}, r"activations must be U32\[2,3\], got U32\[2,2\]"),
        ({"operands": (words(2, 2), words(1, 5))}, r"weights must be U32\[2,5\]"),
        ({"operands": (words(2), words(2, 5))}, "at least two"),
        ({"operands": (np.zeros((2, 64), np.int16), words(2, 5))}, "words, float32, or bytes"),
        ({"result": (2, 4)}, r"result must be S32\[2,5\]"),
        ({"dtype": np.int8}, "result must be S32"),
        ({"rhs_code": [9, 0]}, "bits from 1 to 8"),
        ({"groups": 0}, "must be positive"),
        ({"stage": 1}, "an operand is missing"),
        (
            {
                "stage": 1,
                "dtype": np.float32,
                "operands": (words(2, 2), words(2, 5), *np.ones((2, 4), np.float32)),
            },
            r"stage's operand must be F32\[5\]",
        ),
        (
            {
                "operands": (words(2, 1, 2), words(1, 2, 5)),
                "window": [0, 1, 0, 0],
                "result": (2, 1, 5),
            },
            "strides",
        ),
        ({"operands": (words(3, 2, 2), words(2, 2, 5)), "result": (3, 2, 5)}, "must broadcast"),
        ({"stage": 3, "steps": [11], "codes": []}, "no such step"),
        ({"stage": 3, "steps": [], "codes": [4, 4, 1]}, "too many bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_product_checks_its_buffers(changes, message):
    assert (call_product() == 64).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        call_product(**changes)


@pytest.mark.parametrize(
    ("blocks", "parts", "message"),
    [
        ([48, 48, 0, 0, 0, 0], [], "a power of two from 16 to 256"),
        ([32, 48, 0, 0, 0, 0], [], "and divide the block"),
        ([32, 32], [], "two sizes and four flags"),
        ([32, 64, 0, 0, 0, 0], [], r"rhs_scale must be F16\[1,5\], got F16\[2,5\]"),
        ([32, 32, 1, 0, 0, 0], [], "an operand is missing"),
        ([32, 32, 1, 0, 0, 0], [np.zeros((2, 5), np.int32)], "rhs_zero_point must be S8"),
        ([32, 32, 0, 0, 1, 0], [np.ones((2, 1), np.float32)], r"lhs_scale must be F32\[2,2\]"),
        ([32, 32, 0, 0, 0, 1], [np.zeros((2, 2), np.int32)], "lhs_zero_point needs lhs_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_block_product_checks_its_buffers(blocks, parts, message):
    operands = words(2, 2), words(2, 5), np.full((2, 5), 0.5, np.float16)
    assert (call_product(operands, dtype=np.float32, blocks=[32, 32, 0, 0, 0, 0]) == 32).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        call_product((*operands, *parts), dtype=np.float32, blocks=blocks)


def test_binarize_checks_its_buffers():
    _library.load()
    call = jax.ffi.ffi_call("bnnjax_binarize", jax.ShapeDtypeStruct((1, 1, 1), np.uint32))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"must be U32\[1,2,1\]"):
        call(np.ones((1, 33, 1), np.float32)).block_until_ready()


@pytest.mark.parametrize("taps", [85, 86, 400])
def test_few_channels_of_bytes_stay_exact_at_their_largest(taps):
    """Up to 85 taps they are multiplied as floats. Float32 would round the sum of 400."""
    x, kernel = np.full((1, taps, 3), 255, np.uint8), np.full((taps, 3, 1), 127)
    x[0, 0, 0] = 254
    y = bnn.conv(x, bnn.pack(kernel, 8, "signed", -2), padding="VALID", implementation="native")
    assert y.item() == 127 * x.sum(dtype=int)

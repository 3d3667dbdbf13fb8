"""The calls that the kernels must get right, and their results in NumPy."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax import ops
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Target
from bnnjax._core._stages import Scale, Threshold
from bnnjax._core._work import Work
from bnnjax._dispatch import _backends
from bnnjax.arrays import QuantizedArray, pack
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul

TERNARY, INT4 = Code(2, "signed"), Code(4, "signed")
_UINT2, _UINT4, _WIDEST = Code(2, "unsigned"), Code(4, "unsigned"), Code(8, "bipolar")
# Relative to the sum of the terms' magnitudes. Integer sums must be equal.
_FLOAT_TOLERANCE = 1e-6


class Case(NamedTuple):
    """A matmul (M, K, N), or a 3x3 SAME convolution (batch, height, width, C, O)."""

    shape: tuple[int, ...]
    lhs: Code | str = BINARY
    rhs: Code = BINARY
    stage: str = "sums"
    stride: int = 1
    pad_value: int = 0
    block_size: int | None = None  # of the weights
    parts: tuple[str, ...] = ()  # what the blocks have beside a scale: "zero_point", "offset"
    lhs_block_size: int | None = None
    stack: tuple[int, ...] = ()  # of matmuls, which become part of a kernel's grid

    @property
    def work(self) -> Work:
        return Work.of(self.lhs, self.rhs, bool(self.block_size), self.shape[:-1])

    def agrees(self, implementation: str) -> bool:
        return Comparison(self).agrees(implementation)

    def __str__(self) -> str:
        op = "matmul" if len(self.shape) == 3 else f"conv, stride {self.stride},"
        op = f"a stack {self.stack} of {op}" if self.stack else op
        lhs, rhs = (
            f"{kind} in blocks of {size}" if size else str(kind)
            for kind, size in ((self.lhs, self.lhs_block_size), (self.rhs, self.block_size))
        )
        parts = f" with {' and '.join(self.parts)}" if self.parts else ""
        return f"{op} {self.shape}, {lhs} by {rhs}{parts}, to {self.stage}"


# Ragged, and several tiles and pipeline steps long. Few rows reach other kernels than many do.
CASES = (
    Case((300, 4200, 530)),
    Case((300, 4200, 530), stage="bits"),
    Case((1, 9000, 1100), stage="floats"),
    Case((5, 2100, 300), _UINT2, TERNARY, "bits"),
    Case((150, 1100, 270), _UINT2, Code(2, "bipolar"), "floats"),
    Case((70, 700, 130), _WIDEST, Code(8, "unsigned")),
    Case((8, 9000, 1100), "int8", TERNARY),
    Case((150, 1100, 270), "int8", TERNARY, "floats"),
    Case((70, 700, 20), "uint8", INT4, "bits"),
    Case((2, 2100, 300), "float32"),
    Case((150, 1100, 270), "float32", INT4, "floats"),
    Case((150, 1100, 270), "bfloat16", TERNARY),
    Case((70, 700, 130), "float16"),
    Case((3, 14, 13, 256, 160), stage="bits"),
    Case((70, 7, 6, 70, 40), stride=2, pad_value=1),
    Case((2, 9, 10, 40, 70), _UINT2, stage="floats"),
    Case((2, 15, 16, 3, 33), "int8", TERNARY, stride=2, pad_value=-3),
    Case((2, 9, 10, 35, 40), "float32"),
    Case((2, 300, 70), rhs=TERNARY),
    Case((3, 2100, 300), "uint8", INT4),
    Case((1, 4200, 530), "int8", block_size=128),
    Case((3, 2100, 300), "int8", _UINT4, block_size=32, parts=("offset",), lhs_block_size=32),
    Case((150, 1100, 270), "int8", TERNARY, "floats", block_size=256, lhs_block_size=64),
    Case((70, 700, 130), rhs=_UINT4, stage="bits", block_size=16, parts=("zero_point",)),
    Case((2, 2100, 300), "float32", _UINT4, block_size=96, parts=("zero_point", "offset")),
    Case((150, 1100, 270), "bfloat16", INT4, block_size=32),
    Case((2, 9, 10, 70, 40), "int8", INT4, stride=2, pad_value=-3, block_size=32),
    Case((1, 2100, 300), "bfloat16", INT4, "floats", block_size=32),
    Case((37, 70, 50), stack=(3,)),
    Case((37, 70, 50), "int8", TERNARY, stack=(3,)),
)
# Only these fill a GPU or a TPU, and so get its largest tiles. They are too slow to interpret.
LARGE_CASES = (
    Case((2000, 8400, 2300), stage="bits"),  # even numbers of tiles, which Hopper runs in clusters
    Case((2000, 1100, 2300), "int8", TERNARY, "floats"),
    Case((2000, 1100, 2300), "bfloat16", TERNARY),
    Case((16, 5000, 8500), stage="bits"),
    Case((8, 5000, 8500), "int8", TERNARY),
    Case((130, 9, 9, 256, 256), stage="bits"),
    Case((2, 70, 45, 140, 270), "int8"),
    Case((2000, 1100, 2300), "int8", INT4, block_size=128),
    Case((8, 5000, 8500), "bfloat16", _UINT4, block_size=32, parts=("zero_point",)),
    Case((8, 5000, 8500), "bfloat16", TERNARY),
    Case((130, 9, 9, 256, 256), "bfloat16", TERNARY),
    Case((1, 33000, 300), stage="floats"),  # long and thin, so that a GPU splits the sum
    Case((1, 14400, 300), "bfloat16", INT4),
    Case((130, 9, 9, 256, 256), "int8", INT4, block_size=32),
)


def on(target: Target) -> tuple[Case, ...]:
    return CASES if target.platform == "cpu" else (*CASES, *LARGE_CASES)


def of_family(kernel: str, family: str, target: Target) -> list[Case]:
    family_of = _backends.BACKENDS[kernel].family
    return [case for case in on(target) if family_of and family_of(case.work, target) == family]


@contextlib.contextmanager
def plain_settings(target: Target) -> Iterator[None]:
    """The user's settings are about the user's code, and must not fail a kernel."""
    with (
        jax.default_device(target.device),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def binarize_agrees(implementation: Any) -> bool:
    values = np.array([1, 0, -0.0, 1e-45, np.inf, -1, -1e-45, -np.inf, np.nan], np.float32)
    choices = np.random.default_rng(0).integers(len(values), size=(70, 70))
    return all(
        np.array_equal(
            _bits_of(ops.binarize(values[choices], axis, implementation).words, axis)[:70, :70],
            choices < 5,
        )
        for axis in (0, 1)
    )


def top_k_agrees(implementation: Any) -> bool:
    rng = np.random.default_rng(0)
    a_values, a = _random(rng, (9, 70), BINARY, -1)
    b_values, b = _random(rng, (70, 530), BINARY, -2)
    sums, mask = a_values @ b_values, rng.random(530) < 0.9
    best = np.argsort(np.where(mask, -sums, np.inf), kind="stable")[:, :20]
    found = jax.jit(lambda a, b: ops.top_k(a, b, 20, mask, implementation))(a, b)
    return np.array_equal(found, (np.take_along_axis(sums, best, -1), best))


class Comparison:
    """A case's random operands, and what NumPy makes of them."""

    def __init__(self, case: Case) -> None:
        rng = np.random.default_rng(0)
        *positions, depth, columns = case.shape
        is_conv = len(positions) > 1
        a_values, a = _random(rng, (*case.stack, *positions, depth), case.lhs, -1)
        b_values, b = _random(rng, (*case.stack, *[3, 3] * is_conv, depth, columns), case.rhs, -2)
        if case.lhs_block_size:
            a_values, a = _in_blocks(rng, a_values, a, -1, case.lhs_block_size)
        if case.block_size:
            b_values, b = _in_blocks(rng, b_values, b, -2, case.block_size, case.parts)
        self.product: Any = staged_matmul
        expect: Any = np.matmul
        if is_conv:
            self.product = functools.partial(
                staged_conv, strides=case.stride, pad_value=case.pad_value
            )
            expect = functools.partial(_numpy_conv, stride=case.stride, pad_value=case.pad_value)
        sums, self._slack = expect(a_values, b_values), 0
        if "float" in str(case.lhs):
            self._slack = _FLOAT_TOLERANCE * expect(abs(a_values), abs(b_values))
            self._slack += float(jnp.finfo(a.dtype).eps) * abs(sums)

        stage: Any = None
        self._expected = sums
        if case.stage == "bits":
            threshold, flip = sums.reshape(-1, columns)[0], rng.random(columns) < 0.5
            dtype = np.float32 if case.block_size else np.int32
            stage = Threshold.of(threshold.astype(dtype), flip)
            self._expected = (sums >= threshold) != flip
        elif case.stage == "floats":  # with halves and whole numbers, so that nothing is rounded
            scale, bias = rng.choice([-0.5, 1], columns), rng.integers(-9, 9, columns)
            stage = Scale.of(scale.astype(np.float32), bias.astype(np.float32))
            self._expected = sums * scale + bias
        self.operands = a, b, stage

    def agrees(self, implementation: str) -> bool:
        run, expected = jax.jit(lambda *x: self.product(*x, implementation)), self._expected
        result = np.asarray(run(*self.operands))
        if expected.dtype == bool:
            result = _bits_of(result, -1)[..., : expected.shape[-1]]
        if result.shape != expected.shape:
            return False
        return bool((abs(result.astype(np.float64) - expected) <= self._slack).all())


def _random(
    rng: np.random.Generator, shape: tuple[int, ...], kind: Code | str, axis: int
) -> tuple[np.ndarray, Any]:
    """Random values in float64, which holds every sum exactly, and the operand that has them."""
    if isinstance(kind, Code):
        values = kind.lowest + kind.step * rng.integers(2**kind.bits, size=shape)
        return values.astype(np.float64), pack(values, kind.bits, kind.encoding, axis)
    plain = rng.normal(size=shape) if "float" in kind else rng.integers(256, size=shape)
    plain = plain.astype(jnp.dtype(kind))
    return plain.astype(np.float64), plain


def _in_blocks(
    rng: np.random.Generator,
    values: np.ndarray,
    codes: Any,
    axis: int,
    size: int,
    parts: tuple[str, ...] = (),
) -> tuple[np.ndarray, QuantizedArray]:
    """Real values, and their array. The parts are small halves, so that no integer sum rounds."""
    shape = Blocking(size, axis).shape_of_parts(values.shape)
    scale, offset = (rng.integers(-3, 4, (2, *shape)) / 2).astype(np.float16)
    zero_point = rng.integers(values.min(), values.max() + 1, shape)
    given = {"scale": scale, "zero_point": zero_point, "offset": offset}
    given = {name: given[name] for name in ("scale", *parts)}
    blocks = np.arange(values.shape[axis]) // size
    spread = {name: part.take(blocks, axis) for name, part in given.items()}
    real = spread["scale"] * (values - spread.get("zero_point", 0)) + spread.get("offset", 0)
    return real, QuantizedArray(codes, block_size=size, **given)


def _bits_of(words: Any, axis: int) -> np.ndarray:
    rows = np.ascontiguousarray(np.moveaxis(np.asarray(words), axis, -1))
    return np.moveaxis(np.unpackbits(rows.view(np.uint8), -1, bitorder="little"), -1, axis)


def _numpy_conv(x: np.ndarray, kernel: np.ndarray, stride: int, pad_value: int) -> np.ndarray:
    totals = [2 - (length - 1) % stride for length in x.shape[1:3]]
    edges = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    x = np.pad(x, edges, constant_values=pad_value)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    return np.tensordot(windows[:, ::stride, ::stride], kernel, axes=((4, 5, 3), (0, 1, 2)))

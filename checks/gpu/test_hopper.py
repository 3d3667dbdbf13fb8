"""Every kernel compiles for an H100, to the intended instructions."""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import pytest
from offline import H100, Kernel, compile_for, frozen_network

import bnnjax as bnn
from bench.gpu import WORKLOADS, Workload
from bnnjax._core._stages import Scale, Threshold
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul

BINARY, TERNARY = (1, "bipolar"), (2, "signed")
FOUR_BITS, WIDEST = (4, "unsigned"), (8, "bipolar")
LARGE = (4096, 4096), (4096, 4096)
PARTS = {"scale": "float16", "zero_point": "int8", "offset": "float16"}


def assert_sound(kernel: Kernel, instruction: str) -> None:
    assert ".target sm_90a" in kernel.ptx
    assert set(kernel.matrix_instructions) == {instruction}
    # Some versions of ptxas have dropped wgmmas whose left operand is in registers.
    assert kernel.matrix_instructions[instruction] >= kernel.ptx.count("wgmma.mma_async")
    assert "UTMALDG" in kernel.sass
    assert re.search("UTMASTG|UBLKCP", kernel.sass)
    assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores", kernel.report), kernel.report
    assert not re.search("Potential Performance Loss|serialized", kernel.report), kernel.report


def instruction_for(implementation: str, lhs: Any) -> str:
    if "float" in lhs:
        return "HGMMA"
    return "BGMMA" if implementation == "pallas_gpu_b1" and "int8" not in lhs else "IGMMA"


def operand(shape: tuple[int, ...], kind: Any, axis: int) -> Any:
    if isinstance(kind, str):
        return jax.ShapeDtypeStruct(shape, kind)
    return jax.eval_shape(lambda: bnn.pack(jnp.ones(shape), *kind, axis))


def in_blocks(shape: tuple[int, ...], kind: Any, axis: int, size: int | None, parts: int) -> Any:
    """An operand with the first `parts` of PARTS; plain codes if that is none."""
    codes = operand(shape, kind, axis)
    if not parts:
        return codes
    of_parts = list(shape)
    of_parts[axis] = math.ceil(shape[axis] / size) if size else 1
    given = {name: operand(tuple(of_parts), PARTS[name], -1) for name in list(PARTS)[:parts]}
    return jax.eval_shape(functools.partial(bnn.QuantizedArray, block_size=size), codes, **given)


@pytest.mark.parametrize(
    ("work", "implementation"),
    [(work, name) for work in WORKLOADS for name in work.implementations],
    ids=str,
)
def test_benchmark_shapes(work: Workload, implementation: str) -> None:
    operands, _ = jax.eval_shape(work.operands, jax.random.key(0))
    _, (kernel,) = compile_for(H100, functools.partial(work.packed, implementation), *operands)
    assert_sound(kernel, instruction_for(implementation, work.lhs))


@pytest.mark.parametrize(
    ("implementation", "shapes", "lhs", "rhs", "stage"),
    [
        # The most registers that each inner step takes.
        ("pallas_gpu", LARGE, "uint8", (8, "bipolar"), "threshold"),
        ("pallas_gpu", LARGE, "bfloat16", (8, "signed"), "threshold"),
        ("pallas_gpu", LARGE, "float16", (4, "signed"), "float16"),
        ("pallas_gpu", LARGE, "float32", BINARY, "float32"),
        ("pallas_gpu", ((16, 4096), (4096, 16384)), "uint8", (4, "signed"), "threshold"),
        ("pallas_gpu_b1", LARGE, BINARY, BINARY, "bfloat16"),
        ("pallas_gpu_b1", LARGE, (2, "unsigned"), TERNARY, "sums"),
        ("pallas_gpu_b1", LARGE, BINARY, (8, "bipolar"), "threshold"),
        ("pallas_gpu_b1", ((8, 512), (512, 70)), (8, "bipolar"), BINARY, "threshold"),
        ("pallas_gpu_b1", ((16, 4096), (4096, 16384)), (8, "bipolar"), (4, "signed"), "sums"),
        # Ragged, split and strided, where the copy engine's rules are hardest to keep.
        ("pallas_gpu", ((1, 1), (1, 1)), BINARY, BINARY, "sums"),
        ("pallas_gpu", ((19, 77), (77, 37)), "float32", TERNARY, "threshold"),
        ("pallas_gpu", ((3, 9000), (9000, 41)), "int8", TERNARY, "sums"),
        ("pallas_gpu", ((1, 57, 55, 35), (3, 2, 35, 67)), "bfloat16", BINARY, "sums"),
        ("pallas_gpu_b1", ((1, 1, 1, 32), (3, 3, 32, 1)), BINARY, BINARY, "sums"),
        ("pallas_gpu_b1", ((40, 99, 300), (5, 300, 130)), (3, "signed"), BINARY, "threshold"),
    ],
    ids=str,
)
def test_other_kinds(implementation: str, shapes: Any, lhs: Any, rhs: Any, stage: str) -> None:
    def function(x: Any, weights: bnn.PackedArray, vector: jax.Array) -> jax.Array:
        output: Any = None
        if stage == "threshold":
            output = Threshold.of(vector, vector > 0)
        elif stage != "sums":
            output = Scale.of(vector, -vector, stage)
        if weights.ndim == 2:
            return staged_matmul(x, weights, output, implementation)
        return staged_conv(x, weights, output, implementation, strides=2)

    x, weights = operand(shapes[0], lhs, -1), operand(shapes[1], rhs, -2)
    _, (kernel,) = compile_for(H100, function, x, weights, operand(shapes[1][-1:], "float32", -1))
    assert_sound(kernel, instruction_for(implementation, lhs))


@pytest.mark.parametrize(
    ("shapes", "lhs", "lhs_parts", "rhs", "rhs_parts", "size", "instruction"),
    [
        # The most registers.
        (LARGE, "int8", 0, (7, "unsigned"), 2, 32, "IGMMA"),
        (LARGE, "uint8", 0, FOUR_BITS, 2, 16, "HGMMA"),
        (LARGE, "bfloat16", 0, WIDEST, 2, 128, "HGMMA"),
        (LARGE, "float32", 0, WIDEST, 3, 16, "HGMMA"),
        # The most shared memory.
        (LARGE, WIDEST, 2, WIDEST, 3, 256, "HGMMA"),
        # The smallest boxes, ragged, split and strided.
        (((1, 1), (1, 1)), "float16", 0, TERNARY, 2, None, "HGMMA"),
        (((3, 9000), (9000, 41)), "int8", 1, TERNARY, 3, 96, "IGMMA"),
        (((2, 1, 1, 35), (3, 3, 35, 67)), "uint8", 2, BINARY, 3, 16, "HGMMA"),
    ],
    ids=str,
)
def test_blocks(
    shapes: Any, lhs: Any, lhs_parts: int, rhs: Any, rhs_parts: int, size: int, instruction: str
) -> None:
    x = in_blocks(shapes[0], lhs, -1, size, lhs_parts)
    weights = in_blocks(shapes[1], rhs, -2, size, rhs_parts)
    product = bnn.matmul if len(shapes[1]) == 2 else functools.partial(bnn.conv, strides=2)
    hlo, (kernel,) = compile_for(H100, product, x, weights)
    assert hlo.count('custom_call_target="mosaic_gpu') == 1
    assert_sound(kernel, instruction)


def test_weights_in_blocks_are_not_copied() -> None:
    x, weights = operand((8, 4096), "bfloat16", -1), in_blocks((4096, 8192), FOUR_BITS, -2, 32, 3)
    hlo, _ = compile_for(H100, bnn.matmul, x, weights)
    arrays = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", hlo)
    smallest_part = 4096 // 32 * 8192
    large = {op for shape, op in arrays if math.prod(map(int, shape.split(","))) >= smallest_part}
    assert large == {"parameter", "bitcast"}


@pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu_b1"])
def test_under_x64(implementation: str) -> None:
    function = functools.partial(bnn.conv, implementation=implementation)
    x, kernel = operand((30, 5, 5, 64), BINARY, -1), operand((3, 3, 64, 64), BINARY, -2)
    with jax.enable_x64():
        _, (compiled,) = compile_for(H100, function, x, kernel)
    assert_sound(compiled, instruction_for(implementation, BINARY))


@pytest.mark.parametrize("fused", [False, True])
def test_frozen_model_reaches_the_kernels_by_default(fused: bool) -> None:
    model, x = frozen_network()
    hlo, kernels = compile_for(H100, bnn.fuse(model) if fused else lambda x: model(x), x)
    assert hlo.count('custom_call_target="mosaic_gpu') == 3
    assert kernels
    for kernel in kernels:
        assert_sound(kernel, "HGMMA" if ".bf16.bf16" in kernel.ptx else "IGMMA")

"""The emulator agrees with NumPy on small kernels, and catches bugs planted in their PTX."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from emulator import Fault, emulate, prepare
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from samples import (
    cluster_case,
    edited,
    integers,
    kernel,
    mma_case,
    overlapping_case,
    wgmma_case,
)

from checks.gpu.compiler import A100, H100, compile_for

OVERWRITE = "bar.sync 0; st.shared.b32 [__dynamic_shmem__0], 0;"


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (wgmma_case, ()),
        (wgmma_case, ("bfloat16", 64)),
        (wgmma_case, ("float16", 32, False)),
        (mma_case, ()),
        (mma_case, ("bfloat16",)),
        (mma_case, ("float16",)),
        (overlapping_case, ()),
        (cluster_case, ()),
    ],
)
def test_kernels_agree_with_numpy(case, options):
    emulation, arguments, expected = case(*options)
    np.testing.assert_array_equal(emulation(*arguments), expected)


def test_pytrees_unused_arguments_and_a_grid():
    def body(inputs, unused, total, rounded):
        at = lax.axis_index("i"), lax.axis_index("j")
        total[at] = inputs["bytes"][at].astype("int32") * inputs["shorts"][at].astype("int32") >> 3
        rounded[at] = (inputs["floats"][at] * 1.5).astype("int32")

    def function(inputs, unused):
        total, rounded = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct((2, 3, 128), "int32")] * 2,
            grid=(2, 3),
            grid_names=("i", "j"),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(inputs, unused)
        return {"total": total, "rounded": rounded[..., :100]}

    x = integers((2, 3, 128), "int32")
    inputs = {"bytes": np.int8(x), "shorts": np.int16(x * 99), "floats": np.float32(x / 8)}
    result = emulate(H100, function, inputs, x)
    np.testing.assert_array_equal(result["total"], x * x * 99 >> 3)
    np.testing.assert_array_equal(result["rounded"], np.trunc(x * 1.5 / 8)[..., :100])


@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "complaint"),
    [
        (mma_case, r"bar(rier)?\.sync.*;", "", r"warp \d reads .* wrote, with no barrier"),
        (mma_case, r"(st\.global\S+\s+\[%rd\d+)\]", r"\1+4096]", "out of bounds"),
        (mma_case, r"(st\.global\S+\s+\[%rd\d+)\]", r"\1+4]", "misaligned"),
        (mma_case, r"ret;", "ret; mma.sync.aligned.m8n8k4 %r1;", "unknown instruction"),
        (mma_case, r"ret;", "ret; add.cc.s32 %r1, %r1, 1;", r"or modifier\s+at: add\.cc\.s32"),
        (wgmma_case, r"wgmma\.wait_group.*;", "", "before the wait|still reading"),
        (wgmma_case, r"wgmma\.commit_group.*;", "", "before the wait|still reading"),
        (wgmma_case, r"mbarrier\.try_wait.*;", "mov.pred P1, 1;", "no wait on its mbarrier"),
        (wgmma_case, r"(expect_tx.*\]), .*;", r"\1, 1;", "deadlock"),
        (wgmma_case, r"fence\.proxy\.async.*;", "", "no fence.proxy.async"),
        (wgmma_case, r"cp\.async\.bulk\.wait_group.*;", "", "in flight at exit: .*cp.async.bulk"),
        (cluster_case, r"barrier\.cluster.*;", "", "no mbarrier was initialized"),
        (cluster_case, r"@%p\d+ mbarrier\.arrive\.shared::cluster.*;", "", "deadlock"),
        (
            overlapping_case,
            r"wait_group.sync.aligned\s+0;",
            "wait_group.sync.aligned 1;",
            "the wait",
        ),
        (overlapping_case, r"wgmma\.commit_group.*;", rf"\g<0> {OVERWRITE}", "still reading"),
    ],
)
def test_planted_faults(case, pattern, replacement, complaint):
    emulation, arguments, _ = case()
    with pytest.raises(Fault, match=complaint):
        edited(emulation, pattern, replacement)(*arguments)


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("", r"add.s32 \g<d>, \g<d>, 0;", "register is overwritten before the wait"),
        ("", r"mov.b32 \g<a>, 0;", "register is overwritten before the wait"),
        (".reg .b32 x;", r"mov.b32 x, \g<d>; neg.s32 x, x;", "accumulator is read before the wait"),
    ],
)
def test_registers_of_a_wgmma_in_flight(before, after, complaint):
    emulation, arguments, _ = wgmma_case()
    wgmma = r"wgmma\.mma_async\S+ \{\s*(?P<d>%r\d+)[^}]*\}, \{\s*(?P<a>%r\d+)[^;]*;"
    with pytest.raises(Fault, match=complaint):
        edited(emulation, wgmma, rf"\g<0> {{ {before} {after} }}", count=1)(*arguments)


@pytest.mark.parametrize(
    ("case", "pattern", "replacement"),
    [
        # The descriptor's swizzle becomes 64 bytes.
        (
            wgmma_case,
            r"(wgmma\.mma_async[^;]*\}, )(%rd\d+)([^;]*;)",
            r"{ .reg .b64 x; xor.b64 x, \2, 0xC000000000000000; \1x\3 }",
        ),
        (mma_case, r"(shr\.u32\s+%r\d+, %r\d+), 2;", r"\1, 3;"),
        (mma_case, r"st\.global.*;", ""),
    ],
)
def test_planted_wrong_results(case, pattern, replacement):
    emulation, arguments, expected = case()
    assert (edited(emulation, pattern, replacement, count=1)(*arguments) != expected).any()


def test_multicast_over_a_slot_that_another_block_reads():
    emulation, arguments, _ = cluster_case()
    with pytest.raises(Fault, match=r"race in shared memory: .* of rank .*\s+at: .*multicast"):
        edited(
            emulation, r"(?s)(\[mapped_addr\].*?)mbarrier\.try_wait[^;]*;", r"\1mov.pred P1, 1;"
        )(*arguments)


@pytest.mark.parametrize("rank", [0, 3])
def test_arrival_at_a_block_that_may_have_exited(rank):
    emulation, arguments, _ = cluster_case()
    address = re.findall(r"mapped_addr, (%r\d+)", emulation.kernel.ptx)[0]
    late = f"""barrier.cluster.arrive; barrier.cluster.wait; {{
        .reg .b32 x, y; .reg .pred p;
        mov.u32 x, %cluster_ctarank; mov.u32 y, %tid.x; mad.lo.s32 x, y, 4, x;
        setp.eq.s32 p, x, {3 - rank}; mapa.shared::cluster.u32 x, {address}, {rank};
        @p mbarrier.arrive.shared::cluster.b64 _, [x];
    }} ret;"""
    with pytest.raises(Fault, match="exited"):
        edited(emulation, "ret;", late)(*arguments)


def test_too_much_shared_memory():
    emulation, arguments, _ = mma_case()
    small = H100._replace(shared_memory=4096)
    with pytest.raises(Fault, match="5120 bytes of shared memory"):
        dataclasses.replace(emulation, gpu=small)(*arguments)
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        prepare(small, kernel(lambda *_: None, (1,), "int32", plgpu.SMEM((4097,), "int8")))


def test_kernels_of_one_name_are_told_apart_and_can_be_compiled_again():
    def adding(amount):
        def body(x, result):
            result[...] = x[...] + amount

        return kernel(body, (128,), "int32")

    def function(x):
        return adding(5678)(adding(1234)(x))

    for gpu in H100, H100, H100._replace(multiprocessors=1):
        _, (first, second) = compile_for(gpu, function, integers((128,), "int32"))
        assert ", 1234;" in first.ptx
        assert ", 5678;" in second.ptx


def test_a_second_architecture_is_refused():
    mma_case()
    with pytest.raises(RuntimeError, match="sm_80 in a process of its own"):
        prepare(A100, kernel(lambda result: None, (1,), "int32"))


def test_cuda12_assembles_the_same_ptx():
    compiled = wgmma_case()[0].kernel
    older = compiled.assembled_by_cuda12()
    assert older.matrix_instructions == compiled.matrix_instructions == {"IGMMA": 12}
    assert older.sass != compiled.sass

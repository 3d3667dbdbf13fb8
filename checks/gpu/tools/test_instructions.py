"""Single instructions and faults, in hand-written PTX."""

import functools

import numpy as np
import pytest
from emulator import Fault, prepare
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm
from samples import edited, kernel, words

from checks.gpu.compiler import H100


@functools.cache
def template():
    """A kernel with room for hand-written PTX. See `run_ptx`."""

    is_input = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # since jax 0.12

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**is_input), plgpu.RefType(), plgpu.RefType()))
    def assembly(_, source, result, scratch):
        text = """{
            .reg .b64 source, result, scratch, own; .reg .b32 thread, shared, a, b, c, d, e, f;
            .reg .b16 low, high; .reg .pred p, q;
            mov.u32 thread, %tid.x; mul.wide.u32 own, thread, 16;
            add.s64 source, $0, own; add.s64 result, $1, own; add.s64 scratch, $2, own;
            cvt.u32.u64 shared, scratch; ld.v4.b32 {a, b, c, d}, [source];
            // here
            st.v4.b32 [result], {a, b, c, d};
        }"""
        pointers = [mgpu.utils.memref_ptr(ref) for ref in (source, result, scratch)]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), pointers, text, "l,l,l", has_side_effects=True)

    function = kernel(
        lambda *refs: assembly(*refs), (128, 4), "uint32", plgpu.SMEM((1024,), "uint32")
    )
    return prepare(H100, function, words(128, 4))


def run_ptx(text, source=None):
    """Each thread has its row of `source` in a, b, c and d, and what they end as is returned.

    The registers `source`, `result` and `shared` point at the thread's own 16 bytes of each.
    """
    emulation = edited(template(), "// here", text)
    assert "Used" in emulation.kernel.report  # ptxas takes it
    return emulation(words(128, 4) if source is None else source)


COPY = "cp.async.cg.shared.global [shared], [source], 16; cp.async.commit_group;"
BULK_STORE = "cp.async.bulk.global.shared::cta.bulk_group [result], [shared], 16;"
BULK_LOAD = """cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [shared+2048], [source], 16, [shared];"""
MBARRIER = "mbarrier.init.shared.b64 [shared], 1; mbarrier.arrive.shared.b64 _, [shared];"
NEXT_WARP = "xor.b32 e, shared, 512; ld.shared.v4.b32 {a, b, c, d}, [e];"


def test_cp_async_between_warps():
    result = run_ptx(f"{COPY} cp.async.wait_group 0; bar.sync 0; {NEXT_WARP}")
    np.testing.assert_array_equal(result, words(128, 4)[np.arange(128) ^ 32])


def test_cp_async_fills_with_zeros_and_reads_no_more_than_it_is_told():
    result = run_ptx("""
        rem.u32 e, thread, 17; setp.eq.u32 p, e, 0; @p mov.b64 source, 0;
        cp.async.ca.shared.global [shared], [source], 16, e; cp.async.wait_all;
        ld.shared.v4.b32 {a, b, c, d}, [shared];""")
    is_read = np.arange(16) < np.arange(128)[:, None] % 17
    np.testing.assert_array_equal(result.view("uint8"), words(128, 4).view("uint8") * is_read)


def test_a_wait_covers_the_older_groups():
    later = COPY.replace("[shared]", "[shared+2048]")
    text = f"{COPY} {later} cp.async.wait_group 1; ld.shared.b32 d, [shared+%d]; cp.async.wait_all;"
    np.testing.assert_array_equal(run_ptx(text % 0)[:, 3], words(128, 4)[:, 0])
    with pytest.raises(Fault, match=r"cp.async of warp 0 writes, with no wait"):
        run_ptx(text % 2048)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"{COPY} bar.sync 0; {NEXT_WARP}", "cp.async of warp 1 writes, with no wait"),
        (f"{COPY} cp.async.wait_all; {NEXT_WARP}", "warp 1 wrote, with no barrier"),
        (f"{COPY} bar.sync 0; cp.async.wait_all; {NEXT_WARP}", "warp 1 wrote, with no barrier"),
        (f"{NEXT_WARP} {COPY}", "overwrites .* warp 1 read, with no barrier"),
        (f"{NEXT_WARP} st.shared.b8 [shared+15], a;", "overwrites byte 15, which warp 1 read"),
        ("st.shared.b32 [shared], a; xor.b32 e, shared, 512; st.shared.b32 [e], a;", "1 wrote"),
        ("and.b32 e, shared, -513; st.shared.b32 [e], a;", "different"),
        (f"{BULK_STORE} ld.shared.b32 a, [shared]; st.shared.b32 [shared], a;", "still reading"),
        (COPY, "in flight at exit: cp.async.cg"),
        (COPY.replace("[source]", "[source+16]"), "out of bounds: byte 2063 of buffer 0"),
        (COPY.replace("[source]", "[source+8]"), "misaligned"),
        ("ld.shared.b32 a, [shared+2064];", "out of bounds: byte 4099 of shared memory"),
        ("ld.global.nc.u8 a, [source+-1];", "out of bounds: byte -1 of buffer 0"),
        ("ld.shared.v2.b32 {a, b}, [shared+4];", "misaligned"),
        (f"{MBARRIER} mbarrier.arrive.shared.b64 _, [shared];", "towards its previous phase"),
        (f"{MBARRIER} {BULK_LOAD}", "towards its previous phase"),
        (
            f"mbarrier.init.shared.b64 [shared], 1; {BULK_LOAD}",
            "in flight at exit, to the mbarrier",
        ),
        ("st.global.b32 [source], a;", "which is an input"),
        ("setp.lt.u32 p, thread, 64; @p bra SKIP; bar.sync 0; SKIP:", "went another way"),
    ],
)
def test_faults_in_memory_and_barriers(text, complaint):
    with pytest.raises(Fault, match=complaint):
        run_ptx(text)


def test_shared_memory_and_registers_start_as_garbage():
    result = run_ptx("ld.shared.b32 a, [shared]; mov.b32 b, f;")
    assert len(set(result[:, 0])) > 100
    assert len(set(result[:, 1])) > 100


def test_threads_diverge_and_meet_again():
    result = run_ptx("""
        and.b32 e, thread, 3; setp.eq.u32 p, e, 0; @p bra ASIDE;
        LOOP: add.s32 a, a, b; sub.s32 e, e, 1; setp.ne.u32 q, e, 0; @q bra LOOP;
        BACK: shfl.sync.bfly.b32 d, a, 1, 31, -1; bra END;
        ASIDE: mov.b32 a, 7; bra BACK;
        END:""")
    (a, b, _, _), turns = words(128, 4).T, np.arange(128, dtype="uint32") % 4
    expected = np.where(turns, a + turns * b, 7)
    np.testing.assert_array_equal(result[:, 3], expected[np.arange(128) ^ 1])


def test_mma_of_bits():
    result = run_ptx("""
        not.b32 e, a; xor.b32 f, b, c;
        mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc
            {a, b, c, d}, {a, b, c, d}, {e, f}, {1, 1, 1, 1};""")
    x = words(128, 4)
    for thread, register in np.ndindex(128, 4):
        first, group, pair = thread & ~31, thread % 32 // 4, thread % 4
        row, column = x[first + 4 * group :][:4], x[first + 4 * (2 * pair + register % 2) :][:4]
        low, high = row[:, register // 2], row[:, 2 + register // 2]
        both = low & ~column[:, 0], high & (column[:, 1] ^ column[:, 2])
        assert result[thread, register] == 1 + np.bitwise_count(both).sum()


@pytest.mark.parametrize(
    ("text", "a", "b", "c", "expected"),
    [
        ("lop3.b32 d, a, b, c, 0xCA", 0xF0, 0xCC, 0xAA, 0xCA),
        ("prmt.b32 d, a, b, c", 0x3322_1180, 0x7766_5544, 0x7184, 0x7711_FF44),
        ("shf.l.wrap.b32 d, a, b, c", 0xA000_0000, 0x1234_5678, 36, 0x2345_678A),
        ("shf.r.clamp.b32 d, a, b, c", 1, 2, 36, 2),
        ("shr.s32 d, a, b", -8, 256, 0, -1),
        ("shl.b32 d, a, b", 1, 32, 0, 0),
        ("bfe.s32 d, a, b, c", 0xA0, 4, 4, -6),
        ("bfe.s32 d, a, b, c", 0x8000_0000, 28, 8, -8),
        ("bfe.u32 d, a, b, c", -1, 28, 8, 15),
        ("bfe.s32 d, a, b, c", -1, 4, 0, 0),
        ("bfi.b32 d, a, b, c, 8", 0xFAB, 0x1111_1111, 12, 0x111A_B111),
        ("popc.b32 d, a", 0xF0F1, 0, 0, 9),
        ("clz.b32 d, a", 0x1000, 0, 0, 19),
        ("brev.b32 d, a", 0x0000_0103, 0, 0, 0xC080_0000),
        ("mul.hi.s32 d, a, b", -(2**30), 12, 0, -3),
        ("div.s32 d, a, b", -7, 2, 0, -3),
        ("rem.s32 d, a, b", -7, 2, 0, -1),
        ("min.u32 d, a, b", -1, 2, 0, 2),
        ("dp4a.s32.u32 d, a, b, c", 0x02FF, 0x03FF, 10, -239),
        ("cvt.s32.s8 d, a", 0x180, 0, 0, -128),
        ("cvt.sat.u8.s32 d, a", 300, 0, 0, 255),
        ("cvt.pack.sat.s8.s32.b32 d, a, b, c", 300, -2, 0x1234, 0x1234_7FFE),
        ("cvt.rzi.s32.f32 d, a", -2.75, 0, 0, -2),
        ("cvt.rni.s32.f32 d, a", 2.5, 0, 0, 2),
        ("cvt.rzi.s32.f32 d, a", 1e20, 0, 0, 2**31 - 1),
        ("cvt.rzi.s32.f32 d, a", np.nan, 0, 0, 0),
        ("cvt.rz.f32.s32 d, a", 2**24 + 3, 0, 0, 2.0**24 + 2),
        ("cvt.rn.bf16x2.f32 d, a, b", 1 + 2**-8, -(1 + 3 * 2**-8), 0, 0x3F80_BF82),
        ("cvt.rn.bf16.s32 low, a; mov.b32 d, {low, 0}", 2**30 + 2**22 + 1, 0, 0, 0x4E81),
        ("fma.rn.f32 d, a, a, b", 1 + 2**-12, 2.0**-80, 0, 1 + 2**-11 + 2**-23),
        ("fma.rn.bf16x2 d, a, b, c", 0x4000_4040, 0x4000_3F80, 0xBF80_3F80, 0x4040_4080),
        ("sub.rn.f16x2 d, a, b", 0x6405_6403, 0x6400_6400, 0, 0x4500_4200),
        ("max.f32 d, a, b", np.nan, -1.0, 0, -1.0),
        ("min.f32 d, a, b", 0.0, -0.0, 0, -0.0),
        ("mov.b32 {low, high}, a; mov.b32 d, {high, low}", 0x1234_5678, 0, 0, 0x5678_1234),
        ("setp.ltu.f32 p, a, b; selp.b32 d, 1, 0, p", np.nan, 0.0, 0, 1),
        ("setp.ne.f32 p, a, b; selp.b32 d, 1, 0, p", np.nan, 0.0, 0, 0),
        ("setp.lt.s32 p|q, a, b; setp.lo.or.u32 p, a, b, q; selp.b32 d, 1, 0, p", -1, 0, 0, 0),
        ("setp.gt.f16x2 p|q, a, b; selp.b32 d, 1, 0, p; @q or.b32 d, d, 2", 0x3C00_0000, 0, 0, 2),
        ("st.shared.b32 [shared], a; ld.shared.s16 d, [shared+2]", 0x8001_0000, 0, 0, -32767),
        ("mov.u32 e, %laneid; redux.sync.add.s32 d, e, -1", 0, 0, 0, 496),
        (
            "and.b32 e, thread, 6; setp.eq.u32 p, e, 0; vote.sync.ballot.b32 d, p, -1",
            0,
            0,
            0,
            0x0303_0303,
        ),
        ("shfl.sync.idx.b32 e, thread, 9, 0x181F, -1; and.b32 d, e, 7", 0, 0, 0, 1),
    ],
)
def test_single_instructions(text, a, b, c, expected):
    def bits(value):
        return np.float32(value).view("uint32") if isinstance(value, float) else value % 2**32

    source = np.tile(np.array([*map(bits, (a, b, c)), 0], "uint32"), (128, 1))
    np.testing.assert_array_equal(run_ptx(f"{text};", source)[:, 3], bits(expected))

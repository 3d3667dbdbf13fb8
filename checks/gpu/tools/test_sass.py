"""The reader of SASS finds loops, and hazards planted in a short listing."""

import pytest

from checks.gpu.sass import main_loop, parse, wgmma_hazards

# Two GMMAs take turns, each awaited while the other runs. The wait's retries lie past the exit.
PIPELINE = """
    CS2R R24, SRZ
    top: SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3
    @!P0 BRA retry
    ready: LDS.128 R4, [R2]
    WARPGROUP.ARRIVE
    IGMMA.64x16x32.S8.S8 R24, R4, gdesc[UR4], R24, gsb0
    first: NOP
    WARPGROUP.DEPBAR.LE gsb0, 0x1
    LDS.128 R8, [R2+0x10]
    WARPGROUP.ARRIVE
    IGMMA.64x16x32.S8.S8 R24, R8, gdesc[UR8], R24, gsb0
    second: WARPGROUP.DEPBAR.LE gsb0, 0x1
    @P1 BRA top
    last: WARPGROUP.DEPBAR.LE gsb0, 0x0
    STG.E.128 desc[UR6][R12.64], R24
    EXIT
    retry: SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3
    @!P0 BRA retry
    BRA ready
    trap: BRA trap
"""


def listing(text, **replacements):
    """As cuobjdump prints it. Each keyword replaces the instruction at that label."""
    lines = [line.strip().rpartition(": ") for line in text.strip().splitlines()]
    addresses = {label: hex(16 * index) for index, (label, _, _) in enumerate(lines)}
    printed = ""
    for index, (label, _, instruction) in enumerate(lines):
        words = (addresses.get(word, word) for word in replacements.get(label, instruction).split())
        printed += f"  /*{16 * index:04x}*/    {' '.join(words)} ;  /* 0x000fe20000000800 */\n"
        printed += "                                                /* 0x000fc00000000000 */\n"
    return printed


def test_a_sound_pipeline_has_no_hazards():
    assert wgmma_hazards(listing(PIPELINE)) == []
    assert wgmma_hazards(listing(PIPELINE, first="IADD3 R0, R4, R32, R23")) == []


@pytest.mark.parametrize(
    ("label", "planted", "operand"),
    [
        ("first", "LOP3.LUT P2, R7, R0, R1, RZ, 0xc0, !PT", "A"),
        ("first", "IMAD.WIDE R10, R0, R1, R2", "A"),  # of the previous pass's second GMMA
        ("first", "LDSM.16.M88.4 R1, [R0]", "A"),
        ("first", "ISETP.GE.AND P0, PT, R31, RZ, PT", "D"),
        ("first", "STS.64 [R0], R23", "D"),
        ("first", "IGMMA.64x8x32.S8.S8 R28, R12, gdesc[UR4], R28", "D"),
        ("second", "NOP", "A"),  # the load at the top of the loop overtakes the first GMMA
        ("last", "WARPGROUP.DEPBAR.LE gsb0, 0x1", "D"),
    ],
)
def test_planted_hazards(label, planted, operand):
    hazards = wgmma_hazards(listing(PIPELINE, **{label: planted}))
    assert {hazard.operand for hazard in hazards} == {operand}


def test_main_loop_is_the_whole_cycle_and_no_more():
    sass = listing(PIPELINE)
    assert main_loop(sass) == parse(sass)[1:13] + parse(sass)[16:19]


def test_main_loop_is_the_outermost_with_matrix_instructions():
    nested = """
        copy: LDGSTS.E.BYPASS.128 [R0], desc[UR4][R2.64]
        @P0 BRA copy
        outer: LDSM.16.M88.4 R4, [R0]
        inner: IMMA.16832.S8.S8 R8, R4.ROW, R2.COL, R8
        @P1 BRA inner
        back: BRA.U UP0, outer
        EXIT
    """
    assert [each.name for each in main_loop(listing(nested))] == ["LDSM", "IMMA", "BRA", "BRA"]
    assert [each.name for each in main_loop(listing(nested, back="NOP"))] == ["IMMA", "BRA"]
    assert main_loop(listing(nested, inner="NOP")) == []

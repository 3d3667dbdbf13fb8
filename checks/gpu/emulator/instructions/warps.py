"""Instructions by which the lanes of a warp exchange values."""

from collections.abc import Callable

import numpy as np

from emulator._decode import Operands, Run, Together, instruction, nothing
from emulator._fault import require
from emulator._memory import LANES, WARPS
from emulator._state import LANE, THREAD, Block, Mask
from emulator.instructions.integers import LOGIC

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}
_VOTES = {"all": np.all, "any": np.any, "uni": lambda x, axis: x.all(axis) | ~x.any(axis)}


@instruction("shfl.sync.(idx|bfly|up|down).b32", Together.WARP)
def _shuffle(operands: Operands, mode: str) -> Run:
    destinations, *sources, _ = operands.expect(5)
    value, amount, bounds = (operands.reader(text, "s32") for text in sources)
    destination, _, in_range = destinations.partition("|")
    write, write_valid = (
        operands.writer(destination, "b32"),
        operands.writer(in_range or "_", "pred"),
    )

    def run(block: Block, mask: Mask) -> None:
        b, c = amount(block) & 31, bounds(block)
        segment = c >> 8 & 31
        limit = LANE & segment | c & 31 & ~segment
        if mode == "idx":
            lane = LANE & segment | b & ~segment
        else:
            lane = LANE ^ b if mode == "bfly" else LANE - b if mode == "up" else LANE + b
        valid = lane >= limit if mode == "up" else lane <= limit
        write(block, mask, value(block)[THREAD - LANE + np.where(valid, lane, LANE)])
        write_valid(block, mask, valid)

    return _of_whole_warps(operands, run)


@instruction("vote.sync.(all|any|uni).pred", Together.WARP)
def _vote(operands: Operands, name: str) -> Run:
    return _reduction(operands, lambda votes: _VOTES[name](votes, 1), "pred", "pred")


@instruction("vote.sync.ballot.b32", Together.WARP)
def _ballot(operands: Operands) -> Run:
    def ballot(votes: np.ndarray) -> np.ndarray:
        return np.packbits(votes, bitorder="little").view(np.uint32)

    return _reduction(operands, ballot, "b32", "pred")


@instruction("redux.sync.(add|min|max|and|or|xor).([bsu]32)", Together.WARP)
def _reduce(operands: Operands, name: str, kind: str) -> Run:
    return _reduction(operands, lambda x: _REDUCTIONS[name].reduce(x, 1, x.dtype), kind, kind)


@instruction("redux.sync.(min|max)(.abs)?(.NaN)?.f32", Together.WARP)
def _reduce_floats(operands: Operands, name: str, absolute: str, keep_nan: str) -> Run:
    extreme = _REDUCTIONS[name] if keep_nan else {"min": np.fmin, "max": np.fmax}[name]
    return _reduction(
        operands, lambda x: extreme.reduce(abs(x) if absolute else x, 1), "f32", "f32"
    )


@instruction("elect.sync", Together.WARP)
def _elect(operands: Operands) -> Run:
    lane, _, elected = operands.expect(2)[0].partition("|")
    write_lane, write_elected = operands.writer(lane, "b32"), operands.writer(elected, "pred")

    def run(block: Block, mask: Mask) -> None:
        write_lane(block, mask, np.zeros_like(LANE, np.uint32))
        write_elected(block, mask, LANE == 0)

    return _of_whole_warps(operands, run)


@instruction("bar.warp.sync", Together.WARP)
def _synchronize(operands: Operands) -> Run:
    operands.expect(1)
    return _of_whole_warps(operands, nothing)


@instruction("movmatrix.sync.aligned.m8n8.trans.b16", Together.WARP)
def _transpose(operands: Operands) -> Run:
    return operands.elementwise(
        lambda x: x.view(np.uint16).reshape(WARPS, 8, 8).mT.ravel(), "b32", "b32"
    )


def _reduction(
    operands: Operands, of_rows: Callable[[np.ndarray], np.ndarray], result: str, kind: str
) -> Run:
    destination, source, _ = operands.expect(3)
    write, read = operands.writer(destination, result), operands.reader(source, kind)

    def run(block: Block, mask: Mask) -> None:
        write(block, mask, of_rows(read(block).reshape(WARPS, LANES)).repeat(LANES))

    return _of_whole_warps(operands, run)


def _of_whole_warps(operands: Operands, run: Run) -> Run:
    members = operands.reader(operands[-1], "s32")

    def checked(block: Block, mask: Mask) -> None:
        require((members(block)[mask] == -1).all(), "part of a warp as members is not modelled")
        run(block, mask)

    return checked

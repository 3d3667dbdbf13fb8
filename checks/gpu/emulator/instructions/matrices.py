"""The tensor cores: a warp's mma.sync and a warpgroup's wgmma.

Products and their sum are exact here, and rounded once. A GPU truncates as it adds floats.
"""

from collections.abc import Callable, Sequence

import numpy as np

from emulator._decode import DTYPES, Operands, Reader, Run, Together, elements, instruction, nothing
from emulator._fault import require
from emulator._memory import THREADS, WARPS
from emulator._state import Accumulator, Block, Mask, Wgmma, uniform
from emulator.instructions.copies import swizzled

_INPUTS = "([su]8|b1|bf16|f16).([su]8|b1|bf16|f16)"
_BITS = {"b1": 1, "s8": 8, "u8": 8, "bf16": 16, "f16": 16}
_ROW_BITS = 256  # of the operands of a wgmma, and of the largest mma
_SWIZZLES = 16, 128, 64, 32  # by the top two bits of a descriptor


@instruction(
    rf"mma.sync.aligned.m16n8k(\d+).row.col.(s32|f32).{_INPUTS}.\2(?:.(and|xor).popc)?",
    Together.WARP,
)
def _mma(operands: Operands, depth: str, kind: str, left: str, right: str, logic: str) -> Run:
    d, a, b, c = operands.expect(4)
    writes, addends = operands.writers(d, kind), operands.readers(c, kind)
    lefts, rights = operands.readers(a, "b32"), operands.readers(b, "b32")
    multiply = _multiplier(kind, left, right, logic)
    halves = {_ROW_BITS: 2, _ROW_BITS // 2: 1}.get(int(depth) * _BITS[left], 0)
    counts = len(writes), len(lefts), len(rights), len(addends)
    require(counts == (4, 2 * halves, halves, 4), "unknown shape")

    def run(block: Block, mask: Mask) -> None:
        words = np.array([read(block) for read in rights]).reshape(halves, WARPS, 8, 4)
        columns = words.transpose(1, 2, 0, 3).reshape(WARPS, 8, -1)
        products = _in_registers(multiply(_left_operand(block, lefts), columns))
        sums = _add(np.array([read(block) for read in addends]), products)
        for write, values in zip(writes, sums, strict=True):
            write(block, mask, values)

    return run


@instruction(
    rf"wgmma.mma_async.sync.aligned.m64n(\d+)k(\d+).(s32|f32).{_INPUTS}(?:.(and).popc)?",
    Together.BLOCK,
)
def _wgmma(
    operands: Operands, width: str, depth: str, kind: str, left: str, right: str, logic: str
) -> Run:
    in_registers = operands.expect(4, 7, 8)[1].startswith("{")
    d, a, b, keep, *options = operands
    plain = [] if kind == "s32" else ["1", "1", "0"] if in_registers else ["1", "1", "0", "0"]
    require(options == plain, "negated or transposed operands are not modelled")
    columns, slots = int(width), [operands.slot(text) for text in elements(d)]
    require(int(depth) * _BITS[left] == _ROW_BITS and len(slots) == columns // 2, "unknown shape")
    multiply, dtype = _multiplier(kind, left, right, logic), DTYPES[kind]
    lefts = operands.readers(a, "b32" if in_registers else "b64")
    descriptor, accumulates = operands.reader(b, "b64"), operands.reader(keep, "pred")
    held = {operands.slot(text) for text in elements(a) if in_registers and operands.register(text)}
    registers = frozenset(held.union(slots))

    def run(block: Block, mask: Mask) -> None:
        offsets, right_words = _from_shared(block, uniform(descriptor(block)), columns)
        if in_registers:
            left_words = _left_operand(block, lefts)
        else:
            more, left_words = _from_shared(block, uniform(lefts[0](block)), 16 * WARPS)
            offsets, left_words = np.vstack([offsets, more]), left_words.reshape(WARPS, 16, -1)
        before = [block.registers[slot] for slot in slots]
        addends = np.array([x.values if isinstance(x, Accumulator) else x for x in before])
        addends = addends.view(dtype) if uniform(accumulates(block)) else np.zeros((), dtype)
        sums = _add(addends, _in_registers(multiply(left_words, right_words)))
        results = [Accumulator(values) for values in sums.view(np.uint32)]
        for slot, result in zip(slots, results, strict=True):
            block.registers[slot] = result
        block.wgmmas.append(Wgmma(block.wgmma_groups, registers, results, offsets))
        block.wgmma_registers |= registers

    return run


@instruction("wgmma.fence.sync.aligned", Together.BLOCK)
def _fence(operands: Operands) -> Run:
    operands.expect(0)
    return nothing


@instruction("wgmma.commit_group.sync.aligned", Together.BLOCK)
def _commit(operands: Operands) -> Run:
    def run(block: Block, mask: Mask) -> None:
        block.wgmma_groups += 1

    operands.expect(0)
    return run


@instruction("wgmma.wait_group.sync.aligned", Together.BLOCK)
def _wait(operands: Operands) -> Run:
    newest_left = int(operands.expect(1)[0], 0)

    def run(block: Block, mask: Mask) -> None:
        warps = block.warps[:, None, None]
        while block.wgmmas and block.wgmmas[0].group < block.wgmma_groups - newest_left:
            done = block.wgmmas.pop(0)
            block.shared.finish_read(done.offsets, warps)
            for result in done.results:
                result.awaited = True
        for wgmma in block.wgmmas:
            block.shared.prolong_read(wgmma.offsets, warps)
        block.wgmma_registers = frozenset().union(*(wgmma.registers for wgmma in block.wgmmas))

    return run


def _multiplier(
    kind: str, left: str, right: str, logic: str
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From words of [warps, 16, depth] and [..., columns, depth] to [warps, 16, columns]."""
    require(
        (left == right or _BITS[left] == _BITS[right] == 8)
        and (kind == "f32") == ("f" in left)
        and (left == "b1") == bool(logic),
        "unknown combination of types",
    )

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if logic:
            a, b = a[..., None, :], b[..., None, :, :]
            return np.bitwise_count(a & b if logic == "and" else a ^ b).sum(-1, np.int32)
        a, b = (
            np.ascontiguousarray(a).view(DTYPES[left]),
            np.ascontiguousarray(b).view(DTYPES[right]),
        )
        return a.astype(np.float64) @ b.astype(np.float64).mT

    return multiply


def _left_operand(block: Block, reads: Sequence[Reader]) -> np.ndarray:
    """Its words, as [warps, 16, depth]."""
    words = np.array([read(block) for read in reads]).reshape(-1, 2, WARPS, 8, 4)
    return words.transpose(2, 1, 3, 0, 4).reshape(WARPS, 16, -1)


def _in_registers(matrix: np.ndarray) -> np.ndarray:
    """From [warps, 16, columns] to [registers, threads]."""
    return matrix.reshape(WARPS, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, THREADS)


def _add(addends: np.ndarray, products: np.ndarray) -> np.ndarray:
    if addends.dtype == np.int32:
        return addends + products.astype(np.int32)
    return (addends + products).astype(np.float32)


def _from_shared(block: Block, descriptor: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the bytes of a K-major matrix, and its words as [rows, depth]."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    require(not descriptor >> 49 & 7, "a descriptor's base offset is not modelled")
    swizzle = _SWIZZLES[descriptor >> 62]
    row, byte = np.ogrid[:rows, : _ROW_BITS // 8]
    along = byte // 16 * leading + byte % 16 if swizzle == 16 else byte
    addresses = swizzled(start + row // 8 * stride + row % 8 * swizzle + along, swizzle)
    offsets = block.shared.offsets(addresses)
    return offsets, block.shared.start_read(offsets, block.warps[:, None, None]).view(np.uint32)

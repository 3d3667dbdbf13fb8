"""Moves, integer arithmetic and operations on bits."""

import numpy as np

from emulator._decode import DTYPES, Operands, Run, bits_of, elements, instruction
from emulator._fault import require
from emulator._state import EVERY, Accumulator, Block, Mask

_INTEGER = "[su](?:16|32|64)"
_BITS = "b(?:16|32|64)"
_ANY = f"{_INTEGER}|{_BITS}|f32|f64"

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}


@instruction(f"mov.({_ANY}|pred)")
def _move(operands: Operands, kind: str) -> Run:
    destination, source = operands.expect(2)
    if destination.startswith("{"):
        return _unpack(operands, kind)
    if source.startswith("{"):
        return _pack(operands, kind)
    copy = operands.elementwise(lambda x: x, kind, kind)
    if bits_of(kind) != 32 or not operands.register(source):
        return copy
    # LLVM copies accumulators between wgmmas and around loops, and ptxas removes the copies.
    to, origin = operands.slot(destination), operands.slot(source)
    operands.written.clear()

    def run(block: Block, mask: Mask) -> None:
        value = block.registers[origin]
        if mask is EVERY and isinstance(value, Accumulator) and not value.awaited:
            block.registers[to] = value
        else:
            is_free = to not in block.wgmma_registers
            require(is_free, "a wgmma's register is overwritten before the wait")
            copy(block, mask)

    return run


def _unpack(operands: Operands, kind: str) -> Run:
    part = f"b{bits_of(kind) // len(elements(operands[0]))}"
    read, writes = operands.reader(operands[1], kind), operands.writers(operands[0], part)

    def run(block: Block, mask: Mask) -> None:
        parts = read(block).view(DTYPES[part]).reshape(-1, len(writes)).T.copy()
        for write, values in zip(writes, parts, strict=True):
            write(block, mask, values)

    return run


def _pack(operands: Operands, kind: str) -> Run:
    part = f"b{bits_of(kind) // len(elements(operands[1]))}"
    reads, write = operands.readers(operands[1], part), operands.writer(operands[0], kind)
    return lambda block, mask: write(block, mask, np.array([r(block) for r in reads]).T.ravel())


@instruction(f"selp.({_ANY})")
def _select(operands: Operands, kind: str) -> Run:
    return operands.elementwise(lambda a, b, c: np.where(c, a, b), kind, kind, kind, "pred")


@instruction(f"(add|sub|min|max).({_INTEGER}|[su]16x2)")
def _arithmetic(operands: Operands, name: str, kind: str) -> Run:
    return operands.elementwise(_ARITHMETIC[name], kind, kind, kind)


@instruction("(min|max).relu.(s32|s16x2)")
def _extreme_with_relu(operands: Operands, name: str, kind: str) -> Run:
    return operands.elementwise(lambda a, b: _ARITHMETIC[name](a, b).clip(0), kind, kind, kind)


@instruction("(neg|abs).(s16|s32|s64)")
def _sign(operands: Operands, name: str, kind: str) -> Run:
    return operands.elementwise(np.negative if name == "neg" else np.abs, kind, kind)


@instruction(f"(mul|mad).(lo|hi|wide).({_INTEGER})")
def _multiply(operands: Operands, name: str, part: str, kind: str) -> Run:
    bits = bits_of(kind)
    require(bits < 64 or part != "wide", "unknown type")
    wide = DTYPES.get(f"{kind[0]}{2 * bits}", object)
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if part == "lo":
            return a * b
        whole = a.astype(wide) * b.astype(wide)
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    if name == "mul":
        return operands.elementwise(product, result, kind, kind)
    return operands.elementwise(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@instruction(f"(div|rem).({_INTEGER})")
def _divide(operands: Operands, name: str, kind: str) -> Run:
    function = np.fmod if name == "rem" else lambda a, b: (a - np.fmod(a, b)) // b
    return operands.elementwise(function, kind, kind, kind)


@instruction("dp4a.([su])32.([su])32")
def _dot_of_bytes(operands: Operands, left: str, right: str) -> Run:
    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = a.view(DTYPES[f"{left}8"]).astype(np.int32) * b.view(DTYPES[f"{right}8"])
        return products.reshape(-1, 4).sum(1, np.int32) + c

    return operands.elementwise(dot, "s32", "b32", "b32", "s32")


@instruction(f"(and|or|xor).({_BITS}|pred)")
def _logic(operands: Operands, name: str, kind: str) -> Run:
    return operands.elementwise(LOGIC[name], kind, kind, kind)


@instruction(f"not.({_BITS}|pred)")
def _not(operands: Operands, kind: str) -> Run:
    return operands.elementwise(np.invert, kind, kind)


@instruction("lop3.b32")
def _lookup(operands: Operands) -> Run:
    def lookup(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
        result, rows = np.zeros_like(a), int(table[0])
        for row in range(8):
            if rows >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return operands.elementwise(lookup, *["b32"] * 5)


@instruction(f"(shl|shr).({_BITS}|{_INTEGER})")
def _shift(operands: Operands, name: str, kind: str) -> Run:
    # As in PTX, NumPy shifts everything out when the count reaches the width.
    shift, bits = np.left_shift if name == "shl" else np.right_shift, np.uint32(bits_of(kind))
    return operands.elementwise(
        lambda a, count: shift(a, np.minimum(count, bits).astype(a.dtype)), kind, kind, "u32"
    )


@instruction("shf.([lr]).(wrap|clamp).b32")
def _funnel_shift(operands: Operands, direction: str, mode: str) -> Run:
    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_joined(low, high) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return operands.elementwise(shift, *["b32"] * 4)


@instruction("prmt.b32")
def _permute(operands: Operands) -> Run:
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
        selectors = selectors[:, None] >> nibbles
        chosen = (_joined(low, high)[:, None] >> (selectors & 7) * 8).astype(np.int8)
        return np.where(selectors & 8, chosen >> 7, chosen).ravel()

    return operands.elementwise(permute, *["b32"] * 4)


@instruction("bfe.([su](?:32|64))")
def _extract_field(operands: Operands, kind: str) -> Run:
    bits, unsigned = bits_of(kind), DTYPES[f"u{kind[1:]}"]

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        spare = bits - np.minimum(length, bits)
        aligned = ((a >> start).view(unsigned) << spare.view(unsigned)).view(a.dtype)
        return aligned >> spare

    return operands.elementwise(extract, kind, kind, "u32", "u32")


@instruction("bfi.(b32|b64)")
def _insert_field(operands: Operands, kind: str) -> Run:
    def insert(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        field = ~(~np.zeros_like(a) << (length & 255)) << (start & 255)
        return b & ~field | a << (start & 255) & field

    return operands.elementwise(insert, kind, kind, kind, "u32", "u32")


@instruction("szext.(wrap|clamp).([su]32)")
def _extend(operands: Operands, mode: str, kind: str) -> Run:
    def extend(a: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (32 - (length & 31 if mode == "wrap" else np.minimum(length, 32))).astype(a.dtype)
        return a << spare >> spare

    return operands.elementwise(extend, kind, kind, "u32")


@instruction("(popc|clz).(b32|b64)")
def _count(operands: Operands, name: str, kind: str) -> Run:
    def count(a: np.ndarray) -> np.ndarray:
        if name == "clz":
            for distance in 1, 2, 4, 8, 16, 32:
                a = a | a >> distance
            a = ~a
        return np.bitwise_count(a).astype(np.uint32)

    return operands.elementwise(count, "u32", kind)


@instruction("brev.(b32|b64)")
def _reverse(operands: Operands, kind: str) -> Run:
    def reverse(a: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little")

    return operands.elementwise(reverse, kind, kind)


@instruction("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(operands: Operands, saturate: str, result: str, kind: str) -> Run:
    to, origin = np.iinfo(DTYPES[result]), np.iinfo(DTYPES[kind])
    limits = max(to.min, origin.min), min(to.max, origin.max)
    return operands.elementwise(
        lambda a: (a.clip(*limits) if saturate else a).astype(to.dtype), result, kind
    )


@instruction("cvt.pack.sat.([su]8).s32.b32")
def _pack_bytes(operands: Operands, kind: str) -> Run:
    limits = np.iinfo(DTYPES[kind])

    def pack(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        high, low = (x.clip(limits.min, limits.max) & 255 for x in (a, b))
        return c << 16 | high << 8 | low

    return operands.elementwise(pack, *["s32"] * 4)


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low

"""Turns a statement into a closure, once. The modules of instructions register themselves here."""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from emulator import _syntax
from emulator._fault import Fault, require
from emulator._memory import PARAMETER_WINDOW, SHARED_BASE, THREADS, garbage
from emulator._state import EVERY, LANE, THREAD, WARP, Block, Mask
from emulator._syntax import Register, Source, Statement

Run = Callable[[Block, Mask], None]
Reader = Callable[[Block], np.ndarray]
Writer = Callable[[Block, Mask, np.ndarray], None]

PARAMETER_SHIFT = 20  # a parameter's address has its index above these bits

# A packed pair is viewed as twice as many elements, which suits elementwise arithmetic.
DTYPES: dict[str, np.dtype] = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
DTYPES |= {f"{name}x2": DTYPES[name] for name in ("f16", "bf16", "f32", "s16", "u16")}
_STORAGE = {1: DTYPES["pred"]} | {bits: DTYPES[f"b{bits}"] for bits in (8, 16, 32, 64)}


def bits_of(kind: str) -> int:
    return 1 if kind == "pred" else 8 * DTYPES[kind].itemsize * (2 if kind.endswith("x2") else 1)


class Together(enum.Enum):
    """Which threads must run an instruction at once."""

    THREAD = enum.auto()
    WARP = enum.auto()
    BLOCK = enum.auto()


class Instruction(NamedTuple):
    text: str
    guard: Reader | None
    run: Run | None  # a branch has a target instead
    target: int | None
    together: Together
    written: frozenset[int]


class RegisterFile:
    """Gives a slot to each register, constant and special register of a kernel."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._slots: dict[Any, int] = {}
        self._values: list[np.ndarray | None] = []
        self._specials: dict[int, Callable[[Block], Any]] = {}

    def initial(self, block: Block) -> list[Any]:
        values = list(self._values)
        for slot, special in self._specials.items():
            values[slot] = np.full(THREADS, special(block), np.uint32)
        return values

    def register(self, register: Register) -> int:
        def unwritten() -> np.ndarray:
            if register.bits == 1:
                return garbage(THREADS) > 127
            return garbage(THREADS * register.bits // 8).view(_STORAGE[register.bits])

        return self._slot(register, unwritten)

    def constant(self, value: int, bits: int) -> int:
        value = value != 0 if bits == 1 else value % 2**bits
        return self._slot((value, bits), lambda: np.full(THREADS, value, _STORAGE[bits]))

    def special(self, name: str) -> int:
        slot = self._slot(name, lambda: None)
        self._specials[slot] = _SPECIALS[name]
        return slot

    def _slot(self, key: Any, value: Callable[[], np.ndarray | None]) -> int:
        if key not in self._slots:
            self._slots[key] = len(self._values)
            self._values.append(value())
        return self._slots[key]


_VECTORS: dict[str, Callable[[Block], Sequence[Any]]] = {
    "tid": lambda block: (THREAD, 0, 0),
    "ntid": lambda block: block.cluster.launch.block,
    "ctaid": lambda block: block.index,
    "nctaid": lambda block: block.cluster.launch.grid,
    "cluster_ctaid": lambda block: block.place,
    "cluster_nctaid": lambda block: block.cluster.launch.cluster,
    "clusterid": lambda block: np.floor_divide(block.index, block.cluster.launch.cluster),
    "nclusterid": lambda block: np.floor_divide(*block.cluster.launch[:2]),
}
_SPECIALS: dict[str, Callable[[Block], Any]] = {
    "%laneid": lambda block: LANE,
    "%warpid": lambda block: WARP,
    "%cluster_ctarank": lambda block: block.rank,
    "%cluster_nctarank": lambda block: len(block.cluster.blocks),
    **{
        f"%{name}.{letter}": lambda block, vector=vector, axis=axis: vector(block)[axis]
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
}


class Operands:
    """A statement's operands as text, and the means to make readers and writers of them."""

    def __init__(self, statement: Statement, file: RegisterFile) -> None:
        self.text, self._texts = statement.text, statement.operands
        self._names, self._file = statement.names, file
        self.written: set[int] = set()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]

    def expect(self, *counts: int) -> list[str]:
        require(len(self) in counts, f"unknown form, with {len(self)} operands")
        return self._texts

    def register(self, text: str) -> Register | None:
        found = self._names.get(text)
        return found if isinstance(found, Register) else None

    def slot(self, text: str) -> int:
        if not (register := self.register(text)):
            raise Fault(f"unknown register {text}")
        return self._file.register(register)

    def reader(self, text: str, kind: str) -> Reader:
        if text.startswith("!"):
            positive = self.reader(text[1:], kind)
            return lambda block: ~positive(block)
        dtype, bits = DTYPES[kind], bits_of(kind)
        if register := self.register(text):
            slot, held = self.slot(text), register.bits
        elif text in _SPECIALS:
            slot, held = self._file.special(text), 32
        else:
            slot, held = self._file.constant(self._constant(text, kind), bits), bits
        if held == bits:
            return lambda block: block.registers[slot].view(dtype)
        require(held > bits > 1, f"{text} does not hold a {kind}")
        wide, narrow = _STORAGE[held], _STORAGE[bits]
        return lambda block: block.registers[slot].view(wide).astype(narrow).view(dtype)

    def writer(self, text: str, kind: str) -> Writer:
        """Takes values of the size of `kind`. A wider register gets their sign or zeros."""
        if text == "_":
            return lambda block, mask, values: None
        slot, held, bits = self.slot(text), self._names[text].bits, bits_of(kind)
        require(held == bits or held > bits > 1, f"{text} does not hold a {kind}")
        storage = _STORAGE[held]
        narrow = DTYPES[kind] if kind.startswith("s") else _STORAGE[bits]
        self.written.add(slot)

        def write(block: Block, mask: Mask, values: np.ndarray) -> None:
            values = values.view(storage) if held == bits else values.view(narrow).astype(storage)
            assert values.shape == (THREADS,), self.text
            if mask is not EVERY:
                values = np.where(mask, values, block.registers[slot].view(storage))
            block.registers[slot] = values

        return write

    def readers(self, text: str, kind: str) -> list[Reader]:
        return [self.reader(element, kind) for element in elements(text)]

    def writers(self, text: str, kind: str) -> list[Writer]:
        return [self.writer(element, kind) for element in elements(text)]

    def address(self, text: str) -> Reader:
        parts = re.fullmatch(r"\[ ?([^+ ]+) ?(?:\+ ?(-?\w+) ?)?\]", text)
        if not parts:
            raise Fault(f"unknown address {text}")
        register, offset = self.register(parts[1]), int(parts[2] or "0", 0)
        if register and register.bits == 32:
            narrow, step = self.reader(parts[1], "u32"), np.uint32(offset % 2**32)
            return lambda block: (narrow(block) + step).astype(np.int64)
        base = self.reader(parts[1], "s64")
        return lambda block: base(block) + offset

    def elementwise(self, function: Callable[..., np.ndarray], result: str, *kinds: str) -> Run:
        """The usual form: a destination, and then one source of each kind."""
        destination, *sources = self.expect(1 + len(kinds))
        write = self.writer(destination, result)
        match [self.reader(text, kind) for text, kind in zip(sources, kinds, strict=True)]:
            case [a]:
                return lambda block, mask: write(block, mask, function(a(block)))
            case [a, b]:
                return lambda block, mask: write(block, mask, function(a(block), b(block)))
            case reads:
                return lambda block, mask: write(block, mask, function(*[r(block) for r in reads]))

    def _constant(self, text: str, kind: str) -> int:
        source = self._file.source
        if text in source.shared_symbols:
            return SHARED_BASE
        if text in source.parameters:
            return PARAMETER_WINDOW + (source.parameters.index(text) << PARAMETER_SHIFT)
        if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
            require(4 * len(text[2:]) == bits_of(kind), f"{text} is not a {kind}")
            return int(text[2:], 16)
        if re.fullmatch(r"-?\d+\.\d*", text) and kind in ("f32", "f64"):
            return int(np.array(float(text), DTYPES[kind]).view(_STORAGE[bits_of(kind)]))
        is_integer = re.fullmatch(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text)
        require(is_integer and "f" not in kind, f"unknown operand {text}")
        return int(text.removesuffix("U"), 0)


def elements(text: str) -> list[str]:
    """Of a vector in braces, or of a lone operand."""
    return _syntax.split(text.strip("{}"))


Decoder = Callable[..., Run]
_DECODERS: list[tuple[re.Pattern[str], Together, Decoder]] = []


def instruction(pattern: str, together: Together = Together.THREAD) -> Callable[[Decoder], Decoder]:
    """Registers a decoder, which gets the operands and the pattern's groups.

    The pattern must match the whole opcode, so that no modifier goes unnoticed. A dot in it is a
    plain dot, and spaces mean nothing.
    """

    def register(decoder: Decoder) -> Decoder:
        _DECODERS.append((re.compile(pattern.replace(".", r"\."), re.VERBOSE), together, decoder))
        return decoder

    return register


def nothing(block: Block, mask: Mask) -> None:
    """Runs an instruction whose effect cannot be seen here."""


def decode(statement: Statement, file: RegisterFile) -> Instruction:
    operands = Operands(statement, file)
    run, target, together = None, None, Together.THREAD
    try:
        guard = operands.reader(statement.guard, "pred") if statement.guard else None
        if statement.opcode in ("ret", "exit"):
            target = len(file.source.statements)
        elif statement.opcode in ("bra", "bra.uni"):
            target = statement.names.get(operands.expect(1)[0])
            require(isinstance(target, int), "unknown label")
        else:
            together, decoder, groups = _find(statement.opcode)
            run = decoder(operands, *groups)
    except (Fault, ValueError) as fault:
        raise Fault(f"{fault}\n  at: {statement.text}") from None
    return Instruction(statement.text, guard, run, target, together, frozenset(operands.written))


@functools.cache
def _find(opcode: str) -> tuple[Together, Decoder, tuple[str, ...]]:
    for pattern, together, decoder in _DECODERS:
        if found := pattern.fullmatch(opcode):
            return together, decoder, found.groups("")
    raise Fault("unknown instruction or modifier")

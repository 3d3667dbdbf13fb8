"""Reads the machine code that cuobjdump prints."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:(@\S+)\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_REGISTER = re.compile(r"\bR(\d+)(\.64)?")
_ONLY_READS = re.compile(r".*SETP2?|FCHK|BAR|WARPSYNC|NANOSLEEP|BRX|CALL|RET")
_OLDEST = 8  # no wait leaves more groups of GMMAs than this in flight


class Instruction(NamedTuple):
    address: int
    guard: str  # such as "@!P0"; empty if there is none
    opcode: str  # with its modifiers
    operands: tuple[str, ...]

    def __str__(self) -> str:
        words = f"/*{self.address:04x}*/", self.guard, self.opcode, ", ".join(self.operands)
        return " ".join(filter(None, words))

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_matrix(self) -> bool:
        return re.fullmatch(r"[A-Z]G?MMA", self.name) is not None

    @property
    def target(self) -> int | None:
        """Where it may branch to."""
        return int(self.operands[-1].split()[-1], 16) if self.name == "BRA" else None

    @property
    def falls_through(self) -> bool:
        conditional = self.guard or len(self.operands) > 1
        return self.name not in ("BRA", "EXIT") or bool(conditional)


class Hazard(NamedTuple):
    gmma: Instruction
    intruder: Instruction
    operand: str  # "A" or "D"

    def __str__(self) -> str:
        return f"{self.intruder} touches {self.operand} of {self.gmma}"


def parse(sass: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), guard, opcode, tuple(filter(None, operands.split(", "))))
        for address, guard, opcode, operands in _LINE.findall(sass)
    ]


def main_loop(sass: str) -> list[Instruction]:
    """One pass of the outermost loop that holds matrix instructions; empty if none does.

    Inner loops count once, and both sides of a branch count. Of several such loops, this is the
    one with the most matrix instructions.
    """
    code = parse(sass)
    successors = _successors(code)
    predecessors: list[list[int]] = [[] for _ in code]
    for index, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(index)
    # A loop is what its members both reach and are reached from. Addresses alone would mislead:
    # ptxas moves the retries of a wait to the end of the kernel, and they branch back from there.
    loops: list[set[int]] = []
    for index, instruction in enumerate(code):
        if instruction.is_matrix and not any(index in loop for loop in loops):
            loops.append(_reachable(successors, index) & _reachable(predecessors, index))
    busiest = max(loops, key=lambda loop: sum(code[i].is_matrix for i in loop), default=set())
    return [code[index] for index in sorted(busiest)]


def wgmma_hazards(sass: str) -> list[Hazard]:
    """Where a GMMA's A is written, or its D read or written, before the wait that covers it."""
    code = parse(sass)
    successors = _successors(code)
    accesses = [_accesses(instruction) for instruction in code]
    hazards = []
    for start, gmma in enumerate(code):
        if not gmma.name.endswith("GMMA"):
            continue
        a, d = _gmma_registers(gmma)
        for index in sorted(set(_while_in_flight(code, successors, start))):
            read, written = accesses[index]
            if a & written:
                hazards.append(Hazard(gmma, code[index], "A"))
            # GMMAs that accumulate in the same registers are ordered by the hardware.
            chained = code[index].name == gmma.name and written == d and not read & d
            if d & (read | written) and not chained:
                hazards.append(Hazard(gmma, code[index], "D"))
    return hazards


def _successors(code: list[Instruction]) -> list[list[int]]:
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    return [
        [index + 1] * (instruction.falls_through and index + 1 < len(code))
        + ([] if instruction.target is None else [index_of[instruction.target]])
        for index, instruction in enumerate(code)
    ]


def _reachable(edges: list[list[int]], start: int) -> set[int]:
    seen: set[int] = set()
    frontier = list(edges[start])
    while frontier:
        if (index := frontier.pop()) not in seen:
            seen.add(index)
            frontier += edges[index]
    return seen


def _while_in_flight(
    code: list[Instruction], successors: list[list[int]], start: int
) -> Iterator[int]:
    """What may run after the GMMA at `start` and before the wait for it, on any path."""

    def commits(index: int) -> bool:
        return code[index].name.endswith("GMMA") and "gsb0" in code[index].operands

    # A state is a place, and how many groups were committed since the start, its own included.
    frontier = [(index, int(commits(start))) for index in successors[start]]
    seen = set()
    while frontier:
        if (state := frontier.pop()) in seen:
            continue
        seen.add(state)
        index, groups = state
        waits = code[index].opcode.startswith("WARPGROUP.DEPBAR") and not code[index].guard
        if waits and groups > int(code[index].operands[-1], 16):
            continue
        yield index
        groups = min(groups + commits(index), _OLDEST)
        frontier += [(successor, groups) for successor in successors[index]]


def _gmma_registers(gmma: Instruction) -> tuple[set[int], set[int]]:
    """A, which is empty if it comes from shared memory, and D."""
    columns = int(re.findall(r"\.64x(\d+)x", gmma.opcode)[0])
    per_register = 2 if re.search(r"x\d+\.F16", gmma.opcode) else 1
    return _span(gmma.operands[1], 4), _span(gmma.operands[0], columns // 2 // per_register)


def _accesses(instruction: Instruction) -> tuple[set[int], set[int]]:
    """The registers that it reads and those that it writes; for a GMMA, A and D."""
    if instruction.name.endswith("GMMA"):
        return _gmma_registers(instruction)
    operands = [x for x in instruction.operands if not re.fullmatch(r"!?U?P(\d+|T)", x)]
    width = _data_width(instruction)
    written: set[int] = set()
    if operands and _REGISTER.match(operands[0]) and not _ONLY_READS.fullmatch(instruction.name):
        written = _span(operands.pop(0), width)
    read: set[int] = set()
    for operand in operands:
        for first, pair in _REGISTER.findall(operand):
            read |= _span(f"R{first}", 2 if pair else 1)
    if instruction.name.startswith("ST") or "WIDE" in instruction.opcode:
        read |= _span(operands[-1], width)
    return read, written


def _data_width(instruction: Instruction) -> int:
    """How many registers it loads, stores or computes."""
    modifiers = instruction.opcode.split(".")[1:]
    if instruction.name in ("LDSM", "STSM"):
        return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    if "128" in modifiers or instruction.is_matrix:
        return 4
    is_pair = instruction.name == "CS2R" and "32" not in modifiers
    return 2 if is_pair or {"64", "WIDE"} & set(modifiers) else 1


def _span(operand: str, count: int) -> set[int]:
    first = _REGISTER.match(operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()

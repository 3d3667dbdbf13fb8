"""Runs a grid: one cluster after another, and the blocks of a cluster in turns."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from emulator import _syntax, instructions  # noqa: F401 (the import registers them)
from emulator._decode import Instruction, RegisterFile, Together, decode
from emulator._fault import Fault, Wait, require
from emulator._host import Launch
from emulator._memory import LANES, THREADS, WARPS, GlobalMemory
from emulator._state import EVERY, Block, Cluster, Mask

_MOST_BRANCHES = 200_000  # of one block, beyond which it is taken to loop for ever


def run(ptx: str, launch: Launch, memory: GlobalMemory) -> None:
    require(launch.block == (THREADS, 1, 1), f"blocks of {launch.block} threads are not modelled")
    program, file = _decoded(ptx)
    require(len(file.source.parameters) == len(launch.parameters), "wrong number of parameters")
    axes = [range(0, n, step) for n, step in zip(launch.grid, launch.cluster, strict=True)]
    with np.errstate(all="ignore"):
        for origin in itertools.product(*axes):
            blocks = Cluster(launch, memory, origin).blocks
            _run_cluster([_Runner(block, program, file) for block in blocks])


@functools.lru_cache(maxsize=4)
def _decoded(ptx: str) -> tuple[list[Instruction], RegisterFile]:
    source = _syntax.parse(ptx)
    file = RegisterFile(source)
    return [decode(statement, file) for statement in source.statements], file


def _run_cluster(runners: list["_Runner"]) -> None:
    """Each block runs as far ahead of the others as it can."""
    while runners := [runner for runner in runners if not runner.block.exited]:
        if not any([runner.resume() for runner in runners]):  # noqa: C419 (all get a turn)
            waits = (line for runner in runners for line in runner.describe_waits())
            raise Fault("\n".join(["deadlock", *waits]))


class _Runner:
    """A block's coroutine. Threads at one instruction run together, the earliest such first."""

    def __init__(self, block: Block, program: list[Instruction], file: RegisterFile) -> None:
        self.block, self._program = block, program
        block.registers = file.initial(block)
        self._groups: dict[int, Mask] = {0: EVERY}  # by their next instruction
        self._waits: dict[int, str] = {}
        self._branches = 0

    def resume(self) -> bool:
        """Runs until all threads wait or have exited, and tells whether any moved."""
        end, moved = len(self._program), False
        self._waits = {}
        while ready := [at for at in self._groups if at not in self._waits and at != end]:
            moved |= self._run_group(min(ready))
        if not self._waits:
            try:
                self.block.exit()
            except Fault as fault:
                raise self._located(fault, "ret") from None
        return moved

    def describe_waits(self) -> Iterator[str]:
        for at, reason in self._waits.items():
            yield f"  block {self.block.index} {reason}\n    at: {self._program[at].text}"

    def _run_group(self, start: int) -> bool:
        """Runs until a branch, a wait, or the place where other threads stand."""
        block, program, groups = self.block, self._program, self._groups
        at, active = start, groups.pop(start)
        try:
            while at not in groups and at < len(program):
                _, guard, run, target, together, written = program[at]
                mask = active if guard is None else _simplified(active & guard(block))
                if mask is not None:
                    if target is not None:
                        self._branch(at, target, active, mask)
                        return True
                    if mask is not EVERY and together is not Together.THREAD:
                        _wait_for_the_rest(mask, together)
                    if block.wgmma_registers and not written.isdisjoint(block.wgmma_registers):
                        raise Fault("a wgmma's register is overwritten before the wait")
                    run(block, mask)
                at += 1
        except Wait as wait:
            groups[at], self._waits[at] = active, str(wait)
            return at != start
        except Fault as fault:
            raise self._located(fault, program[at].text) from None
        self._join(at, active)
        return True

    def _branch(self, at: int, target: int, active: Mask, taken: Mask) -> None:
        self._branches += 1
        require(self._branches < _MOST_BRANCHES, "the block seems to loop for ever")
        self._join(target, taken)
        if taken is not active and (rest := _simplified(active & ~taken)) is not None:
            self._join(at + 1, rest)

    def _join(self, at: int, mask: Mask) -> None:
        self._groups[at] = _simplified(self._groups[at] | mask) if at in self._groups else mask
        self._waits.pop(at, None)

    def _located(self, fault: Fault, text: str) -> Fault:
        return Fault(f"{fault}\n  at: {text}\n  in block {self.block.index}")


def _simplified(mask: Mask) -> Mask | None:
    count = np.count_nonzero(mask)
    return EVERY if count == THREADS else mask if count else None


def _wait_for_the_rest(mask: Mask, together: Together) -> None:
    warps = mask.reshape(WARPS, LANES)
    if together is Together.BLOCK or (warps.any(1) != warps.all(1)).any():
        raise Wait(f"waits for threads of its {together.name.lower()} that went another way")

"""What a running cluster and its blocks hold. A block with no cluster is a cluster of one."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emulator._fault import Fault, require
from emulator._host import Launch
from emulator._memory import LANES, THREADS, WARPS, GlobalMemory, SharedMemory

Mask = np.ndarray  # which threads run an instruction

EVERY = np.ones(THREADS, bool)  # fast paths look for this very object
THREAD = np.arange(THREADS)
WARP, LANE = np.divmod(THREAD, LANES)
RANK_SHIFT = 24  # mapa puts a block's rank, plus one, above these bits of a shared address
_MOST_AGENTS = 512


def uniform(values: np.ndarray) -> int:
    require((values == values[0]).all(), "threads disagree on an operand that must be uniform")
    return int(values[0])


class Mbarrier:
    def __init__(self, agent: int, count: int) -> None:
        self.agent, self.count = agent, count
        self.phase = 0  # how many have completed
        self.missing_arrivals, self.missing_bytes = count, 0
        self.arrived = np.zeros(_MOST_AGENTS, np.int32)  # the clock of all arrivals so far
        self.completed = self.arrived.copy()  # and of those in completed phases
        self.last_copy = 0  # the phase with whose completion the latest copy lands

    def join(self, clock: np.ndarray) -> None:
        """Puts an arrival or a copy, with its sender's clock, in the current phase."""
        require(
            clock[self.agent] >= self.phase,
            "race on a barrier: nothing keeps this from counting towards its previous phase",
        )
        np.maximum(self.arrived, clock, out=self.arrived)

    def update(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.missing_arrivals -= arrivals
        self.missing_bytes += expected_bytes
        require(self.missing_arrivals >= 0, "more arrivals than the mbarrier's phase expects")
        require(abs(self.missing_bytes) < 2**20, "more bytes than an mbarrier can count")
        if self.missing_arrivals == self.missing_bytes == 0:
            self.phase += 1
            self.missing_arrivals = self.count
            self.arrived[self.agent] = self.phase
            self.completed = self.arrived.copy()


class Accumulator:
    """Stands in a register for the result of a wgmma. `mov` passes it on without reading it."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.awaited = values, False

    def view(self, dtype: Any) -> np.ndarray:
        require(self.awaited, "a wgmma's accumulator is read before the wait")
        return self.values.view(dtype)


class Wgmma(NamedTuple):
    group: int
    registers: frozenset[int]
    results: list[Accumulator]
    offsets: np.ndarray  # what it reads of shared memory


class Copy(NamedTuple):
    """A cp.async, or a bulk store. Each thread groups and awaits its own."""

    text: str
    threads: np.ndarray
    groups: np.ndarray  # [threads]
    offsets: np.ndarray  # [threads, bytes] of shared memory


@dataclass
class CopyQueue:
    copies: list[Copy] = field(default_factory=list)
    committed: np.ndarray = field(default_factory=lambda: np.zeros(THREADS, int))

    def add(self, text: str, threads: np.ndarray, offsets: np.ndarray) -> None:
        self.copies.append(Copy(text, threads, self.committed[threads], offsets))

    def pop_awaited(self, mask: Mask, newest_left: int) -> list[Copy]:
        awaited, left = [], []
        for copy in self.copies:
            done = mask[copy.threads] & (copy.groups < self.committed[copy.threads] - newest_left)
            for chosen, copies in (done, awaited), (~done, left):
                if chosen.any():
                    copies.append(Copy(copy.text, *(array[chosen] for array in copy[1:])))
        self.copies = left
        return awaited


class Cluster:
    def __init__(self, launch: Launch, memory: GlobalMemory, origin: tuple[int, ...]) -> None:
        self.launch, self.memory, self.origin = launch, memory, origin
        size = math.prod(launch.cluster)
        self.clocks = np.eye(size * WARPS, _MOST_AGENTS, dtype=np.int32)
        self._agents = size * WARPS
        self.barrier = self.new_mbarrier(size)  # barrier.cluster behaves as one
        self.blocks = [Block(self, rank) for rank in range(size)]

    def new_mbarrier(self, count: int) -> Mbarrier:
        self._agents += 1
        require(self._agents <= _MOST_AGENTS, "more mbarriers than are modelled")
        return Mbarrier(self._agents - 1, count)

    def running_block(self, rank: int) -> "Block":
        require(0 <= rank < len(self.blocks), f"the cluster has no block of rank {rank}")
        require(not self.blocks[rank].exited, f"the block of rank {rank} has exited")
        return self.blocks[rank]


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster, self.rank = cluster, rank
        self.place = np.unravel_index(rank, cluster.launch.cluster, order="F")
        self.index = tuple(int(x) for x in np.add(cluster.origin, self.place))
        self.warps = rank * WARPS + np.arange(WARPS)  # as agents
        self.warp_of = self.warps[WARP]  # each thread
        self.shared = SharedMemory(cluster.launch.shared_bytes, cluster.clocks, rank * WARPS)
        self.registers: list[Any] = []  # arrays over threads, which are never changed in place
        self.mbarriers: dict[int, Mbarrier] = {}
        self.loads, self.stores = CopyQueue(), CopyQueue()
        self.wgmmas: list[Wgmma] = []
        self.wgmma_groups = 0
        self.wgmma_registers: frozenset[int] = frozenset()
        self.cluster_arrivals = 0
        self.visits = np.zeros(_MOST_AGENTS, np.int32)  # when other blocks last arrived here
        self.exited = False

    def active_warps(self, mask: Mask) -> np.ndarray:
        return self.warps[mask.reshape(WARPS, LANES).any(1)]

    def release(self, warps: np.ndarray) -> np.ndarray:
        """A clock that comes after all that `warps` did so far, and before what they do next."""
        clock = self.cluster.clocks[warps].max(0)
        self.cluster.clocks[warps, warps] += 1
        return clock

    def acquire(self, warps: np.ndarray, clock: np.ndarray) -> None:
        self.cluster.clocks[warps] = np.maximum(self.cluster.clocks[warps], clock)

    def resolve(self, address: int) -> tuple["Block", int]:
        """The block that a shared::cluster address lies in, and the address there."""
        rank, local = divmod(address, 1 << RANK_SHIFT)
        return self.cluster.running_block(rank - 1) if rank else self, local

    def mbarrier(self, address: int) -> Mbarrier:
        if address not in self.mbarriers:
            raise Fault(f"no mbarrier was initialized at {address:#x} in rank {self.rank}")
        return self.mbarriers[address]

    def exit(self) -> None:
        for copy in self.loads.copies + self.stores.copies:
            raise Fault(f"a copy is in flight at exit: {copy.text}")
        require(not self.wgmmas, "a wgmma is in flight at exit")
        known = self.cluster.clocks[self.warps].max(0)
        for address, mbarrier in self.mbarriers.items():
            awaited = known[mbarrier.agent] >= mbarrier.last_copy
            require(awaited, f"a copy is in flight at exit, to the mbarrier at {address:#x}")
        require((known >= self.visits).all(), "it may have exited when another block arrives here")
        self.exited = True

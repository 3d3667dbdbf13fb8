"""Global and shared memory. The latter remembers who touched each byte, to find races.

Order is tracked with vector clocks. An agent is a warp, or an mbarrier, whose time is its phase.
Each warp has a clock that holds, for every agent, the latest time that it is known to come after.
"""

from collections.abc import Sequence

import numpy as np

from emulator._fault import Fault, require

THREADS, WARPS, LANES = 128, 4, 32
SHARED_BASE = 1024  # a GPU keeps the addresses below for itself
SHARED_WINDOW = 1 << 56  # where shared memory lies among generic addresses
PARAMETER_WINDOW = 1 << 57
IN_FLIGHT = np.iinfo(np.int32).max  # the time of an asynchronous access that nobody has awaited

_BUFFER_BITS = 40
_random = np.random.default_rng(0)


def garbage(size: int) -> np.ndarray:
    return np.frombuffer(bytearray(_random.bytes(size)), np.uint8)


def buffer_address(index: int) -> int:
    # With room on both sides, so that a stray access is blamed on the right buffer.
    return (index << _BUFFER_BITS) + (1 << _BUFFER_BITS - 1)


def require_aligned(addresses: np.ndarray | int, alignment: int) -> None:
    if np.any(addresses % alignment):
        raise Fault(f"misaligned address: not a multiple of {alignment}")


def spans(addresses: np.ndarray, size: int) -> np.ndarray:
    """The address of each byte of naturally aligned accesses, along a new axis."""
    require_aligned(addresses, size)
    return addresses[..., None] + np.arange(size)


class GlobalMemory:
    def __init__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        self._buffers = [x.reshape(-1).view(np.uint8) for x in (*inputs, *outputs)]
        self._inputs = len(inputs)

    def read(self, addresses: np.ndarray) -> np.ndarray:
        data = np.empty(addresses.shape, np.uint8)
        for index, chosen, offsets in self._locate(addresses):
            data[chosen] = self._buffers[index][offsets]
        return data

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        for index, chosen, offsets in self._locate(addresses):
            require(index >= self._inputs, f"a store to buffer {index}, which is an input")
            self._buffers[index][offsets] = data[chosen]
            agree = (self._buffers[index][offsets] == data[chosen]).all()
            require(agree, "threads store different values at one global address")

    def _locate(self, addresses: np.ndarray) -> list[tuple[int, np.ndarray | slice, np.ndarray]]:
        if not addresses.size:
            return []
        first, last = int(addresses.min()) >> _BUFFER_BITS, int(addresses.max()) >> _BUFFER_BITS
        require(first >= 0 and last < len(self._buffers), "out of bounds: in no global buffer")
        found = []
        for index in range(first, last + 1):
            chosen = slice(None) if first == last else addresses >> _BUFFER_BITS == index
            offsets, size = addresses[chosen] - buffer_address(index), len(self._buffers[index])
            if not offsets.size:
                continue
            if offsets.min() < 0 or offsets.max() >= size:
                stray = offsets.min() if offsets.min() < 0 else offsets.max()
                raise Fault(f"out of bounds: byte {stray} of buffer {index}, which has {size}")
            found.append((index, chosen, offsets))
        return found


class SharedMemory:
    """One block's. `warps` are agents, of any block, in an array that broadcasts to `offsets`."""

    def __init__(self, size: int, clocks: np.ndarray, first_warp: int) -> None:
        self._data = garbage(size)
        self._clocks = clocks  # [warps of the cluster, agents]
        self._own_warps = slice(first_warp, first_warp + WARPS)
        self._writer = np.zeros(size, np.intp)
        self._written_at = np.zeros(size, np.int32)
        self._read_at = np.zeros((size, WARPS), np.int32)
        self._unfenced = np.zeros(size, bool)

    def offsets(self, addresses: np.ndarray) -> np.ndarray:
        offsets, size = addresses - SHARED_BASE, len(self._data)
        if offsets.min() < 0 or offsets.max() >= size:
            stray = offsets.min() if offsets.min() < 0 else offsets.max()
            raise Fault(f"out of bounds: byte {stray} of shared memory, which has {size}")
        return offsets

    def read(self, offsets: np.ndarray, warps: np.ndarray) -> np.ndarray:
        self.require_after_writes(offsets, warps, "reads")
        at = offsets, warps % WARPS  # an asynchronous read of the same bytes stays in flight
        self._read_at[at] = np.maximum(self._read_at[at], self._clocks[warps, warps])
        return self._data[offsets]

    def write(self, offsets: np.ndarray, warps: np.ndarray, data: np.ndarray) -> None:
        self.start_write(offsets, warps, data)
        self.finish_write(offsets, warps)

    def start_read(self, offsets: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """A read by TMA or wgmma, which lasts until `finish_read`."""
        self.require_after_writes(offsets, warps, "reads")
        require(
            not self._unfenced[offsets].any(),
            "race in shared memory: no fence.proxy.async since a thread wrote what this reads",
        )
        self.prolong_read(offsets, warps)
        return self._data[offsets]

    def prolong_read(self, offsets: np.ndarray, warps: np.ndarray) -> None:
        self._read_at[offsets, warps % WARPS] = IN_FLIGHT

    def finish_read(self, offsets: np.ndarray, warps: np.ndarray) -> None:
        self._read_at[offsets, warps % WARPS] = self._clocks[warps, warps]

    def start_write(self, offsets: np.ndarray, warps: np.ndarray, data: np.ndarray) -> None:
        """Until `finish_write` nobody may touch these bytes, so the data can go in at once."""
        self.require_after_writes(offsets, warps, "overwrites")
        unordered = self._read_at[offsets] > self._clocks[warps, self._own_warps]
        if unordered.any():
            *where, reader = np.argwhere(unordered)[0]
            pending = self._read_at[offsets[tuple(where)], reader] == IN_FLIGHT
            other = _warp_name(self._own_warps.start + reader)
            why = "is still reading asynchronously" if pending else "read, with no barrier between"
            raise _race(offsets, warps, tuple(where), "overwrites", f"{other} {why}")
        self._data[offsets] = data
        agree = (self._data[offsets] == data).all()
        require(agree, "race in shared memory: threads store different values at one address")
        self._writer[offsets], self._written_at[offsets] = warps, IN_FLIGHT

    def finish_write(self, offsets: np.ndarray, warps: np.ndarray) -> None:
        self._writer[offsets], self._written_at[offsets] = warps, self._clocks[warps, warps]
        self._unfenced[offsets] = True

    def finish_write_at_phase(self, offsets: np.ndarray, mbarrier: int, phase: int) -> None:
        self._writer[offsets], self._written_at[offsets] = mbarrier, phase
        self._unfenced[offsets] = False

    def fence_async_proxy(self, warps: np.ndarray) -> None:
        """Shows TMA and wgmma the writes that come before any of `warps`."""
        offsets = np.flatnonzero(self._unfenced)
        known = self._clocks[warps].max(0)[self._writer[offsets]]
        self._unfenced[offsets] = self._written_at[offsets] > known

    def require_after_writes(self, offsets: np.ndarray, warps: np.ndarray, verb: str) -> None:
        unordered = self._written_at[offsets] > self._clocks[warps, self._writer[offsets]]
        if not unordered.any():
            return
        where = tuple(np.argwhere(unordered)[0])
        offset = np.broadcast_to(offsets, unordered.shape)[where]
        writer = self._writer[offset]
        if writer >= len(self._clocks):
            why = "a TMA copy writes, with no wait on its mbarrier between"
        elif self._written_at[offset] == IN_FLIGHT:
            why = f"a cp.async of {_warp_name(writer)} writes, with no wait between"
        else:
            why = f"{_warp_name(writer)} wrote, with no barrier between"
        raise _race(offsets, warps, where, verb, why)


def _race(
    offsets: np.ndarray, warps: np.ndarray, where: tuple[int, ...], verb: str, why: str
) -> Fault:
    offset, warp = (x[where] for x in np.broadcast_arrays(offsets, warps))
    return Fault(f"race in shared memory: {_warp_name(warp)} {verb} byte {offset}, which {why}")


def _warp_name(agent: int) -> str:
    rank, warp = divmod(agent, WARPS)
    return f"warp {warp} of rank {rank}" if rank else f"warp {warp}"

"""Barriers of blocks and of clusters, mbarriers, and fences."""

import numpy as np

from emulator._decode import Operands, Run, Together, instruction, nothing
from emulator._fault import Wait, require
from emulator._memory import THREADS, spans
from emulator._state import Block, Mask, Mbarrier, uniform

_ORDER = "(?:.release|.acquire)?(?:.cta|.cluster)?"
_LOCAL = ".shared(?:::cta)?.b64"


@instruction("(?:bar|barrier)(?:.cta)?.sync(?:.aligned)?", Together.BLOCK)
def _synchronize(operands: Operands) -> Run:
    name, *rest = operands.expect(1, 2)
    index, count = (operands.reader(text, "u32") for text in (name, *(rest or [str(THREADS)])))

    def run(block: Block, mask: Mask) -> None:
        require(uniform(index(block)) < 16, "a block has only 16 barriers")
        require(uniform(count(block)) == THREADS, "a barrier of part of a block is not modelled")
        block.acquire(block.warps, block.release(block.warps))

    return run


@instruction("barrier.cluster.arrive(?:.release|.relaxed)?(?:.aligned)?", Together.BLOCK)
def _arrive_in_cluster(operands: Operands) -> Run:
    def run(block: Block, mask: Mask) -> None:
        barrier = block.cluster.barrier
        require(barrier.phase == block.cluster_arrivals, "a second arrival with no wait between")
        block.cluster_arrivals += 1
        barrier.join(block.release(block.warps))
        barrier.update(arrivals=1)

    operands.expect(0)
    return run


@instruction("barrier.cluster.wait(?:.acquire)?(?:.aligned)?", Together.BLOCK)
def _wait_for_cluster(operands: Operands) -> Run:
    def run(block: Block, mask: Mask) -> None:
        if block.cluster.barrier.phase < block.cluster_arrivals:
            raise Wait("waits for the rest of its cluster")
        block.acquire(block.warps, block.cluster.barrier.completed)

    operands.expect(0)
    return run


@instruction(f"mbarrier.init{_LOCAL}")
def _initialize(operands: Operands) -> Run:
    address, count = operands.address(operands.expect(2)[0]), operands.reader(operands[1], "u32")

    def run(block: Block, mask: Mask) -> None:
        for thread in np.flatnonzero(mask):
            at, arrivals = address(block)[[thread]], int(count(block)[thread])
            require(0 < arrivals < 2**20, f"an mbarrier cannot count {arrivals} arrivals")
            offsets = block.shared.offsets(spans(at, 8))
            block.shared.write(offsets, block.warp_of[[thread]], np.zeros((1, 8), np.uint8))
            block.mbarriers[int(at[0])] = block.cluster.new_mbarrier(arrivals)

    return run


@instruction(f"mbarrier.inval{_LOCAL}")
def _invalidate(operands: Operands) -> Run:
    address = operands.address(operands.expect(1)[0])

    def run(block: Block, mask: Mask) -> None:
        for at in np.unique(address(block)[mask]).tolist():
            mbarrier = block.mbarrier(at)
            known = block.cluster.clocks[block.active_warps(mask), mbarrier.agent].min()
            require(known >= mbarrier.last_copy, "a copy to the mbarrier is in flight")
            del block.mbarriers[at]

    return run


@instruction(f"mbarrier.arrive(.expect_tx|.noComplete)?{_ORDER}.shared(?:::cta|::cluster)?.b64")
def _arrive(operands: Operands, variant: str) -> Run:
    state, location, *rest = operands.expect(3) if variant else operands.expect(2, 3)
    operands.writer(state, "b64")  # it keeps its garbage: only waits on a parity are modelled
    address, amount = operands.address(location), operands.reader(rest[0] if rest else "1", "u32")

    def run(block: Block, mask: Mask) -> None:
        addresses = address(block)
        for at in np.unique(addresses[mask]).tolist():
            arriving = mask & (addresses == at)
            warps, total = block.active_warps(arriving), int(amount(block)[arriving].sum())
            owner, mbarrier = _find(block, warps, at)
            clock = block.release(warps)
            mbarrier.join(clock)
            if owner is not block:
                owner.visits[warps] = clock[warps]
            if variant == ".expect_tx":
                mbarrier.update(np.count_nonzero(arriving), total)
            else:
                mbarrier.update(total)

    return run


@instruction(f"mbarrier.(expect|complete)_tx(?:.relaxed)?{_ORDER}{_LOCAL}")
def _count_bytes(operands: Operands, verb: str) -> Run:
    address, amount = operands.address(operands.expect(2)[0]), operands.reader(operands[1], "u32")

    def run(block: Block, mask: Mask) -> None:
        _, mbarrier = _find(block, block.active_warps(mask), uniform(address(block)[mask]))
        total = int(amount(block)[mask].sum())
        mbarrier.update(expected_bytes=total if verb == "expect" else -total)

    return run


@instruction(f"mbarrier.(?:try|test)_wait.parity{_ORDER}{_LOCAL}")
def _wait(operands: Operands) -> Run:
    """Answers only when the answer is yes, which spares the loop around it."""
    destination, location, parity_text, *_ = operands.expect(3, 4)
    write, address = operands.writer(destination, "pred"), operands.address(location)
    parity = operands.reader(parity_text, "u32")

    def run(block: Block, mask: Mask) -> None:
        warps = block.active_warps(mask)
        owner, mbarrier = _find(block, warps, uniform(address(block)[mask]))
        require(owner is block, "a wait on another block's mbarrier")
        if mbarrier.phase % 2 == uniform(parity(block)[mask]) % 2:
            raise Wait(
                f"waits for {mbarrier.missing_arrivals} arrivals "
                f"and {mbarrier.missing_bytes} bytes in phase {mbarrier.phase}"
            )
        block.acquire(warps, mbarrier.completed)
        write(block, mask, mask)

    return run


def _find(block: Block, warps: np.ndarray, address: int) -> tuple[Block, Mbarrier]:
    owner, local = block.resolve(address)
    mbarrier = owner.mbarrier(local)
    # Its initialization must come first.
    owner.shared.require_after_writes(owner.shared.offsets(np.array([local])), warps, "uses")
    return owner, mbarrier


@instruction("fence.proxy.async(?:.shared::cta|.shared::cluster)?")
def _fence_async_proxy(operands: Operands) -> Run:
    operands.expect(0)
    return lambda block, mask: block.shared.fence_async_proxy(block.active_warps(mask))


@instruction(
    """fence.mbarrier_init.release.cluster | fence.proxy.async.global | membar.(?:cta|gl|sys)
    | fence(?:.sc|.acq_rel|.acquire|.release)?.(?:cta|cluster|gpu|sys)
    | griddepcontrol.(?:wait|launch_dependents)"""
)
def _fence(operands: Operands) -> Run:
    operands.expect(0)
    return nothing

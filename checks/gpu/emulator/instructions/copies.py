"""Asynchronous copies: cp.async, and the bulk copies of the tensor memory accelerator (TMA)."""

import re
from collections.abc import Callable

import numpy as np

from emulator._decode import PARAMETER_SHIFT, Operands, Reader, Run, instruction
from emulator._fault import Fault, require
from emulator._host import TensorMap
from emulator._memory import PARAMETER_WINDOW, require_aligned, spans
from emulator._state import Block, Mask

_SHARED = "shared::(?:cta|cluster)"
_SIGNAL = "mbarrier::complete_tx::bytes(.multicast::cluster)?"

# Given a thread and its shared address: each byte's shared address, its global address, and
# whether it lies inside the tensor.
_Layout = Callable[[Block, int, int], tuple[np.ndarray, np.ndarray, np.ndarray]]


def swizzled(addresses: np.ndarray, swizzle: int) -> np.ndarray:
    return addresses ^ (addresses >> 7 & swizzle // 16 - 1) << 4


@instruction("cp.async.(ca|cg).shared(?:::cta)?.global(?:.L2::(?:64|128|256)B)?")
def _copy(operands: Operands, cache: str) -> Run:
    operands.expect(3, 4)
    destination, source = map(operands.address, operands[:2])
    require(operands[2] in (("16",) if cache == "cg" else ("4", "8", "16")), "unknown size")
    size, source_size = int(operands[2]), _source_size(operands)

    def run(block: Block, mask: Mask) -> None:
        threads = np.flatnonzero(mask)
        sources, sizes = source(block)[threads], source_size(block)[threads]
        require(sizes.max() <= size, "the source size exceeds the copy's")
        require_aligned(sources[sizes > 0], size)
        is_read = np.arange(size) < sizes[:, None]
        data = np.zeros(is_read.shape, np.uint8)
        data[is_read] = block.cluster.memory.read((sources[:, None] + np.arange(size))[is_read])
        offsets = block.shared.offsets(spans(destination(block)[threads], size))
        block.shared.start_write(offsets, block.warp_of[threads, None], data)
        block.loads.add(operands.text, threads, offsets)

    return run


def _source_size(operands: Operands) -> Reader:
    register = operands.register(operands[-1].removeprefix("!"))
    if register and register.bits == 1:
        ignored, size = operands.reader(operands[-1], "pred"), int(operands[2])
        return lambda block: np.where(ignored(block), 0, size)
    return operands.reader(operands[-1], "u32")


@instruction("cp.async(.bulk)?.commit_group")
def _commit(operands: Operands, bulk: str) -> Run:
    def run(block: Block, mask: Mask) -> None:
        (block.stores if bulk else block.loads).committed += mask

    operands.expect(0)
    return run


@instruction("cp.async.wait_(group|all)")
def _wait(operands: Operands, which: str) -> Run:
    operands.expect(1 if which == "group" else 0)
    newest_left = int(operands[0], 0) if which == "group" else 0

    def run(block: Block, mask: Mask) -> None:
        if which == "all":
            block.loads.committed += mask
        for copy in block.loads.pop_awaited(mask, newest_left):
            block.shared.finish_write(copy.offsets, block.warp_of[copy.threads, None])

    return run


@instruction("cp.async.bulk.wait_group(?:.read)?")
def _wait_for_stores(operands: Operands) -> Run:
    newest_left = int(operands.expect(1)[0], 0)

    def run(block: Block, mask: Mask) -> None:
        for copy in block.stores.pop_awaited(mask, newest_left):
            block.shared.finish_read(copy.offsets, block.warp_of[copy.threads, None])
        for copy in block.stores.copies:
            block.shared.prolong_read(copy.offsets, block.warp_of[copy.threads, None])

    return run


@instruction(f"cp.async.bulk(?:.tensor.([1-5])d)?.{_SHARED}.global(?:.tile)?.{_SIGNAL}")
def _bulk_load(operands: Operands, rank: str, multicast: str) -> Run:
    operands.expect(3 + (not rank) + bool(multicast))
    destination, layout = operands.address(operands[0]), _layout(operands, operands[1], rank)
    signal = operands.address(operands[2 if rank else 3])
    receivers = operands.reader(operands[-1], "b16") if multicast else None

    def run(block: Block, mask: Mask) -> None:
        for thread in np.flatnonzero(mask):
            owner, start = block.resolve(int(destination(block)[thread]))
            signalled, address = block.resolve(int(signal(block)[thread]))
            require(owner is signalled, "the mbarrier is in another block than the destination")
            shared, sources, inside = layout(block, thread, start)
            data = np.zeros(len(shared), np.uint8)
            data[inside] = block.cluster.memory.read(sources[inside])
            ranks = int(receivers(block)[thread]) if receivers else 1 << owner.rank
            for receiver in range(ranks.bit_length()):
                if ranks >> receiver & 1:
                    target = block.cluster.running_block(receiver)
                    _deliver(target, block.warp_of[[thread]], shared, data, address)

    return run


def _deliver(
    block: Block, senders: np.ndarray, shared: np.ndarray, data: np.ndarray, signal: int
) -> None:
    offsets, mbarrier = block.shared.offsets(shared), block.mbarrier(signal)
    block.shared.start_write(offsets, senders, data)
    mbarrier.join(block.release(senders))
    mbarrier.last_copy = mbarrier.phase + 1
    block.shared.finish_write_at_phase(offsets, mbarrier.agent, mbarrier.last_copy)
    mbarrier.update(expected_bytes=-len(data))


@instruction("cp.async.bulk(?:.tensor.([1-5])d)?.global.shared::cta(?:.tile)?.bulk_group")
def _bulk_store(operands: Operands, rank: str) -> Run:
    operands.expect(2 if rank else 3)
    layout, source = _layout(operands, operands[0], rank), operands.address(operands[1])

    def run(block: Block, mask: Mask) -> None:
        for thread in np.flatnonzero(mask):
            shared, destinations, inside = layout(block, thread, int(source(block)[thread]))
            offsets = block.shared.offsets(shared)
            data = block.shared.start_read(offsets, block.warp_of[[thread]])
            block.cluster.memory.write(destinations[inside], data[inside])
            block.stores.add(operands.text, np.array([thread]), offsets[None])

    return run


def _layout(operands: Operands, text: str, rank: str) -> _Layout:
    return _box(operands, text, int(rank)) if rank else _contiguous(operands, text)


def _contiguous(operands: Operands, text: str) -> _Layout:
    address, size = operands.address(text), operands.reader(operands[2], "u32")

    def layout(block: Block, thread: int, start: int) -> tuple[np.ndarray, ...]:
        first, count = address(block)[thread], int(size(block)[thread])
        require_aligned(np.array([start, first]), 16)
        require(count % 16 == 0 and 0 < count < 2**20, f"a bulk copy of {count} bytes")
        return start + np.arange(count), first + np.arange(count), np.ones(count, bool)

    return layout


def _box(operands: Operands, text: str, rank: int) -> _Layout:
    if not (parts := re.fullmatch(r"\[([^,]+), ?(\{.*\}) ?\]", text)):
        raise Fault(f"unknown operand {text}")
    descriptor, corner = operands.address(f"[{parts[1]}]"), operands.readers(parts[2], "s32")[::-1]
    require(len(corner) == rank, "wrong number of coordinates")

    def layout(block: Block, thread: int, start: int) -> tuple[np.ndarray, ...]:
        tensor = _tensor_map(block, int(descriptor(block)[thread]))
        require(len(tensor.box) == rank, f"the descriptor has {len(tensor.box)} axes")
        firsts = [int(read(block)[thread]) for read in corner]
        require_aligned(firsts[-1] * tensor.element_bytes, 16)
        # The pattern follows the address, so a box that starts within one would come out shifted.
        require_aligned(start, 8 * tensor.swizzle)
        addresses, inside = np.array(tensor.address), np.array(True)
        for first, count, length, stride in zip(
            firsts, tensor.box, tensor.shape, tensor.strides, strict=True
        ):
            indices = first + np.arange(count)
            addresses = addresses[..., None] + indices * stride
            inside = inside[..., None] & (indices >= 0) & (indices < length)
        addresses = (addresses[..., None] + np.arange(tensor.element_bytes)).ravel()
        row_bytes = tensor.box[-1] * tensor.element_bytes
        require(
            tensor.swizzle in (16, row_bytes), "rows narrower than the swizzle are not modelled"
        )
        shared = swizzled(start + np.arange(len(addresses)), tensor.swizzle)
        return shared, addresses, inside.repeat(tensor.element_bytes)

    return layout


def _tensor_map(block: Block, address: int) -> TensorMap:
    index, offset = divmod(address - PARAMETER_WINDOW, 1 << PARAMETER_SHIFT)
    descriptors = dict(enumerate(block.cluster.launch.parameters)).get(index)
    require(isinstance(descriptors, dict) and offset in descriptors, "no descriptor lies there")
    return descriptors[offset]

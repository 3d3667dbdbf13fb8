"""Loads and stores that threads make themselves."""

import numpy as np

from emulator._decode import (
    DTYPES,
    PARAMETER_SHIFT,
    Operands,
    Run,
    Together,
    instruction,
    nothing,
)
from emulator._fault import require
from emulator._memory import LANES, PARAMETER_WINDOW, SHARED_WINDOW, THREADS, WARPS, spans
from emulator._state import EVERY, RANK_SHIFT, Block, Mask, uniform

_SPACE = "(?:.(global|shared)(?:::cta)?)?"
_HINTS = """(?: .(?:nc|ca|cg|cs|lu|cv|wb|wt) | .L1::no_allocate
    | .L[12]::evict_(?:normal|unchanged|first|last) | .L2::(?:64|128|256)B )*"""
_DATA = "(?:.v([248]))?.([bsu](?:8|16|32|64)|f32|f64)"
_WINDOWS = {"global": 0, "param": 0, "shared": SHARED_WINDOW}


@instruction("cvta(.to)?.(global|shared|param)(?:::cta|::cluster|::entry)?.u64")
def _convert_address(operands: Operands, from_generic: str, space: str) -> Run:
    offset = -_WINDOWS[space] if from_generic else _WINDOWS[space]
    return operands.elementwise(lambda address: address + offset, "s64", "s64")


@instruction("mapa(?:.shared::cluster)?.(u32|u64)")
def _map_to_block(operands: Operands, kind: str) -> Run:
    others = ~DTYPES[kind].type(255 << RANK_SHIFT)
    return operands.elementwise(
        lambda address, rank: address & others | rank + 1 << RANK_SHIFT, kind, kind, "u32"
    )


@instruction("prefetch(?:.param|.const)?.tensormap | prefetch(?:.global)?.L[12]")
def _prefetch(operands: Operands) -> Run:
    operands.address(operands.expect(1)[0])
    return nothing


@instruction("ld.param(?:::entry)?.([bu]64)")
def _load_parameter(operands: Operands, kind: str) -> Run:
    destination, source = operands.expect(2)
    write, address = operands.writer(destination, kind), operands.address(source)

    def run(block: Block, mask: Mask) -> None:
        index, offset = divmod(uniform(address(block)) - PARAMETER_WINDOW, 1 << PARAMETER_SHIFT)
        value = block.cluster.launch.parameters[index]
        require(isinstance(value, int) and not offset, "the parameter is not an address")
        write(block, mask, np.full(THREADS, value, np.uint64))

    return run


@instruction(f"ld(?:.weak|.volatile)?{_SPACE}{_HINTS}{_DATA}")
def _load(operands: Operands, space: str, count: str, kind: str) -> Run:
    destination, source = operands.expect(2)
    writes, address = operands.writers(destination, kind), operands.address(source)
    require(len(writes) == int(count or 1), "wrong number of registers")
    size = len(writes) * DTYPES[kind].itemsize

    def run(block: Block, mask: Mask) -> None:
        data = np.zeros((THREADS, size), np.uint8)
        is_shared, addresses = _locate(block, space, address(block)[mask], size)
        if is_shared:
            data[mask] = block.shared.read(addresses, block.warp_of[mask, None])
        else:
            data[mask] = block.cluster.memory.read(addresses)
        for write, values in zip(writes, data.view(DTYPES[kind]).T.copy(), strict=True):
            write(block, mask, values)

    return run


@instruction(f"st(?:.weak|.volatile)?{_SPACE}{_HINTS}{_DATA}")
def _store(operands: Operands, space: str, count: str, kind: str) -> Run:
    destination, source = operands.expect(2)
    address, reads = operands.address(destination), operands.readers(source, kind)
    require(len(reads) == int(count or 1), "wrong number of registers")
    size = len(reads) * DTYPES[kind].itemsize

    def run(block: Block, mask: Mask) -> None:
        data = np.array([read(block) for read in reads]).T.copy().view(np.uint8)[mask]
        is_shared, addresses = _locate(block, space, address(block)[mask], size)
        if is_shared:
            block.shared.write(addresses, block.warp_of[mask, None], data)
        else:
            block.cluster.memory.write(addresses, data)

    return run


def _locate(block: Block, space: str, addresses: np.ndarray, size: int) -> tuple[bool, np.ndarray]:
    """Whether it is shared memory, and each byte's offset there or its global address."""
    if not space and addresses[0] & SHARED_WINDOW:
        space, addresses = "shared", addresses - SHARED_WINDOW
    if space == "shared":
        return True, block.shared.offsets(spans(addresses, size))
    return False, spans(addresses, size)


_MATRICES = ".sync.aligned(?:.m8n8.x([124])|.x([124]).m8n8)(.trans)?(.shared(?:::cta)?)?.b16"


@instruction(f"ldmatrix{_MATRICES}", Together.WARP)
def _load_matrices(
    operands: Operands, count: str, or_count: str, transpose: str, space: str
) -> Run:
    destination, source = operands.expect(2)
    writes, address = operands.writers(destination, "b32"), operands.address(source)
    require(len(writes) == int(count or or_count), "wrong number of registers")

    def run(block: Block, mask: Mask) -> None:
        active, offsets = _rows(block, mask, space, address(block), len(writes))
        matrices = np.zeros((len(writes), WARPS, 8, 8), np.uint16)
        data = block.shared.read(offsets, block.warps[active, None, None])
        matrices[:, active] = np.ascontiguousarray(data).view(np.uint16)
        for write, matrix in zip(writes, matrices.mT if transpose else matrices, strict=True):
            write(block, mask, matrix.ravel())

    return run


@instruction(f"stmatrix{_MATRICES}", Together.WARP)
def _store_matrices(
    operands: Operands, count: str, or_count: str, transpose: str, space: str
) -> Run:
    destination, source = operands.expect(2)
    address, reads = operands.address(destination), operands.readers(source, "b32")
    require(len(reads) == int(count or or_count), "wrong number of registers")

    def run(block: Block, mask: Mask) -> None:
        active, offsets = _rows(block, mask, space, address(block), len(reads))
        matrices = np.array([read(block) for read in reads]).view(np.uint16)
        matrices = matrices.reshape(-1, WARPS, 8, 8)[:, active]
        data = (matrices.mT if transpose else matrices).copy().view(np.uint8)
        block.shared.write(offsets, block.warps[active, None, None], data)

    return run


def _rows(
    block: Block, mask: Mask, space: str, addresses: np.ndarray, count: int
) -> tuple[np.ndarray | slice, np.ndarray]:
    """The active warps, and the offsets of their matrices as [count, warps, rows, bytes]."""
    active = slice(None) if mask is EVERY else mask[::LANES]
    addresses = (addresses if space else addresses - SHARED_WINDOW).reshape(WARPS, 4, 8)
    return active, block.shared.offsets(spans(addresses[active, :count].swapaxes(0, 1), 16))

"""Learns how a kernel is launched, by running the straight-line LLVM IR that would launch it."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from emulator._fault import Fault, require
from emulator._memory import buffer_address

# By the code that Mosaic's runtime gives to each type.
_ELEMENT_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}
_MOST_BUFFERS = 256
_LAUNCHERS = ("mosaic_gpu_launch_kernel", "mosaic_gpu_build_kernel_spec")
_VALUE = re.compile(r"(?<= )(%\w+|-?\d+|undef|poison|null|zeroinitializer)(?=,|\)| to |$)")


class TensorMap(NamedTuple):
    """A TMA descriptor. The last axis is the contiguous one."""

    address: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle: int  # in bytes; 16 is none


class Launch(NamedTuple):
    grid: tuple[int, ...]  # in blocks
    cluster: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: list[int | dict[int, TensorMap]]  # an address, or descriptors by their offset


class _Pointer(NamedTuple):
    """Into the host's memory. An allocation is only ever indexed in one unit."""

    cells: dict[int, Any]
    index: int = 0

    def read(self, count: int) -> tuple[Any, ...]:
        return tuple(self.cells[self.index + offset] for offset in range(count))


@functools.cache
def read_launch(host: str) -> Launch:
    header, *lines = re.findall(r"(?ms)^define .*?^}", host)[0].splitlines()
    buffers = _Pointer({index: buffer_address(index) for index in range(_MOST_BUFFERS)})
    values: dict[str, Any] = {re.findall(r"%\w+", header)[-1]: buffers}
    for line in lines:
        name, _, text = re.sub(r", (align |!).*", "", line.strip()).rpartition(" = ")
        operands = [
            int(word) if word[-1].isdigit() and word[0] != "%" else values.get(word)
            for word in _VALUE.findall(text)
        ]
        if any(launcher in text for launcher in _LAUNCHERS):
            return _launch(operands)
        values[name] = _evaluate(text, operands)
    raise Fault("the host code launches nothing")


def _evaluate(text: str, operands: list[Any]) -> Any:
    match text.split()[0], operands:
        case "alloca", _:
            return _Pointer({})
        case "getelementptr", [_Pointer(cells, index), *_, offset]:
            return _Pointer(cells, index + offset)
        case "load", [_Pointer(cells, index)]:
            return cells if text.startswith("load [") else cells[index]
        case "store", [value, _Pointer(cells, index)]:
            cells[index] = value
        case "insertvalue", [fields, value, *path]:
            return {**(fields or {}), tuple(path): value}
        case "extractvalue", [fields, *path]:
            return fields[tuple(path)]
        case "ptrtoint" | "inttoptr", [value]:
            return value
        case "mul", [left, right]:
            return left * right
        case "add", [_Pointer() as pointer, 0]:
            return pointer
        case "add", [int(left), right]:
            return left + right
        case "call", [_Pointer(cells, index), *rest] if "@mosaic_gpu_init_tma_desc(" in text:
            cells[index] = _tensor_map(*rest)
        case _:
            raise Fault(f"unknown host code: {text}")
    return None


def _tensor_map(
    address: int,
    type_code: int,
    rank: int,
    shape: _Pointer,
    strides: _Pointer,
    swizzle: int,
    box: _Pointer,
) -> TensorMap:
    require(type_code in _ELEMENT_BYTES, "TMA of elements narrower than a byte is not modelled")
    size = _ELEMENT_BYTES[type_code]
    in_bytes = tuple(stride * size for stride in strides.read(rank))
    made = TensorMap(address, size, shape.read(rank), in_bytes, box.read(rank), max(swizzle, 16))
    row_bytes = made.box[-1] * size
    # The driver's rules, which are only checked at launch.
    require(
        1 <= rank <= 5
        and address % 16 == 0
        and in_bytes[-1] == size
        and all(stride % 16 == 0 and stride < 2**40 for stride in in_bytes[:-1])
        and all(0 < length <= 2**32 for length in made.shape)
        and all(0 < length <= 256 for length in made.box)
        and row_bytes % 16 == 0
        and (made.swizzle == 16 or row_bytes <= made.swizzle),
        f"the driver would refuse {made}",
    )
    return made


def _launch(operands: Sequence[Any]) -> Launch:
    grid, cluster, block = (tuple(operands[start : start + 3]) for start in (1, 4, 7))
    cluster = tuple(max(length, 1) for length in cluster)  # zeros stand for no cluster
    require(
        0 < grid[0] < 2**31 and all(0 < n < 2**16 for n in grid[1:]) and math.prod(cluster) <= 8,
        f"the driver would refuse a grid of {grid} in clusters of {cluster}",
    )
    pointers = next(x for x in operands[11:] if isinstance(x, _Pointer)).cells
    parameters = []
    for _, pointer in sorted(pointers.items()):
        (value,) = pointer.read(1)
        parameters.append(pointer.cells if isinstance(value, TensorMap) else value)
    return Launch(grid, cluster, block, operands[10], parameters)

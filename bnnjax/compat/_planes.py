"""Packs a checkpoint's codes [outputs, inputs] into a kernel, on the host and a slab at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnjax._core._bits import word_count
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import Code
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.deploy.files._container import aligned_empty

_SLAB_WEIGHTS = 2**19  # a slab's codes stay in the L2 cache while its planes are taken
_THREADS = 4


class Rows(NamedTuple):
    """Some outputs' weights."""

    codes: np.ndarray  # uint8 [outputs, inputs], whose low bits are the planes
    scale: np.ndarray  # [outputs, blocks]
    offset: np.ndarray | None = None


def words_of(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint32 [outputs, bits * words]: the transpose of a kernel's words."""
    outputs, inputs = codes.shape
    planes = np.zeros((outputs, bits, 4 * word_count(inputs)), np.uint8)
    for plane in range(bits):
        packed = np.packbits(codes & 1 << plane, axis=-1, bitorder="little")
        planes[:, plane, : packed.shape[-1]] = packed
    return planes.view("<u4").reshape(outputs, bits * word_count(inputs))


def kernel_of(
    read: Callable[[slice], Rows], shape: tuple[int, int], code: Code, block_size: int
) -> QuantizedArray:
    """The kernel [inputs, outputs] of a matrix of `shape` [outputs, inputs]."""
    outputs, inputs = shape

    def packed(rows: slice) -> list[np.ndarray]:
        codes, *parts = read(rows)
        return [words_of(codes, code.bits), *(part for part in parts if part is not None)]

    wholes = [aligned_empty((x.shape[1], outputs), x.dtype) for x in packed(slice(1))]
    step = max(_SLAB_WEIGHTS // inputs, 1)

    def fill(first: int) -> None:
        rows = slice(first, first + step)
        for whole, slab in zip(wholes, packed(rows), strict=True):
            whole[:, rows] = slab.T

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fill, range(0, outputs, step)))
    arrays: Any = jax.device_put(wholes)
    codes = PackedArray(arrays[0], inputs, code.bits, code.encoding, -2)
    return unchecked_quantized(codes, arrays[1], 0, *arrays[2:], blocking=Blocking(block_size, -2))

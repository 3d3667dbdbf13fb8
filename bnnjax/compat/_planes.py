"""Packs a checkpoint's codes [outputs, inputs] into a kernel, on the host and a slab at a time."""

from collections.abc import Callable

import jax
import numpy as np

from bnnjax._core._bits import word_count
from bnnjax._core._memory import aligned_empty
from bnnjax._core._tiles import Columns
from bnnjax.layers._packed_kernel import Format, PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel, can_prepare, in_slabs


def words_of(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint32 [outputs, bits * words]: the transpose of a kernel's words."""
    outputs, inputs = codes.shape
    planes = np.zeros((outputs, bits, 4 * word_count(inputs)), np.uint8)
    for plane in range(bits):
        packed = np.packbits(codes & 1 << plane, axis=-1, bitorder="little")
        planes[:, plane, : packed.shape[-1]] = packed
    return planes.view("<u4").reshape(outputs, bits * word_count(inputs))


def kernel_of(read: Callable[[slice], Columns], own: Format) -> PackedKernel:
    """A kernel that is prepared if it will run natively, and otherwise in the stored layout."""
    if can_prepare() and (prepared := PreparedKernel.from_columns(read, own)):
        return prepared
    inputs, outputs = own.arrangement.arranged

    def packed(some: slice) -> list[np.ndarray]:
        codes, *parts = read(some).multiplied_out()
        return [words_of(codes, own.code.bits), *(part for part in parts if part is not None)]

    wholes = [aligned_empty((x.shape[1], outputs), x.dtype) for x in packed(slice(1))]

    def fill(some: slice) -> None:
        for whole, slab in zip(wholes, packed(some), strict=True):
            whole[:, some] = slab.T

    in_slabs(fill, inputs, outputs)
    return PackedKernel.tree_unflatten(own, jax.device_put(wholes))

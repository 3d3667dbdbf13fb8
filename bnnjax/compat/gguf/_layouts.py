"""GGUF's types of tensor, and how each becomes codes, scales and offsets without loss.

A row of weights is a series of records of a fixed size. Every function here takes records as uint8
[count, bytes], and returns a row of numbers for each. A product of a float16 and a small integer
is exact in float32, so the scales of the K types are multiplied out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnnjax._core._code import BINARY, Code

Reading = Callable[[np.ndarray], np.ndarray]

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


class Layout(NamedTuple):
    """`weight = scale * code + offset`."""

    record_bytes: int
    code: Code
    block_size: int
    codes: Reading  # in their low bits, as `code` spells them
    scales: Reading
    offsets: Reading | None = None


def _fields(data: np.ndarray, bits: int, group: int) -> np.ndarray:
    """For each group of `group` bytes: the lowest `bits` of every byte, then the next bits up."""
    if group == bits == 1:
        return np.unpackbits(data, axis=-1, bitorder="little")
    flat = np.ascontiguousarray(data).reshape(-1, group)
    # NumPy is slow to move short rows, unless it takes each for one item.
    parts = [(flat >> low & 2**bits - 1).view(f"V{group}") for low in range(0, 8, bits)]
    return np.concatenate(parts, axis=1).view(np.uint8).reshape(len(data), -1)


def _half(records: np.ndarray, at: int) -> np.ndarray:
    return records[:, at : at + 2].view(np.float16)


def _times(records: np.ndarray, at: int, integers: np.ndarray) -> np.ndarray:
    return _half(records, at).astype(np.float32) * integers


def _five_bits(low: np.ndarray, high: np.ndarray, group: int, high_group: int) -> np.ndarray:
    return _fields(low, 4, group) | _fields(high, 1, high_group) * 16


def _trits(records: np.ndarray) -> np.ndarray:
    """A byte is a fraction in base 3. Multiplying by 3 moves its next digit to the front."""
    groups = ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    moved = [records[:, a:b] * 3**i for a, b, digits in groups for i in range(digits)]
    fractions = np.concatenate(moved, axis=1)
    return (fractions > 85).view(np.uint8) + (fractions > 170)


def _q3_k_scales(records: np.ndarray) -> np.ndarray:
    unsigned = _fields(records[:, 96:104], 4, 8) | _fields(records[:, 104:108], 2, 4) << 4
    return _times(records, 108, unsigned.view(np.int8) - 32)


def _six_bits(records: np.ndarray, which: int) -> np.ndarray:
    """The eight scales (0) or offsets (1) of Q4_K and Q5_K. The last four lie in two places."""
    own, shared = records[:, 4 + 4 * which : 8 + 4 * which], records[:, 12:16]
    integers = np.hstack([own & 63, shared >> 4 * which & 15 | own >> 6 << 4])
    return _times(records, 2 * which, integers)


def _signed(bits: int) -> Code:
    return Code(bits, "signed")


def _unsigned(bits: int) -> Code:
    return Code(bits, "unsigned")


# Flipping the top bit of a stored u gives the signed code u - 2**(bits - 1). The ternary types mean
# u - 1, which can be 2, so their code is 1 - u and their scale changes its sign.
# fmt: off
LAYOUTS = {
    "Q1_0": Layout(18, BINARY, 128, lambda r: _fields(r[:, 2:], 1, 1), lambda r: _half(r, 0)),
    "TQ1_0": Layout(54, _signed(2), 256, lambda r: 1 - _trits(r), lambda r: -_half(r, 52)),
    "TQ2_0": Layout(66, _signed(2), 256,
        lambda r: 1 - _fields(r[:, :64], 2, 32), lambda r: -_half(r, 64)),
    "Q2_0": Layout(18, _signed(2), 64,
        lambda r: 1 - _fields(r[:, 2:], 2, 1), lambda r: -_half(r, 0)),
    "Q2_K": Layout(84, _unsigned(2), 16,
        lambda r: _fields(r[:, 16:80], 2, 32),
        lambda r: _times(r, 80, r[:, :16] & 15), lambda r: -_times(r, 82, r[:, :16] >> 4)),
    "Q3_K": Layout(110, _signed(3), 16,
        lambda r: _fields(r[:, 32:96], 2, 32) | _fields(~r[:, :32], 1, 32) * 4, _q3_k_scales),
    "Q4_0": Layout(18, _signed(4), 32,
        lambda r: _fields(r[:, 2:], 4, 16) ^ 8, lambda r: _half(r, 0)),
    "Q4_1": Layout(20, _unsigned(4), 32,
        lambda r: _fields(r[:, 4:], 4, 16), lambda r: _half(r, 0), lambda r: _half(r, 2)),
    "Q4_K": Layout(144, _unsigned(4), 32,
        lambda r: _fields(r[:, 16:], 4, 32), lambda r: _six_bits(r, 0), lambda r: -_six_bits(r, 1)),
    "Q5_0": Layout(22, _signed(5), 32,
        lambda r: _five_bits(r[:, 6:], ~r[:, 2:6], 16, 1), lambda r: _half(r, 0)),
    "Q5_1": Layout(24, _unsigned(5), 32,
        lambda r: _five_bits(r[:, 8:], r[:, 4:8], 16, 1),
        lambda r: _half(r, 0), lambda r: _half(r, 2)),
    "Q5_K": Layout(176, _unsigned(5), 32,
        lambda r: _five_bits(r[:, 48:], r[:, 16:48], 32, 32),
        lambda r: _six_bits(r, 0), lambda r: -_six_bits(r, 1)),
    "Q6_K": Layout(210, _signed(6), 16,
        lambda r: _fields(r[:, :128], 4, 64) | (_fields(r[:, 128:192], 2, 32) ^ 2) * 16,
        lambda r: _times(r, 208, r[:, 192:208].view(np.int8))),
    "Q8_0": Layout(34, _signed(8), 32, lambda r: r[:, 2:], lambda r: _half(r, 0)),
}
# fmt: on

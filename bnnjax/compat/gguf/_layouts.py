"""GGUF's types of tensor, and how each becomes codes, scales and offsets without loss.

A row of weights is a series of records of a fixed size. Every function here takes records as uint8
[count, bytes], and returns a row of numbers for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from bnnjax._core._code import BINARY, Code

Reading = Callable[[np.ndarray], np.ndarray]

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


class Layout(NamedTuple):
    """One type of tensor. Each `Reading` extracts the matching field of `Columns` from records."""

    record_weights: int
    record_bytes: int
    code: Code
    block_size: int
    codes: Reading  # in their low bits, as `code` spells them
    scales: Reading
    offsets: Reading | None = None
    scale_factors: Reading | None = None
    offset_factors: Reading | None = None
    codebook: tuple[int, ...] | None = None

    @property
    def readings(self) -> tuple[Reading | None, ...]:
        return self.codes, self.scales, self.offsets, self.scale_factors, self.offset_factors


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


def _five_bits(low: np.ndarray, high: np.ndarray, group: int, high_group: int) -> np.ndarray:
    return _fields(low, 4, group) | _fields(high, 1, high_group) * 16


def _trits(records: np.ndarray) -> np.ndarray:
    """A byte is a fraction in base 3. Multiplying by 3 moves its next digit to the front."""
    groups = ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    moved = [records[:, a:b] * 3**i for a, b, digits in groups for i in range(digits)]
    fractions = np.concatenate(moved, axis=1)
    return (fractions > 85).view(np.uint8) + (fractions > 170)


def _q3_k_factors(records: np.ndarray) -> np.ndarray:
    unsigned = _fields(records[:, 96:104], 4, 8) | _fields(records[:, 104:108], 2, 4) << 4
    return unsigned.view(np.int8) - 32


def _iq4_xs_factors(records: np.ndarray) -> np.ndarray:
    unsigned = _fields(records[:, 4:8], 4, 1) | _fields(records[:, 2:4], 2, 1) << 4
    return unsigned.view(np.int8) - 32


def _six_bits(records: np.ndarray, which: int) -> np.ndarray:
    """The factors of the scales (0) or offsets (1) in Q4_K and Q5_K. The last four are split."""
    own, shared = records[:, 4 + 4 * which : 8 + 4 * which], records[:, 12:16]
    return np.hstack([own & 63, shared >> 4 * which & 15 | own >> 6 << 4]).view(np.int8)


def _signed(bits: int) -> Code:
    return Code(bits, "signed")


def _unsigned(bits: int) -> Code:
    return Code(bits, "unsigned")


_IQ4_VALUES = tuple(map(int, gguf.quants.IQ4_NL.kvalues))
_K_SCALES = (
    lambda r: _half(r, 0),
    lambda r: -_half(r, 2),
    lambda r: _six_bits(r, 0),
    lambda r: _six_bits(r, 1),
)

# Flipping the top bit of a stored u gives the signed code u - 2**(bits - 1). The ternary types mean
# u - 1, which can be 2, so their code is 1 - u and their scale changes its sign.
# fmt: off
LAYOUTS = {
    "Q1_0": Layout(128, 18, BINARY, 128, lambda r: _fields(r[:, 2:], 1, 1), lambda r: _half(r, 0)),
    "TQ1_0": Layout(256, 54, _signed(2), 256, lambda r: 1 - _trits(r), lambda r: -_half(r, 52)),
    "TQ2_0": Layout(256, 66, _signed(2), 256,
        lambda r: 1 - _fields(r[:, :64], 2, 32), lambda r: -_half(r, 64)),
    "Q2_0": Layout(64, 18, _signed(2), 64,
        lambda r: 1 - _fields(r[:, 2:], 2, 1), lambda r: -_half(r, 0)),
    "Q2_K": Layout(256, 84, _unsigned(2), 16,
        lambda r: _fields(r[:, 16:80], 2, 32), lambda r: _half(r, 80), lambda r: -_half(r, 82),
        lambda r: r[:, :16] & 15, lambda r: r[:, :16] >> 4),
    "Q3_K": Layout(256, 110, _signed(3), 16,
        lambda r: _fields(r[:, 32:96], 2, 32) | _fields(~r[:, :32], 1, 32) * 4,
        lambda r: _half(r, 108), scale_factors=_q3_k_factors),
    "Q4_0": Layout(32, 18, _signed(4), 32,
        lambda r: _fields(r[:, 2:], 4, 16) ^ 8, lambda r: _half(r, 0)),
    "Q4_1": Layout(32, 20, _unsigned(4), 32,
        lambda r: _fields(r[:, 4:], 4, 16), lambda r: _half(r, 0), lambda r: _half(r, 2)),
    "Q4_K": Layout(256, 144, _unsigned(4), 32, lambda r: _fields(r[:, 16:], 4, 32), *_K_SCALES),
    "IQ4_NL": Layout(32, 18, _unsigned(4), 32,
        lambda r: _fields(r[:, 2:], 4, 16), lambda r: _half(r, 0), codebook=_IQ4_VALUES),
    "IQ4_XS": Layout(256, 136, _unsigned(4), 32, lambda r: _fields(r[:, 8:], 4, 16),
        lambda r: _half(r, 0), scale_factors=_iq4_xs_factors, codebook=_IQ4_VALUES),
    "Q5_0": Layout(32, 22, _signed(5), 32,
        lambda r: _five_bits(r[:, 6:], ~r[:, 2:6], 16, 1), lambda r: _half(r, 0)),
    "Q5_1": Layout(32, 24, _unsigned(5), 32,
        lambda r: _five_bits(r[:, 8:], r[:, 4:8], 16, 1),
        lambda r: _half(r, 0), lambda r: _half(r, 2)),
    "Q5_K": Layout(256, 176, _unsigned(5), 32,
        lambda r: _five_bits(r[:, 48:], r[:, 16:48], 32, 32), *_K_SCALES),
    "Q6_K": Layout(256, 210, _signed(6), 16,
        lambda r: _fields(r[:, :128], 4, 64) | (_fields(r[:, 128:192], 2, 32) ^ 2) * 16,
        lambda r: _half(r, 208), scale_factors=lambda r: r[:, 192:208].view(np.int8)),
    "Q8_0": Layout(32, 34, _signed(8), 32, lambda r: r[:, 2:], lambda r: _half(r, 0)),
}
# fmt: on

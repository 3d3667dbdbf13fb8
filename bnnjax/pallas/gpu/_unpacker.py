"""Turns words of weights into the tensor cores' left operand, a whole register at a time.

A register holds L elements of E bits: four of int8, or two 16-bit floats. All four bytes are filled
at once by `(word >> q) & 0x01010101`, so register `q` gets the bits `q + E i` of a word. The
activations are put in the matching order beforehand. The four lanes of a quad share a group of
elements:

| Group | Lane t takes                        | For                       |
| 128   | all of word t                       | most products             |
| 32    | the registers t, t + 4, ... of one  | short runs and short sums |
| 16    | the same of half a word, with E = 8 | runs of 16                |

Several planes are first merged into words of whole codes, each of which serves several registers.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import Code
from bnnjax.pallas.gpu._layouts import QUAD, indices, load, load_along, spread, words_layout, zeros
from bnnjax.pallas.gpu._plan import Plan, Product, Ref
from bnnjax.pallas.gpu._registers import as_operand, opaque

WIDE_GROUP = QUAD * WORD_BITS


@dataclass(frozen=True)
class Unpacker:
    code: Code
    dtype: np.dtype  # what the tensor cores multiply
    group: int
    # Bytes may be a power of two times their values. At the top of a byte a code has the right
    # sign as it is, which halves the instructions.
    may_magnify: bool = False

    @property
    def per_register(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def affine(self) -> tuple[int, int]:
        """`(m, s)` such that a weight is `m v + s` for the unpacked, unmagnified `v`."""
        return self.code.int8_affine if self.dtype == np.int8 else (1, 0)

    @property
    def magnification(self) -> int:
        """The bytes are `2 ** magnification` times the weights' values."""
        code = self.code
        if not self.may_magnify or code.encoding == "unsigned" or code.bits == 8:
            return 0
        return 8 - code.bits - (code.encoding == "bipolar")

    @property
    def carrier(self) -> np.dtype:
        """The dtype of the result: float16 where bfloat16 cannot count through the code."""
        is_wide = self.code.highest - self.code.lowest >= 2 ** jnp.finfo(jnp.bfloat16).nmant
        return np.dtype(np.float16) if is_wide and self.dtype != np.int8 else self.dtype

    def in_order(self, x: jax.Array) -> jax.Array:
        """Puts the last axis, which holds whole groups, in the order of the unpacked weights."""
        words = max(1, self.group // WORD_BITS)
        fields = words * self.per_register
        return x.reshape(-1, fields, self.group // fields).swapaxes(1, 2).reshape(x.shape)

    def products(
        self, plan: Plan, weights: Ref, start: int, stop: int, zero_point: jax.Array | None = None
    ) -> Iterator[Product]:
        """Unpacks `start:stop` of the depth of [planes, words, columns], less a zero point."""
        centre = self._centre(plan, zero_point)
        groups = (self._planes(plan, weights, first) for first in range(start, stop, self.group))
        registers = (r for planes in groups for r in self._registers(plan, planes, centre))
        depth = min(stop - start, plan.family.product_bytes(plan) // self.dtype.itemsize)
        count = depth // (QUAD * self.per_register)
        for first in range(start, stop, depth):
            left = as_operand(plan, list(itertools.islice(registers, count)), self.carrier)
            if self.dtype != np.int8:
                left -= as_operand(plan, [centre] * count, self.carrier)
            yield left, first

    def narrowed(self, left: jax.Array) -> jax.Array:
        """From `carrier` to `dtype`."""
        return left if left.dtype == self.dtype else left.astype(jnp.float32).astype(self.dtype)

    @property
    def _shifts(self) -> range:
        """The `q` of each of a lane's registers."""
        if self.group == WIDE_GROUP:
            return range(WORD_BITS // self.per_register)
        return range(0, self.group // self.per_register, QUAD)

    def _planes(self, plan: Plan, weights: Ref, first: int) -> list[jax.Array]:
        """Each lane's bits of a group, [4, columns] for each plane."""
        shape, layout = (QUAD, plan.tiles.columns), words_layout(plan.tiles.columns)
        word, half = divmod(first, WORD_BITS)
        if self.group == WIDE_GROUP:
            return [load(weights.at[p, word : word + QUAD], layout) for p in range(self.code.bits)]
        words = [load_along(1, weights.at[p, word], layout) for p in range(self.code.bits)]
        if self.group < WORD_BITS:
            words = [w >> half & 0xFF | (w >> half & 0xFF00) << 8 for w in words]
        lane = indices(shape, 0, layout).astype(jnp.uint32)
        return [spread(w, shape, 1, layout) >> lane for w in words]

    def _registers(
        self, plan: Plan, planes: list[jax.Array], centre: jax.Array
    ) -> Iterator[jax.Array]:
        """A lane's registers of one group.

        An instruction has room for one constant, and ptxas would set up a second one at every use.
        Opaque masks stay in registers instead.
        """
        width, (place, flips) = 1 << (self.code.bits - 1).bit_length(), self._field
        lowest_bits = (2**WORD_BITS - 1) // (2**width - 1)
        of_code = self._repeated((2**self.code.bits - 1) << place)
        mask = opaque(plan, of_code) if flips else of_code
        of_planes = [opaque(plan, np.uint32(lowest_bits << p)) for p in range(1, len(planes))]

        @functools.cache
        def merged(first: int) -> jax.Array:
            """The codes of the elements `first`, `first + width` and so on, side by side."""
            codes, *others = (_shifted(plane, p - first) for p, plane in enumerate(planes))
            for plane, own in zip(others, of_planes, strict=True):
                codes ^= (codes ^ plane) & own
            return codes

        for q in self._shifts:
            fields = _shifted(merged(q % width), place - q + q % width) & mask
            fields ^= self._repeated(flips)
            if self.dtype == np.int8 and not self._is_one_step:
                # Each value plus 128 lies from 0 to 255, so in the end no byte borrows or carries.
                fields = (fields + (self._repeated(128) - centre)) ^ self._repeated(128)
            yield fields

    @property
    def _is_one_step(self) -> bool:
        """Whether a byte is its code with some bits flipped, and nothing need be subtracted."""
        return self.dtype == np.int8 and (self.may_magnify or self.code.bits == 8)

    @property
    def _field(self) -> tuple[int, int]:
        """The place of a code's lowest bit in its field, and the bits to flip there."""
        code, (multiplier, shift) = self.code, self.affine
        is_signed, place = code.encoding == "signed", code.step // multiplier - 1
        if self._is_one_step:
            lowest = (code.lowest - shift) // multiplier << self.magnification
            return place + self.magnification, 0 if is_signed else lowest % 256
        # This gives the distance from the lowest value, and `_centre` is subtracted from that.
        return place, self._base | (-code.lowest if is_signed else 0)

    def _centre(self, plan: Plan, zero_point: jax.Array | None) -> jax.Array:
        """The zero point's distance from the lowest value, as a register."""
        shape, layout = (QUAD, plan.tiles.columns), words_layout(plan.tiles.columns)
        centre = zeros(shape, jnp.int32, layout)
        if zero_point is not None:
            centre = spread(zero_point.astype(jnp.int32), shape, 1, layout)
        return (centre + (self._base - self.code.lowest)).astype(jnp.uint32) * self._repeated(1)

    @property
    def _base(self) -> int:
        """For floats, the bits of 2**nmant. Adding an integer to the bits adds to the value."""
        if self.dtype == np.int8:
            return 0
        return int(np.array(2 ** jnp.finfo(self.carrier).nmant, self.carrier).view(np.uint16))

    def _repeated(self, field: int) -> np.uint32:
        return np.uint32(field * (0x01010101 if self.dtype == np.int8 else 0x00010001))


def _shifted(words: jax.Array, left: int) -> jax.Array:
    return words << left if left > 0 else words >> -left if left else words

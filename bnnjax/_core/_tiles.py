"""The prepared layout: a matrix of weights in the order in which the native kernels read it.

A tile holds 32 columns, and is a series of chunks of up to 256 rows. A chunk has these sections,
each of them rows of 32 numbers, one for each column:

| Section        | Rows                                                                          |
| scales         | One for each block, in float16 or float32. With factors, one for the chunk.   |
| offsets        | Likewise, if there are any                                                    |
| scale factors  | Words of 8-bit signed or 4-bit unsigned integers, one for each block          |
| offset factors | Likewise, if there are offsets                                                |
| codes          | `bits` words for every 32 rows                                                |

Codes are unsigned, and split into fields of 8, 4, 2 and 1 bits, widest and lowest first. The four
bytes of a word hold four neighbouring rows, and the next field of each byte holds the next four.
Checkpoints and exported programs may hold this layout, so it is fixed, and the same on every CPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._blocks import block_count, repeated
from bnnjax._core._code import Code
from bnnjax._core._codebook import Codebook, look_up

TILE_COLUMNS, MOST_CHUNK = 32, 256


class Columns(NamedTuple):
    """Columns of weights, transposed: `scale * code + offset`, with a scale for each block.

    With factors, a block's scale is its factor times the scale that 256 weights share.
    """

    codes: Any  # uint8 [columns, depth], whose low bits spell the code
    scale: Any  # [columns, blocks]
    offset: Any = None
    scale_factors: Any = None  # int8, or uint8 if they fit four bits
    offset_factors: Any = None

    def multiplied_out(self) -> "Columns":
        """Multiplies the factors into the scales and offsets, exactly, in float32."""
        if self.scale_factors is None:
            return self
        times = self.scale_factors.shape[-1] // self.scale.shape[-1]
        pairs = (self.scale, self.scale_factors), (self.offset, self.offset_factors)
        return Columns(
            self.codes,
            *(
                x.astype(np.float32).repeat(times, -1) * n.astype(np.float32)
                for x, n in pairs
                if n is not None
            ),
        )


@dataclass(frozen=True)
class TileFormat:
    depth: int
    columns: int
    code: Code
    codebook: Codebook | None
    block_size: int | None
    scale_bytes: int
    offset_bytes: int  # 0 without offsets
    factor_bits: int  # 0 without factors

    @classmethod
    def of(
        cls,
        some: Columns,
        columns: int,
        code: Code,
        codebook: Codebook | None,
        block_size: int | None,
    ) -> "TileFormat":
        """The format of a matrix, given `some` of its columns."""
        depth, factors = some.codes.shape[-1], some.scale_factors
        sizes = some.scale.itemsize, 0 if some.offset is None else some.offset.itemsize
        bits = 0 if factors is None else 4 if factors.dtype == np.uint8 else 8
        return cls(depth, columns, code, codebook, block_size, *sizes, bits)

    def __str__(self) -> str:
        return f"tiles_{self.scale_bytes}_{self.offset_bytes}_{self.factor_bits}"

    @property
    def is_known(self) -> bool:
        """Whether the layout can hold such weights."""
        has_fields = self.code.bits == 4 if self.codebook else self.code.bits != 7
        has_chunks = not self.factor_bits or self.depth % MOST_CHUNK == 0
        return (
            has_fields
            and has_chunks
            and self._whole_block.bit_count() == 1
            and self.depth * self.columns > 0
        )

    @functools.cached_property
    def chunk(self) -> int:
        """The rows of a chunk: the most that keep the padded depth within 1/32 of its least."""
        if self.factor_bits:
            return MOST_CHUNK
        has_blocks = self._whole_block < self.depth
        unit = min(max(self._whole_block if has_blocks else 0, WORD_BITS), MOST_CHUNK)
        lengths = range(MOST_CHUNK, 0, -unit)
        padded = {n: block_count(self.depth, n) * n for n in lengths if n >= min(self.depth, 128)}
        return next(n for n in padded if padded[n] <= min(padded.values()) * 33 / 32)

    @property
    def block(self) -> int:
        """The rows of a chunk that share a scale. A longer block repeats its scale."""
        return min(self._whole_block, self.chunk) if self._whole_block < self.depth else self.chunk

    @property
    def centre(self) -> int:
        """The value of the code in the middle of the range."""
        return 0 if self.codebook else self.code.lowest + self.code.step * 2 ** (self.code.bits - 1)

    @property
    def tiles(self) -> int:
        return block_count(self.columns, TILE_COLUMNS)

    @property
    def tile_words(self) -> int:
        return self._chunks * sum(self._section_words)

    def write_scales(self, some: Columns, words: np.ndarray) -> None:
        """Writes all but the codes of `some` into [tiles, tile_words]. A last tile is padded."""
        rows = np.arange(0, self._chunks * self.chunk, self.block) // self._whole_block
        reals = (
            x if x is None or self.factor_bits else x.take(rows, -1, mode="clip") for x in some[1:3]
        )
        factors = (x if x is None else self._factor_words(x) for x in some[3:])
        chunks, first = words.reshape(len(words), self._chunks, -1), 0
        for section, length in zip([*reals, *factors], self._section_words[:-1], strict=True):
            if section is not None:
                if missing := -len(section) % TILE_COLUMNS:
                    section = np.pad(section, [(0, missing), (0, 0)])
                by_column = section.reshape(len(words), TILE_COLUMNS, self._chunks, -1)
                own = chunks[..., first : first + length].view(section.dtype)
                own.reshape(*chunks.shape[:2], -1, TILE_COLUMNS)[...] = np.moveaxis(by_column, 1, 3)
            first += length

    def read(self, words: jax.Array, lanes: jax.Array | None = None) -> Columns:
        """Reads the columns from [tiles, tile_words]. With `lanes`, reads one column per tile."""
        chunks = words.reshape(len(words), self._chunks, sum(self._section_words))
        sections = jnp.split(chunks, np.cumsum(self._section_words)[:-1], -1)

        def by_column(index: int, dtype: Any = np.uint32) -> jax.Array:
            own = lax.bitcast_convert_type(sections[index], dtype)
            length = self._chunks * self._section_words[index] * 4 // own.itemsize // TILE_COLUMNS
            own = own.reshape(len(words), length, TILE_COLUMNS)
            if lanes is None:
                return lax.collapse(own.swapaxes(1, 2), 0, 2)
            return jnp.take_along_axis(own, lanes[:, None, None], -1, mode="clip")[..., 0]

        def reals(index: int) -> jax.Array:
            own = by_column(index, f"float{8 * (self.scale_bytes, self.offset_bytes)[index]}")
            blocks = block_count(self.depth, self._whole_block)
            return (
                own if self.factor_bits else own[:, :: self._whole_block // self.block][:, :blocks]
            )

        def factors(index: int) -> jax.Array:
            own = lax.collapse(_fields(by_column(index), self.factor_bits, WORD_BITS), 1)
            return own.astype(np.uint8).view(np.int8 if self.factor_bits == 8 else np.uint8)

        readers: list[Callable[[int], jax.Array]] = [reals, reals, factors, factors]
        parts = (read(i) if self._section_words[i] else None for i, read in enumerate(readers))
        return Columns(self._codes(by_column(4)), *parts)

    def values(self, some: Columns) -> jax.Array:
        """The weights, as float32 [columns, depth]."""
        codes, scale, offset, *_ = some.multiplied_out()
        if self.codebook:
            integers = look_up(self.codebook, codes).astype(np.float32)
        else:
            integers = (codes ^ self.flip).astype(np.float32) * self.code.step + self.code.lowest

        def spread(x: jax.Array) -> jax.Array:
            return repeated(x.astype(np.float32), self._whole_block, self.depth, -1)

        values = integers * spread(scale)
        return values if offset is None else values + spread(offset)

    @property
    def _whole_block(self) -> int:
        """The block size; or without blocks, a power of two that exceeds any depth."""
        size = self.block_size or self.depth
        return size if size < self.depth else 2**30

    @property
    def _chunks(self) -> int:
        return block_count(self.depth, self.chunk)

    @property
    def flip(self) -> int:
        """The mask to xor with a code, so that codes count up from 0 at the lowest value."""
        return 2 ** (self.code.bits - 1) if self.code.encoding == "signed" else 0

    @property
    def _widths(self) -> list[int]:
        return [width for width in (8, 4, 2, 1) if self.code.bits & width]

    @functools.cached_property
    def _section_words(self) -> list[int]:
        blocks = self.chunk // self.block
        reals, factors = 8 * (1 if self.factor_bits else blocks), self.factor_bits * blocks
        of_offsets = [reals * self.offset_bytes, factors * bool(self.offset_bytes)]
        sizes = reals * self.scale_bytes, of_offsets[0], factors, of_offsets[1]
        return [*sizes, self.chunk * self.code.bits]  # 32 columns, so a word for each bit of one

    def _factor_words(self, factors: np.ndarray) -> np.ndarray:
        own = factors if self.factor_bits == 8 else factors[:, ::2] | factors[:, 1::2] << 4
        return np.ascontiguousarray(own).view("<u4")

    def _codes(self, words: jax.Array) -> jax.Array:
        groups = words.reshape(len(words), words.shape[1] // self.code.bits, self.code.bits)
        codes, lowest = jnp.uint32(self.flip), 0
        for width in self._widths:
            steps = _fields(groups[..., lowest : lowest + width], width, 8, 0x01010101)
            codes ^= lax.collapse(_fields(steps, 8, WORD_BITS), 1) << lowest
            lowest += width
        return codes[:, : self.depth].astype(np.uint8)


def _fields(words: jax.Array, width: int, end: int, repeats: int = 1) -> jax.Array:
    """On a new last axis, each field of `width` bits up to bit `end`. `repeats` tiles the mask."""
    shifts = np.arange(0, end, width, dtype=np.uint32).reshape((1,) * words.ndim + (-1,))
    return words[..., None] >> shifts & np.uint32((2**width - 1) * repeats)

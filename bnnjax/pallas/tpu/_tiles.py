"""The chips, and the tiles that fit them. Plain arithmetic: nothing here imports Pallas."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bnnjax._bits import WORD_BITS, word_count
from bnnjax._code import Code
from bnnjax._problem import Conv, Product, Shape, Target
from bnnjax._window import Window

# A vector register is [8, 128] words.
SUBLANES, LANES = 8, 128
# The elements along K that one register of weights holds.
GROUP = SUBLANES * WORD_BITS

_MIB = 2**20
# A kernel's body is unrolled, so these bound its compile time: the length of K in one step, and
# the int8 multiply-adds.
_STEP_DEPTH = LANES * WORD_BITS
_STEP_WORK = 2**31
_STEP_TAPS = 16
# Up to this many rows times planes, popcounts cost less than loading the matrix unit does.
_FEW_ROWS = 8


class Chip(NamedTuple):
    int8_unit: bool  # whether the matrix unit multiplies int8; all multiply bfloat16
    vmem: int  # the bytes that a kernel may use


_V4 = Chip(False, 15 * _MIB)
CHIPS = {
    "TPU v4": _V4,
    "TPU v5 lite": Chip(True, 64 * _MIB),
    "TPU v5e": Chip(True, 64 * _MIB),
    "TPU v5": Chip(True, 48 * _MIB),
    "TPU v5p": Chip(True, 48 * _MIB),
    "TPU v6 lite": Chip(True, 64 * _MIB),
    "TPU v6e": Chip(True, 64 * _MIB),
    "TPU7x": Chip(False, 48 * _MIB),
}


def chip_of(target: Target) -> Chip:
    """Where no chip is named, the interpreter plays a v5e, and a TPU gets what runs on them all."""
    return CHIPS.get(target.device_kind, CHIPS["TPU v5e"] if target.platform == "cpu" else _V4)


def unit_dtype(problem: Product, chip: Chip) -> np.dtype:
    """What the matrix unit is fed. bfloat16 holds every value of every code."""
    lhs = problem.lhs_code
    fits_int8 = lhs is not None and max(lhs.highest, problem.rhs.highest) <= 127
    return np.dtype(jnp.int8 if chip.int8_unit and fits_int8 else jnp.bfloat16)


def bfloat16_terms(problem: Product) -> int:
    """How many bfloat16 numbers add up to one activation, which counts as float32 at most."""
    return 1 if problem.lhs_code else min(jnp.finfo(problem.lhs).nmant // 8 + 1, 3)


def popcounts_win(problem: Product, rows: int) -> bool:
    one_bit = isinstance(problem.lhs, Code) and problem.lhs.bits == 1
    return one_bit and rows * problem.rhs.bits <= _FEW_ROWS


class MatmulTile(NamedTuple):
    rows: int
    depth: int
    columns: int


def matmul_tile(problem: Product, chip: Chip, rows: int, columns: int) -> MatmulTile:
    """Wide tiles, since the activations are put in order again for each."""
    depth = _even_split(problem.depth, _STEP_DEPTH, GROUP)
    for most_rows, most_columns in (256, 2048), (256, 1024), (256, 512), (128, 512), (64, 256):
        tile = MatmulTile(
            _even_split(rows, most_rows, SUBLANES if rows <= 32 else 32),
            depth,
            _even_split(columns, most_columns, LANES if columns <= LANES else 2 * LANES),
        )
        if _fits(problem, chip, *tile, held=2 * tile.rows * depth * _itemsize(problem)):
            break
    return tile


class ConvTile(NamedTuple):
    images: int
    height: int  # of the output, as is the width
    width: int
    taps: int
    channels: int
    columns: int

    def patch(self, problem: Conv) -> Shape:
        """The images, height and width of the input under this tile."""
        window = problem.window
        height, width = (
            (length - 1) * stride + (taps - 1) * gap + 1
            for length, stride, taps, gap in zip(
                self[1:3], window.strides, window.shape, window.dilation, strict=True
            )
        )
        return self.images, height, round_up(width, SUBLANES)


def as_2d(problem: Conv, x: Shape) -> tuple[Conv, Shape]:
    """A 1-D convolution is a 2-D one over an image of one row."""
    old = problem.window
    if old.rank == 2:
        return problem, x
    new = Window((1, *old.shape), (1, *old.strides), (1, *old.dilation), ((0, 0), *old.padding))
    return dataclasses.replace(problem, window=new), (x[0], 1, *x[1:])


def conv_tile(problem: Conv, chip: Chip, positions: Shape, columns: int) -> ConvTile | None:
    """For a 2-D convolution. None if even the patch under eight outputs overflows VMEM."""
    images, height, width = positions
    taps = max(n for n in range(1, _STEP_TAPS + 1) if problem.window.taps % n == 0)
    channels = min(WORD_BITS * word_count(problem.depth), LANES)
    columns = _even_split(columns, 2 * LANES, LANES)
    for pixels in 1024, 512, 256, 128, 64, 32, 16, 8:
        tile_width = _even_split(width, pixels, SUBLANES)
        tile_height = _even_split(height, pixels // tile_width, 1)
        tile_images = _even_split(images, pixels // (tile_height * tile_width), 1)
        tile = ConvTile(tile_images, tile_height, tile_width, taps, channels, columns)
        # Two buffers of the patch, and one copy in 32-bit lanes.
        held = math.prod(tile.patch(problem)) * LANES * (2 * _itemsize(problem) + 4)
        if _fits(problem, chip, math.prod(tile[:3]), taps * LANES, columns, held):
            return tile
    return None


def round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def count(length: int, tile: int) -> int:
    """The tiles that cover `length`."""
    return round_up(length, tile) // tile


def _even_split(length: int, most: int, multiple: int) -> int:
    """The smallest tile that covers `length` in as few steps as one of `most` does."""
    return round_up(count(length, count(length, most)), multiple)


def _itemsize(problem: Product) -> int:
    """The most bytes that an activation takes on its way to a kernel."""
    return 4 if problem.lhs_code is None else 2


def _fits(problem: Product, chip: Chip, rows: int, depth: int, columns: int, held: int) -> bool:
    """Whether a step is short enough, and fits VMEM beside `held` bytes of activations."""
    unit, terms = unit_dtype(problem, chip).itemsize, bfloat16_terms(problem)
    # The matrix unit takes as long to load its weights as to multiply 128 rows by them.
    work = max(rows * terms, 128) * unit * depth * columns
    packed = 2 * problem.rhs.bits * depth * columns // 8
    unpacked = unit * depth * (rows * terms + columns)
    sums = 4 * rows * columns * (3 + terms)
    return work <= _STEP_WORK and held + packed + unpacked + sums <= chip.vmem

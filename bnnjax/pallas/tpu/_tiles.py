"""The chips, and the tiles that fit them. Plain arithmetic: nothing here imports Pallas."""

import dataclasses
import itertools
import math
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from bnnjax._core._bits import WORD_BITS, Shape, word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Blocks, Conv, Product, Target
from bnnjax._core._window import Window
from bnnjax.pallas._shared import ceil_div, round_up

P = TypeVar("P", bound=Product)

# A vector register is [8, 128] words.
SUBLANES, LANES = 8, 128
# The elements along K that one register of weights holds.
GROUP = SUBLANES * WORD_BITS

_MIB = 2**20
# The taps, and the pixels of the image, that one step of a convolution unrolls.
_STEP_TAPS, _STEP_PIXELS = 16, 8192
# The rows, depth and columns of a matmul's tile, best first. Each tile puts its activations in
# order anew, so wide ones are best. The depth is at most one register of packed activations.
_MATMUL_TILES = (
    (256, 4096, 2048),
    (256, 4096, 1024),
    (256, 4096, 512),
    (256, 2048, 512),
    (256, 1024, 512),
    (256, 512, 512),
    (128, 512, 256),
)
# Up to this many rows times planes, popcounts cost less than loading the matrix unit does.
_FEW_ROWS = 8
# The runs that one step of a matmul unrolls.
_STEP_RUNS = 64
# Loading the matrix unit takes as long as multiplying this many rows by what was loaded.
_LOAD_ROWS = 128


class Chip(NamedTuple):
    int8_unit: bool  # whether the matrix unit multiplies int8; all multiply bfloat16
    vmem: int  # the bytes that a kernel may use
    step_work: int  # int8 multiply-adds per step; a step is unrolled, and this compiles in a second
    unit_depth: int  # the products that the matrix unit sums at once


_V4 = Chip(False, 15 * _MIB, 2**30, LANES)
_V5E = Chip(True, 64 * _MIB, 2**29, LANES)
_V5P = Chip(True, 48 * _MIB, 2**29, LANES)
_V6E = Chip(True, 64 * _MIB, 2**31, GROUP)
_V7X = Chip(False, 48 * _MIB, 2**31, GROUP)
CHIPS = {
    "TPU v4": _V4,
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": _V7X,
}


def chip_of(target: Target) -> Chip:
    """Where no chip is named, the interpreter plays a v5e, and a TPU gets what runs on them all."""
    return CHIPS.get(target.device_kind, _V5E if target.platform == "cpu" else _V4)


def unit_dtype(problem: Product, chip: Chip) -> np.dtype:
    """What the matrix unit is fed. bfloat16 holds every value of every code."""
    lhs = problem.lhs_code
    fits_int8 = lhs is not None and max(lhs.highest, problem.rhs.highest) <= 127
    return np.dtype(jnp.int8 if chip.int8_unit and fits_int8 else jnp.bfloat16)


def wide_dtype(problem: Product, chip: Chip) -> np.dtype:
    """The dtype of activations that have a 32-bit lane each."""
    return np.dtype(jnp.int32 if unit_dtype(problem, chip) == jnp.int8 else jnp.float32)


def plain_dtype(problem: Product) -> np.dtype:
    """The dtype in which a kernel reads activations that are not packed. It holds them all."""
    if code := problem.lhs_code:
        return np.dtype(jnp.int8 if code.highest <= 127 else jnp.bfloat16)
    return np.dtype(jnp.bfloat16 if bfloat16_terms(problem) == 1 else jnp.float32)


def bfloat16_terms(problem: Product) -> int:
    """How many bfloat16 numbers add up to one activation, which counts as float32 at most."""
    return 1 if problem.lhs_code else min(jnp.finfo(problem.lhs).nmant // 8 + 1, 3)


def popcounts_win(problem: Product, rows: int) -> bool:
    one_bit = isinstance(problem.lhs, Code) and problem.lhs.bits == 1
    return one_bit and rows * problem.rhs.bits <= _FEW_ROWS and not problem.blocks


def is_of_weights(part: str) -> bool:
    return part.startswith("rhs")


def fitted(problem: P) -> P:
    """The same product, with blocks that no step cuts through.

    A convolution dequantizes scaled activations first, or each tap would need a view of the scales.
    """
    if (blocks := problem.blocks) is None:
        return problem
    if not isinstance(problem, Conv):
        is_one = blocks.rhs_size >= problem.depth
        size = blocks.rhs_size if is_one else math.gcd(blocks.rhs_size, GROUP)
        return dataclasses.replace(problem, blocks=dataclasses.replace(blocks, rhs_size=size))
    if "lhs_scale" in blocks.parts:
        problem = dataclasses.replace(problem, lhs=np.dtype(np.float32))
    # Floats have no exact sums to keep, so their runs can be cut to fit one patch.
    size = blocks.size if problem.lhs_code else math.gcd(blocks.rhs_size, LANES)
    size = min(size, _power_of_two(problem.depth))
    parts = tuple(filter(is_of_weights, blocks.parts))
    return dataclasses.replace(problem, blocks=Blocks(size, size, parts))


def slice_depth(problem: Product, chip: Chip) -> int:
    """With blocks, the elements that go through the matrix unit together."""
    assert problem.blocks is not None
    return max(problem.blocks.size, chip.unit_depth)


def scales_weights(problem: Product, chip: Chip, rows: int) -> bool:
    """Whether the scales of blocks are applied to the weights, rather than to each run's sums."""
    assert problem.blocks is not None
    if problem.lhs_code:
        return False
    # bfloat16 holds the integers up to 256, and an 8-bit bipolar code less a zero point is larger.
    if "rhs_zero_point" in problem.blocks.parts and problem.rhs.highest - problem.rhs.lowest > 256:
        return True
    return _rows_by_scaled_weights(problem, rows) < _rows_by_runs(problem, chip, rows)


def _rows_by_runs(problem: Product, chip: Chip, rows: int) -> int:
    """The rows that the matrix unit takes for a slice: a copy of the activations for each run."""
    assert problem.blocks is not None
    return rows * bfloat16_terms(problem) * slice_depth(problem, chip) // problem.blocks.size


def _rows_by_scaled_weights(problem: Product, rows: int, least: int = _LOAD_ROWS) -> int:
    """The rows for scaled weights, whose three terms meet up to 3, 2 and 1 activation terms."""
    return sum(max(rows * min(bfloat16_terms(problem), most), least) for most in (3, 2, 1))


class MatmulTile(NamedTuple):
    rows: int
    depth: int
    columns: int


def matmul_tile(problem: Product, chip: Chip, rows: int, columns: int) -> MatmulTile:
    planes = problem.lhs.bits if isinstance(problem.lhs, Code) else 1
    for most_rows, most_depth, most_columns in _MATMUL_TILES:
        most_depth //= planes
        if problem.blocks:
            most_depth = min(most_depth, _STEP_RUNS * problem.blocks.size)
        tile = MatmulTile(
            _even_split(rows, most_rows, SUBLANES if rows <= 32 else 32),
            _even_split(problem.depth, max(most_depth, 2 * GROUP), GROUP),
            _even_split(columns, most_columns, LANES if columns <= LANES else 2 * LANES),
        )
        lanes = planes * LANES if isinstance(problem.lhs, Code) else tile.depth
        held = 2 * tile.rows * lanes * _itemsize(problem)
        if _is_short(problem, chip, *tile) and _fits(problem, chip, *tile, held):
            break
    return tile


class Span(NamedTuple):
    """One axis of a convolution's tile: the batch, the height or the width.

    Tile i's patch begins at pixel `i * hop - margin`. Its block of the image begins `slack` pixels
    later, but not before pixel 0 or after `last_start`.
    """

    outputs: int
    hop: int
    before: int  # the padding in front of the image
    margin: int  # `before`, rounded up to the alignment, plus the slack
    alignment: int  # of a block's start and length
    length: int  # of the image
    last_start: int  # of any block
    block: int
    patch: int
    slack: int = 0  # the room in front of the patch for a block that begins early

    @property
    def overhang(self) -> int:
        """How far the last block reaches past the image."""
        return max(self.last_start + self.block - self.length, 0)


class ConvTile(NamedTuple):
    spans: tuple[Span, ...]
    taps: int
    channels: int
    columns: int

    @property
    def patches(self) -> int:
        """The patches of a step, each with a register's width of channels."""
        return ceil_div(self.channels, LANES)

    @property
    def pads_image(self) -> bool:
        """Whether XLA must lengthen the batch or the height, which no block may overhang."""
        return any(span.overhang for span in self.spans[:2])


def as_2d(problem: Conv, x: Shape) -> tuple[Conv, Shape]:
    """A 1-D convolution is a 2-D one over an image of one row."""
    old = problem.window
    if old.rank == 2:
        return problem, x
    new = Window((1, *old.shape), (1, *old.strides), (1, *old.dilation), ((0, 0), *old.padding))
    return dataclasses.replace(problem, window=new), (x[0], 1, *x[1:])


def conv_tile(problem: Conv, chip: Chip, x: Shape, columns: int) -> ConvTile | None:
    """The tile of a 2-D convolution, or None if even the smallest overflows VMEM."""
    images, (height, width) = x[0], problem.window.output_shape(x[1:3])
    taps = max(n for n in range(1, _STEP_TAPS + 1) if problem.window.taps % n == 0)
    channels = min(WORD_BITS * word_count(problem.depth), LANES)
    if problem.blocks:  # whole runs, which lie evenly in the slices
        channels = max(_power_of_two(channels), problem.blocks.size)
    lanes = round_up(channels, LANES)
    columns = _even_split(columns, 2 * LANES, LANES)
    packed = isinstance(problem.lhs, Code)
    pixel_bytes = _itemsize(problem) * (round_up(x[-1], LANES) if packed else LANES)
    register = SUBLANES * 4 // _itemsize(problem)  # pixels in a register, and in a tile of VMEM
    # Blocks that stay inside the image need a longer patch. Where none fits, XLA pads the image.
    for inside, pixels in itertools.product((True, False), (1024, 512, 256, 128, 64, 32, 16, 8)):
        across = _even_split(width, pixels, SUBLANES if width <= pixels else register)
        down = _untiled_split(height, max(pixels // across, 1))
        lines = _span(down, height, x[1], *_along(problem.window, 0))
        spans = (
            _span(_untiled_split(images, max(pixels // (down * across), 1)), images, x[0]),
            _kept_inside(lines, height) if inside else lines,
            _span(across, width, x[2], *_along(problem.window, 1), register),
        )
        rows = math.prod(span.outputs for span in spans)
        block, patch = math.prod(s.block for s in spans), math.prod(s.patch for s in spans)
        held = (block * (2 * pixel_bytes + 4 * LANES) + patch * 4 * LANES) * (lanes // LANES)
        short = block <= _STEP_PIXELS and _is_short(problem, chip, rows, taps * channels, columns)
        if (short or pixels == 8) and _fits(problem, chip, rows, taps * lanes, columns, held):
            return ConvTile(spans, taps, channels, columns)
    return None


def _along(window: Window, axis: int) -> tuple[int, int, int]:
    return window.strides[axis], window.spans[axis], window.padding[axis][0]


def _span(
    outputs: int,
    all_outputs: int,
    length: int,
    stride: int = 1,
    reach: int = 1,
    before: int = 0,
    alignment: int = 1,
) -> Span:
    hop, margin = outputs * stride, round_up(before, alignment)
    seen = margin - before + (outputs - 1) * stride + reach
    block = round_up(min(seen, length), alignment)
    last_start = max((ceil_div(all_outputs, outputs) - 1) * hop - margin, 0)
    last_start = min(last_start, (length - 1) // alignment * alignment)
    patch = round_up(max(seen, margin + block), alignment)
    return Span(outputs, hop, before, margin, alignment, length, last_start, block, patch)


def _kept_inside(span: Span, all_outputs: int) -> Span:
    """Blocks that would overhang the image begin early instead, and so lie early in their patch.

    A block that is early by its whole length or more lies in the slack, where no tap sees it.
    """
    last_start = span.length - span.block
    early = (ceil_div(all_outputs, span.outputs) - 1) * span.hop - span.margin - last_start
    slack = min(max(early, 0), span.block)
    return span._replace(
        margin=span.margin + slack, last_start=last_start, patch=span.patch + slack, slack=slack
    )


def _untiled_split(length: int, most: int) -> int:
    """A tile that divides `length`, which saves XLA a copy, unless it would double the steps."""
    even = _even_split(length, most, 1)
    return next((n for n in range(even, even // 2, -1) if length % n == 0), even)


def _even_split(length: int, most: int, multiple: int) -> int:
    """The smallest tile that covers `length` in as few steps as one of `most` does."""
    return round_up(ceil_div(length, ceil_div(length, most)), multiple)


def _power_of_two(channels: int) -> int:
    """The smallest power of two that holds these channels in whole words."""
    return WORD_BITS << (word_count(channels) - 1).bit_length()


def _itemsize(problem: Product) -> int:
    return 4 if isinstance(problem.lhs, Code) else plain_dtype(problem).itemsize


def _is_short(problem: Product, chip: Chip, rows: int, depth: int, columns: int) -> bool:
    """Whether a step is short enough to unroll."""
    return _work_of_step(problem, chip, rows, depth, columns) <= chip.step_work


def _work_of_step(problem: Product, chip: Chip, rows: int, depth: int, columns: int) -> int:
    """The int8 multiply-adds that would keep the matrix unit busy for as long."""
    if not problem.blocks:
        rows *= bfloat16_terms(problem)
    elif scales_weights(problem, chip, rows):
        rows = _rows_by_scaled_weights(problem, rows)
    else:
        rows = _rows_by_runs(problem, chip, rows)
    rows = max(rows, _LOAD_ROWS, 64 * problem.rhs.bits)  # unpacking a plane takes as long as 64
    return unit_dtype(problem, chip).itemsize * rows * depth * columns


def _fits(problem: Product, chip: Chip, rows: int, depth: int, columns: int, held: int) -> bool:
    """Whether a step fits VMEM beside `held` bytes of activations, were all of it to spill."""
    terms = bfloat16_terms(problem)
    packed = 2 * problem.rhs.bits * depth * columns // 8
    unpacked = unit_dtype(problem, chip).itemsize * depth * (rows * terms + columns)
    sums = 4 * rows * columns * (3 + terms)
    if problem.blocks:
        held += _bytes_for_blocks(problem, chip, rows, depth, columns)
    return held + packed + unpacked + sums <= chip.vmem


def _bytes_for_blocks(problem: Product, chip: Chip, rows: int, depth: int, columns: int) -> int:
    """VMEM for the parts (double-buffered and widened), and each slice's operands and sums."""
    assert problem.blocks is not None
    runs = round_up(ceil_div(depth, problem.blocks.size), SUBLANES)
    parts = sum(
        runs * columns if is_of_weights(name) else rows * round_up(runs, LANES)
        for name in problem.blocks.parts
    )
    if scales_weights(problem, chip, rows):
        rows, weights = _rows_by_scaled_weights(problem, rows, least=0), 2 * 2 * depth * columns
    else:
        rows, weights = _rows_by_runs(problem, chip, rows), 0
    slices = ceil_div(depth, slice_depth(problem, chip))
    return 3 * 4 * parts + weights + 4 * rows * (depth + slices * columns)

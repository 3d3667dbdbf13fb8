"""Estimates of a convolution's time, in seconds, on the kernel and on "xla". None is measured.

A pass over the data takes the longer of two times: its bytes at the peak bandwidth of HBM, and its
multiply-adds at a share of the matrix unit's peak. Passes add up. On both sides the channels of
an array fill whole registers, and launches and stalls are free.
"""

import math

import jax.numpy as jnp

from bnnjax._core._bits import WORD_BITS, Shape, word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax._core._stages import Scale, Sums, Threshold
from bnnjax.pallas._shared import ceil_div, round_up
from bnnjax.pallas.tpu import _tiles
from bnnjax.pallas.tpu._tiles import LANES, LOAD_ROWS, Chip

# The share of the matrix unit's peak that XLA's convolution is assumed to reach.
_XLA_SHARE = 0.8
# The bfloat16 products in one of float32 at the highest precision.
_FLOAT32_PASSES = 6


def kernel_time(problem: Conv, chip: Chip, x: Shape, columns: int) -> float:
    """For a convolution without blocks that the kernel covers, of an image stored as `x`."""
    problem, x = _tiles.as_2d(problem, x)
    tile = _tiles.conv_tile(problem, chip, x, columns)
    assert tile is not None
    positions = x[0], *problem.window.output_shape(x[1:3])
    outputs = [span.outputs for span in tile.spans]
    tiles = math.prod(map(ceil_div, (*positions, columns), (*outputs, tile.columns)))
    steps = tiles * problem.window.taps // tile.taps * ceil_div(problem.depth, tile.channels)
    depth = round_up(tile.taps * tile.channels, LANES)
    work = steps * _tiles.work_of_step(problem, chip, math.prod(outputs), depth, tile.columns)

    image, result = _image_bytes(problem, x), _result_bytes(problem, math.prod(positions), columns)
    # XLA cuts the result where the tiles do not divide the batch or the height.
    is_cut = bool(positions[0] % outputs[0] or positions[1] % outputs[1])
    copied = image * tile.pads_image + result * is_cut
    moved = image + _packed_weight_bytes(problem, columns) + result
    return _pass(chip, moved, work / chip.conv_share) + _pass(chip, 2 * copied)


def xla_time(problem: Conv, chip: Chip, x: Shape, columns: int) -> float:
    """The same for `_xla`: it unpacks the weights and the image, convolves, and packs any bits."""
    pixels, depth, taps = math.prod(x[:-1]), problem.depth, problem.window.taps
    rows = x[0] * math.prod(problem.window.output_shape(x[1:-1]))
    int8_cost = 1 if chip.int8_unit else 2

    def work(rows: int, depth: int, columns: int) -> float:
        depth, columns = (round_up(length, chip.unit_depth) for length in (depth, columns))
        return max(rows, LOAD_ROWS) * depth * columns / _XLA_SHARE

    # The bytes of an unpacked element, the convolutions, and the cost of a multiply-add in each.
    if problem.lhs_code:
        lhs_digits, rhs_digits = (1 + (c.highest > 127) for c in (problem.lhs_code, problem.rhs))
        itemsize, cost = 1, int8_cost
    else:
        lhs_digits = rhs_digits = 1
        itemsize, cost = (2, 2) if problem.lhs == jnp.bfloat16 else (4, 2 * _FLOAT32_PASSES)
    image, weights = _bytes(pixels, depth, itemsize), _bytes(taps * depth, columns, itemsize)

    time = _pass(chip, _packed_weight_bytes(problem, columns) + rhs_digits * weights)
    if isinstance(problem.lhs, Code):  # a dot for each plane
        dot = int8_cost * work(pixels, 4 * word_count(depth), depth)
        time += problem.lhs.bits * _pass(chip, _image_bytes(problem, x) + lhs_digits * image, dot)

    is_packed = isinstance(problem.stage, Threshold)
    sums, result = _bytes(rows, columns, 4), _result_bytes(problem, rows, columns)
    convolutions = lhs_digits * rhs_digits
    # All but the last write their sums, and the next reads them.
    written = 2 * (convolutions - 1) * sums + (sums if is_packed else result)
    product = cost * work(rows, taps * round_up(depth, WORD_BITS), columns)
    time += _pass(chip, convolutions * (image + weights) + written, convolutions * product)
    if is_packed:  # the bits are copied to [..., words, 32], and summed from there
        time += _pass(chip, sums + 2 * _bytes(rows * word_count(columns), WORD_BITS, 4) + result)
    return time


def _pass(chip: Chip, moved: int, work: float = 0) -> float:
    """`work` counts an int8 multiply-add once, and a bfloat16 one twice."""
    return max(moved / chip.bandwidth, work / chip.bfloat16_ops)


def _bytes(rows: int, length: int, itemsize: int) -> int:
    return rows * round_up(length, LANES) * itemsize


def _image_bytes(problem: Conv, x: Shape) -> int:
    itemsize = 4 if isinstance(problem.lhs, Code) else problem.lhs.itemsize
    return _bytes(math.prod(x[:-1]), x[-1], itemsize)


def _packed_weight_bytes(problem: Conv, columns: int) -> int:
    return _bytes(problem.window.taps * problem.rhs.bits * word_count(problem.depth), columns, 4)


def _result_bytes(problem: Conv, rows: int, columns: int) -> int:
    stage = problem.stage
    if isinstance(stage, Threshold):
        return _bytes(rows, word_count(columns), 4)
    return _bytes(rows, columns, stage.dtype.itemsize if isinstance(stage, Sums | Scale) else 4)

"""The choice of tiles: a pure function of the shapes and the GPU.

A tile has 8 to 128 rows. With 8 or 16, up to four blocks share a multiprocessor, to keep more
weights in flight. A long sum that would leave the chip idle is split, into up to two blocks for
each multiprocessor. The limits here are reasoned, not timed.
"""

import math
from dataclasses import dataclass

from bnnjax._core._bits import WORD_BITS
from bnnjax._core._problem import Gpu
from bnnjax.pallas._shared import ceil_div

SLAB = 64  # the output channels that the four warps of a block multiply at once
ROW_GROUP = 8  # the tensor cores take activation rows in multiples of this
COPY_BYTES = 16  # asynchronous copies need rows of a multiple of this
# If a warp reads four words of its columns at once, this padding puts them in different banks.
WEIGHT_MARGIN = 8

FEW_ROWS = 16  # up to here, reading the weights takes longer than multiplying them
MOST_ROWS = 128  # with two slabs, their sums take 128 registers a thread, so two blocks fit
_MOST_SLOTS = 9
_RESERVED_BYTES = 3584  # of a block's shared memory: for the driver, barriers and alignment
# A block that reads up to this many words per column ends before another kernel could start.
_SHORT_SUM = 512
# So does a block with up to this many runs of block scales. Each run ends in a wait for its sums.
_FEW_RUNS = 32
_LEAST_RUNS = 8  # of a split: enough to pay for starting a block and for storing its sums


@dataclass(frozen=True)
class Runs:
    """The pieces of the depth that a step with block scales multiplies one at a time."""

    length: int
    column_bytes: int  # of a run's scales and other parts, for one column
    row_bytes: int  # the same, for one row


@dataclass(frozen=True)
class Footprint:
    """What an inner step asks of its tiles."""

    word_bytes: int  # the bytes of one activation row that meet one word of weights
    word_choices: tuple[int, ...]  # the words per step that it can take, ascending
    planes: int  # activation planes, which are stacked along the rows
    weight_planes: int
    margin: int  # unused columns beside the weights
    several_sums: bool  # it keeps more than one set of sums, so has registers for one slab only
    most_rows: int = MOST_ROWS  # of a tile, over all planes
    widest_product: int = 128  # the bytes of one activation row that are multiplied at once
    runs: Runs | None = None
    # The largest tiles are multiplied faster than the L2 cache delivers them, unless so many
    # blocks along the rows and along the columns share their loads.
    cluster: tuple[int, int] = (1, 1)

    def slot_bytes(self, rows: int, columns: int, words: int) -> int:
        """The shared memory that one step's tiles take."""
        size = self.planes * rows * (words * self.word_bytes + COPY_BYTES)
        size += 4 * self.weight_planes * words * (columns + self.margin)
        if self.runs:
            per_run = rows * self.runs.row_bytes + columns * self.runs.column_bytes
            size += per_run * ceil_div(words * WORD_BITS, self.runs.length)
        return size


@dataclass(frozen=True)
class Tiles:
    rows: int  # of the batch, per block
    columns: int  # output channels per block
    words: int  # of each weight plane, per pipeline step
    steps: int  # per tap and block
    splits: int  # blocks that share one sum
    slots: int  # steps held in shared memory
    cluster: tuple[int, int]  # blocks along the rows and the columns that share their loads


def choose(
    gpu: Gpu,
    footprint: Footprint,
    rows: int,
    positions: int,
    taps: int,
    words: int,
    columns: int,
    may_cluster: bool = False,
) -> Tiles:
    """For `rows` items with `positions` outputs each, and weights [taps, words, columns]."""
    # A second block on each multiprocessor computes while the first unpacks, waits or stores.
    memory = gpu.shared_memory // 2 - _RESERVED_BYTES
    least, *more = footprint.word_choices

    def tile_width(tile_rows: int) -> int:
        narrow = (
            columns <= SLAB or footprint.several_sums or tile_rows * footprint.planes > MOST_ROWS
        )
        return SLAB if narrow else 2 * SLAB

    def fits(tile_rows: int) -> bool:
        two_slots = 2 * footprint.slot_bytes(tile_rows, tile_width(tile_rows), least)
        return tile_rows * footprint.planes <= footprint.most_rows and two_slots <= memory

    # Beyond 32 rows, the integer wgmmas come in multiples of 16.
    tile_rows = ROW_GROUP if footprint.planes <= 4 else 2 * ROW_GROUP
    while tile_rows < rows and fits(2 * tile_rows):
        tile_rows *= 2
    tile_columns = tile_width(tile_rows)

    def blocks() -> int:
        return ceil_div(rows, tile_rows) * positions * ceil_div(columns, tile_columns)

    if blocks() < 2 * gpu.multiprocessors:
        tile_columns = SLAB
    while blocks() < gpu.multiprocessors and tile_rows > 32:
        tile_rows //= 2

    # Few rows leave registers for four blocks. If they all run at once, none ends alone.
    if footprint.planes * tile_rows <= FEW_ROWS and blocks() > 2 * gpu.multiprocessors:
        memory = gpu.shared_memory // 4 - _RESERVED_BYTES

    def room(step_words: int) -> int:
        return memory // footprint.slot_bytes(tile_rows, tile_columns, step_words)

    # A step's barriers cost about as much as the shortest step's arithmetic.
    fitting = [least, *(n for n in more if room(n) >= 3)]
    step_words = min(fitting, key=lambda n: ceil_div(words, n) * (n + least))
    steps = ceil_div(words, step_words)

    def most_splits() -> int:
        """Splitting costs another launch, so it is for a long sum that leaves the chip idle."""
        if positions > 1 or blocks() >= gpu.multiprocessors:
            return 1
        # Few rows spend their time waiting for each run, and only other blocks can use that time.
        if footprint.runs and tile_rows <= FEW_ROWS:
            run = footprint.runs.length
            if taps * words * WORD_BITS > _FEW_RUNS * run:
                return steps // ceil_div(_LEAST_RUNS * run, taps * step_words * WORD_BITS)
        is_long = taps * words * footprint.weight_planes > _SHORT_SUM
        return steps // 4 if is_long and 2 * blocks() <= gpu.multiprocessors else 1

    splits = max(1, min(2 * gpu.multiprocessors // blocks(), most_splits()))
    steps, splits = ceil_div(steps, splits), ceil_div(steps, ceil_div(steps, splits))
    slots = min(taps * steps, max(2, room(step_words)), _MOST_SLOTS)

    cluster = 1, 1
    if may_cluster and tile_rows == tile_columns == MOST_ROWS:
        down, across = footprint.cluster
        cluster = (
            math.gcd(down, ceil_div(rows, tile_rows)),
            math.gcd(across, ceil_div(columns, tile_columns)),
        )
        if 4 < slots < taps * steps:  # with a power of two, a step finds its slots by masking
            slots = 1 << (slots.bit_length() - 1)
    return Tiles(tile_rows, tile_columns, step_words, steps, splits, slots, cluster)

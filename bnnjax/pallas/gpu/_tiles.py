"""The choice of tiles: a pure function of the shapes."""

from dataclasses import dataclass

from bnnjax._core._bits import WORD_BITS
from bnnjax.pallas._shared import ceil_div

MULTIPROCESSORS = 132  # of an H100 SXM or an H200
SLAB = 64  # the output channels in one wgmma
ROW_GROUP = 8  # wgmma and its swizzled copies take activation rows in multiples of this
COPY_BYTES = 16  # the copy engine needs rows of a multiple of this

FEW_ROWS = 16  # up to here, reading the weights takes longer than multiplying them
# These two leave room for a second block on a multiprocessor.
MOST_ROWS = 128  # with two slabs, their sums take 128 registers a thread
_PIPELINE_BYTES = 108 * 1024  # of shared memory
_MOST_SLOTS = 9


@dataclass(frozen=True)
class Runs:
    """The stretches of the depth that a step with block scales multiplies one at a time."""

    length: int
    column_bytes: int  # of a run's scales and other parts, for one column
    row_bytes: int  # and for one row


@dataclass(frozen=True)
class Footprint:
    """What an inner step asks of its tiles."""

    word_bytes: int  # the bytes of one activation row that meet one word of weights
    word_choices: tuple[int, ...]  # the words per step that it can take, ascending
    planes: int  # activation planes, which are stacked along the rows
    weight_planes: int
    margin: int  # columns copied beyond the tile, only to spread its rows over the banks
    several_sums: bool  # it keeps more than one set of sums, so has registers for one slab only
    most_rows: int = MOST_ROWS  # of a tile, over all planes
    widest_product: int = 128  # the bytes of one activation row that are multiplied at once
    runs: Runs | None = None

    def bytes_per_word(self, rows: int, columns: int) -> int:
        """The shared memory that a tile takes for each word of a step."""
        size = self.planes * rows * self.word_bytes
        size += 4 * self.weight_planes * (columns + self.margin)
        if self.runs:
            per_run = rows * self.runs.row_bytes + columns * self.runs.column_bytes
            size += ceil_div(per_run * WORD_BITS, self.runs.length)
        return size


@dataclass(frozen=True)
class Tiles:
    rows: int  # of the batch, per block
    columns: int  # output channels per block
    words: int  # of each weight plane, per pipeline step
    steps: int  # per tap and block
    splits: int  # blocks that share one sum
    slots: int  # steps held in shared memory


def choose(
    footprint: Footprint, rows: int, positions: int, taps: int, words: int, columns: int
) -> Tiles:
    """For `rows` items with `positions` outputs each, and weights [taps, words, columns]."""
    # Beyond 32 rows, the integer instructions come in multiples of 16.
    tile_rows = ROW_GROUP if footprint.planes <= 4 else 2 * ROW_GROUP
    while tile_rows < rows and 2 * tile_rows * footprint.planes <= footprint.most_rows:
        tile_rows *= 2
    one_slab = columns <= SLAB or footprint.several_sums or tile_rows * footprint.planes > MOST_ROWS
    tile_columns = SLAB if one_slab else 2 * SLAB

    def blocks() -> int:
        return ceil_div(rows, tile_rows) * positions * ceil_div(columns, tile_columns)

    # A second block on each multiprocessor computes while the first unpacks, waits or stores.
    if blocks() < 2 * MULTIPROCESSORS:
        tile_columns = SLAB
    while blocks() < MULTIPROCESSORS and tile_rows > 32:
        tile_rows //= 2

    bytes_per_word = footprint.bytes_per_word(tile_rows, tile_columns)
    least, *more = footprint.word_choices
    fitting = [least, *(n for n in more if 3 * n * bytes_per_word <= _PIPELINE_BYTES)]
    # A step's barriers cost about as much as the shortest step's arithmetic.
    step_words = min(fitting, key=lambda n: ceil_div(words, n) * (n + least))
    steps = ceil_div(words, step_words)

    # Splitting costs a second launch, so it is for a long sum that leaves half the chip idle.
    splits = 1
    if positions == 1 and 2 * blocks() <= MULTIPROCESSORS:
        splits = max(1, min(2 * MULTIPROCESSORS // blocks(), steps // 4))
    split_steps = ceil_div(steps, splits)
    slots = min(taps * split_steps, _PIPELINE_BYTES // (step_words * bytes_per_word), _MOST_SLOTS)
    return Tiles(
        tile_rows, tile_columns, step_words, split_steps, ceil_div(steps, split_steps), slots
    )

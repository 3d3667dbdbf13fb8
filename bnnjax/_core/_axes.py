"""The roles that an operand's axes play in a call. Batching and sharding follow from them."""

import enum


class Axis(enum.Enum):
    ITEM = enum.auto()  # of a stack of products; a shared operand has length 1
    BATCH = enum.auto()  # stands for any number of axes, none included
    SPATIAL = enum.auto()  # of an image
    WINDOW = enum.auto()  # of a convolution's kernel
    DEPTH = enum.auto()  # the axis that is summed or packed
    COLUMNS = enum.auto()  # the output channels
    INNER = enum.auto()  # any other; it is never split


Axes = tuple[Axis, ...]


def is_batched(axes: Axes) -> bool:
    return Axis.BATCH in axes


def batch_rank(axes: Axes, ndim: int) -> int:
    """How many batch axes an array with `ndim` dimensions has."""
    return ndim - len(axes) + 1 if is_batched(axes) else 0


def labels(axes: Axes, ndim: int) -> list[tuple[Axis, int]]:
    """Each dimension's role, and its place among those with that role.

    Dimensions of different arrays correspond if their labels are equal.
    """
    repeats = {Axis.BATCH: batch_rank(axes, ndim)}
    roles = [role for role in axes for _ in range(repeats.get(role, 1))]
    return [(role, roles[:index].count(role)) for index, role in enumerate(roles)]

"""Notices when `vmap` takes away the packed axis, or one that follows it.

The packed axis counts from the end, so leading axes may come and go. After `vmap(f, -1)` it names
another axis, whose length may happen to fit. A pytree is not told of that, so it carries the shape
that its words last had, and compares that with what `vmap` hands back.
"""

from collections.abc import Sequence
from typing import Any

from bnnjax._dispatch import _internals


class LastShape(tuple[int, ...]):
    """Any two are equal, so that pytrees with other leading axes keep the same structure."""

    def __eq__(self, other: object) -> bool:
        return isinstance(self, Misplaced) == isinstance(other, Misplaced)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0


class Misplaced(LastShape):
    """The shape that the words must get back before their packed axis means anything again."""


def last_shape(before: Sequence[int], words: Any, axis: int, length: int) -> LastShape:
    """For `words` that take the place of some with shape `before`, and should be `length` long."""
    shape = getattr(words, "shape", ())
    if isinstance(before, Misplaced):
        return LastShape(shape) if tuple(before) == shape else before
    if len(shape) == len(before) - 1 and -len(before) <= axis < 0 and before[axis] == length:
        whole, mapped = _internals.mapped_axis(words) or ((), 0)
        if whole == tuple(before) and mapped >= len(before) + axis:
            return Misplaced(before)
    return LastShape(shape)

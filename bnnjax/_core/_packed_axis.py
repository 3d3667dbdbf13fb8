"""Follows the packed axis when a transform adds or removes another axis of the words.

The packed axis counts from the end, so leading axes may come and go. But `vmap(f, -1)` takes away
a later one, and all that a pytree sees of this is the words before and after.
"""

from typing import Any

import numpy as np

from bnnjax._dispatch import _internals

LOST = 0  # stands for the packed axis once that itself has been mapped away


class LastSeen:
    """The words' shape and packed axis when a pytree was last put together.

    All instances are equal, so that pytrees with other leading axes keep the same structure.
    """

    __slots__ = ("axis", "shape")

    def __init__(self, words: Any = None, axis: int = LOST) -> None:
        self.shape, self.axis = getattr(words, "shape", ()), axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LastSeen)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "_"

    def axis_in(self, words: Any, axis: int) -> int:
        """The packed axis of `words`, which have taken the place of those that were seen."""
        before, after = self.shape, getattr(words, "shape", ())
        if abs(len(after) - len(before)) != 1 or axis != self.axis:
            return axis
        if not -len(before) <= axis < 0 or getattr(words, "dtype", None) != np.uint32:
            return axis
        packed = len(before) + axis
        shorter, longer = sorted((before, after), key=len)
        # Where equal lengths leave a choice, the first axis is the likeliest to have changed.
        places = (i for i in range(len(longer)) if longer[:i] + longer[i + 1 :] == shorter)
        changed = next(places, -1)
        if longer is after:
            return axis - 1 if changed > packed else axis
        if (mapped := _internals.mapped_axis(words)) and mapped[0] == before:
            changed = mapped[1]
        if changed == packed and packed > 0 and before[packed - 1] == before[packed]:
            return LOST  # otherwise the wrong length gives it away
        return axis + 1 if changed > packed else axis

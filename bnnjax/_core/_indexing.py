"""NumPy's indexing, for arrays whose parts are packed along one axis or broadcast along some."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs, _scales
from bnnjax._core._bits import WORD_BITS, Shape, split_planes, word_count
from bnnjax._core._blocks import Blocking, block_count

# None for each new axis, and an int, a slice or an integer array for each axis of the array.
Index = tuple[Any, ...]


def normalized(index: Any, shape: Shape) -> Index:
    """Spells out ellipses, masks and missing axes, and checks the bounds, which JAX would clamp."""
    given = index if isinstance(index, tuple) else (index,)
    entries = [part for entry in given for part in _parts(entry)]
    used = sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    if used > len(shape) or len(ellipses) > 1:
        raise IndexError(f"The index {index!r} has too many entries for shape {shape}.")
    place = ellipses[0] if ellipses else len(entries)
    # An ellipsis that stands for no axis stays, because it still separates two index arrays.
    missing: list[Any] = [slice(None)] * (len(shape) - used)
    entries[place : place + 1] = missing or [...] * len(ellipses)
    for axis, place in enumerate(_places(entries)):
        entries[place] = _within(entries[place], shape[axis], axis)
    return tuple(entries)


def take_words(
    words: jax.Array, size: int, bits: int, axis: int, index: Index
) -> tuple[jax.Array, int, int]:
    """The words, the packed length and the packed axis of the indexed array."""
    place = _places(index)[axis]
    if not _is_whole(entry := index[place]):
        start, stop, step = entry.indices(size) if isinstance(entry, slice) else (0, 0, 0)
        stop = max(start, stop)
        if step != 1 or any(edge % WORD_BITS and edge != size for edge in (start, stop)):
            raise IndexError(
                f"The index {entry!r} on the packed axis, {axis}, would cut through words of "
                f"{WORD_BITS} elements. Slice that axis at multiples of {WORD_BITS}, index the "
                "other axes, or unpack first."
            )
        first, end, size = word_count(start), word_count(stop), stop - start
        planes = split_planes(words, bits, axis)
        words = jnp.concatenate(
            [jax.lax.slice_in_dim(p, first, end, 1, axis) for p in planes], axis
        )
    taken = words[(*index[:place], slice(None), *index[place + 1 :])]
    return taken, size, -1 - _axes_after(index, place)


def take_blocks(
    index: Index, shape: Shape, blocking: Blocking | None
) -> tuple[Index, Blocking | None]:
    """The index for parts that have an entry per block, and the blocks of the indexed array."""
    if blocking is None:
        return index, None
    size, place = blocking.size, _places(index)[blocking.axis]
    entry, length = index[place], shape[blocking.axis]
    start, stop, step = entry.indices(length) if isinstance(entry, slice) else (0, 0, 0)
    if step != 1 or (start % size and start < stop):
        raise IndexError(
            f"The index {entry!r} on axis {blocking.axis} would cut through blocks of {size} "
            f"elements. Slice that axis from a multiple of {size}, index the other axes, or "
            "dequantize first."
        )
    blocks = slice(start // size, start // size + block_count(max(stop - start, 0), size))
    of_parts = (*index[:place], blocks, *index[place + 1 :])
    return of_parts, Blocking(size, -1 - _axes_after(index, place))


def take_broadcast(part: jax.Array, index: Index) -> jax.Array:
    """Indexes a scale or zero point. Its axes of length 1 stay broadcast."""
    entries = list(index)
    for length, place in zip(part.shape, _places(index), strict=True):
        if length == 1 and isinstance(entry := entries[place], slice):
            entries[place] = slice(None)
        elif length == 1:
            entries[place] = 0 if isinstance(entry, int) else np.zeros((1,) * entry.ndim, int)
    return part[tuple(entries)]


def permutation(axes: tuple[Any, ...], ndim: int) -> tuple[int, ...]:
    """The arguments of `transpose`, in any of NumPy's forms."""
    if len(axes) == 1 and (axes[0] is None or _inputs.is_sequence(axes[0])):
        axes = () if axes[0] is None else tuple(axes[0])
    order = tuple(_inputs.negative_axis(axis, ndim, "axes") + ndim for axis in axes)
    if axes and sorted(order) != list(range(ndim)):
        raise ValueError(f"axes must name each of the {ndim} axes once, got {axes}.")
    return order or tuple(reversed(range(ndim)))


class _MaskAxis:
    """The true positions along one axis of a boolean mask, and the mask's length there."""

    def __init__(self, positions: np.ndarray, length: int) -> None:
        self.positions, self.length = positions, length


def _parts(entry: Any) -> list[Any]:
    if entry is None or entry is ... or isinstance(entry, slice):
        return [entry]
    array = _inputs.as_array(entry, "index")
    if array.dtype == bool and array.ndim and not _inputs.is_traced(array):
        return list(map(_MaskAxis, np.nonzero(np.asarray(array)), array.shape))
    if isinstance(entry, list) and not array.size:
        return [array.astype(int)]
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise IndexError(
            f"An index must be an int, a slice, None, an integer array or an untraced boolean "
            f"mask, got {entry!r}."
        )
    return [operator.index(array) if isinstance(array, np.ndarray) and not array.ndim else array]


def _within(entry: Any, length: int, axis: int) -> Any:
    if isinstance(entry, _MaskAxis):
        if entry.length != length:
            raise IndexError(f"A mask of length {entry.length} does not fit axis {axis}, {length}.")
        return entry.positions
    if not isinstance(entry, slice) and isinstance(length, int) and _scales.is_visible(entry):
        values = np.asarray(entry)
        if (outside := values[(values < -length) | (values >= length)]).size:
            raise IndexError(f"Index {outside[0]} is out of range for axis {axis}, of {length}.")
    return entry


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def _places(index: Any) -> list[int]:
    """The place in the index of each axis's entry."""
    return [place for place, entry in enumerate(index) if entry is not None and entry is not ...]


def _axes_after(index: Index, place: int) -> int:
    """How many axes of the result follow the one that the slice at `place` gives.

    As in NumPy, the axes from index arrays stay in place if those arrays are adjacent in the index,
    and otherwise move to the front.
    """
    gathers = [i for i in _places(index) if not isinstance(index[i], slice)]
    kept = sum(entry is None or isinstance(entry, slice) for entry in index[place + 1 :])
    if gathers and gathers[0] > place and gathers[-1] - gathers[0] == len(gathers) - 1:
        return kept + max(np.ndim(index[i]) for i in gathers)
    return kept

"""A weight that has been transposed, reshaped or cast, with none of that carried out yet."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import linen as nn

from bnnjax.deploy._sites import MarkedSite
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._linen import parameter_names
from bnnjax.layers._mark import MARK


class Use(NamedTuple):
    """How a product or a lookup takes a weight."""

    arrangement: Arrangement
    features: int  # of the input
    is_lookup: bool = False


class Factor(NamedTuple):
    """A digit of the index into the flattened weight. An axis of a view is a series of these."""

    stride: int
    length: int
    is_reversed: bool = False


Axis = tuple[Factor, ...]


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """A pytree whose leaves have the axes that stack layers in front, so a loop can slice them."""

    source: Any  # a marked layer's entries; or while uses are being found, the float weight
    base: tuple[int, ...] = dataclasses.field(metadata=_STATIC)  # the weight's shape
    axes: tuple[Axis, ...] = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    # While uses are being found, a callback that records each one.
    note: Callable[[Use | str], None] | None = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, weight: Any, note: Callable[[Use | str], None] | None) -> Self:
        factors = map(Factor, _strides(weight.shape), weight.shape)
        axes = tuple((factor,) if factor.length != 1 else () for factor in factors)
        return cls(weight, weight.shape, axes, jax.dtypes.canonicalize_dtype(weight.dtype), note)

    @classmethod
    def of_layer(cls, entries: Mapping[str, Any]) -> Self:
        mark = entries[MARK]
        names = {MARK, mark.weight, *parameter_names(mark)} & set(entries)
        source = {name: nn.unbox(entries[name]) for name in names}
        return cls.of(source[mark.weight], None).replace(source=source)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def site(self) -> MarkedSite | None:
        return None if self.note else MarkedSite((), self.source)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.length for factor in axis) for axis in self.axes)

    def values(self) -> jax.Array:
        weight = self.site.values() if self.site else self.source
        own = self.arrangement([[axis] for axis in range(len(self.axes))])
        return own.apply(weight).reshape(self.shape).astype(self.dtype)

    def transposed(self, order: Sequence[int]) -> Self:
        return self.replace(axes=tuple(self.axes[axis] for axis in order))

    def reversed(self, axes: Sequence[int]) -> Self:
        def flipped(axis: Axis) -> Axis:
            return tuple(own._replace(is_reversed=not own.is_reversed) for own in axis)

        return self.replace(
            axes=tuple(flipped(x) if i in axes else x for i, x in enumerate(self.axes))
        )

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if a new axis would cut across the old ones, which only a transposed view can do."""
        factors, axes = _merged(itertools.chain(*self.axes)), []
        for length in shape:
            axis = []
            while length > 1:
                first = factors.pop(0)
                if length % first.length and first.length % length:
                    return None
                if (rest := first.length // length) > 1:
                    factors.insert(0, first._replace(length=rest))
                    first = first._replace(stride=first.stride * rest, length=length)
                axis.append(first)
                length //= first.length
            axes.append(tuple(axis))
        return self.replace(axes=tuple(axes))

    def item(self) -> Self | None:
        """The view of one layer of a stack, with its leaves not yet sliced; None if no stack."""
        rank = len(self.site.arrangement.shape) if self.site else 2
        first = View.of(jax.ShapeDtypeStruct(self.base, self.dtype), None).axes[0]
        if len(self.base) > rank and self.axes and self.axes[0] == first:
            return self.replace(base=self.base[1:], axes=self.axes[1:])
        return None

    def in_order(self, axes: Iterable[int]) -> list[int]:
        """Sorts these axes as the weight has them, so that every use arranges it alike."""
        return sorted(axes, key=lambda i: -max((own.stride for own in self.axes[i]), default=0))

    def arrangement(self, groups: Sequence[Sequence[int]], batch_rank: int = 0) -> Arrangement:
        """The arrangement that merges each group of the view's axes into one."""
        merged = [_merged(own for i in group for own in self.axes[i]) for group in groups]
        strides = {own.stride for own in itertools.chain(*merged)} | {1, math.prod(self.base)}
        cuts = sorted(strides | set(_strides(self.base)), reverse=True)
        if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
            cuts = sorted(strides, reverse=True)
        split = tuple(outer // inner for outer, inner in itertools.pairwise(cuts))
        shape = self.base if split == tuple(n for n in self.base if n != 1) else split
        own_strides = _strides(shape)

        def axes_in(factors: Iterable[Factor]) -> tuple[int, ...]:
            return tuple(
                axis
                for stride, length, _ in factors
                for axis in range(len(shape))
                if shape[axis] != 1 and stride <= own_strides[axis] < stride * length
            )

        found = [axes_in(group) for group in merged]
        flipped = tuple(sorted(axes_in(own for own in itertools.chain(*merged) if own.is_reversed)))
        for axis in (axis for axis, length in enumerate(shape) if length == 1):
            is_free = len(found) == len(shape) and not found[axis]
            found[axis if is_free else -1] += (axis,)
        return Arrangement(self.base, tuple(found), batch_rank, flipped, split * (shape is split))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _merged(factors: Iterable[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for own in factors:
        if merged and merged[-1][::2] == (own.stride * own.length, own.is_reversed):
            own = own._replace(length=own.length * merged.pop().length)
        merged.append(own)
    return merged

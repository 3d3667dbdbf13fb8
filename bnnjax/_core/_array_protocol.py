"""What makes `PackedArray` and `QuantizedArray` behave like arrays."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from bnnjax._core import _indexing, _inputs
from bnnjax._core._bits import Shape


class ArrayProtocol(_inputs.Coded):
    __array_priority__ = 100  # or NumPy would unpack this array for `ndarray @ self`

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def _values(self) -> jax.Array: ...

    @abc.abstractmethod
    def _take(self, index: _indexing.Index) -> Any: ...

    @abc.abstractmethod
    def _transposed(self, order: tuple[int, ...]) -> Any: ...

    def __getitem__(self, index: Any) -> Self:
        """Indexes and gathers as NumPy does. A packed axis can only be sliced between words."""
        return self._take(_indexing.normalized(index, self.shape))

    def transpose(self, *axes: Any) -> Self:
        """Permutes the axes as NumPy does. The packed axis moves along, so no bit is shifted."""
        return self._transposed(_indexing.permutation(axes, len(self.shape)))

    @property
    def T(self) -> Self:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"A {type(self).__name__} with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True  # as for any object, so that `if weights:` does not ask for the length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(
                f"A {type(self).__name__} has to be unpacked, so copy cannot be False."
            )
        return np.asarray(self._values(), dtype, copy=copy)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        """Hands NumPy the unpacked values. Otherwise `np.size` would read the packed length."""

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(plain, value))
            if not isinstance(value, ArrayProtocol):
                return value
            needs_values = function not in (np.shape, np.ndim, np.size)
            return np.asarray(value) if needs_values else np.broadcast_to(0, value.shape)

        return function(*plain(args), **{name: plain(value) for name, value in kwargs.items()})

    def __eq__(self, other: object) -> bool:
        """Whether two arrays have the same encoding, shape and values: one bool for the whole."""
        if isinstance(other, int | float | np.number | np.ndarray | jax.Array):
            raise TypeError(
                f"A {type(self).__name__} is not compared element by element: compare "
                "np.asarray(array), unpack(array) or quant.dequantize(array)."
            )
        if not isinstance(other, type(self)):
            return NotImplemented
        if self is other or len({jax.tree.structure(self), jax.tree.structure(other)}) > 1:
            return self is other
        own, theirs = jax.tree.leaves(self), jax.tree.leaves(other)
        if any(map(_inputs.is_traced, own + theirs)):
            raise TypeError(
                f"Traced {type(self).__name__}s cannot be compared with ==: compare the values "
                "that unpack or quant.dequantize gives."
            )
        if not all(isinstance(leaf, np.ndarray | jax.Array) for leaf in own + theirs):
            return own == theirs  # a tree of shardings, say
        return all(map(np.array_equal, own, theirs)) or np.array_equal(self, other)  # type: ignore[arg-type]

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

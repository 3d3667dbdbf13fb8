"""How a kernel in Flax's shape becomes one that a product takes, [*window, K, N]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Arrangement:
    """Quantizers see the arranged kernel, and a frozen layer stores that form.

    Leading axes beyond `shape` stack layers, and stay as they are.
    """

    shape: tuple[int, ...]  # of the latent kernel
    groups: tuple[tuple[int, ...], ...]  # the latent axes that merge into each arranged axis
    batch_rank: int = 0  # arranged axes in front, each index of which is a product of its own
    flipped: tuple[int, ...] = ()  # the latent axes that are reversed
    split: tuple[int, ...] = ()  # if given, a reshape comes first, and gives the latent axes

    @classmethod
    def plain(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple((axis,) for axis in range(len(shape))))

    @classmethod
    def matrix(
        cls,
        shape: Sequence[int],
        summed: Sequence[int],
        features: Sequence[int],
        batch: Sequence[int] = (),
    ) -> Self:
        groups = *((axis,) for axis in batch), tuple(summed), tuple(features)
        return cls(tuple(shape), groups, len(batch))

    @property
    def arranged(self) -> tuple[int, ...]:
        return tuple(math.prod(self.lengths(axis)) for axis in range(len(self.groups)))

    @property
    def product_shape(self) -> tuple[int, ...]:
        return self.arranged[self.batch_rank :]

    @property
    def is_plain(self) -> bool:
        return self == self.plain(self.shape)

    def lengths(self, axis: int) -> tuple[int, ...]:
        """The lengths of the latent axes that make up an arranged one."""
        return tuple((self.split or self.shape)[own] for own in self.groups[axis])

    def stack(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The leading axes of a latent kernel of this shape."""
        return self._stack_of(shape, self.shape)

    def apply(self, kernel: Any) -> Any:
        if self.is_plain:
            return kernel
        stack = self.stack(kernel.shape)
        kernel = kernel.reshape(*stack, *(self.split or self.shape))
        kernel = jnp.flip(kernel, [len(stack) + axis for axis in self.flipped])
        return kernel.transpose(self._order(len(stack))).reshape(*stack, *self.arranged)

    def undo(self, kernel: Any) -> Any:
        stack = self._stack_of(kernel.shape, self.arranged)
        split = [length for axis in range(len(self.groups)) for length in self.lengths(axis)]
        kernel = kernel.reshape(*stack, *split).transpose(np.argsort(self._order(len(stack))))
        return jnp.flip(kernel, [len(stack) + axis for axis in self.flipped]).reshape(
            *stack, *self.shape
        )

    def names(self, names: Sequence[Any], ndim: int) -> tuple[Any, ...]:
        """The arranged form of a sharding annotation. A merged axis is split as its first part."""
        stack, names = ndim - len(self.shape), (*names, *[None] * (ndim - len(names)))
        groups = (own and not self.split and names[stack + own[0]] for own in self.groups)
        return (*names[:stack], *(name or None for name in groups))

    def _order(self, stack: int) -> list[int]:
        return [*range(stack), *(stack + axis for group in self.groups for axis in group)]

    @staticmethod
    def _stack_of(shape: tuple[int, ...], own: tuple[int, ...]) -> tuple[int, ...]:
        stack = shape[: max(len(shape) - len(own), 0)]
        if shape[len(stack) :] != own:
            raise ValueError(
                f"The kernel must have shape {own}, after any axes that stack layers, got {shape}."
            )
        return stack

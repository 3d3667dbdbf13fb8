"""Keeps `vmap` from moving the packed axis, or the axis of blocks.

Those axes count from the end, so only axes in front of them may come and go. After `in_axes=-1` or
`out_axes=-1` they would name another axis, whose length may happen to fit. Shapes cannot show that,
and JAX tells a pytree's leaves, but not its nodes, which axis it maps. So while `vmap` flattens an
array, its codes are wrapped in a leaf that checks the axis and then unwraps itself.

Making the array itself such a leaf would be simpler, but `in_axes` could then not be a pytree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bnnjax._dispatch import _internals


def guarded(leaf: Any, axis: int, what: str) -> Any:
    """For a pytree's `flatten` to return in place of `leaf`. `what` names the axis in errors."""
    if _internals.is_flattening_for_vmap() and isinstance(leaf, jax.Array | np.ndarray):
        return _Guard(leaf, axis, what)
    return leaf


def check_unflattened(leaf: Any, axis: int, what: str) -> None:
    """Checks the axis when `vmap` got bare leaves and the array is rebuilt inside, as in NNX."""
    if isinstance(leaf, jax.core.Tracer):
        _Guard(leaf, axis, what).check(_internals.in_axis(leaf), leaf.ndim + 1, "in_axes")


@dataclass(frozen=True, eq=False)
class _Guard:
    array: Any
    axis: int
    what: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def check(self, mapped: Any, ndim: int, name: str) -> None:
        """`mapped` is an axis of the whole stack, which has `ndim` of them."""
        if isinstance(mapped, int) and mapped % ndim - ndim >= self.axis:
            raise ValueError(
                f"vmap got {mapped} in {name} for an array whose {self.what} is {self.axis}. The "
                f"{self.what} cannot be mapped, nor any that follows it: map an earlier axis, "
                "such as 0, and use the array's transpose to move it there or back."
            )


def _enter(to_item: Callable[..., Any], _: Any, guard: _Guard, mapped: Any) -> Any:
    guard.check(mapped, guard.array.ndim, "in_axes")
    return to_item(guard.array, mapped)


def _leave(to_stack: Callable[..., Any], size: int, guard: _Guard, mapped: Any) -> Any:
    guard.check(mapped, guard.array.ndim + 1, "out_axes")
    return to_stack(size, guard.array, mapped)


_internals.register_vmappable(_Guard, _enter, _leave, lambda guard: jax.typeof(guard.array))

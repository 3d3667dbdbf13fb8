"""Many products or searches of one shape, in one kernel call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from bnnjax._core._axes import Axes, Axis
from bnnjax._core._problem import Problem, Product, Shaped
from bnnjax._core._top_k import TopK


@dataclass(frozen=True)
class Stack(Problem):
    """Every operand of `product` has `rank` more axes in front, which broadcast as in NumPy.

    A back end never sees a stack: `vmap` carries it through the back end's code. That makes the
    items part of a Pallas kernel's grid, and hands them all to one call of a native kernel.
    """

    product: Product | TopK
    rank: int

    @property
    def operands(self) -> dict[str, Axes]:
        return {name: self._items + axes for name, axes in self.product.operands.items()}

    @property
    def result_axes(self) -> Axes:
        return self._items + self.product.result_axes

    def results(self, operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        items = stack_shape(list(operands.values()), self.rank)
        results = self.product.results(self._of_item(operands))
        return [result.update(shape=(*items, *result.shape)) for result in results]

    def _of_item(self, operands: Shaped) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(x.shape[self.rank :], x.dtype)
            for name, x in operands.items()
        }

    @property
    def _items(self) -> Axes:
        return (Axis.ITEM,) * self.rank


def unstacked(problem: Problem) -> tuple[Problem, int]:
    """The problem of one item, and the number of stacked axes."""
    return (problem.product, problem.rank) if isinstance(problem, Stack) else (problem, 0)


def over_items(function: Callable[..., Any], rank: int, *arguments: Any) -> Any:
    """Maps `function` over `rank` leading axes of every array. Axes of length 1 broadcast."""
    if not rank:
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)
    (length,) = stack_shape(leaves, 1)
    mapped = {i: x for i, x in enumerate(leaves) if x.shape[0] == length}

    def item(mapped: dict[int, jax.Array]) -> Any:
        own = [mapped[i] if i in mapped else x[0] for i, x in enumerate(leaves)]
        return over_items(function, rank - 1, *jax.tree.unflatten(tree, own))

    return jax.vmap(item)(mapped)


def stack_shape(arrays: list[Any], rank: int) -> tuple[int, ...]:
    return tuple(
        next((x.shape[axis] for x in arrays if x.shape[axis] != 1), 1) for axis in range(rank)
    )

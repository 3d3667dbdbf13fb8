"""Checks calibration data as users bring it, and brings it to a few shapes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Batch = tuple[Any, ...]  # the model's arguments

_MOST_SHAPES = 4  # each costs a compilation of the model
_LEAST_SHARE = 1 / 6  # the smallest part of a batch that one of its windows may hold


def checked(batches: Any) -> list[Batch]:
    if (
        hasattr(batches, "shape")
        or isinstance(batches, Mapping)
        or not isinstance(batches, Iterable)
    ):
        raise TypeError(
            f"batches must be an iterable of the model's inputs, got {type(batches).__name__}. "
            "For one batch, pass [batch]."
        )
    copies = [_copied(batch if type(batch) is tuple else (batch,)) for batch in batches]
    for index, batch in enumerate(copies):
        floats = (x for x in _arrays(batch) if jnp.issubdtype(x.dtype, jnp.inexact))
        with np.errstate(over="ignore"):
            if not all(np.isfinite(np.asarray(x, np.float32)).all() for x in floats):
                raise ValueError(f"Batch {index} holds NaN or infinity. Calibrate on finite data.")
    if not (filled := [batch for batch in copies if any(x.size for x in _arrays(batch))]):
        raise ValueError(f"batches must hold some data, got {len(copies)} empty batches.")
    return filled


def _copied(batch: Batch) -> Batch:
    """Copies the arrays: a generator may refill its buffer, which a CPU's JAX array can share."""

    def is_array(node: Any) -> bool:
        is_list = isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))
        return is_list or hasattr(node, "__array__")

    def copy(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return jax.block_until_ready(x.copy())
        return np.array(x) if is_array(x) else x

    return jax.tree.map(copy, batch, is_leaf=lambda node: isinstance(node, list) and is_array(node))


def _arrays(batch: Batch) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(batch) if hasattr(leaf, "shape")]


def with_few_shapes(batches: list[Batch]) -> list[Batch]:
    """If there are many shapes, covers each batch with windows in the shape of a smaller one.

    The largest batches stay whole, since a model's activations may grow with its input's length.
    """
    shapes = [tuple(x.shape for x in _arrays(batch)) for batch in batches]
    forms = {
        (jax.tree.structure(b), *map(len, own)) for b, own in zip(batches, shapes, strict=True)
    }
    if len(set(shapes)) <= _MOST_SHAPES or len(forms) > 1:
        return batches
    # Axes whose lengths agree in every batch are one dimension, such as the tokens' and a mask's.
    axes = list(zip(*(sum(own, ()) for own in shapes), strict=True))
    dimensions = list(dict.fromkeys(axes))
    lengths = list(zip(*dimensions, strict=True))

    windows: list[tuple[int, ...]] = []
    covers = {}
    *others, largest = sorted(set(lengths), key=math.prod)
    for own in others:
        fitting = [w for w in windows if all(0 < a <= b for a, b in zip(w, own, strict=True))]
        if not fitting or math.prod(fitting[-1]) < _LEAST_SHARE * math.prod(own):
            windows.append(own)
        covers[own] = own if windows[-1] == own else fitting[-1]
    covers[largest] = largest
    places = [dimensions.index(axis) for axis in axes]
    pairs = zip(batches, lengths, strict=True)
    return [part for batch, own in pairs for part in _windows(batch, places, own, covers[own])]


def _windows(
    batch: Batch, places: list[int], lengths: tuple[int, ...], window: tuple[int, ...]
) -> Iterator[Batch]:
    """`places` has the dimension of each axis of each array. Neighbouring windows may overlap."""
    starts = (
        np.linspace(0, length - size, -(-length // size), dtype=int) if size else [0]
        for length, size in zip(lengths, window, strict=True)
    )
    for corner in itertools.product(*starts):
        cuts = (slice(corner[place], corner[place] + window[place]) for place in places)

        def cut(x: Any, cuts: Iterator[slice] = cuts) -> Any:
            return np.asarray(x)[*itertools.islice(cuts, x.ndim)] if hasattr(x, "shape") else x

        yield jax.tree.map(cut, batch)

"""Converts users' arguments to arrays, ints and axes, or says what is wrong with them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ArrayLike = jax.typing.ArrayLike | Sequence[Any]


class Coded:
    """Marks our own array types. NumPy can convert them, but we never do so unasked."""


def as_array(value: Any, name: str) -> jax.Array | np.ndarray:
    """An array of real numbers. Host data stays in NumPy, so that 64-bit values are seen whole."""
    if type(value) is np.ndarray and value.dtype == np.float32:  # spares a short call the checks
        return value
    if isinstance(value, Coded):
        raise TypeError(
            f"{name} must be an array of real numbers, got {type(value).__name__}: "
            "get its values from unpack or quant.dequantize."
        )
    if not isinstance(value, jax.Array) and hasattr(value, "__jax_array__"):  # an nnx.Param, say
        value = value.__jax_array__()
    if not isinstance(value, jax.Array):
        nested = isinstance(value, list | tuple)
        traced = nested and any(is_traced(leaf) for leaf in jax.tree.leaves(value))
        try:
            array = jnp.asarray(value) if traced else np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    else:
        array = value
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"{name} must be an array of real numbers, "
            f"got {type(value).__name__} with dtype {array.dtype}."
        )
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def as_int(value: Any, name: str, minimum: int | None = None) -> int:
    if isinstance(value, bool) or is_traced(value):
        raise TypeError(f"{name} must be a Python int (static under jit), got {value!r}.")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    return number


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def per_axis(value: Any, name: str, rank: int) -> tuple[int, ...]:
    """One positive int for each of `rank` spatial axes."""
    values = tuple(value) if is_sequence(value) else (value,) * rank
    if len(values) != rank:
        raise ValueError(
            f"{name} must be an int or {rank} of them, one per spatial axis, got {value!r}."
        )
    return tuple(as_int(item, name, minimum=1) for item in values)


def negative_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    axis = as_int(axis, name)
    if not -ndim <= axis < ndim:
        advice = f"use one from {-ndim} to {ndim - 1}" if ndim else "a scalar has no axis"
        raise ValueError(f"{name}={axis} is out of range for {ndim} dimensions: {advice}.")
    return axis % ndim - ndim


def one_of(value: Any, name: str, options: Any) -> str:
    """The option that `value` names, in any case."""
    for option in options:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")


def shown(value: Any) -> str:
    """Text from a file or a model, for a message. Long or unprintable text is cut and quoted."""
    text = str(value)
    return text if text.isprintable() and len(text) <= 120 else f"{text[:120]!r:.160}..."


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A tree's arrays, and a function that puts others in their places. Its other leaves stay."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
    others = [None if hasattr(leaf, "shape") else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(others)])

    return [leaves[i] for i in places], rebuild

"""Products over any axes, as `LinearGeneral` and `Einsum` describe them, run as dense layers."""

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.typing import Initializer

from bnnjax._core import _inputs
from bnnjax.layers import _functional, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._functional import Layer
from bnnjax.layers._product import Parameters, multiply, resharded
from bnnjax.ops._float_products import FloatDot


def as_tuple(value: Any, name: str, minimum: int | None = None) -> tuple[int, ...]:
    values = value if _inputs.is_sequence(value) else (value,)
    return tuple(_inputs.as_int(each, name, minimum) for each in values)


def general_arrangement(
    batch: Sequence[int], inputs: Sequence[int], features: Sequence[int]
) -> Arrangement:
    """For a kernel [*batch, *inputs, *features]."""
    shape, first, last = (*batch, *inputs, *features), len(batch), len(batch) + len(inputs)
    return Arrangement.matrix(shape, range(first, last), range(last, len(shape)), range(first))


def flat_init(init: Initializer, arrangement: Arrangement | None = None) -> Initializer:
    """As in Flax, an initializer sees a matrix or a vector, and so finds the right fan-in."""

    def flat(key: jax.Array, shape: Any, dtype: Any) -> Any:
        columns = arrangement.arranged[-1:] if arrangement else ()
        rows = math.prod(arrangement.arranged[:-1] if arrangement else shape)
        return _reshaped(init(key, (rows, *columns), dtype), shape)

    return flat  # type: ignore[return-value]


def _reshaped(value: Any, shape: Any) -> Any:
    """Keeps what `with_partitioning` has put around an array."""
    if isinstance(value, nnx.VariableMetadata):
        return dataclasses.replace(value, raw_value=value.raw_value.reshape(shape))
    return jax.tree.map(lambda x: x.reshape(shape), value)


def input_axes(axes: Sequence[int], ndim: int) -> list[int]:
    """In ascending order, as Flax takes them."""
    return sorted(_inputs.negative_axis(axis, ndim) + ndim for axis in axes)


def check_batch_axes(axes: Sequence[int], name: str) -> None:
    if sorted(axes) != list(range(len(axes))):
        raise ValueError(f"{name} must be consecutive axes from 0, got {tuple(axes)}.")


def general(
    layer: Layer,
    x: jax.Array,
    batch: Sequence[int],
    summed: Sequence[int],
    arrangement: Arrangement,
    parameters: Parameters,
    out_sharding: Any = None,
) -> jax.Array:
    """Returns [*batch, *other axes of x, *features]. The bias reshapes to [*batch, *features]."""
    lengths, found = arrangement.arranged, [x.shape[axis] for axis in (*batch, *summed)]
    wanted = [*lengths[: len(batch)], *arrangement.lengths(-2)]
    if found != wanted or len({*batch, *summed}) < len(wanted):
        raise ValueError(
            f"This layer takes inputs with lengths {tuple(wanted)} on the axes "
            f"{(*batch, *summed)}, got shape {x.shape}."
        )
    others = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    x = x.transpose(*batch, *others, *summed)
    x = x.reshape(*x.shape[: x.ndim - len(summed)], lengths[-2])
    if parameters.bias is not None:
        parameters = parameters._replace(bias=parameters.bias.reshape(*lengths[:-2], lengths[-1]))
    features = arrangement.lengths(-1)
    # A product over a sharded sum has to be told how to shard its result.
    is_matrix = not batch and len(features) == 1
    _functional.check_rank(parameters.kernel, len(batch) + 2)
    product = FloatDot(layer.precision, out_sharding if is_matrix else None)
    y = batched(product, x, parameters, len(batch))
    return resharded(y.reshape(*y.shape[:-1], *features), out_sharding)


def batched(product: FloatDot, x: jax.Array, parameters: Parameters, rank: int) -> jax.Array:
    """`multiply` for each index of the first `rank` axes of `x` and of the parameters."""
    if not rank:
        return multiply(product, x, parameters)
    quantizers = {name: getattr(parameters, name) for name in _quantizers.NAMES}

    def item(x: jax.Array, kernel: Any, bias: Any, states: dict[str, Any]) -> jax.Array:
        own: Any = {name: _quantizers.updated(q, states[name]) for name, q in quantizers.items()}
        return batched(product, x, parameters._replace(kernel=kernel, bias=bias, **own), rank - 1)

    states = {name: _quantizers.stacked_state(q, 2) for name, q in quantizers.items()}
    return jax.vmap(item)(x, parameters.kernel, parameters.bias, states)


class Subscripts(NamedTuple):
    """An einsum of an input and a kernel. The input and the result may hold "..."."""

    x: str
    kernel: str
    result: str

    @classmethod
    def of(cls, text: Any, shape: Sequence[int]) -> "Subscripts":
        operands, arrow, result = str(text).replace(" ", "").partition("->")
        x, _, kernel = operands.partition(",")
        own_x, own_result = x.replace("...", "", 1), result.replace("...", "", 1)
        is_product = all(
            set(letters) <= set(string.ascii_letters) and len(set(letters)) == len(letters)
            for letters in (own_x, kernel, own_result)
        ) and all((x + kernel + result).count(letter) > 1 for letter in own_x + kernel + own_result)
        if not (arrow and is_product and len(kernel) == len(shape)) or ("." in x) != (
            "." in result
        ):
            raise ValueError(
                f"einsum_str must be like '...d,dhk->...hk', for an input and a kernel of shape "
                f"{tuple(shape)}, got {text!r}. Each letter must be in two of the three places, "
                "and at most once in each."
            )
        return cls(x, kernel, result)

    @property
    def batch(self) -> list[str]:
        return [letter for letter in self.kernel if letter in self.x and letter in self.result]

    @property
    def summed(self) -> list[str]:
        return [letter for letter in self.kernel if letter not in self.result]

    @property
    def features(self) -> list[str]:
        return [letter for letter in self.kernel if letter not in self.x]

    def arrangement(self, shape: Sequence[int]) -> Arrangement:
        groups = self.summed, self.features, self.batch
        return Arrangement.matrix(shape, *([*map(self.kernel.index, group)] for group in groups))

    def bias_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The kernel's axes that reach the result, in the result's order."""
        return tuple(shape[self.kernel.index(c)] for c in self.result if c in self.kernel)


def einsum(
    layer: Layer,
    x: jax.Array,
    subscripts: Subscripts,
    shape: Sequence[int],
    parameters: Parameters,
    out_sharding: Any = None,
) -> jax.Array:
    named = len(subscripts.x.replace("...", ""))
    if x.ndim < named or (x.ndim > named and "..." not in subscripts.x):
        raise ValueError(f"inputs must have the axes {subscripts.x!r}, got shape {x.shape}.")
    unnamed = "".join(chr(0x100 + axis) for axis in range(x.ndim - named))
    of_x, of_result = (text.replace("...", unnamed) for text in (subscripts.x, subscripts.result))
    if (bias := parameters.bias) is not None:
        letters, wanted = (
            [c for c in of_result if c in subscripts.kernel],
            subscripts.bias_shape(shape),
        )
        if bias.size != math.prod(wanted):
            raise ValueError(f"This layer's bias needs shape {wanted}, got {bias.shape}.")
        order = [letters.index(c) for c in subscripts.batch + subscripts.features]
        parameters = parameters._replace(bias=bias.reshape(wanted).transpose(order))

    others = [letter for letter in of_x if letter not in subscripts.kernel]
    order = [(subscripts.batch + others + subscripts.features).index(c) for c in of_result]
    axes = ([*map(of_x.index, group)] for group in (subscripts.batch, subscripts.summed))
    batch, summed = axes
    sharding = out_sharding if order == sorted(order) else None
    y = general(layer, x, batch, summed, subscripts.arrangement(shape), parameters, sharding)
    return resharded(y.transpose(order), out_sharding)

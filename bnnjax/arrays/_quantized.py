"""`QuantizedArray`: integer codes, and what turns them into real numbers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bnnjax._core import _blocks, _codebook, _indexing, _inputs, _scales, _vmap
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import INT8, range_of
from bnnjax._core._custom_jvp import custom_jvp
from bnnjax.arrays._packed import Array, PackedArray, checked_code, kind_of, unpack

_FIELDS = ("codes", "scale", "zero_point", "offset")


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class QuantizedArray(Array):
    """Real numbers as integer codes: `real = scale * (codes - zero_point) + offset`. A pytree.

    Make one with `quant.quantize`, or from codes that you already have:

    >>> q = QuantizedArray(np.int8([[3, -1]]), scale=0.5, zero_point=1)
    >>> q.shape, q.scale
    ((1, 2), 0.5)
    >>> q = QuantizedArray(np.ones((1, 20), np.int8), scale=[[2.0, -0.5]], block_size=16)
    >>> np.asarray(q)[0, 14:18].tolist()
    [2.0, 2.0, -0.5, -0.5]

    Attributes:
        codes: A `PackedArray`, or a plain integer array.
        scale: Positive and finite. A single number stays static under `jit`. An array is a leaf
            that has the codes' rank and broadcasts to their shape.
        zero_point: The code of real zero, within the codes' range: static or a leaf, like `scale`.
            A traced one cannot be checked, and saturates to that range.
        block_size: None, 16, or a multiple of 32. That many neighbours along the packed axis share
            a scale, a zero point and an offset, and the last block may be shorter. Those three then
            have one entry per block on that axis; for plain codes, that is how the axis is told.
            A block's scale may be zero or negative, and float16 stays float16.
        offset: A finite real number, static or a leaf, like `scale`.
        codebook: None, or the int8 values that unsigned codes index: `2**bits` of them for packed
            codes. `codebook[codes]` then takes the codes' place in the formula. It is static.
    """

    codes: PackedArray | jax.Array
    scale: float | jax.Array
    zero_point: int | jax.Array
    block_size: int | None = None
    offset: float | jax.Array = 0
    codebook: np.ndarray | None = None
    _codebook: tuple[int, ...] | None = dataclasses.field(default=None, init=False)
    _blocking: Blocking | None = dataclasses.field(default=None, init=False)
    # The length of plain codes' axis of blocks, modulo the block size. See `_check_codes`.
    _remainder: int | None = dataclasses.field(default=None, init=False)

    def __init__(
        self,
        codes: PackedArray | _inputs.ArrayLike,
        scale: _inputs.ArrayLike,
        zero_point: _inputs.ArrayLike = 0,
        block_size: int | None = None,
        offset: _inputs.ArrayLike = 0,
        codebook: _inputs.ArrayLike | None = None,
    ) -> None:
        if not isinstance(codes, PackedArray):
            codes = integer_array(codes, "codes")
        parts: Any = {"scale": scale, "zero_point": zero_point, "offset": offset}
        blocking = None
        if block_size is not None:
            axis = codes.axis if isinstance(codes, PackedArray) else None
            blocking = _blocks.blocking_of(block_size, codes.shape, axis, parts)
        book = None if codebook is None else _codebook.checked(codebook, kind_of(codes), codes)
        limits = range_of(INT8 if book else kind_of(codes))
        parts = _scales.checked_parts(codes.shape, limits, blocking, **parts)
        vars(self).update(
            vars(unchecked_quantized(codes, **parts, blocking=blocking, codebook=book))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def nbytes(self) -> int:
        """The bytes that the codes take, with any scales, zero points and offsets in arrays."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in _FIELDS if name in _stored_fields(self)}
        if self._blocking:
            shown["block_size"] = self.block_size
        if self._codebook:
            shown["codebook"] = self._codebook
        return f"QuantizedArray({', '.join(f'{name}={x!r}' for name, x in shown.items())})"

    def _values(self) -> jax.Array:
        return real_values(self)

    def _take(self, index: _indexing.Index) -> "QuantizedArray":
        of_parts, blocking = _indexing.take_blocks(index, self.shape, self._blocking)
        return self._map(
            lambda x: x[index], lambda part: _indexing.take_broadcast(part, of_parts), blocking
        )

    def _transposed(self, order: tuple[int, ...]) -> "QuantizedArray":
        def transposed(x: Any) -> Any:
            return x.transpose(order)

        if blocking := self._blocking:
            blocking = blocking._replace(axis=order.index(self.ndim + blocking.axis) - self.ndim)
        return self._map(transposed, transposed, blocking)

    def _map(
        self, on_codes: Callable[..., Any], on_part: Callable[..., Any], blocking: Blocking | None
    ) -> "QuantizedArray":
        self._check_codes()
        parts = (
            part if _scales.is_static(part) else on_part(_scales.with_rank(part, self.ndim))
            for part in (self.scale, self.zero_point, self.offset)
        )
        return unchecked_quantized(
            on_codes(self.codes), *parts, blocking=blocking, codebook=self._codebook
        )

    def _check_codes(self) -> None:
        """Refuses plain codes that were split or joined inside a block, as by a `shard_map`.

        By its shapes alone, such a shard looks like an array whose last block is short. Packed
        codes need no such check, since they know their length.
        """
        if self._remainder is None or self._blocking is None:
            return
        size, axis = self._blocking
        if self.ndim < -axis or self.shape[axis] % size != self._remainder:
            raise ValueError(
                f"A QuantizedArray with blocks of {size} along axis {axis} was split or joined "
                f"inside a block, and now has shape {self.shape}. Give each shard whole blocks, or "
                "split another axis."
            )

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        static = vars(self)["_static"]
        leaves = _leaf_names(static)
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in leaves], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        self = object.__new__(cls)  # JAX passes placeholders here, which no check would accept
        leaves = zip(_leaf_names(static), children, strict=True)
        vars(self).update(leaves, **dict(static), _static=static)
        vars(self)["block_size"] = self._blocking and self._blocking.size
        if self._codebook:
            vars(self)["codebook"] = np.array(self._codebook, np.int8)
        return self


def _leaf_names(static: tuple[Any, ...]) -> list[str]:
    fields = dict(static)
    return [name for name in _FIELDS if name not in fields]


def _flatten(q: QuantizedArray) -> tuple[list[Any], tuple[Any, ...]]:
    static = vars(q)["_static"]
    leaves = [getattr(q, name) for name in _leaf_names(static)]
    if q._blocking:
        leaves[0] = _vmap.guarded(q.codes, q._blocking.axis, "axis of blocks")
    return leaves, static


jax.tree_util.register_pytree_with_keys(
    QuantizedArray, QuantizedArray.tree_flatten_with_keys, QuantizedArray.tree_unflatten, _flatten
)


def unchecked_quantized(
    codes: Any,
    scale: Any,
    zero_point: Any = 0,
    offset: Any = 0,
    *,
    blocking: Blocking | None = None,
    codebook: _codebook.Codebook | None = None,
) -> QuantizedArray:
    """Skips the constructor's checks. A calibrated scale may be 0, for data that is all 0."""
    parts = dict(zip(_FIELDS, (codes, scale, zero_point, offset), strict=True))
    static = tuple((name, part) for name, part in parts.items() if _scales.is_static(part))
    leaves = [part for part in parts.values() if not _scales.is_static(part)]
    static += (("_blocking", blocking),)
    if codebook:
        static += (("_codebook", codebook),)
    if blocking and not isinstance(codes, PackedArray):
        static += (("_remainder", codes.shape[blocking.axis] % blocking.size),)
    return QuantizedArray.tree_unflatten(static, leaves)


def without_codebook(q: Any) -> Any:
    """The same numbers, with the codebook's values for codes. Anything else stays as it is."""
    if not isinstance(q, QuantizedArray) or not (book := q._codebook):
        return q
    q._check_codes()
    if isinstance(codes := q.codes, PackedArray):
        checked_code(codes, "codes")
        words = _codebook.look_up_words(book, jnp.asarray(codes.words), codes.size, codes.axis)
        codes = PackedArray(words, codes.size, INT8.bits, INT8.encoding, codes.axis)
    else:
        codes = _codebook.look_up(book, jnp.asarray(codes))
    return unchecked_quantized(codes, q.scale, q.zero_point, q.offset, blocking=q._blocking)


def centred_codes(q: QuantizedArray) -> jax.Array:
    """`codes - zero_point`, in int32."""
    codes = unpack(q.codes) if isinstance(q.codes, PackedArray) else jnp.asarray(q.codes)
    codes = _codebook.look_up(q._codebook, codes) if q._codebook else codes
    return codes.astype(jnp.int32) - per_element(q, q.zero_point, np.int32)


def real_values(q: QuantizedArray) -> jax.Array:
    """`scale * (codes - zero_point) + offset`, in float32."""
    q._check_codes()
    values = centred_codes(q).astype(jnp.float32) * per_element(q, q.scale, np.float32)
    if not _scales.is_zero(q.offset):
        values += per_element(q, q.offset, np.float32)
    return values


def per_element(q: QuantizedArray, part: Any, dtype: type) -> Any:
    if _scales.is_static(part):
        return part
    part = _scales.with_rank(part.astype(dtype), q.ndim)
    return q._blocking.spread(part, q.shape) if q._blocking else part


@custom_jvp
def straight_through(rounded: jax.Array, unrounded: jax.Array) -> jax.Array:
    """`rounded`, with a slope of 1 with respect to `unrounded`."""
    return rounded


straight_through.defjvps(lambda t, *_: t, lambda t, rounded, *_: t.astype(rounded.dtype))


def _stored_fields(q: QuantizedArray) -> tuple[str, ...]:
    return _FIELDS[:-1] if _scales.is_zero(q.offset) else _FIELDS


def _to_state(q: QuantizedArray) -> dict[str, Any]:
    """Static parts are stored too, so that a checkpoint cannot come back under another scale."""
    state: dict[str, Any] = {
        name: serialization.to_state_dict(getattr(q, name)) for name in _stored_fields(q)
    }
    state |= {"codebook": q.codebook} if q._codebook else {}
    return state | ({"block_size": q.block_size} if q._blocking else {})


def _from_state(q: QuantizedArray, state: dict[str, Any]) -> QuantizedArray:
    was_packed = isinstance(state["codes"], Mapping) and "words" in state["codes"]
    if was_packed and not isinstance(q.codes, PackedArray):
        raise ValueError(
            "The checkpoint's QuantizedArray has packed codes, but the target's has plain ones. "
            "Restore it into an array that is quantized as it was."
        )
    if (block_size := state.get("block_size")) != q.block_size:
        raise ValueError(
            f"The checkpoint's QuantizedArray has block_size={block_size}, but the target's has "
            f"block_size={q.block_size}. Restore it into an array that is quantized as it was."
        )
    if not np.array_equal(codebook := state.get("codebook"), q.codebook):  # type: ignore[arg-type]
        raise ValueError(
            f"The checkpoint's QuantizedArray has codebook={codebook}, but the target's has "
            f"codebook={q.codebook}. Restore it into an array that is quantized as it was."
        )
    state = {"offset": 0} | state
    parts = (serialization.from_state_dict(getattr(q, name), state[name], name) for name in _FIELDS)
    return unchecked_quantized(*parts, blocking=q._blocking, codebook=q._codebook)


serialization.register_serialization_state(QuantizedArray, _to_state, _from_state)


def integer_array(value: _inputs.ArrayLike, name: str) -> jax.Array:
    """An integer array of at most 32 bits; wider host data is narrowed only if it fits."""
    array = _inputs.as_array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be an integer array, got {array.dtype}: "
            "use quant.quantize to round real numbers."
        )
    if array.dtype.itemsize < 4 or array.dtype == np.int32:
        return jnp.asarray(array)
    if not _scales.is_visible(array):
        array = _scales.saturated(array, *range_of(np.dtype(np.int32)))
    elif ((host := np.asarray(array)) != host.astype(np.int32)).any():
        raise ValueError(f"{name} must fit int32, got values from {host.min()} to {host.max()}.")
    return jnp.asarray(array.astype(np.int32))

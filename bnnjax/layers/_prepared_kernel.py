"""A frozen kernel in the native kernels' own layout, for a model that is being served."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bnnjax._core import _bits, _memory
from bnnjax._core._blocks import block_count
from bnnjax._core._code import Code
from bnnjax._core._tiles import TILE_COLUMNS, Columns, TileFormat
from bnnjax._dispatch import _backends, _internals
from bnnjax.cpu import _serving
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import Format, PackedKernel, from_state, to_state

_SLAB_WEIGHTS = 2**21  # with fewer, the threads would mostly wait for the interpreter
_THREADS = 2


@jax.tree_util.register_pytree_with_keys_class
class PreparedKernel(PackedKernel):
    """A `PackedKernel` whose one leaf holds its tiles. A window's taps lie one below the other.

    Its words, scales and offsets are computed when they are asked for. The leaf is [1, words], so
    that a mesh can split its last axis as it does any other matrix's.
    """

    tiles: jax.Array
    layout: TileFormat

    @classmethod
    def from_columns(cls, read: Callable[[slice], Columns], own: Format) -> "PreparedKernel | None":
        """None if the layout cannot hold these weights."""
        columns = own.arrangement.arranged[-1]
        layout = TileFormat.of(read(slice(1)), columns, own.code, own.codebook, own.block_size)
        if not layout.is_known:
            return None
        words = _memory.aligned_empty((layout.tiles, layout.tile_words), np.uint32)

        def fill(some: slice) -> None:
            found, tiles = read(some), words[some.start // TILE_COLUMNS : some.stop // TILE_COLUMNS]
            layout.write_scales(found, tiles)
            _serving.write_codes(layout, found.codes, tiles)

        in_slabs(fill, layout.depth, columns)
        return cls.tree_unflatten((own, layout), [_internals.device_put(words.reshape(1, -1))])

    @classmethod
    def from_stored(cls, kernel: PackedKernel, *parts: Any) -> "PreparedKernel | None":
        """`parts` replace its scale and offset. They are those of `Columns`, but [blocks, N]."""
        own, (*window, depth, columns) = kernel._format, kernel.arrangement.arranged
        if "zero_point" in own.parts or own.arrangement.batch_rank or 0 in kernel.shape:
            return None
        if kernel.words.ndim > len(window) + 2:
            layers = (
                jax.tree.map(operator.itemgetter(i), kernel) for i in range(len(kernel.words))
            )
            found = [cls.from_stored(layer) for layer in layers]
            return jax.tree.map(lambda *x: jnp.stack(x), *found) if found[0] else None
        code, taps = own.code, math.prod(window)
        scale = np.ones((1, columns), np.float32) if np.isscalar(kernel.scale) else kernel.scale
        parts = parts or (scale, None if np.isscalar(kernel.offset) else kernel.offset)
        by_column = [None if x is None else _on_host(x).reshape(-1, columns).T for x in parts]
        scales = taps * depth / own.block_size if own.block_size else 1
        is_whole = depth % (own.block_size or 1) == 0
        if taps > 1 and not (
            is_whole and all(x is None or x.shape[1] == scales for x in by_column)
        ):
            return None
        words = np.asarray(kernel.words).reshape(-1, columns).T

        def read(some: slice) -> Columns:
            data = np.ascontiguousarray(words[some]).view(np.uint8)
            planes = np.unpackbits(
                data.reshape(len(data) * taps, code.bits, -1), -1, depth, "little"
            )
            codes: Any = sum(planes[:, i] * np.uint8(2**i) for i in range(code.bits))
            return Columns(
                codes.reshape(len(data), -1), *(None if x is None else x[some] for x in by_column)
            )

        return cls.from_columns(read, own)

    @property
    def stored(self) -> PackedKernel:
        """The same weights in the stored layout. Abstract, if the tiles are."""
        is_abstract = isinstance(self.tiles, jax.ShapeDtypeStruct)
        return self.stored_shapes if is_abstract else _stored(self)

    @property
    def stored_shapes(self) -> PackedKernel:
        return _stored.eval_shape(self)

    words = property(lambda self: self.stored.words)
    scale = property(lambda self: self.stored.scale)
    offset = property(lambda self: self.stored.offset)
    arranged = property(lambda self: self.stored.arranged)
    sharding = property(lambda self: self.tiles.sharding)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.tiles.shape[:-2], *self.arrangement.shape

    @property
    def matrix(self) -> "PreparedKernel":
        """The same tiles as a kernel in the product's shape, [*window, K, N]."""
        plain = self._format._replace(arrangement=Arrangement.plain(self.arrangement.arranged))
        return self.tree_unflatten((plain, self.layout), [self.tiles])

    @property
    def factors(self) -> dict[str, jax.Array]:
        """Any scale factors, with the scales that they multiply, by name and as [blocks, N]."""
        is_factored = self.layout.factor_bits and self.tiles.ndim == 2
        return _factors(self) if is_factored else {}

    def columns(self, ids: jax.Array | None = None) -> Columns:
        """All columns, or those that a vector of valid indices names."""
        tiles = _whole(self.tiles).reshape(self.layout.tiles, -1)
        if ids is None:
            return jax.tree.map(lambda x: x[: self.layout.columns], self.layout.read(tiles))
        ids = _whole(ids)
        return self.layout.read(tiles.at[ids // TILE_COLUMNS].get(mode="clip"), ids % TILE_COLUMNS)

    def __repr__(self) -> str:
        return f"PreparedKernel({self._format}, tiles={self.tiles!r})"

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.tiles], (self._format, self.layout)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        key = jax.tree_util.DictKey(f"{self._format}_{self.layout}")
        return [(key, self.tiles)], (self._format, self.layout)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self, (own, layout), (tiles,) = object.__new__(cls), static, children
        vars(self).update(own.attributes, layout=layout, tiles=tiles)
        return self


serialization.register_serialization_state(PreparedKernel, to_state, from_state)


def can_prepare() -> bool:
    """Whether the default device runs the native kernels."""
    return "native" in _backends.usable(_backends.local_target())


def layouts_for(kernel: PackedKernel) -> Iterator[TileFormat]:
    """Each layout that a kernel of this format may have been prepared in."""
    own, (*_, depth, columns) = kernel._format, kernel.arrangement.arranged
    for sizes in itertools.product((2, 4), (0, 2, 4), (0, 4, 8)):
        yield TileFormat(depth, columns, own.code, own.codebook, own.block_size, *sizes)


def in_slabs(fill: Callable[[slice], None], depth: int, columns: int) -> None:
    """Calls `fill` on a few whole tiles' columns at a time, on several threads."""
    count = _THREADS * block_count(depth * columns, _THREADS * _SLAB_WEIGHTS)
    step = block_count(block_count(columns, count), TILE_COLUMNS) * TILE_COLUMNS
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fill, (slice(first, first + step) for first in range(0, columns, step))))


@jax.jit
def _stored(kernel: PreparedKernel) -> PackedKernel:
    if kernel.tiles.ndim > 2:
        return jax.vmap(_stored)(kernel)
    own, (codes, scale, offset, *_) = kernel._format, kernel.columns().multiplied_out()
    *window, depth, columns = own.arrangement.arranged
    words = _bits.pack_values(
        codes.reshape(columns, *window, depth), Code(own.code.bits, "unsigned"), -1
    )
    parts, taps = (
        {"scale": scale, "offset": offset},
        window if own.block_size else [1] * len(window),
    )
    leaves = [words, *(parts[name].reshape(columns, *taps, -1) for name in own.parts)]
    return PackedKernel.tree_unflatten(own, [jnp.moveaxis(leaf, 0, -1) for leaf in leaves])


@jax.jit
def _factors(kernel: PreparedKernel) -> dict[str, jax.Array]:
    parts = kernel.columns()._replace(codes=None)._asdict()
    return {name: x.T for name, x in parts.items() if x is not None}


def _on_host(part: Any) -> np.ndarray:
    """The layout has scales of float16 and float32, and a user may have cast them to another."""
    is_known = part.dtype in (np.float16, np.int8, np.uint8)
    return np.asarray(part, None if is_known else np.float32)


def _whole(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x

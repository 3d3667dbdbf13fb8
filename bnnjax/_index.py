"""`Index`: a flat scan of embeddings at a few bits each, over `top_k`.

The codes are RaBitQ's (Gao and Long, 2024). A vector's offset from the centre is rotated, which
spreads it evenly over the features, and then rounded. Its scale makes products with it unbiased.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops, quant
from bnnjax._core import _inputs
from bnnjax._core._bits import WORD_BITS, word_count
from bnnjax._core._code import Code
from bnnjax._core._inputs import ArrayLike
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.arrays._quantized import unchecked_quantized

Metric = Literal["inner_product", "cosine", "l2"]

_MOST_FEATURES = 2**14
_LARGEST = 1e15  # bounds each element, so that float32 holds the squared distances
_CHUNK = 1024  # vectors that are encoded at once
_ROUNDS = 2  # of the rotation
# For each width of the codes, the fewest bits of a query that add under 2% to a score's error.
_QUERY_BITS = {1: 5, 2: 6, 3: 6, 4: 7}
_CANDIDATES = 10  # for each result, by default
# For each width, the step that suits a normal distribution best (Max, 1960).
_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335, 5: 0.188, 6: 0.104, 7: 0.057, 8: 0.031}
_STEP_FACTORS = np.geomspace(0.6, 1.5, 16, dtype=np.float32)  # each vector takes its best


@jax.tree_util.register_pytree_with_keys_class
class Index:
    """Finds the nearest of many vectors, from codes of a few bits for each feature. A pytree.

    >>> vectors = np.random.default_rng(0).standard_normal((1000, 64))
    >>> Index(vectors).search(vectors[7:9], k=1)[1].tolist()
    [[7], [8]]

    Args:
        vectors: Real numbers [N, features]. A vector's id is its row. Their mean becomes the centre
            for later ones too, so start with a fair sample.
        bits: For each feature, 1 to 8. A vector takes eight bytes more.
        metric: `"inner_product"`, `"cosine"`, or `"l2"` for the squared distance.
    """

    _codes: PackedArray  # [features in whole words, columns]
    _scale: jax.Array
    _bias: jax.Array  # the part of a score that does not depend on the query; -inf for no vector
    _centre: jax.Array
    _signs: jax.Array  # of the rotation
    # Spare columns are room to grow into, so that most sizes share their programs. The length of
    # `_spare` is their number plus one, so the size is known under `jit`, and files hold it.
    _spare: jax.Array
    metric: Metric

    def __init__(
        self, vectors: ArrayLike, bits: int = 2, *, metric: Metric = "inner_product"
    ) -> None:
        self.metric = _inputs.one_of(metric, "metric", get_args(Metric))  # type: ignore[assignment]
        code, rows = Code(bits, "bipolar"), _rows(vectors)
        count, features = rows.shape
        if not 0 < features <= _MOST_FEATURES:
            raise ValueError(
                f"vectors must have 1 to {_MOST_FEATURES} features, got shape {rows.shape}."
            )
        chunks = (self._chunk(rows, start) for start in range(0, count, _CHUNK))
        total = sum((chunk.sum(0, dtype=float) for chunk in chunks), np.zeros(features))
        self._centre = jnp.asarray(total / max(count, 1), np.float32)
        signs = np.random.default_rng(0).choice([-1, 1], (_ROUNDS, word_count(features), WORD_BITS))
        self._signs = jnp.asarray(signs, np.float32)
        words = jnp.zeros((code.bits * word_count(features), 0), np.uint32)
        self._codes = PackedArray(words, signs[0].size, code.bits, "bipolar", -2)
        self._scale = self._bias = jnp.zeros(0, np.float32)
        self._spare = jnp.zeros(1, bool)
        vars(self).update(vars(self._with_more(rows, room=1)))

    def __len__(self) -> int:
        return self._scale.shape[0] + 1 - self._spare.shape[0]

    def __repr__(self) -> str:
        return f"Index([{len(self)}, {self._features}], bits={self.bits}, metric={self.metric!r})"

    @property
    def _features(self) -> int:
        return self._centre.shape[-1]

    @property
    def bits(self) -> int:
        return self._codes.bits

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def add(self, vectors: ArrayLike) -> Self:
        """A copy with these vectors too, whose ids go on from `len(self)`. Not for use in `jit`."""
        rows = _rows(vectors, self._features)
        return self._with_more(rows, room=(len(self) + len(rows)) // 8)

    def shard(self, mesh: jax.sharding.Mesh) -> Self:
        """A copy whose vectors are spread over the mesh. Each device then searches its own."""
        if not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
        return self._with_more(np.zeros((0, self._features)), 1, mesh)

    def search(
        self,
        queries: ArrayLike,
        k: int,
        *,
        mask: ArrayLike | None = None,
        rescore: ArrayLike | None = None,
        candidates: int | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The float32 scores and the int32 ids [..., k] of each query's nearest, nearest first.

        The scores are estimates, unless rescored. Where fewer than `k` vectors are to be had, a
        row ends in the id -1, with the score -inf, or for `"l2"` +inf.

        Args:
            queries: Real numbers [..., features].
            k: At least 1, and static under `jit`.
            mask: bool [len(self)], true for the vectors that may be found.
            rescore: All the vectors, as they were added. The best candidates are then ranked by
                their exact scores. Only those rows are read, so a memory map will do.
            candidates: How many to rescore for each query; by default `10 * k`.
        """
        x, k = _inputs.as_array(queries, "queries"), _inputs.as_int(k, "k", minimum=1)
        x = x if x.dtype == np.float32 else x.astype(np.float32)
        if x.shape[-1:] != (self._features,):
            raise ValueError(f"queries must be [..., {self._features}], got shape {x.shape}.")
        if mask is not None:
            mask = self._per_vector("mask", mask, 1)
            if mask.dtype != bool:
                raise TypeError(f"mask must be bool, true for what may be found, got {mask.dtype}.")
            xp = np if isinstance(mask, np.ndarray) else jnp
            mask = xp.pad(mask, (0, len(self._bias) - len(self)))
        arrays = self._codes, self._scale, self._bias, self._centre, self._signs
        search = functools.partial(_search, *arrays, x, mask, self.metric)
        if rescore is None:
            if candidates is not None:
                raise ValueError("candidates is for rescoring: pass rescore=vectors too.")
            return search(k)
        count = _CANDIDATES * k if candidates is None else candidates
        count = min(_inputs.as_int(count, "candidates", minimum=k), max(len(self._bias), k))
        vectors = self._per_vector("rescore", rescore, 2)
        ids = jnp.sort(search(count)[1])  # so that ties go to the lowest id
        if not len(vectors):
            vectors = np.zeros((1, self._features), np.float32)
        if isinstance(vectors, np.ndarray) and not _inputs.is_traced(ids):
            rows = np.float32(vectors[np.asarray(ids)])
        else:
            rows = jnp.asarray(vectors).at[ids].get(out_sharding=_sharding_of(ids))
        return _rescored(self.metric, x, rows, ids, k)

    def _per_vector(self, name: str, value: ArrayLike, rank: int) -> Any:
        array = _inputs.as_array(value, name)
        if array.shape != (wanted := (len(self), self._features)[:rank]):
            raise ValueError(f"{name} must have the shape {wanted}, got {array.shape}.")
        return array

    def _chunk(self, rows: Any, start: int) -> np.ndarray:
        chunk = np.asarray(rows[start : start + _CHUNK])
        wide = chunk if chunk.dtype == np.float32 else chunk.astype(float)
        if not (are_fine := (abs(wide) < _LARGEST).all(1)).all():
            raise ValueError(
                f"vectors must be finite and below {_LARGEST:g}, but row "
                f"{start + are_fine.argmin()} is not."
            )
        return _as_compared(np, self.metric, chunk.astype(np.float32))

    def _with_more(self, rows: Any, room: int, mesh: Any = None) -> Self:
        """`room` is about how many spare columns to make, if more are needed."""
        size, end = len(self), len(self) + len(rows)
        mesh = mesh or getattr(getattr(self._scale, "sharding", None), "mesh", None)
        columns = len(self._scale) if end <= len(self._scale) else end + room - 1
        columns = max(columns, end, 1)
        columns += -columns % (mesh.size if mesh else 1)
        parts = [
            np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, columns - part.shape[-1])])
            for part in map(np.asarray, (self._codes.words, self._scale, self._bias))
        ]
        parts[2][end:] = -np.inf
        frame = np.asarray(self._centre), jnp.asarray(np.asarray(self._signs))
        for start in range(0, len(rows), _CHUNK):
            count = len(chunk := self._chunk(rows, start))
            # Pad to one of two lengths, so that at most two programs are compiled.
            chunk = np.pad(chunk, [(0, (_CHUNK if count > 16 else 16) - count), (0, 0)])
            for part, new in zip(
                parts, _encoded(chunk, *frame, self.bits, self.metric), strict=True
            ):
                part[..., size + start :][..., :count] = np.asarray(new)[..., :count]

        def placed(x: Any, has_columns: bool = False) -> jax.Array:
            spec = [None] * (x.ndim - 1) + [mesh.axis_names] if has_columns and mesh else []
            return jax.device_put(x, mesh and jax.NamedSharding(mesh, jax.P(*spec)))

        new = copy.copy(self)
        words, new._scale, new._bias = (placed(part, has_columns=True) for part in parts)
        new._centre, new._signs, new._spare = map(
            placed, (*frame, np.zeros(columns - end + 1, bool))
        )
        new._codes = self._codes.replace(words=words)
        return new

    def tree_flatten_with_keys(self) -> tuple[list[Any], Metric]:
        names = _leaf_names(self.metric).items()
        return [
            (jax.tree_util.GetAttrKey(key), getattr(self, own)) for key, own in names
        ], self.metric

    @classmethod
    def tree_unflatten(cls, metric: Metric, leaves: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(_leaf_names(metric).values(), leaves, strict=True), metric=metric)
        return self

    @classmethod
    def _from_parts(cls, parts: Mapping[Any, Any]) -> Self | None:
        """The `Index` that has these leaves by these keys; None if the keys are not an index's."""
        for metric in get_args(Metric):
            if parts.keys() == (names := _leaf_names(metric)).keys():
                return cls.tree_unflatten(metric, [parts[key] for key in names])
        return None


def _leaf_names(metric: str) -> dict[str, str]:
    """Each leaf's key and attribute. The bias's key names the metric, so that files record it."""
    own = {name: f"_{name}" for name in ("codes", "scale", "centre", "signs", "spare")}
    return own | {f"bias_of_{metric}_index": "_bias"}


def _rows(vectors: ArrayLike, features: int | None = None) -> Any:
    rows = _inputs.as_array(vectors, "vectors")
    if _inputs.is_traced(rows):
        raise TypeError("vectors is traced. Build an Index and add to it outside jit.")
    if rows.ndim != 2 or features not in (None, rows.shape[1]):
        raise ValueError(f"vectors must be [N, {features or 'features'}], got shape {rows.shape}.")
    return np.asarray(rows)


def _sharding_of(ids: jax.Array) -> Any:
    sharding = jax.typeof(ids).sharding
    return (
        sharding.update(spec=jax.P(*sharding.spec, None)) if sharding.mesh.explicit_axes else None
    )


def _as_compared(xp: Any, metric: str, x: Any) -> Any:
    if metric != "cosine":
        return x
    x = x / _or_one(xp, abs(x).max(-1, keepdims=True))  # so that no square underflows
    return x / _or_one(xp, xp.sqrt((x * x).sum(-1, keepdims=True)))


def _or_one(xp: Any, divisor: Any) -> Any:
    return xp.where(divisor == 0, 1, divisor)


def _hartley(size: int) -> np.ndarray:
    """An orthogonal matrix of any size, whose entries are all small."""
    spectrum = np.fft.fft(np.eye(size), norm="ortho")
    return np.float32(spectrum.real - spectrum.imag)


def _rotated(x: jax.Array, signs: jax.Array) -> jax.Array:
    """Pads the rows to whole words, and rotates them. A dense rotation would take long to read.

    Each round flips random signs, and then mixes within the words and across them.
    """
    rows, (words, _) = x.shape[:-1], signs.shape[1:]
    x = jnp.pad(x, [(0, 0)] * len(rows) + [(0, words * WORD_BITS - x.shape[-1])])
    x = x.reshape(*rows, words, WORD_BITS)
    for own in signs:
        x = x * jnp.expand_dims(own, range(len(rows)))
        x = jnp.einsum("...wb,bc->...wc", x, _hartley(WORD_BITS), precision="highest")
        x = jnp.einsum("...wb,wv->...vb", x, _hartley(words), precision="highest")
    return x.reshape(*rows, words * WORD_BITS)


@jax.jit(static_argnums=(3, 4))
def _encoded(
    x: jax.Array, centre: jax.Array, signs: jax.Array, bits: int, metric: str
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The words [planes, N], the scales and the biases."""
    offsets = x - centre[None]
    rotated, highest = _rotated(offsets, signs), 2**bits - 1
    peak = _or_one(jnp, abs(rotated).max(-1, keepdims=True))
    size = peak * _or_one(jnp, jnp.sqrt(jnp.square(rotated / peak).mean(-1, keepdims=True)))
    unit = rotated / size

    def levels_for(factor: jax.Array) -> jax.Array:
        steps = unit / (_STEPS[bits] * factor)
        return jnp.clip(2 * jnp.floor(steps) + 1, -highest, highest)

    def cosine(factor: jax.Array) -> jax.Array:
        levels = levels_for(factor)
        return (levels * unit).sum(-1) * lax.rsqrt(jnp.square(levels).sum(-1))

    factors = jnp.asarray(_STEP_FACTORS[: 1 if bits == 1 else None])
    levels = levels_for(factors[lax.map(cosine, factors).argmax(0), None])
    scale = size[:, 0] * jnp.square(unit).sum(-1) / _or_one(jnp, (levels * unit).sum(-1))
    # With q and x as offsets from the centre c, the product is q x + c x + (q + c) c. The squared
    # distance is q q - 2 (q x - x x / 2).
    bias = (offsets * (-offsets / 2 if metric == "l2" else centre[None])).sum(-1)
    return pack_held(levels, Code(bits, "bipolar"), -1).words.T, scale, bias


@jax.jit(static_argnums=(7, 8))
def _search(
    codes: PackedArray,
    scale: jax.Array,
    bias: jax.Array,
    centre: jax.Array,
    signs: jax.Array,
    queries: jax.Array,
    mask: jax.Array | None,
    metric: str,
    k: int,
) -> tuple[jax.Array, jax.Array]:
    if (sharding := jax.typeof(queries).sharding).spec[-1] is not None:
        whole_rows = jax.P(*sharding.spec[:-1], None)
        queries = jax.sharding.reshard(queries, sharding.update(spec=whole_rows))
    x, rows = _as_compared(jnp, metric, queries), tuple(range(queries.ndim - 1))
    centre = jnp.expand_dims(centre, rows)
    multiple = 1 if metric == "l2" else _multiple_of_centre(x, centre)
    offsets = x / _or_one(jnp, multiple) - centre
    rotated = lax.stop_gradient(_rotated(offsets, signs))
    rounded = quant.quantize(rotated, _QUERY_BITS.get(codes.bits), scale_axes=rows)
    if mask is not None and (sharding := jax.typeof(bias).sharding).mesh.explicit_axes:
        mask = jax.sharding.reshard(mask, sharding)
    scores, ids = ops.top_k(rounded, unchecked_quantized(codes, scale[None]), k, mask, bias=bias)
    is_found = scores > -np.inf  # not a spare column, nor one that is masked
    if metric == "l2":
        scores = jnp.maximum(jnp.square(offsets).sum(-1, keepdims=True) - 2 * scores, 0)
    else:
        scores = multiple * scores + (x * centre).sum(-1, keepdims=True)
    is_found &= ~jnp.isnan(scores)
    return jnp.where(is_found, scores, _farthest(metric)), jnp.where(is_found, ids, -1)


def _multiple_of_centre(x: jax.Array, centre: jax.Array) -> jax.Array:
    """The positive multiple of the centre that is nearest to each query.

    A score's error grows with the query's offset from the centre. Dividing the query by this
    multiple minimizes the offset, and does not change the order of its products.
    """
    length = jnp.sqrt(jnp.square(centre).sum())
    along = (x * (centre / _or_one(jnp, length))).sum(-1, keepdims=True)
    least = abs(x).max(-1, keepdims=True) / 1024
    return jnp.where(length == 0, 1, jnp.maximum(along, least) / _or_one(jnp, length))


@jax.jit(static_argnums=(0, 4))
def _rescored(
    metric: str, queries: jax.Array, rows: jax.Array, ids: jax.Array, k: int
) -> tuple[jax.Array, jax.Array]:
    x, rows = (_as_compared(jnp, metric, own.astype(np.float32)) for own in (queries, rows))
    x = x[..., None, :]
    scores = (jnp.square(rows - x) if metric == "l2" else rows * x).sum(-1)
    scores = jnp.where(ids < 0, _farthest(metric), scores)
    best = lax.top_k(-scores if metric == "l2" else scores, k)[1]
    return jnp.take_along_axis(scores, best, -1), jnp.take_along_axis(ids, best, -1)


def _farthest(metric: str) -> float:
    return np.inf if metric == "l2" else -np.inf

"""`Index`, against exact searches in NumPy."""

import chex
import jax
import numpy as np
import programs
import pytest
from float_models import normal

import bnnjax as bnn

METRICS = "inner_product", "cosine", "l2"
# Off centre, and with features of very different sizes, as embeddings are.
_ALL = (normal(1230, 70) * np.geomspace(0.2, 3, 70) + 2) * (1 + abs(normal(1230, 1, seed=1)) / 4)
QUERIES, VECTORS = np.split(np.float32(_ALL), [30])


def exact(metric, queries=QUERIES, vectors=VECTORS):
    q, x = np.float64(queries), np.float64(vectors)
    if metric == "cosine":
        q, x = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (q, x))
    return np.square(q[:, None] - x).sum(-1) if metric == "l2" else q @ x.T


def nearest(metric, scores, k):
    return np.argsort(scores if metric == "l2" else -scores, kind="stable")[:, :k]


def recall(found, expected):
    return (np.asarray(found)[:, :, None] == expected[:, None]).any(1).mean()


@pytest.mark.parametrize("metric", METRICS)
def test_recall_rises_with_the_bits_and_rescoring_is_exact(metric):
    scores = exact(metric)
    expected = nearest(metric, scores, 10)
    for bits, least in ((1, 0.35), (2, 0.6), (4, 0.85), (8, 0.97)):
        index = bnn.Index(VECTORS, bits, metric=metric)
        found, ids = index.search(QUERIES, 10)
        assert recall(ids, expected) > least
        errors = found - np.take_along_axis(scores, np.asarray(ids), 1)
        assert abs(errors).mean() < 3 * scores.std() / 2 ** min(bits, 7)
    found, ids = index.search(QUERIES, 10, rescore=VECTORS)
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_allclose(found, np.take_along_axis(scores, expected, 1), rtol=1e-5)


@pytest.mark.parametrize("rescore", [None, VECTORS])
@pytest.mark.parametrize("metric", ["inner_product", "l2"])
def test_only_the_allowed_rows_are_found(metric, rescore):
    index, mask = bnn.Index(VECTORS, metric=metric), np.isin(np.arange(1200), [3, 1100])

    def search(index):
        return index.search(QUERIES[0].tolist(), 4, mask=mask, rescore=rescore)

    for scores, ids in (search(index), jax.jit(search)(index)):
        assert (sorted(ids[:2].tolist()), ids[2:].tolist()) == ([3, 1100], [-1, -1])
        assert scores[2:].tolist() == [np.inf if metric == "l2" else -np.inf] * 2


def test_a_querys_length_and_direction_cost_no_recall():
    index = bnn.Index(VECTORS)
    found = [index.search(factor * QUERIES, 10) for factor in (1, 2.0**-12, 2.0**12)]
    for factor, (scores, ids) in zip((2.0**-12, 2.0**12), found[1:], strict=True):
        np.testing.assert_array_equal(ids, found[0][1])
        np.testing.assert_allclose(scores, factor * found[0][0], rtol=1e-6)
    centred = QUERIES - 2.1
    assert recall(index.search(centred, 10)[1], nearest("", exact("", centred), 10)) > 0.55


def test_adding_appends_and_leaves_the_others_as_they_were():
    first = index = bnn.Index(VECTORS[:100], 4)
    shapes = set()
    for rows in np.split(VECTORS[100:130], 30):
        index = index.add(rows)
        shapes.add(jax.tree.leaves(index)[0].shape)
    assert (len(first), len(index)) == (100, 130)
    assert len(shapes) <= 3
    scores, ids = index.search(QUERIES, 140)
    assert (np.sort(ids) == [-1] * 10 + [*range(130)]).all()
    chex.assert_trees_all_close(
        first.add(VECTORS[100:130]).search(QUERIES, 140)[0], scores, rtol=1e-4
    )
    chex.assert_trees_all_equal(
        index.search(QUERIES, 5, mask=np.arange(130) < 100), first.search(QUERIES, 5)
    )


@pytest.mark.parametrize("metric", METRICS)
def test_empty_zero_and_tiny_vectors(metric):
    empty = bnn.Index(np.zeros((0, 70)), metric=metric)
    assert (empty.search(QUERIES, 2, rescore=np.zeros((0, 70)))[1] == -1).all()
    scores, ids = empty.add([[0] * 70, VECTORS[0]]).search([[0] * 70, [np.nan] * 70], 2)
    assert np.isfinite(scores[0]).all()
    assert (sorted(ids[0].tolist()), ids[1].tolist()) == ([0, 1], [-1, -1])
    found = [bnn.Index(VECTORS * s, metric=metric).search(QUERIES * s, 5)[1] for s in (1, 2.0**-30)]
    np.testing.assert_array_equal(*found)


def test_a_file_needs_no_like(tmp_path):
    index = bnn.Index(VECTORS, 3, metric="l2").add(QUERIES)
    bnn.save({"index": index, "names": np.arange(3)}, path := tmp_path / "both")
    loaded = bnn.load(path)["index"]
    assert repr(loaded) == "Index([1230, 70], bits=3, metric='l2')"
    chex.assert_trees_all_equal(
        loaded.add(QUERIES).search(QUERIES, 3), index.add(QUERIES).search(QUERIES, 3)
    )
    bnn.save(bnn.Index(VECTORS), path)
    assert isinstance(bnn.load(path), bnn.Index)
    with pytest.raises(ValueError, match="bias_of_cosine_index is missing"):
        bnn.load(path, like=bnn.Index(VECTORS, metric="cosine"))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_sharded_index_finds_the_same(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("codes",), (kind,))
    index, mask = bnn.Index(VECTORS[:1001]), np.arange(1200) % 3 > 0
    sharded, whole = (own.add(VECTORS[1001:]) for own in (index.shard(mesh), index))
    assert jax.tree.leaves(sharded)[0].sharding.spec == jax.P(None, "codes")
    for options in ({}, {"mask": mask, "rescore": jax.numpy.asarray(VECTORS)}):
        chex.assert_trees_all_close(
            *(own.search(QUERIES, 5, **options) for own in (sharded, whole)), rtol=1e-5
        )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_queries_may_be_sharded_on_any_axis(kind):
    index, queries = bnn.Index(VECTORS), VECTORS[:8].reshape(2, 4, -1)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)
    for spec in (jax.P("a", "b"), jax.P(None, "a", "b")):
        placed = jax.device_put(queries, jax.NamedSharding(mesh, spec))
        np.testing.assert_array_equal(index.search(placed, 1)[1], index.search(queries, 1)[1])


def test_a_search_is_one_kernel():
    index = bnn.Index(VECTORS)
    assert programs.primitives(lambda x: index.search(x, 3), QUERIES).count("bnn_top_k") == 1
    codes, centre, signs = 1200 * (2 * 12 + 8), 4 * 70, 4 * 2 * 96
    assert index.nbytes == codes + centre + signs + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: bnn.Index(VECTORS[0]), r"vectors must be \[N, features\]"),
        (lambda _: bnn.Index(VECTORS, 9), "bits"),
        (lambda _: bnn.Index(VECTORS, metric="dot"), "metric"),
        (lambda _: bnn.Index(np.zeros((1, 20_000))), "1 to 16384 features"),
        (lambda index: index.add([[1] * 70, [np.nan] * 70]), "row 1 is not"),
        (lambda index: index.add(VECTORS[:, :9]), r"\[N, 70\], got shape \(1200, 9\)"),
        (lambda index: index.search(QUERIES.T, 1), r"queries must be \[..., 70\]"),
        (lambda index: index.search(QUERIES, 1, mask=[True]), r"mask must have the shape \(9,\)"),
        (lambda index: index.search(QUERIES, 1, mask=np.arange(9)), "mask must be bool"),
        (lambda index: index.search(QUERIES, 1, rescore=VECTORS), r"rescore must have the shape"),
        (lambda index: index.search(QUERIES, 5, rescore=VECTORS[:9], candidates=2), "candidates"),
        (lambda index: jax.jit(lambda i: i.search(QUERIES, 1, mask=[True]))(index), "mask must"),
        (lambda index: index.search(QUERIES, 1, candidates=9), "pass rescore"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(bnn.Index(VECTORS[:9]))

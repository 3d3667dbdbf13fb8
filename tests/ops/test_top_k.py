"""`top_k`, against a stable sort of the whole product."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import complete_backends, every_backend
from harness import BINARY, TERNARY, kind_id, random_operand

import bnnjax as bnn
from bnnjax._dispatch import _chunks
from bnnjax.quant import quantize

P = jax.P


@pytest.fixture(autouse=True)
def narrow_chunks(monkeypatch):
    """So that a few hundred columns take several chunks."""
    monkeypatch.setattr(_chunks, "_VALUES_ON_A_CPU", 1)


def best_of(scores, k, mask=True):
    scores = np.asarray(scores)
    if (missing := k - scores.shape[-1]) > 0:
        padding = [(0, 0)] * (scores.ndim - 1) + [(0, missing)]
        scores, mask = (np.pad(x, padding) for x in (scores, np.broadcast_to(mask, scores.shape)))
    wide, masked = scores.astype(np.float64), ~np.broadcast_to(mask, scores.shape)
    order = np.lexsort((-wide, masked))[..., :k]  # which is stable, and puts NaN last
    missing = np.take_along_axis(masked, order, -1)
    worst = -(2**31) if scores.dtype == np.int32 else -np.inf
    found = np.where(missing, worst, np.take_along_axis(wide, order, -1)).astype(scores.dtype)
    return found, np.where(missing, -1, order).astype(np.int32)


def assert_best(found, scores, k, mask=True, dtype=None):
    """`dtype` is what the scores are rounded to, once they are ranked."""
    best, columns = best_of(scores, k, mask)
    with np.errstate(over="ignore"):
        expected = best.astype(dtype or best.dtype), columns
    chex.assert_trees_all_equal_shapes_and_dtypes(tuple(found), expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.float64(ours), np.float64(theirs))


def operands(a_shape, b_shape, lhs=BINARY, rhs=BINARY):
    """Also the product. Floats are whole numbers, so that their float32 sums are exact."""
    rng = np.random.default_rng(0)
    (a_values, a), (b_values, b) = (
        random_operand(rng, a_shape, lhs),
        random_operand(rng, b_shape, rhs, axis=-2),
    )
    if "float" not in lhs:
        return a, b, (a_values @ b_values).astype(np.int32)
    a = jnp.round(a * 40)
    return a, b, np.float32(np.float64(a) @ b_values)


def search(k, implementation=None):
    return jax.jit(lambda a, b, mask=None: bnn.top_k(a, b, k, mask, implementation))


@every_backend
def test_ties_go_to_the_lowest_column(implementation):
    a, b, scores = operands((3, 9), (9, 200))
    mask = np.arange(200) % 7 > 0
    assert_best(search(20, implementation)(a, b, mask), scores, 20, mask)


@complete_backends
@pytest.mark.parametrize(
    ("a", "b", "k", "lhs", "rhs"),
    [
        ((70,), (70, 9000), 1, BINARY, BINARY),
        ((2, 5, 128), (128, 5000), 300, BINARY, BINARY),
        ((300, 64), (64, 700), 700, BINARY, BINARY),
        ((9, 33), (33, 20), 3, TERNARY, (4, "signed")),
        ((32, 200), (200, 600), 10, "int8", BINARY),
        ((3, 1100), (1100, 300), 10, "uint8", (8, "unsigned")),  # beyond what float32 holds
        ((16, 200), (200, 600), 10, "float32", BINARY),
        ((2, 100), (100, 600), 50, "bfloat16", TERNARY),
        ((9, 100), (100, 600), 600, "float16", (8, "bipolar")),  # some overflow
        ((2, 0), (0, 5), 2, BINARY, BINARY),
        ((0, 9), (9, 5), 2, BINARY, BINARY),
        ((2, 1, 4, 40), (3, 40, 300), 5, BINARY, BINARY),
        ((40,), (3, 40, 30), 5, "float32", BINARY),
        ((2, 40), (40, 3), 10, BINARY, BINARY),  # fewer columns than k
        ((40,), (2, 40, 3), 10, "bfloat16", TERNARY),
        ((2, 40), (40, 0), 3, BINARY, BINARY),
        ((2, 40), (3, 40, 0), 3, "float32", BINARY),
    ],
    ids=kind_id,
)
def test_every_kind_of_operand(a, b, k, lhs, rhs, implementation):
    a, b, scores = operands(a, b, lhs, rhs)
    assert_best(search(k, implementation)(a, b), scores, k, dtype=lhs if "float" in lhs else None)


def quantized(shape, axis, bits=None, block_size=None, zero_point=False, offset=False):
    """Its parts are few small powers of two, so that nothing rounds and ties abound."""
    rng = np.random.default_rng(len(shape) + axis)
    codes = random_operand(rng, shape, (bits, "unsigned") if bits else "int8", axis)[1]
    parts = list(shape)
    parts[axis] = -(-shape[axis] // block_size) if block_size else 1
    scale, zero, shift = 2.0 ** rng.integers(-1, 1, parts), *rng.integers(0, 2, (2, *parts))
    options = {"zero_point": zero} if zero_point else {}
    options |= {"offset": np.float32(shift)} if offset else {}
    return bnn.QuantizedArray(codes, np.float32(scale), block_size=block_size, **options)


@complete_backends
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ({}, BINARY),
        (BINARY, {}),
        ({"bits": 2, "zero_point": True}, {"bits": 4, "zero_point": True}),
        ({}, {"bits": 2, "block_size": 32, "offset": True}),
        ({"bits": 2, "block_size": 32, "zero_point": True}, BINARY),
        ("bfloat16", {"bits": 2}),
        ("float32", {"bits": 2, "zero_point": True}),
    ],
    ids=kind_id,
)
def test_quantized_operands(lhs, rhs, implementation):
    a, b, _ = operands((5, 70), (70, 300), *(BINARY if type(x) is dict else x for x in (lhs, rhs)))
    a = quantized(a.shape, -1, **lhs) if type(lhs) is dict else a
    b = quantized(b.shape, -2, **rhs) if type(rhs) is dict else b
    scores = np.asarray(a, np.float64) @ np.asarray(b, np.float64)
    assert_best(
        search(40, implementation)(a, b), np.float32(scores), 40, dtype=getattr(a, "dtype", None)
    )


@pytest.mark.parametrize("rows", [1, 7, 32])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.usefixtures("xla_optimizer")
def test_scores_are_those_of_matmul_in_float32(rows, dtype):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(rows, 300)) * 10.0 ** rng.integers(-7, 1, (rows, 1))
    a, b = jnp.asarray(a, dtype), bnn.binarize(rng.normal(size=(300, 3000)), -2)
    assert_best(bnn.top_k(a, b, 100), bnn.matmul(a.astype("float32"), b), 100, dtype=a.dtype)


@every_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_scores_are_ranked_before_they_are_rounded(dtype, implementation):
    a = np.float32([[8192, 2, 1]])
    b = np.array([[1, 1, 1, 1], [-1, -1, 1, 1], [-1, 1, -1, 1]])
    found = search(3, implementation)(a.astype(dtype), bnn.pack(b, axis=-2))
    assert found[1].tolist() == [[3, 2, 1]]
    assert_best(found, np.float32(a @ b), 3, dtype=dtype)


@pytest.mark.parametrize("columns", [0, 3])
@pytest.mark.parametrize("options", [{}, {"zero_point": True}, {"block_size": 32}], ids=str)
def test_a_small_corpus_is_padded_under_a_mask_and_in_the_gradient(columns, options):
    a, b = np.ones((2, 70), np.float32), quantized((70, columns), -2, bits=2, **options)
    values, mask = np.asarray(b), np.arange(columns) != 1
    assert_best(bnn.top_k(a, b, 5, mask), a @ values, 5, mask)
    found = jax.grad(lambda a: bnn.top_k(a, b, 5, mask)[0].sum())(a)
    np.testing.assert_array_equal(found, np.tile(values[:, mask].sum(1), (2, 1)))


@complete_backends
def test_nan_comes_last_but_before_what_is_masked(implementation):
    a = np.float32([[np.inf, np.inf], [0, 0], [np.nan, 1]])
    b, mask = np.tile([[1, -1, 1, -1], [-1, -1, 1, 1]], 50), np.arange(200) % 9 > 0
    found = search(200, implementation)(a, bnn.pack(b, axis=-2), mask)
    with np.errstate(invalid="ignore"):
        assert_best(found, (a[:, :, None] * np.float32(b)).sum(1), 200, mask)


@complete_backends
@pytest.mark.parametrize("lhs", [BINARY, "float32"], ids=kind_id)
def test_one_program_serves_every_mask(lhs, implementation):
    a, b, scores = operands((8, 64), (64, 3000), lhs)
    run, columns = search(10, implementation), np.arange(3000)
    for mask in (columns < 0, columns % 999 == 1, columns < 1500, columns > 2900, columns >= 0):
        assert_best(run(a, b, mask), scores, 10, mask)


@complete_backends
@pytest.mark.parametrize("lhs", [BINARY, "float32"], ids=kind_id)
def test_a_bias_is_added_before_ranking(lhs, implementation):
    a, b, scores = operands((3, 2, 40), (3, 40, 300), lhs)
    bias, mask = np.arange(900).reshape(3, 300) % 11 / 2, np.arange(300) % 7 > 0

    def run(bias):
        return bnn.top_k(a, b, 9, mask, implementation, bias=bias)

    assert_best(run(bias), np.float32(scores + bias[:, None]), 9, mask)
    counts = [np.bincount(np.ravel(own), minlength=300) for own in run(bias)[1]]
    np.testing.assert_array_equal(jax.grad(lambda bias: run(bias)[0].sum())(bias), counts)


def test_rising_and_equal_scores_on_many_threads():
    levels = np.repeat(np.arange(256), 400)[None]
    for b in (levels, levels[:, ::-1], 0 * levels):
        a = np.ones((16, 1), np.int8)
        assert_best(bnn.top_k(a, bnn.pack(b, 8, "unsigned", -2), 500), np.int32(a @ b), 500)


def test_the_scores_are_never_formed():
    a, b, _ = operands((64, 32), (32, 20_000))
    for implementation in ("native", "xla"):
        memory = search(10, implementation).lower(a, b).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * 64 * 20_000 / 10


def test_codes_from_other_tools_mix_with_ours():
    signs = np.array([1, -1, 1, 1, -1, -1, -1, -1, 1, 1])
    for data in (np.uint8([[79, 0], [176, 192]]), np.int8([[-49, -128], [48, 64]])):
        corpus = bnn.PackedArray.from_bytes(data, size=10).T
        for query in (bnn.binarize(signs), signs / 1, signs.tolist()):
            scores, indices = bnn.top_k(query, corpus, 2)
            assert ((10 - scores) // 2).tolist() == [0, 10]
            assert indices.tolist() == [1, 0]


@complete_backends
def test_vmap_gives_each_query_a_mask(implementation):
    a, b, scores = operands((4, 40), (40, 300))
    masks = np.random.default_rng(0).random((4, 300)) < 0.02
    run = search(7, implementation)
    assert_best(jax.vmap(run, (0, None, 0))(a, b, masks), scores, 7, masks)
    assert_best(jax.vmap(run, (0, None))(a, b), scores, 7)


def test_a_stack_has_a_mask_for_each_item():
    a, b, scores = operands((2, 40), (3, 40, 50))
    masks = np.random.default_rng(0).random((3, 50)) < 0.2
    assert_best(bnn.top_k(a, b, 9, masks), scores, 9, masks[:, None])


@pytest.mark.parametrize("queries", ["float", "quantized"])
def test_gradients_are_those_of_the_chosen_scores(queries):
    a, b = (jax.random.normal(jax.random.key(0), shape) for shape in ((3, 40), (40, 200)))
    a = quantize(a, scale_axes=0) if queries == "quantized" else a
    b = quantize(b, bits=4, axis=-2, scale_axes=-1)

    def loss(top_k, moving, scale):
        lhs = bnn.QuantizedArray(a.codes, moving) if queries == "quantized" else moving
        return (top_k(lhs, bnn.QuantizedArray(b.codes, scale), 5)[0] ** 2).sum()

    ours, whole = (
        jax.jit(jax.grad(functools.partial(loss, top_k), (0, 1)))(getattr(a, "scale", a), b.scale)
        for top_k in (bnn.top_k, lambda a, b, k: jax.lax.top_k(bnn.matmul(a, b), k))
    )
    assert ours[0].any()
    chex.assert_trees_all_close(ours, whole, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("of_a", "of_b"), [(P("x"), P()), (P(), P(None, "x"))], ids=str)
def test_gradients_on_an_explicit_mesh(of_a, of_b):
    a, b, scores = operands((4, 40), (40, 200), "float32")
    expected = np.float32(np.asarray(b).T[best_of(scores, 3)[1]].sum(1))
    mesh = jax.make_mesh((4,), ("x",))
    a, b = jax.device_put((a, b), tuple(jax.NamedSharding(mesh, spec) for spec in (of_a, of_b)))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(lambda a, b: bnn.top_k(a, b, 3)[0].sum()))(a, b)
    np.testing.assert_array_equal(found, expected)


def test_a_dtype_without_infinity_ends_in_its_lowest_score():
    a, b = jnp.ones(1, jnp.float8_e4m3fn), bnn.pack([[1, -1]], axis=-2)
    assert bnn.top_k(a, b, 2, [False, True])[0].tolist() == [-1, -448]


def test_an_export_takes_any_number_of_queries():
    a, b, scores = operands((3, 40), (40, 300), "int8")
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 40"), np.int8)
    exported = jax.export.export(jax.jit(lambda a: bnn.top_k(a, b, 4)))(batch)
    assert_best(exported.call(a), scores, 4)


@pytest.mark.parametrize(
    ("mode", "of_a", "of_b", "k"),
    [
        ("Explicit", P(), P(None, ("x", "y")), 5),
        ("Explicit", P(), P(None, ("y", "x")), 300),  # more than a device has
        ("Explicit", P("x"), P(None, "y"), 5),
        ("Explicit", P("x"), P(None, "y"), 1100),  # more than all have
        ("Explicit", P(None, "x"), P("x", "y"), 5),
        ("Auto", P(), P(None, ("x", "y")), 5),
        ("Auto", P(), P(None, "x"), 5),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_on_a_mesh_only_candidates_travel(mode, of_a, of_b, k, is_scaled):
    a, b, scores = operands((4, 64), (64, 1004))
    mask = np.arange(1004) % 5 > 0
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType[mode],) * 2)):
        a, b = jax.device_put((a, b), (of_a, of_b))
        if is_scaled:
            a, scores = bnn.QuantizedArray(a, np.full((4, 1), 0.5)), np.float32(scores / 2)
        compiled = search(k).lower(a, b, mask).compile()
        assert_best(compiled(a, b, mask), scores, k, mask)
    moved = re.findall(
        r"= (.*) (?:all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text()
    )
    assert moved
    for shape in re.findall(r"\[([\d,]+)\]", " ".join(moved)):
        assert np.prod(list(map(int, shape.split(",")))) <= 4 * 4 * k, moved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 2**31}, r"k must be at most 1048576, .* b \(8, 5\) .*, got 2147483648"),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 2.0}, "k must be an int"),
        ({"mask": [0, 1, 2, 3, 4]}, "mask must be bool"),
        ({"mask": [True] * 4}, r"mask must have the shape \(5,\)"),
        ({"mask": np.ones((2, 5), bool)}, "per query, use jax.vmap"),
        ({"b": bnn.binarize(np.ones((5, 8)))}, r"transpose it once, with b\.T"),
        ({"b": bnn.QuantizedArray(np.ones((5, 8), np.int8), 1.0)}, r"with b\.T"),
        ({"b": bnn.binarize(np.ones((8, 5)))}, "pass axis=-2"),
        ({"b": np.ones((5, 1), np.uint8)}, r"b must be a PackedArray.*from_bytes\(b\)\.T"),
        ({"a": np.ones((2, 1), np.uint8)}, r"from_bytes\(a, size=8\)"),
        ({"mask": {1, 2}}, "mask must be bool.*got set"),
        ({"a": np.ones(7)}, "must agree on K"),
        ({"implementation": "faiss"}, "implementation must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(arguments, message):
    good = {"a": np.ones((2, 8)), "b": bnn.binarize(np.ones((8, 5)), -2), "k": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        bnn.top_k(**good | arguments)

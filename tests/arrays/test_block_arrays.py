"""Arrays with block scales: `quantize`, the array protocol, transforms and sharding."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from blocks import random_blocks
from flax import serialization
from harness import BINARY
from jax.sharding import PartitionSpec as P
from programs import products

import bnnjax as bnn
from bnnjax import QuantizedArray, quant

W = np.random.default_rng(0).normal(0.2, 1, (75, 6)).astype(np.float32)
ALL_PARTS = ("float16", "zero_point", "offset")

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-3)


@pytest.fixture(autouse=True)
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


def per_block(reduce, x, size):
    return np.stack([reduce(x[i : i + size], 0) for i in range(0, len(x), size)])


def blocked(shape, kind=(4, "unsigned"), axis=-2, size=32, parts=ALL_PARTS):
    values, _, q = random_blocks(np.random.default_rng(shape), shape, kind, axis, size, parts, True)
    return values, q


@pytest.mark.parametrize(
    ("options", "levels", "scale_of"),
    [
        ({"bits": 1}, [-1, 1], lambda x, axis: abs(x).mean(axis)),
        ({"bits": 4}, range(-7, 8), lambda x, axis: abs(x).max(axis) / 7),
        ({"scale_dtype": "float16"}, range(-127, 128), lambda x, axis: abs(x).max(axis) / 127),
        (
            {"bits": 3, "calibration": "minmax", "scale_dtype": "float16"},
            range(8),
            lambda x, axis: (x.max(axis, initial=0) - x.min(axis, initial=0)) / 7,
        ),
    ],
    ids=["absmean", "absmax", "int8", "minmax"],
)
def test_calibration_and_nearest_codes(options, levels, scale_of):
    run = jax.jit(lambda w: quant.quantize(w, axis=-2, block_size=32, **options))
    q, levels = run(W), np.array(levels)
    expected = per_block(scale_of, W, 32).astype(options.get("scale_dtype", "float32"))
    np.testing.assert_allclose(q.scale, expected, rtol=1e-6, strict=True)
    scale, zero_point = (
        reference.spread(np.broadcast_to(part, (3, 6)), 32, 75, 0)
        for part in (q.scale, q.zero_point)
    )
    codes = levels[abs((W / scale + zero_point)[..., None] - levels).argmin(-1)]
    np.testing.assert_array_equal(q.codes, codes)
    np.testing.assert_allclose(q, scale * (codes - zero_point), rtol=1e-6)
    if len(levels) > 2:
        assert (abs(np.asarray(q) - W) <= 0.51 * scale).all()
    np.testing.assert_array_equal(run(np.zeros_like(W)), 0)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"axis": -2}, (2, 3, 3, 5)),
        ({"axis": -2, "scale_axes": -1}, (1, 1, 3, 5)),
        ({"axis": -2, "scale_axes": ()}, (1, 1, 3, 1)),
        ({}, (2, 3, 40, 1)),
    ],
    ids=str,
)
def test_the_other_axes_get_their_own_scales_unless_some_are_named(options, shape):
    q = jax.eval_shape(lambda: quant.quantize(jnp.ones((2, 3, 40, 5)), 1, block_size=16, **options))
    assert q.scale.shape == shape


@pytest.mark.parametrize(("bits", "levels"), [(1, [-1, 1]), (2, [-1, 0, 1])])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_binary_and_ternary_weights_come_through_unchanged(bits, levels, dtype):
    rng = np.random.default_rng(0)
    scale = rng.normal(size=(4, 50)).astype(dtype)
    scale[1, :2] = 0, 1e-6  # the second is denormal in float16
    w = np.float32(reference.spread(scale, 96, 300, 0) * rng.choice(levels, (300, 50)))
    q = quant.quantize(w, bits, axis=-2, block_size=96, scale_dtype=dtype)
    np.testing.assert_array_equal(q, w)


def test_ones_by_two_ternary_blocks():
    w = quant.quantize(np.repeat([[0.5], [2]], 128, 0), 2, axis=-2, block_size=128)
    assert (np.ones(256, np.int8) @ w).tolist() == [320]


@pytest.mark.parametrize(
    ("bits", "levels", "zero_point"),
    [(1, [-1, 1], 0), (4, range(-8, 8), 0), (4, range(16), np.arange(18).reshape(3, 6) % 16)],
    ids=["binary", "signed", "unsigned"],
)
def test_given_scales_have_any_sign(bits, levels, zero_point):
    rng = np.random.default_rng(0)
    scale = rng.choice(np.float16([-0.3, 0, 1.7]), (3, 6))
    centre = reference.spread(np.broadcast_to(zero_point, (3, 6)), 32, 75, 0)
    w = reference.spread(scale, 32, 75, 0) * (rng.choice(levels, (75, 6)) - centre)
    q = quant.quantize(w, bits, axis=-2, block_size=32, scale=scale, zero_point=zero_point)
    assert q.scale.dtype == np.float16
    np.testing.assert_array_equal(q, w)


def test_a_given_scale_is_rounded_before_the_codes_are():
    run = jax.jit(
        lambda x, scale: quant.quantize(x, block_size=16, scale=scale, scale_dtype="float16")
    )
    q = run(np.float32([100.52]), np.float32([1.0004]))
    assert (q.codes.tolist(), q.scale.tolist()) == ([101], [1])


def test_tiny_weights_survive_float16_scales():
    q = quant.quantize(W * 1e-6, axis=-2, block_size=32, scale_dtype="float16")
    assert abs(np.asarray(q) - W * 1e-6).max() <= 2**-25


@pytest.mark.parametrize(
    "options", [{"bits": 1, "axis": 0}, {"bits": 4, "scale_axes": ()}], ids=str
)
def test_calibrating_in_slabs_changes_nothing(options, monkeypatch):
    x = np.rint(8 * W)
    whole = quant.quantize(x, block_size=16, **options)
    monkeypatch.setattr("bnnjax.quant._slabs._SLAB_ELEMENTS", 150)
    assert quant.quantize(x, block_size=16, **options) == whole


def in_blocks(x=W, **options):
    return quant.quantize(x, **{"bits": 4, "axis": -2, "block_size": 32} | options)


CODES = np.zeros((75, 6), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: in_blocks(block_size=48), "block_size must be 16, a positive multiple of 32.*48"),
        (lambda: in_blocks(block_size=0), "block_size must be 16"),
        (lambda: in_blocks(block_size=32.0), "block_size must be an int"),
        (lambda: QuantizedArray(CODES, 1, block_size=8), "block_size must be 16"),
        (lambda: in_blocks(scale=np.ones((2, 6))), r"shape \(3, 6\).*scale of shape \(2, 6\)"),
        (lambda: in_blocks(scale=np.ones(6), scale_axes=-1), r"one entry per block"),
        (lambda: in_blocks(scale=1, zero_point=CODES), r"zero_point of shape \(75, 6\)"),
        (lambda: QuantizedArray(CODES, np.ones((75, 6)), block_size=32), "one entry per block"),
        (lambda: in_blocks(scale=np.full((3, 6), np.nan)), "scale must be finite.*nan"),
        (lambda: QuantizedArray(CODES, np.inf, block_size=32), "scale must be finite.*inf"),
        (lambda: QuantizedArray(CODES, 1, offset=1e39), "offset must be finite"),
        (lambda: in_blocks(scale=1, zero_point=np.full((3, 6), 16)), "range, 0 to 15"),
        (lambda: in_blocks(W * np.inf), "not finite"),
        (lambda: in_blocks(W * 1e6, scale_dtype="float16"), "not finite in float16"),
        (lambda: in_blocks(scale=1e6, scale_dtype="float16"), "not finite in float16"),
        (lambda: in_blocks(scale_dtype="bfloat16"), "scale_dtype must be one of"),
        (lambda: quant.quantize(W, scale_dtype="float16"), "pass a block_size"),
        (lambda: W.T @ quant.quantize(np.tile(W, 6), block_size=16), "must lie along the sum"),
        (lambda: in_blocks(block_size=64)[32:], "would cut through blocks of 64"),
        (lambda: jax.vmap(quant.dequantize, 1)(in_blocks(bits=None)), "cannot be mapped"),
        (lambda: quant.requantize(in_blocks(), 1.0), "q has block_size=32, which LiteRT"),
        (lambda: quant.add(*[QuantizedArray(CODES, 1, offset=2)] * 2, 1.0), "a has an offset"),
        (lambda: quant.ascend_dequantize(in_blocks(), 1.0), "got QuantizedArray"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


@pytest.mark.parametrize("kind", [(4, "unsigned"), "int8"], ids=["packed", "plain"])
def test_indexing_and_transposes(kind):
    values, q = blocked((3, 75, 6), kind)
    moves = [
        lambda x: x[1],
        lambda x: x[:, 32:, ::2],
        lambda x: x[[2, 0], :64, [1, 5]],
        lambda x: x[None, ..., [4, 4, 0]],
        lambda x: x.transpose(1, 2, 0)[64:].T,
    ]
    got = jax.jit(lambda q: [quant.dequantize(move(q)) for move in moves])(q)
    for move, real in zip(moves, got, strict=True):
        np.testing.assert_array_equal(real, np.float32(move(values)), strict=True)


def test_weights_transposed_are_activations():
    values, q = blocked((75, 6), parts=["zero_point"])
    np.testing.assert_array_equal(jax.jit(lambda q: q.T @ q)(q), values.T @ values)


def test_it_is_a_pytree_that_shows_and_keeps_its_blocks():
    values, q = blocked((75, 6))
    assert [leaf.dtype.name for leaf in jax.tree.leaves(q)][1:] == ["float16", "int8", "float16"]
    assert q.nbytes == 4 * 3 * 6 * 4 + 3 * 6 * (2 + 1 + 2)
    assert repr(q).endswith("block_size=32)")
    data = serialization.to_bytes(q)
    restored = serialization.from_bytes(jax.tree.map(jnp.zeros_like, q), data)
    for copy in (restored, pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(copy, values)
    with pytest.raises(ValueError, match="block_size=32, but the target's has block_size=64"):
        serialization.from_bytes(blocked((75, 6), size=64)[1], data)


def test_vmap_and_scan():
    (a_values, a), (b_values, b) = blocked((3, 2, 75), "int8", -1, parts=()), blocked((3, 75, 6))

    @jax.jit
    def run(a, b):
        scanned = jax.lax.scan(lambda _, pair: (None, bnn.matmul(*pair)), None, (a, b))[1]
        return scanned, jax.vmap(bnn.matmul)(a, b), jax.vmap(bnn.matmul, (0, None))(a, b[0])

    expected = [a_values @ b_values] * 2 + [a_values @ b_values[0]]
    np.testing.assert_array_equal(run(a, b), expected)


def test_a_zero_point_costs_no_second_call():
    a, b = blocked((2, 75), "uint8", -1, parts=["zero_point"])[1], blocked((75, 6))[1]
    assert len(products(bnn.matmul, a, b)) == 1


def test_export_with_a_symbolic_batch():
    values, q = blocked((600, 6))
    x = np.random.default_rng(0).normal(size=(5, 600)).astype(np.float32)
    encode = functools.partial(quant.quantize, block_size=32)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 600"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: (x @ q, encode(x) @ q)))(spec)
    got = jax.export.deserialize(exported.serialize()).call(x)
    assert_close(got, [x @ values, np.asarray(encode(x)) @ values])


@pytest.mark.parametrize("lhs", ["float32", "int8"])
def test_gradients_of_activations_and_scales(lhs):
    rng = np.random.default_rng(0)
    codes, scale = rng.integers(-8, 8, (300, 6)), rng.normal(size=(10, 6)).astype(np.float32)
    a, weight = rng.integers(-9, 9, (4, 300)), rng.normal(size=(4, 6)).astype(np.float32)
    row_scale = rng.normal(size=(4, 10)).astype(np.float32)
    spread = reference.spread(row_scale, 32, 300, 1) if lhs == "int8" else 1

    def loss(moving, scale, offset):
        x = QuantizedArray(np.int8(a), moving, block_size=32) if lhs == "int8" else moving
        w = QuantizedArray(bnn.pack(codes, 4, "signed", -2), scale, 0, 32, offset)
        return ((x @ w) * weight).sum()

    moving = row_scale if lhs == "int8" else np.float32(a)
    of_x, of_scale, of_offset = jax.jit(jax.grad(loss, (0, 1, 2)))(moving, scale, scale)
    by_x, by_w = (
        weight @ (reference.spread(scale, 32, 300, 0) * (codes + 1)).T,
        (a * spread).T @ weight,
    )
    assert_close(of_x, per_block(np.sum, (by_x * a).T, 32).T if lhs == "int8" else by_x)
    assert_close(of_scale, per_block(np.sum, by_w * codes, 32))
    assert_close(of_offset, per_block(np.sum, by_w, 32))


SPLITS = {
    "rows and columns": (P("i", None), P(None, "j")),
    "the sum and columns": (P(None, "i"), P("i", "j")),
}


@pytest.mark.parametrize("specs", SPLITS.values(), ids=SPLITS)
def test_sharding(specs):
    a_values, a = blocked((4, 256), "int8", -1, parts=["zero_point"])
    b_values, b = blocked((256, 6), BINARY, size=64, parts=["float16", "offset"])
    x, w = np.float32(a_values), np.float32(b_values)

    def run(a, b, x, w):
        requantized = quant.quantize(w, 1, axis=-2, block_size=64)
        return a @ b, x @ b, x @ requantized, quant.dequantize(b)

    expected = [x @ w, x @ w, x @ np.asarray(quant.quantize(w, 1, axis=-2, block_size=64)), w]
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"))):
        arguments = jax.device_put((a, b, x, w), specs * 2)
        compiled = jax.jit(run).lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        for got, wanted in zip(compiled(*arguments), expected, strict=True):
            assert_close(got, wanted, atol=0.01)


def test_a_shard_must_be_whole_blocks():
    _, b = blocked((192, 6), BINARY, size=64, parts=())
    with jax.set_mesh(jax.make_mesh((2,), ("k",))):
        a = jax.device_put(np.ones((2, 192), np.int8), P(None, "k"))
        with pytest.raises(ValueError, match="each shard needs whole blocks of 64"):
            bnn.matmul(a, b)
        with pytest.raises(ValueError, match=r"axis -1, of length 192, 2 ways.*blocks of 64"):
            quant.quantize(a, block_size=64)


@pytest.mark.parametrize(
    "use",
    [quant.dequantize, lambda q: quant.dequantize(q.T).T, lambda q: jnp.eye(len(q)) @ q],
    ids=["dequantize", "transpose", "matmul"],
)
def test_shard_map_may_split_plain_codes_only_between_blocks(use):
    def run(q):
        spec = P("k", None)
        with jax.set_mesh(jax.make_mesh((2,), ("k",))):
            return jax.jit(jax.shard_map(use, out_specs=spec))(jax.device_put(q, spec))

    values, q = blocked((128, 6), "int8", parts=())
    np.testing.assert_array_equal(run(q), values)
    for length in (120, 48):  # each shard has as many scales as its length calls for
        with pytest.raises(ValueError, match="Give each shard whole blocks"):
            run(blocked((length, 6), "int8", parts=())[1])


def test_shard_map_may_not_join_short_blocks():
    encode = functools.partial(quant.quantize, block_size=32)
    with jax.set_mesh(jax.make_mesh((2,), ("k",))):
        x = jax.device_put(np.arange(120, dtype=np.float32), P("k"))
        joined = jax.jit(jax.shard_map(encode, out_specs=P("k")))(x)
        with pytest.raises(ValueError, match="split or joined inside a block"):
            quant.dequantize(joined)


def test_gradients_through_a_sharded_sum():
    (x, _), (w, b) = blocked((4, 128), "int8", -1), blocked((128, 6), BINARY, parts=())

    def loss(x, b):
        rounded = quant.dequantize(quant.quantize(x, block_size=32))
        return (x @ b).sum() + ((x + jax.lax.stop_gradient(rounded - x)) @ b).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("k",))):
        got = jax.jit(jax.grad(loss))(*jax.device_put((np.float32(x), b), (P(None, "k"), P("k"))))
    np.testing.assert_array_equal(got, np.full((4, 6), 2) @ w.T)


def test_a_sum_of_many_blocks_under_shard_map():
    (a_values, a), (b_values, b) = blocked((4, 300), "int8", -1, parts=()), blocked((300, 6))
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"))):
        matmul = functools.partial(bnn.matmul, implementation="xla")
        run = jax.jit(jax.shard_map(matmul, out_specs=P("i", "j")))
        got = run(*jax.device_put((a, b), SPLITS["rows and columns"]))
    np.testing.assert_array_equal(got, a_values @ b_values)


@pytest.mark.parametrize("block_size", [None, 16])
def test_dataclasses_replace(block_size):
    q = QuantizedArray(np.ones(32, np.int8), 0.5, block_size=block_size, offset=1.0)
    doubled = dataclasses.replace(q, scale=2.0)
    assert doubled.block_size == block_size
    np.testing.assert_array_equal(doubled, np.full(32, 3.0))

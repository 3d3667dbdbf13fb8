"""Both array types behave like arrays, as long as no word is cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import nnx
from harness import BINARY, TERNARY, random_operand

import bnnjax as bnn
from bnnjax import quant

SHAPE = (3, 4, 70, 5, 2)
ALL, IDS, MASK = slice(None), np.array([[2, 0], [-1, 1]]), np.array([True, False, True])


def packed(shape=SHAPE, axis=-3, kind=TERNARY):
    return random_operand(np.random.default_rng(0), shape, kind, axis)


def quantized():
    values, codes = packed()
    scale = np.float32(np.arange(1, 16).reshape(3, 1, 1, 5, 1))
    zero_point = np.int32([0, -1, 1, 0]).reshape(4, 1, 1, 1)
    return scale * (values - zero_point), bnn.QuantizedArray(codes, scale, zero_point)


both = pytest.mark.parametrize("make", [packed, quantized])


@both
@pytest.mark.parametrize(
    "index",
    [
        -1,
        (ALL, [3, 0]),
        (None, slice(None, None, -1), ..., None, 1),
        (..., IDS, 0),
        (1, ALL, ALL, jnp.asarray(IDS)),
        (..., [1, 0], None, [0, 1]),
        (MASK, 2),
        (ALL, ALL, ALL, IDS, ..., 0),
        (..., np.arange(10).reshape(5, 2) % 3 == 0),
        (ALL, ALL, slice(32, 64)),
        (0, [], slice(32, None)),
    ],
    ids=range(11),
)
def test_indexing_is_numpys(make, index):
    values, array = make()
    taken = array[index]
    assert (type(taken), taken.shape) == (type(array), values[index].shape)
    np.testing.assert_array_equal(np.asarray(taken), values[index])


@both
def test_gathering_by_traced_indices(make):
    values, array = make()
    taken = jax.jit(lambda array, ids, row: array[row][:, :, ids])(array, IDS, 1)
    np.testing.assert_array_equal(np.asarray(taken), values[1][:, :, IDS])


@both
@pytest.mark.parametrize(
    ("index", "message"),
    [
        *(
            ((0, 0, entry), "would cut through words")
            for entry in (3, [0, 1], slice(5), slice(1, 33), slice(None, None, 2))
        ),
        (3, "Index 3 is out of range for axis 0"),
        ((0, [1, -5]), "Index -5 is out of range for axis 1"),
        ((0, MASK), "mask of length 3 does not fit axis 1"),
        (0.5, "index must be an int"),
        ((0,) * 6, "too many entries"),
    ],
)
def test_a_bad_index_is_named(make, index, message):
    with pytest.raises(IndexError, match=message):
        make()[1][index]


@both
def test_transposes_length_and_iteration(make):
    values, array = make()
    order = (2, 0, -1, 1, 3)
    for moved in (array.transpose(order), array.transpose(*order)):
        np.testing.assert_array_equal(np.asarray(moved), values.transpose(order))
    np.testing.assert_array_equal(np.asarray(array.T), values.T)
    assert len(array) == 3
    np.testing.assert_array_equal([np.asarray(item) for item in array], values)
    with pytest.raises(ValueError, match="each of the 5 axes once"):
        array.transpose(0, 1)


def test_the_matmul_operator_is_the_packed_product():
    (a_values, a), (b_values, b) = packed((3, 40), -1), packed((5, 40), -1, BINARY)
    for lhs in (a, np.int8(a_values), jnp.int8(a_values)):
        product = lhs @ b.T
        assert isinstance(product, jax.Array)
        np.testing.assert_array_equal(product, np.int32(a_values @ b_values.T), strict=True)
    np.testing.assert_array_equal(a @ bnn.QuantizedArray(b, 0.5).T, a_values @ b_values.T / 2)


def test_numpy_sees_the_values():
    q, (values, p) = quant.quantize([1.0, 9, 2]), packed()
    assert np.argmax(q) == 1
    assert (np.size(p), np.shape(p), np.sum(p)) == (values.size, SHAPE, values.sum())
    np.testing.assert_array_equal(np.concatenate([q, q]), np.tile(quant.dequantize(q), 2))
    with pytest.raises(TypeError, match="got PackedArray: get its values from unpack"):
        bnn.binarize(p)


@both
def test_equality_is_of_whole_arrays(make):
    _, array = make()
    assert array == make()[1]
    assert len({array, make()[1]}) == 1
    assert array != array[::-1]
    with pytest.raises(TypeError, match="not compared element by element"):
        _ = array == 1
    with pytest.raises(TypeError, match="cannot be compared with =="):
        jax.jit(lambda a, b: a == b)(array, array)


@pytest.mark.parametrize("bitorder", ["big", "little"])
@pytest.mark.parametrize("size", [0, 10, 64, 75])
def test_bytes_are_those_of_packbits(size, bitorder):
    values, expected = packed((3, size), -1, BINARY)
    data = np.packbits(values > 0, -1, bitorder)
    np.testing.assert_array_equal(expected.to_bytes(bitorder), data, strict=True)
    ones = np.packbits(np.arange(8 * data.shape[1]) >= size, bitorder=bitorder)
    array = bnn.PackedArray.from_bytes(data | ones, size, bitorder)
    np.testing.assert_array_equal(array.words, reference.words(values), strict=True)


@pytest.mark.parametrize("data", [[176, 192], b"\xb0\xc0", np.int8([48, 64])], ids=type)
def test_bytes_as_users_bring_them(data):
    assert bnn.PackedArray.from_bytes(data, 10) == bnn.pack([1, -1, 1, 1, -1, -1, -1, -1, 1, 1])
    assert bnn.PackedArray.from_bytes(data).shape == (16,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bnn.PackedArray.from_bytes([1, 2], 17), "size must be from 9 to 16"),
        (lambda: bnn.PackedArray.from_bytes([-1, 1]), "data must be uint8"),
        (lambda: bnn.PackedArray.from_bytes(np.ones(2)), "got float64"),
        (lambda: bnn.PackedArray.from_bytes([1], bitorder="middle"), "bitorder must be one of"),
        (lambda: packed((2, 3), -1)[1].to_bytes(), "got 2-bit signed"),
        (lambda: packed((2, 3), -2, BINARY)[1].to_bytes(), "on axis -2"),
    ],
)
def test_bad_bytes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("shape", [(3, 3, 96, 4), (3, 3, 96, 3), (2, 40, 5)])
def test_mapping_an_axis_after_the_packed_one_is_refused(shape):
    _, kernel = packed(shape, -2, BINARY)
    for unpack in (bnn.unpack, jax.jit(bnn.unpack)):
        with pytest.raises(ValueError, match="nor any that follows it"):
            jax.vmap(unpack, -1, -1)(kernel)


def test_plain_values_may_be_mapped_along_any_axis():
    values, _ = packed((3, 96, 3), -2, BINARY)
    for pack in (bnn.pack, jax.jit(bnn.pack)):
        found = jax.vmap(lambda x, pack=pack: bnn.unpack(pack(x)), -1, -1)(values)
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize("shape", [(3, 96, 4), (2, 96, 4)])
def test_mapping_the_packed_axis_is_refused(shape):
    with pytest.raises(ValueError, match="packed axis cannot be mapped"):
        jax.vmap(bnn.unpack, 1)(packed(shape, -2, BINARY)[1])


MAKERS = {
    "packed": lambda x: bnn.binarize(x),
    "quantized": lambda x: quant.quantize(x, 1, scale=0.5),
    "plain blocks": lambda x: quant.quantize(x, block_size=32),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("shape", [(2, 3, 64), (2, 2, 64), (64, 2, 64), (1, 1, 5)], ids=str)
@pytest.mark.parametrize("vmap", [jax.vmap, nnx.vmap], ids=["jax", "nnx"])
def test_stacking_behind_the_packed_axis_is_refused_whatever_the_lengths(make, shape, vmap):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for function in (make, jax.jit(make), lambda _: make(x[0])):
        with pytest.raises(ValueError, match=r"got -1 in out_axes.*nor any that follows it"):
            vmap(function, out_axes=-1)(x)
    with pytest.raises(ValueError, match=r"got 2 in in_axes|inconsistent sizes"):
        vmap(lambda p: 0, in_axes=2)(make(x))
    expected = np.asarray(make(x)).swapaxes(0, 1)
    np.testing.assert_array_equal(vmap(make, out_axes=1)(x), expected)


def test_a_module_that_holds_a_packed_array_is_refused_likewise():
    values, kernel = packed((2, 64, 2), -2, BINARY)
    for held in (nnx.data(kernel), nnx.Param(kernel)):
        module = nnx.List([held])
        with pytest.raises(ValueError, match="nor any that follows it"):
            nnx.vmap(lambda module: 0, in_axes=-1)(module)
    unpacked = nnx.vmap(lambda module: bnn.unpack(module[0].get_value()))(module)
    np.testing.assert_array_equal(unpacked, values)


def test_in_axes_and_out_axes_may_be_pytrees():
    values, codes = packed((3, 40), -1)
    scales = np.float32([1, 2])[:, None, None]
    tree = jax.tree.structure(bnn.QuantizedArray(codes, [1]))
    q, axes = tree.unflatten([codes.words, scales]), tree.unflatten([None, 0])
    np.testing.assert_array_equal(jax.vmap(quant.dequantize, (axes,))(q), scales * values)
    rows = jax.tree.map(lambda _: 0, codes)
    assert jax.vmap(lambda p: p, (rows,), rows)(codes) == codes


def test_vmap_sees_how_a_packed_array_is_sharded():
    values, codes = packed((4, 40), -1)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        sharded = jax.device_put(codes, jax.P("x"))
        found = jax.jit(jax.vmap(bnn.matmul, (0, None)))(sharded, codes.T)
    assert found.sharding.spec == jax.P("x", None)
    np.testing.assert_array_equal(found, values @ values.T)

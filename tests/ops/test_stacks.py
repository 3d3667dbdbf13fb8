"""Stacks of right operands, and `layers.einsum`, which multiplies two activations with them."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import reference
from backends import complete_backends, every_backend
from harness import BINARY, TERNARY, random_operand

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import einsum


def check(a_shape, b_shape, lhs, rhs, implementation):
    rng = np.random.default_rng(0)
    (a_values, a), (b_values, b) = (
        random_operand(rng, a_shape, lhs),
        random_operand(rng, b_shape, rhs, axis=-2),
    )
    found = jax.jit(functools.partial(bnn.matmul, implementation=implementation))(a, b)
    expected = reference.matmul(a_values, b_values)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4 * (lhs == "float32"))


@every_backend
def test_every_back_end_takes_a_stack(implementation):
    check((2, 1, 9, 70), (2, 70, 20), BINARY, BINARY, implementation)


@complete_backends
@pytest.mark.parametrize(
    ("a", "b", "lhs", "rhs"),
    [
        ((40,), (3, 40, 5), BINARY, TERNARY),
        ((7, 40), (3, 2, 40, 70), "int8", BINARY),
        ((2, 3, 4, 1, 33), (3, 1, 33, 9), "float32", TERNARY),
        ((50, 49, 32), (50, 32, 49), TERNARY, BINARY),
        ((3, 300, 512), (3, 512, 300), BINARY, BINARY),  # each item is shared among threads
        ((1, 2, 5), (1, 5, 3), BINARY, BINARY),
        ((0, 2, 5), (1, 5, 3), BINARY, BINARY),
        ((2, 2, 0), (2, 0, 3), BINARY, BINARY),
    ],
)
def test_leading_axes_broadcast(a, b, lhs, rhs, implementation):
    check(a, b, lhs, rhs, implementation)


@complete_backends
@pytest.mark.parametrize("options", [{"scale_axes": (0, -1)}, {"block_size": 32}])
def test_a_stack_of_quantized_weights(options, implementation):
    rng = np.random.default_rng(0)
    a = quant.quantize(rng.normal(size=(4, 2, 1024)), bits=8, scale_axes=(0, 1))
    b = quant.quantize(rng.normal(size=(4, 1024, 70)), bits=4, axis=-2, **options)
    expected = reference.matmul(a, b)
    np.testing.assert_allclose(bnn.matmul(a, b, implementation), expected, atol=1e-3)


def test_leading_axes_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"leading axes.*\(2, 4, 5\) and \(3, 5, 6\)"):
        bnn.matmul(np.ones((2, 4, 5)), bnn.binarize(np.ones((3, 5, 6)), -2))


def test_the_scales_of_a_stack_have_gradients():
    a, b = (jax.random.normal(jax.random.key(0), shape) for shape in ((2, 8), (3, 8, 4)))
    q = quant.quantize(b, bits=4, axis=-2, scale_axes=(0, 2))
    found = jax.grad(lambda scale: bnn.matmul(a, bnn.QuantizedArray(q.codes, scale)).sum())(q.scale)
    expected = (np.asarray(a) @ np.asarray(q.codes)).sum(1, keepdims=True)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_vmap_over_weights_is_one_kernel_call(op):
    rng = np.random.default_rng(0)
    values, x = random_operand(rng, (2, 4, 40), BINARY)
    shape = (3, 2, 40, 6) if op == "matmul" else (3, 2, 3, 40, 6)
    stack, weights = random_operand(rng, shape, BINARY, axis=-2)
    mapped = jax.jit(jax.vmap(jax.vmap(functools.partial(getattr(bnn, op), x))))
    expected = [[getattr(reference, op)(values, w) for w in row] for row in stack]
    np.testing.assert_array_equal(mapped(weights), expected)
    text = mapped.lower(weights).as_text()
    assert (text.count("@bnnjax_product"), text.count("while")) == (1, 0)


@pytest.mark.parametrize("specs", [(jax.P("x"),) * 2, (jax.P("x", None, "y"), jax.P("x", "y"))])
def test_a_stack_on_a_mesh(specs):
    rng = np.random.default_rng(0)
    (a_values, a), (b_values, b) = (
        random_operand(rng, (4, 3, 64), BINARY),
        random_operand(rng, (4, 64, 5), BINARY, axis=-2),
    )
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        operands = jax.device_put((a, b), specs)
        compiled = jax.jit(bnn.matmul).lower(*operands).compile()
        np.testing.assert_array_equal(compiled(*operands), a_values @ b_values)
    assert "all-gather" not in compiled.as_text()


def operands(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("bhqd,bhkd->bhqk", (2, 3, 5, 40), (2, 3, 7, 40)),
        ("bhqk,bkhd->bqhd", (2, 3, 5, 7), (2, 7, 3, 4)),
        ("bgrqd, bgkd -> bgrqk", (2, 2, 3, 4, 8), (2, 2, 5, 8)),
        ("...qd,...kd->...qk", (3, 1, 4, 8), (2, 5, 8)),
        ("nhwc,mcwh->mn", (2, 3, 4, 5), (6, 5, 4, 3)),
        ("ij,jkl", (3, 4), (4, 5, 2)),
        ("ij,jk->k", (3, 4), (4, 5)),
        ("i,i", (9,), (9,)),
        ("i,j->ji", (3,), (4,)),
        (",i->i", (), (4,)),
    ],
)
def test_einsum_is_numpys_on_the_signs(subscripts, a, b):
    a, b = operands(a, b)
    function = functools.partial(einsum, subscripts)
    expected = np.einsum(subscripts, np.sign(a), np.sign(b))
    np.testing.assert_array_equal(jax.jit(function)(a, b), expected, strict=True)
    names = programs.primitives(function, a, b)
    assert names.count("bnn_stack") + names.count("bnn_matmul") == 1


@pytest.mark.parametrize(
    ("a_quantizer", "b_quantizer", "kernels"),
    [
        (quant.SteSign(), quant.ApproxSign(), 1),
        (quant.SteHeaviside(), quant.SteTern(), 1),
        (quant.DoReFa(2), quant.AbsmeanTernary(), 1),
        (quant.AbsmaxInt8(), quant.AbsmaxInt8(), 1),
        (None, quant.SteSign(), 1),
        (quant.SteSign(), None, 1),
        (quant.MagnitudeAwareSign(), quant.SteSign(), 1),  # whose scale varies along this sum
        (None, jnp.tanh, 0),
    ],
)
def test_einsum_trains_as_its_formula_does(a_quantizer, b_quantizer, kernels):
    subscripts, (a, b) = "hqd,hkd->hqk", operands((2, 5, 40), (2, 7, 40))

    def packed(a, b):
        return einsum(subscripts, a, b, a_quantizer, b_quantizer)

    def formula(a, b):
        return jnp.einsum(subscripts, *((q or jnp.asarray)(x) for q, x in pairs(a, b)))

    def pairs(a, b):
        return (a_quantizer, a), (b_quantizer, b)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, a, b)
        return y, pull_back(jnp.cos(y))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (packed, formula))
    chex.assert_trees_all_close(found, expected, atol=2e-4)
    assert programs.primitives(packed, a, b).count("bnn_stack") == kernels


@pytest.mark.parametrize("quantizer", [quant.Uniform(4), quant.Uniform(8, 16, "minmax")])
def test_uniform_scales_along_the_sum(quantizer):
    a, b = operands((2, 5, 32), (2, 32, 7))
    expected = reference.matmul(quantizer(a, axis=-1), quantizer(b, axis=-2))
    found = jax.jit(lambda a, b: einsum("hqd,hdk->hqk", a, b, quantizer, quantizer))(a, b)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_einsum_keeps_only_bits_for_its_backward_pass():
    a, b = operands((2, 5, 64), (2, 7, 64))
    _, pull_back = jax.vjp(functools.partial(einsum, "hqd,hkd->hqk"), a, b)
    assert programs.nbytes(pull_back) == (a.size + b.size) * 2 // 8


def test_einsum_takes_input_as_it_comes():
    assert einsum("i,i", [1, -2, 3], np.float64([1, 1, 1])) == 1
    assert einsum("i,i", *jnp.ones((2, 3), "bfloat16")).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,jk,kl", "for two operands"),
        ("i,jk->k", "name every axis"),
        ("ii,jk->k", "no letter twice"),
        ("ij,jk->z", "only in the result"),
        ("ij,kj->ik", r"agree.*\(3, 4\) and \(4, 5\)"),
    ],
)
def test_bad_subscripts(subscripts, message):
    with pytest.raises(ValueError, match=message):
        einsum(subscripts, *operands((3, 4), (4, 5)))

"""The ops and layers inside JAX's transforms and modes, on every back end."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backends import complete_backends, every_backend
from flax import nnx
from harness import normal
from jax import export

import bnnjax as bnn
from bnnjax._dispatch import _backends

OPS = {"matmul": ((5, 40), (40, 6)), "conv": ((1, 5, 40), (3, 40, 6))}


def layer(op, implementation):
    def call(x, w):
        operands = bnn.binarize(x, -1, implementation), bnn.binarize(w, -2, implementation)
        return getattr(bnn, op)(*operands, implementation=implementation)

    return call


def expected(op, x, w):
    return getattr(reference, op)(np.sign(x), np.sign(w)).astype(np.int32)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The shape of the activations in each product that is handed to a back end."""
    calls = []
    for name, backend in _backends.BACKENDS.items():

        def compute(problem, target, operands, original=backend.compute):
            calls.extend([operands["lhs"].shape] if len(operands) > 1 else [])
            return original(problem, target, operands)

        monkeypatch.setitem(_backends.BACKENDS, name, backend._replace(compute=compute))
    return calls


@every_backend
@pytest.mark.parametrize("op", OPS)
def test_vmap_over_activations_is_one_call(implementation, op, kernel_calls):
    (rows, *item), w = OPS[op][0], normal(*OPS[op][1])
    x = normal(2, rows, 3, *item)
    twice = jax.vmap(jax.vmap(layer(op, implementation), (1, None)), (0, None))
    want = [[expected(op, x[i, :, j], w) for j in range(3)] for i in range(2)]
    np.testing.assert_array_equal(jax.jit(twice)(x, w), want)
    assert [shape[0] for shape in kernel_calls] == [6 * rows]


@every_backend
@pytest.mark.parametrize(("op", "x_axis"), [("matmul", None), ("conv", 0)])
def test_vmap_over_weights(implementation, op, x_axis):
    x, w = normal(2, *OPS[op][0]), normal(2, *OPS[op][1])
    xs = x if x_axis == 0 else [x[0]] * 2
    mapped = jax.jit(jax.vmap(layer(op, implementation), (x_axis, -1)))
    got = mapped(x if x_axis == 0 else x[0], np.moveaxis(w, 0, -1))
    np.testing.assert_array_equal(got, [expected(op, *pair) for pair in zip(xs, w, strict=True)])


@every_backend
def test_scan_over_stacked_weights(implementation):
    x, w = normal(3, 41), normal(3, 41, 41)

    def step(bits, weights):
        sums = bnn.matmul(bits, weights, implementation)
        return bnn.binarize(sums, implementation=implementation), sums

    _, sums = jax.lax.scan(step, bnn.binarize(x), bnn.binarize(w, -2))
    for got, weights in zip(sums, w, strict=True):
        x = expected("matmul", x, weights)
        np.testing.assert_array_equal(got, x)


@every_backend
def test_derivatives_of_a_training_layer(implementation):
    model = bnn.layers.Linear(40, 6, implementation=implementation, rngs=nnx.Rngs(0))
    x, w = normal(5, 40), np.asarray(model.kernel[...])

    @jax.jit
    def derivatives(x):
        tangent = jax.jvp(model, (x,), (jnp.ones_like(x),))[1]
        return tangent, jax.grad(lambda x: (jax.remat(model)(x) ** 2).sum())(x)

    tangent, gradient = derivatives(x)
    passes = abs(x) <= 1
    np.testing.assert_array_equal(tangent, passes @ np.sign(w))
    np.testing.assert_array_equal(gradient, 2 * expected("matmul", x, w) @ np.sign(w).T * passes)


@complete_backends
@pytest.mark.parametrize("op", OPS)
def test_float_activations_are_differentiable(implementation, op):
    x, w = (normal(*shape) for shape in OPS[op])

    def product(x):
        return getattr(bnn, op)(x, bnn.binarize(w, -2), implementation=implementation)

    direction = np.sign(x[::-1])
    tangent = jax.jit(lambda x: jax.jvp(product, (x,), (direction,))[1])(x)
    np.testing.assert_array_equal(tangent, expected(op, direction, w))
    gradient = jax.jit(jax.grad(lambda x: product(x).sum()))(x)
    assert np.vdot(gradient, direction) == tangent.sum()


def test_differentiating_bits_says_what_to_do():
    with pytest.raises(TypeError, match=r"silently be zero.*SteSign"):
        jax.grad(lambda x: layer("matmul", None)(x, normal(4, 2)).sum() * 1.0)(normal(4))


@every_backend
def test_eval_shape(implementation):
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in OPS["conv"]]
    result = jax.eval_shape(layer("conv", implementation), *specs)
    assert (result.shape, result.dtype) == ((1, 5, 6), np.int32)


@every_backend
def test_donation(implementation):
    x, w = np.sign(normal(5, 40)), normal(40, 40)
    step = jax.jit(lambda x, w: bnn.matmul(x, w, implementation), donate_argnums=0)
    donated = jnp.array(x)
    np.testing.assert_array_equal(step(donated, bnn.binarize(w, -2)), expected("matmul", x, w))
    assert donated.is_deleted()


@every_backend
@pytest.mark.parametrize("op", OPS)
def test_unusual_modes(implementation, op):
    x, w = (normal(*shape) for shape in OPS[op])
    with jax.disable_jit(), jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        got = layer(op, implementation)(jnp.asarray(x, np.float64), w)
        real = getattr(bnn, op)(
            np.float64(np.sign(x)),
            bnn.pack(np.sign(w), 2, "signed", -2),
            implementation=implementation,
        )
    np.testing.assert_array_equal(got, expected(op, x, w), strict=True)
    np.testing.assert_array_equal(real, expected(op, x, w).astype(np.float64), strict=True)


@every_backend
def test_equal_shapes_never_recompile(implementation, kernel_calls):
    call = layer("matmul", implementation)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(call, n=1))
    for function in (call, jitted):
        function(normal(2, 43), normal(43, 3))
        first = len(kernel_calls)
        function(-normal(2, 43), -normal(43, 3))
        assert len(kernel_calls) == first > 0


def exported(op, implementation, **options):
    (_, *item), weights = OPS[op]
    x = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *item), np.float32)
    w = jax.ShapeDtypeStruct(weights, np.float32)
    return export.export(jax.jit(layer(op, implementation)), **options)(x, w)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("implementation", [None, "native"])
def test_export_with_a_symbolic_batch(implementation, op):
    names = ("bnnjax_binarize", "bnnjax_product") if implementation else ()
    checks = [export.DisabledSafetyCheck.custom_call(name) for name in names]
    function = exported(op, implementation, disabled_checks=checks)
    for batch in (1, 9):
        x, w = normal(batch, *OPS[op][0][1:]), normal(*OPS[op][1])
        np.testing.assert_array_equal(function.call(x, w), expected(op, x, w))


def test_a_native_export_with_blocks_needs_no_other_custom_call():
    x, w = normal(3, 64), bnn.quant.quantize(normal(64, 5), 4, axis=-2, block_size=32)
    checks = [export.DisabledSafetyCheck.custom_call("bnnjax_product")]
    function = export.export(jax.jit(lambda x: bnn.matmul(x, w, "native")), disabled_checks=checks)
    np.testing.assert_allclose(function(x).call(x), x @ np.asarray(w, np.float64), atol=1e-5)


def test_pallas_refuses_a_symbolic_batch_and_says_what_to_do():
    with pytest.raises(NotImplementedError, match=r"symbolic.*implementation=None"):
        exported("matmul", "pallas_tpu")


RUN_EXPORTED = """
import sys
sys.modules["bnnjax"] = None
import jax, numpy as np
function = jax.export.deserialize(bytearray(open("function", "rb").read()))
np.save("y", function.call(np.load("x.npy"), np.load("w.npy")))
"""


def test_an_export_runs_without_this_package(tmp_path):
    x, w = normal(3, 5, 40), normal(3, 40, 6)
    function = exported("conv", "xla", platforms=["cpu", "cuda", "tpu"])
    (tmp_path / "function").write_bytes(function.serialize())
    np.save(tmp_path / "x", x)
    np.save(tmp_path / "w", w)
    subprocess.run([sys.executable, "-c", RUN_EXPORTED], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected("conv", x, w))


def test_a_native_export_runs_in_a_new_process(tmp_path):
    x, w = normal(3, 40), normal(40, 6)
    checks = [
        export.DisabledSafetyCheck.custom_call(f"bnnjax_{n}") for n in ("binarize", "product")
    ]
    function = exported("matmul", "native", disabled_checks=checks)
    (tmp_path / "function").write_bytes(function.serialize())
    np.save(tmp_path / "x", x)
    np.save(tmp_path / "w", w)
    script = RUN_EXPORTED.replace(
        'sys.modules["bnnjax"] = None', "import bnnjax; bnnjax.register_native()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected("matmul", x, w))

"""`Uniform`, the quantizers that learn, and a sharpness that is annealed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import programs
import pytest
from flax import nnx
from harness import normal

import bnnjax as bnn
from bnnjax import layers, quant
from bnnjax.layers import linen
from bnnjax.quant import Lsq, RSign, Uniform


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("block_size", [None, 32])
@pytest.mark.parametrize(
    ("bits", "calibration"), [(1, None), (1, "minmax"), (2, "absmean"), (4, "minmax"), (8, None)]
)
def test_uniform_is_quantize_per_channel_or_row(bits, calibration, block_size):
    quantizer, x = Uniform(bits, block_size, calibration), normal(70, 40)
    options = {"calibration": calibration, "block_size": block_size}

    @jax.jit
    def both(x):
        return [
            (
                quant.quantize(x, bits, axis=axis, scale_axes=kept, **options),
                quantizer.encode(x, axis),
            )
            for axis, kept in ((-2, -1), (-1, 0))
        ], [quantizer(x), quantizer(x, -1)]

    for (expected, encoded), values in zip(*both(x), strict=True):
        close(np.asarray(encoded), np.asarray(expected))
        close(values, np.asarray(expected))
    np.testing.assert_array_equal(jax.grad(lambda x: quantizer(x).sum())(x), 1)


@pytest.mark.parametrize("inputs", [Uniform(8), Uniform(4, calibration="minmax"), Uniform(8, 16)])
def test_a_convolution_has_a_scale_per_image_and_stays_packed(inputs):
    options = {"input_quantizer": inputs, "kernel_quantizer": Uniform(4), "rngs": nnx.Rngs(0)}
    layer, x = layers.Conv(20, 6, (3, 3), **options), normal(2, 5, 5, 20) * [[[[1]]], [[[99]]]]
    rows = x.reshape(-1, 20) if inputs.block_size else x.reshape(2, -1)
    real = inputs(rows, -1).reshape(x.shape), Uniform(4)(layer.kernel[...])
    expected = jax.lax.conv_general_dilated(
        *real, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    for model in (layer, bnn.freeze(layer)):
        np.testing.assert_allclose(jax.jit(model)(x), expected, atol=1e-3)
        assert [problem.lhs_code.bits for problem in programs.products(model, x)] == [inputs.bits]


@pytest.mark.parametrize(("signed", "lowest", "highest"), [(True, -4, 3), (False, 0, 7)])
def test_lsq_has_the_values_and_gradients_of_its_paper(signed, lowest, highest):
    quantizer, x = Lsq(3, signed), 2 * normal(50) ** 3
    quantizer(x)
    step = quantizer.step[...].item()
    close(step, 2 * abs(x).mean() / np.sqrt(highest))
    steps = x / step
    codes, inside = np.clip(np.rint(steps), lowest, highest), (lowest <= steps) & (steps <= highest)
    close(quantizer(x), codes * step)
    close(np.asarray(quantizer.encode(x, -1)), codes * step)
    of_step, of_x = nnx.grad(lambda q, x: q(x).sum(), argnums=(0, 1))(quantizer, x)
    assert not inside.all()
    close(of_x, inside)
    close(of_step.step[...], (codes - steps * inside).sum() / np.sqrt(x.size * highest))


def test_learned_quantizers_start_train_and_stay_packed(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            layers.Linear(8, 40, input_quantizer=Lsq(4), kernel_quantizer=Lsq(2), rngs=rngs),
            layers.Linear(40, 3, input_quantizer=RSign(40), rngs=rngs),
        )

    model, x = build(), normal(16, 8)
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    step(model, optimizer)
    started = model.layers[0].input_quantizer.step[...]
    close(started, 2 * abs(x).mean() / np.sqrt(7))
    step(model, optimizer)
    assert model.layers[0].input_quantizer.step[...] != started
    assert model.layers[1].input_quantizer.shift[...].any()
    assert [problem.lhs_code.bits for problem in programs.products(model, x)] == [4, 1]
    bnn.save(bnn.freeze(model), tmp_path / "model")
    close(bnn.fuse(bnn.load(tmp_path / "model", nnx.eval_shape(build)))(x), model(x))


def test_learned_quantizers_in_linen():
    layer, x = linen.Dense(3, input_quantizer=RSign(), kernel_quantizer=Lsq(2)), normal(16, 8)
    params = layer.init(jax.random.key(0), x)["params"]
    close(params["kernel_step"], 2 * abs(params["kernel"]).mean())
    params["input_shift"] += normal(8)
    kernel = params["kernel_step"] * np.clip(
        np.rint(params["kernel"] / params["kernel_step"]), -2, 1
    )
    expected = np.where(x >= params["input_shift"][None], 1, -1) @ kernel
    close(layer.apply({"params": params}, x), expected)
    close(layer.apply(bnn.freeze(layer, {"params": params})[1], x), expected)
    gradients = jax.grad(lambda params: layer.apply({"params": params}, x).sum())(params)
    assert gradients["input_shift"].any()
    assert gradients["kernel_step"]


@pytest.mark.parametrize("kind", [quant.SwishSign, quant.SteSign, quant.SteHeaviside])
def test_a_sharpness_may_be_traced(kind):
    x = normal(9)

    def slope(sharpness):
        return jax.grad(lambda x: kind(sharpness)(x).sum())(x)

    close(jax.vmap(slope)(jnp.array([0.5, 2])), [slope(0.5), slope(2)])


def test_a_layers_sharpness_is_annealed_without_compiling_again():
    beta, x, traces = nnx.Variable(jnp.float32(1)), normal(4, 8), []
    layer = layers.Linear(8, 3, input_quantizer=quant.SwishSign(beta), rngs=nnx.Rngs(0))

    @nnx.jit
    def slope(layer):
        traces.append(1)
        return jax.grad(lambda x: layer(x).sum())(x)

    for value in (1.0, 7.0):
        beta[...] = value
        fixed = layers.Linear(8, 3, input_quantizer=quant.SwishSign(value), rngs=nnx.Rngs(0))
        close(slope(layer), jax.grad(lambda x, fixed=fixed: fixed(x).sum())(x))
    assert len(traces) == 1
    close(bnn.fuse(layer)(x), layer(x))
    assert set(nnx.state(bnn.freeze(layer))) == {"kernel", "bias"}
    assert jax.tree.leaves(fixed.input_quantizer) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Uniform(9), "bits must be from 1 to 8"),
        (lambda: Uniform(4, 24), "block_size must be"),
        (lambda: Uniform(4, calibration="mse"), "calibration must be"),
        (lambda: Uniform(4, scale_dtype="float16"), "block_size is None"),
        (lambda: Lsq(0), "bits must be from 1 to 8"),
        (lambda: RSign(3)(normal(2, 4)), r"shifts of shape \(3,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""`fuse` through residuals, codes of several bits, and values that branch or are joined."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import reference
from backends import complete_backends
from flax import nnx
from harness import BINARY, random_operand

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._code import Code
from bnnjax._core._epilogue import Epilogue, Step
from bnnjax._core._problem import Matmul
from bnnjax._dispatch import _primitives
from bnnjax.layers import Conv, RPReLU
from tests.deploy.networks import (
    Net,
    X,
    assert_equal_but_for_rounding,
    batch_norm,
    flatten,
    normal,
    normed,
    pool,
)

pytestmark = pytest.mark.usefixtures("xla_optimizer")

OPTIONS = {"kernel_init": normal, "bias_init": normal, "rngs": nnx.Rngs(0)}


@complete_backends
@pytest.mark.parametrize(("rows", "columns"), [(1, 2100), (7, 5), (37, 170)])
def test_every_step_of_an_epilogue(rows, columns, implementation):
    """All numbers are small integers, so that no step rounds."""
    rng = np.random.default_rng(0)
    a_values, a = random_operand(rng, (rows, 40), BINARY)
    b_values, b = random_operand(rng, (40, columns), BINARY, axis=-2)
    residual, v = rng.integers(-9, 9, (rows, columns)), rng.integers(-3, 4, (8, columns))
    x = ((a_values @ b_values + v[0]) * v[1]) * v[2] + v[3]
    x = np.minimum(np.maximum(x, v[4] - 20), v[5] + 20)
    x = (np.where(x >= 0, x, x * v[6]) + residual) * v[7] + residual
    v[4] -= 20
    v[5] += 20
    thresholds, flips = rng.integers(-20, 20, (8, columns)), rng.integers(0, 2, (8, columns))
    passed = (x >= thresholds[:, None]) != flips[:, None]
    count = passed[1:].sum(0)
    planes = [passed[0], count & 1, count >> 1 & 1, count >> 2]

    stage, code = Epilogue(steps=tuple(Step)[: Step.GELU], codes=(1, 3)), Code(*BINARY)
    vectors = np.concatenate([v, np.stack([thresholds, flips], 1).reshape(-1, columns)])
    operands = {"lhs": a.words, "rhs": b.words, "vectors": vectors, "residual": residual}
    operands |= {name: operands[name].astype("f4") for name in ("vectors", "residual")}
    problem = Matmul(lhs=code, rhs=code, depth=40, stage=stage)
    expected = [x, *(reference.words(plane, 1, "unsigned") for plane in planes)]
    for found, wanted in zip(
        _primitives.bind(problem, implementation, operands), expected, strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def separate_passes(function, x):
    """How often values are binarized or packed outside a product's kernel."""
    equations = list(programs.equations(function, x))
    signs = [e for e in equations if e.primitive.name == "bnn_binarize"]
    names = [e.params.get("name", e.primitive.name) for e in equations]
    others = sum(name.startswith(("pack ", "bnn_round")) for name in names)
    return others + sum(e.params["problem"].planes == 1 for e in signs)


def fused_and_equal(function, x=X):
    fused = bnn.fuse(function)
    assert_equal_but_for_rounding(jax.jit(fused)(x), jax.jit(function)(x))
    return fused


def randomized(model):
    """As if trained: every vector of weights has numbers of its own."""
    rng = np.random.default_rng(0)
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if variable.ndim == 1:
            values = rng.normal(size=variable.shape).astype("f4")
            variable[...] = jnp.asarray(100 * np.exp(values) if path[-1] == "var" else values)
    return model


class Blocks(nnx.Module):
    """Three layers, each of which becomes `block(self, layer's result, its input)`."""

    def __init__(self, block, quantizer=quant.SteSign, **options):
        self.stem = Conv(5, 40, (3, 3), **OPTIONS, **options)
        self.convs = nnx.List(
            Conv(40, 40, (3, 3), input_quantizer=quantizer(), **OPTIONS, **options)
            for _ in range(3)
        )
        self.norm, self.other_norm = batch_norm(40, 20.0), batch_norm(40, 0.5)
        self.activation, self.block = randomized(RPReLU(40)), block

    def __call__(self, x):
        x = self.other_norm(self.stem(x))
        for conv in self.convs:
            x = self.block(self, conv(x), x)
        return x


RESIDUALS = {
    "QuickNet": lambda net, y, x: x + net.norm(nnx.relu(y)),
    "Bi-Real": lambda net, y, x: net.norm(y) + x,
    "ReActNet": lambda net, y, x: net.activation(net.norm(y) + x),
    "hard tanh": lambda net, y, x: jnp.clip(net.norm(y) + x, -1, 1),
    "leaky, divided and scaled": lambda net, y, x: x + -nnx.leaky_relu(y / 7 + 1) * 0.3,
    "two norms": lambda net, y, x: net.other_norm(net.norm(y)) + x,
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_a_residual_block_is_one_kernel(name):
    fused = fused_and_equal(bnn.freeze(Blocks(RESIDUALS[name])))
    assert separate_passes(fused, X) == 1
    assert not {"add", "mul", "max"} & set(programs.primitives(fused, X))


BESIDE_AN_EPILOGUE = {
    "a product that is added and binarized": lambda net, y, x: net.convs[0](y := y * 0.1) + y,
    "a residual behind a reshape": lambda net, y, x: (y / 7).reshape(-1) + x.reshape(-1),
    "a scale per row": lambda net, y, x: y * 0.3 * np.float32([0.1, 0.7, 3, 9]).reshape(4, 1, 1, 1),
    "a slope and a residual": lambda net, y, x: x + nnx.leaky_relu(y / 7),
    "a squared residual": lambda net, y, x: net.norm(y) + x**2,
    "a residual that is scaled and moved": lambda net, y, x: net.norm(y) + -(0.3 * x)[::-1],
}


@pytest.mark.parametrize("name", BESIDE_AN_EPILOGUE)
def test_an_epilogue_is_kept_whatever_lies_beside_it(name):
    net = bnn.freeze(Blocks(None))
    x = np.random.default_rng(0).standard_normal((4, 5, 5, 40), np.float32)
    fused = fused_and_equal(lambda x: BESIDE_AN_EPILOGUE[name](net, net.convs[1](x), x), x)
    stage = programs.products(fused, x)[0].stage
    assert isinstance(stage, Epilogue)
    assert (Step.ADD_RESIDUAL in stage.steps or Step.MULTIPLY_ADD_RESIDUAL in stage.steps) == (
        "residual" in name
    )


def test_constants_are_merged_and_multiply_adds_fused():
    conv = bnn.freeze(Conv(5, 5, (3, 3), use_bias=False, rngs=nnx.Rngs(0)))
    fused = fused_and_equal(lambda x: ((conv(x) * 3 / 7 + 1 - 5) * 1 + 0) * 0.3 + x)
    steps = programs.products(fused, X)[0].stage.steps
    assert steps == (Step.MULTIPLY_ADD, Step.MULTIPLY_ADD_RESIDUAL)


@pytest.mark.parametrize(
    ("scaling", "moved"),
    [(lambda x: 2 * x - 1, (2, -1)), (lambda x: 0.25 + x, (1, 0.25)), (lambda x: 1 - x, (1, 0))],
)
def test_a_scaling_of_the_input_moves_into_its_rounding(scaling, moved):
    conv = bnn.freeze(Conv(5, 5, (3, 3), input_quantizer=quant.DoReFa(2), rngs=nnx.Rngs(0)))
    equations = programs.equations(fused_and_equal(lambda x: conv(scaling(x))), X)
    (rounding,) = (e.params["problem"] for e in equations if e.primitive.name == "bnn_round")
    assert (rounding.gain, rounding.bias) == moved


def test_the_comparison_notices_one_wrong_sign():
    frozen = bnn.freeze(Blocks(RESIDUALS["Bi-Real"]))
    other = X.copy()
    other[0, 0, 0, 0] *= -1
    with pytest.raises(AssertionError):
        assert_equal_but_for_rounding(*map(jax.jit(frozen), (X, other)))


@pytest.mark.parametrize(
    "quantizer",
    [lambda: randomized(quant.RSign(40)), lambda: quant.DoReFa(2), lambda: quant.SteTern(0.7)],
    ids=["shifted signs", "two bits", "ternary"],
)
def test_an_epilogue_packs_other_codes(quantizer):
    fused = fused_and_equal(bnn.freeze(Blocks(RESIDUALS["Bi-Real"], quantizer)))
    assert separate_passes(fused, X) == 1


@pytest.mark.parametrize("options", [{"implementation": "xla"}, {"dtype": jnp.bfloat16}], ids=str)
def test_without_an_epilogue_a_block_runs_as_written(options):
    fused = fused_and_equal(bnn.freeze(Blocks(RESIDUALS["Bi-Real"], **options)))
    assert separate_passes(fused, X) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["QuickNetSmall", "BiRealNet", "ReActNet"])
def test_a_whole_network(kind):
    model = nnx.eval_shape(lambda: getattr(bnn.models, kind)(None, 5, rngs=nnx.Rngs(0)))
    model.blocks = nnx.List(model.blocks[: 2 if kind == "ReActNet" else 6])
    rng = np.random.default_rng(0)
    model = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), model)
    images = rng.normal(size=(2, 24, 24, 5)).astype(np.float32)
    frozen = bnn.freeze(randomized(model))
    fused = fused_and_equal(frozen, images)
    assert separate_passes(fused, images) == (kind == "BiRealNet")  # after the pool in its stem
    fused_and_equal(lambda x: frozen(x).mean((1, 2)), images)


def lsq(bits, signed):
    quantizer = quant.Lsq(bits, signed)
    quantizer.step[...] = jnp.float32(0.3)
    return quantizer


SEVERAL_BITS = {
    "DoReFa": (normed, quant.DoReFa(2), {}),
    "ternary, in bfloat16": (normed, quant.SteTern(0.5), {"dtype": jnp.bfloat16}),
    "signed steps": (lambda net, y: net.norm(nnx.relu(y)), lsq(4, True), {}),
    "float sums": (normed, lsq(3, False), {"input_quantizer": None}),
    "pooled": (lambda net, y: net.other_norm(pool(net.norm(pool(y)), "SAME")), lsq(3, True), {}),
    "pooled by reshape, and flat": (
        lambda net, y: flatten(net.norm(y.reshape(4, 3, 2, 3, 2, -1).max((2, 4)))),
        quant.DoReFa(2),
        {"features": 360},
    ),
}


@pytest.mark.parametrize("name", SEVERAL_BITS)
def test_activations_of_several_bits_get_thresholds(name):
    between, head, options = SEVERAL_BITS[name]
    fused = fused_and_equal(bnn.freeze(Net(between, head=head, **options)))
    stage = programs.products(fused, X)[0].stage
    assert (stage.steps, stage.writes_values, len(stage.codes)) == ((), False, 1)


def test_nans_pass_calibrated_layers_whose_activations_stay_packed():
    class Residual(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List(nnx.Conv(8, 8, (2, 2), rngs=rngs) for _ in range(3))

        def __call__(self, x, pool=pool):
            x = nnx.relu(self.convs[1](pool(nnx.relu(self.convs[0](x)))))
            return x + self.convs[2](x)

    x = np.random.default_rng(0).random((4, 4, 16, 16, 8), np.float32)
    model = bnn.convert(Residual(nnx.Rngs(0)), input_quantizer=quant.Uniform(3))
    frozen = bnn.freeze(bnn.calibrate(model, list(x)))
    x[1, 2, 9, 9, 3] = np.nan

    def reference(x):  # the max-pool of jax 0.10 drops NaNs
        def by_maxima(x):
            x = jnp.maximum(x[..., ::2, :], x[..., 1::2, :])
            return jnp.maximum(x[..., ::2, :, :], x[..., 1::2, :, :])

        return frozen(x, by_maxima)

    cases = [(frozen, reference, x[1]), (reference, reference, x)]
    for function, wanted, images in [*cases, (*[jax.vmap(reference, 1)] * 2, x)]:
        expected = jax.jit(wanted)(images)
        assert 0 < np.isnan(expected).mean() < 1 / 16
        np.testing.assert_allclose(bnn.fuse(function)(images), expected, atol=1e-5)
    assert separate_passes(bnn.fuse(frozen), x[1]) == 1  # the first layer's


def test_a_calibrated_input_gets_thresholds():
    model = Net(normed, head=quant.Uniform(4, calibration="minmax"))
    model.norm.bias[...] = jnp.linspace(-500, 900, 40)  # so one range suits every row
    model = bnn.calibrate(model, [X])
    assert separate_passes(fused_and_equal(bnn.freeze(model)), X) == 1


def test_two_signs_of_one_value_come_from_one_kernel():
    net = bnn.freeze(Net(normed))

    def branches(x):
        y = net.norm(net.conv(x))
        return net.head(y - 0.5), net.head(pool(net.other_norm(y)))

    first, *rest = programs.products(fused_and_equal(branches), X)
    assert (first.stage.codes, first.stage.writes_values, len(rest)) == ((1, 1), False, 2)


def test_two_products_that_are_added():
    net, other = bnn.freeze(Net(normed)), bnn.freeze(Conv(5, 40, (1, 1), **OPTIONS))
    fused = fused_and_equal(lambda x: net.head(net.norm(net.conv(x)) + net.other_norm(other(x))))
    assert separate_passes(fused, X) == 1


class Dense(nnx.Module):
    """Each layer reads all the earlier ones' results, through a norm of its own."""

    def __init__(self, growth, quantizer):
        widths = [growth * i for i in (1, 2, 3)]
        self.stem = Conv(5, growth, (3, 3), **OPTIONS)
        self.norms = nnx.List(batch_norm(width, 9.0) for width in widths)
        options = {"input_quantizer": quantizer, **OPTIONS}
        self.convs = nnx.List(Conv(width, growth, (3, 3), **options) for width in widths)

    def __call__(self, x):
        x = self.stem(x)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            y = conv(norm(x))
            x = jnp.concatenate([x, y], -1)
        return y


@pytest.mark.parametrize(("growth", "quantizer"), [(32, quant.SteSign()), (23, quant.DoReFa(2))])
def test_concatenated_channels_are_joined_as_bits(growth, quantizer):
    fused = fused_and_equal(bnn.freeze(Dense(growth, quantizer)))
    assert separate_passes(fused, X) == 1
    assert not any(getattr(p.stage, "writes_values", 0) for p in programs.products(fused, X))


def test_epilogues_under_vmap_and_on_a_mesh():
    frozen = bnn.freeze(Blocks(RESIDUALS["QuickNet"]))
    fused, expected = bnn.fuse(frozen), np.asarray(jax.jit(frozen)(X))
    assert_equal_but_for_rounding(jax.vmap(fused)(X), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x = jax.device_put(X, jax.P("data"))
        assert separate_passes(fused, x) == 1
        assert_equal_but_for_rounding(jax.jit(fused)(x), expected)


def boundaries(model):
    _, table, verdict = bnn.summary(model, X).split("\n\n")
    notes = [re.split(r"\s{2,}", line)[1] for line in table.splitlines()[1:]]
    assert verdict.startswith("All") == all(note.startswith("packed") for note in notes[1:])
    return notes


def test_summary_tells_what_fuse_does():
    first = "not packed: they come from the model's input"
    assert boundaries(Blocks(RESIDUALS["ReActNet"])) == [first, *["packed by an epilogue"] * 3]
    assert boundaries(Dense(23, quant.DoReFa(2))) == [first, *["packed by thresholds"] * 3]
    assert (
        "back end without one" in boundaries(Blocks(RESIDUALS["Bi-Real"], implementation="xla"))[1]
    )
    assert "not float32" in boundaries(Blocks(RESIDUALS["Bi-Real"], dtype=jnp.bfloat16))[1]
    assert boundaries(Blocks(lambda net, y, x: y + 0.3 * x))[2] == "packed by an epilogue"
    assert "a residual" in boundaries(Blocks(lambda net, y, x: y - x))[2]
    for between, expected in (
        (lambda net, y: pool(net.norm(y)), "packed by thresholds"),
        (lambda net, y: jnp.tanh(y), "packed by thresholds, unless a channel rises and falls"),
        (lambda net, y: nnx.avg_pool(y, (2, 2)), "not packed: they come from an average pool"),
    ):
        assert boundaries(Net(between)) == [first, expected]

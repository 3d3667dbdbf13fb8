"""`calibrate`: less error on data that it has not seen, kept through `freeze` and `save`."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from float_models import TOKENS, LinenStack, LinenZoo, Stack, Zoo, error, normal, run

import bnnjax as bnn
from bnnjax.deploy.calibrate import _rounding, _statistics
from bnnjax.quant import Lsq, SteSign, Uniform


def correlated(*shape, seed=0):
    """Features of unequal sizes that follow a few causes, as in a trained network."""
    causes = normal(*shape[:-1], 4, seed=seed) @ normal(4, shape[-1])
    return (causes + 0.2 * normal(*shape, seed=seed)) * np.exp(normal(shape[-1]) / 2)


def calibrate(*arguments, **options):
    return bnn.calibrate(*arguments, progress=False, **options)


@pytest.mark.parametrize(
    ("make", "shape", "quantizer"),
    [
        (lambda r: nnx.Linear(100, 20, rngs=r), (500, 100), Uniform(3, 32, "minmax")),
        (lambda r: nnx.Linear(100, 20, rngs=r), (500, 100), Uniform(4, 32, "minmax", "float16")),
        (lambda r: nnx.Linear(100, 20, rngs=r), (500, 100), Uniform(1)),
        (
            lambda r: nnx.Conv(24, 8, (3, 2), 2, kernel_dilation=2, rngs=r),
            (40, 9, 8, 24),
            Uniform(3),
        ),
        (lambda r: nnx.Conv(48, 8, 3, feature_group_count=2, rngs=r), (40, 20, 48), Uniform(3, 16)),
        (lambda r: nnx.ConvTranspose(40, 8, 3, 2, rngs=r), (40, 9, 40), Uniform(3)),
        (lambda r: nnx.Einsum("bed,efd->bef", (2, 5, 40), rngs=r), (300, 2, 40), Uniform(3)),
    ],
)
def test_the_output_changes_much_less(make, shape, quantizer):
    layer = make(nnx.Rngs(0))
    low, unseen = bnn.convert(layer, quantizer), correlated(*shape, seed=1)
    before = jax.tree.map(np.array, nnx.state(low))
    fitted = calibrate(low, np.split(correlated(*shape), 2))
    chex.assert_trees_all_equal(nnx.state(low), before)
    expected, got = run(layer, unseen), run(bnn.freeze(fitted), unseen)
    assert error(got, expected) < 0.5 * error(run(low, unseen), expected)
    assert error(got, run(fitted, unseen)) < 1e-5


def test_the_rounding_is_that_of_gptq():
    """The textbook form: the inverse of the remaining moments corrects the remaining weights."""
    x, weights = correlated(300, 150).astype(float), normal(150, 6)
    moments = x.T @ x / (x * x).sum(0).mean() + 0.1 * np.eye(150)
    left, expected = weights.astype(float), np.empty((150, 6))
    for done, k in enumerate(order := np.argsort(-moments.diagonal())):
        rest = order[done:]
        inverse = np.linalg.inv(moments[np.ix_(rest, rest)])[:, 0]
        expected[k] = np.clip(np.rint(left[k] / 0.7), -4, 3)
        left[rest] -= np.outer(inverse / inverse[0], left[k] - 0.7 * expected[k])
    grid = (np.full((1, 150, 6), value, np.float32) for value in (0.7, 0))
    latent = _rounding._corrected(weights[None], *grid, moments[None], Uniform(3)._code)
    np.testing.assert_array_equal(np.rint(latent[0] / 0.7), expected)


@pytest.mark.parametrize("calibration", [None, "minmax"])
def test_an_input_gets_a_fixed_range_that_clips_outliers(calibration):
    layer = nnx.Linear(8, 8, kernel_init=lambda *_: np.eye(8, dtype="f"), rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).uniform(-0.5, 1, (5000, 8)).astype(np.float32)
    x[0, 0] = 9
    low = bnn.convert(layer, kernel_quantizer=None, input_quantizer=Uniform(4, None, calibration))
    fitted = calibrate(low, [x])
    assert 0.8 < fitted(100 * x).max() < 1.2
    assert error(fitted(x[1:]), x[1:]) < (0.07 if calibration else 0.09)
    slope = jax.grad(lambda x: fitted(x).sum())(np.float32([0, 0.5, -0.4, 0.8, 5, -5, 0, 0]))
    np.testing.assert_array_equal(slope, [1, 1, 1, 1, 0, 0, 1, 1])


def test_an_input_that_is_never_negative_gets_all_the_levels():
    layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    low, x = bnn.convert(layer, input_quantizer=Uniform(3)), np.linspace(0, 1, 200)[:, None]
    fitted = calibrate(low, [x])
    assert len(np.unique(fitted(x))) == 8
    assert len(np.unique(calibrate(fitted, [x - 0.5])(x))) == 4


def test_an_lsq_input_gets_its_first_step():
    low = bnn.convert(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), SteSign(), input_quantizer=Lsq(2))
    with pytest.warns(UserWarning, match="no step yet"):
        bnn.freeze(low)
    step = calibrate(low, [normal(99, 8)]).input_quantizer.step[...]
    np.testing.assert_allclose(step, 2 * abs(normal(99, 8)).mean(), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_file_keeps_what_was_chosen(kind, tmp_path):
    model = Zoo(nnx.Rngs(0))
    if kind == "linen":
        model = LinenZoo(), jax.jit(LinenZoo().init)(jax.random.key(0), TOKENS)
    low = bnn.convert(model, Uniform(3, 16, "minmax"), input_quantizer=Uniform(8, None, "minmax"))
    fitted = calibrate(low, iter([TOKENS, TOKENS[:2]]))
    expected, chosen = run(model, TOKENS), run(fitted, TOKENS)
    assert error(chosen, expected) < 0.8 * error(run(low, TOKENS), expected)
    bnn.save(bnn.freeze(*fitted) if kind == "linen" else bnn.freeze(fitted), tmp_path / "zoo")
    for like in (low, fitted):
        assert error(run(bnn.load(tmp_path / "zoo", like), TOKENS), chosen) < 1e-5


def test_each_layer_of_a_stack_gets_its_own():
    x = correlated(300, 32)
    for model in (Stack(), (LinenStack(), LinenStack().init(jax.random.key(0), x))):
        low = bnn.convert(model, Uniform(4), input_quantizer=Uniform(8))
        fitted, expected = calibrate(low, [x]), run(model, x)
        assert error(bnn.fuse(fitted)(x), expected) < 0.6 * error(run(low, x), expected)
    scales = calibrate(bnn.convert(Stack(), input_quantizer=Uniform(8)), [x]).layers.input_scale
    assert 1.5 * scales[0] < scales[1] < scales[2] / 1.5


def test_tied_layers_share_one_grid():
    first, second = (nnx.Linear(32, 32, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.kernel = first.kernel
    fitted = calibrate(bnn.convert(nnx.Sequential(first, second), Uniform(4)), [normal(99, 32)])
    assert fitted.layers[0].kernel is fitted.layers[1].kernel
    leaves = jax.tree.leaves(nnx.state(bnn.freeze(fitted)))
    assert sum(leaf.dtype == np.uint32 for leaf in leaves) == 1


def test_weights_that_a_float_layer_shares_do_not_move():
    first, second = (nnx.Linear(32, 32, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.kernel = first.kernel
    low = bnn.convert(nnx.Sequential(first, second), Uniform(2), where=lambda path, _: path[1])
    fitted = calibrate(low, [correlated(99, 32)])
    np.testing.assert_array_equal(fitted.layers[0].kernel[...], first.kernel[...])
    with pytest.warns(UserWarning, match="calibrate last"):
        bnn.convert(fitted)


def test_a_small_budget_takes_more_passes_to_the_same_result(monkeypatch):
    rngs, batches, held = nnx.Rngs(0), [correlated(50, 32), correlated(60, 32)], []
    low = bnn.convert(
        nnx.Sequential(*(nnx.Linear(32, 32, rngs=rngs) for _ in range(3))), Uniform(4)
    )
    at_once, next_pass = calibrate(low, batches), _statistics.Gatherer.next_pass

    def counted(*arguments):
        held.append(len(gathered := next_pass(*arguments)))
        return gathered

    monkeypatch.setattr(_statistics, "BUDGET_BYTES", 1)
    monkeypatch.setattr(_statistics.Gatherer, "next_pass", counted)
    chex.assert_trees_all_equal(nnx.state(calibrate(low, batches)), nnx.state(at_once))
    assert held == [1, 1, 1, 0]


def test_a_cached_trace_reports_to_a_later_calibration():
    class Jitted(nnx.Sequential):
        @nnx.jit
        def __call__(self, x):
            return self.layers[0](x)

    low = bnn.convert(Jitted(nnx.Linear(8, 2, rngs=nnx.Rngs(0))), input_quantizer=Uniform(8))
    small, large = (calibrate(low, [size * normal(99, 8)]).layers[0].input_scale for size in (1, 8))
    assert large[...] == 8 * small[...]


@pytest.mark.parametrize("spec", [jax.P(None, "model"), jax.P("model", None)], ids=str)
def test_on_an_explicit_mesh(spec):
    layer, x = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0)), correlated(40, 64)
    expected = run(calibrate(bnn.convert(layer, Uniform(4, 16, "minmax")), [x]), x)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        layer.kernel.set_value(jax.device_put(layer.kernel[...], spec))
        fitted = calibrate(bnn.convert(layer, Uniform(4, 16, "minmax")), [x])
        assert fitted.kernel[...].sharding.spec == spec
        for model in (fitted, bnn.freeze(fitted)):
            assert error(np.asarray(run(model, x)), np.asarray(expected)) < 1e-5


def test_a_long_sum_is_cut_into_stretches(monkeypatch):
    monkeypatch.setattr(_statistics, "LONGEST_STRETCH", 40)
    layer, x = nnx.Linear(100, 20, rngs=nnx.Rngs(0)), correlated(500, 100)
    low = bnn.convert(layer, Uniform(3))
    assert error(calibrate(low, [x])(x), layer(x)) < 0.5 * error(low(x), layer(x))


def test_zeros_are_no_trouble():
    layer = nnx.Linear(40, 3, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    low = bnn.convert(layer, Uniform(4, 16, "minmax"), input_quantizer=Uniform(8))
    fitted = calibrate(low, [np.zeros((2, 40))])
    assert not bnn.freeze(fitted)(normal(2, 40)).any()
    assert not any(name.endswith("scale") for name in vars(fitted) if name.startswith("input"))


def test_it_shows_progress_and_names_layers_that_it_never_saw(capsys):
    class Half(nnx.Sequential):
        def __call__(self, x):
            return self.layers[0](x)

    model = Half(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)))
    with pytest.warns(UserWarning, match=r"never reached layers\.1"):
        bnn.calibrate(bnn.convert(model), [normal(3, 4)])
    assert "Calibrating" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batches", "kind", "message"),
    [
        ([], ValueError, "must hold some data"),
        ([np.zeros((0, 4))], ValueError, "must hold some data"),
        ([normal(2, 4), [[0, 1, np.nan, 2]]], ValueError, "Batch 1 holds NaN"),
        ([np.full((2, 4), 1e38)], ValueError, "overflow|infinity"),
        (normal(2, 4), TypeError, r"pass \[batch\]"),
        (None, TypeError, "iterable"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_batches(batches, kind, message):
    with pytest.raises(kind, match=message):
        calibrate(bnn.convert(nnx.Linear(4, 2, rngs=nnx.Rngs(0))), batches)


def test_a_model_with_nothing_to_calibrate():
    layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    for model in (layer, bnn.freeze(bnn.convert(layer))):
        with pytest.raises(ValueError, match="no layer to calibrate"):
            calibrate(model, [normal(2, 4)])

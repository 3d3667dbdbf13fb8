"""`calibrate`: less error on data that it has not seen, kept through `freeze` and `save`."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import programs
import pytest
from flax import linen as nn
from flax import nnx, serialization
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
@pytest.mark.slow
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


def identity(features, **quantizers):
    layer = nnx.Linear(
        features, features, kernel_init=lambda *_: jnp.eye(features), rngs=nnx.Rngs(0)
    )
    return bnn.convert(layer, kernel_quantizer=None, **quantizers)


def uniform(low, high, *shape):
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize("calibration", [None, "minmax"])
def test_rows_of_one_size_get_a_fixed_range(calibration):
    low, x = identity(64, input_quantizer=Uniform(4, None, calibration)), uniform(-0.5, 1, 2000, 64)
    fitted = calibrate(low, [x])
    assert 0.8 < fitted(100 * x).max() < 1.2
    assert error(fitted(x), x) < 1.1 * error(low(x), x)
    slope = jax.grad(lambda x: fitted(x).sum())(np.resize(np.float32([0, 0.5, -0.4, 5, -5]), 64))
    np.testing.assert_array_equal(slope[:5], [1, 1, 1, 0, 0])


def test_an_input_that_is_never_negative_gets_all_the_levels():
    x = uniform(0, 1, 200, 64)
    fitted = calibrate(identity(64, input_quantizer=Uniform(3)), [x])
    assert len(np.unique(fitted(x))) == 8
    assert len(np.unique(calibrate(fitted, [x - 0.5])(x))) == 4


def with_outlier(x):
    x[0, 0] = 2000
    return x


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "x",
    [
        with_outlier(normal(3000, 64)),
        with_outlier(abs(normal(3000, 64))),
        uniform(-1, 1, 3000, 64) * np.where(np.arange(3000) == 1234, 0.01, 1)[:, None],
        normal(3000, 64) * np.exp(normal(3000, 1)),
        abs(normal(3000, 64)),
        1e-40 * normal(50, 64),
    ],
    ids=["outlier", "unsigned outlier", "a small row", "many sizes", "halves", "denormal"],
)
def test_no_row_gets_clearly_worse(x, bits):
    low = identity(64, input_quantizer=Uniform(bits))
    before, after = (np.linalg.norm(run(m, x) - x, axis=1) for m in (low, calibrate(low, [x])))
    assert (after <= 2.2 * before).all()
    assert np.linalg.norm(after) <= 1.3 * np.linalg.norm(before)


@pytest.mark.parametrize("size", [1e-7, 1e-25])
@pytest.mark.parametrize(
    "quantizer",
    [Uniform(4, 32, None, "float16"), Uniform(8, 32, "minmax", "float16"), Uniform(4)],
    ids=str,
)
def test_no_channel_gets_worse(quantizer, size):
    layer, x = nnx.Linear(64, 4, use_bias=False, rngs=nnx.Rngs(0)), correlated(300, 64)
    layer.kernel[:, 0] = size * normal(64)
    low, expected = bnn.convert(layer, quantizer), np.float64(layer(x))
    models = low, bnn.freeze(calibrate(low, [x]))
    before, after = (np.linalg.norm(run(model, x) - expected, axis=0) for model in models)
    assert (after <= 1.1 * before).all()


def test_outliers_get_blocks_and_each_layer_shows_its_error(tmp_path):
    rngs, x = nnx.Rngs(0), normal(300, 512)
    model = nnx.Sequential(nnx.Linear(512, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs))
    x[:, 3], model.layers[0].kernel[3] = 100, 0
    low = bnn.convert(bnn.convert(model, bits=8), Uniform(3), where=lambda path, _: path[1])
    fitted = calibrate(low, [x])
    assert [own.input_quantizer.in_blocks.ndim for own in fitted.layers] == [2, 0]
    first, expected = fitted.layers[0], model.layers[0](x)
    assert error(first(x), expected) < 0.5 * error(low.layers[0](x), expected)
    errors = [
        error(a(y), b(y))
        for a, b, y in zip(fitted.layers, model.layers, (x, expected), strict=True)
    ]
    rows = bnn.summary(fitted, x).splitlines()[1:3]
    shown = [float(re.search(r"([.\d]+)%", row)[1]) / 100 for row in rows]
    np.testing.assert_allclose(shown, errors, rtol=0.15)
    bnn.save(bnn.freeze(fitted), tmp_path / "model")
    predict = bnn.fuse(bnn.load(tmp_path / "model", low))
    assert [problem.input_block for problem in programs.prepared(predict, x)] == [64, None]
    assert error(predict(x), fitted(x)) < 1e-3


def test_a_fixed_range_does_not_hide_a_nan():
    layer, x = nnx.Linear(64, 4, rngs=nnx.Rngs(0)), uniform(0, 1, 200, 64)
    fitted = calibrate(bnn.convert(layer, input_quantizer=Uniform(8)), [x])
    assert fitted.input_quantizer.unsigned_scale.shape == (1, 1)
    x[1, 5] = np.nan
    for model in (fitted, bnn.freeze(fitted), bnn.fuse(fitted)):
        np.testing.assert_array_equal(np.isnan(model(x)), np.isnan(layer(x)))


def both_kinds():
    """Converted and calibrated, for NNX and for linen; and their input."""
    x, quantizers = (
        uniform(0, 1, 99, 32),
        {"kernel_quantizer": Uniform(3), "input_quantizer": Uniform(8)},
    )
    module = nn.Sequential([nn.Dense(8)])
    for model in (nnx.Linear(32, 8, rngs=nnx.Rngs(0)), (module, module.init(jax.random.key(0), x))):
        low = bnn.convert(model, **quantizers)
        yield low, calibrate(low, [x]), x


def test_a_checkpoint_keeps_the_calibration(tmp_path):
    def state(model):
        return model[1] if isinstance(model, tuple) else nnx.to_pure_dict(nnx.state(model))

    def with_state(model, state):
        if isinstance(model, tuple):
            return model[0], state
        nnx.update(model := nnx.clone(model), state)
        return model

    for index, (low, fitted, x) in enumerate(both_kinds()):
        assert jax.tree.structure(state(low)) == jax.tree.structure(state(fitted))
        for stage, (target, saved) in enumerate([(low, fitted), map(bnn.freeze, (low, fitted))]):
            restored = serialization.from_bytes(state(target), serialization.to_bytes(state(saved)))
            np.testing.assert_array_equal(run(with_state(target, restored), x), run(saved, x))
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(path := tmp_path / f"{index}{stage}", state(saved))
                checkpointer.wait_until_finished()
                with pytest.raises(ValueError, match="shape"):
                    checkpointer.restore(path, state(target))
                restored = bnn.restore(checkpointer.restore(path), like=low)
            np.testing.assert_array_equal(run(restored, x), run(saved, x))


def test_an_optimizer_does_not_decay_the_calibration():
    (_, model, x), ((_, blank), (module, variables), _) = both_kinds()
    adamw = optax.adamw(0.1, weight_decay=1)
    before = jax.tree.map(np.array, nnx.state(model, nnx.Not(nnx.Param)))
    nnx.Optimizer(model, adamw, wrt=nnx.Param).update(model, nnx.grad(lambda m: m(x).sum())(model))
    chex.assert_trees_all_equal(nnx.state(model, nnx.Not(nnx.Param)), before)

    params = variables["params"]
    zeros = jax.tree.map(jnp.zeros_like, params)
    decayed = optax.apply_updates(params, adamw.update(zeros, adamw.init(params), params)[0])
    decayed["layers_0"] |= {name: params["layers_0"][name] for name in ("kernel", "bias")}
    expected = module.apply(variables, x)
    np.testing.assert_array_equal(module.apply(variables | {"params": decayed}, x), expected)
    for incomplete in ({"params": params}, blank | {"params": params}):
        with pytest.raises(ValueError, match="collection 'quantizers'"):
            module.apply(incomplete, x)
    np.testing.assert_array_equal(
        module.apply({"params": blank["params"]}, x), module.apply(blank, x)
    )


def test_a_generator_may_refill_one_buffer():
    low, batches = (
        bnn.convert(nnx.Linear(32, 8, rngs=nnx.Rngs(0)), Uniform(4)),
        correlated(3, 50, 32),
    )

    def refilled():
        buffer = np.empty((50, 32), np.float32)
        for batch in batches:
            buffer[:] = batch
            yield buffer

    chex.assert_trees_all_equal(calibrate(low, refilled()), calibrate(low, list(batches)))


class Masked(nnx.Module):
    def __init__(self, traces):
        self.dense, self.note = (
            nnx.Linear(32, 8, rngs=nnx.Rngs(0)),
            lambda x: traces.append(x.shape),
        )

    def __call__(self, x, mask, doubled=False):
        self.note(x)
        pooled = (x * mask[..., None]).sum(1, keepdims=True) / mask.sum(1)[:, None, None]
        return self.dense((x + pooled) * (2 if doubled else 1))


def test_a_tuple_is_several_arguments_and_many_lengths_compile_few_times():
    model, x = Masked(traces := []), correlated(2, 70, 32)
    batches = [(x[:, :length], np.ones((2, length), bool), True) for length in range(12, 62)]
    low = bnn.convert(model, Uniform(3))
    fitted = calibrate(low, batches)
    assert len(traces) == 2
    assert error(fitted(*batches[-1]), model(*batches[-1])) < 0.5 * error(
        low(*batches[-1]), model(*batches[-1])
    )


def test_ranges_suit_whole_batches_though_windows_are_cut_from_them():
    model = nnx.Sequential(lambda x: x.sum(1), nnx.Linear(64, 8, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    batches = [rng.random((64, length, 64), np.float32) for length in (20, 28, 36, 44, 56)]
    low = bnn.convert(model, input_quantizer=Uniform(8))
    fitted = calibrate(low, batches)
    for x in batches:
        assert error(fitted(x), model(x)) < 2 * error(low(x), model(x))


def test_windows_that_are_all_padding_give_way_to_whole_batches():
    model, x = Masked([]), correlated(1, 9, 32)
    batches = [(x[:, :length], np.arange(length)[None] < 1) for length in range(4, 9)]
    assert calibrate(bnn.convert(model, Uniform(3)), batches).dense.kernel_quantizer.scale.ndim == 2


def test_an_lsq_input_gets_its_first_step():
    low = bnn.convert(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), SteSign(), input_quantizer=Lsq(2))
    with pytest.raises(ValueError, match="has seen no data"):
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


@pytest.mark.slow
def test_each_layer_of_a_stack_gets_its_own():
    x = correlated(300, 32)
    for model in (Stack(), (LinenStack(), LinenStack().init(jax.random.key(0), x))):
        low = bnn.convert(model, Uniform(4), input_quantizer=Uniform(8))
        fitted, expected = calibrate(low, [x]), run(model, x)
        assert error(bnn.fuse(fitted)(x), expected) < 0.6 * error(run(low, x), expected)
    low = bnn.convert(Stack(), input_quantizer=Uniform(8, calibration="minmax"))
    scales = calibrate(low, [np.repeat(normal(1, 32), 300, 0)]).layers.input_quantizer.scale[
        :, 0, 0
    ]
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
    with pytest.raises(ValueError, match="calibrate last"):
        bnn.convert(fitted, Uniform(8))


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
    fitted = (calibrate(low, [size * uniform(0, 1, 99, 8)]) for size in (1, 8))
    small, large = (model.layers[0].input_quantizer.unsigned_scale for model in fitted)
    assert large[...] == 8 * small[...] > 0


@pytest.mark.parametrize("spec", [jax.P(None, "model"), jax.P("model", None)], ids=str)
@pytest.mark.slow
def test_on_an_explicit_mesh(spec):
    layer, x = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0)), correlated(40, 64)
    expected = run(calibrate(bnn.convert(layer, Uniform(4, 16, "minmax")), [x]), x)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        layer.kernel.set_value(jax.device_put(layer.kernel[...], spec))
        fitted = calibrate(bnn.convert(layer, Uniform(4, 16, "minmax")), [x])
        assert fitted.kernel[...].sharding.spec == spec
        for model in (fitted, bnn.freeze(fitted)):
            assert error(np.asarray(run(model, x)), np.asarray(expected)) < 1e-5


def test_a_long_sum_is_cut_into_segments(monkeypatch):
    monkeypatch.setattr(_statistics, "LONGEST_SEGMENT", 40)
    layer, x = nnx.Linear(100, 20, rngs=nnx.Rngs(0)), correlated(500, 100)
    low = bnn.convert(layer, Uniform(3))
    assert error(calibrate(low, [x])(x), layer(x)) < 0.5 * error(low(x), layer(x))


def test_zeros_are_no_trouble():
    layer = nnx.Linear(40, 3, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    low = bnn.convert(layer, Uniform(4, 16, "minmax"), input_quantizer=Uniform(8))
    fitted = calibrate(low, [np.zeros((2, 40))])
    assert not bnn.freeze(fitted)(normal(2, 40)).any()
    assert not fitted.input_quantizer.scale.shape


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

"""`convert`: a float model's copy that trains, freezes, saves, loads and fuses like any other."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import programs
import pytest
from flax import linen as nn
from flax import nnx, traverse_util
from float_models import TOKENS, LinenStack, LinenZoo, Stack, Zoo, error, normal, run

import bnnjax as bnn
from bnnjax import layers
from bnnjax.layers._nnx import QuantizedLayer
from bnnjax.quant import Lsq, RSign, Uniform

FOUR_BITS = Uniform(4, 16, "minmax")


@pytest.fixture(scope="module")
def zoo():
    return Zoo(nnx.Rngs(0))


@pytest.fixture(scope="module")
def linen_zoo():
    return LinenZoo(), jax.jit(LinenZoo().init)(jax.random.key(0), TOKENS)


def quantized(model):
    found = nnx.iter_modules(model)
    return {path: layer for path, layer in found if isinstance(layer, QuantizedLayer)}


def test_every_layer_becomes_ours_with_the_same_weights(zoo):
    low = bnn.convert(zoo, kernel_quantizer=None)
    assert len(quantized(low)) == 9
    assert not quantized(zoo)
    chex.assert_trees_all_equal(nnx.state(low), nnx.state(zoo))
    assert error(run(low), run(zoo)) < 1e-5
    assert 1e-4 < error(run(bnn.convert(zoo)), run(zoo)) < 0.03


@pytest.mark.slow
def test_the_result_trains_freezes_saves_loads_and_fuses(zoo, tmp_path):
    def convert(model):
        return bnn.convert(model, kernel_quantizer=FOUR_BITS, input_quantizer=Uniform(8))

    low, before = convert(zoo), jax.tree.map(np.array, nnx.state(zoo))
    optimizer = nnx.Optimizer(low, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit(donate_argnums=0)
    def step(low, optimizer):
        loss, gradients = nnx.value_and_grad(lambda low: (low(TOKENS) ** 2).mean())(low)
        optimizer.update(low, gradients)
        return loss

    assert step(low, optimizer) > step(low, optimizer)
    chex.assert_trees_all_equal(nnx.state(zoo), before)
    assert sum(jax.tree.leaves(bnn.optim.quantized_kernels(low, which="quantized"))) == 9
    bnn.save(bnn.freeze(low), tmp_path / "zoo")
    loaded = bnn.load(tmp_path / "zoo", nnx.eval_shape(lambda: convert(Zoo(nnx.Rngs(1)))))
    np.testing.assert_array_equal(run(loaded), run(bnn.freeze(low)))
    # Entries of a 4-bit table are ties for an 8-bit input, which any other program may break
    # another way. So the trainable model is compared with float inputs.
    weights_only = bnn.convert(low, FOUR_BITS, input_quantizer=None)
    assert error(bnn.fuse(weights_only)(TOKENS), run(weights_only)) < 1e-5
    packed = {(p.lhs_code.bits, p.rhs.bits) for p in programs.products(loaded, TOKENS)}
    assert packed == {(8, 4)}
    assert programs.primitives(loaded, TOKENS).count("dot_general") == 2  # attention's own


def test_where_picks_layers_and_converting_again_mixes_precisions(zoo):
    low = bnn.convert(zoo, Uniform(8), where=lambda path, _: path[0] in ("attention", "blocks"))
    low = bnn.convert(low, Uniform(2), where=lambda _, layer: isinstance(layer, layers.Linear))
    bits = {path: layer.kernel_quantizer.bits for path, layer in quantized(low).items()}
    projections = {("attention", name): 8 for name in ("query", "key", "value", "out")}
    assert bits == projections | {("blocks", 0): 2}


def test_what_is_not_named_stays():
    layer, module = (
        layers.Linear(4, 2, input_quantizer=RSign(4), rngs=nnx.Rngs(0)),
        layers.linen.Dense(2, input_quantizer=RSign()),
    )
    layer.input_quantizer.shift[...] = shift = normal(4)
    again = bnn.convert(layer, kernel_quantizer=Uniform(4))
    np.testing.assert_array_equal(again.input_quantizer.shift[...], shift)
    assert bnn.convert(again, input_quantizer=None).kernel_quantizer == Uniform(4)
    params = module.init(jax.random.key(0), shift)["params"]
    params |= {"input_shift": shift, "kernel": layer.kernel[...]}
    low = bnn.convert(module, {"params": params}, kernel_quantizer=Uniform(4))
    assert error(run(low, normal(5, 4)), run(again, normal(5, 4))) < 1e-6


def test_each_layer_gets_its_own_quantizer_with_state():
    rngs, given = nnx.Rngs(0), {"kernel_quantizer": Lsq(2), "input_quantizer": RSign()}
    model = nnx.Sequential(nnx.Linear(4, 9, rngs=rngs), nnx.Linear(9, 2, rngs=rngs))
    low = bnn.convert(model, **given)
    assert [layer.input_quantizer.shift.shape for layer in low.layers] == [(4,), (9,)]
    for layer in low.layers:
        step = layer.kernel_quantizer.step[...]
        np.testing.assert_allclose(step, 2 * abs(layer.kernel[...]).mean(), rtol=1e-6)
    assert given["kernel_quantizer"].step[...] == 0


def test_tied_weights_and_shared_layers_stay_so(tmp_path):
    def build():
        first, second = (nnx.Linear(64, 64, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        second.kernel = first.kernel
        return bnn.convert(nnx.Sequential(first, second, first), FOUR_BITS)

    low, x = build(), normal(2, 64)
    assert low.layers[0] is low.layers[2]
    assert low.layers[0].kernel is low.layers[1].kernel
    frozen = bnn.freeze(low)
    assert sum(leaf.dtype == np.uint32 for leaf in jax.tree.leaves(nnx.state(frozen))) == 1
    bnn.save(frozen, tmp_path / "tied")
    assert error(bnn.load(tmp_path / "tied", build())(x), low(x)) < 1e-5


def test_sharding_annotations_stay_and_follow_the_frozen_kernel():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model", None))
    with jax.set_mesh(mesh):
        model = nnx.LinearGeneral(32, (2, 8), kernel_init=init, rngs=nnx.Rngs(0))
        low = bnn.convert(model, FOUR_BITS)
        frozen = bnn.freeze(low)
        assert low.kernel[...].sharding == model.kernel[...].sharding
        assert nnx.get_partition_spec(nnx.state(low)).kernel.get_value() == jax.P(
            None, "model", None
        )
        assert nnx.get_partition_spec(nnx.state(frozen)).kernel.get_value() == jax.P(None, "model")
        assert error(run(frozen, normal(3, 32)), run(low, normal(3, 32))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("example", [None, TOKENS], ids=["from the params", "from a call"])
def test_linen(linen_zoo, example, tmp_path):
    same = bnn.convert(*linen_zoo, kernel_quantizer=None, example=example)
    assert error(run(same), run(linen_zoo)) < 1e-5
    module, variables = low = bnn.convert(linen_zoo, FOUR_BITS, example=example)
    assert isinstance(module, LinenZoo)
    weights = traverse_util.flatten_dict(variables["params"])
    for path, array in traverse_util.flatten_dict(linen_zoo[1]["params"]).items():
        np.testing.assert_array_equal(weights[path], array)
    assert 1e-3 < error(run(low), run(linen_zoo)) < 0.3

    gradients = jax.jit(jax.grad(lambda own: (module.apply(own, TOKENS) ** 2).mean()))(variables)
    assert gradients["params"]["MultiHeadAttention_0"]["out"]["kernel"].all()
    bnn.save(bnn.freeze(*low), tmp_path / "zoo")
    like = jax.eval_shape(module.init, jax.random.key(1), TOKENS)
    predict = bnn.fuse(module, bnn.load(tmp_path / "zoo", like))
    assert error(predict(TOKENS), run(low)) < 1e-5
    assert "dot_general" not in programs.primitives(predict, TOKENS)


def test_linen_mixes_precisions(linen_zoo):
    low = bnn.convert(linen_zoo, Uniform(8), where=lambda _, layer: isinstance(layer, nn.Conv))
    low = bnn.convert(low, Uniform(2), where=lambda path, _: path == ("last",))
    products = programs.products(lambda x: low[0].apply(low[1], x), TOKENS)
    assert [problem.rhs.bits for problem in products] == [8, 2]


class Coder(nn.Module):
    def setup(self):
        self.encoder, self.cell = nn.Dense(8), nn.OptimizedLSTMCell(8)

    @staticmethod
    def doubled(x):
        return 2 * x

    def encode(self, x):
        return self.doubled(self.encoder(x))

    def __call__(self, x):
        return self.cell((x, x), self.encode(x))[1]


def test_linen_is_converted_however_it_is_called():
    x = normal(3, 8)
    variables = Coder().init(jax.random.key(0), x)
    encoder = {"where": lambda path, _: path[0] != "cell", "example": x}
    module, low = bnn.convert(Coder(), variables, kernel_quantizer=Uniform(2), **encoder)
    params = variables["params"]["encoder"]
    expected = 2 * (x @ Uniform(2)(params["kernel"]))
    for own in (low, bnn.freeze((module, low))[1]):
        for method in ("encode", Coder.encode, lambda self, x: 2 * self.encoder(x)):
            assert error(module.apply(own, x, method=method), expected) < 1e-5
        assert error(module.bind(own).encode(x), expected) < 1e-5
        assert error(2 * module.bind(own).encoder(x), expected) < 1e-5
        assert error(nn.apply(lambda m: 2 * m.encoder(x), module)(own), expected) < 1e-5
        layer, layer_variables = module.bind(own).encoder.unbind()
        assert error(2 * layer.apply(layer_variables, x), expected) < 1e-5
    with pytest.raises(ValueError, match=r"layer cell\.\w+: .*go through concatenate"):
        bnn.convert(Coder(), variables, example=x)
    with pytest.raises(ValueError, match=r"layer cell\.\w+: .*go through concatenate"):
        bnn.convert(Coder(), variables)


def test_a_converted_linen_module_stays_converted_inside_another():
    x, layer = normal(3, 8), nn.Sequential([nn.Dense(4)])
    module, low = bnn.convert(layer, layer.init(jax.random.key(0), x), kernel_quantizer=Uniform(2))
    nested = {name: {"layers_0": own} for name, own in low.items()}
    np.testing.assert_array_equal(nn.Sequential([module]).apply(nested, x), module.apply(low, x))


def test_linen_keeps_the_names_of_partitioned_axes():
    init = nn.with_partitioning(nn.initializers.normal(), (None, "heads", None))
    layer, x = nn.DenseGeneral((2, 8), kernel_init=init), normal(3, 32)
    low = bnn.convert(layer, layer.init(jax.random.key(0), x))
    _, frozen = bnn.freeze(*low)
    assert low[1]["params"]["kernel"].names == (None, "heads", None)
    assert frozen["params"]["kernel"].names == (None, "heads")
    assert error(low[0].apply(frozen, x), run(low, x)) < 1e-5


def test_stacks_of_layers():
    x = normal(5, 32)
    for model in (Stack(), (LinenStack(), LinenStack().init(jax.random.key(0), x))):
        low = bnn.convert(model, Uniform(8), input_quantizer=Uniform(8))
        assert 1e-4 < error(bnn.fuse(low)(x), run(model, x)) < 0.03


def test_each_layer_of_a_stack_learns_its_own_quantizers():
    low, x = bnn.convert(Stack(), Lsq(4), input_quantizer=RSign()), normal(5, 32)
    assert len(np.unique(low.layers.kernel_quantizer.step[...])) == 3
    assert low.layers.input_quantizer.shift.shape == (3, 32)
    assert error(run(bnn.freeze(low), x), run(low, x)) < 1e-5


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda rngs: nnx.Conv(2, 2, 3, input_dilation=2, rngs=rngs), "input_dilation"),
        (lambda rngs: nnx.Conv(2, 2, 3, mask=jnp.ones((3, 2, 2)), rngs=rngs), "mask"),
        (lambda rngs: nnx.Linear(2, 2, dot_general=jnp.dot, rngs=rngs), "dot_general"),
        (lambda rngs: nnx.Einsum("ab,bb->ab", (2, 2), rngs=rngs), "einsum_str"),
        (lambda rngs: Doubled(2, 2, rngs=rngs), "Doubled is a subclass"),
        (lambda rngs: bnn.freeze(layers.Linear(2, 2, rngs=rngs)), "frozen"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_named(make, why):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), make(nnx.Rngs(0)))
    with pytest.raises(ValueError, match=rf"(?s)layers\.1: .*{why}"):
        bnn.convert(model)
    assert len(bnn.convert(model, where=lambda path, _: path != ("layers", 1)).layers) == 2


class Scores(nn.Module):
    @nn.compact
    def __call__(self, pair):
        gains = self.param("gains", nn.initializers.normal(1), (4, 4))
        return nn.Einsum((4, 4), "td,vd->tv")(pair["x"]) @ gains


def test_linen_asks_for_an_example_where_no_made_up_input_fits():
    pair = {"x": normal(3, 4)}
    variables = Scores().init(jax.random.key(0), pair)
    with pytest.raises(ValueError, match="Give convert an example"):
        run(bnn.convert(Scores(), variables), pair)
    low = bnn.convert(Scores(), variables, example=pair)
    assert 0 < error(run(low, pair), Scores().apply(variables, pair)) < 0.02
    assert len(programs.products(low[0].apply, low[1], pair)) == 2


def test_a_linen_weight_of_any_name_calibrates_saves_and_loads(tmp_path):
    pair = {"x": normal(30, 4)}
    model = Scores(), Scores().init(jax.random.key(0), pair)
    low = bnn.calibrate(bnn.convert(model, Uniform(3), example=pair), [pair], progress=False)
    assert set(low[1]["quantizers"]) == {"gains", "Einsum_0"}
    bnn.save(bnn.freeze(low), tmp_path / "model")
    assert error(run(bnn.load(tmp_path / "model", model), pair), run(low, pair)) < 1e-5
    _, changed = low[0].apply(low[1], pair, mutable=True)
    chex.assert_trees_all_equal(changed["params"], low[1]["params"])


def test_a_converted_linen_module_trains_its_norms_when_bound_or_nested():
    x, inner = normal(5, 8), nn.Sequential([nn.Dense(4), nn.BatchNorm(False)])
    module, low = bnn.convert(inner, inner.init(jax.random.key(0), x), kernel_quantizer=Uniform(2))
    expected = module.apply(low, x, mutable="batch_stats")
    outer = nn.Sequential([module])
    nested = {name: {"layers_0": own} for name, own in low.items()}
    assert jax.tree.structure(outer.init(jax.random.key(0), x)) == jax.tree.structure(nested)
    y, changed = outer.apply(nested, x, mutable="batch_stats")
    chex.assert_trees_all_close(
        (y, changed["batch_stats"]["layers_0"]), (expected[0], expected[1]["batch_stats"])
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_bits_alone_choose_quantizers_that_suit_each_layer(zoo, bits):
    low = quantized(bnn.convert(zoo, bits=bits))
    dense, conv, table = (low[path] for path in [("blocks", 0), ("conv",), ("embed",)])
    assert [own.kernel_quantizer.bits for own in (dense, conv, table)] == [bits, 8, 8]
    assert [own.input_quantizer.block_size for own in (dense, conv)] == [
        32 if bits < 8 else None,
        None,
    ]
    assert bnn.convert(zoo, bits=bits, input_quantizer=None).conv.input_quantizer is None
    with pytest.raises(ValueError, match="bits"):
        bnn.convert(zoo, bits=bits + 8)


def test_bad_arguments(zoo, linen_zoo):
    for model in (zoo, linen_zoo):
        with pytest.raises(ValueError, match="where chose no layer"):
            bnn.convert(model, where=lambda *_: False)
    with pytest.raises(ValueError, match="no dense, convolution or embedding"):
        bnn.convert(nnx.LayerNorm(3, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="linen module and its variables"):
        bnn.convert(linen_zoo[0])
    with pytest.raises(TypeError, match="kernel_quantizer must be"):
        bnn.convert(zoo, kernel_quantizer=4)
    with pytest.raises(ValueError, match=r"DoReFa\(2, 'weights'\)"):
        bnn.convert(zoo, kernel_quantizer=bnn.quant.DoReFa(2))
    with pytest.raises(TypeError, match="where must be"):
        bnn.convert(zoo, where="attention")

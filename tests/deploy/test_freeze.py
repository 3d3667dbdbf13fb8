import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import programs
import pytest
from backends import complete_backends
from flax import linen as nn
from flax import nnx, serialization

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Conv, Linear, linen

X = np.random.default_rng(0).normal(size=(4, 5, 40)).astype(np.float32)
KEY = jax.random.key(0)


def network(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        Conv(40, 40, 3, kernel_quantizer=quant.XnorSign(), rngs=rngs),
        nnx.BatchNorm(40, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        Linear(40, 40, rngs=rngs),
    )


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = linen.Conv(40, 3, kernel_quantizer=quant.XnorSign())(x)
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dense(3)(linen.Dense(40, name="binary")(x))


@complete_backends
def test_a_frozen_model_is_the_original_in_inference_mode(implementation):
    model = network()
    before = nnx.graphdef(model), jax.tree.leaves(nnx.state(model))
    frozen = bnn.freeze(model, implementation)
    assert nnx.graphdef(model) == before[0]
    assert all(a is b for a, b in zip(before[1], jax.tree.leaves(nnx.state(model)), strict=True))
    model.eval()
    np.testing.assert_array_equal(jax.jit(frozen)(X), jax.jit(model)(X))
    calls = [e for e in programs.equations(frozen, X) if "problem" in e.params]
    assert [e.primitive.name[4:] for e in calls] == ["binarize", "conv", "binarize", "matmul"]
    assert {e.params["implementation"] for e in calls} == {implementation}


def test_a_frozen_model_outlives_the_originals_buffers():
    model = network()
    frozen = bnn.freeze(bnn.freeze(model))
    expected = jax.jit(frozen)(X)
    for leaf in jax.tree.leaves(nnx.state(model, nnx.Param, nnx.BatchStat, ...)[:2]):
        leaf.delete()  # as donation does
    np.testing.assert_array_equal(frozen(X), expected)


@pytest.mark.parametrize(
    ("quantizer", "size"), [(quant.SteSign(), 32_768), (quant.SteTern(), 65_536)]
)
def test_weights_are_not_stored_as_floats(quantizer, size):
    layer = Linear(512, 512, kernel_quantizer=quantizer, use_bias=False, rngs=nnx.Rngs(0))
    assert programs.nbytes(nnx.state(bnn.freeze(layer))) == size


def test_a_float_only_quantizer_leaves_no_latent_weights():
    with pytest.warns(UserWarning, match="in float"):
        frozen = bnn.freeze(Linear(4, 4, kernel_quantizer=jnp.sign, rngs=nnx.Rngs(0)))
    np.testing.assert_array_equal(abs(frozen.kernel[...]), 1)


def test_a_head_trains_on_a_frozen_backbone():
    backbone, head = bnn.freeze(network()), Linear(40, 2, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda head: head(backbone(X)).sum()))(head)
    np.testing.assert_array_equal(gradients.bias[...], [20, 20])


def test_scan_and_vmap_over_stacked_frozen_layers():
    layers = [
        Linear(40, 40, kernel_quantizer=quant.AbsmeanTernary(), rngs=nnx.Rngs(i)) for i in range(3)
    ]
    layers[1].kernel[...] *= 5  # each layer has a scale of its own

    def stack(layers):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    stacked = bnn.freeze(stack(layers))
    chex.assert_trees_all_close(stacked, stack(map(bnn.freeze, layers)))
    call = jax.jit(Linear.__call__)
    scanned = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    expected = call(layers[2], call(layers[1], call(layers[0], X)))
    np.testing.assert_allclose(scanned(X, stacked), expected, rtol=1e-6)
    ensemble = jax.vmap(call, (0, None))(stacked, X)
    np.testing.assert_allclose(ensemble, [call(layer, X) for layer in layers], rtol=1e-6)
    with pytest.raises(ValueError, match="under scan or vmap"):
        stacked(X)


def test_vmap_over_inputs_is_one_kernel_call():
    frozen = bnn.freeze(network())
    assert "scan" not in programs.primitives(jax.vmap(frozen), X)
    np.testing.assert_array_equal(jax.jit(jax.vmap(frozen))(X), jax.jit(frozen)(X))


def test_a_frozen_model_round_trips_through_orbax(tmp_path):
    frozen = bnn.freeze(network())
    graph, abstract = nnx.split(nnx.eval_shape(lambda: bnn.freeze(network(1))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "frozen", nnx.state(frozen))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "frozen", abstract))
    np.testing.assert_array_equal(jax.jit(restored)(X), jax.jit(frozen)(X))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(LinenNetwork().init)(KEY, X)


def test_a_linen_model_freezes(variables):
    module, frozen = bnn.freeze(LinenNetwork(), variables, implementation="xla")
    assert variables["params"]["binary"]["kernel"].dtype == np.float32
    assert programs.nbytes(frozen["params"]["binary"]["kernel"]) == 2 * 40 * 4
    expected = jax.jit(LinenNetwork().apply)(variables, X)
    restored = serialization.from_bytes(frozen, serialization.to_bytes(frozen))
    np.testing.assert_array_equal(jax.jit(module.apply)(restored, X), expected)
    calls = [e for e in programs.equations(module.apply, frozen, X) if "problem" in e.params]
    assert [e.params["implementation"] for e in calls] == ["xla"] * 4
    slope = jax.jit(jax.grad(lambda x, own: module.apply(own, x).sum()))
    np.testing.assert_allclose(slope(X, frozen), slope(X, variables), rtol=1e-5, atol=1e-5)


def test_linen_checkpoints_freeze_or_say_why_not(variables, tmp_path):
    expected = bnn.freeze(LinenNetwork(), variables)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "trained", variables)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "trained", variables)
    data = serialization.to_bytes(variables)
    for restored in (from_orbax, serialization.from_bytes(variables, data)):
        chex.assert_trees_all_equal(bnn.freeze(LinenNetwork(), restored)[1], expected)
    with pytest.raises(ValueError, match="into the tree from the module's init"):
        bnn.freeze(LinenNetwork(), serialization.msgpack_restore(data))


def test_a_linen_scan_freezes():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return linen.Dense(40, kernel_quantizer=quant.XnorSign())(x), None

    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    variables = jax.jit(stack.init)(KEY, X, None)
    _, frozen = bnn.freeze(stack, variables)
    chex.assert_trees_all_close(stack.apply(frozen, X, None), stack.apply(variables, X, None))


def test_a_lone_linen_layer_freezes_from_params_made_by_hand():
    variables = {"params": {"kernel": X[0].T, "bias": X[0, :, 0]}}
    module, frozen = bnn.freeze(linen.Dense(5), variables)
    assert programs.nbytes(frozen) == 2 * 5 * 4 + 5 * 4
    np.testing.assert_array_equal(module.apply(frozen, X), module.apply(variables, X))


def test_a_stack_of_lone_linen_layers_has_a_scale_for_each():
    layer = linen.Dense(3, kernel_quantizer=quant.XnorSign())
    variables = jax.jit(jax.vmap(layer.init, (0, None)))(jax.random.split(KEY), X)
    apply = jax.jit(jax.vmap(layer.apply, (0, None)))
    chex.assert_trees_all_close(apply(bnn.freeze(layer, variables)[1], X), apply(variables, X))


def test_linen_variables_from_another_quantizer_are_refused():
    initial = jax.jit(nn.Sequential([linen.Dense(3)]).init)(KEY, X)
    module = nn.Sequential([linen.Dense(3, kernel_quantizer=quant.XnorSign())])
    with pytest.raises(ValueError, match=r"kernel_quantizer .*XnorSign.* made for .*SteSign"):
        module.apply(bnn.freeze(module, initial)[1], X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bnn.freeze(LinenNetwork()), "linen module and its variables"),
        (lambda: bnn.freeze(jnp.tanh), "takes an NNX module"),
        (lambda: bnn.freeze(network(), implementation="fast"), "implementation must be"),
        (lambda: bnn.freeze(nn.Dense(2), {"params": {"kernel": X[0]}}), "no quantized layer"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


READS = [
    lambda kernel: abs(kernel[...]).mean(0),
    lambda kernel: jax.lax.tanh(kernel[...]),
    lambda kernel: jnp.abs(kernel),
    lambda kernel: jnp.ones(kernel.shape[-2]) @ kernel,
    lambda kernel: jnp.einsum("...i,...i", kernel, kernel),
    lambda kernel: kernel.T @ jnp.ones(len(kernel)),
    lambda kernel: 1 - 2 * kernel / 3,
    lambda kernel: np.asarray(kernel),
    lambda kernel: kernel.mean(),
    lambda kernel: kernel.reshape(-1).astype(np.float16),
    lambda kernel: kernel[1],
]
FOUR_BITS = quant.Uniform(4, 16, "minmax")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda **o: Linear(40, 8, **o), "kernel"),
        (lambda **o: bnn.layers.Embed(40, 40, **o), "embedding"),
        (lambda **o: bnn.layers.LinearGeneral(8, (2, 4), **o), "kernel"),
        (lambda **o: bnn.layers.Einsum("bed,efd->bef", (2, 8, 8), **o), "kernel"),
        (lambda **o: bnn.layers.ConvTranspose(4, 4, 3, transpose_kernel=True, **o), "kernel"),
    ],
)
@pytest.mark.parametrize("quantizer", [quant.SteSign(), FOUR_BITS], ids=["signs", "blocks"])
def test_a_frozen_kernel_reads_as_the_weights_it_stands_for(make, name, quantizer):
    layer = make(kernel_quantizer=quantizer, rngs=nnx.Rngs(0))
    latent, variable = getattr(layer, name)[...], getattr(jax.jit(bnn.freeze)(layer), name)
    kernel = variable.get_value()
    assert isinstance(kernel, bnn.QuantizedArray)
    assert (kernel.shape, kernel.dtype) == (latent.shape, latent.dtype)
    values = jax.jit(quant.dequantize)(kernel)
    if quantizer == FOUR_BITS:  # within half a step, in a range of at most twice the peak
        assert 0 < abs(values - latent).max() <= 1.01 * abs(latent).max() / 15
    else:
        np.testing.assert_array_equal(values, np.sign(latent))
    reads = READS if name == "embedding" else READS[:1]
    for read in reads:
        for own in (variable, kernel):
            np.testing.assert_allclose(read(own), read(values), rtol=1e-5, atol=1e-6)


def test_a_call_that_reads_its_own_kernel_survives_freezing():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = bnn.layers.Embed(40, 40, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16)

        def __call__(self, tokens):
            return self.embed(tokens) @ self.embed.embedding.T

    class LinenTied(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(40, 40, name="embed")
            return embed(tokens) @ embed.embedding.T

    model, tokens = Tied(), np.arange(5)
    signs = np.sign(np.float32(model.embed.embedding[...]))
    logits = bnn.fuse(model)(tokens)
    assert logits.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(logits), signs[tokens] @ signs.T)
    variables = {"params": {"embed": {"embedding": np.float32(model.embed.embedding[...])}}}
    module, frozen = bnn.freeze(
        bnn.convert(LinenTied(), variables, kernel_quantizer=quant.SteSign())
    )
    np.testing.assert_array_equal(module.apply(frozen, tokens), signs[tokens] @ signs.T)
    np.testing.assert_array_equal(abs(frozen["params"]["embed"]["embedding"] - signs), 0)


def test_a_product_takes_a_frozen_kernel_only_in_its_own_shape():
    layer = bnn.freeze(Linear(40, 8, input_quantizer=None, use_bias=False, rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(bnn.matmul(X, layer.kernel.get_value()), layer(X), atol=1e-5)
    table = bnn.freeze(bnn.layers.Embed(40, 40, rngs=nnx.Rngs(0))).embedding.get_value()
    with pytest.raises(TypeError, match="arranged"):
        bnn.matmul(X, table)
    np.testing.assert_allclose(bnn.matmul(X, table.arranged), X @ np.asarray(table).T, atol=1e-5)


@pytest.mark.parametrize(
    "other",
    [
        {"in_features": 230},
        {"kernel_quantizer": quant.SteHeaviside()},
        {"kernel_quantizer": quant.XnorSign()},
    ],
    ids=str,
)
def test_a_checkpoint_of_another_layer_is_refused(other, tmp_path):
    def states(in_features=250, **options):
        layer, module = (
            Linear(in_features, 2, **options, rngs=nnx.Rngs(0)),
            linen.Dense(2, **options),
        )
        variables = bnn.freeze(module, module.init(KEY, np.ones(in_features)))[1]
        return {"nnx": nnx.to_pure_dict(nnx.state(bnn.freeze(layer))), "linen": variables}

    saved, target = states(), states(**other)
    with ocp.StandardCheckpointer() as checkpointer:
        for kind in saved:
            with pytest.raises(ValueError, match="frozen alike"):
                serialization.from_bytes(target[kind], serialization.to_bytes(saved[kind]))
            checkpointer.save(tmp_path / kind, saved[kind])
            checkpointer.wait_until_finished()
            with pytest.raises(ValueError, match="do not match"):
                checkpointer.restore(tmp_path / kind, target[kind])
            with pytest.raises(ValueError, match="another architecture"):
                bnn.restore(checkpointer.restore(tmp_path / kind), target[kind])


def test_kernels_that_are_tied_by_hand_stay_one():
    first, second = (Linear(40, 40, kernel_quantizer=FOUR_BITS, rngs=nnx.Rngs(i)) for i in (0, 1))
    second.kernel = first.kernel
    frozen = bnn.freeze(nnx.Sequential(first, second))
    assert frozen.layers[0].kernel is frozen.layers[1].kernel


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(value, variables):
    model = network()
    model.layers[3].kernel[0, 0] = value
    with pytest.raises(ValueError, match=r"layers\.3\.kernel is not finite"):
        bnn.freeze(model)
    statistics = jax.tree.map(lambda x: x * value * 0, variables["batch_stats"])
    with pytest.raises(ValueError, match=r"BatchNorm_0\.mean is not finite"):
        bnn.freeze(LinenNetwork(), variables | {"batch_stats": statistics})


@pytest.mark.parametrize(
    "move",
    [
        lambda layer, kernel: nnx.update(layer, {"kernel": kernel}),
        lambda layer, kernel: layer.kernel.copy_from(kernel),
        lambda layer, kernel: layer.kernel.set_value(jax.device_put(kernel.get_value())),
        lambda layer, kernel: setattr(layer, "kernel", jax.device_put(kernel)),
        lambda layer, kernel: setattr(layer, "kernel", layer.kernel.replace(kernel[...])),
    ],
)
def test_a_frozen_kernel_can_be_moved(move):
    layer, source = (bnn.freeze(Linear(40, 8, rngs=nnx.Rngs(seed))) for seed in range(2))
    assert isinstance(source.kernel, nnx.Variable)
    move(layer, source.kernel)
    np.testing.assert_array_equal(layer(X), source(X))


def test_training_noise_is_not_frozen_in():
    noisy = nnx.Sequential(quant.SteSign(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    layer = Linear(40, 8, kernel_quantizer=noisy, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="kernel of layers.0 .* in float.* no encode method"):
        frozen = bnn.freeze(nnx.Sequential(layer))
    np.testing.assert_array_equal(frozen.layers[0].kernel[...], np.sign(layer.kernel[...]))


def test_a_quantizers_complaint_names_the_layer():
    class Learned(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.float32(-0.5))

        def __call__(self, w):
            return self.scale * quant.SteSign()(w)

        def encode(self, w, axis, implementation=None):
            return bnn.QuantizedArray(bnn.binarize(w, axis), self.scale[...])

    model = nnx.Dict(head=Linear(4, 2, kernel_quantizer=Learned(), rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="the layer head: scale must be positive"):
        bnn.freeze(model)


@pytest.mark.parametrize("quantizer", [quant.SteSign(), quant.XnorSign()])
def test_linen_partitioning_is_kept(quantizer):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.normal(), ("k", "m"))
            return linen.Dense(64, kernel_quantizer=quantizer, kernel_init=init, name="d")(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    stack = nn.scan(Block, metadata_params={nn.PARTITION_NAME: None}, **options)()
    x = np.resize(X, (4, 64))
    variables = jax.jit(stack.init)(KEY, x, None)
    _, frozen = bnn.freeze(stack, variables)
    summed = "k" if quantizer == quant.SteSign() else None  # a scale cannot be split along it
    assert nn.get_partition_spec(frozen)["params"]["d"]["kernel"] == jax.P(None, summed, "m")
    expected = jax.jit(stack.apply)(variables, x, None)
    mesh = jax.make_mesh((2, 2), ("k", "m"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        placed = jax.device_put(frozen, nn.get_sharding(frozen, mesh))
        chex.assert_trees_all_close(jax.jit(stack.apply)(placed, x, None), expected, atol=1e-5)


def test_a_partitioned_linen_kernel_runs_where_its_words_do_not_divide():
    layer = linen.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("k", None)))
    x = X[0, :, :32]
    _, frozen = bnn.freeze(layer, layer.init(KEY, x))
    expected, mesh = layer.apply(frozen, x), jax.make_mesh((2,), ("k",))
    with jax.set_mesh(mesh):
        for variables in (frozen, jax.device_put(frozen, nn.get_sharding(frozen, mesh))):
            np.testing.assert_array_equal(layer.apply(variables, x), expected)

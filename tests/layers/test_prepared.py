"""Prepared weights read as the stored ones do, and multiply as NumPy does."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization

import bnnjax as bnn
from bnnjax._core._dense import Dense, Matrix
from bnnjax._core._epilogue import Epilogue, Step
from bnnjax._dispatch import _primitives
from bnnjax.deploy._copy import Copy
from bnnjax.deploy.fuse._prepared import prepare_kernels
from bnnjax.layers._prepared_kernel import PreparedKernel
from bnnjax.quant import Uniform
from tests import programs
from tests.backends import complete_backends

# The depth, the columns, and the quantizers of the kernel and of the input.
CASES = [
    (384, 70, Uniform(1, 128, scale_dtype="float16"), Uniform(8, 128)),
    (100, 33, Uniform(1), Uniform(4)),
    (600, 32, Uniform(2, 512), Uniform(8)),
    (80, 5, Uniform(3, 16, "minmax"), Uniform(8, 32)),
    (576, 64, Uniform(4, 32, "minmax", "float16"), Uniform(8, 96)),
    (200, 40, Uniform(5, 64), Uniform(2, 16)),
    (256, 32, Uniform(6, 16), Uniform(8, 32)),
    (700, 96, Uniform(8), Uniform(8)),
]


def frozen(depth, columns, kernel_quantizer, input_quantizer, seed=0):
    quantizers = {"kernel_quantizer": kernel_quantizer, "input_quantizer": input_quantizer}
    options = {"bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(seed)}
    return bnn.freeze(bnn.layers.Linear(depth, columns, **quantizers, **options))


def with_prepared_kernels(model):
    prepare_kernels(copy := Copy(model))
    return copy.tree()


def rows_of(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rounded(x, bits, block_size):
    blocks = np.split(x, range(block_size, x.shape[-1], block_size) if block_size else [], -1)
    scales = [
        abs(block).max(-1, keepdims=True) / np.float32(2 ** (bits - 1) - 1) for block in blocks
    ]
    steps = [np.float64(block / scale) for block, scale in zip(blocks, scales, strict=True)]
    return np.hstack(
        [np.trunc(x + np.copysign(0.5, x)) * s for x, s in zip(steps, scales, strict=True)]
    )


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-6 * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[2].bits} bits by {case[0]}")
def test_a_layer_multiplies_as_numpy_does_whatever_rows_are_beside_it(case):
    stored = frozen(*case)
    layer, x = with_prepared_kernels(stored), rows_of(37, case[0])
    assert type(kernel := layer.kernel.get_value()) is PreparedKernel
    assert kernel.arranged == stored.kernel.get_value().arranged
    weights, y = np.float64(stored.kernel[...]), np.asarray(layer(x))
    assert_close(
        y, rounded(x, case[3].bits, case[3].block_size) @ weights + np.asarray(stored.bias[...])
    )
    for count in (1, 2, 3):
        np.testing.assert_array_equal(layer(x[:count]), y[:count])


@complete_backends
@pytest.mark.parametrize(("bits", "gate"), [(8, "silu"), (None, "relu2")])
def test_one_call_normalizes_gates_and_adds(implementation, bits, gate):
    layers = [frozen(96, 40, Uniform(own, 32), Uniform(8)) for own in (4, 6)]
    kernels = [with_prepared_kernels(layer).kernel.get_value() for layer in layers]
    matrices = tuple(Matrix(kernel.layout, True) for kernel in kernels)
    operands = {"lhs": rows_of(5, 96), "gains": rows_of(96), "residual": rows_of(5, 40)}
    for i, (layer, kernel) in enumerate(zip(layers, kernels, strict=True)):
        operands |= {f"tiles{i}": kernel.tiles, f"bias{i}": layer.bias[...]}
    (y,) = _primitives.bind(
        Dense(matrices, bits, 32, 0.25, gate, Epilogue(steps=(Step.ADD_RESIDUAL,))),
        implementation,
        operands,
    )

    x = operands["lhs"]
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.25) * operands["gains"]
    x = rounded(x, bits, 32) if bits else np.float64(x)
    first, second = (x @ np.asarray(own.kernel[...]) + np.asarray(own.bias[...]) for own in layers)
    first = first / (1 + np.exp(-first)) if gate == "silu" else np.maximum(first, 0) ** 2
    assert_close(y, first * second + operands["residual"])


@pytest.fixture(scope="module")
def stored():
    return frozen(*CASES[4])


@pytest.fixture(scope="module")
def layer(stored):
    return with_prepared_kernels(stored)


def test_nan_and_zeros_pass_through_their_own_rows(layer, stored):
    x = rows_of(3, 576)
    x[0, 500], x[1] = np.nan, 0
    np.testing.assert_allclose(layer(x), jax.jit(stored)(x), atol=1e-5)
    assert np.isnan(layer(x)).all(-1).tolist() == [True, False, False]


def test_transforms_dtypes_and_meshes_give_the_stored_layers_result(layer, stored):
    x, mesh = rows_of(4, 2, 576), jax.make_mesh((2, 2), ("data", "model"))
    expected, call = np.asarray(stored(x)), jax.jit(lambda layer, x: layer(x))
    assert_close(jax.vmap(layer, 1, 1)(x), expected)
    assert_close(jax.export.export(jax.jit(layer))(x).call(x), expected)
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), layer)
    assert_close(jax.vmap(call)(stack, x), expected)
    np.testing.assert_array_equal(stack.kernel[...][3], stored.kernel[...])
    assert_close(layer(np.float16(x)), np.asarray(stored(np.float16(x))))
    assert layer(x[:0]).shape == (0, 2, 64)
    with jax.set_mesh(mesh):
        split = jax.tree.map(lambda w: jax.device_put(w, jax.P(*[None, "model"][: w.ndim])), layer)
        assert_close(call(split, jax.device_put(x, jax.P("data", None, "model"))), expected)


def test_scales_that_were_cast_keep_their_values():
    own = frozen(64, 40, Uniform(4, 32, "minmax"), Uniform(8))
    own = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x, own)
    assert_close(bnn.fuse(own)(x := rows_of(3, 64)), np.asarray(jax.jit(own)(x)))


def test_a_checkpoint_restores_into_either_layout(layer, stored):
    for saved in (layer, stored):
        raw = serialization.msgpack_restore(
            serialization.to_bytes(nnx.to_pure_dict(nnx.state(saved)))
        )
        for like in (nnx.eval_shape(lambda: layer), stored):
            chex.assert_trees_all_equal(bnn.restore(raw, like), saved, strict=True)


def test_the_layout_is_fixed():
    """Checkpoints hold it. Rows 4 to 7 of a column lie in the high nibbles of its first word."""
    codes = bnn.pack(np.arange(32 * 32).reshape(32, 32).T % 15, 4, "unsigned", axis=-2)
    scale = np.arange(32, dtype=np.float16)[None]
    weights = bnn.QuantizedArray(codes, scale, block_size=32)
    own = bnn.layers._nnx.frozen_layer(
        bnn.layers.Linear, weights, 32, 32, input_quantizer=Uniform(8)
    )
    (words,) = np.asarray(with_prepared_kernels(own).kernel.get_value().tiles)
    np.testing.assert_array_equal(words[:16].view(np.float16), scale[0])
    assert (words[16], words[17], words[48], len(words)) == (
        0x73625140,
        0x95847362,
        0x0BEAD9C8,
        144,
    )


def test_a_table_looks_up_what_the_stored_one_does():
    quantizers = {"kernel_quantizer": Uniform(5, 32, "minmax"), "input_quantizer": Uniform(8)}
    stored, ids = (
        bnn.freeze(bnn.layers.Embed(70, 64, **quantizers, rngs=nnx.Rngs(0))),
        [[0, 69, 70], [33, -1, -71]],
    )
    table = with_prepared_kernels(stored)
    assert type(table.embedding.get_value()) is PreparedKernel
    np.testing.assert_allclose(table(ids), stored(ids), atol=1e-7)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2)(x)


def test_fuse_gives_a_users_attention_one_call_for_queries_keys_and_values():
    x, quantizers = (
        rows_of(2, 5, 64),
        {"kernel_quantizer": Uniform(4, 32), "input_quantizer": Uniform(8)},
    )
    model = nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0))
    model = bnn.freeze(bnn.convert(model, **quantizers))
    pair = bnn.freeze(
        bnn.convert(Attention(), Attention().init(jax.random.key(0), x), **quantizers, example=x)
    )
    for fused, expected in (
        (bnn.fuse(model), model(x)),
        (bnn.fuse(pair), pair[0].apply(pair[1], x)),
    ):
        assert [len(problem.matrices) for problem in programs.prepared(fused, x)] == [3, 1]
        np.testing.assert_allclose(fused(x), expected, atol=1e-5)


def test_summary_counts_prepared_weights(layer):
    assert "4-bit unsigned, blocks of 32" in (text := bnn.summary(layer, rows_of(2, 576)))
    assert f"{2 * 576 * 64:,}" in text
    assert "100.0% of the multiply-adds" in text


def calibrated(layer, inputs, batch):
    low = bnn.convert(layer, Uniform(8), input_quantizer=inputs)
    return bnn.freeze(bnn.calibrate(low, [batch], progress=False))


def uniform(low, *shape):
    return np.random.default_rng(0).uniform(low, 1, shape).astype(np.float32) ** 3


@pytest.mark.parametrize(
    ("inputs", "low", "chosen"),
    [
        (Uniform(8), -1, "scale"),
        (Uniform(8), 0, "unsigned_scale"),
        (Uniform(8, None, "minmax"), -0.5, "zero_point"),
        (Uniform(6), 0, "unsigned_scale"),
    ],
)
def test_a_convolution_with_a_fixed_range_rounds_inside_the_call(inputs, low, chosen):
    layer = nnx.Conv(12, 40, (3, 2), (2, 1), kernel_dilation=(1, 2), rngs=nnx.Rngs(0))
    stored = calibrated(layer, inputs, x := uniform(low, 3, 9, 8, 12))
    assert getattr(stored.input_quantizer, chosen).shape == (1, 1)
    x[1, 4, 4, 0], x[2] = np.nan, 3 * x[2]
    fused, expected = bnn.fuse(stored), np.asarray(jax.jit(stored)(x))
    assert [problem.has_grid for problem in programs.prepared(fused, x)] == [True]
    assert 0 < np.isnan(expected[1]).mean() < 0.2
    for y in (fused(x), jax.export.export(jax.jit(fused))(x).call(x)):
        np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("quantizer", [Uniform(8), Uniform(4, 32, "minmax")], ids=str)
def test_a_prepared_convolution_reads_and_multiplies_as_the_stored_one(quantizer):
    options = {"kernel_quantizer": quantizer, "input_quantizer": Uniform(8), "rngs": nnx.Rngs(0)}
    stored, x = bnn.freeze(bnn.layers.Conv(64, 9, (3, 3), **options)), rows_of(2, 6, 5, 64) ** 3
    layer = with_prepared_kernels(stored)
    assert layer.kernel.get_value().arranged == stored.kernel.get_value().arranged
    assert len(programs.prepared(layer, x)) == 1
    assert_close(layer(x), np.asarray(stored(x)))


def test_outliers_that_are_set_apart_change_no_bit():
    layer, x = with_prepared_kernels(frozen(*CASES[7])), rows_of(40, 700) ** 3
    np.testing.assert_array_equal(layer(x), jax.lax.map(layer, x))
    expected = rounded(x, 8, None) @ np.float64(layer.kernel[...]) + np.asarray(layer.bias[...])
    assert_close(layer(x), expected)

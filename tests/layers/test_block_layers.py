"""Layers with block scales: training, `freeze`, `fuse`, `summary` and files."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import safetensors
from blocks import random_blocks
from flax import linen as nn
from flax import nnx, serialization
from programs import products

import bnnjax as bnn
from bnnjax import quant
from bnnjax._core._stages import Threshold
from bnnjax.layers import linen

X = np.random.default_rng(0).normal(size=(2, 3, 3, 80)).astype(np.float32)
KEY = jax.random.key(0)

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Blocked:
    """A user's quantizer. With `shift`, each block also has an offset."""

    axis: int = -2
    bits: int = 4
    size: int = 32
    calibration: str | None = None
    shift: float = 0

    def rounded(self, x):
        options = {"block_size": self.size, "calibration": self.calibration}
        return quant.quantize(x, self.bits, axis=self.axis, scale_dtype="float16", **options)

    def __call__(self, x):
        return x + jax.lax.stop_gradient(
            quant.dequantize(self.rounded(x - self.shift)) + self.shift - x
        )

    def encode(self, x, axis, implementation=None):
        q = self.rounded(x - self.shift)
        offset = jnp.full_like(q.scale, self.shift) if self.shift else 0
        return bnn.QuantizedArray(q.codes, q.scale, q.zero_point, self.size, offset)


AFFINE, ACTIVATIONS = Blocked(calibration="minmax", shift=0.125), Blocked(-1, 8)


def normal(key, shape, dtype):
    """In NumPy, which has nothing to compile."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.1, shape), dtype)


def linear(kernel_quantizer=AFFINE, input_quantizer=None, features=(80, 6), **options):
    options |= {"kernel_quantizer": kernel_quantizer, "input_quantizer": input_quantizer}
    return bnn.layers.Linear(*features, kernel_init=normal, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    ("quantizer", "input_quantizer", "packed"),
    [(AFFINE, ACTIVATIONS, 1), (Blocked(bits=1), None, 1), (Blocked().rounded, None, 0)],
    ids=["both sides", "weights only", "a function that returns codes"],
)
def test_values_and_gradients_are_those_of_the_float_formula(quantizer, input_quantizer, packed):
    layer, x = linear(quantizer, input_quantizer), X[:, 0, 0]

    def loss(layer, x):
        y = layer(x)
        return (y**2).sum() / 2, y

    (of_layer, of_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(layer, x)
    real = jax.jit(lambda w, x: (quantizer(w), input_quantizer(x) if input_quantizer else x))
    w, a = map(np.asarray, real(layer.kernel[...], x))
    assert_close(y, reference.matmul(a, w))
    assert_close(of_layer.kernel[...], reference.matmul(a.T, y))
    assert_close(of_x, reference.matmul(y, w.T))
    assert len(products(layer, x)) == packed


def test_a_convolution_freezes_and_round_trips(tmp_path):
    def conv():
        options = {"input_quantizer": ACTIVATIONS, "kernel_quantizer": AFFINE}
        return bnn.layers.Conv(80, 6, (2, 2), kernel_init=normal, rngs=nnx.Rngs(0), **options)

    layer, path = conv(), tmp_path / "conv"
    bnn.save(jax.jit(bnn.freeze)(layer), path)
    loaded = bnn.load(path, nnx.eval_shape(conv))
    real = jax.jit(lambda x, kernel: (ACTIVATIONS(x), AFFINE(kernel)))(X, layer.kernel[...])
    assert_close(bnn.fuse(loaded)(X), reference.conv(*map(np.asarray, real)))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["kernel"] == "4-bit unsigned 2x2x80x6, blocks of 32"
        parts = [file.get_tensor(f"kernel.{name}") for name in ("scale", "zero_point", "offset")]
    assert [part.dtype.name for part in parts] == ["float16", "int8", "float16"]
    assert {part.shape for part in parts} == {(2, 2, 3, 6)}


def test_a_file_knows_its_block_size_where_the_shapes_agree(tmp_path):
    """Blocks of 64 and of 96 both make two of 100 weights."""

    def layer(size):
        return jax.jit(bnn.freeze)(linear(Blocked(size=size), features=(100, 6)))

    def array(size):
        return {"w": bnn.QuantizedArray(np.ones((100, 6), np.int8), np.ones((2, 6)), 0, size)}

    for make in (layer, array):
        bnn.save(make(64), tmp_path / "file")
        with pytest.raises(ValueError, match=r"blocks of 64.* in the file .*blocks of 96"):
            bnn.load(tmp_path / "file", jax.eval_shape(functools.partial(make, 96)))


def test_arrays_with_blocks_and_offsets_round_trip(tmp_path):
    rng, parts = np.random.default_rng(0), ("float16", "zero_point", "offset")
    values, _, q = random_blocks(rng, (75, 6), (3, "unsigned"), -2, 16, parts, True)
    tree = [q, bnn.QuantizedArray(np.int8([1, 2]), 0.5, offset=3.0)]
    bnn.save(tree, tmp_path / "file")
    like = [jax.eval_shape(lambda: q), bnn.QuantizedArray(np.int8([0, 0]), 1.0, offset=1.0)]
    loaded = bnn.load(tmp_path / "file", like)
    np.testing.assert_array_equal(loaded[0], values)
    np.testing.assert_array_equal(loaded[1], [3.5, 4])
    np.testing.assert_array_equal(bnn.load(tmp_path / "file")[0], values)


def test_a_linen_stack_freezes_and_round_trips(tmp_path):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return linen.Dense(80, input_quantizer=None, kernel_quantizer=AFFINE, name="d")(x), None

    stack = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    x = X[:, 0, 0]
    variables = jax.jit(stack.init)(KEY, x, None)
    frozen = jax.jit(lambda variables: bnn.freeze(stack, variables)[1])(variables)
    first, second = np.asarray(jax.jit(AFFINE)(variables["params"]["d"]["kernel"]))
    assert_close(jax.jit(stack.apply)(frozen, x, None)[0], reference.matmul(x, first) @ second)
    bnn.save(frozen, tmp_path / "file")
    chex.assert_trees_all_equal(bnn.load(tmp_path / "file", variables), frozen)
    state = serialization.to_state_dict(frozen)
    blank = jax.tree.map(np.zeros_like, frozen)
    chex.assert_trees_all_equal(serialization.from_state_dict(blank, state), frozen)
    del state["params"]["d"]["kernel"]["offset"]
    with pytest.raises(ValueError, match="frozen alike"):
        serialization.from_state_dict(blank, state)


@pytest.mark.parametrize("input_quantizer", [quant.SteSign(), ACTIVATIONS], ids=["signs", "blocks"])
def test_fuse_finds_thresholds_between_whole_numbers(input_quantizer):
    first = linear(Blocked(), input_quantizer, (80, 40), bias_init=normal)
    layers = first, bnn.layers.Linear(40, 6, kernel_init=normal, rngs=nnx.Rngs(0))
    model = jax.jit(lambda: bnn.freeze(nnx.Sequential(*layers)))()
    fused = bnn.fuse(model)
    np.testing.assert_array_equal(fused(X), nnx.jit(lambda model: model(X))(model))
    assert products(fused, X)[0].stage == Threshold()


def test_summary_counts_the_parts_of_the_blocks():
    row = bnn.summary(linear(use_bias=False), X).splitlines()[1]
    assert "4-bit unsigned, blocks of 32" in row
    assert f" {4 * 3 * 6 * 4 + 3 * 6 * (2 + 1 + 2)} " in row


def test_linen_does_not_split_the_sum_of_a_kernel_with_blocks():
    init = nn.with_partitioning(nn.initializers.normal(), ("k", "m"))
    layer = linen.Dense(6, kernel_quantizer=Blocked(bits=1, size=64), kernel_init=init)
    frozen = jax.eval_shape(lambda: bnn.freeze(layer, layer.init(KEY, np.ones(256)))[1])
    assert nn.get_partition_spec(frozen)["params"]["kernel"] == jax.P(None, "m")


def test_nnx_scales_are_sharded_with_their_columns():
    x = X[:, 0, 0]
    with jax.set_mesh(jax.make_mesh((2,), ("m",))):
        layer = linear(Blocked(), kernel_metadata={"out_sharding": (None, "m")}, use_bias=False)
        frozen = jax.jit(bnn.freeze)(layer)
        assert nnx.get_partition_spec(nnx.state(frozen))["kernel"].get_value() == jax.P(None, "m")
        assert frozen.kernel_scale.sharding.spec == jax.P(None, "m")
        expected = reference.matmul(x, jax.jit(Blocked())(layer.kernel[...]))
        assert_close(nnx.jit(lambda frozen: frozen(x))(frozen), expected)

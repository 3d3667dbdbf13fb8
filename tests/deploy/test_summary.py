import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Conv, Linear, linen

X = jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32)


class Net(nnx.Module):
    def __init__(self):
        options = {"use_bias": False, "rngs": nnx.Rngs(0)}
        self.stem = nnx.Conv(3, 32, (3, 3), 2, **options)
        self.norm = nnx.BatchNorm(32, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.binary = Conv(32, 32, (3, 3), implementation="xla", **options)
        self.blur = Conv(32, 32, (3, 3), feature_group_count=32, kernel_quantizer=None, **options)
        self.tokens = Conv(32, 32, (2, 2), input_quantizer=quant.AbsmaxInt8(), **options)
        self.soft = Linear(32, 32, kernel_quantizer=jnp.tanh, **options)
        layers = [Linear(32, 32, kernel_quantizer=quant.SteTern(), **options) for _ in range(3)]
        self.stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    def __call__(self, x):
        x = self.binary(self.binary(self.dropout(self.norm(self.stem(x)))))
        x = self.soft(self.tokens(self.blur(x)))
        x, _ = jax.lax.scan(lambda x, layer: (layer(x), None), x, self.stack)
        return x @ x.swapaxes(-1, -2)


@pytest.fixture(scope="module")
def rows():
    text = bnn.summary(nnx.eval_shape(Net), X)
    assert repr(text) == text
    return [re.split(r"\s{2,}", line.strip()) for line in text.split("\n\n")[0].splitlines()[1:]]


def test_bits_bytes_and_multiply_adds(rows):
    positions, bit = 2 * 4 * 4, "1-bit bipolar"
    expected = [
        ("stem", "float32", "float32", 27 * 32 * 4, positions * 27 * 32),
        ("binary", bit, bit, 288 * 32 // 8, positions * 288 * 32),
        ("binary", bit, bit, 0, positions * 288 * 32),
        ("blur", "float32", "float32", 9 * 32 * 4, positions * 9 * 32),
        ("tokens", "float32", bit, 128 * 32 // 8, positions * 128 * 32),
        ("soft", "float32", "float32", 32 * 32 * 4, positions * 32 * 32),
        ("stack", bit, "2-bit signed", 3 * 32 * 32 // 4, 3 * positions * 32 * 32),
        ("(no weights)", "float32", "float32", 0, positions * 32 * 4),
    ]
    *products, other, total = rows
    assert [row[:5] for row in products] == [[*e[:3], f"{e[3]:,}", f"{e[4]:,}"] for e in expected]
    assert other[:2] == ["(other)", "512"]
    size, count = (sum(e[column] for e in expected) for column in (3, 4))
    assert total[:3] == ["total", f"{size + 512:,}", f"{count:,}"]


def test_nothing_falls_back_to_float_unseen(rows):
    ends = {row[0]: row[5:] for row in rows}
    assert ends["binary"] == ["xla"]
    assert ends["stem"] == ["float", "not packed: not a bnnjax layer"]
    assert ends["blur"] == ["float", "not packed: kernel_quantizer is None"]
    assert ends["soft"] == ["float", "not packed: kernel_quantizer has no encode method"]
    assert "input_quantizer's scale varies along the sum" in ends["tokens"][1]


def test_a_linen_model_with_an_argument():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = linen.Conv(32, (3, 3), kernel_quantizer=quant.XnorSign(), name="conv")(x)
            head = nn.Dense(
                2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "o")), name="head"
            )
            return head(nn.BatchNorm(use_running_average=not train)(x))

    text = bnn.summary(Model(), X, train=False)
    conv, head, other, _ = (re.split(r"\s{2,}", line) for line in text.splitlines()[1:5])
    assert text.endswith("No activations stay packed: no later layer takes bits.")
    assert conv[:4] == ["conv", "1-bit bipolar", "1-bit bipolar", f"{(9 + 2) * 32 * 4:,}"]
    assert (head[0], head[-1], other[1]) == ("head", "not packed: not a bnnjax layer", "512")
    variables = jax.eval_shape(lambda x: Model().init(jax.random.key(0), x, False), X)
    assert bnn.summary((Model(), variables), X, False) == text


def test_a_list_is_an_array_or_several_inputs():
    layer = Linear(3, 2, rngs=nnx.Rngs(0))
    assert bnn.summary(layer, [[1, 2, 3]]) == bnn.summary(layer, jnp.ones((1, 3)))
    joined = nnx.Sequential(lambda inputs: jnp.concatenate(inputs, -1), layer)
    assert re.search(r"total +16 +6 ", bnn.summary(joined, [jnp.ones((1, 1)), jnp.ones((1, 2))]))


def test_the_back_end_is_the_one_that_runs():
    layer = Linear(3, 2, rngs=nnx.Rngs(0))
    is_native = "custom_call" in jax.jit(layer).lower(X).as_text()
    text = bnn.summary(layer, X)
    assert text == bnn.summary(bnn.freeze(layer), X)
    assert re.search(r"\d +native\n" if is_native else r"\d +xla +not native: \w", text)

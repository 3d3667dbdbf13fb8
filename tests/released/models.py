"""The models whose files a release wrote. They use only what that release offered.

Attribute names are part of the files, so they must stay as they are.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import quant
from bnnjax.layers import Conv, Linear, linen

X = np.cos(np.arange(2 * 4 * 4 * 3, dtype=np.float32)).reshape(2, 4, 4, 3)


def waves(key, shape, dtype=jnp.float32):
    """Weights that no change to a random number generator can alter."""
    return jnp.asarray(np.sin(np.arange(np.prod(shape)) ** 2 % 101).reshape(shape), dtype)


def zeros(key, shape, dtype=jnp.float32):
    return jnp.zeros(shape, dtype)


@dataclasses.dataclass(frozen=True)
class Affine:
    """A user's quantizer with zero points."""

    bits: int
    scale_axes: int | None = None

    def encode(self, x, axis, implementation=None):
        options = {"axis": axis, "scale_axes": self.scale_axes, "calibration": "minmax"}
        return quant.quantize(x, self.bits, **options)

    def __call__(self, x):
        return quant.dequantize(self.encode(x, -1))


class Net(nnx.Module):
    def __init__(self, init=waves, width=33, dense_quantizer=None, param_dtype=jnp.bfloat16):
        options = {"kernel_init": init, "bias_init": init, "rngs": nnx.Rngs(0)}
        self.conv = Conv(3, width, (3, 3), 2, kernel_quantizer=quant.XnorSign(), **options)
        self.norm = nnx.BatchNorm(width, bias_init=init, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.dense = Linear(
            width, 5, kernel_quantizer=dense_quantizer or quant.SteTern(0.5), **options
        )
        self.head = nnx.Linear(5, 2, param_dtype=param_dtype, **options)

    def __call__(self, x):
        return self.head(self.dense(self.dropout(self.norm(self.conv(x)))))


class Branches(nnx.Module):
    """A dense layer for each pair of input and kernel quantizers, side by side."""

    def __init__(self, init, pairs):
        options = {"kernel_init": init, "use_bias": False, "rngs": nnx.Rngs(0)}
        self.layers = nnx.List(
            Linear(48, 2, input_quantizer=a, kernel_quantizer=b, **options) for a, b in pairs
        )

    def __call__(self, x):
        return jnp.stack([layer(x.reshape(2, 48)) for layer in self.layers])


def every_quantizer(init):
    quantizers = (
        quant.SteSign(2),
        quant.ApproxSign(),
        quant.SwishSign(3),
        quant.SteHeaviside(None),
        quant.SteTern(0.25),
        quant.SteTern(ternary_weight_networks=True),
        quant.MagnitudeAwareSign(),
        quant.XnorSign(),
        quant.XnorSign(center=True),
        quant.DoReFa(3),
        quant.DoReFa(2, "weights"),
        quant.AbsmeanTernary(),
        quant.AbsmaxInt8(),
        jnp.tanh,
        None,
    )
    return Branches(init, zip(quantizers, quantizers, strict=True))


def zero_points(init):
    return Branches(init, [(Affine(4), Affine(3, -1)), (None, Affine(8)), (Affine(2), Affine(1))])


def float_signs(init, kernel_quantizer=None):
    """As a Larq layer with no quantizer and a kernel of -1 and +1 was loaded."""
    signs = lambda *arguments: quant.SteSign()(init(*arguments))  # noqa: E731
    return Branches(signs, [(quant.SteSign(), kernel_quantizer)])


def bitnet(init):
    codes = np.asarray(init(None, (2, 3)) > 0, np.uint8) * 0x66
    return bnn.compat.bitnet.linear(codes, 2.0, init(None, (8,)), linear_class="bitlinear")


class OwnArrays(nnx.Module):
    """Arrays that are no layer's kernel."""

    def __init__(self, init):
        w = init(None, (3, 4))
        self.signs = nnx.Variable(bnn.binarize(w, -2))
        self.nibbles = nnx.Variable(quant.quantize(w, 4, axis=-2, scale=0.25))
        self.columns = nnx.Variable(quant.quantize(w, 2, axis=-2, scale_axes=-1))
        self.float8 = nnx.Param(w[0].astype(jnp.float8_e4m3fn))
        self.count = nnx.Variable(np.asarray(7 * w[1], np.int64))

    def __call__(self, x):
        kernels = self.signs, self.nibbles, self.columns
        offset = self.float8[...].astype(np.float32) + self.count[...].astype(np.float32)
        return sum(bnn.matmul(x[0, 0], kernel.get_value()) for kernel in kernels) + offset[None]


class LinenNet(nn.Module):
    init_weights: object

    @nn.compact
    def __call__(self, x):
        options = {"kernel_init": self.init_weights, "bias_init": self.init_weights}
        x = linen.Conv(33, (3, 3), 2, padding=1, pad_value=1, **options)(x)
        x = nn.BatchNorm(use_running_average=True, bias_init=self.init_weights)(x)
        x = linen.Dense(6, input_quantizer=Affine(4), kernel_quantizer=Affine(3, -1), **options)(x)
        x = linen.Dense(5, input_quantizer=None, kernel_quantizer=None, **options)(x)
        return linen.Dense(
            4,
            kernel_quantizer=quant.XnorSign(),
            kernel_init=nn.with_partitioning(self.init_weights, (None, "model")),
            bias_init=nn.with_partitioning(self.init_weights, ("model",)),
        )(x)


def linen_net(init):
    """The module and its variables."""
    return LinenNet(init), jax.jit(LinenNet(init).init)(jax.random.key(0), X)


# Each takes the initializer of its weights.
NNX_MODELS = {
    "net": Net,
    "every_quantizer": every_quantizer,
    "zero_points": zero_points,
    "float_signs": float_signs,
    "bitnet": bitnet,
    "own_arrays": OwnArrays,
}
LINEN_MODELS = {"linen": linen_net}

"""The models that use what format version 2 added. Their attribute names must stay as they are."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import bnnjax as bnn
from bnnjax import layers
from bnnjax.quant import Lsq, RSign, Uniform, quantize
from released.models import Branches, X


def blocks(init):
    in_blocks = Uniform(4, block_size=32, calibration="minmax")
    pairs = [(None, in_blocks), (Uniform(8, block_size=32), Uniform(1, block_size=16))]
    return Branches(init, [*pairs, (Uniform(8), Uniform(3))])


class Shaped(nnx.Module):
    """Every layer whose frozen kernel has another shape than its latent one."""

    def __init__(self, init):
        options = {"kernel_init": init, "bias_init": init, "rngs": nnx.Rngs(0)}
        self.up = layers.ConvTranspose(3, 4, (2, 2), 2, transpose_kernel=True, **options)
        self.general = layers.LinearGeneral((8, 4), (2, 3), axis=(-2, -1), **options)
        self.einsum = layers.Einsum("bthd,hdf->btf", (2, 3, 5), (5,), **options)
        self.embed = layers.Embed(
            7, 5, embedding_init=init, kernel_quantizer=Uniform(4), rngs=nnx.Rngs(0)
        )

    def __call__(self, x):
        return self.einsum(self.general(self.up(x))) + self.embed(np.arange(8)[None] % 7)


class Learned(nnx.Module):
    def __init__(self, init):
        quantizers = {"input_quantizer": RSign(3), "kernel_quantizer": Lsq(3)}
        self.dense = layers.Linear(3, 4, kernel_init=init, rngs=nnx.Rngs(0), **quantizers)
        self.activation = layers.RPReLU(4)
        for _, parameter in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            parameter[...] += (
                abs(init(None, (parameter.size + 1,))[1:].reshape(parameter.shape)) / 4
            )

    def __call__(self, x):
        return self.activation(self.dense(x))


def positive(key, shape, dtype):
    """A bias that keeps a ReLU's results from being all 0, which would calibrate nothing."""
    return jnp.full(shape, 0.5, dtype)


def calibrated(init):
    options = {"kernel_init": init, "bias_init": positive, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(nnx.Linear(3, 40, **options), nnx.relu, nnx.Linear(40, 2, **options))
    low = bnn.convert(model, kernel_quantizer=Uniform(4), input_quantizer=Uniform(8))
    return bnn.calibrate(low, [X])


class LanguageModel(nnx.Module):
    def __init__(self, init):
        sizes = {"width": 32, "hidden": 32, "layers": 1, "heads": 2, "kv_heads": 1, "head_size": 16}
        config = bnn.models.DecoderConfig(vocabulary=9, **sizes)
        model = bnn.models.Decoder(config, rngs=nnx.Rngs(0))
        for _, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            parameter[...] = init(None, parameter.shape) / 4
        self.decoder = bnn.convert(model, kernel_quantizer=Uniform(4, block_size=32))

    def __call__(self, x):
        return self.decoder(jnp.int32(4 + 4 * x[:, 0, :, 0]))


class OwnBlocks(nnx.Module):
    """Arrays that are no layer's kernel."""

    def __init__(self, init):
        codes = quantize(init(None, (48, 2)), 2, axis=-2, scale=0.5).codes
        scale, offset = init(None, (2, 3, 2)).astype(np.float16)
        self.weights = nnx.Variable(bnn.QuantizedArray(codes, scale, block_size=16, offset=offset))

    def __call__(self, x):
        return bnn.matmul(x.reshape(2, 48), self.weights.get_value())


def converted_linen(init):
    """The module and its variables."""
    options = {"kernel_init": init, "bias_init": positive}
    module = nn.Sequential([nn.Conv(40, (3, 3), **options), nn.relu, nn.Dense(2, **options)])
    variables = module.init(nnx.Rngs(0)(), X)
    quantizers = {"kernel_quantizer": Uniform(4, block_size=32), "input_quantizer": Uniform(8)}
    return bnn.calibrate(*bnn.convert(module, variables, example=X, **quantizers), [X])


def affine(init):
    """Calibrated zero points and offsets, and one bit of an input that is never negative."""
    options = {"kernel_init": init, "bias_init": positive, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(nnx.Linear(3, 40, **options), nnx.relu, nnx.Linear(40, 2, **options))
    weights, inputs = Uniform(4, 16, "minmax", "float16"), Uniform(8, calibration="minmax")
    low = bnn.convert(model, kernel_quantizer=weights, input_quantizer=inputs)
    last = {"input_quantizer": Uniform(1), "where": lambda path, _: path == ("layers", 2)}
    return bnn.calibrate(bnn.convert(low, kernel_quantizer=Uniform(8), **last), [X])


def tied(init):
    options = {"kernel_init": init, "kernel_quantizer": Uniform(4), "rngs": nnx.Rngs(0)}
    first, second = (layers.Linear(3, 3, **options) for _ in range(2))
    second.kernel = first.kernel
    return nnx.Sequential(first, second)


def shaped_floats(init):
    """A kernel that stays in float, in another shape than its product takes."""
    options = {"kernel_init": init, "kernel_quantizer": jnp.tanh, "rngs": nnx.Rngs(0)}
    return layers.Einsum("bhwc,dc->bhwd", (3, 3), **options)


def learned_linen(init):
    quantizers = {"input_quantizer": RSign(), "kernel_quantizer": Lsq(3), "kernel_init": init}
    first = layers.linen.DenseGeneral((2, 3), **quantizers)
    second = layers.linen.Dense(4, input_quantizer=Lsq(4), kernel_init=init)
    last = layers.linen.Dense(2, kernel_quantizer=jnp.tanh, kernel_init=init)
    module = nn.Sequential([first, second, last])
    return module, module.init(nnx.Rngs(0)(), X)


class _Step(nn.Module):
    init_weights: object

    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(3, kernel_init=self.init_weights, bias_init=positive)(x), None


class _Stack(nn.Module):
    init_weights: object

    @nn.compact
    def __call__(self, x):
        scanned = nn.scan(_Step, {"params": 0}, split_rngs={"params": True}, length=2)
        return scanned(self.init_weights)(x, None)[0]


def stacked_linen(init):
    variables = _Stack(init).init(nnx.Rngs(0)(), X)
    quantizers = {"kernel_quantizer": Uniform(4), "input_quantizer": Uniform(8)}
    return bnn.calibrate(*bnn.convert(_Stack(init), variables, example=X, **quantizers), [X])


NNX_MODELS = {
    "blocks": blocks,
    "shaped": Shaped,
    "learned": Learned,
    "calibrated": calibrated,
    "language_model": LanguageModel,
    "own_blocks": OwnBlocks,
    "affine": affine,
    "tied": tied,
    "shaped_floats": shaped_floats,
}
LINEN_MODELS = {
    "converted_linen": converted_linen,
    "learned_linen": learned_linen,
    "stacked_linen": stacked_linen,
}

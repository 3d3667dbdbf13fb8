"""What the networks share."""

import functools

from flax import nnx

from bnnjax import layers

FloatConv = functools.partial(
    layers.Conv, input_quantizer=None, kernel_quantizer=None, use_bias=False
)


class Fixed(nnx.Variable):
    """A weight that is not trained. Not a `Param`, so optimizers pass it by."""


def fix(module: nnx.Module) -> None:
    """Takes a layer's own parameters out of training."""
    for name, value in list(vars(module).items()):
        if isinstance(value, nnx.Param):
            setattr(module, name, Fixed(value.get_value()))


def use_float_weights(model: nnx.Module) -> None:
    """For the first stage of training, in which only the activations are binary."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, layers.Conv | layers.Linear):
            layer.kernel_quantizer = None


def head(features: int, num_classes: int | None, rngs: nnx.Rngs) -> layers.Linear | None:
    if num_classes is None:
        return None
    return layers.Linear(
        features, num_classes, input_quantizer=None, kernel_quantizer=None, rngs=rngs
    )

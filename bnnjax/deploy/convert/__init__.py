"""Turns a float Flax model into one whose layers are quantized."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn
from flax import nnx

from bnnjax.deploy._freeze import is_linen_pair
from bnnjax.deploy.convert import _linen, _nnx
from bnnjax.deploy.convert._request import Request
from bnnjax.layers import _quantizers
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.quant import Uniform

_EIGHT_BITS = Uniform(8)


def convert(
    model: Any,
    variables: Any = None,
    *,
    kernel_quantizer: AnyQuantizer = _EIGHT_BITS,
    input_quantizer: AnyQuantizer = None,
    where: Callable[[tuple[Any, ...], Any], bool] | None = None,
    example: Any = None,
) -> Any:
    """A trainable copy of `model` with the same weights, in which Flax's layers are ours.

    Those are the dense layers of any kind, the convolutions and the embeddings. Layers that are
    ours already get the new quantizers, so converting again gives mixed precision.

    >>> from bnnjax import freeze
    >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> low = convert(model, kernel_quantizer=Uniform(4))
    >>> freeze(low).layers[0].kernel.nbytes
    2048

    Args:
        model: An NNX module, a linen module, or `(module, variables)`.
        variables: For a linen module, its variables. The result is then `(module, variables)`.
        kernel_quantizer: For the weights. Each layer gets its own copy of one that has state.
        input_quantizer: The same for the layers' inputs. None leaves them in float.
        where: Takes a layer's path, as a tuple, and the layer, and says whether to convert it. By
            default all are.
        example: For linen, an input of the module, or a tuple of its arguments. It is traced and
            not run. Without one, the layers are told from the names and shapes in the params,
            which is not enough for `nn.Einsum` or a `nn.DenseGeneral` over unusual axes.

    Raises:
        ValueError: If no layer is chosen, or one that has no quantized form. It names the layer.
    """
    if callable(variables):  # convert(model, Uniform(4))
        variables, kernel_quantizer = None, variables
    _quantizers.check("kernel_quantizer", kernel_quantizer)
    _quantizers.check("input_quantizer", input_quantizer)
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a path and a layer, or None, got {where!r}.")
    request = Request(kernel_quantizer, input_quantizer, where)
    if is_linen_pair(model) and variables is None:
        model, variables = model
    if isinstance(model, nnx.Module) and variables is None:
        return _nnx.convert(model, request)
    if isinstance(model, nn.Module) and isinstance(variables, Mapping) and "params" in variables:
        return _linen.convert(model, variables, request, example)
    given = type(model).__name__ + ("" if variables is None else f" and {type(variables).__name__}")
    raise TypeError(
        "convert takes an NNX module, or a linen module and its variables, {'params': ...}, "
        f"got {given}."
    )

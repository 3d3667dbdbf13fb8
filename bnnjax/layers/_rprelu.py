"""ReActNet's activation function."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

from bnnjax._core import _inputs
from bnnjax._core._scales import with_rank
from bnnjax.layers._functional import as_input

INITIAL = {"input_shift": 0.0, "slope": 0.25, "output_shift": 0.0}


def rprelu(x: jax.Array, dtype: Dtype | None, *parameters: jax.Array) -> jax.Array:
    if x.shape[-1:] != (features := parameters[0].shape):
        raise ValueError(f"inputs must end in an axis of shape {features}, got shape {x.shape}.")
    with jax.numpy_dtype_promotion("standard"):
        dtype = dtype or jnp.result_type(x, *parameters)
    before, slope, after = (with_rank(p.astype(dtype), x.ndim) for p in parameters)
    x = x.astype(dtype) - before
    return jnp.where(x >= 0, x, slope * x) + after


class RPReLU(nnx.Module):
    """`prelu(x - input_shift) + output_shift`, with both shifts and the slope learned per channel.

    >>> RPReLU(2)([-4.0, 4.0]).tolist()
    [-1.0, 4.0]

    It needs no random numbers, and takes `rngs` only to be built like other layers.
    """

    def __init__(
        self,
        features: int,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.features, self.dtype = _inputs.as_int(features, "features", minimum=0), dtype
        for name, value in INITIAL.items():
            setattr(self, name, nnx.Param(jnp.full(self.features, value, param_dtype)))

    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        parameters = (getattr(self, name).get_value() for name in INITIAL)
        return rprelu(as_input(inputs, 1), self.dtype, *parameters)

"""BitNet's dense layer, which may normalize its input, and keeps the input's dtype."""

from typing import Any

import jax
from flax import nnx

from bnnjax._core._inputs import ArrayLike
from bnnjax.layers._nnx import Linear
from bnnjax.quant._numeric import floats


class BitLinear(Linear):
    rms_norm: nnx.RMSNorm | None = None

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = floats(inputs, "inputs")
        if self.rms_norm is not None:
            x = self.rms_norm(x).astype(x.dtype)
        return super().__call__(x, out_sharding).astype(x.dtype)

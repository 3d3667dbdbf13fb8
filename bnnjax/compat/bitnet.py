"""BitNet b1.58 layers from Hugging Face checkpoints."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax._core import _inputs, _scales
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.layers._nnx import freeze_layer

__all__ = ["linear"]


def linear(
    weight: ArrayLike,
    weight_scale: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    linear_class: Literal["bitlinear", "autobitlinear"],
) -> layers.Linear:
    """A frozen `Linear` with ternary weights and int8 activations per token.

    >>> linear(np.uint8([[152], [9]]), 2.0, linear_class="autobitlinear")([1.0]).round().tolist()
    [-2.0, 0.0, 2.0, 2.0, 0.0, -2.0, 2.0, -2.0]

    Args:
        weight: uint8 [out / 4, in]. Bit pair `i` of row `r` holds `w + 1` for output
            `i * out / 4 + r`.
        weight_scale: The checkpoint's one scale for this weight.
        bias: [out], if the checkpoint has one.
        linear_class: As in the checkpoint's `quantization_config`, where its absence means
            `"bitlinear"`. That one divides by `weight_scale`, and `"autobitlinear"` multiplies.
    """
    divides = one_of(linear_class, "linear_class", ("bitlinear", "autobitlinear")) == "bitlinear"
    scale = _inputs.as_array(weight_scale, "weight_scale")
    if scale.size != 1:
        raise ValueError(f"weight_scale must be one number, got shape {scale.shape}.")
    number = _scales.checked_scale(float(scale.reshape(())), (), "weight_scale")
    kernel = _ternary(weight)
    offsets = None if bias is None else _inputs.as_array(bias, "bias")
    if offsets is not None and offsets.shape != kernel.shape[1:]:
        raise ValueError(f"bias must have shape {kernel.shape[1:]}, got {offsets.shape}.")
    layer = layers.Linear(
        *kernel.shape,
        input_quantizer=quant.AbsmaxInt8(),
        kernel_quantizer=quant.AbsmeanTernary(),
        use_bias=bias is not None,
        kernel_init=lambda *_: jnp.asarray(kernel, jnp.float32),
        bias_init=lambda *_: jnp.asarray(offsets, jnp.float32),
        rngs=nnx.Rngs(0),
    )
    freeze_layer(layer)  # keeps the codes, whose mean magnitude is at most 1
    step = jnp.full((1, 1), 1 / number if divides else number, jnp.float32)
    nnx.update(layer, {"kernel_scale": step})
    return layer


def _ternary(weight: ArrayLike) -> np.ndarray:
    """The weights as [in, out]."""
    packed = np.asarray(_inputs.as_array(weight, "weight"))
    is_bytes = packed.dtype.kind in "iu" and ((packed >= 0) & (packed <= 255)).all()
    if not is_bytes or packed.ndim != 2:
        raise TypeError(
            f"weight must be packed uint8 [out / 4, in], got {packed.dtype} of shape "
            f"{packed.shape}. Float master weights go, transposed, into a Linear with "
            "quant.AbsmaxInt8() and quant.AbsmeanTernary()."
        )
    pairs = np.concatenate([(packed >> 2 * i) & 3 for i in range(4)]).astype(np.int8)
    if (pairs == 3).any():
        raise ValueError("weight holds the bit pair 3, so it is not ternary in BitNet's layout.")
    return pairs.T - 1

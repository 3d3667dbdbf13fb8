"""Makes BitNet's layer from a checkpoint's tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import quant
from bnnjax._core import _inputs, _scales
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.arrays import PackedArray
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.compat import _planes
from bnnjax.layers._bitlinear import BitLinear
from bnnjax.layers._nnx import frozen_layer
from bnnjax.quant._training import TERNARY


def scaled_layer(
    weights: np.ndarray, weight_scale: Any, bias: Any, linear_class: Any, input_quantizer: Any
) -> BitLinear:
    """A frozen layer from ternary int8 weights [out, in], and a checkpoint's scale and bias."""
    divides = one_of(linear_class, "linear_class", ("bitlinear", "autobitlinear")) == "bitlinear"
    scale = _inputs.as_array(weight_scale, "weight_scale")
    if scale.size != 1:
        raise ValueError(f"weight_scale must be one number, got shape {scale.shape}.")
    number = _scales.checked_scale(float(scale.reshape(())), (), "weight_scale")
    offsets = _vector(bias, "bias", len(weights), 0) * (1 if divides else number)
    words = _planes.words_of(weights.view(np.uint8), TERNARY.bits).T
    codes = PackedArray(jnp.asarray(words), weights.shape[1], TERNARY.bits, TERNARY.encoding, -2)
    return frozen_layer(
        BitLinear,
        unchecked_quantized(codes, 1 / number if divides else number),
        *codes.shape,
        input_quantizer=input_quantizer,
        kernel_quantizer=quant.AbsmeanTernary(),
        use_bias=bias is not None,
        bias_init=lambda *_: offsets,
    )


def add_norm(layer: BitLinear, gains: ArrayLike | None, epsilon: float) -> None:
    layer.rms_norm = nnx.RMSNorm(
        layer.in_features,
        epsilon=float(_scales.checked_scale(epsilon, (), "rms_norm_eps")),
        scale_init=lambda *_: _vector(gains, "rms_norm_weight", layer.in_features, 1),
        rngs=nnx.Rngs(0),
    )


def _vector(value: ArrayLike | None, name: str, length: int, default: float) -> jax.Array:
    array = np.full(length, default) if value is None else _inputs.as_array(value, name)
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape {(length,)}, got {array.shape}.")
    return jnp.asarray(array, jnp.float32)


def unpacked(weight: ArrayLike) -> np.ndarray:
    """The weights as int8 [out, in]."""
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
    return pairs - 1

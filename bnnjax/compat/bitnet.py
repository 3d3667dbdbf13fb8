"""BitNet b1.58 layers from Hugging Face checkpoints."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax._core import _inputs, _scales
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax.layers._nnx_freezing import freeze_layer
from bnnjax.quant._numeric import floats

__all__ = ["linear"]


class _BitLinear(layers.Linear):
    rms_norm: nnx.RMSNorm | None = None

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = floats(inputs, "inputs")
        if self.rms_norm is not None:
            x = self.rms_norm(x).astype(x.dtype)
        return super().__call__(x, out_sharding).astype(x.dtype)


def linear(
    weight: ArrayLike,
    weight_scale: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    linear_class: Literal["bitlinear", "autobitlinear"],
    use_rms_norm: bool = False,
    rms_norm_weight: ArrayLike | None = None,
    rms_norm_eps: float = 1e-6,
) -> layers.Linear:
    """A frozen `Linear` with ternary weights and int8 activations per token.

    As in `transformers`, its result has the dtype of its input.

    >>> linear(np.uint8([[152], [9]]), 2.0, linear_class="autobitlinear")([1.0]).round().tolist()
    [-2.0, 0.0, 2.0, 2.0, 0.0, -2.0, 2.0, -2.0]

    Args:
        weight: uint8 [out / 4, in]. Bit pair `i` of row `r` holds `w + 1` for output
            `i * out / 4 + r`.
        weight_scale: The checkpoint's one scale for this weight.
        bias: [out], if the checkpoint has one.
        linear_class: As in the checkpoint's `quantization_config`, where its absence means
            `"bitlinear"`. That one divides by `weight_scale`, and `"autobitlinear"` multiplies
            by it, the bias included.
        use_rms_norm: As in the `quantization_config`: the input passes through an RMSNorm first.
        rms_norm_weight: [in], the checkpoint's `rms_norm.weight` for this layer. By default, ones.
        rms_norm_eps: As in the `quantization_config`.
    """
    divides = one_of(linear_class, "linear_class", ("bitlinear", "autobitlinear")) == "bitlinear"
    scale = _inputs.as_array(weight_scale, "weight_scale")
    if scale.size != 1:
        raise ValueError(f"weight_scale must be one number, got shape {scale.shape}.")
    number = _scales.checked_scale(float(scale.reshape(())), (), "weight_scale")
    kernel = _ternary(weight)
    offsets = _vector(bias, "bias", kernel.shape[1], 0) * (1 if divides else number)
    layer = _BitLinear(
        *kernel.shape,
        input_quantizer=quant.AbsmaxInt8(),
        kernel_quantizer=quant.AbsmeanTernary(),
        use_bias=bias is not None,
        kernel_init=lambda *_: jnp.asarray(kernel, jnp.float32),
        bias_init=lambda *_: offsets,
        rngs=nnx.Rngs(0),
    )
    if use_rms_norm:
        gains = _vector(rms_norm_weight, "rms_norm_weight", kernel.shape[0], 1)
        layer.rms_norm = nnx.RMSNorm(
            len(gains),
            epsilon=float(_scales.checked_scale(rms_norm_eps, (), "rms_norm_eps")),
            scale_init=lambda *_: gains,
            rngs=nnx.Rngs(0),
        )
    elif rms_norm_weight is not None:
        raise ValueError("rms_norm_weight is given, so use_rms_norm must be True.")
    freeze_layer(layer)  # keeps the codes, whose mean magnitude is at most 1
    step = jnp.full((1, 1), 1 / number if divides else number, jnp.float32)
    nnx.update(layer, {"kernel_scale": step})
    return layer


def _vector(value: ArrayLike | None, name: str, length: int, default: float) -> jax.Array:
    array = np.full(length, default) if value is None else _inputs.as_array(value, name)
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape {(length,)}, got {array.shape}.")
    return jnp.asarray(array, jnp.float32)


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

"""BitNet b1.58 layers from Hugging Face checkpoints."""

from typing import Literal

from bnnjax import layers, quant
from bnnjax._core._inputs import ArrayLike
from bnnjax.compat import _bitlinear

__all__ = ["linear"]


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

    >>> linear([[152], [9]], 2.0, linear_class="autobitlinear")([1.0]).round().tolist()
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
    ternary = _bitlinear.unpacked(weight)
    layer = _bitlinear.scaled_layer(ternary, weight_scale, bias, linear_class, quant.AbsmaxInt8())
    if use_rms_norm:
        _bitlinear.add_norm(layer, rms_norm_weight, rms_norm_eps)
    elif rms_norm_weight is not None:
        raise ValueError("rms_norm_weight is given, so use_rms_norm must be True.")
    return layer

"""A layer's settings as text. Saved files hold this text, so its wording cannot change."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.layers import _functional, _quantizers


def settings_of(layer: Any, kernel_shape: tuple[int, ...]) -> str:
    """What a layer computes that its weights do not show. Defaults are left out."""
    settings = [("input", _quantizers.name_of(layer.input_quantizer), "sign")]
    if taps := kernel_shape[:-2]:
        window = _functional.window_of(
            taps, taps, layer.strides, layer.padding, layer.kernel_dilation
        )
        ones, padding = _joined(1 for _ in taps), layer.padding
        if not isinstance(padding, str):
            padding = _joined(f"{before}+{after}" for before, after in window.padding)
        settings += [
            ("strides", _joined(window.strides), ones),
            ("dilation", _joined(window.dilation), ones),
            ("groups", str(int(layer.feature_group_count)), "1"),
            ("padding", padding.lower(), "same"),
            ("pad_value", str(float(layer.pad_value)), "0.0"),
            ("transposed", str(hasattr(layer, "transpose_kernel")), "False"),
        ]
    return "".join(f", {name} {value}" for name, value, default in settings if value != default)


def input_codes_of(layer: Any, kernel_shape: tuple[int, ...]) -> str:
    """The width of a custom input quantizer's codes, which its name does not tell."""
    quantizer = layer.input_quantizer
    if _quantizers.name_of(quantizer) != "custom" or not _quantizers.has_codes(quantizer):
        return ""
    *window, depth, _ = kernel_shape
    channels = depth * layer.feature_group_count if window else depth

    def encode(x: jax.Array) -> Any:
        if isinstance(quantizer, nn.Module):
            unbound = quantizer.clone(parent=None)
            return unbound.init_with_output(jax.random.key(0), x, -1, None, method="encode")[0]
        return _quantizers.encode(quantizer, x, -1, None)

    try:
        encoded = jax.eval_shape(encode, jax.ShapeDtypeStruct((1, *window, channels), np.float32))
    except Exception:  # it takes inputs of a shape that the layer does not know
        return ""
    if not isinstance(encoded, QuantizedArray):
        return f", input codes {kind_of(encoded)}"
    blocks = f" in blocks of {encoded.block_size}" if encoded.block_size else ""
    return f", input codes {kind_of(encoded.codes)}{blocks}"


def _joined(values: Iterable[Any]) -> str:
    return "x".join(map(str, values))

"""A layer's settings as text. Saved files hold this text, so its wording cannot change."""

from collections.abc import Iterable
from typing import Any

from bnnjax.layers import _functional
from bnnjax.layers._kernel import quantizer_name


def settings_of(layer: Any, kernel_shape: tuple[int, ...]) -> str:
    """What a layer computes that its weights do not show. Defaults are left out."""
    settings = [("input", quantizer_name(layer.input_quantizer), "sign")]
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
        ]
    return "".join(f", {name} {value}" for name, value, default in settings if value != default)


def _joined(values: Iterable[Any]) -> str:
    return "x".join(map(str, values))

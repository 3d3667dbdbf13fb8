"""What a layer computes that the shapes of its weights do not show. Files hold these."""

from typing import Any

import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._window import Window

# Only layers from these modules are read. A user's own may give the same names other meanings.
_KNOWN = ("flax.linen.linear", "flax.nnx.nn", "bnnjax.layers")
# The settings of norms and of einsum layers.
_PLAIN = ("epsilon", "num_groups", "einsum_str")
_PER_AXIS = ("strides", "kernel_dilation", "input_dilation")


def settings_of(layer: Any) -> dict[str, Any]:
    """For one of our layers or of Flax's, in NNX or linen. Defaults are left out."""
    if not any(kind.__module__.startswith(_KNOWN) for kind in type(layer).__mro__):
        return {}
    settings: dict[str, Any] = {name: getattr(layer, name, None) for name in _PLAIN}
    if settings["einsum_str"]:
        settings["einsum_str"] = settings["einsum_str"].replace(" ", "")
    if settings["epsilon"] is not None:
        settings["epsilon"] = float(np.float32(settings["epsilon"]))
    if (size := getattr(layer, "kernel_size", None)) is not None:
        taps = tuple(size) if _inputs.is_sequence(size) else (size,)
        for name in _PER_AXIS:
            given = getattr(layer, name, None)
            steps = _inputs.per_axis(1 if given is None else given, name, len(taps))
            settings[name] = steps if max(steps) > 1 else None
        if isinstance(padding := layer.padding, str):
            settings["padding"] = None if padding.upper() == "SAME" else padding.upper()
        else:
            settings["padding"] = Window.over(taps, taps, 1, padding, 1).padding
        groups = int(getattr(layer, "feature_group_count", 1))
        settings["feature_group_count"] = groups if groups > 1 else None
        settings["pad_value"] = float(getattr(layer, "pad_value", 0)) or None
        settings["transpose_kernel"] = getattr(layer, "transpose_kernel", None)
    return {name: value for name, value in settings.items() if value is not None}

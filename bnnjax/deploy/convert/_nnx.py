"""Replaces the layers in a copy of an NNX model. The new ones take over the old ones' variables."""

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np
from flax import nnx

from bnnjax import layers
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import KERNEL
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert._defaults import DEFAULTS, naming
from bnnjax.layers._nnx import QuantizedLayer, no_weights

OURS: dict[type, type[QuantizedLayer]] = {
    nnx.Linear: layers.Linear,
    nnx.LinearGeneral: layers.LinearGeneral,
    nnx.Einsum: layers.Einsum,
    nnx.Conv: layers.Conv,
    nnx.ConvTranspose: layers.ConvTranspose,
    nnx.Embed: layers.Embed,
}

# Our layers lack these, so a layer can be converted only if it leaves them at Flax's defaults.
_LACKING = (
    "mask",
    "input_dilation",
    "dot_general",
    "dot_general_cls",
    "conv_general_dilated",
    "conv_general_dilated_cls",
    "einsum_op",
    "promote_dtype",
    "preferred_element_type",
)


def offered(copy: Copy) -> dict[Path, nnx.Module]:
    return {path: x for path, x in copy.modules if isinstance(x, (*OURS, QuantizedLayer))}


def swap_in_twins(copy: Copy, paths: Collection[Path]) -> None:
    modules = dict(copy.modules)

    def replaced(path: Path, layer: nnx.Module) -> nnx.Module:
        if path not in paths:
            return layer
        with naming(path):
            if isinstance(owner := modules.get(path[:-1]), nnx.WeightNorm | nnx.SpectralNorm):
                raise ValueError(f"its {type(owner).__name__} rewrites its kernel in every call.")
            return layer if isinstance(layer, QuantizedLayer) else twin(layer)

    copy.map_modules(replaced)


def twin(layer: nnx.Module, kind: type[QuantizedLayer] | None = None) -> QuantizedLayer:
    """Our layer, or one of this `kind`, with the settings and the variables of Flax's."""
    base = next(base for base in OURS if isinstance(layer, base))
    if type(layer) is not base:
        raise ValueError(f"{type(layer).__name__} is a subclass of nnx.{base.__name__}.")
    _require_defaults(layer, base)
    ours: Any = kind or OURS[base]
    names = inspect.signature(ours.__init__).parameters
    settings = {name: value for name, value in vars(layer).items() if name in names}
    settings |= {name: no_weights for name in names if name.endswith("_init")}
    result = ours(**settings, **dict.fromkeys(DEFAULTS), rngs=nnx.Rngs(0))
    for name, value in vars(layer).items():
        if isinstance(value, nnx.Variable | nnx.Module):
            setattr(result, name, value)
    # Set the kernel's quantizer last, because its state is stacked as the kernel is.
    result.kernel_quantizer = DEFAULTS[KERNEL]
    return result


def _require_defaults(layer: Any, flax_class: type) -> None:
    parameters = inspect.signature(flax_class.__init__).parameters  # type: ignore[misc]
    for name in _LACKING:
        value = getattr(layer, name, None)
        if name not in parameters or value is None or value is parameters[name].default:
            continue
        if name != "input_dilation" or np.any(np.asarray(value) != 1):
            raise ValueError(f"it has a {name}, which quantized layers lack.")

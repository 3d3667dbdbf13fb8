"""What NNX and linen have in common when one of our layers stands in for one of Flax's."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from bnnjax._core._inputs import shown
from bnnjax.deploy._sites import INPUT, KERNEL
from bnnjax.deploy._walk import Path, dotted
from bnnjax.quant import Uniform

DEFAULTS = {INPUT: None, KERNEL: Uniform(8)}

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


def name_of(path: Path) -> str:
    return shown(dotted(path)) or "(the model itself)"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot convert the layer {name_of(path)}: {error} To leave it as it is, pass where="
            f"lambda path, layer: path != {path!r:.160}."
        ) from error


def require_defaults(layer: Any, flax_class: type) -> None:
    parameters = inspect.signature(flax_class.__init__).parameters  # type: ignore[misc]
    for name in _LACKING:
        value = getattr(layer, name, None)
        if name not in parameters or value is None or value is parameters[name].default:
            continue
        if name != "input_dilation" or np.any(np.asarray(value) != 1):
            raise ValueError(f"it has a {name}, which quantized layers lack.")

"""What a call of `convert` asks for, and which of Flax's settings our layers can follow."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnnjax.layers._quantizers import AnyQuantizer

Path = tuple[Any, ...]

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


class Request(NamedTuple):
    kernel_quantizer: AnyQuantizer
    input_quantizer: AnyQuantizer
    where: Callable[[Path, Any], bool] | None

    def chooses(self, path: Path, layer: Any) -> bool:
        return self.where is None or bool(self.where(path, layer))


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "(the model itself)"


def require_some(chosen: Sequence[Any], offered: Sequence[Path]) -> None:
    if chosen:
        return
    if not offered:
        raise ValueError("model has no dense, convolution or embedding layer to convert.")
    more = f", and {len(offered) - 3} more" if len(offered) > 3 else ""
    raise ValueError(
        f"where chose no layer. It was given the paths {', '.join(map(repr, offered[:3]))}{more}."
    )


def warn_of_moved_weights() -> None:
    warnings.warn(
        "A layer that is being converted was calibrated, which moved its weights for the quantizer "
        "that it had. Convert the float model to all its precisions first, and calibrate last.",
        stacklevel=2,
    )


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot convert the layer {name_of(path)}: {error} To leave it in float, pass where="
            f"lambda path, layer: path != {path!r}."
        ) from error


def require_defaults(layer: Any, flax_class: type) -> None:
    parameters = inspect.signature(flax_class.__init__).parameters  # type: ignore[misc]
    for name in _LACKING:
        value = getattr(layer, name, None)
        if name not in parameters or value is None or value is parameters[name].default:
            continue
        if name != "input_dilation" or np.any(np.asarray(value) != 1):
            raise ValueError(f"it has a {name}, which quantized layers lack.")

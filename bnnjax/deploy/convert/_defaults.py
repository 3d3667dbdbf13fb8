"""The quantizers that `convert` chooses, and how it names a layer that it cannot convert."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from bnnjax._core._inputs import shown
from bnnjax._core._scales import is_visible
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.deploy._walk import Path, dotted
from bnnjax.quant import Uniform

DEFAULTS = {INPUT: None, KERNEL: Uniform(8)}
_BLOCK = 32


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot convert the layer {shown(dotted(path)) or '(the model itself)'}: {error} "
            f"To leave it as it is, pass where=lambda path, layer: path != {path!r:.160}."
        ) from error


def for_bits(bits: int, site: Site) -> dict[str, Uniform]:
    """Quantizers that are accurate and fast, once they are calibrated."""
    *window, depth, _ = site.arrangement.product_shape
    # Short sums and tables gain little from fewer bits, and lose the most.
    is_narrow = bits < 8 and depth >= _BLOCK and site.weight != "embedding"
    kernel = Uniform(bits, _BLOCK, "minmax", _scale_dtype(site)) if is_narrow else Uniform(8)
    # Where the weights have blocks, blocks in a dense layer's input cost nothing more.
    return {INPUT: Uniform(8, _BLOCK if is_narrow and not window else None), KERNEL: kernel}


def _scale_dtype(site: Site) -> str:
    """float16, unless the weights are too small or too large for it."""
    if not (isinstance(site.kernel, jax.Array | np.ndarray) and is_visible(site.kernel)):
        return "float16"
    peak = float(abs(np.asarray(site.kernel)).max(initial=0))
    return "float16" if peak == 0 or 2**-10 <= peak <= 2**12 else "float32"

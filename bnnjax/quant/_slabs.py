"""Works through big weights a slab at a time, so that no step copies them whole."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _inputs, _scales
from bnnjax._core._blocks import block_count

_SLAB_ELEMENTS = 2**22


def are_needed(x: Any) -> bool:
    """Whether `x` is big, and at hand on one device."""
    is_local = isinstance(x, np.ndarray) or (not _inputs.is_traced(x) and len(x.devices()) == 1)
    return is_local and x.size > _SLAB_ELEMENTS


def mapped(function: Callable[..., Any], axis: int, x: Any, *parts: Any, unit: int = 1) -> Any:
    """`function(x, *parts)` on slabs along `axis`, joined. A slab's length is a multiple of `unit`.

    The parts are numbers, or arrays of the rank of `x` that are as long on that axis or broadcast.
    """
    length = x.shape[axis]
    step = unit * block_count(max(length * _SLAB_ELEMENTS // x.size, 1), unit)

    def slab(array: Any, start: int) -> Any:
        if _scales.is_static(array) or array.shape[axis] == 1:
            return array
        return array[(slice(None),) * axis + (slice(start, start + step),)]

    # Waiting for each keeps the slabs from piling up in the queue.
    results = [
        jax.block_until_ready(function(*(slab(array, start) for array in (x, *parts))))
        for start in range(0, length, step)
    ]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *results)

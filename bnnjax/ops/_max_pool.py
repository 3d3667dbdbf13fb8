"""`max_pool` on packed values."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from bnnjax._core import _bits
from bnnjax._core._code import Code
from bnnjax._core._window import Padding, Window
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import checked_code


def max_pool(
    x: PackedArray,
    window: int | Sequence[int],
    strides: int | Sequence[int],
    padding: Padding = "VALID",
) -> PackedArray:
    """The largest value in each window, still packed. Padding never wins.

    >>> from bnnjax import pack, unpack
    >>> unpack(max_pool(pack([[[-1], [1], [-1], [-1]]]), window=2, strides=2)).ravel()
    Array([ 1, -1], dtype=int32)

    Args:
        x: [N, *spatial, C] with 1 to 3 spatial axes, packed on axis -1.
        window: The window's length: an int, or one per spatial axis.
        strides: The step between windows: an int, or one per spatial axis.
        padding: As in `conv`.
    """
    code = checked_code(x, "x", axis=-1)
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be [N, *spatial, C] with 1 to 3 spatial axes, got {x.shape}.")
    geometry = Window.over(x.shape[1:-1], window, strides, padding)
    if geometry.crops:
        raise ValueError(f"padding must be at least 0, got {padding!r}: slice x to crop it.")
    return PackedArray(_pool(x.words, code, x.size, geometry), x.size, x.bits, x.encoding, -1)


@jax.jit(static_argnums=(1, 2, 3))
def _pool(words: jax.Array, code: Code, size: int, window: Window) -> jax.Array:
    geometry = (1, *window.shape, 1), (1, *window.strides, 1), ((0, 0), *window.padding, (0, 0))
    if code.bits == 1 and code.plane_weights[0] > 0:
        return lax.reduce_window(words, np.uint32(0), lax.bitwise_or, *geometry)
    values = _bits.unpack_values(words, code, size, -1)
    pooled = lax.reduce_window(values, np.int32(-(2**31)), lax.max, *geometry)
    return _bits.pack_values(pooled, code, -1)

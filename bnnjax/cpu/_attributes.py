"""Parts of a problem, as ffi/ reads them. Exported programs hold these, so they are fixed."""

from typing import get_args

import numpy as np

from bnnjax._core._code import Code, Encoding
from bnnjax._core._window import Window


def of_code(code: Code | None) -> np.ndarray:
    return np.array([code.bits, get_args(Encoding).index(code.encoding)] if code else [], np.int64)


def of_window(window: Window | None) -> np.ndarray:
    axes = zip(window.strides, window.dilation, window.padding, strict=True) if window else ()
    return np.array([(stride, gap, *edges) for stride, gap, edges in axes], np.int64).reshape(-1)


def largest_pattern(limit: float, dtype: np.dtype) -> np.uint32:
    """The bits of the largest number of this dtype that is at most `limit`, read as a float32."""
    with np.errstate(over="ignore"):
        nearest = np.float32(limit).astype(dtype)
        is_above = np.float32(nearest) > np.float32(limit)
    return np.uint32(nearest.view(f"uint{8 * dtype.itemsize}")) - np.uint32(is_above)

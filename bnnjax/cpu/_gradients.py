"""The backward pass on the native kernels. driver/gradient.cc has the method."""

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._gradient import Gradient
from bnnjax._core._problem import Operands, Shaped
from bnnjax.cpu import _attributes

_FEWEST_CHANNELS = 16  # the kernels work on whole words of input channels
_MOST_TAPS = 64  # the kernels keep a word of sums for every tap in the cache


def refusal(problem: Gradient, operands: Shaped) -> str | None:
    cotangent, _ = problem.cotangent_and_words(operands)
    if cotangent.dtype.itemsize > 4:
        return "its backward pass works in float32"
    if problem.window.crops:
        return "its backward pass takes no negative padding"
    if problem.depth < _FEWEST_CHANNELS or problem.window.taps > _MOST_TAPS:
        return f"its backward pass takes {_FEWEST_CHANNELS} channels or more, and {_MOST_TAPS} taps"
    return None


def compute(problem: Gradient, operands: Operands) -> jax.Array:
    cotangent, words = problem.cotangent_and_words(operands)
    (result,), cotangent = problem.results(operands), cotangent.astype(np.float32)
    gradient = jax.ffi.ffi_call("bnnjax_gradient", result.update(dtype=np.float32))(
        cotangent,
        words,
        of_kernel=np.bool_(problem.of_kernel),
        code=_attributes.of_code(problem.code),
        window=_attributes.of_window(problem.window),
    )
    # The kernel reads padding as a clear bit, which may stand for another value.
    missing = problem.pad_value - problem.code.offset
    if problem.of_kernel and problem.window.is_padded and missing:
        gradient += missing * _sums_over_padding(problem, cotangent)
    return gradient.astype(result.dtype)


def _sums_over_padding(problem: Gradient, cotangent: jax.Array) -> jax.Array:
    """[*window, 1, O]: for each tap, the sum of the cotangent where that tap is off the image."""
    window, sums = problem.window, cotangent.sum(0)
    is_outside = window.patches(jnp.zeros((1, *problem.image, 1), np.float32), pad_value=1)
    pixels = tuple(range(window.rank))
    totals = jnp.tensordot(is_outside[0, ..., 0], sums, (pixels, pixels), precision="highest")
    return totals.reshape(*window.shape, 1, -1)

"""Operations on packed arrays. Each returns exactly what it would on the unpacked integers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _bits, _inputs
from bnnjax._core._code import Code
from bnnjax._core._problem import Binarize
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch import _primitives
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, checked_code
from bnnjax.ops import _products


def binarize(
    x: _inputs.ArrayLike, axis: int = -1, implementation: Implementation | None = None
) -> PackedArray:
    """Packs +1 where `x >= 0` and -1 elsewhere, at one bit per element.

    0.0 and -0.0 give +1. NaN and negative denormals give -1.

    >>> from bnnjax import unpack
    >>> unpack(binarize([0.5, -0.0, -2.0]))
    Array([ 1,  1, -1], dtype=int32)

    Args:
        x: Real numbers.
        axis: The axis to pack: -1 for activations, -2 for weights.
        implementation: The back end, as in `matmul`.
    """
    array = _inputs.as_array(x, "x")
    axis = _inputs.negative_axis(axis, array.ndim)
    if array.dtype == bool:
        raise TypeError(
            "x is bool, and both False and True are >= 0: use pack(2 * x - 1) for -1 and +1, "
            "or pack(x, encoding='unsigned') for 0 and 1."
        )
    if isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
        array = np.where(array >= 0, np.float32(1), np.float32(-1))  # narrowing could lose a sign
    elif not _inputs.is_float(array) or array.dtype.itemsize < 2:
        array = array.astype(np.float32)
    words = _primitives.bind(Binarize(axis), implementation, jnp.asarray(array))
    return PackedArray(words, array.shape[axis], 1, "bipolar", axis)


def matmul(
    a: _products.Activations, b: _products.Weights, implementation: Implementation | None = None
) -> jax.Array:
    """The matrix product `a @ b` with packed weights.

    >>> from bnnjax import pack
    >>> matmul(pack([3, 2, 1, 0], 2, "unsigned"), pack([[1], [-1], [1], [-1]], axis=-2))
    Array([2], dtype=int32)

    Args:
        a: Activations [..., K]: packed on axis -1, or a plain int8, uint8 or float array.
        b: Weights [K, N], packed on axis -2.
        implementation: `"xla"`, `"native"`, `"pallas_gpu"`, `"pallas_gpu_b1"` or `"pallas_tpu"`.
            A named back end runs the call or raises `NotImplementedError` with the reason. `None`
            picks the best one that covers it.

    Returns:
        [..., N]. Integer activations give int32, exactly; a sum that could overflow is refused.
        Float activations give their own dtype, accumulated in float32.

        Either operand may be a `QuantizedArray` of up to 8 bits whose scale and zero point are
        constant along K. The result is then real: float32, or the dtype of float activations.
    """
    return _products.matmul(a, b, implementation=implementation)


def conv(
    x: _products.Activations,
    kernel: _products.Weights,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    pad_value: float = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    implementation: Implementation | None = None,
) -> jax.Array:
    """A 1-D, 2-D or 3-D convolution (a cross-correlation, as in `lax`) with a packed kernel.

    >>> image, ones = binarize(np.ones((1, 3, 3, 1))), binarize(np.ones((3, 3, 1, 1)), axis=-2)
    >>> conv(image, ones)[0, :, :, 0].tolist()
    [[4, 6, 4], [6, 9, 6], [4, 6, 4]]

    Args:
        x: Activations [N, *spatial, C]: packed on axis -1, or a plain int8, uint8 or float array.
        kernel: Weights [*window, C / groups, O], packed on axis -2.
        strides: The step between windows: an int, or one per spatial axis.
        padding: `"SAME"`, `"VALID"`, `"CAUSAL"` (in front only), an int, or an int or a
            (before, after) pair per spatial axis.
        pad_value: 0, which is a true zero even for bipolar input, or a value that `x` can hold.
            For a `QuantizedArray` it is a real value, not a code.
        dilation: The step between the kernel's taps: an int, or one per spatial axis.
        groups: The number of channel groups; C for a depthwise convolution.
        implementation: The back end, as in `matmul`.

    Returns:
        [N, *output, O], with the dtype that `matmul` would give. As there, either operand may be
        a `QuantizedArray`.
    """
    return _products.conv(
        x,
        kernel,
        implementation=implementation,
        strides=strides,
        padding=padding,
        pad_value=pad_value,
        dilation=dilation,
        groups=groups,
    )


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
    return PackedArray(_pool(x.words, code, x.size, geometry), x.size, x.bits, x.encoding, -1)


@jax.jit(static_argnums=(1, 2, 3))
def _pool(words: jax.Array, code: Code, size: int, window: Window) -> jax.Array:
    geometry = (1, *window.shape, 1), (1, *window.strides, 1), ((0, 0), *window.padding, (0, 0))
    if code.bits == 1 and code.plane_weights[0] > 0:
        return lax.reduce_window(words, np.uint32(0), lax.bitwise_or, *geometry)
    values = _bits.unpack_values(words, code, size, -1)
    pooled = lax.reduce_window(values, np.int32(-(2**31)), lax.max, *geometry)
    return _bits.pack_values(pooled, code, -1)

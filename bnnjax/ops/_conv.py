"""`conv`: images by a packed kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bnnjax._core import _inputs
from bnnjax._core._code import Code, code_of
from bnnjax._core._problem import Conv
from bnnjax._core._stages import BoundStage
from bnnjax._core._window import Padding, Window
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._quantized import without_codebook
from bnnjax.ops import _block_scales, _operands, _product, _quantized
from bnnjax.ops._operands import Activations, Weights


def conv(
    x: Activations,
    kernel: Weights,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    pad_value: float = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    implementation: Implementation | None = None,
) -> jax.Array:
    """A 1-D, 2-D or 3-D convolution (a cross-correlation, as in `lax`) with a packed kernel.

    >>> from bnnjax import binarize
    >>> image, ones = binarize(np.ones((1, 3, 3, 1))), binarize(np.ones((3, 3, 1, 1)), axis=-2)
    >>> conv(image, ones)[0, :, :, 0].tolist()
    [[4, 6, 4], [6, 9, 6], [4, 6, 4]]

    Args:
        x: Activations [N, *spatial, C]: packed on axis -1, or a plain int8, uint8 or float array.
        kernel: Weights [*window, C / groups, O], packed on axis -2.
        strides: The step between windows: an int, or one per spatial axis.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, `"CAUSAL"` (in front only), an int, or an int
            or a (before, after) pair per spatial axis. Negative padding crops.
        pad_value: 0, which is a true zero even for bipolar input, or a value that `x` can hold.
            For a `QuantizedArray` it is a real value, not a code.
        dilation: The step between the kernel's taps: an int, or one per spatial axis.
        groups: The number of channel groups; C for a depthwise convolution.
        implementation: The back end, as in `matmul`.

    Returns:
        [N, *output, O], with the dtype that `matmul` would give. As there, either operand may be
        a `QuantizedArray`.
    """
    options = {"strides": strides, "padding": padding, "dilation": dilation}
    return staged_conv(
        x, kernel, None, implementation, pad_value=pad_value, groups=groups, **options
    )


def staged_conv(
    x: Activations,
    kernel: Weights,
    stage: BoundStage | None = None,
    implementation: str | None = None,
    *,
    strides: Any = 1,
    padding: Padding = "SAME",
    pad_value: float = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> jax.Array:
    """`conv` with an output stage, for layers."""
    groups = _inputs.as_int(groups, "groups", minimum=1)
    x, kernel = _block_scales.as_kernel_takes(x, groups), without_codebook(kernel)
    lhs = _operands.activations(x, "x")
    x = x if isinstance(x, Weights) else lhs.data
    rhs, code = _operands.weights(kernel, "kernel")
    if not 3 <= kernel.ndim <= 5 or len(lhs.shape) != kernel.ndim or 0 in kernel.shape[:-2]:
        raise ValueError(
            "x must be [N, *spatial, C] and kernel [*window, C / groups, O], with the same 1 to 3 "
            f"spatial axes and no empty window, got shapes {lhs.shape} and {kernel.shape}."
        )
    if lhs.shape[-1] != groups * rhs.size or kernel.shape[-1] % groups:
        raise ValueError(
            f"With groups={groups}, kernel [*window, C / groups, O] of shape {kernel.shape} needs "
            f"{groups * rhs.size} channels in x and an O that groups divides, "
            f"got x of shape {lhs.shape}."
        )
    window = Window.over(lhs.shape[1:-1], kernel.shape[:-2], strides, padding, dilation)
    if window.crops:
        kept, window = window.cropping(lhs.shape[1:-1])
        x = x[:, *kept]
        lhs = _operands.activations(x, "x")
    pad_value, real_padding = _quantized.split_pad_value(one_pad_value(pad_value), x, kernel)
    problem = Conv(
        lhs=lhs.kind,
        rhs=code,
        depth=rhs.size,
        stage=lhs.default_stage,
        window=window,
        groups=groups,
        pad_value=_held_pad_value(pad_value, lhs.kind),
    )
    call = _product.Call(problem, implementation, lhs.data, rhs)
    if isinstance(x, QuantizedArray) or isinstance(kernel, QuantizedArray):
        _quantized.check_scales_fit(x, kernel, "x", "kernel")
        return _quantized.run(call, stage, _quantized.Factors(x, kernel, real_padding))
    return call.run(stage)


def one_pad_value(value: Any) -> float:
    if _inputs.is_traced(value) or (array := _inputs.as_array(value, "pad_value")).ndim:
        raise TypeError(f"pad_value must be one number (static under jit), got {value!r}.")
    return float(array)


def _held_pad_value(number: float, kind: Code | np.dtype) -> float:
    code = code_of(kind)
    if code is None:
        return float(np.array(number).astype(kind))  # type: ignore[arg-type]
    if number != 0 and not code.holds(number):
        raise ValueError(
            f"pad_value must be 0 or a value that {code} input holds ({code.describe_values()}), "
            f"got {number:g}."
        )
    return int(number)

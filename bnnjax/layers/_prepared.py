"""Layers on prepared weights: which layers get them, and the one call that several share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax import quant
from bnnjax._core import _scales
from bnnjax._core._dense import Dense, Matrix
from bnnjax._core._epilogue import MOST_BITS, Epilogue, Step
from bnnjax._core._problem import FloatConv
from bnnjax._core._window import NO_WINDOW
from bnnjax._dispatch import _primitives
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel, can_prepare
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._float_products import FloatConvTranspose, FloatProduct


class Rounding(NamedTuple):
    bits: int | None  # None for float
    block_size: int | None = None
    is_fixed: bool = False


def rounding_of(
    quantizer: AnyQuantizer, implementation: str | None, kernel: Any
) -> Rounding | None:
    """How a product with prepared weights would round this layer's input; None if it cannot."""
    if implementation not in (None, "native"):
        return None
    has_window = len(kernel.arrangement.product_shape) > 2
    if quantizer is None:
        return None if has_window else Rounding(None)
    if type(quantizer) is not quant.Uniform or quantizer.bits == 1:
        return None
    quantizer = quantizer._in_effect(kernel.ndim - len(kernel.arrangement.shape))
    own = Rounding(quantizer.bits, quantizer.block_size, bool(quantizer._chosen()))
    if (own.is_fixed or has_window) and (own.block_size or quantizer.bits <= MOST_BITS):
        return None  # so few bits are faster if they stay packed
    if own.is_fixed:  # the sums of 6-bit codes by a whole byte's range could overflow
        return None if (kernel._format.code.bits, own.bits) == (6, 8) else own
    return own if (quantizer.calibration, quantizer.scale_dtype) == ("absmax", "float32") else None


def prepared(kernel: Any, input_quantizer: AnyQuantizer, implementation: str | None) -> Any:
    """A layer's kernel, prepared if that makes the layer faster."""
    if type(kernel) is not PackedKernel or not can_prepare():
        return kernel
    words, rounding = kernel.words, rounding_of(input_quantizer, implementation, kernel)
    is_here = _scales.is_visible(words) and len(jax.typeof(words).sharding.mesh.shape) == 0
    if not (is_here and rounding and rounding.bits):  # many float rows are faster unprepared
        return kernel
    return PreparedKernel.from_stored(kernel) or kernel


def products(
    x: jax.Array,
    parameters: Sequence[Any],
    norm: tuple[jax.Array, float] | None = None,
    gate: str | None = None,
    residual: jax.Array | None = None,
    product: FloatProduct | None = None,
) -> list[jax.Array] | None:
    """The results of a `Dense` over layers' `Parameters`; None if one call cannot do it all."""
    window, kernels = getattr(product, "window", NO_WINDOW), [own.kernel for own in parameters]
    if not all(isinstance(own, PreparedKernel) and own.ndim == window.rank + 2 for own in kernels):
        return None
    is_special = isinstance(product, FloatConv) and (product.groups > 1 or product.pad_value)
    if is_special or window.crops or isinstance(product, FloatConvTranspose):
        return None
    rounding, *others = {
        rounding_of(p.input_quantizer, p.implementation, p.kernel) for p in parameters
    }
    if rounding is None or others or (rounding.is_fixed and (norm or len(kernels) > 1)):
        return None
    dtypes = {own.result_dtype(x) for own in parameters}
    dtypes |= {jnp.result_type(own) for own in (x, norm and norm[0], residual) if own is not None}
    if dtypes != {np.dtype(np.float32)}:
        return None

    operands = {"lhs": x, "gains": norm and norm[0], "residual": residual}
    for index, own in enumerate(parameters):
        operands |= {f"tiles{index}": own.kernel.tiles, f"bias{index}": own.bias}
    if rounding.is_fixed:
        operands["grid"], operands["sums0"] = _grid_and_sums(parameters[0])
    problem = Dense(
        tuple(
            Matrix(own.layout, operands[f"bias{i}"] is not None) for i, own in enumerate(kernels)
        ),
        rounding.bits,
        rounding.block_size,
        norm[1] if norm else None,
        gate,
        Epilogue(steps=() if residual is None else (Step.ADD_RESIDUAL,)),
        window,
        rounding.is_fixed,
    )
    arrays = {
        name: operands[name] if "tiles" in name else jnp.asarray(operands[name], np.float32)
        for name in problem.operands
    }
    return _primitives.bind(problem, parameters[0].implementation, arrays)


def _grid_and_sums(parameters: Any) -> tuple[jax.Array, Any]:
    quantizer, kernel = parameters.input_quantizer, parameters.kernel
    (scale, zero_point), code = quantizer._fixed_range(), quantizer._code
    shift = 128 - zero_point if code.highest > 127 else 0
    grid = jnp.array(
        [scale, code.lowest - zero_point, code.highest - zero_point, shift], np.float32
    )
    if code.highest <= 127:
        return grid, np.zeros(kernel.layout.columns)  # unused, since the shift is 0
    ones = {"lhs": jnp.ones(kernel.layout.depth, np.float32), "tiles0": kernel.tiles}
    (sums,) = _primitives.bind(Dense((Matrix(kernel.layout, False),), 8, None), None, ones)
    return grid, sums

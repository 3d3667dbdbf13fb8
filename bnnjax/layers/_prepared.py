"""Dense layers on prepared weights: which layers get them, and the one call that several share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax import quant
from bnnjax._core import _scales
from bnnjax._core._dense import Dense, Matrix
from bnnjax._dispatch import _primitives
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel, can_prepare
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._derivative import without_derivative

Rounding = tuple[int | None, int | None]  # the bits and the block size


def rounding_of(quantizer: AnyQuantizer, implementation: str | None) -> Rounding | None:
    """How a product with prepared weights would round this layer's input; None if it cannot."""
    if implementation not in (None, "native"):
        return None
    if quantizer is None:
        return None, None
    if type(quantizer) is not quant.Uniform or quantizer.bits == 1 or quantizer._chosen():
        return None
    is_plain = (quantizer.calibration, quantizer.scale_dtype) == ("absmax", "float32")
    return (quantizer.bits, quantizer.block_size) if is_plain else None


def prepared(kernel: Any, input_quantizer: AnyQuantizer, implementation: str | None) -> Any:
    """A layer's kernel, prepared if that makes the layer faster."""
    rounding = rounding_of(input_quantizer, implementation)
    if type(kernel) is not PackedKernel or rounding is None or not can_prepare():
        return kernel
    words, is_rounded = kernel.words, rounding[0] is not None
    is_here = _scales.is_visible(words) and len(jax.typeof(words).sharding.mesh.shape) == 0
    is_matrix = words.ndim == 2 and "zero_point" not in kernel._format.parts
    if not (is_here and is_matrix and is_rounded):  # many rows of floats are faster as they are
        return kernel
    return PreparedKernel.from_stored(kernel) or kernel


def products(
    x: jax.Array,
    parameters: Sequence[Any],
    norm: tuple[jax.Array, float] | None = None,
    gate: str | None = None,
    residual: jax.Array | None = None,
) -> list[jax.Array] | None:
    """The results of a `Dense` over layers' `Parameters`; None if one call cannot do it all."""
    rounding, *others = {rounding_of(x.input_quantizer, x.implementation) for x in parameters}
    kernels = [own.kernel for own in parameters]
    are_prepared = all(isinstance(own, PreparedKernel) and own.ndim == 2 for own in kernels)
    if not are_prepared or rounding is None or others:
        return None
    operands = {"lhs": x, "gains": norm and norm[0], "residual": residual}
    for index, own in enumerate(parameters):
        operands |= {f"tiles{index}": own.kernel.tiles, f"bias{index}": own.bias}
    dtypes = {own.result_dtype(x) for own in parameters}
    dtypes |= {
        jnp.result_type(each) for each in (x, norm and norm[0], residual) if each is not None
    }
    if dtypes != {np.dtype(np.float32)}:
        return None
    matrices = tuple(Matrix(own.kernel.layout, own.bias is not None) for own in parameters)
    problem = Dense(matrices, *rounding, norm[1] if norm else None, gate, residual is not None)
    arrays = {
        name: operands[name] if "tiles" in name else jnp.asarray(operands[name], np.float32)
        for name in problem.operands
    }
    return _primitives.bind(problem, parameters[0].implementation, without_derivative(arrays))

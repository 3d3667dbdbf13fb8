"""`Uniform`: ordinary evenly spaced levels, with scales that follow from the data."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax import ops
from bnnjax._core import _blocks, _inputs, _scales
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import BINARY, Code
from bnnjax._core._custom_jvp import custom_jvp
from bnnjax._core._inputs import ArrayLike, one_of
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.arrays._quantized import real_values, unchecked_quantized
from bnnjax.quant._calibration import Calibration, Sharing, calibrate, stored_scale
from bnnjax.quant._masks import masked
from bnnjax.quant._numeric import floats
from bnnjax.quant._quantize import checked_scale_dtype, rounded


@dataclass(frozen=True)
class Uniform:
    """Rounds to the nearest of evenly spaced levels, as `quantize` does, with a slope of 1.

    A kernel gets a scale per output channel. An input gets one per row, or in a convolution per
    image. `bnnjax.calibrate` replaces these with scales that it chooses, and that then stay fixed.

    >>> Uniform(2)([[3.0, 0.2], [-1.0, -0.5]]).tolist()
    [[3.0, 0.0], [0.0, -0.5]]

    Args:
        bits: 1 to 8.
        block_size: 16 or a multiple of 32, for a scale per so many neighbours along the sum.
        calibration: As in `quantize`. By default `"absmean"` at one bit, and `"absmax"` above.
            `"minmax"` has unsigned codes: with a zero point for inputs, and an offset for kernels.
        scale_dtype: float32, or with blocks float16.
    """

    bits: int
    block_size: int | None = None
    calibration: Calibration | None = None
    scale_dtype: Any = "float32"

    def __post_init__(self) -> None:
        bits = Code(self.bits, "signed").bits
        size = None if self.block_size is None else _blocks.checked_block_size(self.block_size)
        method = self.calibration or ("absmean" if bits == 1 else "absmax")
        vars(self).update(
            bits=bits,
            block_size=size,
            calibration=one_of(method, "calibration", ("absmax", "minmax", "absmean")),
            scale_dtype=checked_scale_dtype(self.scale_dtype, size is not None).name,
        )

    def __call__(self, x: ArrayLike, axis: int = -2) -> jax.Array:
        """`axis` is the summed one, as in `encode`. A vector is one row."""
        x = floats(x)
        return Rounder(self, axis if x.ndim > 1 else -1)(x)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        return Rounder(self, axis).encode(x, axis, implementation)

    @property
    def _code(self) -> Code:
        if self.calibration == "minmax":
            return Code(self.bits, "unsigned")
        return BINARY if self.bits == 1 else Code(self.bits, "signed")


@dataclass(frozen=True, eq=False)
class Rounder:
    """A `Uniform` at work on one side of one layer."""

    uniform: Uniform
    axis: int  # -1 for inputs, and -2 for kernels
    item_rank: int = 1  # the last axes of an input, which share its scale
    # What `calibrate` chose, if anything.
    scale: jax.Array | None = None
    zero_point: jax.Array | None = None
    offset: jax.Array | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floats(x)
        q = self._quantized(lax.stop_gradient(x))
        values = real_values(q).astype(x.dtype)
        if self.scale is None:
            return _with_slope(values, x, None)
        # A value that a fixed grid clips is more than a step from its level, and has no slope.
        step = _spread(q.scale, q._blocking, x.shape) * self.uniform._code.step
        return _with_slope(values, x, abs(x - values) <= abs(step))

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        x, code = floats(x), self.uniform._code
        q = self._quantized(x)
        if code == BINARY:
            codes: Any = ops.binarize(x, axis, implementation)
        elif code.bits == 8 and _inputs.negative_axis(axis, x.ndim) == -1:
            codes = q.codes
        else:
            codes = pack_held(q.codes, code, axis)  # type: ignore[arg-type]
        return unchecked_quantized(codes, q.scale, q.zero_point, q.offset, blocking=q._blocking)

    def _quantized(self, x: jax.Array) -> QuantizedArray:
        """With plain codes."""
        uniform, code, axis = self.uniform, self.uniform._code, self._axis(x)
        blocking = Blocking(uniform.block_size, axis) if uniform.block_size else None
        limits, dtype = (code.lowest, code.highest), np.dtype(uniform.scale_dtype)
        parts: Any = (self.scale, self.zero_point, self.offset)
        if self.scale is None:
            shared = range(x.ndim - self.item_rank, x.ndim) if axis == -1 else range(x.ndim - 1)
            sharing = Sharing(() if blocking else tuple(shared), blocking)
            method = str(uniform.calibration)
            *parts, limits = calibrate(x, method, sharing, limits, code == BINARY, dtype)
            parts.append(None)
        scale, zero_point, offset = (0 if part is None else part for part in parts)
        centred = x if self.offset is None else x - _spread(offset, blocking, x.shape)
        if code == BINARY:
            codes = jnp.where(x >= 0, np.int8(1), np.int8(-1))
        else:
            codes = rounded(centred, scale, zero_point, code, "away", limits, blocking)
        if axis != -1 and not _scales.is_zero(zero_point):
            # A calibrated kernel has an offset. With one here too, both freeze to the same form.
            offset = stored_scale(-jnp.float32(zero_point) * jnp.float32(scale), dtype)
            zero_point = 0
        return unchecked_quantized(codes, scale, zero_point, offset, blocking=blocking)

    def _axis(self, x: jax.Array) -> int:
        return _inputs.negative_axis(self.axis, x.ndim)


def _spread(part: Any, blocking: Blocking | None, shape: tuple[int, ...]) -> jax.Array:
    part = _scales.with_rank(part.astype(np.float32), len(shape))
    return blocking.spread(part, shape) if blocking else part


@custom_jvp
def _with_slope(values: jax.Array, x: jax.Array, passes: jax.Array | None) -> jax.Array:
    """`values`, with a slope in `x` of 1 where it `passes` and 0 elsewhere. None passes all."""
    return values


@_with_slope.defjvp
def _with_slope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    passes, tangent = primals[2], tangents[1]
    return _with_slope(*primals), tangent if passes is None else masked(tangent, passes)

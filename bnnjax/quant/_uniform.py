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
from bnnjax.arrays._quantized import real_values, unchecked_quantized
from bnnjax.quant._calibration import Calibration, Sharing, calibrate, stored_scale
from bnnjax.quant._masks import masked
from bnnjax.quant._numeric import floats
from bnnjax.quant._protocol import Pytree, Role, State, Stateful
from bnnjax.quant._quantize import checked_scale_dtype, rounded

# The leaf of an input's quantizer that is chosen if outliers call for a scale for each block.
IN_BLOCKS, CHOSEN_BLOCK_SIZE = "in_blocks", 64


@dataclass(frozen=True)
class Uniform(Pytree, Stateful):
    """Rounds to the nearest of evenly spaced levels, as `quantize` does, with a slope of 1.

    A kernel gets a scale per output channel. An input gets one per row, or in a convolution per
    image. A layer holds its own copy, whose leaves take the scales that `bnnjax.calibrate` chooses.
    A kernel's also gets the `error` of its layer's results, as a share of their size.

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
        return self._rounded(x, Role(axis if x.ndim > 1 else -1, 1))

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        return self._encoded(floats(x), Role(axis, 1), implementation)

    @property
    def _code(self) -> Code:
        if self.calibration == "minmax" or "unsigned_scale" in self._chosen():
            return Code(self.bits, "unsigned")
        return BINARY if self.bits == 1 else Code(self.bits, "signed")

    def _blank_state(self, of_kernel: bool, stack: tuple[int, ...] = ()) -> State:
        """A placeholder for each array that `calibrate` may choose, in each layer of a stack."""
        is_affine = self.calibration == "minmax"
        if of_kernel:
            names = ["scale", "error", "offset"] if is_affine else ["scale", "error"]
        else:
            # An input that is never negative gets unsigned codes: one more bit, at full speed.
            other = "zero_point" if is_affine else "unsigned_scale"
            names = [] if self.block_size else ["scale", other, IN_BLOCKS]
        return {name: jnp.zeros(stack, jnp.float32) for name in names}

    def _chosen(self, stack_rank: int = 0) -> State:
        """The arrays that `calibrate` has chosen."""
        return {name: x for name, x in self._state().items() if is_chosen(x, stack_rank)}

    def _in_effect(self, stack_rank: int = 0) -> "Uniform":
        """This quantizer, or one with blocks if `calibrate` has chosen blocks."""
        if IN_BLOCKS not in self._chosen(stack_rank):
            return self
        return Uniform(self.bits, CHOSEN_BLOCK_SIZE, self.calibration)

    def _fixed_range(self) -> tuple[jax.Array, Any]:
        """The scale and the zero point that were chosen for an input. Both are stored as floats."""
        chosen = _constant(self._chosen(), 2)
        parts = {name: part.reshape(()).astype(np.float32) for name, part in chosen.items()}
        zero_point = parts["zero_point"].round().astype(np.int32) if "zero_point" in parts else 0
        return parts["unsigned_scale" if "unsigned_scale" in parts else "scale"], zero_point

    def _rounded(self, x: jax.Array, role: Role) -> jax.Array:
        q = self._in_effect()._quantized(lax.stop_gradient(x), role)
        values = real_values(q).astype(x.dtype)
        if not self._in_effect()._chosen():
            return _with_slope(values, x, None)
        # A value that a fixed grid clips is more than a step from its level, and has no slope.
        step = _spread(q.scale, q._blocking, x.shape) * self._code.step
        values = jnp.where(jnp.isnan(x), jnp.nan, values)
        return _with_slope(values, x, abs(x - values) <= abs(step))

    def _encoded(
        self, x: jax.Array, role: Role, implementation: Implementation | None
    ) -> QuantizedArray:
        is_byte = self.bits == 8 and _inputs.negative_axis(role.axis, x.ndim) == -1
        q = self._in_effect()._quantized(x, role, packs=not is_byte)
        codes = ops.binarize(x, role.axis, implementation) if self._code == BINARY else q.codes
        return unchecked_quantized(codes, q.scale, q.zero_point, q.offset, blocking=q._blocking)

    def _quantized(self, x: jax.Array, role: Role, packs: bool = False) -> QuantizedArray:
        """`packs` asks for packed codes. Signs stay plain int8 even then."""
        code, axis = self._code, _inputs.negative_axis(role.axis, x.ndim)
        blocking = Blocking(self.block_size, axis) if self.block_size else None
        limits, dtype = (code.lowest, code.highest), np.dtype(self.scale_dtype)
        offset: Any = 0
        if self._chosen() and axis == -1:
            scale, zero_point = self._fixed_range()
        elif chosen := _constant(self._chosen(), x.ndim):
            scale, zero_point = chosen["scale"].astype(dtype), 0
            offset = chosen["offset"].astype(dtype) if "offset" in chosen else 0
        else:
            shared = range(x.ndim - role.rank, x.ndim) if axis == -1 else range(x.ndim - 1)
            sharing = Sharing(() if blocking else tuple(shared), blocking)
            method, is_bipolar = str(self.calibration), code == BINARY
            scale, zero_point, limits = calibrate(x, method, sharing, limits, is_bipolar, dtype)
        if code == BINARY:
            codes: Any = jnp.where(x >= 0, np.int8(1), np.int8(-1))
        else:
            centred = x if _scales.is_zero(offset) else x - _spread(offset, blocking, x.shape)
            how = scale, zero_point, code, "away", limits, blocking
            codes = rounded(centred, *how, axis if packs else None)
        if axis != -1 and not _scales.is_zero(zero_point):
            # A calibrated kernel has an offset. With one here too, both freeze to the same form.
            offset = stored_scale(-jnp.float32(zero_point) * jnp.float32(scale), dtype)
            zero_point = 0
        return unchecked_quantized(codes, scale, zero_point, offset, blocking=blocking)


def is_chosen(leaf: Any, stack_rank: int = 0) -> bool:
    """Whether a leaf holds what `calibrate` chose, and is no placeholder.

    A placeholder is a scalar for each layer, and a chosen array has two or more axes. So the tree
    keeps its structure, a checkpoint carries the difference, and it is known while tracing.
    """
    return np.ndim(leaf) >= stack_rank + 2


def _constant(chosen: State, rank: int) -> State:
    if any(part.ndim > rank for part in chosen.values()):
        raise ValueError(
            "This Uniform is calibrated for a stack of layers, but is called with the scales of "
            "them all. Scan or map its state along with the kernel."
        )
    return {name: lax.stop_gradient(jnp.asarray(part)) for name, part in chosen.items()}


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

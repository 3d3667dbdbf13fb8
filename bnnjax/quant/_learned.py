"""Quantizers with a parameter of their own, which is trained with the model."""

import abc
import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._code import BINARY, Code
from bnnjax._core._inputs import ArrayLike
from bnnjax._core._scales import with_rank
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.arrays._quantized import straight_through, unchecked_quantized
from bnnjax.quant._numeric import divide, floats, wide
from bnnjax.quant._protocol import Encoded, Quantizer
from bnnjax.quant._training import ApproxSign, SteSign


class Learned(nnx.Module, abc.ABC):
    """An NNX layer uses the module's own parameter. A linen layer keeps one in its params."""

    _parameter: ClassVar[str]  # its name

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floats(x)
        return self._with(self._started(x), x.ndim)(x)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        x = floats(x)
        return self._with(self._value, x.ndim).encode(x, axis, implementation)

    @property
    def _value(self) -> jax.Array:
        return getattr(self, self._parameter).get_value()

    def _started(self, x: jax.Array) -> jax.Array:
        """The parameter for a call on `x`."""
        return self._value

    @abc.abstractmethod
    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        """The parameter's first value, for an operand that may not have been seen yet."""

    @abc.abstractmethod
    def _with(self, parameter: jax.Array, item_rank: int) -> Quantizer:
        """The same quantizer without state. One example has so many of the operand's last axes."""

    def _stacked(self, x: jax.Array | None, features: int, stack: tuple[int, ...]) -> jax.Array:
        """`_initial` for each layer of a stack, which `x` has as its leading axes."""
        if not stack:
            return self._initial(x, features)
        each = functools.partial(self._stacked, features=features, stack=stack[1:])
        return jax.vmap(each, axis_size=stack[0])(x)

    def _fresh(self, x: jax.Array | None, features: int, stack: tuple[int, ...]) -> Self:
        """A copy for another layer."""
        copy = nnx.clone(self)
        setattr(copy, self._parameter, nnx.Param(self._stacked(x, features, stack)))
        return copy


class Lsq(Learned):
    """Learned step size quantization (Esser et al., 2020): `s clip(round(x / s))`, one `s` in all.

    The step starts at `2 mean(abs(x)) / sqrt(highest code)` of the first data that it sees. Until
    then it is 0, and each call finds its own. Its gradient is scaled down as in the paper.

    >>> quantizer = Lsq(2)
    >>> quantizer([-3.0, 0.5, 1.0, 1.5]).tolist(), quantizer.step[...].item()
    ([-3.0, 0.0, 0.0, 0.0], 3.0)

    Args:
        bits: 1 to 8. One signed bit gives `-s` and `s`.
        signed: False for codes from 0 up, which suit an input that follows a ReLU.
    """

    _parameter = "step"

    def __init__(self, bits: int, signed: bool = True) -> None:
        self.bits, self.signed = Code(bits, "signed").bits, bool(signed)
        self.step = nnx.Param(jnp.zeros((), jnp.float32))

    @property
    def _code(self) -> Code:
        if not self.signed:
            return Code(self.bits, "unsigned")
        return BINARY if self.bits == 1 else Code(self.bits, "signed")

    def _started(self, x: jax.Array) -> jax.Array:
        step = self._value
        # A module that a transform closes over cannot change.
        with contextlib.suppress(errors.TraceContextError):
            self.step.set_value(lax.stop_gradient(_step_for(step, x, self._code)))
        return step

    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        unstarted = jnp.zeros((), jnp.float32)
        return unstarted if x is None else _step_for(unstarted, x, self._code)

    def _with(self, parameter: jax.Array, item_rank: int) -> Quantizer:
        return _Steps(self._code, parameter, item_rank)


def first_step(mean_magnitude: Any, code: Code) -> Any:
    return 2 * mean_magnitude / math.sqrt(code.highest)


def _step_for(step: jax.Array, x: jax.Array, code: Code) -> jax.Array:
    mean = abs(lax.stop_gradient(x)).sum(dtype=np.float32) / max(x.size, 1)
    return jnp.where(step == 0, first_step(mean, code).astype(step.dtype), step)


@dataclass(frozen=True, eq=False)
class _Steps:
    code: Code
    step: jax.Array
    item_rank: int

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floats(x)
        step, elements = self._step(x), math.prod(x.shape[x.ndim - self.item_rank :])
        damping = 1 / math.sqrt(max(elements, 1) * self.code.highest)
        step = straight_through(lax.stop_gradient(step), step * damping)
        steps = divide(wide(x), step)
        inside = (self.code.lowest <= steps) & (steps <= self.code.highest)
        codes = lax.stop_gradient(self._codes(steps))
        return (straight_through(codes, jnp.where(inside, steps, 0)) * step).astype(x.dtype)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        x = floats(x)
        step = self._step(x)
        if self.code == BINARY:
            return unchecked_quantized(SteSign().encode(x, axis, implementation), step)
        codes = jnp.nan_to_num(self._codes(divide(wide(x), step)))
        if self.code.bits == 8 and _inputs.negative_axis(axis, x.ndim) == -1:
            return unchecked_quantized(codes.astype("int8" if self.code.lowest else "uint8"), step)
        return unchecked_quantized(pack_held(codes, self.code, axis), step)

    def _step(self, x: jax.Array) -> jax.Array:
        """Training may push it through 0, and data may be all 0."""
        step = abs(_step_for(self.step, x, self.code)).astype(np.float32)
        return jnp.maximum(step, 1e-12)

    def _codes(self, steps: jax.Array) -> jax.Array:
        if self.code == BINARY:
            return SteSign()(steps)
        return jnp.clip(jnp.round(steps), self.code.lowest, self.code.highest)


class RSign(Learned):
    """ReActNet's sign (Liu et al., 2020): `ApproxSign` of `x - shift`, with a learned shift.

    >>> RSign(2)([0.5, -0.5]).tolist()
    [1.0, -1.0]

    Args:
        features: The length of the last axis, for a shift per channel; or 1, for one in all.
            `convert` and linen layers take the number from the layer instead.
    """

    _parameter = "shift"

    def __init__(self, features: int = 1) -> None:
        self.shift = nnx.Param(self._initial(None, _inputs.as_int(features, "features", minimum=1)))

    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        return jnp.zeros(features, jnp.float32)

    def _with(self, parameter: jax.Array, item_rank: int) -> Quantizer:
        return _ShiftedSign(parameter)


@dataclass(frozen=True, eq=False)
class _ShiftedSign:
    shift: jax.Array

    def __call__(self, x: ArrayLike) -> jax.Array:
        return ApproxSign()(self._shifted(x))

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> PackedArray:
        shifted = lax.stop_gradient(self._shifted(x))
        return ApproxSign().encode(shifted, axis, implementation)

    def _shifted(self, x: ArrayLike) -> jax.Array:
        x = floats(x)
        if self.shift.shape not in ((1,), x.shape[-1:]):
            raise ValueError(
                f"This RSign has shifts of shape {self.shift.shape}, but x has shape {x.shape}. "
                "Give it the length of the last axis of x."
            )
        return x - with_rank(self.shift.astype(x.dtype), x.ndim)

"""Quantizers with a parameter of their own, which is trained with the model."""

import abc
import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from jax import lax

from bnnjax._core import _inputs
from bnnjax._core._code import BINARY, Code
from bnnjax._core._inputs import ArrayLike
from bnnjax._core._rounding import Round, divide
from bnnjax._core._scales import is_visible, with_rank
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays._quantized import straight_through, unchecked_quantized
from bnnjax.ops._rounding import codes_of
from bnnjax.quant._numeric import floats, wide
from bnnjax.quant._protocol import Encoded, Role, State, Stateful
from bnnjax.quant._training import ApproxSign, SteSign


class Learned(nnx.Module, Stateful):
    """A module with one parameter. A linen layer keeps the parameter's value in its params."""

    _parameter: ClassVar[str]  # the parameter's name
    _parameter_rank: ClassVar[int]

    def __call__(self, x: ArrayLike) -> jax.Array:
        self._start(x := floats(x))
        return self._rounded(x, Role(-1, x.ndim))

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        x = floats(x)
        return self._encoded(x, Role(axis, x.ndim), implementation)

    def _state(self) -> State:
        return {self._parameter: getattr(self, self._parameter).get_value()}

    def _with(self, state: Mapping[str, Any]) -> Self:
        copy = nnx.clone(self)
        setattr(copy, self._parameter, nnx.Param(state[self._parameter]))
        return copy

    def _start(self, x: jax.Array) -> None:
        """Takes the parameter's first value from `x`, if it still needs one."""

    @abc.abstractmethod
    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        """The parameter's first value, for an operand that may not have been seen yet."""

    def _stacked(self, x: jax.Array | None, features: int, stack: tuple[int, ...]) -> jax.Array:
        """`_initial` for each layer of a stack, which `x` has as its leading axes."""
        if not stack:
            return self._initial(x, features)
        each = functools.partial(self._stacked, features=features, stack=stack[1:])
        return jax.vmap(each, axis_size=stack[0])(x)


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

    _parameter, _parameter_rank = "step", 0

    def __init__(self, bits: int, signed: bool = True) -> None:
        self.bits, self.signed = Code(bits, "signed").bits, bool(signed)
        self.step = nnx.Param(jnp.zeros((), jnp.float32))

    @property
    def _code(self) -> Code:
        if not self.signed:
            return Code(self.bits, "unsigned")
        return BINARY if self.bits == 1 else Code(self.bits, "signed")

    def _start(self, x: jax.Array) -> None:
        # A module that a transform closes over cannot change.
        with contextlib.suppress(errors.TraceContextError):
            self.step.set_value(self._step_or_first(self.step.get_value(), x))

    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        unstarted = jnp.zeros((), jnp.float32)
        return unstarted if x is None else self._step_or_first(unstarted, x)

    def _first_step(self, mean_magnitude: Any) -> Any:
        return 2 * mean_magnitude / math.sqrt(self._code.highest)

    def _step_or_first(self, step: jax.Array, x: jax.Array) -> jax.Array:
        if is_visible(step) and np.asarray(step).all():
            return jnp.asarray(step)
        mean = abs(lax.stop_gradient(x)).sum(dtype=np.float32) / max(x.size, 1)
        return jnp.where(step == 0, self._first_step(mean).astype(step.dtype), step)

    def _rounded(self, x: jax.Array, role: Role) -> jax.Array:
        code, step = self._code, self._positive_step(x)
        elements = math.prod(x.shape[x.ndim - role.rank :])
        damping = 1 / math.sqrt(max(elements, 1) * code.highest)
        step = straight_through(lax.stop_gradient(step), step * damping)
        steps = divide(wide(x), step)
        inside = (code.lowest <= steps) & (steps <= code.highest)
        codes = lax.stop_gradient(self._codes(steps))
        return (straight_through(codes, jnp.where(inside, steps, 0)) * step).astype(x.dtype)

    def _encoded(self, x: jax.Array, role: Role, implementation: Implementation | None) -> Encoded:
        code, step = self._code, self._positive_step(x)
        if code == BINARY:
            return unchecked_quantized(SteSign().encode(x, role.axis, implementation), step)
        is_packed = code.bits < 8 or _inputs.negative_axis(role.axis, x.ndim) != -1
        limits = code.lowest, code.highest
        problem = Round(code, limits, ties_to_even=True, of_nan=0, is_packed=is_packed)
        return unchecked_quantized(codes_of(problem, wide(x), step, role.axis), step)

    def _positive_step(self, x: jax.Array) -> jax.Array:
        """Training may push the step through 0, and the data may be all 0."""
        step = self._step_or_first(self.step.get_value(), x)
        return jnp.maximum(abs(step).astype(np.float32), 1e-12)

    def _codes(self, steps: jax.Array) -> jax.Array:
        if self._code == BINARY:
            return SteSign()(steps)
        return jnp.clip(jnp.round(steps), self._code.lowest, self._code.highest)


class RSign(Learned):
    """ReActNet's sign (Liu et al., 2020): `ApproxSign` of `x - shift`, with a learned shift.

    >>> RSign(2)([0.5, -0.5]).tolist()
    [1.0, -1.0]

    Args:
        features: The length of the last axis, for a shift per channel; or 1, for one in all.
            `convert` and linen layers take the number from the layer instead.
    """

    _parameter, _parameter_rank = "shift", 1

    def __init__(self, features: int = 1) -> None:
        self.shift = nnx.Param(self._initial(None, _inputs.as_int(features, "features", minimum=1)))

    def _initial(self, x: jax.Array | None, features: int) -> jax.Array:
        return jnp.zeros(features, jnp.float32)

    def _rounded(self, x: jax.Array, role: Role) -> jax.Array:
        return ApproxSign()(self._shifted(x))

    def _encoded(self, x: jax.Array, role: Role, implementation: Implementation | None) -> Encoded:
        return ApproxSign().encode(lax.stop_gradient(self._shifted(x)), role.axis, implementation)

    def _shifted(self, x: jax.Array) -> jax.Array:
        if (shift := self.shift.get_value()).shape not in ((1,), x.shape[-1:]):
            raise ValueError(
                f"This RSign has shifts of shape {shift.shape}, but x has shape {x.shape}. "
                "Give it the length of the last axis of x."
            )
        return x - with_rank(shift.astype(x.dtype), x.ndim)

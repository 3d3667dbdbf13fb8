"""Training quantizers: float values with a surrogate gradient, and the same values as codes."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from bnnjax import ops
from bnnjax._core import _bits, _inputs
from bnnjax._core._code import INT8, Code
from bnnjax._core._inputs import ArrayLike
from bnnjax._core._rounding import Round, divide
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import pack_held
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.ops._rounding import codes_of
from bnnjax.quant._calibration import Sharing, largest_magnitude, mean_magnitude
from bnnjax.quant._masks import clipped, masked
from bnnjax.quant._numeric import floats, wide
from bnnjax.quant._protocol import Encoded, Surrogate

TERNARY = Code(2, "signed")


class _Sign(Surrogate):
    def _values(self, x: jax.Array) -> jax.Array:
        return _sign(x)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> PackedArray:
        return ops.binarize(floats(x), axis, implementation)


@dataclass(frozen=True)
class SteSign(_Sign):
    """-1 below zero and +1 otherwise. The slope is 1 where `abs(x) <= clip_value`, else 0.

    The sign is `binarize`'s, except that NaN passes through. `clip_value=None` never clips.

    >>> x = jnp.array([-2.0, -0.5, 0.0])
    >>> SteSign()(x).tolist(), jax.grad(lambda x: SteSign()(x).sum())(x).tolist()
    ([-1.0, -1.0, 1.0], [0.0, 1.0, 1.0])
    """

    clip_value: float | None = 1.0

    def __post_init__(self) -> None:
        _tidy_sharpness(self, "clip_value", optional=True)

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return clipped(tangent, x, self.clip_value)


@dataclass(frozen=True)
class ApproxSign(_Sign):
    """Bi-Real Net's sign, with the slope `max(2 - 2 abs(x), 0)`."""

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return tangent * jnp.where(abs(wide(x)) <= 1, 2 - 2 * abs(wide(x)), 0).astype(x.dtype)


@dataclass(frozen=True)
class SwishSign(_Sign):
    """The sign, with the slope `beta (2 - z tanh(z / 2)) / (1 + cosh(z))` for `z = beta x`."""

    beta: float = 5.0

    def __post_init__(self) -> None:
        _tidy_sharpness(self, "beta")

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        z = jnp.clip(self.beta * wide(x), -40, 40)  # the slope is gone; cosh(z)**2 would overflow
        slope = self.beta * (2 - z * jnp.tanh(z / 2)) / (1 + jnp.cosh(z))
        return tangent * slope.astype(x.dtype)


@dataclass(frozen=True)
class SteHeaviside(Surrogate):
    """1 above zero and 0 otherwise, with `SteSign`'s slope."""

    clip_value: float | None = 1.0

    def __post_init__(self) -> None:
        _tidy_sharpness(self, "clip_value", optional=True)

    def _values(self, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), x, (x > 0).astype(x.dtype))

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return clipped(tangent, x, self.clip_value)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> PackedArray:
        return _pack_truth(floats(x) > 0, "unsigned", axis, implementation)


@dataclass(frozen=True)
class SteTern(Surrogate):
    """0 where `abs(x) < t` and the sign elsewhere, with `SteSign`'s slope.

    `t` is `threshold_value`, or `0.7 mean(abs(x))` with `ternary_weight_networks`.
    """

    threshold_value: float = 0.05
    ternary_weight_networks: bool = False
    clip_value: float | None = 1.0

    def __post_init__(self) -> None:
        _tidy(self, "threshold_value")
        _tidy_sharpness(self, "clip_value", optional=True)

    def _values(self, x: jax.Array) -> jax.Array:
        x = wide(x)
        return jnp.where((abs(x) < self._threshold(x)) | (x == 0), 0, jnp.sign(x))

    def _threshold(self, x: jax.Array) -> Any:
        if not self.ternary_weight_networks:
            return self.threshold_value
        all_axes = Sharing(tuple(range(x.ndim)))
        return 0.7 * (mean_magnitude(x, all_axes) if x.dtype == np.float32 else abs(x).mean())

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return clipped(tangent, x, self.clip_value)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> PackedArray:
        x = wide(floats(x))
        if jax.default_backend() != "cpu":  # whose division need not be exact at the threshold
            return _pack_ternary(self._values(x), axis)
        step = jnp.nan_to_num(2 * jnp.asarray(self._threshold(x), x.dtype))
        return codes_of(Round(TERNARY, (-1, 1), ties_to_even=False, of_nan=0), x, step, axis)


@dataclass(frozen=True)
class MagnitudeAwareSign(Surrogate):
    """`s SteSign(x)`, where `s` is the mean of `abs(x)` over all axes but the last.

    No gradient flows through `s`.
    """

    clip_value: float | None = 1.0

    def __post_init__(self) -> None:
        _tidy_sharpness(self, "clip_value", optional=True)

    def _values(self, x: jax.Array) -> jax.Array:
        return filter_magnitude(x) * wide(_sign(x))

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        magnitude = lax.stop_gradient(filter_magnitude(x)).astype(x.dtype)
        return clipped(tangent, x, self.clip_value) * magnitude

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        x = floats(x)
        return _scaled(ops.binarize(x, axis, implementation), filter_magnitude(x))


@dataclass(frozen=True)
class XnorSign:
    """XNOR-Net's weights: `alpha SteSign(w)`, where `alpha` is each filter's mean magnitude.

    The values are `MagnitudeAwareSign`'s, but the gradient flows through `alpha` too. With
    `center`, the weights are first centred over the input channels and clamped to [-1, 1], as in
    XNOR-Net's training code.
    """

    center: bool = False

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floats(x)
        w = self._prepared(x)
        return (filter_magnitude(w) * wide(SteSign()(w))).astype(x.dtype)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        return MagnitudeAwareSign().encode(self._prepared(floats(x)), axis, implementation)

    def _prepared(self, w: jax.Array) -> jax.Array:
        if not self.center:
            return w
        if w.ndim < 2 or w.shape[-2] == 1:
            raise ValueError(
                "center=True needs a kernel [..., inputs, outputs] with several input channels, "
                f"got shape {w.shape}: centring one channel leaves zeros. Use center=False."
            )
        return jnp.clip(wide(w) - wide(w).mean(-2, keepdims=True), -1, 1)


@dataclass(frozen=True)
class DoReFa(Surrogate):
    """DoReFa-Net's `k_bit` levels. With `n = 2**k_bit - 1` and halves rounded to even:

    - `"activations"`: `round(clip(x, 0, 1) n) / n`, with slope 1 on [0, 1].
    - `"weights"`: `2 round((tanh(x) / 2p + 0.5) n) / n - 1`, with slope `(1 - tanh(x)**2) / p`,
      where `p` is the largest `abs(tanh(x))`.
    """

    k_bit: int = 2
    mode: str = "activations"

    def __post_init__(self) -> None:
        object.__setattr__(self, "k_bit", _inputs.as_int(self.k_bit, "k_bit", minimum=1))
        if self.k_bit > 32:
            raise ValueError(f"k_bit must be from 1 to 32, got {self.k_bit}.")
        if self.mode not in ("activations", "weights"):
            raise ValueError(f"mode must be 'activations' or 'weights', got {self.mode!r}.")

    def _codes(self, x: jax.Array) -> jax.Array:
        x, n = wide(x), 2.0**self.k_bit - 1
        if self.mode == "activations":
            return jnp.round(jnp.clip(x, 0, 1) * n)
        return 2 * jnp.round((_over_peak(jnp.tanh(x), x) / 2 + 0.5) * n) - n

    def _values(self, x: jax.Array) -> jax.Array:
        return divide(self._codes(x), 2.0**self.k_bit - 1)

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        if self.mode == "activations":
            return masked(tangent, (wide(x) >= 0) & (wide(x) <= 1))
        return tangent * _over_peak(1 - jnp.tanh(wide(x)) ** 2, wide(x)).astype(x.dtype)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> Encoded:
        if self.k_bit > 8:
            raise ValueError(
                f"k_bit={self.k_bit} does not pack, as the most is 8. To run it in float, pass the "
                f"layer DoReFa({self.k_bit}, {self.mode!r}).__call__."
            )
        x = floats(x)
        code = Code(self.k_bit, "unsigned" if self.mode == "activations" else "bipolar")
        if self.k_bit == 1:
            return _pack_truth(self._codes(x) > 0, code.encoding, axis, implementation)
        if self.mode == "weights":
            return unchecked_quantized(pack_held(self._codes(x), code, axis), 1 / code.highest)
        problem = Round(code, (0, code.highest), ties_to_even=True, of_nan=0, multiplies=True)
        packed = codes_of(problem, wide(x), code.highest, axis)
        return unchecked_quantized(packed, 1 / code.highest)


class _BitNet(Surrogate):
    """Codes times a scale that is found from the data, with a slope of 1 everywhere."""

    @abc.abstractmethod
    def _codes_and_scale(self, x: jax.Array) -> tuple[jax.Array, jax.Array]: ...

    def _values(self, x: jax.Array) -> jax.Array:
        return jnp.multiply(*self._codes_and_scale(wide(x)))

    def _tangent(self, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return tangent


@dataclass(frozen=True)
class AbsmeanTernary(_BitNet):
    """BitNet b1.58's weights: `s clip(round(w / s), -1, 1)` for `s = max(mean(abs(w)), 1e-5)`.

    >>> AbsmeanTernary()([-4, 0.25, 0.75, 3]).tolist()
    [-2.0, 0.0, 0.0, 2.0]
    """

    def _codes_and_scale(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.maximum(abs(x).mean(keepdims=True), 1e-5)
        return jnp.clip(jnp.round(divide(x, scale)), -1, 1), scale

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        codes, scale = self._codes_and_scale(wide(floats(x)))
        return _scaled(_pack_ternary(codes, axis), scale)


@dataclass(frozen=True)
class AbsmaxInt8(_BitNet):
    """BitNet b1.58's activations: `round(x m) / m` for `m = 127 / max(abs(x))` per token."""

    def _codes_and_scale(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        peak = self._peak(x)
        return jnp.round(x * (127 / peak)), peak / 127

    def _peak(self, x: jax.Array) -> jax.Array:
        if x.dtype != np.float32:
            return abs(x).max(-1, keepdims=True, initial=1e-5)
        return jnp.maximum(largest_magnitude(x, Sharing((x.ndim - 1,))), 1e-5)

    def encode(
        self, x: ArrayLike, axis: int, implementation: Implementation | None = None
    ) -> QuantizedArray:
        x = wide(floats(x))
        peak, is_packed = self._peak(x), _inputs.negative_axis(axis, x.ndim) != -1
        problem = Round(
            INT8, (-127, 127), ties_to_even=True, of_nan=0, multiplies=True, is_packed=is_packed
        )
        return _scaled(codes_of(problem, x, 127 / peak, axis), peak / 127)


def _sign(x: jax.Array) -> jax.Array:
    x = wide(x) if x.dtype.itemsize < 2 else x
    one = jnp.ones_like(x)
    return jnp.where(jnp.isnan(x), x, jnp.where(_bits.is_nonnegative(x), one, -one))


def filter_magnitude(x: jax.Array) -> jax.Array:
    return abs(wide(x)).mean(tuple(range(x.ndim - 1)), keepdims=True)


def _over_peak(value: jax.Array, x: jax.Array) -> jax.Array:
    """`value / max(abs(tanh(x)))`, or 0 if `x` is all 0. No gradient flows through the peak."""
    peak = lax.stop_gradient(abs(jnp.tanh(x)).max(initial=0))
    return jnp.where(peak == 0, 0, divide(value, jnp.where(peak == 0, 1, peak)))


def _scaled(codes: PackedArray | jax.Array, scale: jax.Array) -> QuantizedArray:
    return unchecked_quantized(codes, scale.astype(jnp.float32))


def _pack_ternary(values: jax.Array, axis: int) -> PackedArray:
    return pack_held(jnp.nan_to_num(values), TERNARY, axis)  # NaN must not become the code -2


def _pack_truth(
    truth: jax.Array, encoding: Any, axis: int, implementation: Implementation | None
) -> PackedArray:
    """One bit that is set where `truth` is, through `binarize` so that `fuse` can find it."""
    signs = ops.binarize(jnp.where(truth, np.float32(1), np.float32(-1)), axis, implementation)
    return PackedArray(signs.words, signs.size, 1, encoding, signs.axis)


def _tidy_sharpness(quantizer: Any, name: str, optional: bool = False) -> None:
    """A field that shapes only the gradient may also be traced or a variable, for annealing."""
    value = getattr(quantizer, name)
    if (_inputs.is_traced(value) or isinstance(value, nnx.Variable)) and not np.shape(value):
        object.__setattr__(quantizer, "_leaves", (name,))
    else:
        _tidy(quantizer, name, optional)


def _tidy(quantizer: Any, name: str, optional: bool = False) -> None:
    """Makes a field a plain float, so that the quantizer hashes."""
    value = getattr(quantizer, name)
    if value is None and optional:
        return
    array = _inputs.as_array(value, name)
    if array.ndim or _inputs.is_traced(array) or math.isnan(array) or array < 0:
        raise ValueError(f"{name} must be one number, 0 or more (static under jit), got {value!r}.")
    object.__setattr__(quantizer, name, float(array))

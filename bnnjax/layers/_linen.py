"""The Flax linen layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _functional, _quantizers, _rprelu
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._mark import CALIBRATED, COLLECTION, MARK, Mark, not_stored, require_scales
from bnnjax.layers._nnx import RELEASED_SCALES
from bnnjax.layers._packed_kernel import RESTORE_ADVICE, PackedKernel
from bnnjax.layers._product import Observer, Parameters
from bnnjax.layers._quantizers import NAMES, AnyQuantizer, fields_of
from bnnjax.layers._settings import settings_of
from bnnjax.quant import Lsq, SteSign, Uniform
from bnnjax.quant._learned import Learned
from bnnjax.quant._uniform import is_chosen


def parameter_name(side: str, quantizer: Learned) -> str:
    """The key in a layer's params, such as `input_step`. `side` is one of `NAMES`."""
    return side.replace("quantizer", quantizer._parameter)


def parameter_names(mark: Mark) -> list[str]:
    quantizers = ((side, getattr(mark, side)) for side in NAMES)
    return [parameter_name(side, own) for side, own in quantizers if isinstance(own, Learned)]


def require_same_settings(layer: nn.Module, mark: Mark) -> None:
    if mark.is_frozen and mark.settings is not None:
        _require_same(layer, "settings", settings_of(layer), dict(mark.settings))


def _require_same(layer: nn.Module, name: str, own: Any, marked: Any) -> None:
    if own != marked:
        raise ValueError(
            f"{_shown(layer)} has the {name} {own}, but its variables were made for {marked}. "
            "Copy the trained arrays into the tree from this module's init."
        )


def _shown(layer: nn.Module) -> str:
    return f"The layer {_inputs.shown('.'.join(layer.path))}" if layer.path else "This layer"


class QuantizedLayer(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """The arguments and parameters that all layers have in common."""

    input_quantizer: AnyQuantizer = SteSign()
    kernel_quantizer: AnyQuantizer = SteSign()
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None
    precision: PrecisionLike = None

    _weight = "kernel"  # the kernel's key in the params

    @nn.nowrap
    def _parameters(
        self,
        x: jax.Array | None,
        arrangement: Arrangement,
        bias_shape: tuple[int, ...] | None = None,
        inits: tuple[Initializer, Initializer] | None = None,
    ) -> Parameters:
        """The parameters of a call. A learned quantizer may take its first value from `x`."""
        _functional.check(self)
        kernel_init, bias_init = inits or (self.kernel_init, self.bias_init)
        kernel: Any = nn.meta.unbox(self.get_variable("params", self._weight))
        needs_mark = self.kernel_quantizer or isinstance(self.input_quantizer, Uniform | Lsq)
        if kernel is None and self.is_initializing() and needs_mark:
            self._put_mark(self._mark(arrangement))
        entry: Any = self.get_variable("params", MARK)
        mark = entry if isinstance(entry, Mark) and not entry.is_rewritten else None
        is_frozen = isinstance(kernel, PackedKernel) or bool(mark and mark.is_frozen)
        if not is_frozen:
            kernel = self.param(self._weight, kernel_init, arrangement.shape, self.param_dtype)
        elif kernel.shape != arrangement.shape:
            raise ValueError(
                f"{_shown(self)} needs a kernel of shape {arrangement.shape} for these inputs, but "
                f"the frozen one has shape {kernel.shape}."
            )
        bias = None
        if self.use_bias:
            shape = arrangement.arranged[-1:] if bias_shape is None else bias_shape
            bias = self.param("bias", bias_init, shape, self.param_dtype)

        parameters = Parameters.of(self, kernel, arrangement, bias, is_frozen)
        quantizers = self._calibrated_quantizers(mark)
        operands = {"input_quantizer": (x, self._features(arrangement))}
        if not is_frozen:
            operands["kernel_quantizer"] = parameters.kernel, arrangement.arranged[-1]
        for side, operand in operands.items():
            if isinstance(own := quantizers[side], Learned):
                value = self.param(
                    parameter_name(side, own), lambda _, q=own, o=operand: q._initial(*o)
                )
                quantizers[side] = own._with({own._parameter: value})
        if mark and mark.observer:
            quantizers["input_quantizer"] = Observer(mark.observer, mark.state["observer"])
        implementation = (mark and mark.implementation) or self.implementation
        return parameters._replace(**quantizers, implementation=implementation)

    @nn.nowrap
    def _calibrated_quantizers(self, mark: Mark | None) -> dict[str, Any]:
        """Each quantizer, with any state that `calibrate` has chosen for it."""
        owner = mark if mark and mark.is_converted else self
        quantizers = {side: _quantizers.uncalibrated(getattr(owner, side)) for side in NAMES}
        if any(self.has_variable("params", name) for name in RELEASED_SCALES):
            raise ValueError(
                f"{_shown(self)} has calibrated scales in its params. {RESTORE_ADVICE}"
            )
        state, has_scales = mark.state if mark else {}, False
        for side, quantizer in quantizers.items():
            own = state.get(side) or self.get_variable(COLLECTION, side)
            if own and isinstance(quantizer, Uniform):
                quantizers[side] = quantizer._with(own)
                has_scales |= any(map(is_chosen, own.values()))
        if mark:
            require_scales(mark, has_scales, _shown(self))
            if mark.is_frozen or has_scales:
                self._require_same_layer(mark, quantizers)
        return quantizers

    @nn.nowrap
    def _require_same_layer(self, mark: Mark, quantizers: dict[str, Any]) -> None:
        if mark.input_quantizer is not_stored:
            raise ValueError(
                f"{_shown(self)} was saved with an input quantizer from outside bnnjax.quant. Load "
                "it with like=, so that this layer's can be compared with that."
            )
        for side, own in quantizers.items():
            _require_same(self, side, fields_of(own), fields_of(getattr(mark, side)))
        require_same_settings(self, mark)

    @nn.nowrap
    def _put_mark(self, mark: Mark) -> None:
        if self.has_variable("params", MARK):
            return
        blank = {side: _quantizers.blank_state(side, getattr(self, side)) for side in NAMES}
        blank = {side: state for side, state in blank.items() if state}
        state = {CALIBRATED: jnp.zeros(())} if blank else {}
        self.put_variable("params", MARK, mark.replace(state=state))
        for side, own in blank.items() if self.is_mutable_collection(COLLECTION) else ():
            self.put_variable(COLLECTION, side, own)

    @nn.nowrap
    def _mark(self, arrangement: Arrangement) -> Mark:
        quantizers = (_quantizers.uncalibrated(getattr(self, side)) for side in NAMES)
        inputs, kernel = (
            q.clone(parent=None) if isinstance(q, nn.Module) else q for q in quantizers
        )
        settings: Any = FrozenDict(settings_of(self))
        return Mark(
            inputs, kernel, arrangement, self._weight, self._features(arrangement), settings
        )

    @nn.nowrap
    def _features(self, arrangement: Arrangement) -> int:
        return arrangement.arranged[-2] * getattr(self, "feature_group_count", 1)


class Dense(QuantizedLayer):
    """`layers.Linear` for linen, with the arguments of `nn.Dense`.

    >>> layer, x = Dense(1, kernel_init=nn.initializers.ones), jnp.array([0.5, -2.0, 0.1])
    >>> layer.apply(layer.init(jax.random.key(0), x), x)
    Array([1.], dtype=float32)
    """

    features: int

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        features = _inputs.as_int(self.features, "features", minimum=0)
        return Arrangement.plain((x.shape[-1], features))

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        return _functional.dense(self, x, self._parameters(x, self._arrangement(x)))


class Conv(QuantizedLayer):
    """`layers.Conv` for linen, with the arguments of `nn.Conv`."""

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] | None = 1
    padding: Padding = "SAME"
    pad_value: float = 0
    kernel_dilation: int | Sequence[int] | None = 1
    feature_group_count: int = 1

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        features = _inputs.as_int(self.features, "features", minimum=0)
        groups = self.feature_group_count
        return Arrangement.plain(
            _functional.kernel_shape(self.kernel_size, x.shape[-1], features, groups)
        )

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        arrangement = self._arrangement(x)
        return _functional.conv(
            self, len(arrangement.shape) - 2, x, self._parameters(x, arrangement)
        )


class RPReLU(nn.Module):
    """`layers.RPReLU` for linen."""

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        parameters = (
            self.param(name, nn.initializers.constant(value), x.shape[-1:], self.param_dtype)
            for name, value in _rprelu.INITIAL.items()
        )
        return _rprelu.rprelu(x, self.dtype, *parameters)

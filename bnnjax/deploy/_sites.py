"""The quantized layers of any model, behind one interface."""

import abc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from bnnjax._core._inputs import shown
from bnnjax._dispatch._backends import Implementation
from bnnjax.deploy._walk import Path, dotted
from bnnjax.layers import _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._freezing import for_each_product
from bnnjax.layers._linen import parameter_name
from bnnjax.layers._mark import (
    CALIBRATED,
    MARK,
    Box,
    entries_of,
    mark_in,
    not_stored,
    require_scales,
)
from bnnjax.layers._nnx import Calibrated, QuantizedLayer
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._product import Observer, Parameters
from bnnjax.layers._quantizers import NAMES, AnyQuantizer
from bnnjax.layers._settings import settings_of
from bnnjax.quant import Uniform
from bnnjax.quant._learned import Learned
from bnnjax.quant._protocol import State

INPUT, KERNEL = NAMES  # the two sides of a layer


class Site(abc.ABC):
    """One layer of a private copy of a model. Its methods change that copy."""

    path: Path
    weight: str  # what the layer calls its kernel
    arrangement: Arrangement
    features: int  # of the input
    is_boxed = False
    may_move = True  # whether `calibrate` may adjust the weights, as far as this layer can tell

    @property
    def layer_path(self) -> Path:
        """The path that `convert` hands to `where`."""
        return self.path

    @property
    def name(self) -> str:
        return shown(dotted(self.layer_path)) or "(the model itself)"

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes of the kernel, which stack layers."""
        return self.arrangement.stack(self.kernel.shape)

    def chosen(self, side: str) -> State:
        """What `calibrate` has chosen for one side."""
        quantizer = self.quantizer(side)
        return quantizer._chosen(len(self.stack)) if isinstance(quantizer, Uniform) else {}

    def set_chosen(self, side: str, chosen: State) -> None:
        if blank := _quantizers.blank_state(side, self.quantizer(side), self.stack):
            self.set_state(side, blank | chosen)

    def tie(self) -> Any:
        """Equal for layers that share their kernel, and round it alike."""
        quantizer = self.quantizer(KERNEL)
        is_plain = not (_quantizers.is_custom(quantizer) or isinstance(quantizer, Learned))
        rounding = str(_quantizers.fields_of(quantizer)) if is_plain else id(quantizer)
        return id(self.holder), self.arrangement, rounding

    def own_copy(self, side: str, quantizer: AnyQuantizer) -> AnyQuantizer:
        """The quantizer for one side of this layer, with fresh state if it has any."""
        if not isinstance(quantizer, Learned):
            return _quantizers.uncalibrated(quantizer)
        operand, features = (
            (None, self.features) if side == INPUT else (self.kernel, self.arrangement.arranged[-1])
        )
        operand = None if isinstance(operand, jax.ShapeDtypeStruct) else operand
        return quantizer._with(
            {quantizer._parameter: quantizer._stacked(operand, features, self.stack)}
        )

    @property
    @abc.abstractmethod
    def holder(self) -> Any:
        """What holds the kernel."""

    @property
    @abc.abstractmethod
    def kernel(self) -> Any: ...

    @property
    @abc.abstractmethod
    def is_frozen(self) -> bool: ...

    @property
    @abc.abstractmethod
    def implementation(self) -> Implementation | None: ...

    @property
    @abc.abstractmethod
    def settings(self) -> dict[str, Any] | None:
        """The `settings_of` the layer, if they are known."""

    @abc.abstractmethod
    def quantizer(self, side: str) -> Any:
        """One side's quantizer, with its state."""

    @abc.abstractmethod
    def set_quantizer(self, side: str, quantizer: AnyQuantizer) -> None: ...

    @abc.abstractmethod
    def set_state(self, side: str, state: State) -> None:
        """Gives new values to the arrays that one of our quantizers has."""

    @abc.abstractmethod
    def set_kernel(self, latent: jax.Array) -> None: ...

    @abc.abstractmethod
    def set_implementation(self, implementation: Implementation) -> None: ...

    @abc.abstractmethod
    def observe(self, report: Callable[..., None], numbers: jax.Array) -> None:
        """Makes the layer compute in float, and report its inputs as an `Observer` does."""

    @abc.abstractmethod
    def freeze(self, kernel: Any, tied_to: "Site | None" = None) -> None:
        """`kernel` is a `PackedKernel` or floats. With `tied_to`, the two layers share it."""


class NnxSite(Site):
    def __init__(self, path: Path, layer: QuantizedLayer) -> None:
        self.path, self.layer = path, layer
        self.weight, self.arrangement = layer._weight, layer._arrangement
        self.features = self.arrangement.arranged[-2] * getattr(layer, "feature_group_count", 1)

    @property
    def holder(self) -> nnx.Variable:
        return self.layer._variable

    @property
    def kernel(self) -> Any:
        return self.holder.get_raw_value()

    @property
    def is_frozen(self) -> bool:
        return self.layer._is_frozen

    @property
    def implementation(self) -> Implementation | None:
        return self.layer.implementation

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.layer)

    def quantizer(self, side: str) -> Any:
        return getattr(self.layer, side)

    def set_quantizer(self, side: str, quantizer: AnyQuantizer) -> None:
        setattr(self.layer, side, quantizer)

    def set_state(self, side: str, state: State) -> None:
        for name, value in state.items():
            getattr(self.quantizer(side), name).set_value(value)

    def set_kernel(self, latent: jax.Array) -> None:
        self.holder.set_value(latent)

    def set_implementation(self, implementation: Implementation) -> None:
        self.layer.implementation = implementation

    def observe(self, report: Callable[..., None], numbers: jax.Array) -> None:
        self.layer.input_quantizer = Observer(report, Calibrated(numbers))

    def freeze(self, kernel: Any, tied_to: Site | None = None) -> None:
        self.layer._freeze(kernel)
        if tied_to:
            setattr(self.layer, self.weight, tied_to.holder)


class MarkedSite(Site):
    """The site of a box, or of a linen layer's params. Its mark holds the quantizers' state."""

    def __init__(self, path: Path, node: Any) -> None:
        self.path, self.params, self.is_boxed = path, entries_of(node), isinstance(node, Box)
        mark = self.mark = mark_in(self.params, dotted(path))
        self.weight, self.arrangement, self.features = mark.weight, mark.arrangement, mark.features
        self.may_move = mark.may_move

    def parameters(self) -> Parameters:
        """The parameters for a product that the rewriter has found."""
        mark, quantizers = self.mark, [self._in_call(side) for side in NAMES]
        if mark.observer:
            quantizers[0] = Observer(mark.observer, mark.state["observer"])
        layer = SimpleNamespace(
            **dict(zip(NAMES, quantizers, strict=True)),
            dtype=None,
            implementation=mark.implementation,
        )
        return Parameters.of(layer, self.kernel, self.arrangement, None, self.is_frozen)

    def values(self) -> jax.Array:
        """The quantized weights in float, for any use other than a product."""
        if self.is_frozen or self.mark.observer:
            return jnp.asarray(self.kernel[...])
        quantizer, arrangement = self._in_call(KERNEL), self.arrangement
        return arrangement.undo(
            for_each_product(_quantizers.values, quantizer, self.kernel, arrangement)
        )

    def _in_call(self, side: str) -> AnyQuantizer:
        if self.mark.input_quantizer is not_stored:
            raise ValueError(
                "A weight was saved with an input quantizer from outside bnnjax.quant. "
                "Load it with like=."
            )
        self.require_scales("A weight")
        return self.quantizer(side)

    def require_scales(self, subject: str) -> None:
        require_scales(self.mark, any(map(self.chosen, NAMES)), subject, len(self.stack))

    def start_state(self) -> None:
        """Gives a new mark's quantizers the state that they lack."""
        for side in NAMES:
            own = self.quantizer(side)
            if isinstance(own, Learned) and parameter_name(side, own) not in self.params:
                self.set_quantizer(side, self.own_copy(side, own))
            self.set_chosen(side, self.chosen(side))

    def update_mark(self, **changes: Any) -> None:
        self.mark = self.params[MARK] = self.mark.replace(**changes)

    @property
    def layer_path(self) -> Path:
        return self.path[self.path[:1] == ("params",) :]

    @property
    def holder(self) -> Any:
        return self.kernel if self.is_boxed else self.params

    @property
    def kernel(self) -> Any:
        kernel = self.params[self.weight]
        return kernel.value if isinstance(kernel, nn.Partitioned) else kernel

    @property
    def is_frozen(self) -> bool:
        return self.mark.is_frozen

    @property
    def implementation(self) -> Implementation | None:
        return self.mark.implementation

    @property
    def settings(self) -> dict[str, Any] | None:
        return None if self.mark.settings is None else dict(self.mark.settings)

    def tie(self) -> Any:
        is_learned = isinstance(self.mark.kernel_quantizer, Learned)
        return id(self.params) if is_learned else super().tie()

    def quantizer(self, side: str) -> Any:
        quantizer = getattr(self.mark, side)
        if isinstance(quantizer, Learned) and parameter_name(side, quantizer) in self.params:
            value = self.params[parameter_name(side, quantizer)]
            return quantizer._with({quantizer._parameter: value})
        if isinstance(quantizer, Uniform):
            return quantizer._with(self.mark.state.get(side, {}))
        return quantizer

    def set_quantizer(self, side: str, quantizer: AnyQuantizer) -> None:
        self._drop_state(side)
        self.update_mark(**{side: _quantizers.uncalibrated(quantizer)})
        if isinstance(quantizer, Learned):
            self.set_state(side, quantizer._state())
        else:
            self.set_state(side, _quantizers.blank_state(side, quantizer, self.stack))

    def set_state(self, side: str, state: State) -> None:
        if isinstance(quantizer := getattr(self.mark, side), Learned):
            self.params[parameter_name(side, quantizer)] = state[quantizer._parameter]
            return
        own = {name: self.mark.state.get(name) for name in NAMES} | {side: state}
        self.update_mark(state={name: each for name, each in own.items() if each})
        if not self.is_frozen and any(_quantizers.blank_state(n, self.quantizer(n)) for n in NAMES):
            shape = (1, 1) if any(map(self.chosen, NAMES)) else ()
            self.update_mark(
                state={**self.mark.state, CALIBRATED: jnp.zeros((*self.stack, *shape))}
            )

    def _drop_state(self, side: str) -> None:
        if isinstance(quantizer := getattr(self.mark, side), Learned):
            self.params.pop(parameter_name(side, quantizer), None)
        kept = {name: x for name, x in self.mark.state.items() if name not in (side, CALIBRATED)}
        self.update_mark(state=kept)

    def set_kernel(self, latent: jax.Array) -> None:
        box = self.params[self.weight]
        is_boxed = isinstance(box, nn.Partitioned)
        self.params[self.weight] = box.replace(value=latent) if is_boxed else latent

    def set_implementation(self, implementation: Implementation) -> None:
        self.update_mark(implementation=implementation)

    def observe(self, report: Callable[..., None], numbers: jax.Array) -> None:
        self.update_mark(observer=report, state={**self.mark.state, "observer": numbers})

    def freeze(self, kernel: Any, tied_to: Site | None = None) -> None:
        box = self.params[self.weight]
        becomes_packed = isinstance(kernel, PackedKernel) and not self.is_frozen
        if becomes_packed and isinstance(box, nn.Partitioned):
            self.params[self.weight] = box.replace(names=kernel.axis_names(box.names))
        self.set_kernel(kernel)
        chosen = self.chosen(INPUT)
        self._drop_state(KERNEL)
        self.update_mark(is_frozen=True)
        self.set_chosen(INPUT, chosen)

"""The quantized layers of an NNX or a linen model, behind one interface."""

import abc
from collections.abc import Callable, Mapping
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
from bnnjax.layers._linen import parameter_name
from bnnjax.layers._mark import CALIBRATED, MARK, mark_in
from bnnjax.layers._nnx import Calibrated, QuantizedLayer
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._product import Observer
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
    features: int  # of its input

    @property
    def layer_path(self) -> Path:
        """As `where` sees it."""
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
        return id(self.holder)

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
        """With its state."""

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
        """`kernel` is a `PackedKernel` or floats. It is that of `tied_to`, if there is one."""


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

    def tie(self) -> Any:
        quantizer = self.quantizer(KERNEL)
        is_plain = not (_quantizers.is_custom(quantizer) or isinstance(quantizer, Learned))
        rounding = str(_quantizers.fields_of(quantizer)) if is_plain else id(quantizer)
        return id(self.holder), self.arrangement, rounding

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


class LinenSite(Site):
    """Over one layer's params, whose mark holds the quantizers' state."""

    def __init__(self, path: Path, params: dict[str, Any]) -> None:
        self.path, self.params = path, params
        mark = self.mark = mark_in(params, dotted(path))
        self.weight, self.arrangement, self.features = mark.weight, mark.arrangement, mark.features

    def update_mark(self, **changes: Any) -> None:
        self.mark = self.params[MARK] = self.mark.replace(**changes)

    @property
    def layer_path(self) -> Path:
        return self.path[1:]

    @property
    def holder(self) -> Mapping[str, Any]:
        return self.params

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

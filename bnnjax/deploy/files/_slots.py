"""The slots of a model: each array that a file holds for it, with what the file must say of it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax._core import _inputs, _scales
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.deploy._weights import dotted, frozen_kernels, is_module, module_settings, named_weights
from bnnjax.deploy.files._container import describe, plain
from bnnjax.deploy.files._modules import SplitModule
from bnnjax.layers._nnx import FrozenWeight


class Slot(NamedTuple):
    value: Any  # an array, or a `jax.ShapeDtypeStruct`
    description: str
    packed: PackedArray | None = None  # whose words `value` is
    holds_integers: bool = False  # as plain codes and zero points must


class Slots:
    """For a private copy of a frozen model, which is changed. `version` is the file format's."""

    def __init__(self, model: Any, version: int, names_in_file: Collection[str] = ()) -> None:
        self._version = version
        self._kernels, self._settings = frozen_kernels(model), module_settings(model)
        # In an `nnx.state`, a packed kernel comes without the layer that describes it.
        self._bare_words = {
            dotted((*path, "value"))
            for path, node in jax.tree.leaves_with_path(model, _is_module_or_variable)
            if isinstance(node, FrozenWeight) and dotted(path[-1:]) in ("kernel", "embedding")
        }
        self._splits = jax.tree.map_with_path(
            lambda path, node: SplitModule(node, path, names_in_file) if is_module(node) else node,
            model,
            is_leaf=is_module,
        )
        self._weights = named_weights(
            self._with(lambda split: nnx.as_pure(split.weights)), _is_coded
        )
        self.has_own_codes = any(map(_is_coded, self._weights.values()))  # outside any layer
        self.by_name: dict[str, Slot] = {}
        for name, value in self._weights.items():
            for own_name, slot in self._slots(name, value).items():
                if self.by_name.setdefault(own_name, slot) is not slot:
                    raise ValueError(f"Two weights have the dotted path {own_name}: rename one.")

    def filled(self, arrays: Mapping[str, Any]) -> Any:
        """The model, with `arrays` in its slots."""
        values = [self._filled(name, like, arrays) for name, like in self._weights.items()]
        structure = jax.tree.structure(self._with(lambda split: split.weights), _is_coded)
        return jax.tree.map(
            lambda like, own: like.merged(own) if isinstance(like, SplitModule) else own,
            self._splits,
            jax.tree.unflatten(structure, values),
            is_leaf=_is_coded,
        )

    def _with(self, part: Callable[[SplitModule], Any]) -> Any:
        """The model, with this part of each module in its place."""
        return jax.tree.map(lambda x: part(x) if isinstance(x, SplitModule) else x, self._splits)

    def _slots(self, name: str, value: Any) -> dict[str, Slot]:
        if isinstance(value, QuantizedArray):
            slots: dict[str, Slot] = {}
            for part in self._stored_parts(value):
                for own, slot in self._slots(_joined(name, part), getattr(value, part)).items():
                    slots[own] = slot._replace(holds_integers=part in ("codes", "zero_point"))
            if blocking := value._blocking:
                scale = slots[_joined(name, "scale")]
                text = f"{scale.description}, blocks of {blocking.size}, axis {blocking.axis}"
                slots[_joined(name, "scale")] = scale._replace(description=text)
            return slots
        if isinstance(value, PackedArray):
            name = _joined(name, "words")
            if self._version == 1:
                return self._slots(name, value.words)
            text = f"{describe(kind_of(value), value.shape)}, axis {value.axis}"
            return {name: Slot(value.words, text, value)}
        value = _as_array(name, value)
        if (kernel := self._kernels.get(name)) is None:
            text = plain(value) + self._settings.get(name, "")
            return {name: Slot(value, text, holds_integers=name in self._bare_words)}
        kernel_format = kernel.format
        text = describe(kernel_format.code or value.dtype, kernel.shape) + kernel_format.settings
        if self._version > 1:
            text += kernel_format.input_codes
        if kernel_format.block_size:
            text += f", blocks of {kernel_format.block_size}"
        return {name: Slot(value, text, kernel.codes)}

    def _stored_parts(self, q: QuantizedArray) -> list[str]:
        """An offset of 0 is left out. So was, in version 1, a number for scale or zero point."""
        parts = ["codes", "scale", "zero_point"]
        if self._version == 1 and not q.block_size:
            parts = [part for part in parts if not _scales.is_static(getattr(q, part))]
        return parts if _scales.is_zero(q.offset) else [*parts, "offset"]

    def _filled(self, name: str, like: Any, arrays: Mapping[str, Any]) -> Any:
        if isinstance(like, PackedArray):
            words = arrays[_joined(name, "words")]
            return PackedArray(words, like.size, like.bits, like.encoding, like.axis)
        if not isinstance(like, QuantizedArray):
            return arrays[name]
        parts: dict[str, Any] = {"scale": like.scale, "zero_point": like.zero_point}
        for part in self._stored_parts(like):
            own = getattr(like, part)
            value = self._filled(_joined(name, part), own, arrays)
            parts[part] = value.item() if _scales.is_static(own) else value
        return unchecked_quantized(**parts, blocking=like._blocking)


def _is_coded(node: Any) -> bool:
    return isinstance(node, _inputs.Coded)


def _is_module_or_variable(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.Variable)


def _joined(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


def _as_array(name: str, value: Any) -> Any:
    array = np.asarray(value) if isinstance(value, int | float | complex | np.generic) else value
    is_array = isinstance(array, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    if is_array and any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool)):
        is_swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
        return array.astype(array.dtype.newbyteorder("=")) if is_swapped else array
    given = f"an array of {array.dtype}" if is_array else f"a {type(value).__name__}"
    raise TypeError(
        f"A file holds only arrays of numbers, but {name or 'the model'} is {given}. For a random "
        "key, use jax.random.key_data. The calls are save(model, path) and load(path, like=model)."
    )

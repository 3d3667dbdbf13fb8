"""What the loaders of language models share: reading settings, and filling a `Decoder`."""

import abc
import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax._core import _inputs
from bnnjax._core._inputs import shown
from bnnjax._core._memory import aligned_empty
from bnnjax.deploy._walk import cloned
from bnnjax.models import Decoder, DecoderConfig
from bnnjax.models._decoder._config import LARGEST_HEAD, checked_size, positive

ARCHITECTURES = ("llama", "qwen2", "qwen3", "bitnet")
_LONGEST_MESSAGE = 700
_TRANSPOSED_AT_ONCE = 64  # rows, which then stay in cache


class Settings:
    """A file's settings. `finish` refuses those that were not read, so that none is ignored."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{prefix.rstrip('.')} must hold settings, got {values!r:.80}.")
        self._prefix = prefix
        self._unread = {k.removeprefix(prefix): v for k, v in values.items() if v is not None}

    def has(self, name: str) -> bool:
        return name in self._unread

    def get(self, name: str, default: Any = None) -> Any:
        """Without a default, the setting must be there."""
        if (value := self._unread.pop(name, default)) is None:
            raise ValueError(f"it lacks the setting {self._prefix}{name}.")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        return checked_size(self.get(name, default), self._prefix + name)

    def head_size(self, name: str, default: int) -> int:
        return checked_size(self.get(name, default), self._prefix + name, LARGEST_HEAD)

    def number(self, name: str, default: float | None = None) -> float:
        return positive(self.get(name, default), self._prefix + name)

    def strings(self, name: str) -> list[str]:
        if not isinstance(values := self.get(name, []), list):
            raise ValueError(f"{self._prefix}{name} must be a list, got {values!r:.80}.")
        return [str(value) for value in values]

    def numbers_for(self, kind: str, *names: str) -> list[float]:
        """The settings that this kind of rotary scaling cannot do without."""
        if missing := [self._prefix + name for name in names if not self.has(name)]:
            raise ValueError(f"its rotary scaling is {kind!r}, but it lacks {missing[0]}.")
        return [self.number(name) for name in names]

    def choice(self, name: str, options: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(name, default)) not in list(options):
            known = " or ".join(map(repr, options))
            raise ValueError(
                f"it has {self._prefix}{name}={value!r:.80}, but only {known} is known."
            )
        return value

    def finish(
        self, neutral: Mapping[str, Collection[Any]] = {}, without_effect: Collection[str] = ()
    ) -> None:
        """`neutral` lists the values at which a setting changes nothing."""
        for name in filter(self.has, neutral):
            self.choice(name, neutral[name])
        if unknown := [name for name in self._unread if name not in without_effect]:
            some = (f"{shown(self._prefix + n)}={self._unread[n]!r:.40}" for n in unknown[:3])
            raise ValueError(
                f"it has settings that are not known, and may change it: {', '.join(some)}."
            )


class Checkpoint(abc.ABC):
    """An open file or folder. A matrix has the shape [outputs, inputs]."""

    names: ClassVar[Mapping[str, str]]  # the format's name for each attribute of `Decoder`
    config: DecoderConfig
    unread: dict[str, tuple[int, ...]]  # the shapes of the tensors that nothing has taken yet

    @abc.abstractmethod
    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Takes a tensor, which must have this shape, some float dtype, and finite values."""

    @abc.abstractmethod
    def embed(self, name: str, shape: tuple[int, int]) -> nnx.Module: ...

    @abc.abstractmethod
    def linear(self, name: str, shape: tuple[int, int]) -> nnx.Module: ...

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.unread:
            raise ValueError(f"it lacks the tensor {name}.")
        return self.unread[name]

    def take(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self.shape(name)) != shape:
            raise ValueError(f"{name} has the shape {found}, but the settings call for {shape}.")
        del self.unread[name]


def decoder_of(checkpoint: Checkpoint) -> Decoder:
    config = checkpoint.config
    # Only one block is traced, so time goes to the blocks that the file really has.
    one_block = dataclasses.replace(config, layers=1)
    model = nnx.eval_shape(lambda: Decoder(one_block, rngs=nnx.Rngs(0)))

    def filled(module: Any, prefix: str) -> Any:
        for attribute, layer in list(vars(module).items()):
            name = prefix + checkpoint.names.get(attribute, "")
            if isinstance(layer, nnx.RMSNorm):
                scale = checkpoint.floats(f"{name}.weight", (layer.num_features,))
                layer.scale.set_raw_value(on_device(scale))  # type: ignore[union-attr]
            elif isinstance(layer, nnx.Linear):
                shape = layer.out_features, layer.in_features
                vars(module)[attribute] = checkpoint.linear(name, shape)
            elif isinstance(layer, nnx.Embed):
                module.embed = checkpoint.embed(name, (layer.num_embeddings, layer.features))
        return module

    prefixes = (f"{checkpoint.names['blocks']}.{index}." for index in range(config.layers))
    model.blocks = nnx.List(filled(cloned(model.blocks[0], {}), prefix) for prefix in prefixes)
    model.config = config
    filled(model, "")
    if unknown := list(checkpoint.unread):
        more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
        some = ", ".join(map(shown, unknown[:3]))
        raise ValueError(f"it has tensors that are not known: {some}{more}.")
    return model


def finite(values: np.ndarray, name: str) -> np.ndarray:
    """Returns `values`, or raises if one is not finite in float32.

    Floats of one sign are ordered as their bits are, with NaN last. Comparing bits is several
    times as fast as `isfinite` on 16-bit floats, and makes no copy.
    """
    largest = min(float(jnp.finfo(dtype).max) for dtype in (values.dtype, np.float32))
    for limit, kind in ((largest, "i"), (-largest, "u")):
        bits = f"{kind}{values.itemsize}"
        if values.view(bits).max(initial=0) > np.array(limit, values.dtype).view(bits):
            raise ValueError(
                f"it is damaged: {shown(name)} is not finite. It holds NaN, infinity or a number "
                "too large for float32."
            )
    return values


def on_device(values: np.ndarray) -> jax.Array:
    """A float32 copy on the device. A transposed matrix is copied a few columns at a time."""
    copy = aligned_empty(values.shape, np.float32)
    step = _TRANSPOSED_AT_ONCE if not values.flags.c_contiguous else values.shape[-1]
    for first in range(0, values.shape[-1], step):
        copy[..., first : first + step] = values[..., first : first + step]
    return jax.device_put(copy)


def bias_settings(bias: np.ndarray | None) -> dict[str, Any]:
    """The arguments that give a dense layer this bias."""
    return {"use_bias": False} if bias is None else {"bias_init": lambda *_: on_device(bias)}


def float_linear(weights: np.ndarray, bias: np.ndarray | None) -> nnx.Linear:
    settings = {"kernel_init": lambda *_: on_device(weights.T), **bias_settings(bias)}
    return nnx.Linear(*weights.shape[::-1], **settings, rngs=nnx.Rngs(0))


def float_embed(table: np.ndarray) -> nnx.Embed:
    return nnx.Embed(*table.shape, embedding_init=lambda *_: on_device(table), rngs=nnx.Rngs(0))


def checked_bits(activation_bits: Any) -> int | None:
    if activation_bits is None:
        return None
    if not 2 <= (bits := _inputs.as_int(activation_bits, "activation_bits")) <= 8:
        raise ValueError(f"activation_bits must be from 2 to 8, or None for float, got {bits}.")
    return bits


def as_path(path: Any, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a name such as "~backup"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Names the file in any error. The arguments have been checked, so the file is at fault."""
    try:
        yield
    except (OverflowError, TypeError, ValueError) as error:
        # A setting's value may be of any length, and the general checks of arguments print it.
        text = str(error)
        cut = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
        raise ValueError(f"Cannot load {path}: {cut}") from (error if cut == text else None)

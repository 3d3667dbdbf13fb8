"""Saves and loads frozen models, and any other tree of arrays."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np
from flax import nnx

from bnnjax._core._code import BINARY
from bnnjax.arrays import pack
from bnnjax.deploy._freeze import abstract_frozen, is_linen_pair
from bnnjax.deploy._weights import is_module
from bnnjax.deploy.files import _container, _tensors
from bnnjax.deploy.files._container import Tensor, plain
from bnnjax.deploy.files._ranges import with_input_ranges
from bnnjax.deploy.files._slots import Slot, Slots
from bnnjax.layers import _linen, _nnx

Saved = TypeVar("Saved")

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes weights to one safetensors file, atomically. A file that is replaced keeps its mode.

    Args:
        model: What `freeze` returned; for linen, the variables alone will do. Or any pytree of
            arrays, `PackedArray`s, `QuantizedArray`s and frozen models.
        path: The file to write or replace.
    """
    tree: Any = model[1] if is_linen_pair(model) else model
    _require_frozen(tree)
    slots = Slots(abstract_frozen(tree), _container.VERSION)
    tensors = {name: _tensors.stored(name, slot) for name, slot in slots.by_name.items()}
    _container.write(Path(path).expanduser(), tensors)


def load(path: str | os.PathLike[str], like: Saved) -> Saved:
    """What `save` wrote. The file holds weights only, and no code.

    A file that is truncated, damaged, from a newer version or for other weights or layer settings
    raises a `ValueError` that says which. 64-bit values that JAX would narrow come back in NumPy.

    Args:
        path: The file.
        like: A model of the same architecture, which is left as it is: trainable, frozen, or
            abstract from `nnx.eval_shape`. For linen, its variables or `(module, variables)`. Or a
            tree of the same structure, shapes and encodings.
    """
    if is_linen_pair(like):
        return cast(Saved, (like[0], load(path, like[1])))
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got {type(path).__name__}. The call is "
            "load(path, like=model)."
        )
    file = Path(path).expanduser()
    version, tensors = _container.read(file)
    slots = Slots(with_input_ranges(abstract_frozen(like), tensors), version, tensors)
    if version == 1:
        tensors = {
            name: _migrated(tensor, slots.by_name.get(name)) for name, tensor in tensors.items()
        }
    _require_same(tensors, slots.by_name, file)
    if version == 1 and slots.has_own_codes:
        warnings.warn(
            f"{file} has format version 1, which does not record the encoding of a PackedArray "
            "outside a layer, or a scale that is one number. Those are taken from like: check "
            "them, and save the result again.",
            stacklevel=2,
        )
    return slots.filled(
        {name: _tensors.restored(tensors[name], slot, file) for name, slot in slots.by_name.items()}
    )


def _require_frozen(tree: Any) -> None:
    def is_latent(node: Any) -> bool:
        if is_module(node):
            layers = (layer for _, layer in nnx.iter_modules(node))
            return any(isinstance(n, _nnx.QuantizedLayer) and not n.kernel_format for n in layers)
        return _linen.is_marked(node)

    nodes = jax.tree.leaves(tree, lambda node: is_module(node) or _linen.is_marked(node))
    if any(map(is_latent, nodes)):
        raise TypeError(
            "model still has latent weights, which this format does not hold. Save freeze(model) "
            "to deploy it, or use Orbax for a checkpoint to train on from."
        )


def _migrated(tensor: Tensor, slot: Slot | None) -> Tensor:
    """Packs a float kernel of -1 and +1. Larq layers with no quantizer were saved as such."""
    if slot is None or slot.packed is None or tensor.data.dtype != np.float32:
        return tensor
    as_signs = tensor.description.replace("float32", str(BINARY), 1)
    is_whole = tensor.description.startswith(plain(tensor.data))
    if as_signs != slot.description or not is_whole or not (abs(tensor.data) == 1).all():
        return tensor
    return Tensor(np.asarray(pack(tensor.data, axis=-2).words), as_signs)


def _require_same(tensors: dict[str, Tensor], slots: dict[str, Slot], path: Path) -> None:
    found = {name: tensor.description for name, tensor in tensors.items()}
    wanted = {name: slot.description for name, slot in slots.items()}
    differences = [
        f"{name} is {found.get(name, 'missing')} in the file "
        f"and {wanted.get(name, 'missing')} in like"
        for name in wanted | found
        if _as_jax_sees(found.get(name, "")) != _as_jax_sees(wanted.get(name, ""))
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise ValueError(f"{path} is for another architecture: {'; '.join(differences[:3])}{more}.")


def _as_jax_sees(description: str) -> str:
    """Without jax_enable_x64, an abstract `like` has 32 bits where the model has 64."""
    if jax.config.read("jax_enable_x64"):
        return description
    return re.sub(r"^\w+", lambda dtype: _NARROWED.get(dtype[0], dtype[0]), description)

"""Saves and loads frozen models."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax._core import _inputs
from bnnjax._core._bits import WORD_BITS, with_length
from bnnjax.deploy._freeze import LinenPair, Variables, abstract_frozen, is_linen_pair
from bnnjax.deploy._weights import WEIGHTS, frozen_kernels, named_weights
from bnnjax.deploy.files import _container
from bnnjax.deploy.files._container import Tensor, describe, plain
from bnnjax.layers import _linen, _nnx
from bnnjax.layers._frozen import FrozenKernel

Saved = TypeVar("Saved", bound=nnx.Module | Variables | LinenPair)


def save(model: nnx.Module | Variables | LinenPair, path: str | os.PathLike[str]) -> None:
    """Writes a frozen model's weights to one safetensors file, atomically.

    Args:
        model: What `freeze` returned. For linen, the variables alone will do.
        path: The file to write or replace.
    """
    frozen: Any = model[1] if is_linen_pair(model) else model
    _require_frozen(frozen)
    kernels, tensors = frozen_kernels(frozen), {}
    for name, weight in named_weights(frozen).items():
        if _inputs.is_traced(weight) or isinstance(weight, jax.ShapeDtypeStruct):
            raise TypeError(f"save needs concrete weights, but {name} is traced or abstract.")
        array, kernel = np.asarray(jnp.asarray(weight)), kernels.get(name)
        data = _dense_bits(array, kernel) if kernel and kernel.format.code else array
        tensors[name] = Tensor(data, _description(array, kernel))
    _container.write(Path(path).expanduser(), tensors)


def load(path: str | os.PathLike[str], like: Saved) -> Saved:
    """The frozen model that `save` wrote. The file holds weights only, and no code.

    A file that is truncated, damaged, from a newer version or for other weights or layer settings
    raises a `ValueError` that says which.

    Args:
        path: The file.
        like: A model of the same architecture, which is left as it is: trainable, frozen, or
            abstract from `nnx.eval_shape`. For linen, its variables or `(module, variables)`.
    """
    if is_linen_pair(like):
        return cast(Saved, (like[0], load(path, like[1])))
    _require_model(like, "like")
    tensors = _container.read(Path(path).expanduser())
    frozen = abstract_frozen(like)
    kernels, weights = frozen_kernels(frozen), named_weights(frozen)
    wanted = {name: _description(weight, kernels.get(name)) for name, weight in weights.items()}
    _require_same({name: tensor.description for name, tensor in tensors.items()}, wanted, path)
    leaves = [
        jnp.array(_restored(tensors[name], weight, kernels.get(name), path))
        for name, weight in weights.items()
    ]
    if not isinstance(frozen, nnx.Module):
        return jax.tree.unflatten(jax.tree.structure(frozen), leaves)
    state = jax.tree.unflatten(jax.tree.structure(nnx.state(frozen, WEIGHTS)), leaves)
    unsaved = jax.tree.map(_concrete, nnx.state(like, nnx.Not(WEIGHTS)))
    return nnx.merge(nnx.graphdef(frozen), state, unsaved)


def _description(weight: Any, kernel: FrozenKernel | None) -> str:
    if kernel is None:
        return plain(weight)
    return describe(kernel.format.code or weight.dtype, kernel.shape) + kernel.format.settings


def _restored(tensor: Tensor, weight: Any, kernel: FrozenKernel | None, path: Any) -> np.ndarray:
    """The array that `weight` stands for, once the tensor is seen to be what it claims."""
    stored, expected = plain(tensor.data), plain(weight)
    if kernel and (code := kernel.format.code):
        expected = describe("uint8", (code.bits, (math.prod(kernel.shape) + 7) // 8))
    if stored != expected:
        raise ValueError(f"{path} is damaged: it stores {tensor.description} as {stored}.")
    return _words(tensor.data, kernel) if kernel and kernel.format.code else tensor.data


def _dense_bits(words: np.ndarray, kernel: FrozenKernel) -> np.ndarray:
    """uint8 [planes, ceil(elements / 8)]: each plane's bits in C order, with no gaps."""
    assert kernel.format.code is not None
    planes = np.stack(np.split(words.astype("<u4"), kernel.format.code.bits, axis=-2))
    rows = np.ascontiguousarray(planes.swapaxes(-1, -2)).view(np.uint8)
    bits = np.unpackbits(rows, -1, count=kernel.format.size, bitorder="little").swapaxes(-1, -2)
    return np.packbits(bits.reshape(len(planes), -1), -1, bitorder="little")


def _words(dense: np.ndarray, kernel: FrozenKernel) -> np.ndarray:
    """The inverse of `_dense_bits`."""
    planes, count = len(dense), math.prod(kernel.shape)
    bits = np.unpackbits(dense, -1, count=count, bitorder="little").reshape(planes, *kernel.shape)
    unused = np.zeros(with_length(bits.shape, -2, -kernel.format.size % WORD_BITS), np.uint8)
    rows = np.packbits(np.concatenate([bits, unused], -2).swapaxes(-1, -2), -1, bitorder="little")
    return np.concatenate(np.ascontiguousarray(rows).view("<u4").swapaxes(-1, -2), -2)


def _concrete(leaf: Any) -> jax.Array:
    """What is not saved is `like`'s, or zeros and seed 0 where that is abstract."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.copy()
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), leaf.shape)
    return jnp.zeros(leaf.shape, leaf.dtype)


def _require_model(model: Any, name: str) -> None:
    if not isinstance(model, nnx.Module) and not (isinstance(model, Mapping) and "params" in model):
        raise TypeError(
            f"{name} must be an NNX module or a linen module's variables, got "
            f"{type(model).__name__}. The calls are save(model, path) and load(path, like=model)."
        )


def _require_frozen(model: Any) -> None:
    _require_model(model, "model")
    if isinstance(model, nnx.Module):
        layers = (node for _, node in nnx.iter_modules(model))
        latent = any(isinstance(n, _nnx.QuantizedLayer) and n.kernel_format is None for n in layers)
    else:
        latent = bool(_linen.marks(model))
    if latent:
        raise TypeError(
            "model still has latent weights, which this format does not hold. Save freeze(model) "
            "to deploy it, or use Orbax for a checkpoint to train on from."
        )


def _require_same(found: dict[str, str], wanted: dict[str, str], path: Any) -> None:
    differences = [
        f"{name} is {found.get(name, 'missing')} in the file "
        f"and {wanted.get(name, 'missing')} in like"
        for name in wanted | found
        if found.get(name) != wanted.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise ValueError(f"{path} is for another architecture: {'; '.join(differences[:3])}{more}.")

"""Saves and loads frozen models."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import _inputs
from bnnjax._bits import WORD_BITS, with_length
from bnnjax.deploy import _container
from bnnjax.deploy._container import Tensor, describe
from bnnjax.deploy._freeze import Variables, abstract_frozen
from bnnjax.deploy._weights import WEIGHTS, named_weights, packed_kernels
from bnnjax.layers import _linen, _nnx
from bnnjax.layers._kernel import FrozenKernel

Saved = TypeVar("Saved", bound=nnx.Module | Variables)


def save(model: nnx.Module | Variables, path: str | os.PathLike[str]) -> None:
    """Writes a frozen model's weights to one safetensors file, atomically.

    Args:
        model: What `freeze` returned: an NNX module, or a linen module's variables.
        path: The file to write or replace.
    """
    _require_frozen(model)
    kernels, tensors = packed_kernels(model), {}
    for name, weight in named_weights(model).items():
        if _inputs.is_traced(weight) or isinstance(weight, jax.ShapeDtypeStruct):
            raise TypeError(f"save needs concrete weights, but {name} is traced or abstract.")
        array = np.asarray(jnp.asarray(weight))
        if kernel := kernels.get(name):
            tensors[name] = Tensor(_dense_bits(array, kernel), _packing(kernel))
        else:
            tensors[name] = Tensor(array)
    _container.write(Path(path).expanduser(), tensors)


def load(path: str | os.PathLike[str], like: Saved) -> Saved:
    """The frozen model that `save` wrote. The file holds weights only, and no code.

    A file that is truncated, damaged, from a newer version or for other weights raises a
    `ValueError` that says which.

    Args:
        path: The file.
        like: A model of the same architecture, which is left as it is: trainable, frozen, or
            abstract from `nnx.eval_shape`. For linen, its variables.
    """
    _require_model(like, "like")
    tensors = _container.read(Path(path).expanduser())
    frozen = abstract_frozen(like)
    kernels, weights = packed_kernels(frozen), named_weights(frozen)
    wanted = {
        name: _packing(kernels[name]) if name in kernels else describe(weight.dtype, weight.shape)
        for name, weight in weights.items()
    }
    _require_same({name: tensor.description for name, tensor in tensors.items()}, wanted, path)
    leaves = [
        jnp.array(
            _words(tensors[name].data, kernels[name]) if name in kernels else tensors[name].data
        )
        for name in weights
    ]
    if not isinstance(frozen, nnx.Module):
        return jax.tree.unflatten(jax.tree.structure(frozen), leaves)
    state = jax.tree.unflatten(jax.tree.structure(nnx.state(frozen, WEIGHTS)), leaves)
    random_state = jax.tree.map(_concrete, nnx.state(like, nnx.RngState))
    return nnx.merge(nnx.graphdef(frozen), state, random_state)


def _packing(kernel: FrozenKernel) -> str:
    return describe(kernel.format.code, kernel.shape)


def _dense_bits(words: np.ndarray, kernel: FrozenKernel) -> np.ndarray:
    """uint8 [planes, ceil(elements / 8)]: each plane's bits in C order, with no gaps."""
    assert kernel.format.code is not None
    planes = np.stack(np.split(words.astype("<u4"), kernel.format.code.bits, axis=-2))
    rows = np.ascontiguousarray(planes.swapaxes(-1, -2)).view(np.uint8)
    bits = np.unpackbits(rows, -1, count=kernel.format.size, bitorder="little").swapaxes(-1, -2)
    return np.packbits(bits.reshape(len(planes), -1), -1, bitorder="little")


def _words(dense: np.ndarray, kernel: FrozenKernel) -> np.ndarray:
    """The inverse of `_dense_bits`."""
    assert kernel.format.code is not None
    planes, count = kernel.format.code.bits, math.prod(kernel.shape)
    if (dense.dtype, dense.shape) != (np.uint8, (planes, (count + 7) // 8)):
        stored = describe(dense.dtype, dense.shape)
        raise ValueError(f"The file is damaged: it stores {_packing(kernel)} as {stored}.")
    bits = np.unpackbits(dense, -1, count=count, bitorder="little").reshape(planes, *kernel.shape)
    unused = np.zeros(with_length(bits.shape, -2, -kernel.format.size % WORD_BITS), np.uint8)
    rows = np.packbits(np.concatenate([bits, unused], -2).swapaxes(-1, -2), -1, bitorder="little")
    return np.concatenate(np.ascontiguousarray(rows).view("<u4").swapaxes(-1, -2), -2)


def _concrete(leaf: Any) -> jax.Array:
    """Random state is not saved: it is `like`'s, or seed 0 where that is abstract."""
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

"""Restores a Flax or Orbax checkpoint that has been read without a target."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core._inputs import shown
from bnnjax.arrays import PackedArray
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._freeze import abstract_kernel, freeze_sites
from bnnjax.deploy._models import model_of
from bnnjax.deploy._sites import Site
from bnnjax.deploy._walk import dotted, path_of
from bnnjax.deploy.files import _arrays, _separate
from bnnjax.deploy.files._container import Refused
from bnnjax.deploy.files._loading import refuse
from bnnjax.deploy.rewrite import Converted
from bnnjax.layers._mark import COLLECTION, Mark
from bnnjax.layers._quantizers import NAMES


class _Checkpoint(_separate.Stored):
    def __init__(self, tree: Any) -> None:
        self._leaves = {dotted(path_of(keys)): x for keys, x in jax.tree.leaves_with_path(tree)}
        super().__init__(self._leaves)

    def read(self, stored_name: str, name: str, like: Any) -> Any:
        if isinstance(value := self._leaves[stored_name], str):
            return value
        array = value.copy() if isinstance(value, jax.Array) else _arrays.on_device(np.array(value))
        wanted = like.words if isinstance(like, PackedArray) else like
        if like is not None and (
            array.shape != wanted.shape or (array.dtype == np.uint32) != (wanted.dtype == np.uint32)
        ):
            refuse(
                f"{shown(name)} was stored as {array.dtype} {array.shape}, but is {wanted.dtype} "
                f"{wanted.shape} in like"
            )
        return dataclasses.replace(like, words=array) if isinstance(like, PackedArray) else array

    def holds_floats(self, stored_name: str) -> bool:
        return jnp.issubdtype(self._leaves[stored_name].dtype, jnp.floating)

    def has_frozen(self, site: Site) -> bool:
        name = dotted((*site.path, site.weight))
        if name in self.untaken:
            return not self.holds_floats(self.untaken[name])
        return any(own.startswith(f"{name}.") for own in self.untaken)


def restored(checkpoint: Any, like: Any) -> Any:
    tree = _filled(checkpoint, like).tree()
    return jax.tree.map(_without_scales, tree, is_leaf=lambda node: isinstance(node, Mark))


def restored_function(checkpoint: Any, code: Converted, params: Any) -> Any:
    """The checkpoint is of the params alone, or of the pair, whose function has the scales."""
    is_dict = isinstance(checkpoint, dict)
    parts = [checkpoint.get("0"), checkpoint.get("1")] if is_dict else checkpoint
    if len(checkpoint) == 2 and isinstance(parts[0], dict) and set(parts[0]) == {COLLECTION}:
        variables = {"params": parts[1], COLLECTION: parts[0][COLLECTION]}
    else:
        variables = {"params": checkpoint}
    restored = _filled(variables, {"params": params}).tree(state_in_marks=True)["params"]
    return model_of(code, Copy(restored), None)


def _filled(checkpoint: Any, like: Any) -> Copy:
    if not isinstance(checkpoint, dict | list | tuple):
        raise TypeError(
            f"checkpoint must be nested dicts, got {type(checkpoint).__name__}. Read it with "
            "flax.serialization.msgpack_restore, or with Orbax and no target."
        )
    stored = _Checkpoint(checkpoint)
    copy = Copy(_separate.as_stored(like, stored.untaken))
    if any(map(stored.has_frozen, sites := copy.sites)):
        copy.set_inference_mode()
        freeze_sites(sites, abstract_kernel)
    try:
        _separate.fill(copy, stored)
    except Refused as error:
        raise ValueError(f"The checkpoint {error}") from None
    return copy


def _without_scales(node: Any) -> Any:
    """Drops a mark's scales if they are zeros, as an optimizer's moments are. Refuses others."""
    if not isinstance(node, Mark) or node.is_frozen:
        return node
    if any(np.any(x) for x in jax.tree.leaves([node.state.get(side) for side in NAMES])):
        raise ValueError(
            f"The checkpoint has calibrated scales, which belong in the collection {COLLECTION!r}. "
            "Restore {'params': checkpoint} with all the module's variables as like."
        )
    return node.replace(state={name: x for name, x in node.state.items() if name not in NAMES})

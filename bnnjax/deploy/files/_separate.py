"""Fills a model from arrays that are stored one by one: in checkpoints, and before format 3.

Before format 3, a frozen kernel's scales and what `calibrate` chose lie beside the kernel, under
names such as `kernel_scale` and `input_scale`.
"""

import abc
import collections
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _scales
from bnnjax._core._inputs import shown
from bnnjax.arrays import PackedArray, QuantizedArray, pack
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT, KERNEL, MarkedSite, Site
from bnnjax.deploy._walk import Path, dotted, path_of
from bnnjax.deploy.files._arrays import as_array, joined
from bnnjax.deploy.files._container import Refused
from bnnjax.deploy.files._loading import concrete, refuse
from bnnjax.layers import _quantizers
from bnnjax.layers._mark import CALIBRATED, COLLECTION, MARK, unboxed
from bnnjax.layers._nnx import IN_FLAX_SHAPE
from bnnjax.layers._packed_kernel import PARTS, PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel, can_prepare, layouts_for
from bnnjax.quant._uniform import is_chosen


class Stored(abc.ABC):
    """Arrays by name, each of which is taken once."""

    def __init__(self, names: Iterable[str]) -> None:
        self.untaken = {short: name for name, short in without_boxes(names).items()}

    def find(self, *names: str) -> str | None:
        return next((name for name in names if name in self.untaken), None)

    def take(self, *names: str, like: Any = None) -> Any:
        """Reads the first of `names` that is stored, in the form of `like` if that is given."""
        if (name := self.find(*names)) is None:
            refuse(f"{shown(names[0])} is in like, but was not stored")
        return self.read(self.untaken.pop(name), name, like)

    @abc.abstractmethod
    def read(self, stored_name: str, name: str, like: Any) -> Any: ...

    @abc.abstractmethod
    def holds_floats(self, stored_name: str) -> bool: ...


def without_boxes(names: Iterable[str]) -> dict[str, str]:
    """Each name without the key "value" of a variable or a box, which is always an only child."""
    paths, children = [tuple(name.split(".")) for name in names], collections.defaultdict(set)
    for path in paths:
        for depth, key in enumerate(path):
            children[path[:depth]].add(key)
    return {
        dotted(path): ".".join(key for n, key in enumerate(path) if children[path[:n]] != {"value"})
        for path in paths
    }


def as_stored(like: Any, names: Collection[str]) -> Any:
    """`like`, without the boxes around weights that an earlier release stored as bare floats."""
    if not Copy(like).has_boxes:
        return like
    return unboxed(like, lambda keys: dotted(path_of(keys)) in names)


def names_of(paths: Collection[Path]) -> dict[Path, str]:
    short = without_boxes(map(dotted, paths))
    return {path: short[dotted(path)] for path in paths}


def fill(copy: Copy, stored: Stored) -> None:
    sites, like = copy.sites, copy.arrays()
    frozen = {(*site.path, site.weight): site for site in sites if site.is_frozen}
    prefixes = {
        ".".join(name.split(".")[:n]) for name in stored.untaken for n in range(name.count(".") + 2)
    }
    values: dict[Path, Any] = {}
    by_id: dict[int, Any] = {}  # a shared array is stored under one of its paths, or under each
    for path, name in sorted(names_of(like).items(), key=lambda item: item[1] not in prefixes):
        array, first = like[path], by_id.get(id(like[path]))
        if name not in prefixes and first is not None:
            values[path] = first
            continue
        if path in frozen and not isinstance(array, PackedKernel):
            value = _float_kernel(stored, name, frozen[path])
        else:
            value = _array(stored, name, array)
        is_tied = path in frozen and first is not None and np.array_equal(first, value)
        values[path] = first if is_tied else value
        by_id.setdefault(id(array), value)

    def other_state(path: Path, leaf: Any) -> Any:
        if not stored.find(dotted(path)):
            return concrete(path, leaf)
        found = stored.take(dotted(path))
        is_key_data = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) and found.dtype == np.uint32
        return jax.random.wrap_key_data(found) if is_key_data else found

    copy.map_arrays(lambda path, _: values[path], other_state)
    _fill_quantizers(sites, stored)
    if stored.untaken:
        refuse(*(f"{shown(name)} was stored, but is not in like" for name in stored.untaken))


def _fill_quantizers(sites: list[Site], stored: Stored) -> None:
    grids: dict[Any, Any] = {}  # tied layers store theirs once
    was_calibrated = False
    for site in sites:
        marker = stored.find(dotted((*site.path, MARK, CALIBRATED)))
        was_calibrated |= bool(marker) and is_chosen(stored.take(str(marker)), len(site.stack))
        site.set_chosen(INPUT, _chosen(stored, site, INPUT))
        grids[site.tie()] = _chosen(stored, site, KERNEL) or grids.get(site.tie(), {})
    for site in sites:
        if not site.is_frozen:
            site.set_chosen(KERNEL, grids[site.tie()])
    if (
        was_calibrated
        and any(site.is_boxed for site in sites)
        and not any(site.chosen(side) for site in sites for side in (INPUT, KERNEL))
    ):
        raise Refused(
            "is calibrated, but lacks its scales. Store the pair (apply, params), whose function "
            "has them."
        )


def _chosen(stored: Stored, site: Site, side: str) -> dict[str, Any]:
    """What `calibrate` chose for one side of a layer."""
    state, path = {}, site.path
    for name in _quantizers.blank_state(side, site.quantizer(side)):
        places = path, (*path, MARK), (COLLECTION, *path[1:])
        beside = dotted((*path, f"input_{name}" if side == INPUT else f"kernel_grid_{name}"))
        if stored.find(beside):
            value = stored.take(beside).astype(np.float32)
            state[name] = value[..., None, None] if side == INPUT else value
        elif own := stored.find(*(dotted((*place, side, name)) for place in places)):
            state[name] = stored.take(own)
    return {name: value for name, value in state.items() if is_chosen(value, len(site.stack))}


def _array(stored: Stored, name: str, like: Any) -> Any:
    if isinstance(like, PackedKernel):
        return _packed_kernel(stored, name, like)
    if isinstance(like, PackedArray):
        _check_settings(stored, name, like, "size", "bits", "encoding", "axis")
        return stored.take(joined(name, "words"), like=like)
    if not isinstance(like, QuantizedArray):
        return stored.take(name, like=as_array(name, like))
    _check_settings(stored, name, like, "block_size", "codebook")
    parts = {part: getattr(like, part) for part in PARTS}
    for part, own in parts.items():
        if not _scales.is_static(own):
            parts[part] = stored.take(joined(name, part), like=own)
        elif stored.find(joined(name, part)):  # Orbax and version 1 leave out a number
            parts[part] = stored.take(joined(name, part)).item()
    codes = _array(stored, joined(name, "codes"), like.codes)
    return unchecked_quantized(codes, **parts, blocking=like._blocking, codebook=like._codebook)


def _check_settings(stored: Stored, name: str, like: Any, *settings: str) -> None:
    """Compares the settings that Flax's serialization stores beside the arrays with `like`'s."""
    for setting in settings:
        own, wanted = joined(name, setting), getattr(like, setting)
        if stored.find(own) and not np.array_equal(found := stored.take(own), wanted):
            refuse(f"{shown(own)} was stored as {shown(found)}, but is {wanted} in like")


def _float_kernel(stored: Stored, name: str, site: Site) -> Any:
    """Reads a frozen kernel of floats, which earlier releases stored in its arranged shape."""
    is_current = stored.find(dotted((*site.path, IN_FLAX_SHAPE)))
    if is_current or (isinstance(site, MarkedSite) and stored.find(name)):
        return stored.take(name, like=site.kernel)
    arranged = jax.ShapeDtypeStruct((*site.stack, *site.arrangement.arranged), site.kernel.dtype)
    return site.arrangement.undo(stored.take(name, joined(name, "data"), like=arranged))


def _packed_kernel(stored: Stored, name: str, like: PackedKernel) -> PackedKernel:
    like = like.stored_shapes if isinstance(like, PreparedKernel) else like
    for layout in layouts_for(like):
        if found := stored.find(joined(name, f"{like._format}_{layout}")):
            shape = *like.words.shape[:-2], 1, layout.tiles * layout.tile_words
            tiles = stored.take(found, like=jax.ShapeDtypeStruct(shape, np.uint32))
            prepared = PreparedKernel.tree_unflatten((like._format, layout), [tiles])
            return prepared if can_prepare() else prepared.stored
    names = name, joined(name, "data"), joined(name, str(like._format))
    found = stored.find(*names)
    if found and like.is_signs and stored.holds_floats(stored.untaken[found]):
        # Version 1 kept a Larq kernel of -1 and +1 in float.
        floats = stored.take(found, like=jax.ShapeDtypeStruct(like.codes.shape, np.float32))
        if (abs(floats) != 1).any():
            refuse(f"{shown(name)} was stored in float, but is packed in like")
        return PackedKernel.of(pack(floats, axis=-2), like.arrangement, like.dtype)
    codes = stored.take(*names, like=like.codes)
    parts = {part: stored.take(f"{name}_{part}", joined(name, part)) for part in like._format.parts}
    encoded = (
        unchecked_quantized(codes, **parts, blocking=like._blocking, codebook=like._codebook)
        if parts
        else codes
    )
    kernel = PackedKernel.of(encoded, like.arrangement, like.dtype)
    if jax.tree.leaves(jax.tree.map(lambda a, b: a.shape != b.shape or None, kernel, like)):
        refuse(f"{shown(name)} was stored with other scales than like's")
    return kernel

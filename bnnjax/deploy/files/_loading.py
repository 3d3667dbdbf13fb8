"""Puts a file's arrays into a copy of `like`, or where there is none, builds what holds them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from bnnjax._core._inputs import shown
from bnnjax._index import Index
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._freeze import abstract_kernel, freeze_sites
from bnnjax.deploy._models import Code
from bnnjax.deploy._sites import INPUT, KERNEL, MarkedSite, Site
from bnnjax.deploy._walk import Path, dotted
from bnnjax.deploy.convert import _found, _linen, _nnx, set_quantizers
from bnnjax.deploy.convert._linen_module import converted
from bnnjax.deploy.files import _arrays, _contents, _layers
from bnnjax.deploy.files._arrays import Fields
from bnnjax.deploy.files._container import File, Refused
from bnnjax.deploy.files._contents import Contents
from bnnjax.layers import _quantizers
from bnnjax.layers._bitlinear import BitLinear
from bnnjax.layers._mark import MARK, Box, Mark
from bnnjax.layers._quantizers import NAMES
from bnnjax.models import Decoder, DecoderConfig


def without_like(file: File) -> Any:
    contents = Contents.of(file)

    def node(path: Path, children: dict[Any, Any]) -> Any:
        row = contents.layers.get(name := dotted(path), {})
        if "mark" in row:
            children[MARK] = _layers.mark_of(row, name)
            MarkedSite(path, children).set_chosen(INPUT, children.pop(INPUT, {}))
            return Box(children) if row["is_boxed"] else children
        if "config" in row and not row["is_subclass"]:
            copy, own = Copy(_abstract_decoder(row["config"], children)), contents.within(name)
            _convert_nnx(copy, own)
            return _filled(copy, own, any_dtypes=True)
        return children if (index := Index._from_parts(children)) is None else index

    with _contents.refusing_bad_fields():
        tree = _contents.nested(contents.outline(), (), contents.array, node)
    file.require_intact()
    return tree


def into(file: File, code: Code, like: Any) -> tuple[Code, Any]:
    contents = Contents.of(file)
    with _contents.refusing_bad_fields():
        if any("mark" in row for row in contents.layers.values()):
            code, copy = _marked(code, like, contents)
        else:
            _convert_nnx(copy := Copy(like), contents)
        tree = _filled(copy, contents)
    file.require_intact()
    return code, tree


def _filled(copy: Copy, contents: Contents, any_dtypes: bool = False) -> Any:
    """No array is read before its fields are seen to fit."""
    copy.set_inference_mode()
    sites, modules, rows = copy.sites, copy.modules, contents.layers
    layers = _layers.table_of(modules, sites)

    def settings_that_differ(names: set[str]) -> Iterator[str]:
        for name in sorted(names):
            yield from _layers.differences(name, rows.get(name, {}), layers.get(name, {}))

    def difference(name: str, wanted: Fields | None) -> str:
        found = contents.arrays.get(name)
        if found and wanted and _arrays.are_alike(found, wanted, any_dtypes):
            return ""
        ours, theirs = (_arrays.described(own) if own else "missing" for own in (found, wanted))
        return f"{shown(name) or 'the array'} is {ours} in the file and {theirs} in like"

    def kernel_for(site: Site) -> Any:
        name = dotted((*site.path, site.weight))
        _require_same([difference(name, _kernel_fields(site, name, contents))])
        return contents.array(name)

    _require_same(settings_that_differ(set(layers) & set(rows)))
    freeze_sites(sites, kernel_for)
    wanted = {dotted(p): _arrays.fields_of(dotted(p), x) for p, x in copy.arrays().items()}
    scales = {site: _stored_scales(site, contents) for site in sites}
    others = sorted(set(contents.arrays).difference(*scales.values()))
    _require_same(difference(name, wanted.get(name)) for name in wanted | dict.fromkeys(others))
    _require_same(settings_that_differ(set(layers) ^ set(rows)))

    def loaded(path: Path, like: Any) -> Any:
        array = contents.array(dotted(path))
        # Beside boxes, as in Equinox, a bare number is a setting, which must not be traced.
        return array.item() if copy.has_boxes and type(like) in (bool, int, float) else array

    copy.map_arrays(loaded, concrete)
    for site, names in scales.items():
        site.set_chosen(INPUT, {own: contents.array(name) for name, own in names.items()})
        _finish(site, rows.get(dotted(site.path), {}))
    for path, module in modules:
        if isinstance(module, Decoder):
            module.config = DecoderConfig(**rows[dotted(path)]["config"])
    return copy.tree()


def _stored_scales(site: Site, contents: Contents) -> dict[str, str]:
    """Maps the stored name of each calibrated array of the input to its name in the quantizer."""
    names = {
        dotted((*site.path, INPUT, own)): own
        for own in _quantizers.blank_state(INPUT, site.quantizer(INPUT))
    }
    return {name: own for name, own in names.items() if name in contents.arrays}


def _kernel_fields(site: Site, name: str, contents: Contents) -> Fields:
    """The fields that `freeze` would give the kernel. The file's own quantizer needs no trace."""
    quantizer, found = site.quantizer(KERNEL), contents.arrays.get(name)
    saved = contents.layers.get(dotted(site.path), {}).get(KERNEL, ...)
    if not found or _quantizers.is_custom(quantizer) or _quantizers.fields_of(quantizer) != saved:
        return _arrays.fields_of(name, abstract_kernel(site))
    shape = (*site.stack, *site.arrangement.arranged) if "bits" in found else site.kernel.shape
    return found | {"shape": list(shape), "dtype": site.kernel.dtype.name}


def refuse(*differences: str) -> NoReturn:
    more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
    raise Refused(f"is for another architecture: {'; '.join(differences[:3])}{more}.")


def _require_same(differences: Iterable[str]) -> None:
    if found := list(filter(None, differences)):
        refuse(*found)


def _finish(site: Site, row: Fields) -> None:
    """Checks a user's own input quantizer last, because it may have weights of its own."""
    if "fingerprint" in row and not _layers.has_fingerprint(site, row["fingerprint"]):
        refuse(f"the input_quantizer of {site.name} computes other values in like")
    if isinstance(site, MarkedSite) and site.settings is None:  # the layer checks them when called
        site.update_mark(settings=_layers.settings_in(row))


def concrete(_: Path, leaf: Any) -> jax.Array:
    """What is not saved is `like`'s, or zeros and seed 0 where that is abstract."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.tree.map(jnp.copy, leaf)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), leaf.shape)
    return jnp.zeros(leaf.shape, leaf.dtype)


def _convert_nnx(copy: Copy, contents: Contents) -> None:
    """Gives the layers that are still Flax's the quantizers that they have in the file."""
    modules: list[tuple[Path, Any]] = copy.modules
    rows = {}
    decoders = [path for path, module in modules if isinstance(module, Decoder)]
    for path, layer in modules:
        if type(layer) in _nnx.OURS and KERNEL in contents.layers.get(dotted(path), {}):
            rows[path] = contents.layers[dotted(path)]
        # A config does not say which of a decoder's dense layers a loader has given a bias.
        is_in_decoder = type(layer) is nnx.Linear and any(path[: len(d)] == d for d in decoders)
        if is_in_decoder and dotted((*path, "bias")) in contents.arrays:
            layer.use_bias, layer.bias = True, nnx.data(nnx.Param(jnp.zeros(layer.out_features)))

    def twin(path: Path, layer: Any) -> Any:
        if path not in rows:
            return layer
        own: Any = _nnx.twin(layer, BitLinear if rows[path].get("is_bitlinear") else None)
        if norm := contents.layers.get(dotted((*path, "rms_norm"))):
            own.rms_norm = nnx.RMSNorm(own.in_features, **norm["settings"], rngs=nnx.Rngs(0))
        return own

    if rows:
        copy.map_modules(twin)
        _set_saved_quantizers(copy, rows)


def _marked(code: Code, like: Any, contents: Contents) -> tuple[Code, Copy]:
    """Gives `like` the file's marks. A layer whose settings are unknown checks them when called."""
    copy, rows = Copy(like), {}
    known = {site.path for site in copy.sites}
    for path in copy.arrays():
        for own, key in ((path, None), (path[:-1], path[-1:])):
            row = contents.layers.get(dotted(own), {})
            is_weight = "mark" in row and key == (
                None if row["is_boxed"] else (row["mark"]["weight"],)
            )
            if is_weight and own not in known:
                rows[own] = row
    if not rows:
        return code, copy
    marks = {p: _layers.mark_of(row, dotted(p)).replace(is_frozen=False) for p, row in rows.items()}
    if all(row["is_boxed"] for row in rows.values()):
        copy = Copy(_found.with_boxes(like, marks))
    else:
        seen = _linen.offered(code, like, None) if isinstance(code, nn.Module) else {}
        for path, mark in marks.items():
            found = getattr(seen.get(path[1:]), "mark", None)
            is_convolution = len(mark.arrangement.groups) > 2
            if is_convolution and isinstance(found, Mark) and found.arrangement == mark.arrangement:
                marks[path] = mark.replace(settings=found.settings)
        copy = Copy(_linen.with_marks(like, {path[1:]: mark for path, mark in marks.items()}))
    _set_saved_quantizers(copy, rows)
    return converted(code, copy) if isinstance(code, nn.Module) else code, copy


def _set_saved_quantizers(copy: Copy, rows: dict[Path, Fields]) -> None:
    def saved(site: Site) -> dict[str, Any]:
        return {side: _layers.quantizer_of(rows[site.path][side], site.name) for side in NAMES}

    set_quantizers((site, saved(site)) for site in copy.sites if site.path in rows)


def _abstract_decoder(config: Fields, arrays: dict[str, Any]) -> Decoder:
    """With as many blocks as the file really has, of which only one is traced."""
    whole = dataclasses.replace(DecoderConfig(**config), layers=len(arrays["blocks"]))
    model = nnx.eval_shape(lambda: Decoder(dataclasses.replace(whole, layers=1), rngs=nnx.Rngs(0)))
    model.blocks = nnx.List(nnx.clone(model.blocks[0]) for _ in range(whole.layers))
    model.config = whole
    return model

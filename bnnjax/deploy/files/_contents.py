"""The table of contents of a file, which `save` makes from a model."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnjax._core._inputs import shown
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT, Site
from bnnjax.deploy._walk import Path, dotted
from bnnjax.deploy.files import _arrays, _layers
from bnnjax.deploy.files._arrays import Fields, fields_of
from bnnjax.deploy.files._container import File, Refused

_SEQUENCES = {"list": list, "tuple": tuple}
_INDEX = re.compile("0|[1-9][0-9]{,9}")


class Contents(NamedTuple):
    arrays: dict[str, Fields]  # each says under which name it is "stored_as"
    layers: dict[str, Fields]
    tree: Any  # [an `outline`], or nothing if the names tell it
    file: File
    loaded: dict[str, Any]  # the arrays that have been read

    @classmethod
    def of(cls, file: File) -> "Contents":
        with refusing_bad_fields():
            table = json.loads(file.metadata["contents"])
            rows = table["arrays"]
            parts = {
                _arrays.joined(name, key)
                for name in rows
                for key in _arrays.STORED_PARTS
                if isinstance(rows[name].get(key), dict)  # a single number has no tensor
            }
            for name in sorted(file.names - rows.keys() - parts):
                dtype, shape = file.form(name)
                rows[name] = {"kind": "plain", "shape": list(shape), "dtype": dtype.name}
            names = {name: row.get("same_as", name) for name, row in rows.items()}
            arrays = {name: rows[own] | {"stored_as": own} for name, own in names.items()}
            return cls(arrays, table["layers"], table.get("tree"), file, {})

    def outline(self) -> Any:
        return self.tree[0] if self.tree else _outline_of_names(self.arrays)

    def array(self, name: str) -> Any:
        if (own := self.arrays[name]["stored_as"]) not in self.loaded:
            self.loaded[own] = _arrays.restored(self.file, own, self.arrays[name])
        return self.loaded[own]

    def within(self, prefix: str) -> "Contents":
        """The contents of one part of the model, with names relative to `prefix`."""

        def part(table: dict[str, Fields]) -> dict[str, Fields]:
            names = (name for name in table if not prefix or f"{name}.".startswith(f"{prefix}."))
            return {name[len(prefix) + bool(prefix) :]: table[name] for name in names}

        return self._replace(arrays=part(self.arrays), layers=part(self.layers))


@contextlib.contextmanager
def refusing_bad_fields() -> Iterator[None]:
    """Reports bad fields as damage. Another program's file may have them, and a valid checksum."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, json.JSONDecodeError) as error:
        raise Refused(f"is damaged, or does not fit like: {shown(repr(error))}.") from error


def tensors_and_metadata(tree: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    copy = Copy(tree)
    sites, modules = copy.sites, copy.modules
    for site in sites:
        _require_complete(site)
    arrays = copy.arrays()
    arrays |= {
        (*site.path, INPUT, name): x for site in sites for name, x in site.chosen(INPUT).items()
    }

    table: dict[str, Fields] = {}
    tensors: dict[str, np.ndarray] = {}
    first_names: dict[Any, str] = {}
    for name, array in by_name(arrays).items():
        leaves, form = jax.tree.flatten(array)
        identity = form, *map(id, leaves)
        if getattr(array, "ndim", 0) and (first := first_names.setdefault(identity, name)) != name:
            table[name] = {"same_as": first}
            continue
        table[name], own = _arrays.stored(name, array)
        if taken := own.keys() & tensors.keys():
            raise ValueError(f"Two weights have the dotted path {shown(min(taken))}: rename one.")
        tensors |= own
    layers = _layers.table_of(modules, sites)
    for site in sites:
        if fingerprint := _layers.fingerprint(site):
            layers[dotted(site.path)]["fingerprint"] = fingerprint

    # A plain tensor's own header has all its fields.
    rows = {
        n: row for n, row in table.items() if n not in tensors or row != fields_of(n, tensors[n])
    }
    contents: Fields = {"arrays": rows, "layers": layers}
    own, has_dots = outline(arrays, tree), any("." in str(key) for path in arrays for key in path)
    if has_dots or _structure(own) != _structure(_outline_of_names(table)):
        contents["tree"] = [own]
    kernels = {name: row for name, row in table.items() if row.get("kind") == "kernel"}
    metadata = {name: _arrays.described(row) for name, row in kernels.items()}  # for people
    metadata.pop("checksum", None)
    return tensors, metadata | {"contents": json.dumps(contents, separators=(",", ":"))}


def _require_complete(site: Site) -> None:
    if not site.is_frozen:
        raise TypeError(
            "model still has latent weights, which this format does not hold. Save freeze(model) "
            "to deploy it, or use Orbax for a checkpoint to train on from."
        )
    if site.settings is None:
        raise ValueError(
            f"The strides and the padding of the layer {site.name} are not known, so load could "
            "not check them. Call convert(module, variables, example=x) before you freeze it."
        )


def by_name(arrays: dict[Path, Any]) -> dict[str, Any]:
    named = {dotted(path): array for path, array in arrays.items()}
    if len(named) < len(arrays):
        raise ValueError("Two weights have the same dotted path: rename the keys that hold a dot.")
    return named


def outline(paths: Any, tree: Any = ...) -> Any:
    """Plain lists, tuples and dicts of `tree` keep their kind. Any other node becomes a dict."""
    nested: dict[Any, Any] = {}
    for path in paths:
        node = nested
        for key in (None, *path)[:-1]:
            node = node.setdefault(key, {})
        node[(None, *path)[-1]] = dotted(path)

    def of(found: Any, original: Any) -> Any:
        if isinstance(found, str) or original is None:
            return None if original is None else found
        given = dict(enumerate(original)) if type(original) in (list, tuple) else original
        given = given if type(given) is dict else {}
        kept = [key for key, x in given.items() if x is None or type(x) in (dict, list, tuple)]
        keys = given if type(original) in (list, tuple) else dict.fromkeys([*found, *kept])
        children = {key: of(found.get(key, {}), given.get(key, ...)) for key in keys}
        pairs = [[_as_json(key), child] for key, child in children.items()]
        return [type(original).__name__ if type(original) in (list, tuple) else "dict", pairs]

    return of(nested.get(None, {}), tree)


def _as_json(key: Any) -> int | str:
    return key.item() if isinstance(key, np.integer) else key if isinstance(key, int) else str(key)


def _outline_of_names(names: Iterable[str]) -> Any:
    return outline(path_of_name(name) for name in sorted(names))


def path_of_name(name: str) -> Path:
    keys = name.split(".") if name else ()
    return tuple(int(key) if _INDEX.fullmatch(key) else key for key in keys)


def _structure(tree: Any) -> Any:
    return nested(tree, (), str, lambda _, children: children)


def nested(tree: Any, path: Path, array: Any, node: Any) -> Any:
    """Builds an outline's tree. `array(name)` gives a leaf, and `node(path, dict)` each dict."""
    if tree is None or isinstance(tree, str):
        return None if tree is None else array(tree)
    kind, pairs = tree
    children = {key: nested(child, (*path, key), array, node) for key, child in pairs}
    return _SEQUENCES[kind](children.values()) if kind in _SEQUENCES else node(path, children)

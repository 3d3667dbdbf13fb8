"""Finds the weights of a linen model, and marks them in its variables.

A layer's kernel or embedding gets a mark beside it, and goes by its layer's path. Any other weight
is boxed, as in a plain function.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from flax.core import FrozenDict

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert._found import Found, mark_for, with_boxes
from bnnjax.deploy.rewrite import uses_in
from bnnjax.deploy.rewrite._views import Use
from bnnjax.layers import _embedding, _mark
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._linen import QuantizedLayer
from bnnjax.layers._mark import MARK, WEIGHTS, Mark, Variables
from bnnjax.layers._settings import settings_of

_STAND_IN_LENGTH = 32  # of an input that is made up, along each axis that the params do not tell


def offered(module: nn.Module, variables: Variables, example: Any) -> dict[Path, Found]:
    layers: dict[Path, nn.Module] = {}  # filled even by a call that then fails
    found = {} if example is None else _in_call(module, variables, example, layers)
    for stand_in in _stand_ins(module, variables) if example is None else ():
        with contextlib.suppress(Exception):  # a made-up input may fail in any way
            found = found or _in_call(module, variables, stand_in, layers)
    boxes = (site for site in Copy(variables).marked_sites if site.is_boxed)
    known = {site.layer_path: Found(layers.get(site.layer_path[:-1]), site.mark) for site in boxes}
    unseen = {path: _unseen(*x, layers.get(path)) for path, x in _kernels(variables).items()}
    return unseen | known | found


def with_marks(variables: Variables, marks: Mapping[Path, Mark]) -> Variables:
    entries, kernels = (
        traverse_util.flatten_dict(variables, keep_empty_nodes=True),
        _kernels(variables),
    )
    for path in marks.keys() & kernels.keys():
        old, mark = entries.get(("params", *path, MARK)), marks[path]
        if isinstance(old, Mark):
            mark = old.replace(settings=old.settings if mark.settings is None else mark.settings)
        entries["params", *path, MARK] = mark.replace(is_converted=True)
    others = {
        ("params", *path): x.replace(is_converted=True)
        for path, x in marks.items()
        if path not in kernels
    }
    return with_boxes(_mark.nested_like(variables, entries), others)


def float_class(module: nn.Module) -> type[nn.Module]:
    """The user's own class. A converted module's class is a subclass of it."""
    return getattr(module, "_float_class", type(module))


def as_class(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return kind(**{name: getattr(module, name) for name in fields} | {"parent": None})


def _kernels(variables: Variables) -> dict[Path, tuple[str, tuple[int, ...], Any]]:
    """By each layer's path, the key and the shape of its kernel, and any mark."""
    entries = traverse_util.flatten_dict(nn.unbox(variables["params"]))
    return {
        tuple(path): (key, x.shape, entries.get((*path, MARK)))
        for (*path, key), x in entries.items()
        if key in WEIGHTS and len(getattr(x, "shape", ())) > 1 and not isinstance(x, _mark.Box)
    }


def _unseen(key: str, shape: tuple[int, ...], mark: Any, layer: nn.Module | None) -> Found:
    """A kernel that no call reaches is taken to be laid out as Flax's plain layers have it."""
    if key == "embedding":
        plain: nn.Module = nn.Embed(shape[-2], shape[-1], parent=None)
        use = Use(_embedding.table_arrangement(*shape[-2:]), shape[-1], is_lookup=True)
    else:
        use = Use(
            mark.arrangement if isinstance(mark, Mark) else Arrangement.plain(shape), shape[-2]
        )
        *window, _, columns = use.arrangement.product_shape
        plain = nn.Conv(columns, window, parent=None) if window else nn.Dense(columns, parent=None)
    if not isinstance(mark, Mark):
        is_known = layer is not None or not isinstance(plain, nn.Conv)
        settings: Any = FrozenDict(settings_of(layer)) if is_known else None
        mark = mark_for([use], key).replace(settings=settings, is_guessed=True)  # type: ignore[union-attr, call-arg]
    return Found(layer or plain, mark)


def _in_call(
    module: nn.Module, variables: Variables, example: Any, layers: dict[Path, nn.Module]
) -> dict[Path, Found]:
    found: dict[Path, Found] = {}
    sites = Copy(variables).marked_sites

    def record(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if (layer := context.module).scope and context.method_name != "setup":
            own = layers[layer.path] = layer.clone(parent=None)
            if isinstance(own, QuantizedLayer) and context.method_name in ("__call__", "attend"):
                named = sorted(kwargs, key=lambda name: name != "inputs")
                given = [*args, *(kwargs[name] for name in named)]
                arrangement = own._arrangement(jax.numpy.asarray(given[0]), *given[1:])
                found[layer.path] = Found(own, own._mark(arrangement))
        return proceed(*args, **kwargs)

    def apply(variables: Variables, *arguments: Any) -> Any:
        options: Any = {"mutable": nn.DenyList("params"), "rngs": jax.random.key(0)}
        with nn.intercept_methods(record):
            return float_module.apply(variables, *arguments, **options)[0]

    float_module = as_class(module, float_class(module))
    ours = {(*site.path, site.weight) for site in sites if not site.mark.is_rewritten}
    boxes = {site.path for site in sites if site.is_boxed}
    for (collection, *keys), uses in uses_in(apply, variables, example, ours).items():
        path, key = tuple(keys[:-1]), keys[-1]
        if collection != "params" or not uses or ("params", *path) in boxes:
            continue
        if key in WEIGHTS:
            mark, layer = mark_for(uses, key), layers.get(path, module)
            if isinstance(mark, Mark):
                mark = mark.replace(settings=FrozenDict(settings_of(layer)))
            found.setdefault(path, Found(layer, mark))
        elif isinstance(mark := mark_for(uses), Mark):
            found[*path, key] = Found(layers.get(path, module), mark)
    return found


def _stand_ins(module: nn.Module, variables: Variables) -> Iterator[tuple[Any, ...]]:
    """The arguments that would suit each kernel, if it were the first. Any flags are False."""
    signature = inspect.signature(module.__call__) if callable(module) else inspect.Signature()
    others = list(signature.parameters.values())[1:]
    flags = [False for p in others if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    shapes: dict[tuple[int, ...], Any] = {}
    for key, shape, _ in _kernels(variables).values():
        if key == "embedding":
            shapes[1, _STAND_IN_LENGTH] = np.int32
        for features in () if key == "embedding" else (shape[-2], shape[-1], shape[0]):
            shapes[1, *[_STAND_IN_LENGTH] * max(len(shape) - 2, 1), features] = np.float32
    return ((jax.ShapeDtypeStruct(*each), *flags) for each in shapes.items())

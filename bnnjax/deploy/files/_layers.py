"""Each layer's settings as a row of fields: what it computes that its weights do not show."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict

from bnnjax._core._inputs import shown
from bnnjax.arrays import QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.deploy._sites import INPUT, KERNEL, MarkedSite, NnxSite, Site
from bnnjax.deploy._walk import dotted
from bnnjax.deploy.files._arrays import Fields, arrangement_fields, arrangement_of, joined
from bnnjax.layers import _quantizers
from bnnjax.layers._bitlinear import BitLinear
from bnnjax.layers._mark import Mark, not_stored
from bnnjax.layers._settings import settings_of
from bnnjax.models import Decoder
from bnnjax.quant._protocol import Role

_BY_NAME = {kind.__name__: kind for kind in _quantizers.FIELDS}
_TAKEN_FROM_FILE = ("end_tokens", "context")  # of a config: they change no logit
_PROBES = 16  # ranges of the input, for each of which a custom quantizer's mean result is kept


def table_of(modules: Any, sites: list[Site]) -> dict[str, Fields]:
    """Each layer's row, by name. Flax's own NNX layers have one too, if they have settings."""
    table = {dotted(site.path): _of_site(site) for site in sites}
    for path, module in modules:
        if isinstance(module, Decoder):
            config = dataclasses.asdict(module.config)
            table[dotted(path)] = {"config": config, "is_subclass": type(module) is not Decoder}
        elif type(module).__module__.startswith("flax.") and (settings := settings_of(module)):
            table[dotted(path)] = {"settings": settings}
    return json.loads(json.dumps(table))


def _of_site(site: Site) -> Fields:
    fields = {side: _quantizers.fields_of(site.quantizer(side)) for side in (INPUT, KERNEL)}
    row: Fields = {**fields, "settings": site.settings}
    if isinstance(site, MarkedSite) or not site.arrangement.is_plain:
        row |= {"shape": site.arrangement.shape} | arrangement_fields(site.arrangement)
    if isinstance(site, MarkedSite):
        flags = {name: getattr(site.mark, name) for name in ("is_converted", "is_rewritten")}
        row["mark"] = {"weight": site.weight, "features": site.features, **flags}
        row["is_boxed"] = site.is_boxed
    elif isinstance(site, NnxSite) and isinstance(site.layer, BitLinear):
        row["is_bitlinear"] = True
    return row


def differences(name: str, found: Fields, wanted: Fields) -> list[str]:
    """How a file's row differs from `like`'s. A frozen kernel's quantizer does not matter."""

    def compared(row: Fields) -> Fields:
        config = {k: x for k, x in row.get("config", {}).items() if k not in _TAKEN_FROM_FILE}
        are_known = wanted.get("settings", {}) is not None
        settings = (are_known and row.get("settings")) or {}
        return config | settings | {k: row.get(k) for k in (INPUT, "arrangement", "is_bitlinear")}

    ours, theirs = compared(found), compared(wanted)
    return [
        f"{shown(joined(name, key))} is {_text(key, ours.get(key))} in the file and "
        f"{_text(key, theirs.get(key))} in like"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]


def _text(key: str, value: Any) -> str:
    if isinstance(value, dict) and "name" in value:
        fields = (f"{key}={x!r}" for key, x in value.items() if key != "name")
        return shown(f"{value['name']}({', '.join(fields)})")
    return "the default" if value is None and key != INPUT else shown(value)


def quantizer_of(fields: Fields | None, layer: str) -> Any:
    """Only built-in quantizers can be made from a file, since a file holds no code."""
    if fields is None:
        return None
    if fields["name"] not in _BY_NAME:
        raise ValueError(
            f"The layer {shown(layer) or '(the model itself)'} was saved with a quantizer from "
            "outside bnnjax.quant, which a file cannot hold. Pass a like that has it."
        )
    kind = _BY_NAME[fields["name"]]
    return kind(**{name: fields[name] for name in _quantizers.FIELDS[kind]})


def mark_of(row: Fields, layer: str) -> Mark:
    """The mark of a frozen linen layer or box."""
    inputs, kernel = (
        not_stored if row[side] == {"name": "custom"} else quantizer_of(row[side], layer)
        for side in (INPUT, KERNEL)
    )
    own = {
        name: row["mark"][name] for name in ("weight", "features", "is_converted", "is_rewritten")
    }
    return Mark(
        inputs, kernel, arrangement_of(row), settings=settings_in(row), is_frozen=True, **own
    )


def settings_in(row: Fields) -> FrozenDict[str, Any]:
    def hashable(value: Any) -> Any:
        return tuple(map(hashable, value)) if isinstance(value, list) else value

    return FrozenDict({name: hashable(value) for name, value in row["settings"].items()})


def codes_of_custom_input(site: Site) -> str:
    """The kind of codes that a user's own input quantizer makes, if any."""
    quantizer = site.quantizer(INPUT)
    if not _quantizers.is_custom(quantizer) or not _quantizers.has_codes(quantizer):
        return ""

    def encode(x: jax.Array) -> Any:
        if isinstance(quantizer, nn.Module):
            return quantizer.init_with_output(jax.random.key(0), x, -1, None, method="encode")[0]
        return _quantizers.encode(quantizer, x, Role(-1, x.ndim - 1), None)

    try:
        encoded = jax.eval_shape(encode, jax.ShapeDtypeStruct(_input_shape(site, 1), np.float32))
    except Exception:  # it takes inputs of a shape that the layer does not know
        return ""
    if not isinstance(encoded, QuantizedArray):
        return str(kind_of(encoded))
    blocks = f" in blocks of {encoded.block_size}" if encoded.block_size else ""
    return f"{kind_of(encoded.codes)}{blocks}"


def fingerprint(site: Site) -> Fields | None:
    """Tells users' own input quantizers apart by what they do, since their names say too little."""
    if not _quantizers.is_custom(quantizer := site.quantizer(INPUT)):
        return None
    item = int(np.prod(_input_shape(site, 1)))
    shape = _input_shape(site, -(-4096 // max(item, 1)))
    # Scattered values of many sizes, from a formula, since NumPy may change its random streams.
    angles = np.arange(np.prod(shape), dtype=float) ** 2 % 1009
    x = np.sinh(3 * np.sin(angles)).astype(np.float32) / 2

    def means_on(x: np.ndarray) -> list[float]:
        own = nnx.clone(quantizer) if isinstance(quantizer, nnx.Module) else quantizer
        results = _quantizers.values(own, jnp.asarray(x.reshape(shape)), Role(-1, len(shape) - 1))
        parts = np.array_split(np.asarray(results, float).reshape(-1)[x.argsort()], _PROBES)
        return [float(f"{np.nan_to_num(part.mean()):.4g}") for part in parts]

    try:
        means = [means_on(x), means_on(200 * x)]  # some differ only in where they clip
    except Exception:  # it needs its model, or inputs of another shape
        return {"class": getattr(quantizer, "__name__", type(quantizer).__name__)}
    return {"codes": codes_of_custom_input(site), "means": means}


def has_fingerprint(site: Site, found: Fields) -> bool:
    """Compares with a tolerance, since another machine may round a few results differently."""
    wanted = fingerprint(site) or {}
    if "means" not in found or "means" not in wanted:
        return found == wanted or "means" in found or "means" in wanted
    tolerance = 0.01 * np.abs(found["means"]).mean(1, keepdims=True)
    return found["codes"] == wanted["codes"] and np.allclose(
        found["means"], wanted["means"], 0, tolerance
    )


def _input_shape(site: Site, batch: int) -> tuple[int, ...]:
    return batch, *site.arrangement.product_shape[:-2], site.features

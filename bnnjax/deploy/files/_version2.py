"""Opens files of format versions 1 and 2, whose metadata describe each tensor in prose."""

import re
import warnings
import zlib
from typing import Any

import numpy as np
from flax import traverse_util

from bnnjax._core._blocks import Blocking
from bnnjax._core._inputs import Coded, shown
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import kind_of
from bnnjax.arrays._quantized import unchecked_quantized
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._freeze import abstract_kernel, freeze_sites
from bnnjax.deploy._sites import INPUT, KERNEL, MarkedSite, Site
from bnnjax.deploy.files import _arrays, _contents, _layers, _separate
from bnnjax.deploy.files._arrays import Fields, joined
from bnnjax.deploy.files._container import File, Refused, as_bytes
from bnnjax.deploy.files._loading import refuse
from bnnjax.layers import _quantizers
from bnnjax.layers._packed_kernel import PARTS, PackedKernel
from bnnjax.models import Decoder, DecoderConfig

_FORM = re.compile(r"(?:(\d)-bit (\w+)|(\w+)) ([\dx]+|scalar)(.*)", re.DOTALL)


class _Tensors(_separate.Stored):
    def __init__(self, file: File, notes: dict[str, list[str]]) -> None:
        """`notes` has what may follow the form in a tensor's description."""
        super().__init__(file.names)
        self._file, self._notes = file, notes

    def description(self, stored_name: str) -> str:
        is_own_key = stored_name in ("format", "version", "crc32")
        given = None if is_own_key else self._file.metadata.get(stored_name)
        return given or _form(*self._file.form(stored_name))

    def fields(self, stored_name: str) -> tuple[Fields, str]:
        """The fields in a tensor's description, and the note that follows them."""
        if not (match := _FORM.fullmatch(self.description(stored_name))):
            raise Refused(f"is damaged: it does not say what {shown(stored_name)} is.")
        bits, encoding, dtype, lengths, note = match.groups()
        shape = [int(length) for length in re.findall(r"\d+", lengths)]
        if not bits:
            return {"kind": "plain", "shape": shape, "dtype": dtype}, note
        axis = int(found[1]) if (found := re.match(r", axis (-\d+)", note)) else -2
        code = {"bits": int(bits), "encoding": encoding, "axis": axis}
        return {"kind": "packed", "shape": shape, **code}, note

    def read(self, stored_name: str, name: str, like: Any) -> Any:
        fields, note = self.fields(stored_name)
        # Version 1 has bare words outside a layer, and so has a saved `nnx.state`.
        is_bare = isinstance(like, PackedArray) and fields.get("dtype") == "uint32"
        wanted = like.words if is_bare else like
        notes = self._notes.get(name) or [
            f", axis {wanted.axis}" if isinstance(wanted, PackedArray) else ""
        ]
        if like is not None:
            own = _arrays.fields_of(name, wanted)
            if not _arrays.are_alike(fields, own) or note not in notes:
                ours, theirs = self.description(stored_name), _form(kind_of(wanted), wanted.shape)
                is_float = "bits" in fields and own["kind"] == "plain"
                theirs += f"{notes[0]} in like" + ", which this version needs converted" * is_float
                refuse(f"{shown(name)} is {shown(ours)} in the file and {theirs}")
        array = _arrays.restored(self._file, stored_name, fields)
        return like.replace(words=array) if is_bare else array

    def holds_floats(self, stored_name: str) -> bool:
        return self._file.version == 1 and self._file.form(stored_name)[0] == np.float32

    def require_intact(self) -> None:
        crc = 0
        for name, tensor in sorted(self._file.tensors.items()):
            crc = zlib.crc32(f"{name} {self.description(name)}\n".encode(), crc)
            crc = zlib.crc32(as_bytes(tensor).data, crc)
        if self._file.metadata.get("crc32") != f"{crc:08x}":
            raise Refused("is damaged: its contents do not match its checksum.")


def into(file: File, like: Any) -> Any:
    copy = Copy(_separate.as_stored(like, file.names))
    copy.set_inference_mode()
    freeze_sites(sites := copy.sites, abstract_kernel)
    arrays = copy.arrays()
    names, notes = _separate.names_of(arrays), {}
    for path, array in arrays.items():
        if isinstance(array, QuantizedArray) and (blocking := array._blocking):
            notes[joined(names[path], "scale")] = [
                f", blocks of {blocking.size}, axis {blocking.axis}"
            ]
        if isinstance(array, PackedKernel):  # of an `nnx.state`, which was stored as bare words
            notes[names[path]] = [""]
    for site in sites:
        name = names[*site.path, site.weight]
        notes[name] = notes[joined(name, "data")] = _notes_on_kernel(site, file.version)
    for path, module in copy.modules:
        if isinstance(module, Decoder):
            notes[names[*path, "norm", "scale"]] = [_note_on_decoder(module.config)]

    with _contents.refusing_bad_fields():
        _separate.fill(copy, tensors := _Tensors(file, notes))
    tensors.require_intact()
    if file.version == 1 and any(
        isinstance(x, Coded) and not isinstance(x, PackedKernel) for x in arrays.values()
    ):
        warnings.warn(
            "The file has format version 1, which does not record the encoding of a PackedArray "
            "outside a layer, or a scale that is one number. Those are taken from like: check "
            "them, and save the result again.",
            stacklevel=3,
        )
    return copy.tree()


def without_like(file: File) -> Any:
    """Nested dicts. A layer's kernel has the shape that its product takes."""
    tensors, arrays = _Tensors(file, {}), {}
    if file.version == 1 and any(name.endswith("words") for name in file.names):
        raise Refused("has format version 1, which does not record its encodings. Pass like.")
    with _contents.refusing_bad_fields():
        # Visit the scales last, so that their codes take them first.
        for name in sorted(tensors.untaken, key=lambda name: name.endswith(PARTS)):
            if name in tensors.untaken:
                own = re.sub(
                    r"(^|\.)(codes\.words|codes|words)$|(?<=kernel|edding)\.data$", "", name
                )
                arrays[own] = _with_scales(tensors, name, own)
    tensors.require_intact()
    paths = {_contents.path_of_name(name): array for name, array in arrays.items()}
    return arrays[""] if "" in arrays else traverse_util.unflatten_dict(paths)


def _with_scales(tensors: _Tensors, codes: str, name: str) -> Any:
    _, note = tensors.fields(tensors.untaken[codes])
    array = tensors.take(codes)
    found = {part: tensors.find(f"{name}_{part}", joined(name, part)) for part in PARTS}
    if not found["scale"] or not (isinstance(array, PackedArray) or codes.endswith("codes")):
        return array
    note += tensors.fields(tensors.untaken[found["scale"]])[1]
    blocks = re.search(r", blocks of (\d+)(?:, axis (-\d+))?$", note)
    parts = {part: tensors.take(own) for part, own in found.items() if own}
    parts = {part: x if x.ndim else x.item() for part, x in parts.items()}
    blocking = blocks and Blocking(int(blocks[1]), int(blocks[2] or -2))
    return unchecked_quantized(array, **parts, blocking=blocking)


def _form(element: Any, shape: tuple[int, ...]) -> str:
    return f"{element} {_lengths(shape) or 'scalar'}"


def _lengths(values: Any) -> str:
    return "x".join(map(str, values))


def _notes_on_kernel(site: Site, version: int) -> list[str]:
    """A layer's settings. A converted linen layer had only its input's, and a float one none."""
    fields = _quantizers.fields_of(site.quantizer(INPUT)) or {"name": "float"}
    inputs = " ".join(str(value) for key, value in fields.items() if key != "scale_dtype")
    of_input, settings = "" if inputs == "SteSign" else f", input {inputs}", site.settings or {}
    padding = settings.get("padding", "")
    texts = {
        "strides": _lengths(settings.get("strides", ())),
        "dilation": _lengths(settings.get("kernel_dilation", ())),
        "groups": settings.get("feature_group_count"),
        "padding": padding.lower()
        if isinstance(padding, str)
        else _lengths(f"{a}+{b}" for a, b in padding),
        "pad_value": settings.get("pad_value"),
        "transposed": "transpose_kernel" in settings,
        "input codes": version > 1 and _layers.codes_of_custom_input(site),
    }
    notes = [of_input + "".join(f", {name} {text}" for name, text in texts.items() if text)]
    if isinstance(site, MarkedSite):
        notes += [of_input] * site.mark.is_converted + [""] * (site.quantizer(KERNEL) is None)
    blocks = getattr(site.kernel, "block_size", None)
    return [f"{note}, blocks of {blocks}" if blocks else note for note in notes]


def _note_on_decoder(config: DecoderConfig) -> str:
    numbers = {
        name: getattr(config, name) for name in ("heads", "epsilon", "rope_base", "rope_gain")
    }
    numbers["sum of rope_divisors"] = sum(config.rope_divisors or ())
    text = "".join(f", {name} {number:.6g}" for name, number in numbers.items())
    return f"{text}, activation {config.activation}"

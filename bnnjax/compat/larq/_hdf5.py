"""Reads a Keras HDF5 file, in a process of its own.

The HDF5 library can crash or spin for ever on a damaged file, so `read` runs this module as a
script, with limits on time and memory, and takes back plain arrays and JSON. The script imports
nothing of bnnjax, and starts in a fraction of a second.
"""

import importlib.util
import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Keras does not compress, but a repacked file may hold this many times its size.
_MOST_COMPRESSION = 64

Weights = dict[str, np.ndarray]


class KerasFile(NamedTuple):
    config: str | None  # the model's JSON; None in a weights-only file
    layers: dict[str, Weights]  # in the file's order, each by names such as "dense/kernel:0"


def read(path: Path) -> KerasFile:
    if importlib.util.find_spec("h5py") is None:
        raise ImportError("Reading Keras files needs h5py: pip install h5py.")
    with path.open("rb") as file:  # HDF5 would report a file that may not be read as damaged
        seconds = _cpu_seconds(os.fstat(file.fileno()).st_size)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
        "HDF5_PLUGIN_PRELOAD": "::",  # a file can name a filter, which is a library to load
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", __file__, str(path)]
    try:
        child = subprocess.run(command, capture_output=True, env=environment, timeout=20 * seconds)
    except subprocess.TimeoutExpired:
        raise ValueError("the HDF5 library did not finish reading it") from None
    if child.returncode:
        lines = child.stderr.decode(errors="replace").splitlines() if child.returncode == 1 else []
        raise ValueError(
            lines[-1] if lines else "it is damaged, and the HDF5 library crashed on it"
        )
    stream = io.BytesIO(child.stdout)
    config, names = json.loads(stream.readline())
    layers = {layer: {name: np.load(stream) for name in own} for layer, own in names.items()}
    return KerasFile(config, layers)


def _cpu_seconds(size: int) -> int:
    return 5 + size // 20_000_000


def _main(path: str) -> None:
    import h5py

    size = os.path.getsize(path)
    if sys.platform == "linux":
        import resource

        for kind, limit in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, _cpu_seconds(size)),
            (resource.RLIMIT_DATA, 2**30 + _MOST_COMPRESSION * size),
        ):
            if not 0 <= resource.getrlimit(kind)[1] < limit:
                resource.setrlimit(kind, (limit, limit))

    def member(group: Any, name: str) -> Any:
        for part in name.split("/"):
            link = group.get(part, getlink=True)
            if not isinstance(link, h5py.HardLink):
                sys.exit(f"{name!r} is {'an external or soft link' if link else 'missing'}")
            group = group[part]
        return group

    if not h5py.is_hdf5(path):
        sys.exit("it is not an HDF5 file. In Keras, write one with model.save('model.h5')")
    with h5py.File(path, "r", locking=False) as file:
        config = file.attrs.get("model_config")
        root = member(file, "model_weights") if "model_weights" in list(file) else file
        if not (layer_names := _names(root, "layer_names")):
            sys.exit("it lists no layers, as a file from Keras 2's save or save_weights does")
        groups = {name: member(root, name) for name in layer_names}
        names = {layer: _names(group, "weight_names") for layer, group in groups.items()}
        datasets = [member(groups[layer], name) for layer in names for name in names[layer]]
        _check(datasets, size)
        print(json.dumps([None if config is None else _text(config), names]), flush=True)
        for dataset in datasets:
            stream = io.BytesIO()
            np.save(stream, np.asarray(dataset[()], np.float32))
            sys.stdout.buffer.write(stream.getbuffer())


def _check(datasets: list[Any], size: int) -> None:
    """Looks at what is declared, before anything is read."""
    total = 0
    for dataset in datasets:
        if dataset.external or dataset.is_virtual:
            sys.exit(f"{dataset.name!r} keeps its data in an external file")
        if dataset.dtype.kind not in "fiub":
            sys.exit(f"{dataset.name!r} holds {dataset.dtype}, not real numbers")
        total += dataset.nbytes
        if total > _MOST_COMPRESSION * size or (dataset.size and not dataset.id.get_storage_size()):
            sys.exit(f"{dataset.name!r} declares the shape {dataset.shape}, more than it holds")


def _names(group: Any, key: str) -> list[str]:
    """Keras splits a long list over the attributes `key0`, `key1` and so on."""
    chunks = itertools.takewhile(group.attrs.__contains__, (f"{key}{i}" for i in itertools.count()))
    keys = [key] if key in group.attrs else chunks
    return list(dict.fromkeys(_text(name) for part in keys for name in group.attrs[part]))


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


if __name__ == "__main__":
    try:
        _main(sys.argv[1])
    except Exception as error:  # h5py raises many kinds
        sys.exit(f"it is damaged or truncated ({' '.join(str(error).split())})")

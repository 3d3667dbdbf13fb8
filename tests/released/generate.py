"""Records what the installed bnnjax offers and writes: `python -m released.generate FOLDER`.

Run it from `tests/` with a release installed, once. The folder is never written again.
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx, serialization

import bnnjax as bnn
from released import models, models_version2
from released.interface import interface

NNX_MODELS = models.NNX_MODELS | models_version2.NNX_MODELS
LINEN_MODELS = models.LINEN_MODELS | models_version2.LINEN_MODELS


def layout(state):
    """The path, dtype and shape of each leaf, which is what Orbax restores by."""
    leaves = jax.tree.leaves_with_path(state)
    return [f"{jax.tree_util.keystr(path)} {leaf.dtype} {leaf.shape}" for path, leaf in leaves]


def weights(model):
    return nnx.state(model, nnx.Not(nnx.RngState))


def main(folder):
    folder.mkdir()
    outputs, layouts = {}, {}
    for name, make in NNX_MODELS.items():
        frozen = bnn.freeze(make(models.waves))
        bnn.save(frozen, folder / f"{name}.safetensors")
        pure = nnx.to_pure_dict(weights(frozen))
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(pure))
        outputs[name], layouts[name] = frozen(models.X), layout(weights(frozen))

    for name, make in LINEN_MODELS.items():
        module, variables = bnn.freeze(*make(models.waves))
        bnn.save(variables, folder / f"{name}.safetensors")
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(variables))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(variables)))
        outputs[name], layouts[name] = module.apply(variables, models.X), layout(variables)

    np.savez(folder / "outputs.npz", **outputs)
    for name, contents in (("layouts", layouts), ("interface", interface())):
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

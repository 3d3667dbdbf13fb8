"""Records what the installed bnnjax writes: `python -m released.generate FOLDER`.

Run it from `tests/` with a release installed, once. The folder is never written again.
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import bnnjax as bnn
from released import models, models_version2

MODELS = {
    **models.NNX_MODELS,
    **models.LINEN_MODELS,
    **models_version2.NNX_MODELS,
    **models_version2.LINEN_MODELS,
}
# These are also recorded before `freeze`.
TRAINABLE = ["net", "blocks", "shaped", "learned", "calibrated", "affine", "tied"]
TRAINABLE += ["linen", "converted_linen", "learned_linen", "stacked_linen"]
EXPORTED = ["net", "blocks", "calibrated", "learned"]


def state_of(model):
    """What Orbax is given."""
    return model[1] if isinstance(model, tuple) else nnx.state(model, nnx.Not(nnx.RngState))


def plain_state_of(model):
    """What Flax's serialization is given."""
    return model[1] if isinstance(model, tuple) else nnx.to_pure_dict(state_of(model))


def function_of(model):
    return functools.partial(model[0].apply, model[1]) if isinstance(model, tuple) else model


def exported(model, implementation):
    targets = map(jax.export.DisabledSafetyCheck.custom_call, ("bnnjax_binarize", "bnnjax_product"))
    predict = jax.jit(bnn.fuse(bnn.freeze(model, implementation=implementation)))
    return jax.export.export(predict, disabled_checks=list(targets))(models.X).serialize()


def main(folder):
    folder.mkdir()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # an export would hold local paths
    outputs, states = {}, {}
    for name, make in MODELS.items():
        model = make(models.waves)
        frozen = bnn.freeze(model)
        bnn.save(frozen, folder / f"{name}.safetensors")
        outputs[name] = function_of(frozen)(models.X)
        stages = {name: frozen} | ({f"{name}_trainable": model} if name in TRAINABLE else {})
        for own_name, own in stages.items():
            data = serialization.to_bytes(plain_state_of(own))
            (folder / f"{own_name}.msgpack").write_bytes(data)
            states[own_name] = state_of(own)
        for implementation in ("xla", "native") if name in EXPORTED else ():
            program = exported(model, implementation)
            (folder / f"{name}_{implementation}.export").write_bytes(program)
    np.savez(folder / "outputs.npz", **outputs)

    with tempfile.TemporaryDirectory() as scratch, ocp.StandardCheckpointer() as checkpointer:
        for name, state in states.items():
            checkpointer.save(Path(scratch, name), state)
        checkpointer.wait_until_finished()
        for note in Path(scratch).glob("*/commit_success.txt"):  # and so would these
            note.write_text("")
        shutil.make_archive(str(folder / "orbax"), "xztar", scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

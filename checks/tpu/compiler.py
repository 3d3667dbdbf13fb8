"""Compiles for a TPU that is not there. This loads libtpu: start Python with .ci/tpu-python."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

import bnnjax as bnn

TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "v7x": "tpu7x:2x2x1",
}

# (bits, encoding) if packed, and the name of a dtype if plain.
Kind = tuple[int, str] | str
BINARY, TERNARY, FOUR_BITS = (1, "bipolar"), (2, "signed"), (4, "signed")


def devices(chip: str) -> list[Any]:
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise RuntimeError("libtpu would call a cloud metadata server: run with .ci/tpu-python.")
    return list(topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices)


def operand(kind: Kind, shape: tuple[int, ...], axis: int = -1) -> Any:
    """An operand without data."""
    if isinstance(kind, str):
        return jax.ShapeDtypeStruct(shape, kind)
    return jax.eval_shape(lambda x: bnn.pack(x, *kind, axis), jax.ShapeDtypeStruct(shape, "int8"))


def compile_for(chip: str, function: Callable[..., Any], *arguments: Any) -> str:
    """The optimized HLO of `function` on one device. Only the arguments' shapes are read."""
    device = jax.sharding.make_single_device_sharding(devices(chip)[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), arguments
    )
    return str(jax.jit(function).lower(*shapes).compile().as_text())


def kernels(hlo: str) -> list[str]:
    """The names of the Pallas kernels that a compiled program calls."""
    return re.findall(r'%(\w+)[.\w]* = .*custom_call_target="tpu_custom_call"', hlo)

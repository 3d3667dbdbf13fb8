"""Gives a model the input ranges that a file has, so that `like` need not be calibrated alike."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from bnnjax._core._inputs import Coded
from bnnjax.deploy._weights import dotted, is_module
from bnnjax.deploy.files._container import Tensor
from bnnjax.layers._extras import INPUT_RANGE
from bnnjax.layers._frozen import FrozenKernel
from bnnjax.layers._nnx import Calibrated
from bnnjax.quant import Uniform


def with_input_ranges(frozen: Any, tensors: Mapping[str, Tensor]) -> Any:
    """For a private copy of a frozen model, which is changed. The new ranges are abstract."""

    def in_file(path: Any) -> dict[str, Any]:
        found = {name: tensors.get(dotted((*path, name))) for name in INPUT_RANGE}
        shapes = {name: tensor.data.shape for name, tensor in found.items() if tensor}
        return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}

    def with_ranges(prefix: Any, node: Any) -> Any:
        if _is_linen_layer_with_range(node):
            others = {key: entry for key, entry in node.items() if key not in INPUT_RANGE}
            return type(node)(others | in_file(prefix))
        for path, layer in list(nnx.iter_modules(node)) if is_module(node) else ():
            if isinstance(getattr(layer, "input_quantizer", None), Uniform):
                for name in set(INPUT_RANGE) & set(vars(layer)):
                    delattr(layer, name)
                for name, shape in in_file((*prefix, *path)).items():
                    setattr(layer, name, Calibrated(shape))
        return node

    def is_leaf(node: Any) -> bool:
        return is_module(node) or isinstance(node, Coded) or _is_linen_layer_with_range(node)

    return jax.tree.map_with_path(with_ranges, frozen, is_leaf=is_leaf)


def _is_linen_layer_with_range(node: Any) -> bool:
    entries = node.values() if isinstance(node, Mapping) else ()
    return any(
        isinstance(x, FrozenKernel) and "input Uniform" in x.format.settings for x in entries
    )

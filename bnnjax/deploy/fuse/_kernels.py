"""Changes the output stage of a product in a graph."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bnnjax._core._epilogue import Epilogue
from bnnjax._core._problem import Backend
from bnnjax._core._stages import Stage
from bnnjax._dispatch import _backends, _primitives
from bnnjax.deploy.fuse._graph import Node, Value


def backend_of(product: Node) -> Backend:
    """The back end that would run the product on the default device."""
    problem, implementation = product.params["problem"], product.params["implementation"]
    shapes = _primitives.with_one_batch_axis(problem, problem.named(v.aval for v in product.inputs))
    return _backends.on_default_device(implementation, problem, shapes)


def has_epilogues(product: Node) -> bool:
    """Whether the product's kernel can apply an epilogue."""
    weights = product.params["problem"].named(product.inputs)["rhs"]
    if weights.sharding or 0 in product.outputs[0].shape:
        return False
    return backend_of(product).applies_stage(Epilogue())


def set_stage(
    product: Node, stage: Stage, operands: Mapping[str, Value | np.ndarray], **changes: Any
) -> None:
    """Gives a product this stage and these new operands. Its results become new, unread values."""
    before, like = product.params["problem"], product.outputs[0].aval
    problem = dataclasses.replace(before, stage=stage, **changes)
    given = before.named(product.inputs)
    given |= {name: x if isinstance(x, Value) else Value.of(x) for name, x in operands.items()}
    product.equation = product.equation.replace(params=product.params | {"problem": problem})
    product.inputs = [given[name] for name in problem.operands]
    results: list[jax.ShapeDtypeStruct] = problem.results({n: v.aval for n, v in given.items()})
    product.outputs = [Value(like.update(shape=x.shape, dtype=x.dtype), product) for x in results]

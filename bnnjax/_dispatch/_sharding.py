"""How a call splits over a mesh, so that each device runs a kernel on its own shard.

A bare custom call would all-gather its operands without a word.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from bnnjax._core import _arithmetic
from bnnjax._core._bits import WORD_BITS
from bnnjax._core._code import Code
from bnnjax._core._problem import Binarize, Conv, Problem, Product, Stage

MeshAxes = tuple[str, ...]


class Layout(NamedTuple):
    mesh: AbstractMesh
    operands: tuple[PartitionSpec, ...]
    result: PartitionSpec
    summed: MeshAxes = ()  # the mesh axes that split the sum


def layout(problem: Problem, avals: Sequence[Any]) -> Layout:
    """The split that follows from the operands' explicit shardings. Raises if there is none."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    mesh = meshes[0] if meshes else avals[0].sharding.mesh
    lhs = avals[0].sharding.spec
    if isinstance(problem, Binarize):
        length = avals[0].shape[problem.axis]
        _require_whole_words(length, mesh, _names(lhs[problem.axis]), "x's packed axis")
        return Layout(mesh, (lhs,), lhs)

    *batch, lhs_depth = (_names(entry) for entry in lhs)
    *window, rhs_depth, columns = (_names(entry) for entry in avals[1].sharding.spec)
    summed = lhs_depth or rhs_depth
    if any(window) or any(batch[len(batch) - len(window) :]):
        raise _refusal("a convolution cannot be sharded along its spatial axes", avals)
    used = [name for names in (*batch, summed, columns) for name in names]
    if len(used) != len(set(used)) or rhs_depth not in ((), summed):
        raise _refusal("one mesh axis cannot split two axes of a product", avals)
    if (summed or columns) and isinstance(problem, Conv) and problem.groups > 1:
        raise _refusal("a grouped convolution can be sharded along the batch only", avals)
    if summed:
        if problem.rhs.bits > 1 or (isinstance(problem.lhs, Code) and problem.lhs.bits > 1):
            raise _refusal("the packed axis of several bit planes cannot be sharded", avals)
        _require_whole_words(problem.depth, mesh, summed, "the summed axis")
    if problem.stage is Stage.THRESHOLD:
        _require_whole_words(avals[1].shape[-1], mesh, columns, "a packed result's last axis")
    operands = [(*batch, summed), (*window, summed, columns), *[(columns,)] * (len(avals) - 2)]
    return Layout(mesh, tuple(map(_spec, operands)), _spec((*batch, columns)), summed)


def per_shard(
    run: Callable[..., jax.Array], problem: Problem, split: Layout, *operands: jax.Array
) -> jax.Array:
    """Calls `run(problem, *shards)` on every device of the mesh's explicit axes."""

    def run_shard(*shards: jax.Array) -> jax.Array:
        if not split.summed:
            return run(problem, *shards)
        assert isinstance(problem, Product)
        part = dataclasses.replace(
            problem,
            depth=problem.depth // _count(split.mesh, split.summed),
            stage=Stage.SUMS,
            dtype=problem.accumulator,
        )
        sums = lax.psum(run(part, *shards[:2]), split.summed)
        return _arithmetic.output_stage(problem, sums, *shards[2:])

    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(
            run_shard,
            in_specs=split.operands,
            out_specs=split.result,
            axis_names=set(split.mesh.explicit_axes),
            check_vma=False,
        )(*jax.sharding.reshard(operands, split.operands))


def map_items(
    call: Callable[..., jax.Array], mapped: dict[int, jax.Array], shared: dict[int, jax.Array]
) -> jax.Array:
    """One call per item of the `mapped` arguments. Each device loops over its own items."""

    def loop(mapped: dict[int, jax.Array], shared: dict[int, jax.Array]) -> jax.Array:
        return lax.map(lambda item: call(*(x for _, x in sorted((item | shared).items()))), mapped)

    shardings = [jax.typeof(x).sharding for x in mapped.values()]
    split = next((sharding for sharding in shardings if sharding.spec[0]), None)
    if split is None:
        return loop(mapped, shared)
    items = PartitionSpec(split.spec[0])
    specs = {i: PartitionSpec(*items, *s.spec[1:]) for i, s in zip(mapped, shardings, strict=True)}
    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(
            loop,
            in_specs=(items, PartitionSpec()),
            out_specs=items,
            axis_names=set(_names(split.spec[0])),
        )(jax.sharding.reshard(mapped, specs), shared)


def _names(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _spec(axes: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in axes))


def _count(mesh: AbstractMesh, names: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _require_whole_words(length: int, mesh: AbstractMesh, names: MeshAxes, what: str) -> None:
    shards = _count(mesh, names)
    if shards > 1 and length % (WORD_BITS * shards):
        raise ValueError(
            f"Cannot shard {what}, of length {length}, {shards} ways: each shard needs a multiple "
            f"of {WORD_BITS} elements. Replicate that axis with jax.sharding.reshard."
        )


def _refusal(reason: str, avals: Sequence[jax.core.ShapedArray]) -> ValueError:
    return ValueError(
        f"Got activations sharded as {avals[0].sharding.spec} and weights as "
        f"{avals[1].sharding.spec}, but {reason}. Use jax.sharding.reshard to split only the "
        "activations' batch and the weights' output channels."
    )

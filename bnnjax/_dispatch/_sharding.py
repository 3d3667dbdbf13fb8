"""How a call splits over a mesh, so that each device runs a kernel on its own shard.

A bare custom call would silently all-gather its operands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from bnnjax._core._axes import Axes, Axis, is_batched, labels
from bnnjax._core._bits import WORD_BITS
from bnnjax._core._blocks import require_whole_blocks
from bnnjax._core._code import Code
from bnnjax._core._problem import Binarize, Conv, FloatConv, Operands, Problem, Product, Shaped
from bnnjax._core._stack import over_items, unstacked
from bnnjax._core._top_k import TopK

MeshAxes = tuple[str, ...]
# The mesh axes that split each dimension of a call, by the dimension's label.
MeshAxesByLabel = dict[tuple[Axis, int], MeshAxes]

_DEPTH, _COLUMNS = (Axis.DEPTH, 0), (Axis.COLUMNS, 0)


class Split(NamedTuple):
    mesh: AbstractMesh
    operands: dict[str, PartitionSpec]
    result: PartitionSpec
    summed: MeshAxes  # the mesh axes that split the sum
    searched: MeshAxes  # the mesh axes that split the columns of a `TopK`
    axes: MeshAxes  # the mesh axes that the call splits by itself; the compiler handles the others


def split_of(problem: Problem, avals: Shaped, is_lowered: bool = False) -> Split:
    """The split that follows from the operands' explicit shardings. Raises if there is none.

    Auto axes are no part of an array's type, so a search takes them only once it `is_lowered`.
    """
    meshes = [aval.sharding.mesh for aval in avals.values()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    by_label, (item, _) = _mesh_axes(problem, avals), unstacked(problem)
    axes = mesh.explicit_axes
    if is_lowered and isinstance(item, TopK) and not axes:
        # The compiler would gather all the scores. It does not tell how the corpus lies on an auto
        # mesh, so take it to be spread as widely as it can be.
        axes = mesh.auto_axes
        for name in axes:
            if avals["rhs"].shape[-1] % _count(mesh, (*by_label[_COLUMNS], name)) == 0:
                by_label[_COLUMNS] += (name,)
    if isinstance(problem, Binarize):
        length = avals["lhs"].shape[problem.axis]
        _require_whole_words(length, mesh, by_label[_DEPTH], "x's packed axis")
    else:
        _check_product(item.product if isinstance(item, TopK) else item, avals, mesh, by_label)

    def spec(axes: Axes, shape: tuple[int, ...]) -> PartitionSpec:
        own = zip(labels(axes, len(shape)), shape, strict=True)
        entries = (
            () if (label[0], n) == (Axis.ITEM, 1) else by_label.get(label) for label, n in own
        )
        return PartitionSpec(*(entry or None for entry in entries))

    return Split(
        mesh,
        {name: spec(axes, avals[name].shape) for name, axes in problem.operands.items()},
        spec(problem.result_axes, problem.results(avals)[0].shape),
        () if Axis.DEPTH in problem.result_axes else by_label[_DEPTH],
        by_label[_COLUMNS] if isinstance(item, TopK) else (),
        axes,
    )


def per_shard(
    run: Callable[[Problem, Operands], list[jax.Array]],
    problem: Problem,
    split: Split,
    operands: Operands,
) -> list[jax.Array]:
    """Calls `run(problem, shards)` on every device of the split's axes."""

    def run_shard(problem: Problem, shards: Operands) -> list[jax.Array]:
        if not split.summed and not split.searched:
            return run(problem, shards)
        item, rank = unstacked(problem)
        if rank:
            return over_items(functools.partial(run_shard, item), rank, shards)
        if isinstance(problem, TopK):
            return search_shard(problem, shards)
        if not isinstance(problem, Product):
            return lax.psum(run(problem, shards), split.summed)
        (sums,) = run(share_of(problem), shards)
        return problem.stage.apply(lax.psum(sums, split.summed), shards)

    def share_of(product: Any) -> Any:
        depth = product.depth // _count(split.mesh, split.summed)
        return dataclasses.replace(product.without_stage(), depth=depth, has_tap_sums=False)

    def search_shard(problem: TopK, shards: Operands) -> list[jax.Array]:
        columns = shards["rhs"].shape[-1]
        own = {"product": share_of(problem.product), "k": min(problem.k, columns)}
        scores, indices = run(dataclasses.replace(problem, summed=split.summed, **own), shards)
        if not split.searched:
            return [scores, indices]
        first = lax.axis_index(split.searched) * columns
        found = scores, jnp.where(indices < 0, -1, first + indices)
        return problem.best(*lax.all_gather(found, split.searched, axis=-1, tiled=True))

    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(
            functools.partial(run_shard, problem),
            in_specs=(split.operands,),
            out_specs=split.result,
            axis_names=set(split.axes),
            check_vma=False,
        )(jax.sharding.reshard(operands, split.operands) if split.mesh.explicit_axes else operands)


def _mesh_axes(problem: Problem, avals: Shaped) -> MeshAxesByLabel:
    """The weights and the batched operands set the split. The others are resharded to match."""
    by_label: MeshAxesByLabel = {_DEPTH: (), _COLUMNS: ()}
    for name, axes in problem.operands.items():
        aval, decides = avals[name], name == "rhs" or is_batched(axes)
        for label, entry in zip(labels(axes, aval.ndim), aval.sharding.spec, strict=True):
            if label[0] in problem.unsplit or not (decides or label[0] == Axis.ITEM):
                continue
            known, own = by_label.get(label, ()), _names(entry)
            if known and own and known != own:
                raise _refusal("the operands split one axis in different ways", avals)
            by_label[label] = known or own
    return by_label


def _check_product(
    problem: Problem, avals: Shaped, mesh: AbstractMesh, by_label: MeshAxesByLabel
) -> None:
    summed, columns = by_label[_DEPTH], by_label[_COLUMNS]
    if any(names for (role, _), names in by_label.items() if role in (Axis.SPATIAL, Axis.WINDOW)):
        raise _refusal("a convolution cannot be sharded along its spatial axes", avals)
    used = [name for names in by_label.values() for name in names]
    if len(used) != len(set(used)):
        raise _refusal("one mesh axis cannot split two axes of a product", avals)
    if (summed or columns) and isinstance(problem, Conv | FloatConv) and problem.groups > 1:
        raise _refusal("a grouped convolution can be sharded along the batch only", avals)
    if not isinstance(problem, Product):
        return
    if summed:
        if problem.rhs.bits > 1 or (isinstance(problem.lhs, Code) and problem.lhs.bits > 1):
            raise _refusal("the packed axis of several bit planes cannot be sharded", avals)
        _require_whole_words(problem.depth, mesh, summed, "the summed axis")
        if blocks := problem.blocks:
            size = blocks.size if "lhs_scale" in blocks.parts else 1
            size = blocks.rhs_size if blocks.rhs_size < problem.depth else size
            require_whole_blocks(problem.depth, size, _count(mesh, summed), "the summed axis")
    if any(result.is_packed for result in problem.stage.results):
        _require_whole_words(avals["rhs"].shape[-1], mesh, columns, "a packed result's last axis")


def _names(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _count(mesh: AbstractMesh, names: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _require_whole_words(length: int, mesh: AbstractMesh, names: MeshAxes, what: str) -> None:
    shards = _count(mesh, names)
    if shards > 1 and length % (WORD_BITS * shards):
        raise ValueError(
            f"Cannot shard {what}, of length {length}, {shards} ways: each shard needs a multiple "
            f"of {WORD_BITS} elements. Replicate that axis with jax.sharding.reshard."
        )


def _refusal(reason: str, avals: Shaped) -> ValueError:
    return ValueError(
        f"Got activations sharded as {avals['lhs'].sharding.spec} and weights as "
        f"{avals['rhs'].sharding.spec}, but {reason}. Use jax.sharding.reshard to split only the "
        "activations' batch and the weights' output channels."
    )

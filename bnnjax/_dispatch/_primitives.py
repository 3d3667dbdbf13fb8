"""The JAX primitives: shapes, batching, derivatives and lowering.

Each takes the parameters `problem` and `implementation`, and the problem's operands in order. The
back end is chosen at lowering, when the device is known.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding

from bnnjax._core._attention import SoftmaxAttention
from bnnjax._core._axes import batch_rank, is_batched
from bnnjax._core._custom_jvp import jvp_of_moving
from bnnjax._core._dense import Dense
from bnnjax._core._gradient import Gradient, Transposed
from bnnjax._core._problem import (
    Binarize,
    Conv,
    FloatConv,
    Matmul,
    Operands,
    Problem,
    Product,
    Shaped,
    Target,
)
from bnnjax._core._rounding import Extent, Round
from bnnjax._core._stack import Stack, over_items, unstacked
from bnnjax._core._top_k import TopK
from bnnjax._dispatch import _backends, _chunks, _internals, _sharding

# Each kind of problem has its own primitive, only so that a jaxpr or a profile reads well.
_PRIMITIVES: dict[type[Problem], Primitive] = {
    Binarize: Primitive("bnn_binarize"),
    Matmul: Primitive("bnn_matmul"),
    Conv: Primitive("bnn_conv"),
    Dense: Primitive("bnn_dense"),
    Extent: Primitive("bnn_extent"),
    FloatConv: Primitive("bnn_float_conv"),
    Gradient: Primitive("bnn_gradient"),
    Round: Primitive("bnn_round"),
    SoftmaxAttention: Primitive("bnn_attention"),
    Stack: Primitive("bnn_stack"),
    TopK: Primitive("bnn_top_k"),
    Transposed: Primitive("bnn_transposed"),
}
_ANY_DEVICE = Target("", "")


def bind(
    problem: Problem, implementation: str | None, operands: Mapping[str, Any]
) -> list[jax.Array]:
    """The problem's results."""
    _backends.check_name(implementation)
    in_order = (operands[name] for name in problem.operands)
    return _PRIMITIVES[type(problem)].bind(
        *in_order, problem=problem, implementation=implementation
    )


def with_one_batch_axis(problem: Problem, operands: Shaped) -> dict[str, jax.ShapeDtypeStruct]:
    """The operands' shapes as a back end sees them."""
    folded = {}
    for name, axes in problem.operands.items():
        shape = operands[name].shape
        if is_batched(axes):
            rank = batch_rank(axes, len(shape))
            shape = (math.prod(shape[:rank]), *shape[rank:])
        folded[name] = jax.ShapeDtypeStruct(shape, operands[name].dtype)
    return folded


_jitted_bind = jax.jit(bind, static_argnums=(0, 1))


def _eager(*operands: jax.Array, problem: Problem, implementation: str | None) -> list[jax.Array]:
    with jax.disable_jit(False):  # or this rule would call itself
        return _jitted_bind(problem, implementation, problem.named(operands))


def _abstract(*avals: Any, problem: Problem, **_: Any) -> list[jax.core.ShapedArray]:
    split = _sharding.split_of(problem, problem.named(avals))
    varying = frozenset().union(*map(_internals.varying_mesh_axes, avals))
    return [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=NamedSharding(split.mesh, split.result),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for result in problem.results(problem.named(avals))
    ]


def _batch(
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[list[jax.Array], list[int]]:
    operands, (item, rank) = problem.named(arrays), unstacked(problem)
    mapped = {name: axis for name, axis in problem.named(axes).items() if axis is not None}
    batched = {name for name, own in problem.operands.items() if is_batched(own)}
    if batched >= set(mapped):  # one more batch axis, so the rows share their weights
        size = next(operands[name].shape[axis] for name, axis in mapped.items())
        for name in batched:
            x = operands[name] if name in mapped else jax.lax.broadcast(operands[name], (size,))
            operands[name] = jnp.moveaxis(x, mapped.get(name, 0), rank)
        results = bind(problem, implementation, operands)
        return results, [rank] * len(results)

    stacked = {
        name: jnp.moveaxis(x, mapped[name], 0) if name in mapped else x[None]
        for name, x in operands.items()
    }
    if isinstance(item, Product | TopK):
        results = bind(Stack(item, rank + 1), implementation, stacked)
    elif isinstance(item, Dense):
        items = {name: stacked[name] for name in mapped}
        results = jax.lax.map(lambda own: bind(item, implementation, operands | own), items)
    else:  # XLA takes a batch of float kernels at once
        results = over_items(functools.partial(_run, "xla", _ANY_DEVICE, item), 1, stacked)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    if any(result.dtype == jnp.uint32 for result in problem.results(problem.named(primals))):
        raise TypeError(
            "Packed bits have no derivative, so this gradient would silently be zero. Train with "
            "bnnjax.layers or a quantizer such as quant.SteSign, or put jax.lax.stop_gradient "
            "around the value that is binarized."
        )
    if isinstance(problem, Dense):
        raise TypeError("A fused call on prepared weights has no derivative of its own.")
    split = _sharding.split_of(problem, problem.named(map(jax.typeof, primals)))
    run = functools.partial(_run, "xla", _ANY_DEVICE)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        if split.summed:  # a plain dot would not know how to shard its result
            return _sharding.per_shard(run, problem, split, problem.named(arrays))
        return run(problem, problem.named(arrays))

    _, result_tangents = jvp_of_moving(function, primals, tangents)
    return bind(problem, implementation, problem.named(primals)), result_tangents


def _run(
    implementation: str | None, target: Target, problem: Problem, operands: Operands
) -> list[jax.Array]:
    """Hands one device's operands to a back end."""
    results = problem.results(operands)
    if 0 in results[0].shape:
        return [jnp.zeros(result.shape, result.dtype) for result in results]
    if isinstance(problem, Stack):
        run = functools.partial(_run, implementation, target, problem.product)
        return over_items(run, problem.rank, operands)
    if isinstance(problem, Product) and problem.depth == 0:
        sums = jnp.zeros(problem.sums_shape(operands), problem.accumulator)
        return problem.stage.apply(sums, operands)
    if any(0 in operands[name].shape for name in problem.operands):  # such as an empty image
        implementation = "xla"
    folded = with_one_batch_axis(problem, operands)
    asked = problem.product if isinstance(problem, TopK) else problem
    name = _backends.choose(implementation, asked, target, folded).kernel
    backend = _backends.BACKENDS[name]
    if isinstance(problem, TopK) and not backend.selects(problem):
        width = _chunks.width(problem, target, folded["lhs"].shape[0], unpacks=name == "xla")
        multiply = functools.partial(_run, implementation, target, asked)
        return _chunks.search(problem, multiply, operands, width)
    if isinstance(problem, Product) and not backend.reads_tap_sums(problem):
        problem = dataclasses.replace(problem, has_tap_sums=False)

    def compute(problem: Problem) -> list[jax.Array]:
        arrays = {name: operands[name].reshape(folded[name].shape) for name in problem.operands}
        found = jax.tree.leaves(backend.compute(problem, target, arrays))
        return [x.reshape(y.shape) for x, y in zip(found, problem.results(operands), strict=True)]

    if (
        isinstance(problem, Product | FloatConv)
        and problem.stage
        and not backend.applies_stage(problem.stage)
    ):
        (sums,) = compute(problem.without_stage())
        return problem.stage.apply(sums, operands)
    return compute(problem)


def _lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    problem: Problem,
    implementation: str | None,
) -> Any:
    split = _sharding.split_of(problem, problem.named(ctx.avals_in), is_lowered=True)
    shards = math.prod(split.mesh.shape[name] for name in split.axes)
    if _internals.devices_sharing(ctx) > shards:
        # The compiler will partition this call, which it can do only to plain jnp.
        if implementation not in (None, "xla"):
            reason = "its kernels need an explicit mesh or shard_map to run on several devices"
            raise _backends.refused(implementation, reason)
        implementation = "xla"
    elif implementation is None and _internals.is_export(ctx):
        implementation = "xla"  # the only back end that runs without this package

    kind, device = _internals.device(ctx) if platform else ("", None)
    target = _backends.target_of(platform, kind, device)
    run = functools.partial(_run, implementation, target)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        if shards > 1:
            return _sharding.per_shard(run, problem, split, problem.named(arrays))
        return run(problem, problem.named(arrays))

    with (
        # The caller's strictness is about the caller's code, not about how a kernel is written.
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        # Mosaic picks its instructions for the default device, which may be another one.
        jax.default_device(device) if target.gpu else contextlib.nullcontext(),
    ):
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


for _primitive in _PRIMITIVES.values():
    _primitive.multiple_results = True
    _primitive.def_impl(_eager)
    _primitive.def_abstract_eval(_abstract)
    batching.primitive_batchers[_primitive] = _batch
    ad.primitive_jvps[_primitive] = _jvp
    mlir.register_lowering(_primitive, functools.partial(_lower, ""))
    for _platform in _backends.PREFERRED:
        mlir.register_lowering(_primitive, functools.partial(_lower, _platform), _platform)

"""The JAX primitives: shapes, batching, derivatives and lowering.

Each takes the parameters `problem` and `implementation`. The activations may have any number of
leading batch axes. The back end is chosen at lowering, when the device is known.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding

from bnnjax._core import _arithmetic
from bnnjax._core._problem import Binarize, Conv, Problem, Product, Stage, Target
from bnnjax._dispatch import _backends, _sharding

binarize_p = Primitive("bnn_binarize")
matmul_p = Primitive("bnn_matmul")
conv_p = Primitive("bnn_conv")


def bind(problem: Problem, implementation: str | None, *operands: jax.Array) -> jax.Array:
    _backends.check_name(implementation)
    if isinstance(problem, Binarize):
        primitive = binarize_p
    else:
        primitive = conv_p if isinstance(problem, Conv) else matmul_p
    return primitive.bind(*operands, problem=problem, implementation=implementation)


_jitted_bind = jax.jit(bind, static_argnums=(0, 1))


def _eager(*operands: jax.Array, problem: Problem, implementation: str | None) -> jax.Array:
    with jax.disable_jit(False):  # or this rule would call itself
        return _jitted_bind(problem, implementation, *operands)


def _abstract(*avals: jax.core.ShapedArray, problem: Problem, **_: Any) -> jax.core.ShapedArray:
    split = _sharding.layout(problem, avals)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return jax.core.ShapedArray(
        *problem.result(*(aval.shape for aval in avals)),
        sharding=NamedSharding(split.mesh, split.result),
        manual_axis_type=ManualAxisType(varying=varying),
    )


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[jax.Array, int]:
    call = functools.partial(bind, problem, implementation)
    mapped = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    if list(mapped) == [0]:  # one more batch axis, so still one kernel call
        return call(mapped[0], *operands[1:]), 0
    shared = {i: x for i, x in enumerate(operands) if i not in mapped}
    return _sharding.map_items(call, mapped, shared), 0


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    if isinstance(problem, Binarize) or problem.stage is Stage.THRESHOLD:
        raise TypeError(
            "Packed bits have no derivative, so this gradient would silently be zero. Train with "
            "bnnjax.layers or a quantizer such as quant.SteSign, or put jax.lax.stop_gradient "
            "around the value that is binarized."
        )
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def in_jnp(values: dict[int, jax.Array]) -> jax.Array:
        operands = (values.get(i, x) for i, x in enumerate(primals))
        return _run("xla", Target("", ""), problem, *operands)

    _, tangent = jax.jvp(in_jnp, ({i: primals[i] for i in moving},), (moving,))
    return bind(problem, implementation, *primals), tangent


def _run(
    implementation: str | None, target: Target, problem: Problem, *operands: jax.Array
) -> jax.Array:
    """Hands a call to its back end, with the batch axes folded into one."""
    lhs, *others = operands
    shape, dtype = problem.result(*(x.shape for x in operands))
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    if isinstance(problem, Product) and problem.depth == 0:
        sums = jnp.zeros((*shape[:-1], others[0].shape[-1]), problem.accumulator)
        return _arithmetic.output_stage(problem, sums, *others[1:])
    if isinstance(problem, Conv) and 0 in lhs.shape:  # an empty image, so only padding
        implementation = "xla"
    item_rank = -problem.axis if isinstance(problem, Binarize) else problem.item_rank
    folded = [lhs.reshape(math.prod(lhs.shape[:-item_rank]), *lhs.shape[-item_rank:]), *others]
    name = _backends.choose(implementation, problem, target, folded)
    return _backends.BACKENDS[name].compute(problem, target, folded).reshape(shape)


def _lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    problem: Problem,
    implementation: str | None,
) -> Any:
    split = _sharding.layout(problem, ctx.avals_in)
    explicit_devices = math.prod(split.mesh.shape[name] for name in split.mesh.explicit_axes)
    if devices_sharing(ctx) > explicit_devices:
        # Only jnp can be partitioned by the compiler.
        if implementation not in (None, "xla"):
            reason = "its kernels need an explicit mesh or shard_map to run on several devices"
            raise _backends.refused(implementation, reason)
        implementation = "xla"
    elif implementation is None and ctx.module_context.lowering_parameters.for_export:
        implementation = "xla"  # the one that runs without this package

    run = functools.partial(_run, implementation, Target(platform, _device_kind(ctx, platform)))
    if explicit_devices > 1:
        function = functools.partial(_sharding.per_shard, run, problem, split)
    else:
        function = functools.partial(run, problem)
    # The caller's strictness is about the caller's code, not about how a kernel is written.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(function, multiple_results=False)(ctx, *operands)


def devices_sharing(ctx: mlir.LoweringRuleContext) -> int:
    """The devices that one call is spread over: 1 inside a `shard_map` of the whole mesh."""
    axes: Any = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes") and hasattr(axes, "mesh"):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return int(getattr(axes, "num_devices", 1))


def _device_kind(ctx: mlir.LoweringRuleContext, platform: str) -> str:
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return str(device.device_kind)
    client = ctx.module_context.backend
    if not (client and platform):
        return ""
    # Lowering is not told which device it is for.
    kind, *others = {str(device.device_kind) for device in client.devices()}
    return "a mix of devices" if others else kind


for _primitive in (binarize_p, matmul_p, conv_p):
    _primitive.def_impl(_eager)
    _primitive.def_abstract_eval(_abstract)
    batching.primitive_batchers[_primitive] = _batch
    ad.primitive_jvps[_primitive] = _jvp
    mlir.register_lowering(_primitive, functools.partial(_lower, ""))
    for _platform in _backends.PREFERRED:
        mlir.register_lowering(_primitive, functools.partial(_lower, _platform), _platform)

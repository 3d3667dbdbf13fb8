"""Every use of something that JAX or Flax does not promise to keep.

Nothing here has a default. A missing name raises, because a guess could be silently wrong:
a missing mesh would be read as one device.
"""

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import flax
import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import batching, mlir

P = ParamSpec("P")
T = TypeVar("T")

# Returns its first operand. `_core._custom_jvp` has its rules.
KEEPS_RULE = Primitive("bnn_keeps_rule")

_TREE_FLATTEN = jax.tree_util.tree_flatten.__code__

# The calls that only group operations, with the parameter that holds their body.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def _internal(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError, KeyError) as error:
            raise RuntimeError(
                f"bnnjax relies on an internal that jax {jax.__version__} with flax "
                f"{flax.__version__} does not have: {error!r} in {function.__name__}. "
                "Upgrade bnnjax, or install an older jax and flax."
            ) from error

    return call


# Lowering.


@_internal
def devices_sharing(ctx: mlir.LoweringRuleContext) -> int:
    """The devices that one call is spread over: 1 inside a `shard_map` of the whole mesh."""
    from jax._src.sharding_impls import SPMDAxisContext

    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return int(axes.num_devices)


@_internal
def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


@_internal
def device(ctx: mlir.LoweringRuleContext) -> tuple[str, Any]:
    """The kind of device that a call is lowered for, and one of that kind; or "" and None."""
    client = ctx.module_context.backend
    devices, own = (client.devices(), jax.process_index()) if client else ([], None)
    # Local devices are sorted last, so that the dict keeps one of them for each kind.
    devices = sorted(devices, key=lambda device: device.process_index == own)
    at_hand = {str(device.device_kind): device for device in devices}
    if abstract := jax.sharding.get_abstract_mesh().abstract_device:
        return str(abstract.device_kind), at_hand.get(abstract.device_kind)
    if len(at_hand) > 1:  # lowering is not told which of the client's devices it is for
        return "a mix of devices", None
    return next(iter(at_hand.items()), ("", None))


@_internal
def is_cuda(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


@_internal
def gpu_properties(device: Any) -> tuple[tuple[int, int], int, int]:
    """The compute capability, the multiprocessors, and the most shared memory for one block."""
    major, minor = map(int, device.compute_capability.split("."))
    return (major, minor), device.core_count, device.shared_memory_per_block_optin


# Tracing.


@_internal
def varying_mesh_axes(aval: jax.core.ShapedArray) -> frozenset[str]:
    """The axes of a `shard_map` along which a value differs."""
    return aval.manual_axis_type.varying


@_internal
def register_vmappable(
    kind: type, enter: Callable[..., Any], leave: Callable[..., Any], type_of: Callable[..., Any]
) -> None:
    """Lets `vmap` take instances of `kind` as leaves. `type_of` gives it their sharding."""
    from jax._src import core

    batching.register_vmappable(kind, int, int, enter, leave, None)
    core.pytype_aval_mappings[kind] = type_of


def is_flattening_for_vmap() -> bool:
    """Whether `vmap` started the current flattening. Call it two frames below `tree_flatten`.

    `vmap` calls `tree_flatten(tree, is_leaf=is_vmappable)`, and leaves no other sign. This runs in
    every call of a jitted function, so it has to be quick.
    """
    frame = sys._getframe(2).f_back
    if frame is None or frame.f_code is not _TREE_FLATTEN:
        return False
    return frame.f_locals["is_leaf"] is _is_vmappable()


@functools.cache
@_internal
def _is_vmappable() -> Callable[[Any], bool]:
    from jax._src.interpreters.batching import is_vmappable

    return is_vmappable


@_internal
def in_axis(tracer: Any) -> int | None:
    """The entry of `in_axes` for an argument of `vmap`, as it came in. None for any other value."""
    from jax._src.interpreters.batching import BatchTracer, to_elt

    if not isinstance(tracer, BatchTracer) or tracer.source_info is None:
        return None
    traceback = tracer.source_info.traceback
    is_argument = traceback is not None and to_elt.__code__ in traceback.raw_frames()[0][:2]
    return tracer.batch_dim if is_argument else None


@_internal
def body_of(equation: JaxprEqn) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr and constants of a call that only groups operations; None for anything else."""
    name, params = equation.primitive.name, equation.params
    if equation.primitive is KEEPS_RULE:
        return jax.make_jaxpr(lambda y, *_: y)(*(x.aval for x in equation.invars)).jaxpr, ()
    if name not in _CALLS:
        return None
    shardings = (*params["in_shardings"], *params["out_shardings"]) if name == "jit" else ()
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    return opened(params[_CALLS[name]])


def opened(body: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr and the constants of a body, which is closed or not as JAX's version has it."""
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """The equation's results for these operands, and with these changes to its parameters."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **_bind_params(equation, changes))
    return results if primitive.multiple_results else [results]


@_internal
def _bind_params(equation: JaxprEqn, changes: Mapping[str, Any]) -> dict[str, Any]:
    return equation.primitive.get_bind_params(equation.params | dict(changes))


@_internal
def in_scope_of(equation: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Gives what is traced now the equation's named scopes, and its place in the user's code."""
    from jax.extend import source_info_util

    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=names)


@_internal
def settings_of(equation: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Restores the mesh and the other settings under which an equation was traced."""
    return equation.ctx.manager


@_internal
def scope_of(equation: JaxprEqn) -> str:
    """The `jax.named_scope`s around an equation, joined by slashes."""
    return str(equation.source_info.name_stack)


@functools.cache
@_internal
def empty_dtype(tangent_dtype: np.dtype) -> Any:
    """A dtype whose elements take no memory, and whose tangents have the given dtype.

    `lax.convert_element_type` makes such an array from uint8 with one more axis, of length 0.
    """
    from jax._src import core, dtypes, earray, sharding_impls
    from jax._src.interpreters import pxla

    class EmptyArray(earray.EArray):
        nbytes = 0
        addressable_shards = property(lambda self: self._data.addressable_shards)

    pxla.shard_arg_handlers[EmptyArray] = pxla.shard_arg_handlers[earray.EArray]

    def result_handler(aval: Any, sharding: Any, is_committed: bool) -> Any:
        physical = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        handler = pxla.global_result_handlers[core.ShapedArray](*physical, is_committed)
        return handler.wrap(functools.partial(EmptyArray, aval))

    def full(shape: Sequence[int], _: Any, dtype: Any) -> jax.Array:
        return jax.lax.convert_element_type(jax.lax.full((*shape, 0), 0, np.uint8), dtype)

    class EmptyDType(dtypes.ExtendedDType):
        name, itemsize = f"empty<{tangent_dtype}>", 0
        type = types.new_class("empty", (jax.dtypes.extended,))
        _rules = types.SimpleNamespace(
            physical_element_aval=lambda _: core.ShapedArray((0,), np.dtype(np.uint8)),
            tangent_dtype=lambda _: tangent_dtype,
            allow_conversion=True,
            global_sharded_result_handler=result_handler,
            full=full,
            zero=functools.partial(full, (), 0),
        )

        def __repr__(self) -> str:
            return self.name

    return EmptyDType()


@_internal
def device_put(array: np.ndarray) -> jax.Array:
    """`jax.device_put` without its checks, which take as long as reading a few megabytes."""
    from jax._src.interpreters import pxla

    is_elsewhere = jax.default_device.value or not jax.sharding.get_abstract_mesh().empty
    if is_elsewhere or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return jax.device_put(array)
    aval, sharding = jax.core.ShapedArray(array.shape, array.dtype), _default_sharding()
    return pxla.batched_device_put(aval, sharding, [array], [*sharding.device_set], committed=False)


@functools.cache
def _default_sharding() -> jax.sharding.Sharding:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.int8(0)).sharding


# Pallas.


@_internal
def _gpu_interpreter() -> tuple[Callable[[], None], Callable[[], bool]]:
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    get_races = gpu_callbacks.get_races
    return gpu_callbacks.reset_gpu_interpret_mode_state, _internal(lambda: get_races().races_found)


@contextlib.contextmanager
def raising_on_gpu_race(kernel: object) -> Iterator[None]:
    """jax 0.11's GPU interpreter only prints a race, and has no public way to ask for one."""
    reset, found_race = _gpu_interpreter()
    reset()
    yield
    if found_race():
        raise RuntimeError(f"RACE DETECTED in the kernel for {kernel}.")


# Flax.


@_internal
def metadata_for_copy(variable: nnx.Variable) -> dict[str, Any]:
    """A variable's metadata, for a new variable whose value must stay on the devices it is on."""
    metadata = variable.get_metadata()
    del metadata["eager_sharding"]
    return metadata | {"eager_sharding": False}


@_internal
def data_attributes(module: nnx.Pytree) -> list[str]:
    """The names of the attributes that may hold arrays, variables or other modules.

    `nnx.eval_shape` leaves a bare array as a tracer, which Flax takes for a setting.
    """
    if not module._pytree__is_pytree:  # type: ignore[attr-defined]
        return list(vars(module))
    is_data = dict(module._pytree__nodes)  # type: ignore[attr-defined]
    return [n for n, x in vars(module).items() if is_data.get(n) or isinstance(x, jax.core.Tracer)]

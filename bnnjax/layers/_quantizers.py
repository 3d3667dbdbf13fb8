"""How a layer uses a quantizer, whether that is one of ours, a function or a module with state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import lax

from bnnjax import quant
from bnnjax._core import _inputs, _scales
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._quantized import straight_through
from bnnjax.ops._operands import Weights
from bnnjax.quant._learned import Learned
from bnnjax.quant._protocol import Pytree, Role, State, Stateful, Surrogate

AnyQuantizer = Callable[[jax.Array], jax.Array] | None

NAMES = ("input_quantizer", "kernel_quantizer")  # of a layer's attributes

# Our quantizers, and the fields on which their values depend. Files hold these names.
FIELDS: dict[type, tuple[str, ...]] = {
    quant.SteSign: (),
    quant.ApproxSign: (),
    quant.SwishSign: (),
    quant.SteHeaviside: (),
    quant.SteTern: ("threshold_value", "ternary_weight_networks"),
    quant.MagnitudeAwareSign: (),
    quant.XnorSign: ("center",),
    quant.DoReFa: ("k_bit", "mode"),
    quant.AbsmeanTernary: (),
    quant.AbsmaxInt8: (),
    quant.Uniform: ("bits", "block_size", "calibration", "scale_dtype"),
    quant.Lsq: ("bits", "signed"),
    quant.RSign: (),
}
_SIGNS = (quant.SteSign, quant.ApproxSign, quant.SwishSign)  # these differ only in their slopes


class Operand(NamedTuple):
    """One side of a product, quantized."""

    values: Any  # an array, or None if the codes are all that is needed
    codes: Weights | None  # None if this side stays in float
    why_float: str = ""


def quantized(
    name: str,
    quantizer: AnyQuantizer,
    x: jax.Array,
    role: Role,
    implementation: Implementation | None,
    fits: Callable[[Weights], bool],
    needs_values: bool = True,
) -> Operand:
    """Calls the quantizer at most once. `fits` says whether a kernel can take its codes."""
    real, why = None, ""
    if quantizer is None:
        why = f"{name} is None"
    elif not has_codes(quantizer):
        why = f"{name} has no encode method"
    if why or needs_values or is_custom_module(quantizer):
        real, state_unchanged = call(quantizer, x, role)
        if not (why or state_unchanged):  # its codes would be those of the next call
            why = f"{name} changes its state"
    if why:
        return Operand(real, None, why)
    if fits(codes := encode(quantizer, x, role, implementation)):
        return Operand(real, codes)
    real = values(quantizer, x, role) if real is None else real
    return Operand(real, None, f"{name}'s scale varies along the sum")


def values(quantizer: AnyQuantizer, x: jax.Array, role: Role) -> jax.Array:
    """`quantizer(x)` in float. A function may return codes, as `quant.quantize` does."""
    if isinstance(quantizer, Stateful):
        return quantizer._rounded(x, role)
    result = x if quantizer is None else quantizer(x)
    if not isinstance(result, PackedArray | QuantizedArray):
        return result
    return straight_through(lax.stop_gradient(result._values().astype(x.dtype)), x)


def call(quantizer: AnyQuantizer, x: jax.Array, role: Role) -> tuple[jax.Array, bool]:
    """The quantizer's values, and whether the call left its state as it was."""
    before = _module_state(quantizer)
    result = values(quantizer, x, role)
    after = _module_state(quantizer)
    return result, all(after.get(path) is leaf for path, leaf in before.items())


def encode(
    quantizer: Any, x: jax.Array, role: Role, implementation: Implementation | None
) -> Weights:
    """The codes of `quantizer(x)`, with no gradient."""
    x = lax.stop_gradient(x)
    if isinstance(quantizer, nnx.Module):  # its own parameters learn through its values
        graph, state = nnx.split(quantizer)
        quantizer = nnx.merge(graph, lax.stop_gradient(state))
    if isinstance(quantizer, Stateful):
        return quantizer._encoded(x, role, implementation)
    encoded = quantizer.encode(x, role.axis, implementation)
    if not isinstance(encoded, PackedArray | QuantizedArray) or encoded.shape != x.shape:
        raise TypeError(
            f"{quantizer!r}.encode must return a PackedArray or a QuantizedArray of shape "
            f"{x.shape}, got {type(encoded).__name__} of shape {getattr(encoded, 'shape', None)}."
        )
    return encoded


def has_codes(quantizer: AnyQuantizer) -> bool:
    return hasattr(quantizer, "encode")


def is_custom(quantizer: AnyQuantizer) -> bool:
    return quantizer is not None and type(quantizer) not in FIELDS


def is_custom_module(quantizer: AnyQuantizer) -> bool:
    """Whether this is a user's NNX module, whose state a call may change."""
    return isinstance(quantizer, nnx.Module) and not isinstance(quantizer, Stateful)


def fields_of(quantizer: AnyQuantizer) -> dict[str, Any] | None:
    """Equal for quantizers of ours that round alike, whatever their gradients and their state."""
    if quantizer is None:
        return None
    if is_custom(quantizer):
        return {"name": "custom"}
    kind = quant.SteSign if isinstance(quantizer, _SIGNS) else type(quantizer)
    return {"name": kind.__name__} | {name: getattr(quantizer, name) for name in FIELDS[kind]}


def start(quantizer: AnyQuantizer, x: jax.Array | None) -> None:
    """Lets a learned quantizer take its first value from `x`."""
    if isinstance(quantizer, Learned) and x is not None:
        quantizer._start(real(x))


def uncalibrated(quantizer: AnyQuantizer) -> AnyQuantizer:
    """The quantizer without any scales that were chosen for another layer."""
    return quantizer._with({}) if isinstance(quantizer, quant.Uniform) else quantizer


def blank_state(name: str, quantizer: AnyQuantizer, stack: tuple[int, ...] = ()) -> State:
    """What `calibrate` may fill, for a layer's quantizer of this name."""
    is_uniform = isinstance(quantizer, quant.Uniform)
    return quantizer._blank_state(name == NAMES[1], stack) if is_uniform else {}  # type: ignore[union-attr]


def for_inference(quantizer: AnyQuantizer) -> AnyQuantizer:
    return quantizer._for_inference() if isinstance(quantizer, Surrogate) else quantizer


def stacked_state(quantizer: AnyQuantizer, rank: int) -> State:
    """The arrays of a built-in quantizer that have more axes than a single product's would.

    `rank` is that of a calibrated scale. Mapping over a stack of products maps these too.
    """
    if not isinstance(quantizer, Pytree | Learned):
        return {}
    rank = quantizer._parameter_rank if isinstance(quantizer, Learned) else rank
    return {name: x for name, x in quantizer._state().items() if x.ndim > rank}


def updated(quantizer: Any, state: State) -> AnyQuantizer:
    return quantizer._with(quantizer._state() | state) if state else quantizer


def real(x: jax.Array) -> jax.Array:
    return x if _inputs.is_float(x) else x.astype(jnp.float32)


def gather_axis(x: Any, axis: int, kernel_quantizer: AnyQuantizer) -> Any:
    """Gathers a summed axis that an explicit mesh splits, if the kernel has several bit planes.

    Several planes cannot be split along that axis, and a converted model's user cannot reshard it.
    """
    if not isinstance(kernel_quantizer, quant.Uniform | quant.Lsq) or not isinstance(x, jax.Array):
        return x
    spec = list((sharding := jax.typeof(x).sharding).spec)
    if spec[axis] is None:
        return x
    spec[axis] = None
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def check(name: str, quantizer: Any) -> None:
    if isinstance(quantizer, type) or not (quantizer is None or callable(quantizer)):
        raise TypeError(
            f"{name} must be a quantizer such as quant.SteSign(), with the parentheses, a "
            f"function, or None for float, got {quantizer!r}."
        )


def check_suits_kernel(quantizer: AnyQuantizer, kernel: Any = None) -> None:
    """Refuses DoReFa's levels for activations, unless the kernel can be seen not to be negative."""
    if type(quantizer) is not quant.DoReFa or quantizer.mode == "weights":
        return
    if kernel is None or not _scales.is_visible(kernel) or (jax.device_get(kernel) < 0).any():
        raise ValueError(
            f"kernel_quantizer is {quantizer!r}, which turns every negative weight into 0. For a "
            f"kernel, use DoReFa({quantizer.k_bit}, 'weights')."
        )


def _module_state(quantizer: AnyQuantizer) -> dict[Any, Any]:
    state: Any = None
    if is_custom_module(quantizer):
        state = nnx.state(quantizer)
    elif isinstance(quantizer, nn.Module) and quantizer.scope is not None:
        state = quantizer.variables
    return dict(jax.tree.leaves_with_path(state))

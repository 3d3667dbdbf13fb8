"""How a layer uses a quantizer, whether that is one of ours, a function or a module with state."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from bnnjax import quant
from bnnjax._dispatch._backends import Implementation
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._quantized import straight_through
from bnnjax.ops._operands import Weights
from bnnjax.ops._quantized import scales_fit
from bnnjax.quant._protocol import Annealed

AnyQuantizer = Callable[[jax.Array], jax.Array] | None

NAMES = ("input_quantizer", "kernel_quantizer")  # of a layer's attributes

# What saved files call each quantizer, and the fields that follow. A released row never changes.
# A field that is added later may be written only where it differs from its default.
_SAVED_AS: dict[type, tuple[str, ...]] = {
    type(None): ("float",),
    quant.SteSign: ("sign",),
    quant.ApproxSign: ("sign",),
    quant.SwishSign: ("sign",),
    quant.SteHeaviside: ("SteHeaviside",),
    quant.SteTern: ("SteTern", "threshold_value", "ternary_weight_networks"),
    quant.MagnitudeAwareSign: ("MagnitudeAwareSign",),
    quant.XnorSign: ("XnorSign", "center"),
    quant.DoReFa: ("DoReFa", "k_bit", "mode"),
    quant.AbsmeanTernary: ("AbsmeanTernary",),
    quant.AbsmaxInt8: ("AbsmaxInt8",),
    quant.Uniform: ("Uniform", "bits", "block_size", "calibration"),
    quant.Lsq: ("Lsq", "bits", "signed"),
    quant.RSign: ("RSign",),
}


def fixed(quantizer: AnyQuantizer) -> AnyQuantizer:
    """Without a sharpness that is being annealed, which only a gradient needs."""
    return quantizer._fixed() if isinstance(quantizer, Annealed) else quantizer


def name_of(quantizer: AnyQuantizer) -> str:
    """Tells our quantizers apart by their values, whatever their gradients."""
    name, *fields = _SAVED_AS.get(type(fixed(quantizer)), ("custom",))
    return " ".join([name, *(str(getattr(quantizer, field)) for field in fields)])


def check(name: str, quantizer: Any) -> None:
    if isinstance(quantizer, type) or not (quantizer is None or callable(quantizer)):
        raise TypeError(
            f"{name} must be a quantizer such as quant.SteSign(), with the parentheses, a "
            f"function, or None for float, got {quantizer!r}."
        )
    is_dorefa = name == "kernel_quantizer" and isinstance(quantizer, quant.DoReFa)
    if is_dorefa and quantizer.mode == "activations":
        warnings.warn(
            f"kernel_quantizer is {quantizer!r}, which turns every negative weight into 0. For a "
            f"kernel, use DoReFa({quantizer.k_bit}, 'weights').",
            stacklevel=2,
        )


def values(quantizer: AnyQuantizer, x: jax.Array) -> jax.Array:
    """`quantizer(x)` in float. A function may return codes, as `quant.quantize` does."""
    result = x if quantizer is None else quantizer(x)
    if not isinstance(result, PackedArray | QuantizedArray):
        return result
    return straight_through(jax.lax.stop_gradient(result._values().astype(x.dtype)), x)


def call(quantizer: AnyQuantizer, x: jax.Array) -> tuple[jax.Array, bool]:
    """The quantizer's values, and whether the call left its state as it was."""
    before = _state(quantizer)
    result = values(quantizer, x)
    after = _state(quantizer)
    return result, all(after.get(path) is leaf for path, leaf in before.items())


def identity_of(quantizer: AnyQuantizer) -> Any:
    """Equal for quantizers that are sure to round alike, now and later."""
    is_ours = name_of(quantizer) != "custom" and not isinstance(quantizer, nnx.Module)
    return (name_of(quantizer), getattr(quantizer, "scale_dtype", "")) if is_ours else id(quantizer)


def private_copy(quantizer: AnyQuantizer) -> AnyQuantizer:
    """One that can be called without changing the model."""
    return nnx.clone(quantizer) if isinstance(quantizer, nnx.Module) else quantizer


def encode(
    quantizer: AnyQuantizer, x: jax.Array, axis: int, implementation: Implementation | None
) -> Weights | None:
    """The codes of `quantizer(x)`, with no gradient; None if the quantizer has none."""
    if not has_codes(quantizer):
        return None
    if isinstance(quantizer, nnx.Module):  # its own parameters learn through `__call__`
        graph, state = nnx.split(quantizer)
        quantizer = nnx.merge(graph, jax.lax.stop_gradient(state))
    encoded = quantizer.encode(jax.lax.stop_gradient(x), axis, implementation)  # type: ignore[union-attr]
    if not isinstance(encoded, PackedArray | QuantizedArray) or encoded.shape != x.shape:
        raise TypeError(
            f"{quantizer!r}.encode must return a PackedArray or a QuantizedArray of shape "
            f"{x.shape}, got {type(encoded).__name__} of shape {getattr(encoded, 'shape', None)}."
        )
    return encoded


def encode_kernel(
    quantizer: AnyQuantizer, kernel: jax.Array, implementation: Implementation | None
) -> Weights | None:
    """The kernel as a packed product takes it; None if there is no such form."""
    encoded = encode(quantizer, kernel, -2, implementation)
    return encoded if encoded is not None and scales_fit((), encoded) else None


def has_codes(quantizer: AnyQuantizer) -> bool:
    return hasattr(quantizer, "encode")


def why_no_codes(name: str, quantizer: AnyQuantizer) -> str:
    """For a side of a layer that stays in float."""
    if quantizer is None:
        return f"{name} is None"
    if not has_codes(quantizer):
        return f"{name} has no encode method"
    return f"{name}'s scale varies along the sum"


def _state(quantizer: AnyQuantizer) -> dict[Any, Any]:
    state: Any = None
    if isinstance(quantizer, nnx.Module):
        state = nnx.state(quantizer)
    elif isinstance(quantizer, nn.Module) and quantizer.scope is not None:
        state = quantizer.variables
    return dict(jax.tree.leaves_with_path(state))

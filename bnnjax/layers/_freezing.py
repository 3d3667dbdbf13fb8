"""From a latent kernel to a frozen one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bnnjax import quant
from bnnjax.layers import _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.ops._operands import Weights
from bnnjax.ops._quantized import scales_fit
from bnnjax.quant._protocol import Role


def frozen_kernel(
    quantizer: AnyQuantizer, latent: Any, arrangement: Arrangement
) -> PackedKernel | jax.Array:
    """Packed if a product can take the quantizer's codes, and otherwise its values in float.

    Each layer of a stack gets scales of its own.
    """

    def freeze(quantizer: AnyQuantizer, kernel: jax.Array, role: Role) -> PackedKernel | jax.Array:
        kernel = _quantizers.gather_axis(kernel, -2, quantizer)
        if _quantizers.has_codes(quantizer):
            codes = _codes_of_next_call(quantizer, kernel, role)
            if scales_fit((), codes):
                return PackedKernel.of(codes, arrangement, kernel.dtype)
        own = nnx.clone(quantizer) if isinstance(quantizer, nnx.Module) else quantizer
        return _quantizers.values(own, kernel, role)

    frozen = for_each_product(freeze, quantizer, latent, arrangement)
    return frozen if isinstance(frozen, PackedKernel) else arrangement.undo(frozen)


def for_each_product(
    function: Callable[..., Any], quantizer: AnyQuantizer, latent: Any, arrangement: Arrangement
) -> Any:
    """Stacks `function(quantizer, kernel, role)` over the products, each with its own state."""
    role = Role(-2, len(arrangement.product_shape))
    if isinstance(quantizer, quant.Uniform):
        quantizer = quantizer._with(quantizer._chosen(len(arrangement.stack(latent.shape))))

    def each(quantizer: AnyQuantizer, kernel: jax.Array) -> Any:
        if kernel.ndim == role.rank:
            return function(quantizer, kernel, role)
        mapped = jax.vmap(lambda state, own: each(_quantizers.updated(quantizer, state), own))
        return mapped(_quantizers.stacked_state(quantizer, role.rank), kernel)

    return each(quantizer, arrangement.apply(jnp.asarray(latent)))


def _codes_of_next_call(quantizer: AnyQuantizer, kernel: jax.Array, role: Role) -> Weights:
    """A call may change a module's state before it rounds or after, so both are tried."""
    before = _quantizers.encode(quantizer, kernel, role, None)
    if not _quantizers.is_custom_module(quantizer):
        return before
    values, state_unchanged = _quantizers.call(quantizer := nnx.clone(quantizer), kernel, role)
    if state_unchanged:
        return before
    after = _quantizers.encode(quantizer, kernel, role, None)
    errors = [abs(codes._values() - values.astype(jnp.float32)).sum() for codes in (before, after)]
    return jax.tree.map(lambda old, new: jnp.where(errors[0] <= errors[1], old, new), before, after)

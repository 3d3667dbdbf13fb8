"""Swaps a model's latent weights for packed ones."""

from collections.abc import Mapping
from typing import Any, TypeGuard, TypeVar, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, traverse_util
from flax.core import FrozenDict

from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _linen, _nnx
from bnnjax.layers._kernel import FrozenKernel, freeze_kernel

Model = TypeVar("Model", bound=nnx.Module)
Linen = TypeVar("Linen", bound=nn.Module)
Variables = Mapping[str, Any]
LinenPair = tuple[nn.Module, Variables]


@overload
def freeze(model: Model, *, implementation: Implementation | None = None) -> Model: ...
@overload
def freeze(
    model: Linen, variables: Variables, implementation: Implementation | None = None
) -> tuple[Linen, Variables]: ...


def freeze(model: Any, variables: Any = None, implementation: Any = None) -> Any:
    """A copy of `model` in inference mode, with packed weights in place of the latent ones.

    The copy computes what the original does in inference mode. Differentiating it raises,
    with respect to its input or to a float parameter.

    >>> from bnnjax.layers import Linear
    >>> freeze(Linear(512, 512, rngs=nnx.Rngs(0))).kernel[...].nbytes
    32768

    Args:
        model: An NNX module, or a linen module.
        variables: For linen, all the module's variables. The result is then `(module, variables)`,
            and inference mode is still yours to pass to `apply`.
        implementation: The back end for every packed layer, as in `matmul`. None keeps each
            layer's own.
    """
    if isinstance(variables, str) and implementation is None:  # freeze(model, "xla")
        variables, implementation = None, variables
    _backends.check_name(implementation)
    if isinstance(model, nnx.Module) and variables is None:
        return _freeze_nnx(model, implementation)
    if isinstance(model, nn.Module) and isinstance(variables, Mapping) and "params" in variables:
        return model, _freeze_linen(model, variables, implementation)
    given = type(model).__name__ + ("" if variables is None else f" and {type(variables).__name__}")
    raise TypeError(
        "freeze takes an NNX module, or a linen module and its variables, {'params': ...}, "
        f"got {given}."
    )


def is_linen_pair(model: Any) -> TypeGuard[LinenPair]:
    """Whether this is `(module, variables)`, as `freeze` returns them."""
    return isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module)


def abstract_frozen(model: Any) -> Any:
    """The shapes that `freeze` would give an NNX module or linen variables. Computes nothing."""
    if not isinstance(model, nnx.Module):
        return jax.eval_shape(lambda variables: _freeze_linen(None, variables, None), model)
    graph, state = nnx.split(model)
    frozen = jax.eval_shape(lambda state: nnx.split(freeze(nnx.merge(graph, state))), state)
    return nnx.merge(*frozen)


def _freeze_nnx(model: Model, implementation: Implementation | None) -> Model:
    frozen = nnx.clone(model)
    for _, layer in list(nnx.iter_modules(frozen)):
        if isinstance(layer, _nnx.QuantizedLayer):
            _nnx.freeze_layer(layer)
            layer.implementation = implementation or layer.implementation
    frozen.eval()
    graph, state = nnx.split(frozen)
    return nnx.merge(graph, _copied(state))


def _freeze_linen(
    module: nn.Module | None, variables: Variables, implementation: Implementation | None
) -> Variables:
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    marks = _linen.marks(variables)
    latent = nn.unbox(entries.get(("params", "kernel")))
    if isinstance(module, _linen.QuantizedLayer) and hasattr(latent, "ndim"):
        # A lone layer speaks for itself, so its params may be made by hand.
        shape = marks["params",].shape if ("params",) in marks else latent.shape
        marks["params",] = _linen.mark_of(module, shape)
    for path, mark in marks.items():
        kernel = jnp.asarray(nn.unbox(entries[*path, "kernel"]))
        if kernel.shape[-len(mark.shape) :] != mark.shape:
            raise ValueError(
                f"{'/'.join(path)}/kernel must have shape {mark.shape}, or be a stack of such "
                f"kernels along leading axes, got {kernel.shape}."
            )
        entries[*path, "kernel"] = freeze_kernel(
            mark.quantizer, kernel, len(mark.shape), mark.settings
        )
        entries.pop((*path, _linen.MARK), None)
    kernels = {path: entry for path, entry in entries.items() if isinstance(entry, FrozenKernel)}
    if not kernels:
        raise ValueError(
            "variables holds no quantized layer. Use layers.linen.Dense and Conv, and keep the "
            f"{_linen.MARK!r} entry that init puts beside each kernel."
        )
    for path, frozen in kernels.items():
        entries[path] = frozen.replace(implementation=implementation or frozen.implementation)  # type: ignore[attr-defined]
    result = _copied(traverse_util.unflatten_dict(entries))
    return FrozenDict(result) if isinstance(variables, FrozenDict) else result


def _copied(tree: Any) -> Any:
    """With buffers of its own, since training may go on to donate the original's."""
    return jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, tree)

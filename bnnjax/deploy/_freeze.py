"""Swaps a model's latent weights for packed ones."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard, TypeVar, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, traverse_util
from flax.core import FrozenDict

from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _linen, _nnx, _quantizers
from bnnjax.layers._frozen import FrozenKernel, freeze_kernel
from bnnjax.layers._partitioned import PartitionedKernel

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
    with respect to its input or to a float parameter. So does reading a packed kernel as numbers.

    >>> from bnnjax.layers import Linear
    >>> freeze(Linear(512, 512, rngs=nnx.Rngs(0))).kernel.nbytes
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
        graph, state = nnx.split(_freeze_nnx(model, implementation))
        return nnx.merge(graph, _copied(state))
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


def abstract_frozen(tree: Any) -> Any:
    """A copy of any tree, with the shapes that `freeze` would give its latent kernels.

    Nothing is computed. Modules are copied, and every other leaf stays as it is.
    """

    def is_layer(node: Any) -> bool:
        return isinstance(node, nnx.Module) or _linen.is_marked(node)

    def frozen(path: Any, node: Any) -> Any:
        if isinstance(node, nnx.Module):
            return _freeze_nnx(node, None, abstract=True)
        if not is_layer(node):
            return node
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        (mark,) = _linen.marks({name: node}).values()
        kernel = jax.eval_shape(functools.partial(_freeze_marked, mark, name), node["kernel"])
        entries = {key: entry for key, entry in node.items() if key != _linen.MARK}
        return type(node)(entries | {"kernel": kernel})

    return jax.tree.map_with_path(frozen, tree, is_leaf=is_layer)


def _freeze_nnx(
    model: Model, implementation: Implementation | None, abstract: bool = False
) -> Model:
    frozen = nnx.clone(model)
    frozen.eval()  # first, or a quantizer's training noise would be frozen into the kernel
    for path, layer in list(nnx.iter_modules(frozen)):
        if not isinstance(layer, _nnx.QuantizedLayer):
            continue
        if implementation:
            layer.implementation = implementation
        if layer.kernel_format is None:
            name = ".".join(map(str, path)) or type(layer).__name__
            with _naming(name):
                kernel = _nnx.freeze_layer(layer, abstract)
            if not abstract:
                _warn_if_float(name, layer.kernel_quantizer, kernel)
    return frozen


def _freeze_linen(
    module: nn.Module, variables: Variables, implementation: Implementation | None
) -> Variables:
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    marks = _linen.marks(variables)
    latent = entries.get(("params", "kernel"))
    if isinstance(module, _linen.QuantizedLayer) and not isinstance(latent, FrozenKernel | None):
        # The module is a single layer, so its own settings replace the mark, which params that
        # were made by hand lack.
        shape = marks["params",].shape if ("params",) in marks else _unboxed(latent).shape
        marks["params",] = _linen.mark_of(module, shape)
    for path, mark in marks.items():
        name = "/".join(path)
        entries[*path, "kernel"] = _freeze_marked(mark, name, entries[*path, "kernel"])
        _warn_if_float(name, mark.quantizer, entries[*path, "kernel"])
        entries.pop((*path, _linen.MARK), None)
    kernels = {path: entry for path, entry in entries.items() if isinstance(entry, FrozenKernel)}
    if not kernels:
        raise ValueError(
            "variables holds no quantized layer. Use layers.linen.Dense and Conv, and keep the "
            f"{_linen.MARK!r} entry that init puts beside each kernel."
        )
    for path, frozen in kernels.items():
        entries[path] = frozen.replace(implementation=implementation or frozen.implementation)
    result = _copied(traverse_util.unflatten_dict(entries))
    return FrozenDict(result) if isinstance(variables, FrozenDict) else result


def _freeze_marked(mark: _linen.Mark, name: str, latent: Any) -> FrozenKernel:
    kernel, rank = _unboxed(latent), len(mark.shape)
    if kernel.shape[-rank:] != mark.shape:
        raise ValueError(
            f"{name}/kernel must have shape {mark.shape}, or be a stack of such kernels along "
            f"leading axes, got {kernel.shape}."
        )
    with _naming(name):
        frozen = freeze_kernel(mark.quantizer, kernel, rank, mark.settings, mark.input_codes)
    return PartitionedKernel.like(latent, frozen) if isinstance(latent, nn.Partitioned) else frozen


def _unboxed(latent: Any) -> jax.Array:
    return jnp.asarray(nn.unbox(latent))


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    """A quantizer's complaint, such as of a negative learned scale, does not say where it is."""
    try:
        yield
    except Exception as error:
        if type(error) not in (TypeError, ValueError):
            error.add_note(f"This happened while freezing the layer {layer}.")
            raise
        raise type(error)(f"Cannot freeze the layer {layer}: {error}") from error


def _warn_if_float(layer: str, quantizer: _quantizers.AnyQuantizer, kernel: FrozenKernel) -> None:
    if quantizer is not None and kernel.format.code is None:
        warnings.warn(
            f"The kernel of {layer} holds its quantized values in float, and is no smaller or "
            f"faster for freezing: its {_quantizers.why_no_codes('kernel_quantizer', quantizer)}. "
            "To pack it, use a quant.Quantizer whose encode gives a scale per output channel, "
            "or per block along axis -2.",
            stacklevel=4,
        )


def _copied(tree: Any) -> Any:
    """With buffers of its own, since training may go on to donate the original's."""
    return jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, tree)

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

from bnnjax._core import _scales
from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _extras, _linen, _nnx, _nnx_freezing, _quantizers
from bnnjax.layers._arrangement import Arrangement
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
@overload
def freeze(model: LinenPair, *, implementation: Implementation | None = None) -> LinenPair: ...


def freeze(model: Any, variables: Any = None, implementation: Any = None) -> Any:
    """A copy of `model` in inference mode, with packed weights in place of the latent ones.

    The copy computes what the original does in inference mode. Differentiating it raises,
    with respect to its input or to a float parameter. So does reading a packed kernel as numbers.

    >>> from bnnjax.layers import Linear
    >>> freeze(Linear(512, 512, rngs=nnx.Rngs(0))).kernel.nbytes
    32768

    Args:
        model: An NNX module, a linen module, or `(module, variables)`.
        variables: For linen, all the module's variables. The result is then `(module, variables)`,
            and inference mode is still yours to pass to `apply`.
        implementation: The back end for every packed layer, as in `matmul`. None keeps each
            layer's own.
    """
    if isinstance(variables, str) and implementation is None:  # freeze(model, "xla")
        variables, implementation = None, variables
    if is_linen_pair(model) and variables is None:
        model, variables = model
    _backends.check_name(implementation)
    if isinstance(model, nnx.Module) and variables is None:
        graph, state = nnx.split(_freeze_nnx(model, implementation))
        return nnx.merge(graph, copied(state))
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
        entries = dict(node)
        used = {key: entries.pop(key) for key in _used_up(mark) if key in entries}
        kernel = jax.eval_shape(functools.partial(_freeze_marked, mark, name), used)
        return type(node)(entries | {mark.weight: kernel})

    return jax.tree.map_with_path(frozen, tree, is_leaf=is_layer)


def _freeze_nnx(
    model: Model, implementation: Implementation | None, abstract: bool = False
) -> Model:
    frozen = nnx.clone(model)
    frozen.eval()  # first, or a quantizer's training noise would be frozen into the kernel
    layers = [(p, m) for p, m in nnx.iter_modules(frozen) if isinstance(m, _nnx.QuantizedLayer)]
    keys, firsts = [_nnx_freezing.tie_key(layer) for _, layer in layers], {}  # type: ignore[var-annotated]
    for (path, layer), key in zip(layers, keys, strict=True):
        if implementation:
            layer.implementation = implementation
        if layer.kernel_format is None:
            name = ".".join(map(str, path)) or type(layer).__name__
            with _naming(name):
                kernel = _nnx_freezing.freeze_layer(layer, abstract)
            if firsts.setdefault(key, layer) is not layer:
                _nnx_freezing.tie(layer, firsts[key])
            if not abstract:
                _warn_if_float(name, layer.kernel_quantizer, kernel)
                _warn_if_unstarted(name, _nnx.extras_of(layer, {}).get("input_step"))
    return frozen


def _freeze_linen(
    module: nn.Module, variables: Variables, implementation: Implementation | None
) -> Variables:
    entries = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    marks = _linen.marks(variables)
    latent = entries.get(("params", "kernel"))
    if isinstance(module, _linen.Dense | _linen.Conv) and not isinstance(
        latent, FrozenKernel | None
    ):
        # The module is a single layer, so its own settings replace the mark, which params that
        # were made by hand lack.
        shape = marks["params",].shape if ("params",) in marks else _unboxed(latent).shape
        marks["params",] = _linen.mark_of(module, Arrangement.plain(shape))
    for path, mark in marks.items():
        name = "/".join(path)
        used = {key: entries.pop((*path, key)) for key in _used_up(mark) if (*path, key) in entries}
        entries[*path, mark.weight] = kernel = _freeze_marked(mark, name, used)
        _warn_if_float(name, mark.quantizer, kernel)
        _warn_if_unstarted(name, entries.get((*path, "input_step")))
    kernels = {path: entry for path, entry in entries.items() if isinstance(entry, FrozenKernel)}
    if not kernels:
        raise ValueError(
            "variables holds no quantized layer. Use layers.linen.Dense and Conv, and keep the "
            f"{_linen.MARK!r} entry that init puts beside each kernel."
        )
    for path, frozen in kernels.items():
        entries[path] = frozen.replace(implementation=implementation or frozen.implementation)
    result = copied(traverse_util.unflatten_dict(entries))
    return FrozenDict(result) if isinstance(variables, FrozenDict) else result


def _used_up(mark: _linen.Mark) -> tuple[str, ...]:
    """The entries of a layer's params that its frozen kernel replaces."""
    return _linen.MARK, mark.weight, *_extras.OF_KERNEL


def _freeze_marked(mark: _linen.Mark, name: str, entries: dict[str, Any]) -> FrozenKernel:
    latent, arrangement = entries[mark.weight], mark.arrangement
    kernel = _unboxed(latent)
    if kernel.shape[-len(mark.shape) :] != mark.shape:
        raise ValueError(
            f"{name}/{mark.weight} must have shape {mark.shape}, or be a stack of such kernels "
            f"along leading axes, got {kernel.shape}."
        )
    extras = {key: _unboxed(entries[key]) for key in _extras.OF_KERNEL if key in entries}
    static = len(arrangement.product_shape), mark.settings, mark.input_codes
    with _naming(name):
        frozen = freeze_kernel(mark.quantizer, arrangement.apply(kernel), extras, *static)
    if not isinstance(latent, nn.Partitioned):
        return frozen
    if not arrangement.is_plain:
        latent = latent.replace(names=arrangement.names(latent.names, kernel.ndim))
    return PartitionedKernel.like(latent, frozen)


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


def _warn_if_unstarted(layer: str, step: Any) -> None:
    if step is not None and _scales.is_visible(step) and not jnp.all(step):
        warnings.warn(
            f"The Lsq on the input of {layer} has no step yet, so it has learned nothing, and each "
            "batch finds its own. Call bnnjax.calibrate before you train.",
            stacklevel=4,
        )


def copied(tree: Any) -> Any:
    """With buffers of its own, since training may go on to donate the original's."""
    return jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, tree)

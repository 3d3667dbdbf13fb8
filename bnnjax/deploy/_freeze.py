"""Swaps a model's latent weights for packed ones."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from bnnjax._core import _inputs, _scales
from bnnjax._dispatch import _backends
from bnnjax._dispatch._backends import Implementation
from bnnjax.deploy._copy import Copy, LinenPair, module_and_tree, with_own_buffers
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.layers import _linen, _quantizers
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._freezing import frozen_kernel
from bnnjax.layers._mark import MARK, Variables
from bnnjax.layers._packed_kernel import PackedKernel
from bnnjax.layers._prepared_kernel import PreparedKernel
from bnnjax.layers._product import why_not_packed
from bnnjax.quant import Lsq

Model = TypeVar("Model", bound=nnx.Module)
Linen = TypeVar("Linen", bound=nn.Module)

_traced_once = jax.jit(frozen_kernel, static_argnums=(0, 2))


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

    The copy computes what the original does in inference mode, and raises if it is differentiated.
    Each packed kernel is a `QuantizedArray`, which reads as the weights that it stands for.

    >>> from bnnjax.layers import Linear
    >>> kernel = freeze(Linear(512, 512, rngs=nnx.Rngs(0))).kernel
    >>> kernel.nbytes, abs(kernel[...]).max().item()
    (32768, 1.0)

    Args:
        model: An NNX module, a linen module, or `(module, variables)`.
        variables: For linen, all the module's variables. The result is then `(module, variables)`,
            and inference mode is still yours to pass to `apply`.
        implementation: The back end for every packed layer, as in `matmul`. None keeps each
            layer's own.

    Raises:
        ValueError: If a weight is not finite, or an `Lsq` has seen no data. It names the layer.
    """
    if isinstance(variables, str) and implementation is None:  # freeze(model, "xla")
        variables, implementation = None, variables
    module, tree = module_and_tree("freeze", model, variables)
    _backends.check_name(implementation)
    _require_finite(tree)
    copy = Copy(tree if module is None else _with_own_mark(module, tree))
    copy.set_inference_mode()  # first, or a quantizer's training noise would be frozen in
    if not (sites := copy.sites) and module is not None:
        raise ValueError(
            "variables holds no quantized layer. Use layers.linen.Dense and Conv, and keep the "
            f"{MARK!r} entry that init puts beside each kernel."
        )
    for site in sites if implementation else ():
        site.set_implementation(implementation)
        if isinstance(site.kernel, PreparedKernel) and implementation != "native":
            site.freeze(site.kernel.stored)
    freeze_sites(sites, _checked_kernel)
    frozen = with_own_buffers(copy.tree(), tree)
    return frozen if module is None else (module, frozen)


def freeze_sites(sites: list[Site], kernel_for: Callable[[Site], Any]) -> None:
    """Freezes each latent layer around `kernel_for(site)`. Tied kernels stay one."""
    ties = [(site, site.tie()) for site in sites if not site.is_frozen]
    firsts: dict[Any, Site] = {}
    for site, tie in ties:
        if first := firsts.get(tie):
            site.freeze(first.kernel, first)
        else:
            with _naming(site):
                firsts.setdefault(tie, site).freeze(kernel_for(site))


def abstract_kernel(site: Site) -> Any:
    """The shapes of a layer's frozen kernel. Nothing is computed."""
    quantizer = _quantizers.for_inference(_quantizers.uncalibrated(site.quantizer(KERNEL)))
    latent = jax.ShapeDtypeStruct(site.kernel.shape, site.kernel.dtype)
    if isinstance(quantizer, nnx.Module):
        graph, state = nnx.split(quantizer)
        return jax.eval_shape(
            lambda own, x: frozen_kernel(nnx.merge(graph, own), x, site.arrangement), state, latent
        )
    if _quantizers.is_custom(quantizer):
        return jax.eval_shape(lambda x: frozen_kernel(quantizer, x, site.arrangement), latent)
    return _traced_once.eval_shape(quantizer, latent, site.arrangement)


def _checked_kernel(site: Site) -> Any:
    quantizer = _quantizers.for_inference(site.quantizer(KERNEL))
    if _scales.is_visible(site.kernel):
        _quantizers.check_suits_kernel(quantizer, site.kernel)
    step: Any = inputs.step.get_value() if isinstance(inputs := site.quantizer(INPUT), Lsq) else 1
    if _scales.is_visible(step) and not np.all(step):
        raise ValueError(
            "the Lsq on its input has seen no data, and so has no step. Train the model, or call "
            "bnnjax.calibrate."
        )
    kernel = frozen_kernel(quantizer, site.kernel, site.arrangement)
    if quantizer is not None and not isinstance(kernel, PackedKernel):
        warnings.warn(
            f"The kernel of {site.name} holds its quantized values in float, and is no smaller or "
            f"faster for freezing: its {why_not_packed(quantizer)}. To pack it, use a "
            "quant.Quantizer whose encode gives a scale per output channel, or per block along "
            "axis -2.",
            stacklevel=4,
        )
    return kernel


def _with_own_mark(module: nn.Module, variables: Variables) -> Variables:
    """If the module is a single layer, its params need no mark, and may be made by hand."""
    params = variables["params"]
    if not isinstance(module, _linen.Dense | _linen.Conv) or "kernel" not in params:
        return variables
    if not isinstance(old := params.get(MARK), _linen.Mark):
        mark = module._mark(Arrangement.plain(nn.unbox(params["kernel"]).shape))
    elif old.is_frozen or old.is_converted:
        return variables
    else:
        mark = module._mark(old.arrangement).replace(state=old.state)
    return type(variables)({**variables, "params": {**params, MARK: mark}})  # type: ignore[call-arg]


def _require_finite(tree: Any) -> None:
    """A packed kernel would hide a diverged run. Other state may hold infinity, as a mask does."""
    is_nnx = isinstance(tree, nnx.Module)
    params, others = nnx.state(tree, nnx.Param, ...) if is_nnx else (tree["params"], tree)
    for weights, is_wrong in ((params, lambda x: ~np.isfinite(x)), (others, np.isnan)):
        for keys, leaf in jax.tree.leaves_with_path(nnx.as_pure(weights)):
            is_float = isinstance(leaf, jax.Array | np.ndarray) and _inputs.is_float(leaf)
            if is_float and _scales.is_visible(leaf) and is_wrong(np.asarray(leaf)).any():
                name = _inputs.shown(jax.tree_util.keystr(keys, simple=True, separator="."))
                raise ValueError(
                    f"Cannot freeze the model: {name} is not finite. If training diverged, go back "
                    "to an earlier checkpoint."
                )


@contextlib.contextmanager
def _naming(site: Site) -> Iterator[None]:
    """A quantizer's complaint, such as of a negative learned scale, does not say where it is."""
    try:
        yield
    except Exception as error:
        if type(error) not in (TypeError, ValueError):
            error.add_note(f"This happened while freezing the layer {site.name}.")
            raise
        raise type(error)(f"Cannot freeze the layer {site.name}: {error}") from error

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
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._models import Code, Pair, code_and_tree, model_of
from bnnjax.deploy._sites import INPUT, KERNEL, MarkedSite, Site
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
def freeze(  # type: ignore[overload-overlap]
    model: Model, *, implementation: Implementation | None = None
) -> Model: ...
@overload
def freeze(
    model: Linen, variables: Variables, implementation: Implementation | None = None
) -> tuple[Linen, Variables]: ...
@overload
def freeze(
    model: Pair | Callable[..., Any],
    variables: Any = None,
    implementation: Implementation | None = None,
) -> Pair: ...


def freeze(model: Any, variables: Any = None, implementation: Any = None) -> Any:
    """A copy of `model` in inference mode, with packed weights in place of the latent ones.

    The copy computes what the original does in inference mode. Gradients pass through its layers.
    Each packed kernel is a `QuantizedArray`, which reads as the weights that it stands for.

    >>> from bnnjax.layers import Linear
    >>> kernel = freeze(Linear(512, 512, rngs=nnx.Rngs(0))).kernel
    >>> kernel.nbytes, abs(kernel[...]).max().item()
    (32768, 1.0)

    Args:
        model: An NNX module, a linen module or a function; or one of the last two in a pair with
            its variables.
        variables: All a linen module's variables, or a function's params. The result is then a
            pair, and inference mode is still yours to pass in the call.
        implementation: The back end for every packed layer, as in `matmul`. None keeps each
            layer's own.

    Raises:
        ValueError: If a weight is not finite, or an `Lsq` has seen no data. It names the layer.
    """
    if isinstance(variables, str) and implementation is None:  # freeze(model, "xla")
        variables, implementation = None, variables
    code, tree = code_and_tree("freeze", model, variables)
    _backends.check_name(implementation)
    copy = frozen_copy(code, tree, implementation)
    if code is not None and not copy.sites:
        raise ValueError(
            "variables holds no quantized layer. Call convert, or use layers.linen.Dense and Conv "
            f"and keep the {MARK!r} entry that init puts beside each kernel."
        )
    return model_of(code, copy, tree)


def frozen_copy(code: Code, tree: Any, implementation: Implementation | None = None) -> Copy:
    _require_finite(tree["params"] if isinstance(code, nn.Module) else tree, tree)
    copy = Copy(_with_own_mark(code, tree))
    copy.set_inference_mode()  # first, or a quantizer's training noise would be frozen in
    sites = copy.sites
    if implementation:
        for site in sites:
            site.set_implementation(implementation)
            if isinstance(site.kernel, PreparedKernel) and implementation != "native":
                site.freeze(site.kernel.stored)
    freeze_sites(sites, _checked_kernel)
    return copy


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
    if isinstance(site, MarkedSite):
        site.require_scales("it")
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
            stacklevel=5,
        )
    return kernel


def _with_own_mark(module: Code, variables: Variables) -> Variables:
    """If the module is a single layer, its params need no mark, and may be made by hand."""
    if not isinstance(module, _linen.Dense | _linen.Conv) or "kernel" not in variables["params"]:
        return variables
    params = variables["params"]
    if not isinstance(old := params.get(MARK), _linen.Mark):
        mark = module._mark(Arrangement.plain(nn.unbox(params["kernel"]).shape))
    elif old.is_frozen or old.is_converted:
        return variables
    else:
        mark = module._mark(old.arrangement).replace(state=old.state)
    return type(variables)({**variables, "params": {**params, MARK: mark}})  # type: ignore[call-arg]


def _require_finite(params: Any, others: Any) -> None:
    """Packing would hide that training diverged. Other state, such as a mask, may be infinite."""
    if isinstance(params, nnx.Module):
        params, others = nnx.state(params, nnx.Param, ...)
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
    """Adds the layer's name to a quantizer's error, such as for a negative learned scale."""
    try:
        yield
    except Exception as error:
        if type(error) not in (TypeError, ValueError):
            error.add_note(f"This happened while freezing the layer {site.name}.")
            raise
        raise type(error)(f"Cannot freeze the layer {site.name}: {error}") from error

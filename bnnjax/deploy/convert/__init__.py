"""Turns a float Flax model into one whose layers are quantized."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx

from bnnjax.deploy._copy import Copy, module_and_tree, with_own_buffers
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert import _linen, _nnx
from bnnjax.deploy.convert._twins import naming
from bnnjax.layers import _quantizers
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.quant._learned import Learned


class _Default(enum.Enum):
    UNCHANGED = enum.auto()


def convert(
    model: Any,
    variables: Any = None,
    *,
    kernel_quantizer: AnyQuantizer | _Default = _Default.UNCHANGED,
    input_quantizer: AnyQuantizer | _Default = _Default.UNCHANGED,
    where: Callable[[Path, Any], bool] | None = None,
    example: Any = None,
) -> Any:
    """A trainable copy of `model` with the same weights, in which Flax's layers are ours.

    Those are the dense layers of any kind, the convolutions and the embeddings. Layers that are
    ours already get the quantizers that are named, so converting again gives mixed precision.

    >>> from bnnjax import freeze, quant
    >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> low = convert(model, kernel_quantizer=quant.Uniform(4))
    >>> freeze(low).layers[0].kernel.codes.nbytes
    2048

    Args:
        model: An NNX module, a linen module, or `(module, variables)`.
        variables: For a linen module, its variables. The result is then `(module, variables)`.
        kernel_quantizer: For the weights; by default `quant.Uniform(8)` for a layer of Flax's. Each
            layer gets its own copy of one that has state.
        input_quantizer: The same for the layers' inputs; by default None, which leaves the input of
            a layer of Flax's in float.
        where: Takes a layer's path, as a tuple, and the layer, and says whether to convert it. By
            default all are.
        example: For linen, an input of the module, or a tuple of its arguments. It is traced and
            not run. Without one, the layers are told from the names and shapes in the params,
            which is not enough for `nn.Einsum` or a `nn.DenseGeneral` over unusual axes.

    Raises:
        ValueError: If no layer is chosen, or one that has no quantized form, or a new quantizer for
            a kernel that is calibrated. It names the layer.
    """
    if callable(variables):  # convert(model, Uniform(4))
        variables, kernel_quantizer = None, variables
    given: Any = {INPUT: input_quantizer, KERNEL: kernel_quantizer}
    named = {side: own for side, own in given.items() if own is not _Default.UNCHANGED}
    for side, quantizer in named.items():
        _quantizers.check(side, quantizer)
    _quantizers.check_suits_kernel(named.get(KERNEL))
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a path and a layer, or None, got {where!r}.")
    module, tree = module_and_tree("convert", model, variables)

    if module is None:
        copy = Copy(tree)
        chosen = _chosen(_nnx.offered(copy), where)
        _nnx.swap_in_twins(copy, chosen)
    else:
        _linen.check_quantizers(named)
        found = _linen.offered(module, tree, example)
        paths = _chosen({path: each.layer for path, each in found.items()}, where)
        copy = Copy(_linen.with_marks(tree, {path: found[path] for path in paths}))
        chosen = {("params", *path) for path in paths}
    sites = [site for site in copy.sites if site.path in chosen]
    set_quantizers([(site, named) for site in sites])
    for site in sites:  # a new mark still lacks the state of any quantizer that was not named
        for side in (INPUT, KERNEL):
            site.set_chosen(side, site.chosen(side))
    low = with_own_buffers(copy.tree(), tree)
    return low if module is None else (_linen.converted(module, sites), low)


def _chosen(offered: dict[Path, Any], where: Callable[[Path, Any], bool] | None) -> set[Path]:
    if not offered:
        raise ValueError("model has no dense, convolution or embedding layer to convert.")
    if chosen := {path for path, layer in offered.items() if where is None or where(path, layer)}:
        return chosen
    more = f", and {len(offered) - 3} more" if len(offered) > 3 else ""
    paths = ", ".join(f"{path!r:.120}" for path in list(offered)[:3])
    raise ValueError(f"where chose no layer. It was given the paths {paths}{more}.")


def set_quantizers(wanted: Iterable[tuple[Site, dict[str, Any]]]) -> None:
    """Gives each layer its own copy of the named quantizers. Tied kernels share one."""
    of_kernels: dict[Any, AnyQuantizer] = {}
    for site, named in wanted:
        with naming(site.layer_path):
            if site.is_frozen:
                raise ValueError("it is frozen, and no longer has its float weights.")
            if INPUT in named:
                site.set_quantizer(INPUT, _own_copy(named[INPUT], site, None, site.features))
            if site.chosen(KERNEL):
                if named.get(KERNEL, own := site.quantizer(KERNEL)) != own:
                    raise ValueError(
                        f"it is calibrated, which has moved its weights to suit {own!r}. Convert "
                        "the float model to all its precisions first, and calibrate last."
                    )
            elif KERNEL in named:
                tie = id(site.holder), site.arrangement, id(named[KERNEL])
                columns = site.arrangement.arranged[-1]
                own = of_kernels.get(tie) or _own_copy(named[KERNEL], site, site.kernel, columns)
                site.set_quantizer(KERNEL, own)
                of_kernels[tie] = site.quantizer(KERNEL)


def _own_copy(quantizer: AnyQuantizer, site: Site, operand: Any, features: int) -> AnyQuantizer:
    if isinstance(quantizer, Learned):
        operand = None if isinstance(operand, jax.ShapeDtypeStruct) else operand
        first = quantizer._stacked(operand, features, site.stack)
        return quantizer._with({quantizer._parameter: first})
    if isinstance(quantizer, nnx.Module):
        return with_own_buffers(quantizer, quantizer)
    return _quantizers.uncalibrated(quantizer)

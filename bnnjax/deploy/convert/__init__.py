"""Turns a float model into one whose products are quantized."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from bnnjax._core import _inputs
from bnnjax._core._code import Code
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._models import code_and_tree, is_pair, model_of, with_own_buffers
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert import _defaults, _found, _linen, _linen_module, _nnx
from bnnjax.deploy.convert._defaults import naming
from bnnjax.layers import _quantizers
from bnnjax.layers._mark import Mark
from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.quant import Uniform
from bnnjax.quant._learned import Learned


class _Default(enum.Enum):
    UNCHANGED = enum.auto()


def convert(
    model: Any,
    variables: Any = None,
    *,
    bits: int | None = None,
    kernel_quantizer: AnyQuantizer | _Default = _Default.UNCHANGED,
    input_quantizer: AnyQuantizer | _Default = _Default.UNCHANGED,
    where: Callable[[Path, Any], bool] | None = None,
    example: Any = None,
) -> Any:
    """A trainable copy of `model` with the same weights, whose products run on our kernels.

    In an NNX model, our layers replace Flax's dense layers, convolutions and embeddings. In any
    other, each weight is converted that reaches a matrix product, a convolution or a lookup of
    rows. What is converted already gets the quantizers that are named, for mixed precision.

    >>> from bnnjax import freeze
    >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> low = convert(model, bits=4)
    >>> freeze(low).layers[0].kernel.codes.nbytes
    2048

    Args:
        model: An NNX module, a linen module, or a function `apply(params, *args)`; or one of the
            last two in a pair with its variables.
        variables: A linen module's variables, or a function's params. The result is then a pair.
        bits: For the weights, 1 to 8. Both quantizers are then chosen to suit each layer, with
            8-bit inputs, unless they are named.
        kernel_quantizer: For the weights; by default `quant.Uniform(8)` for a layer of Flax's. Each
            layer gets its own copy of one that has state.
        input_quantizer: The same for the layers' inputs; by default None, which leaves the input of
            a layer of Flax's in float.
        where: Takes a layer's path, as a tuple, and the layer, and says whether to convert it. For
            a function it takes each weight's path and that weight. By default all are.
        example: An input of a function or a linen module, or a tuple of its arguments. It is traced
            and not run. For linen, an input is made up if there is none.

    Raises:
        ValueError: If no layer is chosen, or one that has no quantized form, or a new quantizer for
            a kernel that is calibrated. It names the layer.
    """
    if callable(variables) and (is_pair(model) or isinstance(model, nnx.Module)):
        variables, kernel_quantizer = None, variables  # convert(model, Uniform(4))
    given: Any = {INPUT: input_quantizer, KERNEL: kernel_quantizer}
    named = {side: own for side, own in given.items() if own is not _Default.UNCHANGED}
    for side, quantizer in named.items():
        _quantizers.check(side, quantizer)
    _quantizers.check_suits_kernel(named.get(KERNEL))
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a path and a layer, or None, got {where!r}.")
    bits = None if bits is None else Code(bits, "signed").bits
    code, tree = code_and_tree("convert", model, variables)

    if code is None:
        copy = Copy(tree)
        chosen = _chosen(_nnx.offered(copy), where)
        _nnx.swap_in_twins(copy, chosen)
    elif isinstance(code, nn.Module):
        marks = _marks(_linen.offered(code, tree, _arguments(example)), named, where)
        copy, chosen = Copy(_linen.with_marks(tree, marks)), {("params", *path) for path in marks}
    else:
        marks = _marks(_found.in_function(code.apply, tree, _arguments(example)), named, where)
        copy, chosen = Copy(_found.with_boxes(tree, marks)), set(marks)
    sites = [site for site in copy.sites if site.path in chosen]
    set_quantizers(
        (site, (_defaults.for_bits(bits, site) if bits else {}) | named) for site in sites
    )
    for site in copy.marked_sites:
        if site.path in chosen:
            site.start_state()
    return model_of(
        _linen_module.converted(code, copy) if isinstance(code, nn.Module) else code, copy, tree
    )


def _arguments(example: Any) -> tuple[Any, ...] | None:
    def tidy(x: Any) -> Any:
        is_array = isinstance(x, list) and all(map(np.isscalar, jax.tree.leaves(x)))
        return _inputs.as_array(x, "example") if is_array else x

    arguments = example if type(example) is tuple else [example]
    return None if example is None else tuple(map(tidy, arguments))


def _marks(found: dict[Path, _found.Found], named: dict[str, Any], where: Any) -> dict[Path, Mark]:
    for side, quantizer in named.items():
        if isinstance(quantizer, nn.Module | nnx.Module) and not isinstance(quantizer, Learned):
            raise TypeError(
                f"Outside NNX, {side} must have no state, or be quant.Lsq or quant.RSign, got "
                f"{type(quantizer).__name__}. Build the model from our layers to use that."
            )
    marks, chosen = {}, _chosen({path: each.shown for path, each in found.items()}, where)
    for path, (_, mark) in found.items():
        if path in chosen and isinstance(mark, Mark):
            marks[path] = mark.replace(is_converted=True)
        elif path in chosen:
            with naming(path):
                raise ValueError(mark)
    return marks


def _chosen(offered: dict[Path, Any], where: Callable[[Path, Any], bool] | None) -> set[Path]:
    if not offered:
        raise ValueError(
            "model has no dense, convolution or embedding layer to convert. A function's weights "
            "must be in its params."
        )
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
                site.set_quantizer(INPUT, _own_copy(site, INPUT, named[INPUT]))
            if site.chosen(KERNEL):
                if named.get(KERNEL, own := site.quantizer(KERNEL)) != own:
                    raise ValueError(
                        f"it is calibrated, which has moved its weights to suit {own!r}. Convert "
                        "the float model to all its precisions first, and calibrate last."
                    )
            elif KERNEL in named:
                identity = (repr if type(named[KERNEL]) is Uniform else id)(named[KERNEL])
                tie = id(site.holder), site.arrangement, identity
                own = of_kernels.get(tie) or _own_copy(site, KERNEL, named[KERNEL])
                site.set_quantizer(KERNEL, own)
                of_kernels[tie] = site.quantizer(KERNEL)


def _own_copy(site: Site, side: str, quantizer: AnyQuantizer) -> AnyQuantizer:
    is_users = isinstance(quantizer, nnx.Module) and not isinstance(quantizer, Learned)
    return with_own_buffers(quantizer, quantizer) if is_users else site.own_copy(side, quantizer)

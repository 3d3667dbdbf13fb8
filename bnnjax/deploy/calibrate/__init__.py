"""Chooses a quantized model's scales and rounding from a few batches of data.

_sites       reads and writes the layers of an NNX or a linen model
_statistics  what is gathered of each layer's inputs
_grids       the scales and offsets that fit
_rounding    the codes on those grids
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import Progress

from bnnjax.deploy._freeze import is_linen_pair
from bnnjax.deploy.calibrate import _grids, _rounding, _sites
from bnnjax.deploy.calibrate._sites import Site
from bnnjax.deploy.calibrate._statistics import Gatherer, Statistics
from bnnjax.layers import _extras
from bnnjax.quant import Lsq, Uniform
from bnnjax.quant._learned import first_step


def calibrate(
    model: Any, variables: Any = None, batches: Any = None, *, progress: bool = True, **kwargs: Any
) -> Any:
    """A trainable copy of a converted model, whose quantizers are fitted to some data.

    Call it as `calibrate(model, batches)`, or for linen `calibrate(module, variables, batches)`.

    - A `Uniform` kernel gets the scales, offsets and rounding that change its layer's output least.
    - A `Uniform` input without blocks gets one fixed range, in place of one for each row.
    - An `Lsq` input gets its first step.

    The float model runs in inference mode. Layers are worked through as many at a time as fit in
    512 MB, so a large model runs over the batches several times.

    >>> from flax import nnx
    >>> from bnnjax import convert
    >>> low = convert(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), kernel_quantizer=Uniform(4))
    >>> calibrate(low, [np.eye(8)], progress=False).kernel_grid_scale.shape
    (1, 2)

    Args:
        model: What `convert` returned, or any model with our layers that is not frozen.
        variables: For a linen module, its variables. The result is then `(module, variables)`.
        batches: An iterable of batches, each of which is the model's argument. A few thousand
            tokens, or a few dozen images, are enough.
        progress: Whether to show a bar on standard error.
        kwargs: The model's other arguments, such as `train=False`.
    """
    if batches is None:
        variables, batches = None, variables
    if is_linen_pair(model) and variables is None:
        model, variables = model
    batches, copy = _checked(batches), _sites.copy_of(model, variables)
    pending = [site for site in copy.sites if site.has_work]
    if not pending:
        raise ValueError(
            "model has no layer to calibrate. Pass what convert returned, with quant.Uniform on "
            "either side or quant.Lsq on the inputs, and freeze it afterwards."
        )

    gatherer = Gatherer(pending)
    run = copy.observed(gatherer.probes, kwargs)
    with Progress(console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("Calibrating", total=sum(site.size for site in pending))
        while gathered := gatherer.next_pass(run, batches):
            while gathered:  # each site's statistics are dropped as soon as they are used
                site, statistics = gathered.pop()
                _fit(site, statistics)
                pending.remove(site)
                bar.advance(task, site.size)
    if pending:
        names = ", ".join(site.name for site in pending[:5])
        warnings.warn(f"The batches never reached {names}, which stay as they were.", stacklevel=2)
    return copy.result()


def _checked(batches: Any) -> list[Any]:
    if (
        hasattr(batches, "shape")
        or isinstance(batches, Mapping)
        or not isinstance(batches, Iterable)
    ):
        raise TypeError(
            f"batches must be an iterable of the model's inputs, got {type(batches).__name__}. "
            "For one batch, pass [batch]."
        )
    batches = [np.asarray(x) if _is_list_of_numbers(x) else x for x in batches]
    arrays = [[jnp.asarray(x) for x in jax.tree.leaves(batch)] for batch in batches]
    for index, own in enumerate(arrays):
        if not all(jnp.isfinite(x).all() for x in own if jnp.issubdtype(x.dtype, jnp.inexact)):
            raise ValueError(f"Batch {index} holds NaN or infinity. Calibrate on finite data.")
    filled = [batch for batch, own in zip(batches, arrays, strict=True) if any(x.size for x in own)]
    if not filled:
        raise ValueError(f"batches must hold some data, got {len(batches)} empty batches.")
    return filled


def _is_list_of_numbers(batch: Any) -> bool:
    return isinstance(batch, list) and all(map(np.isscalar, jax.tree.leaves(batch)))


def _fit(site: Site, statistics: list[list[Statistics]]) -> None:
    """`statistics` has, for each layer that uses the kernel, an entry for each one of its stack."""

    def stacked(values: Iterable[Any]) -> np.ndarray:
        array = np.stack(list(values))
        return array.reshape((*site.stack, *array.shape[1:]))

    for layer, own in zip(site.layers, statistics, strict=True):
        # An embedding that is only looked up has no input, and one of zeros has no range.
        if not all(each.mean_magnitude() for each in own):
            continue
        if isinstance(quantizer := layer.input_quantizer, Lsq):
            steps = (first_step(each.mean_magnitude(), quantizer._code) for each in own)
            layer.set("input_step", stacked(steps).astype(np.float32))
        elif isinstance(quantizer, Uniform) and not quantizer.block_size:
            is_unsigned = all(each.distribution()[0].min(initial=0) >= 0 for each in own)
            names = _extras.INPUT_RANGE[2:] if is_unsigned else _extras.INPUT_RANGE[:2]
            quantizer = Uniform(quantizer.bits, calibration="minmax") if is_unsigned else quantizer
            ranges = (_grids.of_inputs(quantizer, *each.distribution()) for each in own)
            chosen = dict(zip(names, map(stacked, zip(*ranges, strict=True)), strict=False))
            for name in _extras.INPUT_RANGE:
                layer.set(name, chosen.get(name))

    if isinstance(quantizer := site.kernel_quantizer, Uniform):
        kernels = site.kernel().reshape(-1, *site.arrangement.product_shape)
        fitted = (
            _rounding.fit(quantizer, kernel, [own[index] for own in statistics])
            for index, kernel in enumerate(kernels)
        )
        kernel, *grid = (stacked(parts) for parts in zip(*fitted, strict=True))
        site.set_kernel(kernel, dict(zip(_extras.KERNEL_GRID, grid, strict=False)))

"""Chooses a quantized model's scales and rounding from a few batches of data.

_batches     the data
_kernels     the kernels to calibrate, with their layers
_statistics  what is gathered of each layer's inputs
_ranges      the fixed ranges of inputs
_grids       the scales and offsets of kernels
_rounding    the codes on those grids
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from rich.console import Console
from rich.progress import Progress

from bnnjax.deploy._copy import Copy, module_and_tree, with_own_buffers
from bnnjax.deploy._sites import INPUT, Site
from bnnjax.deploy.calibrate import _batches, _ranges, _rounding
from bnnjax.deploy.calibrate._batches import Batch
from bnnjax.deploy.calibrate._kernels import Kernel, kernels_in
from bnnjax.deploy.calibrate._statistics import Gatherer, NotFinite, Statistics
from bnnjax.deploy.convert._linen_calls import intercepting
from bnnjax.quant import Lsq, Uniform


def calibrate(
    model: Any, variables: Any = None, batches: Any = None, *, progress: bool = True, **kwargs: Any
) -> Any:
    """A trainable copy of a converted model, whose quantizers are fitted to some data.

    Call it as `calibrate(model, batches)`, or for linen `calibrate(module, variables, batches)`.

    - A `Uniform` kernel gets the scales, offsets and rounding that change its layer's output least.
    - A `Uniform` input without blocks gets one fixed range, if that is about as good as one for
      each row, and not much worse for any.
    - An `Lsq` input gets its first step.

    The float model runs in inference mode. Layers are worked through as many at a time as fit in
    512 MB, so a large model runs over the batches several times.

    >>> from flax import nnx
    >>> from bnnjax import convert
    >>> low = convert(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), kernel_quantizer=Uniform(4))
    >>> calibrate(low, [np.eye(8)], progress=False).kernel_quantizer.scale.shape
    (1, 2)

    Args:
        model: What `convert` returned, or any model with our layers that is not frozen.
        variables: For a linen module, its variables. The result is then `(module, variables)`.
        batches: An iterable of batches, each the model's argument or a tuple of its arguments. A
            few thousand tokens, or a few dozen images, are enough.
        progress: Whether to show a bar on standard error.
        kwargs: The model's other arguments, such as `train=False`.
    """
    if batches is None:
        variables, batches = None, variables
    module, tree = module_and_tree("calibrate", model, variables)
    batches, copy = _batches.checked(batches), Copy(tree)
    if not (pending := kernels_in(copy)):
        raise ValueError(
            "model has no layer to calibrate. Pass what convert returned, with quant.Uniform on "
            "either side or quant.Lsq on the inputs, and freeze it afterwards."
        )

    gatherer, windows = Gatherer(pending), _batches.with_few_shapes(batches)
    run = _observed(module, tree, gatherer, kwargs)
    with Progress(console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("Calibrating", total=sum(kernel.size for kernel in pending))
        while True:
            try:
                gathered = gatherer.next_pass(run, windows)
            except NotFinite:  # a window may be all padding, though no batch is
                gathered = gatherer.next_pass(run, windows := batches)
            if not gathered:
                break
            while gathered:  # each kernel's statistics are dropped as soon as they are used
                kernel, statistics = gathered.pop()
                _fit(kernel, statistics)
                pending.remove(kernel)
                bar.advance(task, kernel.size)
    for table in [kernel for kernel in pending if kernel.sites[0].weight == "embedding"]:
        _fit_kernel(table, [])  # it is only looked up, and so has no inputs
        pending.remove(table)
    if pending:
        names = ", ".join(kernel.sites[0].name for kernel in pending[:5])
        warnings.warn(f"The batches never reached {names}, which stay as they were.", stacklevel=2)
    fitted = with_own_buffers(copy.tree(), tree)
    return fitted if module is None else (intercepting(module, {}), fitted)


def _observed(
    module: nn.Module | None, tree: Any, gatherer: Gatherer, kwargs: dict[str, Any]
) -> Callable[[Batch], Any]:
    """Runs the model on a batch, with the gatherer's layers in float and reporting to it."""
    copy = Copy(tree)
    copy.set_inference_mode()
    for site in copy.sites:
        if site.path in gatherer.numbers:
            site.observe(gatherer.record, jnp.asarray(gatherer.numbers[site.path]))
    if module is None:
        graph, state = nnx.split(copy.tree())

        def apply(state: Any, *args: Any, **kwargs: Any) -> Any:
            return nnx.merge(graph, state, copy=True)(*args, **kwargs)
    else:
        state = copy.tree(state_in_marks=True)
        apply = functools.partial(module.apply, mutable=nn.DenyList("params"))

    @functools.partial(jax.jit, static_argnums=0)
    def run(static: Any, state: Any, arrays: list[Any]) -> Any:
        structure, flags = static
        leaves = (flag if x is None else x for x, flag in zip(arrays, flags, strict=True))
        return apply(state, *jax.tree.unflatten(structure, leaves), **kwargs)

    def call(batch: Batch) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        flags = tuple(leaf if isinstance(leaf, bool | str) else None for leaf in leaves)
        arrays = [None if isinstance(leaf, bool | str) else leaf for leaf in leaves]
        return run((structure, flags), state, arrays)

    return call


def _fit(kernel: Kernel, statistics: list[list[Statistics]]) -> None:
    """`statistics` has, for each layer that uses the kernel, an entry for each of its products."""
    for site, own in zip(kernel.sites, statistics, strict=True):
        _fit_inputs(site, kernel.stack, own)
    _fit_kernel(kernel, statistics)


def _fit_inputs(site: Site, stack: tuple[int, ...], statistics: list[Statistics]) -> None:
    if isinstance(quantizer := site.quantizer(INPUT), Lsq):
        means = np.reshape([x.total_magnitude / max(x.count, 1) for x in statistics], stack)
        # The products of one layer share its step.
        mean = means.mean(tuple(range(quantizer.step.ndim, len(stack))))
        if mean.all():
            site.set_state(INPUT, {"step": jnp.float32(quantizer._first_step(mean))})
    elif isinstance(quantizer, Uniform) and not quantizer.block_size:
        ranges = _ranges.fixed_ranges(quantizer._with({}), [x.rows for x in statistics])
        site.set_chosen(INPUT, {name: jnp.reshape(x, (*stack, 1, 1)) for name, x in ranges.items()})


def _fit_kernel(kernel: Kernel, statistics: list[list[Statistics]]) -> None:
    def stacked(values: Iterable[Any]) -> np.ndarray:
        array = np.stack(list(values))
        return array.reshape((*kernel.stack, *array.shape[1:]))

    if isinstance(quantizer := kernel.quantizer, Uniform):
        fitted = (
            _rounding.fit(quantizer, product, [own[index] for own in statistics])
            for index, product in enumerate(kernel.products())
        )
        latent, *grid = (stacked(parts) for parts in zip(*fitted, strict=True))
        kernel.set(latent, dict(zip(("scale", "offset"), grid, strict=False)))

"""Chooses a quantized model's scales and rounding from a few batches of data.

_batches     the data
_kernels     the kernels to calibrate, with their layers
_statistics  what is gathered of each layer's inputs
_ranges      the fixed ranges of inputs
_grids       the scales and offsets of kernels
_rounding    the codes on those grids
_errors      each layer's error from quantization
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from rich.console import Console
from rich.progress import Progress

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._models import Code, as_function, code_and_tree, model_of
from bnnjax.deploy._sites import INPUT, Site
from bnnjax.deploy.calibrate import _batches, _errors, _ranges, _rounding
from bnnjax.deploy.calibrate._batches import Batch
from bnnjax.deploy.calibrate._kernels import Kernel, kernels_in
from bnnjax.deploy.calibrate._statistics import Gatherer, NotFinite, Statistics
from bnnjax.deploy.convert._linen_module import converted
from bnnjax.quant import Lsq, Uniform
from bnnjax.quant._uniform import IN_BLOCKS


def calibrate(
    model: Any, variables: Any = None, batches: Any = None, *, progress: bool = True, **kwargs: Any
) -> Any:
    """A trainable copy of a converted model, whose quantizers are fitted to some data.

    Call it as `calibrate(model, batches)`, or as `calibrate(apply, params, batches)` for a
    linen module or a function.

    - A `Uniform` kernel gets the scales, offsets and rounding that change its layer's output least.
    - A `Uniform` input without blocks gets one fixed range, if that is about as good as one for
      each row, and not much worse for any. Where outliers make even one for each row too coarse,
      it gets blocks.
    - An `Lsq` input gets its first step.

    `summary` then shows each layer's error, and so where more bits would help.

    The float model runs in inference mode. Layers are worked through as many at a time as fit in
    512 MB, so a large model runs over the batches several times.

    >>> from flax import nnx
    >>> from bnnjax import convert
    >>> low = convert(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), kernel_quantizer=Uniform(4))
    >>> calibrate(low, [np.eye(8)], progress=False).kernel_quantizer.scale.shape
    (1, 2)

    Args:
        model: What `convert` returned, or any model with our layers that is not frozen.
        variables: A linen module's variables, or a function's params. The result is then a pair.
        batches: An iterable of batches, each the model's argument or a tuple of its arguments. A
            few thousand tokens, or a few dozen images, are enough.
        progress: Whether to show a bar on standard error.
        kwargs: The model's other arguments, such as `train=False`.
    """
    if batches is None:
        variables, batches = None, variables
    code, tree = code_and_tree("calibrate", model, variables)
    batches, copy = _batches.checked(batches), Copy(tree)
    if not (pending := kernels_in(copy)):
        raise ValueError(
            "model has no layer to calibrate. Pass what convert returned, with quant.Uniform on "
            "either side or quant.Lsq on the inputs, and freeze it afterwards."
        )

    gatherer, windows = Gatherer(pending), _batches.with_few_shapes(batches)
    run = _observed(code, tree, gatherer, kwargs)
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
    return model_of(converted(code, copy) if isinstance(code, nn.Module) else code, copy, tree)


def _observed(
    code: Code, tree: Any, gatherer: Gatherer, kwargs: dict[str, Any]
) -> Callable[[Batch], Any]:
    """Runs the model on a batch, with the gatherer's layers in float and reporting to it."""
    copy = Copy(tree)
    copy.set_inference_mode()
    for site in copy.sites:
        if site.path in gatherer.numbers:
            site.observe(gatherer.record, jnp.asarray(gatherer.numbers[site.path]))
    apply, state = as_function(code, copy.tree(state_in_marks=True), mutable=nn.DenyList("params"))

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
        _fit_inputs(site, kernel, own)
    _fit_kernel(kernel, statistics)


def _fit_inputs(site: Site, kernel: Kernel, statistics: list[Statistics]) -> None:
    stack = kernel.stack
    if isinstance(quantizer := site.quantizer(INPUT), Lsq):
        means = np.reshape([x.total_magnitude / max(x.count, 1) for x in statistics], stack)
        # The products of one layer share its step.
        mean = means.mean(tuple(range(quantizer.step.ndim, len(stack))))
        if mean.all():
            site.set_state(INPUT, {"step": jnp.float32(quantizer._first_step(mean))})
    elif isinstance(quantizer, Uniform) and not quantizer.block_size:
        quantizer, pairs = quantizer._with({}), zip(kernel.products(), statistics, strict=True)
        if any(_errors.needs_blocks(quantizer, *pair) for pair in pairs):
            ranges = {IN_BLOCKS: np.ones(stack, np.float32)}
        else:
            ranges = _ranges.fixed_ranges(quantizer, [x.rows for x in statistics])
        site.set_chosen(INPUT, {name: jnp.reshape(x, (*stack, 1, 1)) for name, x in ranges.items()})


def _fit_kernel(kernel: Kernel, statistics: list[list[Statistics]]) -> None:
    def stacked(values: Iterable[Any]) -> np.ndarray:
        array = np.stack(list(values))
        return array.reshape((*kernel.stack, *array.shape[1:]))

    def fit(index: int, product: np.ndarray) -> list[np.ndarray]:
        inputs = [own[index] for own in statistics]
        pairs = zip(kernel.sites, inputs, strict=False)
        rows = [each for site, own in pairs for each in _errors.sampled_rows(site, index, own)]
        return _rounding.fit(kernel.quantizer, product, inputs, rows)

    if isinstance(kernel.quantizer, Uniform):
        fitted = itertools.starmap(fit, enumerate(kernel.products()))
        latent, *state = (stacked(parts) for parts in zip(*fitted, strict=True))
        kernel.set(latent, dict(zip(("error", "scale", "offset"), state, strict=False)))

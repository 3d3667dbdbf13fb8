"""Optax transformations for quantized kernels.

Each acts on every parameter that it is given. Aim it with the mask from `quantized_kernels`:

>>> from bnnjax.layers import Linear
>>> mask = quantized_kernels(Linear(4, 2, rngs=nnx.Rngs(0)))
>>> with_bop = optax.partition({True: bop(), False: optax.adam(1e-2)}, mask)
>>> with_clipping = optax.chain(optax.adam(1e-2), optax.masked(clip_latent_weights(), mask))
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from bnnjax import quant
from bnnjax._core import _inputs
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import KERNEL, Site
from bnnjax.deploy._walk import path_of
from bnnjax.layers import _quantizers
from bnnjax.quant._protocol import Role

__all__ = ["bop", "clip_latent_weights", "quantized_kernels"]

# These quantizers' levels follow the weights, so clipping would only change the layer's results.
_UNBOUNDED = (quant.Uniform, quant.Lsq, quant.AbsmeanTernary, quant.AbsmaxInt8, quant.DoReFa)


class _BopState(NamedTuple):
    momentum: optax.Updates


def bop(
    threshold: jax.typing.ArrayLike = 1e-8, gamma: jax.typing.ArrayLike = 1e-4
) -> optax.GradientTransformation:
    """The binary optimizer of Helwegen et al. (2019), which keeps weights at -1 and +1.

    `m += gamma * (gradient - m)`, and a weight flips when `weight * m > threshold`. As in Larq, it
    becomes +1 on exact equality, or if it was 0. For schedules, use `optax.inject_hyperparams`.

    Args:
        threshold: How strong the average gradient must be to flip a weight.
        gamma: The rate of that average, from 0 to 1.
    """
    _check_range(threshold, "threshold")
    _check_range(gamma, "gamma", highest=1)

    def init(params: optax.Params) -> _BopState:
        # In a narrower dtype, steps as small as gamma would be rounded away.
        return _BopState(jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), params))

    def average(m: jax.Array, gradient: jax.Array) -> jax.Array:
        return m + gamma * (gradient.astype(m.dtype) - m)

    def step(m: jax.Array, w: jax.Array) -> jax.Array:
        push = w.astype(m.dtype) * m
        negative = ((w > 0) & (push > threshold)) | ((w < 0) & (push < threshold))
        return jnp.where(negative, -1 - w, 1 - w)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, _BopState]:
        momentum = jax.tree.map(average, state.momentum, updates)
        return jax.tree.map(step, momentum, _required(params, "bop")), _BopState(momentum)

    return optax.GradientTransformation(init, update)


def clip_latent_weights(clip_value: jax.typing.ArrayLike = 1.0) -> optax.GradientTransformation:
    """Shortens updates so that weights stay within `[-clip_value, clip_value]`. Chain it last.

    Beyond its own `clip_value`, `SteSign` passes no gradient, and a weight would be stuck there.
    """
    _check_range(clip_value, "clip_value")

    def shorten(update: jax.Array, w: jax.Array) -> jax.Array:
        w = w.astype(update.dtype)
        return jnp.clip(update, -w - clip_value, -w + clip_value)

    return optax.stateless(
        lambda updates, params: jax.tree.map(
            shorten, updates, _required(params, "clip_latent_weights")
        )
    )


def quantized_kernels(
    model: nnx.Module | Mapping[str, Any],
    wrt: nnx.filterlib.Filter = nnx.Param,
    *,
    which: Literal["bounded", "quantized", "all"] = "bounded",
) -> Any:
    """A mask for Optax: True for the chosen kernels of our layers, False for other parameters.

    Args:
        model: An NNX module, or a linen module's params as `init` made them.
        wrt: For NNX, what the optimizer updates, as in `nnx.Optimizer`.
        which: `"bounded"` is for clipping and for Bop: the kernels whose quantizer takes signs, or
            passes no gradient to a large weight. That leaves out `Uniform` and the others whose
            scale follows the weights. `"quantized"` is every kernel that has a quantizer. `"all"`
            adds those that are still in float, as in the first stage of training.

    Raises:
        ValueError: If the model has no quantized kernel, or for `"all"` none of our layers.
    """
    which = _inputs.one_of(which, "which", ("bounded", "quantized", "all"))  # type: ignore[assignment]
    if isinstance(model, nnx.State) or not isinstance(model, nnx.Module | Mapping):
        raise TypeError(
            f"model must be an NNX module or a linen module's params, got {type(model).__name__}."
        )
    copy = Copy(model)
    sites = [site for site in copy.sites if not site.is_frozen]
    sites = [site for site in sites if which == "all" or site.quantizer(KERNEL) is not None]
    paths = {(*site.path, site.weight) for site in sites if which != "bounded" or _is_bounded(site)}
    if which == "all" and isinstance(model, Mapping):  # a linen layer in float leaves no mark
        paths = {path for path in copy.arrays() if path[-1] in ("kernel", "embedding")}
    if not (sites or paths):
        advice = "" if which == "all" else " For kernels that are still in float, pass which='all'."
        raise ValueError(f"model has no such kernel, so the mask would select nothing.{advice}")

    if isinstance(model, Mapping):
        is_box = lambda node: isinstance(node, nn.Partitioned)  # noqa: E731
        return jax.tree.map_with_path(
            lambda keys, x: jax.tree.map(lambda _: path_of(keys) in paths, x), model, is_leaf=is_box
        )
    holders = {id(site.holder) for site in sites if (*site.path, site.weight) in paths}
    paths = {path for path, node in nnx.iter_graph(copy.tree()) if id(node) in holders}
    return nnx.map_state(lambda path, _: path in paths, nnx.state(model, wrt))


def _is_bounded(site: Site) -> bool:
    quantizer = site.quantizer(KERNEL)
    if not _quantizers.is_custom(quantizer):
        return not isinstance(quantizer, _UNBOUNDED)
    if isinstance(quantizer, nn.Module):  # it can be called only inside its model
        return True
    # Try a user's quantizer on large weights: is the slope gone, or are there only signs?
    role = Role(-2, len(shape := site.arrangement.product_shape))
    signs = np.resize(np.float32([1, -1, -1]), shape)
    large = jnp.asarray(signs * np.linspace(10, 100, signs.size, dtype=np.float32).reshape(shape))

    def rounded(kernel: jax.Array) -> jax.Array:
        own = nnx.clone(quantizer) if isinstance(quantizer, nnx.Module) else quantizer
        return _quantizers.values(own, kernel, role)

    values, slope = jax.jvp(rounded, [large], [jnp.ones_like(large)])
    magnitudes = abs(values).reshape(-1, shape[-1])
    return not slope.any() or bool(np.allclose(magnitudes, magnitudes[:1]))


def _required(params: Any, name: str) -> Any:
    if params is None:
        raise ValueError(f"{name} needs the weights: call update(gradients, state, params).")
    return params


def _check_range(value: Any, name: str, highest: float = float("inf")) -> None:
    if callable(value):
        raise TypeError(f"{name} must be a number; for a schedule, use optax.inject_hyperparams.")
    array = _inputs.as_array(value, name)
    if array.ndim or not (_inputs.is_traced(array) or 0 <= float(array) <= highest):
        raise ValueError(f"{name} must be one number from 0 to {highest:g}, got {value!r}.")

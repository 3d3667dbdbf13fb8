"""Optax transformations for quantized kernels.

Each acts on every parameter that it is given. Aim it with the mask from `quantized_kernels`:

>>> from bnnjax.layers import Linear
>>> mask = quantized_kernels(Linear(4, 2, rngs=nnx.Rngs(0)))
>>> with_bop = optax.partition({True: bop(), False: optax.adam(1e-2)}, mask)
>>> with_clipping = optax.chain(optax.adam(1e-2), optax.masked(clip_latent_weights(), mask))
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from bnnjax._core import _inputs
from bnnjax.layers import _linen, _nnx

__all__ = ["bop", "clip_latent_weights", "quantized_kernels"]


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
    model: nnx.Module | Mapping[str, Any], wrt: nnx.filterlib.Filter = nnx.Param
) -> Any:
    """A mask for Optax: True for each kernel that has a quantizer, False for other parameters.

    Args:
        model: An NNX module, or a linen module's params as `init` made them.
        wrt: For NNX, what the optimizer updates, as in `nnx.Optimizer`.
    """
    if isinstance(model, nnx.Module):
        kernels = {
            id(vars(layer)[layer._weight])
            for _, layer in nnx.iter_modules(model)
            if isinstance(layer, _nnx.QuantizedLayer) and layer.kernel_quantizer is not None
        }
        paths = {path for path, node in nnx.iter_graph(model) if id(node) in kernels}
        return nnx.map_state(lambda path, _: path in paths, nnx.state(model, wrt))
    if isinstance(model, nnx.State) or not isinstance(model, Mapping):
        raise TypeError(
            f"model must be an NNX module or a linen module's params, got {type(model).__name__}."
        )
    marked = {(*path, mark.weight) for path, mark in _linen.marks(model).items()}

    def is_marked(path: Any, _: Any) -> bool:
        return tuple(key.key for key in path if isinstance(key, jax.tree_util.DictKey)) in marked

    return jax.tree.map_with_path(is_marked, model)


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

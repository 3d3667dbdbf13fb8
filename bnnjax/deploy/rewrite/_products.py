"""The products and lookups that take a view. Each gives its result, or the reason why it cannot."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from bnnjax._core._inputs import is_float
from bnnjax._core._problem import FloatConv
from bnnjax._core._window import Window
from bnnjax.deploy.rewrite._views import Use, View
from bnnjax.layers import _embedding, _general
from bnnjax.layers._product import Parameters, multiply
from bnnjax.ops._float_products import FloatConvTranspose, FloatDot, FloatProduct


def _parameters(view: View, use: Use, equation: JaxprEqn) -> Parameters | str:
    result: Any = equation.outvars[0].aval
    if not is_float(result):
        return f"the result is {result.dtype}"
    if view.note:
        view.note(use)
        return ""
    site = view.site
    assert site
    if use.arrangement != site.arrangement and site.mark.is_guessed:
        raise ValueError(
            f"convert saw no call reach a kernel of shape {view.base}, and arranged it for another "
            "product than this one. Give convert an example input."
        )
    if use.arrangement != site.arrangement:
        return "its weights are packed for a product that sums other axes"
    return site.parameters()._replace(dtype=result.dtype)


def dot_general(equation: JaxprEqn, lhs: Any, rhs: Any) -> jax.Array | str:
    if isinstance(lhs, View) and isinstance(rhs, View):
        return "its weights are multiplied by other weights"
    is_left = isinstance(lhs, View)
    side = slice(None, None, -1 if is_left else 1)
    summed, batch = (pair[side] for pair in equation.params["dimension_numbers"])
    x, view = (lhs, rhs)[side]
    rows, free = (
        [axis for axis in range(len(operand.shape)) if axis not in (*summed[i], *batch[i])]
        for i, operand in enumerate((x, view))
    )
    if not summed[1]:
        return "its product sums nothing"
    depth, columns = view.in_order(summed[1]), view.in_order(free)
    arrangement = view.arrangement([*([axis] for axis in batch[1]), depth, columns], len(batch[1]))
    parameters = _parameters(view, Use(arrangement, arrangement.arranged[-2]), equation)
    if isinstance(parameters, str):
        return parameters

    x = jnp.transpose(x, [*batch[0], *rows, *(summed[0][summed[1].index(axis)] for axis in depth)])
    x = lax.collapse(x, x.ndim - len(depth))
    y = _general.batched(FloatDot(equation.params["precision"]), x, parameters, len(batch[0]))
    y = y.reshape(*y.shape[:-1], *(view.shape[axis] for axis in columns))
    first = len(batch[0]) + len(rows)
    of_x, of_view = range(len(batch[0]), first), [first + columns.index(axis) for axis in free]
    outer, inner = [list(of_x), of_view][side]
    return y.transpose(*range(len(batch[0])), *outer, *inner)


def conv_general_dilated(equation: JaxprEqn, x: Any, view: Any) -> jax.Array | str:
    params = equation.params
    (batch, channels, *image), (outputs, inputs, *taps), result = params["dimension_numbers"]
    if isinstance(x, View):
        return "its weights are the input of a convolution, and not its kernel"
    strides, spread = params["window_strides"], params["lhs_dilation"]
    groups, is_transposed = params["feature_group_count"], math.prod(spread) > 1
    if not 1 <= len(taps) <= 3 or params["batch_group_count"] > 1:
        return "our convolutions have 1 to 3 spatial axes, and no groups of batches"
    if is_transposed and groups * math.prod(strides) > 1:
        return "our transposed convolutions have neither groups nor a second stride"
    arrangement = view.arrangement([[axis] for axis in (*taps, inputs, outputs)])
    parameters = _parameters(view, Use(arrangement, x.shape[channels]), equation)
    if isinstance(parameters, str):
        return parameters

    shape, steps = arrangement.arranged[:-2], spread if is_transposed else strides
    window = Window(shape, tuple(steps), tuple(params["rhs_dilation"]), tuple(params["padding"]))
    product: FloatProduct = FloatConv(window, groups, 0, params["precision"])
    if is_transposed:
        product = FloatConvTranspose(window, params["precision"])
    y = multiply(product, jnp.transpose(x, [batch, *image, channels]), parameters)
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))


def gather(equation: JaxprEqn, view: Any, indices: jax.Array) -> jax.Array | str:
    params, shape = equation.params, view.shape
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    rows = [axis for axis in numbers.start_index_map if sizes[axis] < shape[axis]]
    rows = rows or list(numbers.start_index_map[:1])
    is_of_rows = len(shape) == 2 and len(rows) == 1 and sizes[1 - rows[0]] == shape[1 - rows[0]]
    if not is_of_rows or sizes[rows[0]] != 1 or numbers.operand_batching_dims:
        return "its weights are indexed by something other than rows"
    (axis,) = rows
    use = Use(view.arrangement([[1 - axis], [axis]]), shape[1 - axis], is_lookup=True)
    if isinstance(parameters := _parameters(view, use, equation), str):
        return parameters

    starts = {own: jnp.asarray(indices)[..., i] for i, own in enumerate(numbers.start_index_map)}
    last = {own: min(shape[own] - sizes[own], jnp.iinfo(indices.dtype).max) for own in starts}
    y = _embedding.look_up(starts[axis].clip(0, last[axis]), parameters)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        for own, start in starts.items():
            y = jnp.where(((start >= 0) & (start <= last[own]))[..., None], y, params["fill_value"])
    y = jnp.expand_dims(y, axis - 2)
    y = y.squeeze([own - 2 for own in numbers.collapsed_slice_dims])
    return jnp.moveaxis(y, range(-len(numbers.offset_dims), 0), numbers.offset_dims)

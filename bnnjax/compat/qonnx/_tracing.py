"""Traces a model in float, with a name on each value that QONNX has a quantizer for."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bnnjax._core import _inputs
from bnnjax._core._code import BINARY, Code
from bnnjax._core._rounding import Extent, Round
from bnnjax.arrays import unpack
from bnnjax.arrays._quantized import per_element
from bnnjax.compat.qonnx._grid import SIGNS, Grid, OnGrid, Weights
from bnnjax.deploy._freeze import frozen_copy
from bnnjax.deploy._models import as_function, code_and_tree
from bnnjax.deploy._sites import INPUT, Site
from bnnjax.deploy.fuse._graph import Graph
from bnnjax.layers import _quantizers
from bnnjax.layers._packed_kernel import PARTS, PackedKernel


class Rounding(NamedTuple):
    """The `Quant` node that rounds a layer's input."""

    grid: Grid
    scale: Any = 1
    zero_point: Any = 0
    shift: Any = None  # is subtracted first


Named = dict[str, Rounding | Weights]


def traced(model: Any, example: Any) -> tuple[Graph, Named]:
    code, tree = code_and_tree("qonnx.save", model, None)
    copy, named = frozen_copy(code, tree, "xla"), Named()
    for index, site in enumerate(copy.sites):
        if rounding := not site.stack and _rounding_of(site):
            named[name := f"input {index}"] = rounding
            site.set_quantizer(INPUT, functools.partial(_with_name, name, rounding.shift))
    for site in copy.marked_sites:
        site.update_mark(is_converted=True)  # or a linen layer would use its own quantizers
    kernels = {}
    for index, site in enumerate(copy.sites):
        if isinstance(site.kernel, PackedKernel):
            named[name := f"kernel {index}"] = weights = _weights_of(site.kernel)
            site.freeze(values := jnp.asarray(weights.values))
            kernels[id(values)] = name
    function, arrays = as_function(code, copy.tree())

    def apply(*inputs: jax.Array) -> Any:
        own = [checkpoint_name(x, kernels[id(x)]) if id(x) in kernels else x for x in arrays]
        return function(own, *inputs)

    given = example if type(example) is tuple else (example,)
    graph = Graph(jax.make_jaxpr(apply)(*map(_form_of, given)))
    passes = (node for node in graph.nodes if node.name in ("bnn_extent", "bnn_round"))
    graph.expand({node: functools.partial(_in_jnp, node.params["problem"]) for node in passes})
    return graph, named


def _in_jnp(problem: Extent | Round, *operands: jax.Array) -> Any:
    return problem.apply(problem.named(operands))


def _form_of(x: Any) -> jax.ShapeDtypeStruct:
    x = x if isinstance(x, jax.ShapeDtypeStruct) else _inputs.as_array(x, "example")
    return jax.ShapeDtypeStruct(
        x.shape, np.float32 if _inputs.is_float(x) else jax.dtypes.canonicalize_dtype(x.dtype)
    )


def _with_name(name: str, shift: np.ndarray | None, x: jax.Array) -> jax.Array:
    return checkpoint_name(
        x if shift is None else x - shift.reshape((1,) * (x.ndim - 1) + (-1,)), name
    )


def _grid_of(code: Code, rounding: str = "ROUND") -> Grid:
    return SIGNS if code == BINARY else Grid(code.bits, code.lowest < 0, False, rounding)


def _rounding_of(site: Site) -> Rounding | None:
    """The input's `Quant`, or None without a fixed grid: the quantizer is then traced as it is."""
    quantizer = site.quantizer(INPUT)
    match (_quantizers.fields_of(quantizer) or {}).get("name"):
        case "SteSign":
            return Rounding(SIGNS)
        case "RSign":
            return Rounding(SIGNS, shift=np.float32(quantizer.shift[...]))
        case "SteHeaviside":
            return Rounding(Grid(1, False, False, "CEIL"))
        case "DoReFa" if quantizer.mode == "activations":
            return Rounding(Grid(quantizer.k_bit, False), 1 / (2**quantizer.k_bit - 1))
        case "Lsq":
            return Rounding(_grid_of(quantizer._code), quantizer._positive_step(jnp.zeros(1)))
        case "Uniform" if quantizer._in_effect()._chosen():
            return Rounding(_grid_of(quantizer._code, "HALF_UP"), *quantizer._fixed_range())
    return Rounding(quantizer.grid, 1, quantizer.zero_point) if type(quantizer) is OnGrid else None


def _weights_of(kernel: PackedKernel) -> Weights:
    """The kernel as QONNX weights, in the layer's own shape."""
    code, levels = kernel._format.code, np.asarray(unpack(kernel.codes))
    if kernel.codebook is not None:
        code, levels = Code(8, "signed"), kernel.codebook[levels]
    parts = (per_element(kernel, getattr(kernel, name), np.float32) for name in PARTS)
    levels, scale, zero, offset = np.broadcast_arrays(np.float32(levels), *parts)
    step = np.where(scale == 0, 1, scale)
    zero = np.where(scale == 0, levels, zero) - offset / step
    if code == BINARY and not zero.any():
        weights = Weights.of(SIGNS, levels * np.sign(step), abs(step), 0)
    elif code.encoding == "signed" and code.bits > 1:
        weights = Weights.of(
            Grid(code.bits, True, bool(levels.min() > code.lowest)), levels, step, zero
        )
    else:
        levels, zero = ((x - code.lowest) / code.step for x in (levels, zero))
        weights = Weights.of(Grid(code.bits, False), levels, step * code.step, zero)
    return weights.moved(kernel.arrangement.undo)

"""A table of what each layer of a model costs, and where it runs."""

import collections
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax import nnx
from jax.extend.core import Literal, jaxprs_in_params
from rich.console import Console
from rich.table import Table

from bnnjax._core import _inputs
from bnnjax._core._code import Code
from bnnjax._core._dense import Dense
from bnnjax._core._problem import Product
from bnnjax._core._stack import unstacked
from bnnjax._dispatch import _backends, _internals, _primitives
from bnnjax.deploy._copy import Copy, LinenPair, is_linen_pair
from bnnjax.deploy._freeze import abstract_kernel, freeze_sites
from bnnjax.deploy._walk import NOT_WEIGHTS, Path, dotted, path_of
from bnnjax.deploy.fuse._boundaries import boundaries
from bnnjax.deploy.fuse._graph import Graph
from bnnjax.layers._prepared_kernel import can_prepare
from bnnjax.layers._product import FLOAT_SCOPE

_NO_LAYER = "(no weights)"

# The layers whose weights a value is computed from; None if it depends on the model's input.
Owners = frozenset[str] | None


class _Product(NamedTuple):
    layer: str
    input_bits: str
    kernel_bits: str
    multiply_adds: int
    backend: str
    note: str
    equation: Any


class _Text(str):
    """A string that a notebook or a prompt shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def summary(model: nnx.Module | nn.Module | LinenPair, x: Any, *args: Any, **kwargs: Any) -> str:
    """A table of each layer's bits, bytes once frozen, multiply-adds on `x` and back end.

    It says why a layer is not on a packed kernel, and on a GPU or a TPU why it gets its back end.
    A second table shows which layers `fuse` would hand packed inputs, and why not the others.
    The model is traced and not run, but a kernel may get its check. Print the result.

    Args:
        model: An NNX module: trainable, frozen or abstract. For linen, a module, or
            `(module, variables)`.
        x: An example of its input, or a `jax.ShapeDtypeStruct`.
        args, kwargs: The model's other arguments, such as `train=False`.
    """
    if isinstance(x, list) and all(map(np.isscalar, jax.tree.leaves(x))):  # not several inputs
        x = _inputs.as_array(x, "x")
    if isinstance(model, nn.Module):
        init = model.init
        model = model, jax.eval_shape(lambda x: init(jax.random.key(0), x, *args, **kwargs), x)
    apply, state, layers = _as_function(model)
    closed = jax.make_jaxpr(lambda state, x: apply(state, x, *args, **kwargs))(state, x)
    jaxpr = closed.jaxpr

    owners: list[Owners] = [frozenset([layer]) for layer in layers]
    owners += [None] * (len(jaxpr.invars) - len(owners))
    sizes: dict[str, int] = collections.defaultdict(int)
    for layer, weight in zip(layers, jax.tree.leaves(state), strict=False):
        sizes[layer] += weight.size * weight.dtype.itemsize
    products = list(_products(jaxpr, owners, "", 1))
    tables = [_layers(products, sizes)]
    if any(map(_reads_bits, products[1:])):
        tables.append(_inputs_when_fused(products, boundaries(Graph(closed), len(layers))))
    return _Text("\n\n".join(map(_as_text, tables)))


def _as_function(model: Any) -> tuple[Callable[..., Any], Any, list[str]]:
    """`apply(state, ...)`; the frozen state, with its weights first; and the layer of each."""
    module, tree = model if is_linen_pair(model) else (None, model)
    if module is None and not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an NNX or linen module, got {type(model).__name__}.")
    copy = Copy(tree)
    copy.set_inference_mode()
    freeze_sites(sites := copy.sites, abstract_kernel)

    def layers(weights: Any, skipped: int, root: Any) -> list[str]:
        paths = (path_of(keys) for keys, _ in jax.tree.leaves_with_path(weights))
        owners = (_owner(path, {site.path for site in sites})[skipped:] for path in paths)
        return [_inputs.shown(dotted(owner)) or type(root).__name__ for owner in owners]

    if module is not None:
        variables = jax.eval_shape(lambda own: own, copy.tree())
        return module.apply, variables, layers(nn.unbox(variables), 1, module)
    graph, *states = nnx.split(copy.tree(), nnx.Not(NOT_WEIGHTS), ...)
    states = jax.eval_shape(lambda states: states, states)

    def apply(states: Any, *args: Any, **kwargs: Any) -> Any:
        return nnx.merge(graph, *states, copy=True)(*args, **kwargs)

    return apply, states, layers(nnx.as_pure(states[0]), 0, model)


def _owner(leaf: Path, quantized_layers: set[Path]) -> Path:
    """The layer that a leaf belongs to. A quantized one has leaves in its kernel and quantizers."""
    return next((leaf[:n] for n in range(len(leaf)) if leaf[:n] in quantized_layers), leaf[:-1])


def _products(jaxpr: Any, inputs: Sequence[Owners], scope: str, repeats: int) -> Iterator[_Product]:
    """Every matrix product and convolution, assigned to the layer that its weights come from."""
    known: dict[Any, Owners] = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))
    for equation in jaxpr.eqns:
        operands = [
            frozenset() if isinstance(atom, Literal) else known.get(atom, frozenset())
            for atom in equation.invars
        ]
        weights = frozenset().union(*(owners for owners in operands if owners))
        known.update(dict.fromkeys(equation.outvars, None if None in operands else weights))
        inner_scope = f"{scope}/{_internals.scope_of(equation)}"
        if isinstance(problem := equation.params.get("problem"), Dense):
            yield from _prepared(equation, problem.named(operands), repeats)
            continue
        if terms := _terms(equation):
            layer = ", ".join(sorted(operands[1] or operands[0] or ())) or _NO_LAYER
            yield _describe(equation, layer, terms * repeats, inner_scope)
            continue
        passes = equation.params["length"] if equation.primitive.name == "scan" else 1
        for body in jaxprs_in_params(equation.params):
            yield from _products(body, operands, inner_scope, repeats * passes)


def _prepared(equation: Any, owners: dict[str, Owners], repeats: int) -> Iterator[_Product]:
    problem, rows = equation.params["problem"], math.prod(equation.invars[0].aval.shape[:-1])
    inputs = f"{problem.input_bits}-bit signed" if problem.input_bits else "float32"
    for index, (own, _) in enumerate(problem.matrices):
        layer = ", ".join(sorted(owners[f"tiles{index}"] or ())) or _NO_LAYER
        kernel = f"{own.code}, blocks of {own.block_size}" if own.block_size else str(own.code)
        count = repeats * rows * own.depth * own.columns
        backend = "native" if can_prepare() else "xla"
        yield _Product(layer, inputs, kernel, count, backend, "prepared weights", equation)


def _terms(equation: Any) -> int:
    """The multiply-adds in each element of the result; 0 if the equation is no product."""
    name, params = equation.primitive.name, equation.params
    if product := _packed_product(equation):
        return product.terms
    if name == "dot_general":
        (_, summed), _ = params["dimension_numbers"]
        return math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        _, *summed = params["dimension_numbers"].rhs_spec
        return math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
    if name == "bnn_float_conv" or (name == "jit" and params["name"] == "depthwise_conv"):
        return math.prod(equation.invars[1].aval.shape[:-1])
    return 0


def _packed_product(equation: Any) -> Product | None:
    problem, _ = unstacked(equation.params.get("problem"))
    return problem if isinstance(problem, Product) else None


def _reads_bits(product: _Product) -> bool:
    return isinstance(getattr(_packed_product(product.equation), "lhs", None), Code)


def _describe(equation: Any, layer: str, terms: int, scope: str) -> _Product:
    operands = [atom.aval for atom in equation.invars]
    _, has_reason, reason = scope.rpartition(FLOAT_SCOPE)
    reason = reason.partition("/")[0] if has_reason else ""
    if (problem := _packed_product(equation)) is None:
        count = terms * equation.outvars[0].aval.size
        note = f"not packed: {reason or 'not a bnnjax layer'}"
        lhs, rhs = (str(operand.dtype) for operand in operands[:2])
        return _Product(layer, lhs, rhs, count, "float", note, equation)

    _, rank = unstacked(equation.params["problem"])
    items = (jax.ShapeDtypeStruct(operand.shape[rank:], operand.dtype) for operand in operands)
    shapes = _primitives.with_one_batch_axis(problem, problem.named(items))
    count = terms * math.prod((*equation.outvars[0].aval.shape[:rank], *problem.sums_shape(shapes)))
    target, implementation = _backends.local_target(), equation.params["implementation"]
    backend, why, failures = _backends.choose(implementation, problem, target, shapes)
    notes = filter(None, [reason and f"float activations: {reason}", why, *failures])
    kernel = str(problem.rhs)
    if problem.blocks and problem.blocks.rhs_size < problem.depth:
        kernel += f", blocks of {problem.blocks.rhs_size}"
    return _Product(layer, str(problem.lhs), kernel, count, backend, "; ".join(notes), equation)


def _layers(products: list[_Product], sizes: dict[str, int]) -> Table:
    table = Table("layer", "input", "kernel", box=None, pad_edge=False)
    for heading in ("bytes", "multiply-adds"):
        table.add_column(heading, justify="right")
    for heading in ("back end", "note"):
        table.add_column(heading)
    unlisted = dict(sizes)  # a layer that is called twice is stored once
    for layer, inputs, kernel, count, backend, note, _ in products:
        table.add_row(
            layer, inputs, kernel, f"{unlisted.pop(layer, 0):,}", f"{count:,}", backend, note
        )
    if unlisted:
        note = "weights outside any product, such as BatchNorm's"
        table.add_row("(other)", "", "", f"{sum(unlisted.values()):,}", "", "", note)
    total = sum(product.multiply_adds for product in products)
    packed = sum(product.multiply_adds for product in products if product.backend != "float")
    note = f"{packed / max(total, 1):.1%} of the multiply-adds are on packed kernels"
    table.add_row("total", "", "", f"{sum(sizes.values()):,}", f"{total:,}", "", note)
    return table


def _inputs_when_fused(products: list[_Product], found: Iterable[tuple[Any, str]]) -> Table:
    """An equation stands for several products if a jitted function is called again."""
    notes = collections.defaultdict(list)
    for equation, note in found:
        notes[id(equation)].append(note)
    table = Table("layer", "its inputs under fuse", box=None, pad_edge=False)
    for product in filter(_reads_bits, products):
        own = notes[id(product.equation)] or ["not packed: it is in a loop, a branch or a stack"]
        table.add_row(product.layer, own.pop(0))
    return table


def _as_text(table: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, color_system=None, force_jupyter=False).print(
        table
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

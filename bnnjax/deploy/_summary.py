"""A table of what each layer of a model costs, and where it runs."""

import collections
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._freeze import abstract_kernel, freeze_sites
from bnnjax.deploy._models import Pair, as_function, code_and_tree, is_pair
from bnnjax.deploy._sites import INPUT
from bnnjax.deploy._walk import Path, dotted
from bnnjax.deploy.calibrate._errors import error_of
from bnnjax.deploy.fuse._boundaries import boundaries
from bnnjax.deploy.fuse._graph import Graph
from bnnjax.deploy.rewrite import Converted
from bnnjax.deploy.rewrite._interpreter import KEEP_ORDER
from bnnjax.layers._prepared_kernel import can_prepare
from bnnjax.layers._product import FLOAT_SCOPE

_NO_LAYER = "(no weights)"

_MOVES = {*KEEP_ORDER, "transpose", "rev", "stop_gradient", "unstack", "jit"}


class _Source(NamedTuple):
    """The origin of a value that does not depend on the model's input."""

    layers: frozenset[str] = frozenset()  # the layers whose weights it is computed from
    why_float: str = ""  # the step on those weights that keeps their product in float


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


def summary(model: Callable[..., Any] | Pair, x: Any, *args: Any, **kwargs: Any) -> str:
    """A table of each layer's bits, bytes once frozen, multiply-adds on `x` and back end.

    It says why a product is not on a packed kernel, and on a GPU or a TPU why it gets its back end.
    After `calibrate`, it has each layer's error too.
    A second table shows which layers `fuse` would hand packed inputs, and why not the others.
    The model is traced and not run, but a kernel may get its check. Print the result.

    Args:
        model: An NNX module: trainable, frozen or abstract. For linen, a module, or
            `(module, variables)`. For a function, `(apply, params)`, or the two as arguments.
        x: An example of its input, or a `jax.ShapeDtypeStruct`.
        args, kwargs: The model's other arguments, such as `train=False`.
    """
    if callable(model) and not isinstance(model, nnx.Module | nn.Module) and args:
        model, (x, *args) = (model, x), args  # type: ignore[assignment]
    if isinstance(x, list) and all(map(np.isscalar, jax.tree.leaves(x))):  # not several inputs
        x = _inputs.as_array(x, "x")
    inputs, rebuild = _inputs.split_arrays((x, *args))
    if isinstance(model, nn.Module):
        init = model.init
        model = (
            model,
            jax.eval_shape(lambda own: init(jax.random.key(0), *rebuild(own), **kwargs), inputs),
        )
    if not (is_pair(model) or isinstance(model, nnx.Module)):
        raise TypeError(
            f"model must be an NNX or linen module, or (apply, params), got {type(model).__name__}."
        )
    code, tree = code_and_tree("summary", model, None)
    copy = Copy(tree)
    copy.set_inference_mode()
    owners = _Owners(copy, skipped=isinstance(code, nn.Module), root=type(code or model).__name__)
    errors = {owners.name(site.path): own for site in copy.sites if (own := error_of(site))}
    freeze_sites(copy.sites, abstract_kernel)
    apply, weights = as_function(code, copy.tree())
    closed = jax.make_jaxpr(lambda weights, own: apply(weights, *rebuild(own), **kwargs))(
        weights, inputs
    )

    by_id, sizes = owners.of_arrays(copy), collections.Counter[str]()
    for layer, weight in {id(x): (by_id[id(x)], x) for x in weights if id(x) in by_id}.values():
        sizes[layer] += weight.size * weight.dtype.itemsize
    sources = [_Source(frozenset([by_id[id(x)]] if id(x) in by_id else ())) for x in weights]
    direct = "not converted" if isinstance(code, Converted) else "not a bnnjax layer"
    products = list(_products(closed.jaxpr, [*sources, *[None] * len(inputs)], "", 1, direct))
    tables = [_as_text(_layers(products, sizes, errors))]
    if any(map(_reads_bits, products[1:])):
        tables.append(_inputs_when_fused(products, boundaries(Graph(closed), len(weights))))
    elif len(products) > 1:
        tables.append("No activations stay packed: no later layer takes bits.")
    return _Text("\n\n".join(tables))


class _Owners:
    """Names the layer that an array belongs to. In a function, each weight stands for itself."""

    def __init__(self, copy: Copy, skipped: int, root: str) -> None:
        self._sites, self._skipped, self._root = {site.path for site in copy.sites}, skipped, root

    def name(self, path: Path) -> str:
        return _inputs.shown(dotted(path[self._skipped :])) or self._root

    def of_arrays(self, copy: Copy) -> dict[int, str]:
        """The name of each leaf's layer, by the leaf's id."""
        found: dict[int, str] = {}
        scales = {(*site.path, INPUT): site.quantizer(INPUT) for site in copy.sites}
        for path, array in (copy.arrays() | scales).items():
            own = path if self._root == Converted.__name__ else path[:-1]
            own = next((path[:n] for n in range(len(path)) if path[:n] in self._sites), own)
            for leaf in jax.tree.leaves(array):
                found.setdefault(id(leaf), self.name(own))
        return found


def _products(
    jaxpr: Any, inputs: Sequence[_Source | None], scope: str, repeats: int, direct: str
) -> Iterator[_Product]:
    """Every matrix product and convolution, assigned to the layer that its weights come from.

    `direct` is why a product of the weights as they are is in float.
    """
    known = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))
    for equation in jaxpr.eqns:
        operands = [
            _Source() if isinstance(atom, Literal) else known.get(atom, _Source())
            for atom in equation.invars
        ]
        inner_scope, name = f"{scope}/{_internals.scope_of(equation)}", equation.primitive.name
        reason = inner_scope.rpartition(FLOAT_SCOPE)[2].partition("/")[0] * (
            FLOAT_SCOPE in inner_scope
        )
        known.update(dict.fromkeys(equation.outvars, _source_of(equation, operands, reason)))
        if isinstance(problem := equation.params.get("problem"), Dense):
            yield from _prepared(equation, problem.named(operands), repeats)
        elif terms := _terms(equation):
            source = next((own for own in operands[1::-1] if own and own.layers), None)
            layer = ", ".join(sorted(source.layers)) if source else _NO_LAYER
            if _packed_product(equation) or reason:
                pass
            elif source:
                reason = source.why_float or direct
            else:
                reason = (
                    "its weights are not in the params"
                    if any(operands)
                    else "it multiplies two activations"
                )
            yield _describe(equation, layer, terms * repeats, reason)
        else:
            passes = equation.params["length"] if name == "scan" else 1
            for body in jaxprs_in_params(equation.params):
                yield from _products(body, operands, inner_scope, repeats * passes, direct)


def _source_of(equation: Any, operands: Sequence[_Source | None], reason: str) -> _Source | None:
    name, known = equation.primitive.name, [own for own in operands if own]
    is_index = name in ("slice", "dynamic_slice") and equation.outvars[0].aval.shape[:1] == (1,)
    if is_index and operands[0] and (reason or equation.invars[0].aval.ndim > 2):
        return operands[0]  # one layer of a stack, whichever it is
    if len(known) < len(operands):
        return None
    earlier = next((own.why_float for own in known if own.why_float), "")
    new = "" if name in _MOVES else f"its weights go through {name} first"
    return _Source(frozenset().union(*(own.layers for own in known)), reason or earlier or new)


def _prepared(equation: Any, sources: dict[str, Any], repeats: int) -> Iterator[_Product]:
    problem, rows = equation.params["problem"], math.prod(equation.outvars[0].aval.shape[:-1])
    inputs = f"{problem.input_bits}-bit signed" if problem.input_bits else "float32"
    for index, (own, _) in enumerate(problem.matrices):
        layer = ", ".join(sorted(getattr(sources[f"tiles{index}"], "layers", ()))) or _NO_LAYER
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


def _describe(equation: Any, layer: str, terms: int, reason: str) -> _Product:
    operands = [atom.aval for atom in equation.invars]
    if (problem := _packed_product(equation)) is None:
        count = terms * equation.outvars[0].aval.size
        note = f"not packed: {reason}"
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


def _layers(products: list[_Product], sizes: Mapping[str, int], errors: dict[str, float]) -> Table:
    table = Table("layer", "input", "kernel", box=None, pad_edge=False)
    for heading in ("bytes", "multiply-adds", "error")[: 2 + bool(errors)]:
        table.add_column(heading, justify="right")
    for heading in ("back end", "note"):
        table.add_column(heading)

    def add_row(layer: str, *cells: str) -> None:
        error = [f"{errors[layer]:.2%}" if layer in errors else ""] * bool(errors)
        table.add_row(layer, *cells[:4], *error, *cells[4:])

    unlisted = dict(sizes)  # a layer that is called twice is stored once
    for layer, inputs, kernel, count, backend, note, _ in products:
        add_row(layer, inputs, kernel, f"{unlisted.pop(layer, 0):,}", f"{count:,}", backend, note)
    for layer in [layer for layer in unlisted if layer in errors]:
        add_row(layer, "", "", f"{unlisted.pop(layer):,}", "", "", "only looked up")
    if unlisted:
        note = "weights outside any product, such as BatchNorm's"
        add_row("(other)", "", "", f"{sum(unlisted.values()):,}", "", "", note)
    total = sum(product.multiply_adds for product in products)
    packed = sum(product.multiply_adds for product in products if product.backend != "float")
    note = f"{packed / max(total, 1):.1%} of the multiply-adds are on packed kernels"
    add_row("total", "", "", f"{sum(sizes.values()):,}", f"{total:,}", "", note)
    return table


def _inputs_when_fused(products: list[_Product], found: Iterable[tuple[Any, str]]) -> str:
    """An equation stands for several products if a jitted function is called again."""
    notes = collections.defaultdict(list)
    for equation, note in found:
        notes[id(equation)].append(note)
    table = Table("layer", "its inputs under fuse", box=None, pad_edge=False)
    between = []
    for product in filter(_reads_bits, products):
        own = notes[id(product.equation)] or ["not packed: it is in a loop, a branch or a stack"]
        table.add_row(product.layer, note := own.pop(0))
        between += [note.startswith("packed")] * (product is not products[0])
    verdict = "All" if all(between) else "Some" if any(between) else "No"
    counts = f"{sum(between)} of the {len(between)} inputs in bits after the first layer"
    return f"{_as_text(table)}\n\n{verdict} activations stay packed: {counts}."


def _as_text(table: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, color_system=None, force_jupyter=False).print(
        table
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

"""Evaluates a jaxpr in which some values are views of weights."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from bnnjax._core._custom_jvp import differentiated_as
from bnnjax._core._inputs import is_float, split_arrays
from bnnjax._dispatch import _internals
from bnnjax.arrays._quantized import straight_through
from bnnjax.deploy.rewrite import _products
from bnnjax.deploy.rewrite._views import View
from bnnjax.layers._product import FLOAT_SCOPE

# These leave a weight's elements as they are, in their order.
KEEP_ORDER = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "name"}
    | {"pvary", "reshard", "sharding_constraint", "device_put"}
)


def run(function: Callable[[list[jax.Array]], Any], views: Sequence[View]) -> Any:
    """`function` of the weights that `views` stand for."""
    rebuilds = []

    def flat(*weights: jax.Array) -> list[Any]:
        arrays, rebuild = split_arrays(function(list(weights)))
        rebuilds.append(rebuild)
        return arrays

    traced = jax.make_jaxpr(flat)(*map(_float_like, views))
    return rebuilds[0](_as_arrays(traced, *views))


def _float_like(view: View) -> Any:
    weight = view.site.kernel if view.site else view.source
    return weight if isinstance(weight, jax.Array) else jax.ShapeDtypeStruct(view.base, view.dtype)


def _as_arrays(body: Any, *operands: Any) -> list[Any]:
    return [_read(x, "its weights are a result") for x in _evaluate(body, operands)]


def _read(operand: Any, reason: str) -> Any:
    if not isinstance(operand, View):
        return operand
    if operand.note and reason:
        operand.note(reason)
    with jax.named_scope(FLOAT_SCOPE + reason):
        return operand.values()


def _evaluate(body: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr, constants = _internals.opened(body)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def value(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        with _internals.settings_of(equation), _internals.in_scope_of(equation):
            results = _results(equation, [value(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [value(atom) for atom in jaxpr.outvars]


def _results(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    if not any(isinstance(x, View) for x in operands):
        return _internals.bind(equation, operands)
    name = equation.primitive.name
    rule = _keep_order if name in KEEP_ORDER else _RULES.get(name)
    found = rule(equation, *operands) if rule else None
    if found is None or isinstance(found, str):
        reason = f"its weights go through {name} first" if found is None else found
        return _on_values(equation, reason, *operands)
    results = found if isinstance(found, list | tuple) else [found]
    return [_placed(x, own.aval) for x, own in zip(results, equation.outvars, strict=True)]


def _on_values(equation: JaxprEqn, reason: str, *operands: Any) -> list[Any]:
    pairs = zip(operands, equation.invars, strict=True)
    return _internals.bind(equation, [_placed(_read(x, reason), own.aval) for x, own in pairs])


def _placed(x: Any, aval: Any) -> Any:
    """Gives an array the sharding that the rest of the jaxpr expects."""
    if not isinstance(x, jax.Array):
        return x
    own = jax.typeof(x)
    if missing := _internals.varying_mesh_axes(aval) - _internals.varying_mesh_axes(own):
        x = lax.pcast(x, tuple(missing), to="varying")
    is_moved = aval.sharding.mesh.explicit_axes and own.sharding.spec != aval.sharding.spec
    return jax.sharding.reshard(x, aval.sharding) if is_moved else x


def _keep_order(equation: JaxprEqn, view: Any, *others: Any) -> View | None:
    result: Any = equation.outvars[0].aval
    params = equation.params
    if others or not is_float(result) or result.size != np.prod(view.shape):
        return None
    if equation.primitive.name == "reshape" and params["dimensions"]:
        view = view.transposed(params["dimensions"])
    if equation.primitive.name == "broadcast_in_dim":
        view = view.transposed(np.argsort(params["broadcast_dimensions"]))
    return view.replace(dtype=result.dtype).reshaped(result.shape)


def _at(view: View, index: Any) -> View | None:
    item = view.item()
    return item and jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), item)


def _slice(equation: JaxprEqn, view: View, *starts: Any) -> View | None:
    """One layer of a stack. An index that is out of range is clamped."""
    result: Any = equation.outvars[0].aval
    shape, index = result.shape, (starts or equation.params["start_indices"])[0]
    if shape == view.shape:
        return view
    item = _at(view, lax.max(index, 0 * index)) if shape == (1, *view.shape[1:]) else None
    return item and item.reshaped(shape)


def _unstack(equation: JaxprEqn, view: View) -> list[Any] | None:
    is_stack = equation.params["axis"] == 0 and view.item()
    return [_at(view, index) for index in range(view.shape[0])] if is_stack else None


def _jit(equation: JaxprEqn, *operands: Any) -> list[Any]:
    results = _evaluate(equation.params["jaxpr"], operands)
    return [
        lax.with_sharding_constraint(_read(x, "its weights are a result"), sharding)
        if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes
        else x
        for x, sharding in zip(results, equation.params["out_shardings"], strict=True)
    ]


def _remat(equation: JaxprEqn, *operands: Any) -> list[Any]:
    body, params = functools.partial(_evaluate, equation.params["jaxpr"]), equation.params
    return jax.checkpoint(body, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])(
        operands
    )


def _custom_derivative(equation: JaxprEqn, *operands: Any) -> list[Any]:
    """The results come from our kernels, and their derivatives from the user's own rule."""
    packed = functools.partial(_as_arrays, equation.params["call_jaxpr"])

    def with_their_rule(*operands: Any) -> list[Any]:
        ours, theirs = packed(*lax.stop_gradient(operands)), _on_values(equation, "", *operands)
        return [
            straight_through(x, y) if is_float(x) else x for x, y in zip(ours, theirs, strict=True)
        ]

    return differentiated_as(packed, with_their_rule, *operands)


def _cond(equation: JaxprEqn, index: jax.Array, *operands: Any) -> list[Any] | None:
    if equation.params.get("branches_platforms"):
        return None
    branches = [functools.partial(_as_arrays, own) for own in equation.params["branches"]]
    return lax.switch(index, branches, *operands)


def _while(equation: JaxprEqn, *operands: Any) -> list[Any]:
    params = equation.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: _as_arrays(params["cond_jaxpr"], *operands[:first], *carry)[0],
        lambda carry: _as_arrays(params["body_jaxpr"], *operands[first:last], *carry),
        [_read(x, "a loop changes its weights") for x in operands[last:]],
    )


def _scan(equation: JaxprEqn, *operands: Any) -> list[Any]:
    params, (jaxpr, _) = equation.params, _internals.opened(equation.params["jaxpr"])
    # What is scanned, and what is stacked, has one more axis outside the body than in it.
    unscanned, carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(*pair, strict=True))
        for pair in ((equation.invars, jaxpr.invars), (equation.outvars, jaxpr.outvars))
    )
    constants, carry = operands[: unscanned - carried], operands[unscanned - carried : unscanned]

    def step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _as_arrays(params["jaxpr"], *constants, *carry, *items)
        return results[:carried], results[carried:]

    scanned = [
        (isinstance(x, View) and x.item())
        or _read(x, "a scan takes its weights along a later axis")
        for x in operands[unscanned:]
    ]
    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    start = [_read(x, "a loop changes its weights") for x in carry]
    return operator.add(*lax.scan(step, start, scanned, **settings))


_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _products.dot_general,
    "conv_general_dilated": _products.conv_general_dilated,
    "gather": _products.gather,
    "transpose": lambda equation, view: view.transposed(equation.params["permutation"]),
    "rev": lambda equation, view: view.reversed(equation.params["dimensions"]),
    "stop_gradient": lambda _, view: lax.stop_gradient(view),
    "slice": _slice,
    "dynamic_slice": _slice,
    "unstack": _unstack,
    "jit": _jit,
    "closed_call": lambda equation, *operands: _evaluate(equation.params["call_jaxpr"], operands),
    "remat2": _remat,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}

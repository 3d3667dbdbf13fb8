"""Runs any function with its converted weights on our kernels, by interpreting its jaxpr.

The function is traced on float weights. The interpreter follows each weight through transposes
and reshapes, and replaces the product that it reaches with a layer's.

_views        a weight on its way to a product
_products     the products and lookups that take one
_interpreter  calls, loops and branches
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import serialization

from bnnjax._core._inputs import is_float, split_arrays
from bnnjax.deploy._copy import Copy
from bnnjax.deploy._walk import Path
from bnnjax.deploy.rewrite._interpreter import run
from bnnjax.deploy.rewrite._views import Use, View
from bnnjax.layers import _mark
from bnnjax.layers._mark import COLLECTION, MARK, Box


def rewritten(function: Callable[[Any], Any], params: Any) -> Any:
    """`function(params)`. It is traced on floats for each weight that is marked as rewritten."""
    nodes, tree = jax.tree.flatten(params, _mark.is_marked)
    places = [i for i, node in enumerate(nodes) if _is_rewritten(node)]
    if not places:
        return function(params)

    def on_floats(weights: list[jax.Array]) -> Any:
        own = {i: _with_weight(nodes[i], x) for i, x in zip(places, weights, strict=True)}
        return function(jax.tree.unflatten(tree, [own.get(i, x) for i, x in enumerate(nodes)]))

    return run(on_floats, [View.of_layer(_mark.entries_of(nodes[i])) for i in places])


def _is_rewritten(node: Any) -> bool:
    return _mark.is_marked(node) and _mark.mark_in(_mark.entries_of(node), "a weight").is_rewritten


def _with_weight(node: Any, weight: jax.Array) -> Any:
    """What the user's code expects in the place of a box, or of a linen layer's params."""
    if isinstance(node, Box):
        return weight
    key = node[MARK].weight
    is_packed = lambda own: hasattr(own, "dtype")  # noqa: E731
    return type(node)({**node, key: jax.tree.map(lambda _: weight, node[key], is_leaf=is_packed)})


def uses_in(
    function: Callable[..., Any], params: Any, example: Any, skipped: Collection[Path] = ()
) -> dict[Path, list[Use | str]]:
    """What `function(params, *example)` does with each float weight of two or more axes.

    Each use is a `Use`, or the reason why it stays in float. The function is traced, and not run.
    """
    copy = Copy(params)
    weights = {
        path: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
        for path, x in copy.arrays().items()
        if len(getattr(x, "shape", ())) > 1 and hasattr(x, "dtype") and is_float(x)
        if path not in skipped
    }
    uses: dict[Path, list[Use | str]] = {path: [] for path in weights}
    arrays, rebuild = split_arrays((copy.tree(state_in_marks=True), example))

    def trace(arrays: list[Any], floats: list[jax.Array]) -> None:
        tree, arguments = rebuild(arrays)

        def on_floats(floats: list[jax.Array]) -> Any:
            own, by_path = Copy(tree), dict(zip(weights, floats, strict=True))
            own.map_arrays(by_path.get)
            return function(_mark.unboxed(own.tree(state_in_marks=True)), *arguments)

        run(on_floats, [View.of(x, uses[p].append) for p, x in zip(weights, floats, strict=True)])

    jax.eval_shape(trace, arrays, list(weights.values()))
    return uses


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """A user's `apply(params, ...)`, for converted params.

    It is a pytree, whose leaves are the scales that `calibrate` has chosen. In the params, an
    optimizer would decay them.
    """

    apply: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    quantizers: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        params, _ = _mark.with_state(params, self.quantizers)
        return rewritten(lambda own: self.apply(own, *args, **kwargs), params)


serialization.register_serialization_state(
    Converted,
    lambda own: {COLLECTION: serialization.to_state_dict(own.quantizers)},
    lambda own, state: Converted(
        own.apply, serialization.from_state_dict(own.quantizers, state[COLLECTION])
    ),
)

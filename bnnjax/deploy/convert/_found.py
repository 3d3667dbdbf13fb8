"""The weights that a traced call multiplies by, each with the mark that would convert it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax.core import FrozenDict

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT, KERNEL
from bnnjax.deploy._walk import Path
from bnnjax.deploy.convert._defaults import DEFAULTS
from bnnjax.deploy.rewrite import uses_in
from bnnjax.deploy.rewrite._views import Use
from bnnjax.layers._mark import MARK, Box, Mark


class Found(NamedTuple):
    shown: Any  # what `where` is given as the layer
    mark: Mark | str  # or why the weight cannot be converted


def mark_for(uses: list[Use | str], weight: str | None = None) -> Mark | str:
    """The first product decides how the weight is arranged."""
    products = sorted((use for use in uses if isinstance(use, Use)), key=lambda use: use.is_lookup)
    if not products:
        return f"{uses[0]}."
    first, is_table = products[0], any(use.is_lookup for use in products)
    return Mark(
        *(DEFAULTS[INPUT], DEFAULTS[KERNEL], first.arrangement),
        weight or ("embedding" if is_table else "kernel"),
        first.features,
        FrozenDict(),
        is_rewritten=True,
        may_move=all(use == first for use in uses),
    )


def in_function(apply: Callable[..., Any], params: Any, example: Any) -> dict[Path, Found]:
    """Finds a function's weights. Those that are converted already need no example."""
    copy = Copy(params)
    known = {site.path: Found(site.kernel, site.mark) for site in copy.marked_sites}
    if example is None and not known:
        raise TypeError(
            "To find a function's products, convert needs example=: an input, or a tuple of the "
            "arguments after the params. It is traced, and not run."
        )
    if example is None:
        return known
    own = {(*site.path, site.weight) for site in copy.sites if not site.is_boxed}
    arrays, uses = copy.arrays(), uses_in(apply, params, example, own)
    marks = {path: mark_for(each) for path, each in uses.items() if each and path[:-1] not in known}
    return {p: Found(arrays[p], x) for p, x in marks.items() if isinstance(x, Mark)} | known


def with_boxes(params: Any, marks: Mapping[Path, Mark]) -> Any:
    """Puts the weights at these paths in boxes, with their marks."""

    def boxed(path: Path, x: Any) -> Any:
        return Box({marks[path].weight: x, MARK: marks[path]}) if path in marks else x

    copy = Copy(params)
    copy.map_arrays(boxed)
    return copy.tree(state_in_marks=True)

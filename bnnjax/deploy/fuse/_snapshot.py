"""Traces a function for each shape of input, always with the weights of its first call.

Whatever a function reads ends up among the constants of its jaxpr, so those are copied. A later
jaxpr may have others, because a weight has changed or because they depend on the shape, as the
divisor of a mean does. Tracing the earlier calls again tells which.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from bnnjax._core import _inputs
from bnnjax.deploy.fuse._constants import PLACEMENTS, digest, outside_tracing

# A part of the key of JAX's trace caches. A new value makes an inner `jit` read its weights again.
_cache_key = jax.make_user_context()
_new_keys = itertools.count()


class _Call(NamedTuple):
    static: Hashable
    shapes: Any
    mesh: jax.sharding.AbstractMesh
    x64: bool


class _Trace(NamedTuple):
    jaxpr: Any
    results: Any  # the tree structure of the results
    operations: list[str]
    constants: list[Any]  # our copies: equal ones are the same object

    @property
    def key(self) -> Hashable:
        return tuple(self.operations), _ids(self.constants)


class Snapshot:
    """Traces `function(static, arrays)`. `weights` are arrays of ours, which cannot change."""

    def __init__(self, function: Callable[[Any, Any], Any], weights: Sequence[Any]) -> None:
        self._function, self._has_own_weights = function, bool(weights)
        self._earlier: list[tuple[_Call, _Trace]] = []
        self._accepted: set[Hashable] = set()  # the keys of traces with the right weights
        # Each copy with its original, whose id must not be reused.
        self._by_id = {id(x): (x, x) for x in weights if isinstance(x, jax.Array)}
        self._by_value: dict[Hashable, Any] = {}
        self._jaxprs: dict[Hashable, Any] = {}

    def jaxpr(self, static: Hashable, arrays: Any) -> tuple[Any, Any]:
        """The closed jaxpr, and the tree of its results."""
        shapes, x64 = jax.tree.map(jax.typeof, arrays), jax.config.read("jax_enable_x64")
        call = _Call(static, shapes, jax.sharding.get_abstract_mesh(), x64)
        trace = self._trace(call)
        if self._earlier and trace.key not in self._accepted:
            with _cache_key(next(_new_keys)):
                trace = self._with_earlier_weights(self._trace(call))
        self._accepted.add(trace.key)
        if self._may_have_new_weights(call, trace):
            self._earlier.append((call, trace))
        return self._with_constants(trace.jaxpr, iter(trace.constants)), trace.results

    def _trace(self, call: _Call) -> _Trace:
        def trace(axes: Any = None) -> Any:
            # A new function each time, or JAX would return the last jaxpr.
            function = functools.partial(self._function, call.static)
            with jax.enable_x64(call.x64):
                return jax.make_jaxpr(function, axis_env=axes, return_shape=True)(call.shapes)

        def on_its_mesh() -> Any:
            with jax.sharding.use_abstract_mesh(call.mesh):
                return trace([(name, call.mesh.shape[name]) for name in call.mesh.manual_axes])

        is_on_mesh = call.mesh == jax.sharding.get_abstract_mesh()
        jaxpr, results = trace() if is_on_mesh else outside_tracing(on_its_mesh)
        require_concrete(jaxpr.consts)
        constants = outside_tracing(lambda: [self._copy(x) for x in _constants(jaxpr)])
        return _Trace(jaxpr, jax.tree.structure(results), list(_operations(jaxpr)), constants)

    def _with_earlier_weights(self, trace: _Trace) -> _Trace:
        """Puts back each constant that has changed since an earlier call."""
        constants = list(trace.constants)
        for call, then in self._earlier:
            now = self._trace(call)
            if now.operations != then.operations or len(now.constants) != len(then.constants):
                raise _changed("its operations are no longer the same")
            pairs = list(zip(now.constants, then.constants, strict=True))
            changed = {id(new) for new, old in pairs if new is not old}
            pairs = [(new, old) for new, old in pairs if id(new) in changed]
            places = [i for i, x in enumerate(trace.constants) if id(x) in changed]
            are_found = _ids(trace.constants[i] for i in places) == _ids(new for new, _ in pairs)
            if not are_found or any(jax.typeof(new) != jax.typeof(old) for new, old in pairs):
                raise _changed("the weights of that call cannot be put back for these arguments")
            for place, (_, old) in zip(places, pairs, strict=True):
                constants[place] = old
        return trace._replace(constants=constants)

    def _may_have_new_weights(self, call: _Call, trace: _Trace) -> bool:
        """Whether later calls must be compared with this one too, at a trace each."""
        alike = [earlier for other, earlier in self._earlier if other.static == call.static]
        if self._has_own_weights:
            return not alike
        known = {id(x) for earlier in alike for x in earlier.constants}
        has_new_array = any(id(x) not in known and np.ndim(x) for x in trace.constants)
        return has_new_array or all(trace.operations != earlier.operations for earlier in alike)

    def _copy(self, constant: Any) -> Any:
        """Copies a constant, since a NumPy array can be overwritten and a JAX array donated."""
        if id(constant) in self._by_id:
            return self._by_id[id(constant)][1]
        key = _value_of(constant)
        if key not in self._by_value:
            is_array = isinstance(constant, np.ndarray | jax.Array)
            self._by_value[key] = constant.copy() if is_array else constant
        if isinstance(constant, jax.Array):
            self._by_id[id(constant)] = constant, self._by_value[key]
        return self._by_value[key]

    def _with_constants(self, item: Any, constants: Iterator[Any]) -> Any:
        """`item` with the next of `constants` in place of each that `_constants` finds in it."""
        if isinstance(item, Literal):
            return Literal(next(constants), item.aval)
        if not (own := [next(constants) for _ in _constants(item)]):
            return item
        key, rest = (item, _ids(own)), iter(own)

        def replaced(part: Any) -> Any:
            return self._with_constants(part, rest)

        if isinstance(item, tuple):
            return jax.tree.map(replaced, item)
        if key not in self._jaxprs:  # an inner jaxpr that recurs is then lowered and folded once
            is_closed = isinstance(item, ClosedJaxpr)
            consts = [next(rest) for _ in item.consts] if is_closed else []
            body = item.jaxpr if is_closed else item
            equations = [
                equation.replace(
                    invars=list(map(replaced, equation.invars)),
                    params={name: replaced(x) for name, x in equation.params.items()},
                )
                for equation in body.eqns
            ]
            body = body.replace(eqns=equations, outvars=list(map(replaced, body.outvars)))
            self._jaxprs[key] = item.replace(jaxpr=body, consts=consts) if is_closed else body
        return self._jaxprs[key]


def _constants(item: Any) -> Iterator[Any]:
    """The constants of a jaxpr, or of an operand or a parameter of one of its equations."""
    if isinstance(item, Literal):
        yield item.val
    elif isinstance(item, tuple):
        for part in item:
            yield from _constants(part)
    elif isinstance(item, ClosedJaxpr | Jaxpr):
        yield from getattr(item, "consts", ())
        body = getattr(item, "jaxpr", item)
        for equation in body.eqns:
            yield from _constants((*equation.invars, *equation.params.values()))
        yield from _constants(tuple(body.outvars))


def _operations(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if equation.primitive.name not in PLACEMENTS:
            yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _operations(inner)


def _value_of(constant: Any) -> Any:
    """Equal for equal constants. What NumPy cannot read, such as a key, equals only itself."""
    aval = jax.typeof(constant)
    is_plain = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    if not is_plain or not getattr(constant, "is_fully_addressable", True):
        return id(constant)
    return type(constant), aval, getattr(constant, "sharding", None), digest(np.asarray(constant))


def _ids(constants: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(id, constants))


def _changed(reason: str) -> ValueError:
    return ValueError(
        f"The model given to fuse has changed since an earlier call, and {reason}. Call fuse again."
    )


def require_concrete(weights: Any) -> None:
    for leaf in jax.tree.leaves(weights):
        if _inputs.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                "fuse needs concrete weights to find its thresholds, but this model is traced or "
                "abstract. Call it outside any transform: jax.jit(fuse(frozen))."
            )

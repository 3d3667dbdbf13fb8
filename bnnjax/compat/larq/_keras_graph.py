"""Turns the config of a Sequential or functional Keras model into an NNX module."""

import contextlib
import graphlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from bnnjax._core import _inputs
from bnnjax.compat.larq import _keras_layers
from bnnjax.compat.larq._hdf5 import Weights
from bnnjax.compat.larq._keras_functions import TF_FUNCTIONS, Op, Unsupported, hashable

Json = dict[str, Any]
Shape = tuple[int | None, ...]

_TF_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_MOST_STEPS = 100_000


@dataclass(frozen=True)
class Tensor:
    """Output `index` of the `call`-th call of a layer."""

    layer: str
    call: int = 0
    index: int = 0


@dataclass(frozen=True)
class Slice:
    bounds: tuple[int | None, ...]  # a `slice` hashes only from Python 3.12 on


class Step(NamedTuple):
    layer: str
    call: int
    chain: tuple[Any, ...]  # functions, and the names of modules
    argument: Any  # tensors and constants, perhaps in tuples
    keywords: tuple[tuple[str, Any], ...] = ()


class KerasModel(nnx.Module):
    """A graph of layers. Those with state are attributes of `layers`, under their Keras names."""

    def __init__(
        self,
        modules: dict[str, nnx.Module],
        steps: list[Step],
        inputs: dict[str, Any],
        outputs: Any,
    ) -> None:
        self.layers = nnx.Dict(modules)
        self.steps = nnx.static(tuple(steps))
        self.inputs: tuple[tuple[str, Shape | None], ...] = nnx.static(tuple(inputs.items()))
        self.outputs = nnx.static(outputs)

    def __call__(self, *inputs: Any) -> Any:
        """Takes a batch for each input, apart or in a list. Several outputs come as a tuple."""
        names = [name for name, _ in self.inputs]
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            inputs = tuple(inputs[0][name] for name in names)
        elif len(inputs) == 1 and len(names) > 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        if len(inputs) != len(names):
            raise TypeError(f"This model takes the inputs {names}, got {len(inputs)} arrays.")
        values: dict[tuple[str, int], Any] = {
            (name, 0): _batch(x, name, shape)
            for (name, shape), x in zip(self.inputs, inputs, strict=True)
        }
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for step in self.steps:
                x = _resolve(step.argument, values)
                keywords = {key: _resolve(value, values) for key, value in step.keywords}
                for link in step.chain:
                    x = (self.layers[link] if isinstance(link, str) else link)(x, **keywords)
                values[step.layer, step.call] = x
        return _resolve(self.outputs, values)

    def step_count(self) -> int:
        """The number of steps, counting a nested model's once for each call."""
        nested = {k: m.step_count() for k, m in self.layers.items() if isinstance(m, KerasModel)}
        links = (link for step in self.steps for link in step.chain if isinstance(link, str))
        return len(self.steps) + sum(nested.get(link, 0) for link in links)


def _batch(x: Any, name: str, shape: Shape | None) -> jax.Array:
    array = _inputs.as_array(x, name)
    array = jnp.asarray(array if _inputs.is_float(array) else array.astype("float32"))
    if shape is None:
        return array
    if array.ndim == len(shape) and shape[-1:] == (1,):  # Keras adds a lone channel too
        array = array[..., None]
    lengths = zip(shape, array.shape[1:], strict=False)
    if array.ndim != len(shape) + 1 or any(own not in (None, given) for own, given in lengths):
        raise ValueError(f"{name} must be a batch of items of shape {shape}, got {array.shape}.")
    return array


def _resolve(value: Any, values: dict[tuple[str, int], Any]) -> Any:
    if isinstance(value, Tensor):
        result = values[value.layer, value.call]
        return (result if isinstance(result, tuple) else (result,))[value.index]
    if isinstance(value, Slice):
        return slice(*value.bounds)
    return tuple(_resolve(item, values) for item in value) if isinstance(value, tuple) else value


def unsupported_layers(model: Json) -> Iterator[str]:
    if not _is_model(model):
        yield f"the model class {model['class_name']}"
        return
    for layer in _layers(model):
        kind = layer["class_name"]
        if _is_model(layer):
            yield from unsupported_layers(layer)
        elif kind not in _TF_LAYERS and not _keras_layers.is_supported(kind):
            yield f"the layer {_name(layer)!r} ({kind})"


def build(model: Json, weights: Mapping[str, Weights], rngs: nnx.Rngs) -> KerasModel:
    modules: dict[str, nnx.Module] = {}
    chains = {}
    for name, layer in {_name(layer): layer for layer in _layers(model)}.items():
        with _blaming(layer):
            chain = _chain(layer, weights.get(name, {}), rngs)
        chains[name] = tuple(
            _register(link, name, modules) if isinstance(link, nnx.Module) else link
            for link in chain
        )
    wire = _sequence if model["class_name"] == "Sequential" else _graph
    built = KerasModel(modules, *wire(model, chains))
    if built.step_count() > _MOST_STEPS:
        raise ValueError(f"it calls more than {_MOST_STEPS} layers")
    return built


@contextlib.contextmanager
def _blaming(layer: Json) -> Iterator[None]:
    where = f"the layer {_name(layer)!r} ({layer['class_name']})"
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"{error}, in {where}") from None
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{where} is malformed: {error}") from error


def _is_model(layer: Json) -> bool:
    """A functional model may have a class name of its own, as Larq Zoo's DenseNets do."""
    return layer["class_name"] == "Sequential" or "input_layers" in layer.get("config", ())


def _layers(model: Json) -> list[Json]:
    config = model["config"]
    return config if isinstance(config, list) else config["layers"]


def _name(layer: Json) -> str:
    return str(layer["name"] if "name" in layer else layer["config"]["name"])


def _chain(layer: Json, weights: Weights, rngs: nnx.Rngs) -> _keras_layers.Chain:
    kind, config = layer["class_name"], layer["config"]
    if _is_model(layer):
        return [build(layer, {_name(x): _within(x, weights) for x in _layers(layer)}, rngs)]
    if kind not in _TF_LAYERS:
        return _keras_layers.build(kind, config, weights, rngs)
    name = config["node_def"]["op"] if kind == "TensorFlowOpLayer" else config["function"]
    function = TF_FUNCTIONS.get(name.rpartition(".")[2].lower())
    if function is None:
        raise Unsupported(f"the TensorFlow function {name!r}")
    if kind == "TensorFlowOpLayer":
        if set(config["node_def"].get("attr", ())) - {"T"}:
            raise Unsupported(f"the TensorFlow op {name!r} with attributes")
        constants = sorted((int(i), hashable(value)) for i, value in config["constants"].items())
        return [Op(_call_op, function, constants)]
    return [function]


def _within(layer: Json, weights: Weights) -> Weights:
    """Nested weights lie in one group. Their names give the layer, but not always its model."""
    own = {key: array for key, array in weights.items() if f"/{_name(layer)}/" in f"/{key}"}
    return own if own or not _is_model(layer) else weights


def _call_op(inputs: Any, function: Any, constants: Any) -> Any:
    """An op of TensorFlow 2.3 and before, whose constant operands are in its config."""
    operands = list(inputs) if isinstance(inputs, tuple) else [inputs]
    for index, value in constants:
        operands.insert(index, value)
    return function(*operands)


def _register(module: nnx.Module, name: str, modules: dict[str, nnx.Module]) -> str:
    key = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_") or "layer"
    if key in modules and getattr(module, "kernel_size", None):
        key += "_pointwise"
    while key in modules or hasattr(nnx.Dict, key):
        key += "_"
    modules[key] = module
    return key


def _input_shape(layer: Json) -> Shape | None:
    shape = layer["config"].get("batch_input_shape")
    return shape and tuple(n if n is None else _inputs.as_int(n, "a length", 0) for n in shape[1:])


def _sequence(model: Json, chains: dict[str, Any]) -> tuple[list[Step], Json, Any]:
    names = map(_name, _layers(model))
    steps = [Step("x", i + 1, chains[name], Tensor("x", i)) for i, name in enumerate(names)]
    return steps, {"x": _input_shape(_layers(model)[0])}, Tensor("x", len(steps))


def _graph(model: Json, chains: dict[str, Any]) -> tuple[list[Step], Json, Any]:
    layers = {_name(layer): layer for layer in _layers(model)}
    ends = [_parse(model["config"][key], layers) for key in ("input_layers", "output_layers")]
    calls = {}
    for name, layer in layers.items():
        with _blaming(layer):
            calls[name] = [_call(node, layer, layers) for node in layer["inbound_nodes"]]
    used = {(t.layer, t.call) for t in _tensors((*ends, *map(tuple, calls.values())))}
    steps = {}
    for name, layer in layers.items():
        # Keras counts a nested model's own graph as its call 0.
        first = int(_is_model(layer) and (name, 0) not in used)
        for call, (argument, keywords) in enumerate(calls[name], first):
            steps[name, call] = Step(name, call, chains[name], argument, keywords)
    needs = {
        key: [(t.layer, t.call) for t in _tensors((step.argument, step.keywords))]
        for key, step in steps.items()
    }
    ordered = [
        steps[key] for key in graphlib.TopologicalSorter(needs).static_order() if key in steps
    ]
    inputs = {t.layer: _input_shape(layers[t.layer]) for t in _tensors(ends[0])}
    if missing := used - set(steps) - {(name, 0) for name in inputs}:
        raise ValueError(f"it uses the output of {min(missing)[0]!r}, which is never called")
    outputs = tuple(_tensors(ends[1]))
    return ordered, inputs, outputs[0] if len(outputs) == 1 else outputs


def _call(node: Any, layer: Json, layers: Json) -> tuple[Any, tuple[tuple[str, Any], ...]]:
    """A node lists `[layer, call, index, keywords]` per input, or is itself one such entry."""
    entries = [node] if isinstance(node, list) and isinstance(node[0], str) else node
    if isinstance(entries, dict):
        raise Unsupported("inputs passed in a dict, or a file from Keras 3")
    arguments = tuple(
        _parse(entry[2] if entry[0] == "_CONSTANT_VALUE" else entry[:3], layers)
        for entry in entries
    )
    given = entries[0][3] if len(entries[0]) > 3 else {}
    keywords = {key: value for key, value in given.items() if key != "name" and value is not None}
    if layer["class_name"] not in _TF_LAYERS and (keywords.pop("training", False) or keywords):
        raise Unsupported(f"the call arguments {given}")
    is_merge = layer["class_name"] == "Concatenate"
    argument = arguments[0] if len(arguments) == 1 and not is_merge else arguments
    return argument, tuple((key, _parse(value, layers)) for key, value in keywords.items())


def _parse(value: Any, layers: Json) -> Any:
    """JSON as hashable constants and `Tensor`s."""
    if isinstance(value, dict):
        if value.get("class_name") == "__ellipsis__":
            return ...
        if set(value) == {"start", "stop", "step"}:
            return Slice(hashable([value["start"], value["stop"], value["step"]]))
        return _parse(list(value.values()), layers)
    if not isinstance(value, list):
        return value
    if len(value) in (3, 4) and isinstance(value[0], str):
        if value[0] not in layers:
            raise ValueError(f"there is no layer {value[0]!r}")
        return Tensor(value[0], *(_inputs.as_int(i, "an index", 0) for i in value[1:3]))
    return tuple(_parse(item, layers) for item in value)


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, Tensor))

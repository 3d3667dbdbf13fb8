"""Writes a traced model's operations as ONNX nodes.

ONNX convolves with the channels first. A tensor stays in that order until an operation needs
another, so a convolutional network is transposed only at its ends.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from jax import lax
from onnx import helper, numpy_helper

from bnnjax._core._inputs import shown
from bnnjax.compat.qonnx._grid import Grid, Weights, unrepeated
from bnnjax.compat.qonnx._tracing import Named, Rounding
from bnnjax.deploy.fuse._constants import Folder, on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._steps import is_reshape

_DOMAIN, _OPSET, _IR_VERSION = "qonnx.custom_op.general", 13, 7
_MOST_BYTES = 2**31  # of a protocol buffer

_SAME_NAME = "add sub mul div neg abs max min sign floor ceil sqrt exp log tanh erf pow and or not"
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()}
_ELEMENTWISE |= {"logistic": "Sigmoid", "eq": "Equal", "gt": "Greater", "lt": "Less"}
_ELEMENTWISE |= {"ge": "GreaterOrEqual", "le": "LessOrEqual"}
_COMPOSED = ["ne", "select_n", "round", "rsqrt", "square", "integer_pow", "convert_element_type"]
_COMPOSED += ["expm1", "log1p"]
_PREDICATES = {"Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "And", "Or", "Not"}


class Tensor(NamedTuple):
    """The ONNX tensor `name`, which holds `value.transpose(order)`."""

    name: str
    order: tuple[int, ...]


def to_onnx(graph: Graph, named: Named) -> onnx.ModelProto:
    writer = _Writer(named)
    inputs = [
        writer.described(f"input_{i}", value.shape, value.aval.dtype)
        for i, value in enumerate(graph.inputs)
    ]
    for value, own in zip(graph.inputs, inputs, strict=True):
        writer.known[value] = Tensor(own.name, _plain(value))
    writer.take_weights(graph)
    Folder().fold(graph)
    for node in graph.nodes:
        writer.add(node)
    outputs = []
    for index, value in enumerate(graph.outputs):
        writer.nodes.append(helper.make_node("Identity", [writer.read(value)], [f"output_{index}"]))
        outputs.append(writer.described(f"output_{index}", value.shape, value.aval.dtype))
    if (size := sum(len(own.raw_data) for own in writer.constants)) >= _MOST_BYTES:
        raise ValueError(f"model has {size} bytes of float weights, and an ONNX file holds 2 GiB.")
    proto = helper.make_graph(
        writer.nodes, "bnnjax", inputs, outputs, writer.constants, value_info=writer.shapes
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)]
    return helper.make_model(
        proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="bnnjax"
    )


def _plain(value: Value) -> tuple[int, ...]:
    return tuple(range(len(value.shape)))


def _refuse(what: str) -> Any:
    raise ValueError(
        f"model cannot be written as QONNX, since it has {shown(what)}. Dense and convolutional "
        "networks can, with pools, norms, activations and residuals."
    )


class _Writer:
    def __init__(self, named: Named) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.shapes: list[onnx.ValueInfoProto] = []
        self.known: dict[Value, Tensor | Weights | np.ndarray] = {}
        self._named, self._numbers = named, itertools.count()

    def take_weights(self, graph: Graph) -> None:
        """Turns the quantized kernels into inputs of the graph, so that they are not folded."""
        for node in graph.nodes:
            own = self._named.get(node.params["name"]) if node.name == "name" else None
            if isinstance(own, Weights):
                node.outputs[0].node, self.known[node.outputs[0]] = None, own
                node.outputs = []
        graph.prune()

    def described(self, name: str, shape: Sequence[int], dtype: Any) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, [int(n) for n in shape])

    def constant(self, array: Any, dtype: Any = None) -> str:
        name = f"constant_{next(self._numbers)}"
        self.constants.append(numpy_helper.from_array(np.array(array, dtype, order="C"), name))
        return name

    def emit(
        self, kind: str, inputs: Sequence[str], shape: Any, dtype: Any = np.float32, /, **rest: Any
    ) -> str:
        name = f"{kind}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **rest))
        self.shapes.append(self.described(name, shape, bool if kind in _PREDICATES else dtype))
        return name

    def _held(self, value: Value) -> Tensor | Weights | np.ndarray:
        return self.known[value] if value.constant is None else on_host(value)

    def read(self, value: Value, order: Sequence[int] | None = None, shortest: bool = False) -> str:
        """The name of `value.transpose(order)`. `shortest` lets a constant broadcast."""
        own, order = self._held(value), tuple(_plain(value) if order is None else order)
        order = order if value.shape else ()
        if isinstance(own, np.ndarray):
            own = own.transpose(order)
            return self.constant(unrepeated(own) if shortest else own)
        shape = [value.shape[axis] for axis in order]
        if isinstance(own, Weights):
            own = own.moved(lambda part: part.transpose(order))
            return self._quant(self.constant(own.values), shape, own.grid, *own[2:])
        if own.order == order:
            return own.name
        permutation = [own.order.index(axis) for axis in order]
        return self.emit("Transpose", [own.name], shape, value.aval.dtype, perm=permutation)

    def _quant(self, x: str, shape: Any, grid: Grid, scale: Any, zero_point: Any) -> str:
        parts = [
            unrepeated(np.asarray(part, np.float32)) for part in (scale, zero_point, grid.bits)
        ]
        names = [
            self.constant(p.reshape(()) if p.size == 1 else p)
            for p in parts[: 1 if grid.is_bipolar else 3]
        ]
        if grid.is_bipolar:
            return self.emit("BipolarQuant", [x, *names], shape, domain=_DOMAIN)
        flags = {"signed": int(grid.signed), "narrow": int(grid.narrow)}
        return self.emit(
            "Quant", [x, *names], shape, domain=_DOMAIN, rounding_mode=grid.rounding, **flags
        )

    def _order(self, node: Node) -> tuple[int, ...]:
        """The axis order of the first operand that is a tensor of the result's rank."""
        plain = _plain(node.outputs[0])
        tensors = (own for own in map(self._held, node.inputs) if isinstance(own, Tensor))
        return next((own.order for own in tensors if len(own.order) == len(plain)), plain)

    def add(self, node: Node) -> None:
        held = [self._held(value) for value in node.inputs]
        if node.name == "optimization_barrier":
            return self.known.update(zip(node.outputs, held, strict=True))
        (result,) = node.outputs if len(node.outputs) == 1 else _refuse(f"a {node.name}")
        if result.aval.dtype not in (np.float32, np.bool_, np.int8, np.uint8, np.int32):
            _refuse(f"a {node.name} in {result.aval.dtype}")
        if all(isinstance(own, np.ndarray) for own in held):
            self.known[result] = np.asarray(node.run(*held)[0])
        elif (
            held
            and isinstance(held[0], Weights)
            and (node.name in ("transpose", "rev") or is_reshape(node))
        ):
            self.known[result] = held[0].moved(lambda part: node.run(part)[0])
        elif node.name in (*_ELEMENTWISE, *_COMPOSED):
            self.known[result] = self._elementwise(node)
        elif method := getattr(self, f"_for_{'reshape' if is_reshape(node) else node.name}", None):
            self.known[result] = method(node, *node.inputs, **node.params)
        else:
            _refuse(f"a {node.name}")

    def _result(
        self, node: Node, kind: str, inputs: Sequence[str], order: Any = None, /, **rest: Any
    ) -> Tensor:
        (value,) = node.outputs
        order = _plain(value) if order is None else tuple(order)
        shape = [value.shape[axis] for axis in order]
        return Tensor(self.emit(kind, inputs, shape, value.aval.dtype, **rest), order)

    def _elementwise(self, node: Node) -> Tensor:
        order, (result,) = self._order(node), node.outputs
        is_whole = any(
            x.shape == result.shape and isinstance(self._held(x), Tensor) for x in node.inputs
        )

        def of(kind: str, *inputs: str, **rest: Any) -> str:
            return self._result(node, kind, inputs, order, **rest).name

        last = self._held(node.inputs[-1])
        if node.name == "max" and isinstance(last, np.ndarray) and is_whole and not last.any():
            return Tensor(of("Relu", self.read(node.inputs[0], order)), order)
        x, *rest = (self.read(value, order, shortest=is_whole) for value in node.inputs)
        match node.name:
            case "ne":
                y = of("Not", of("Equal", x, *rest))
            case "select_n":
                y = of("Where", x, *rest[::-1]) if len(rest) == 2 else _refuse("a switch")
            case "round" if node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
                y = of("Round", x)
            case "round":
                half = self.constant(np.nextafter(np.float32(0.5), np.float32(0)))
                y = of("Mul", of("Sign", x), of("Floor", of("Add", of("Abs", x), half)))
            case "expm1":
                y = of("Sub", of("Exp", x), self.constant(1, np.float32))
            case "log1p":
                y = of("Log", of("Add", x, self.constant(1, np.float32)))
            case "rsqrt":
                y = of("Reciprocal", of("Sqrt", x))
            case "square" | "integer_pow":
                y = of("Pow", x, self.constant(node.params.get("y", 2), result.aval.dtype))
            case "convert_element_type":
                y = of("Cast", x, to=helper.np_dtype_to_tensor_dtype(result.aval.dtype))
            case _:
                y = of(_ELEMENTWISE[node.name], x, *rest)
        return Tensor(y, order)

    def _for_name(self, node: Node, x: Value, name: str) -> Any:
        if not isinstance(rounding := self._named.get(name), Rounding):
            return self._held(x)
        order = self._order(node)
        shape = [x.shape[axis] for axis in order]
        return Tensor(self._quant(self.read(x, order), shape, *rounding[:3]), order)

    def _for_transpose(self, node: Node, x: Value, permutation: Any) -> Tensor:
        own: Any = self._held(x)
        return Tensor(own.name, tuple(list(permutation).index(axis) for axis in own.order))

    def _for_reshape(self, node: Node, x: Value, **_: Any) -> Tensor:
        if not is_reshape(node):
            _refuse("a reshape that also transposes")
        return self._result(
            node, "Reshape", [self.read(x), self.constant(node.outputs[0].shape, np.int64)]
        )

    def _for_broadcast_in_dim(self, node: Node, x: Value, shape: Any, **params: Any) -> Tensor:
        axes = params["broadcast_dimensions"]
        lengths = [dict(zip(axes, x.shape, strict=True)).get(i, 1) for i in range(len(shape))]
        operands = [self.read(x, np.argsort(axes).tolist()), self.constant(lengths, np.int64)]
        own = self.emit("Reshape", operands, lengths, x.aval.dtype)
        factors = [1 if old == new else new for old, new in zip(lengths, shape, strict=True)]
        return self._result(node, "Expand", [own, self.constant(factors, np.int64)])

    def _for_concatenate(self, node: Node, *parts: Value, dimension: int) -> Tensor:
        order = self._order(node)
        names = [self.read(x, order) for x in parts]
        return self._result(node, "Concat", names, order, axis=order.index(dimension))

    def _for_slice(self, node: Node, x: Value, strides: Any, **params: Any) -> Tensor:
        order, starts, ends = self._order(node), params["start_indices"], params["limit_indices"]
        cut = [axis for axis in order if node.outputs[0].shape[axis] != x.shape[axis]] or order[-1:]
        parts = starts, ends, np.argsort(order), strides or [1] * len(order)
        names = (self.constant([part[axis] for axis in cut], np.int64) for part in parts)
        return self._result(node, "Slice", [self.read(x, order), *names], order)

    def _for_pad(self, node: Node, x: Value, value: Value, padding_config: Any) -> Tensor:
        order = self._order(node)
        before, after, between = np.take(padding_config, order, 0).T
        if between.any():
            _refuse("padding between elements")
        pads = self.constant([*before, *after], np.int64)
        return self._result(node, "Pad", [self.read(x, order), pads, self.read(value)], order)

    def _reduce(self, node: Node, x: Value, axes: Any, **_: Any) -> Tensor:
        own = self._held(x)
        order = own.order if isinstance(own, Tensor) else _plain(x)
        kept = [axis for axis in order if axis not in axes]
        kind, places = f"Reduce{node.name[-3:].capitalize()}", [order.index(axis) for axis in axes]
        inputs, rest = [self.read(x, order)], {"axes": places}
        if kind == "ReduceSum":
            inputs.append(self.constant(rest.pop("axes"), np.int64))
        after = [sorted(kept).index(axis) for axis in kept]
        return self._result(node, kind, inputs, after, keepdims=0, **rest) if axes else own  # type: ignore[return-value]

    _for_reduce_sum = _for_reduce_max = _for_reduce_min = _reduce

    def _pool(self, node: Node, x: Value, **params: Any) -> Tensor:
        sizes, strides, padding = (
            params[n] for n in ("window_dimensions", "window_strides", "padding")
        )
        still = [
            i for i in _plain(x) if sizes[i] == strides[i] == 1 and tuple(padding[i]) == (0, 0)
        ]
        if len(still) < 2 or {*params["base_dilation"], *params["window_dilation"]} != {1}:
            _refuse("a pool that is dilated, or that spans channels")
        spatial = [axis for axis in _plain(x) if axis not in (still[0], still[-1])]
        order = still[0], still[-1], *spatial
        window = {
            "kernel_shape": [sizes[axis] for axis in spatial],
            "strides": [strides[axis] for axis in spatial],
            "pads": [padding[axis][side] for side in (0, 1) for axis in spatial],
        }
        if node.name == "reduce_window_max":
            return self._result(node, "MaxPool", [self.read(x, order)], order, **window)
        window["count_include_pad"] = 1  # type: ignore[assignment]
        means = self._result(node, "AveragePool", [self.read(x, order)], order, **window)
        return self._result(
            node, "Mul", [means.name, self.constant(np.prod(sizes), np.float32)], order
        )

    _for_reduce_window_max = _for_reduce_window_sum = _pool

    def _for_dot_general(self, node: Node, a: Value, b: Value, **params: Any) -> Tensor:
        summed, batch = params["dimension_numbers"]
        rows, columns = (
            [axis for axis in _plain(x) if axis not in (*summed[i], *batch[i])]
            for i, x in enumerate((a, b))
        )
        if len(summed[0]) != 1 or len(columns) != 1 or (batch[0] and len(rows) != 1):
            _refuse("a product that is no matrix product")
        orders = (*batch[0], *rows, *summed[0]), (*batch[1], *summed[1], *columns)
        return self._result(node, "MatMul", [self.read(a, orders[0]), self.read(b, orders[1])])

    def _for_conv_general_dilated(self, node: Node, x: Value, w: Value, **params: Any) -> Tensor:
        if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
            _refuse("a transposed convolution")
        if np.min(params["padding"]) < 0:
            _refuse("a convolution with negative padding")
        of_x, of_w, of_result = params["dimension_numbers"]
        return self._result(
            *(node, "Conv", [self.read(x, of_x), self.read(w, of_w)], of_result),
            kernel_shape=[w.shape[axis] for axis in of_w[2:]],
            strides=params["window_strides"],
            dilations=params["rhs_dilation"],
            pads=np.transpose(params["padding"]).reshape(-1).tolist(),
            group=params["feature_group_count"],
        )

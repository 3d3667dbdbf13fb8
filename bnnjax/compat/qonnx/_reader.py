"""Reads a QONNX file into steps and constants, in one form for all versions of the operators."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from bnnjax._core._inputs import shown
from bnnjax.compat.qonnx._grid import SIGNS, Grid, rounding_named
from bnnjax.compat.qonnx._operators import OPERATORS, QUANTIZERS

_ONNX = ("", "ai.onnx")
_QONNX = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", "finn")
_ALIASES = {"IntQuant": "Quant", "Dropout": "Identity"}
_OLDEST_OPSET = 7  # before it, broadcasting had other rules

Shape = tuple[int | None, ...]  # None for a length that the file leaves open


class Step(NamedTuple):
    operator: str
    inputs: tuple[str, ...]  # "" for an optional one that is left out
    output: str
    attributes: tuple[tuple[str, Any], ...] = ()


class Contents(NamedTuple):
    inputs: dict[str, tuple[Shape, np.dtype]]
    constants: dict[str, np.ndarray]
    steps: list[Step]
    outputs: tuple[str, ...]


def read(path: Path) -> Contents:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    try:
        model = onnx.load(path, format="protobuf")
        return _contents(model.graph, {own.domain: own.version for own in model.opset_import})
    except (DecodeError, onnx.checker.ValidationError, LookupError, TypeError) as error:
        raise ValueError(f"it is damaged, or not an ONNX file ({shown(repr(error))})") from error


def _contents(graph: onnx.GraphProto, opsets: dict[str, int]) -> Contents:
    if not graph.output:
        raise ValueError("it has no outputs")
    if (opset := opsets.get("", opsets.get("ai.onnx", 0))) < _OLDEST_OPSET:
        raise ValueError(f"its opset is {opset}, and the oldest supported is {_OLDEST_OPSET}")
    if unknown := dict.fromkeys(node.op_type for node in graph.node if not _is_known(node)):
        raise ValueError(f"there is no support for the operator {shown(', '.join(unknown))}")
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    steps = []
    for node in graph.node:
        attributes = {own.name: _attribute(own) for own in node.attribute}
        if node.op_type == "Constant":
            ((kind, value),) = attributes.items()
            constants[node.output[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        else:
            steps.append(_step(node, attributes, constants, opset))
    inputs = {own.name: _form(own) for own in graph.input if own.name not in constants}
    return Contents(inputs, constants, steps, tuple(own.name for own in graph.output))


def _is_known(node: onnx.NodeProto) -> bool:
    name = _ALIASES.get(node.op_type, node.op_type)
    if name in QUANTIZERS:
        return node.domain in (*_QONNX, *_ONNX)
    return node.domain in _ONNX and (name in OPERATORS or name == "Constant")


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return (
        value.decode() if type(value) is bytes else tuple(value) if type(value) is list else value
    )


def _form(value: onnx.ValueInfoProto) -> tuple[Shape, np.dtype]:
    tensor = value.type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    if None in shape[1:]:
        raise ValueError(f"only the batch may be left open, but an input has the shape {shape}")
    return shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def _step(node: onnx.NodeProto, attributes: Any, constants: dict[str, Any], opset: int) -> Step:
    name, inputs = _ALIASES.get(node.op_type, node.op_type), list(node.input)
    if node.op_type == "Dropout":
        inputs, attributes = inputs[:1], {}
    elif name in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, "flattens": True} | attributes
    elif name == "BipolarQuant":
        attributes = {"grid": SIGNS}
    elif name in QUANTIZERS:
        bits = constants.get(inputs.pop(), np.nan)
        if np.size(bits) != 1 or (bits := np.asarray(bits).item()) not in range(1, 65):
            raise ValueError(f"a {name}'s bit width must be one constant from 1 to 64, got {bits}")
        narrow, mode = (True, "ROUND") if name == "Quant" else (False, "FLOOR")
        flags = bool(attributes.get("signed", True)), bool(attributes.get("narrow", narrow))
        rounding = rounding_named(attributes.get("rounding_mode", mode))
        attributes = {"grid": Grid(int(bits), *flags, rounding)}
    return Step(name, tuple(inputs), node.output[0], tuple(attributes.items()))

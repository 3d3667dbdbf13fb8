"""A file's steps as a module. Each product by a constant becomes one of our layers."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bnnjax import layers, quant
from bnnjax._core import _inputs
from bnnjax.arrays import QuantizedArray, pack
from bnnjax.compat.qonnx import _operators
from bnnjax.compat.qonnx._grid import Grid, OnGrid, Weights, unrepeated
from bnnjax.compat.qonnx._operators import MOVES
from bnnjax.compat.qonnx._reader import Contents, Step
from bnnjax.layers._nnx import frozen_layer, no_weights

_MOST_ELEMENTS = 2**31
_LAYER, _IN_STEPS = "layer", "in steps"  # the operators that only we have
_OTHER_BATCH = 7919  # multiplies the file's batch: no other axis is likely to be so long


class Network(nnx.Module):
    """`layers` holds the products and `constants` the other floats, both in the file's order."""

    def __init__(self, contents: Contents) -> None:
        shapes = _traced(contents, contents.steps)
        steps = [_with_open_batch(step, contents, shapes) for step in contents.steps]
        self._inputs, self._outputs = tuple(contents.inputs.items()), contents.outputs
        self._takes_any_batch = _takes_any_batch(contents, steps, shapes)
        builder = _Builder(contents.constants, shapes)
        for step in steps:
            builder.add(step)
        self._steps = tuple(_needed(builder.steps, contents.outputs))
        read = dict.fromkeys([*(n for step in self._steps for n in step.inputs), *self._outputs])
        constants = {name: builder.constants[name] for name in read if name in builder.constants}
        floats = {name: x for name, x in constants.items() if _inputs.is_float(x)}
        self.layers = nnx.List(builder.layers)
        self.constants = nnx.List(nnx.Variable(jnp.asarray(x)) for x in floats.values())
        self._float_names = tuple(floats)
        # Shapes and axes have to be known while tracing.
        self._integers = tuple(
            (name, tuple(x.reshape(-1).tolist()), x.shape, x.dtype)
            for name, x in constants.items()
            if name not in floats
        )

    def __call__(self, *inputs: _inputs.ArrayLike) -> Any:
        if len(inputs) != len(self._inputs):
            raise TypeError(f"This network takes {len(self._inputs)} inputs, got {len(inputs)}.")
        known: dict[str, Any] = {n: np.array(x, t).reshape(s) for n, x, s, t in self._integers}
        known |= {n: x[...] for n, x in zip(self._float_names, self.constants, strict=True)}
        for (name, (shape, dtype)), given in zip(self._inputs, inputs, strict=True):
            x = _inputs.as_array(given, f"The input {_inputs.shown(name)}")
            wanted = (*x.shape[:1], *shape[1:]) if self._takes_any_batch else shape
            if x.shape != wanted or x.ndim != len(shape):
                described = ("batch", *shape[1:]) if self._takes_any_batch else shape
                raise ValueError(
                    f"The input {_inputs.shown(name)} must have the shape "
                    f"[{', '.join(map(str, described))}], got {x.shape}."
                )
            known[name] = jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))
        for step in self._steps:
            known[step.output] = self._result(step, _operands(step, known))
        results = tuple(jnp.asarray(known[name]) for name in self._outputs)
        return results if len(results) > 1 else results[0]

    def _result(self, step: Step, operands: list[Any]) -> Any:
        if step.operator == _IN_STEPS:
            return _operators.call(_operators.in_steps, operands, step.attributes)
        if step.operator != _LAYER:
            return _operators.run(step.operator, operands, step.attributes)
        layer, (x,) = self.layers[dict(step.attributes)["index"]], operands
        return _operators.channels_last(layer, x) if isinstance(layer, layers.Conv) else layer(x)


def _operands(step: Step, known: Mapping[str, Any]) -> list[Any]:
    return [known[name] if name else None for name in step.inputs]


def _needed(steps: list[Step], outputs: Iterable[str]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if step.output in wanted:
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _traced(contents: Contents, steps: list[Step], factor: int = 1) -> dict[str, Any]:
    """Each value's shape and dtype, for `factor` times the file's batch. Nothing large is made."""

    def run(known: dict[str, Any]) -> dict[str, Any]:
        known = contents.constants | known
        for step in steps:
            try:
                y = _operators.run(step.operator, _operands(step, known), step.attributes)
                if math.prod(y.shape) >= _MOST_ELEMENTS * factor:
                    raise ValueError(f"its result would be absurdly large, of shape {y.shape}")
            except Exception as error:  # the operators leave their checks to NumPy and JAX
                raise ValueError(
                    f"the {step.operator} that gives {_inputs.shown(step.output)} is malformed or "
                    f"not supported ({_inputs.shown(repr(error))})"
                ) from error
            known[step.output] = y
        if missing := set(contents.outputs) - known.keys():
            raise ValueError(f"nothing computes its output {_inputs.shown(min(missing))}")
        shapes.update({name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in known.items()})
        return {}

    shapes: dict[str, Any] = {}
    given = {name: x for name, x in contents.constants.items() if _inputs.is_float(x)}
    for name, (shape, dtype) in contents.inputs.items():
        lengths = [(n or 1) * (1 if axis else factor) for axis, n in enumerate(shape)]
        given[name] = jax.ShapeDtypeStruct(lengths, dtype)  # type: ignore[assignment]
    jax.eval_shape(run, given)
    return shapes


def _varying(contents: Contents, steps: list[Step]) -> set[str]:
    """The values that depend on the input's elements."""
    names = set(contents.inputs)
    for step in steps:
        if step.operator != "Shape" and not names.isdisjoint(step.inputs):
            names.add(step.output)
    return names


def _with_open_batch(step: Step, contents: Contents, shapes: Mapping[str, Any]) -> Step:
    """Exporters write the batch into each Reshape. A 0 there stands for the operand's length."""
    if step.operator != "Reshape" or step.inputs[0] in contents.constants:
        return step
    before, after = (shapes[name].shape for name in (step.inputs[0], step.output))
    shape = np.ravel(contents.constants.get(step.inputs[1], []))
    if not shape.size or shape[0] <= 0 or before[:1] != after[:1] or 0 in after:
        return step
    contents.constants[name := f"{step.output} (shape)"] = np.array([0, *shape[1:]])
    return step._replace(inputs=(step.inputs[0], name), attributes=())


def _takes_any_batch(contents: Contents, steps: list[Step], shapes: Mapping[str, Any]) -> bool:
    """Whether every value keeps the batch as its first axis, or the file leaves the batch open."""
    if any(shape[:1] == (None,) for shape, _ in contents.inputs.values()):
        return True
    try:
        others = _traced(contents, steps, _OTHER_BATCH)
    except ValueError:
        return False
    return all(
        (own := shapes[name].shape) and others[name].shape == (own[0] * _OTHER_BATCH, *own[1:])
        for name in _varying(contents, steps)
    )


class _Builder:
    """Folds the steps that read only constants, and follows each `Quant` to its products."""

    def __init__(self, constants: Mapping[str, np.ndarray], shapes: Mapping[str, Any]) -> None:
        self.constants, self._shapes = dict(constants), shapes
        self.steps: list[Step] = []
        self.layers: list[nnx.Module] = []
        self._weights: dict[str, Weights] = {}
        # For a quantized activation: the name of what is rounded, how, and the scale after that.
        self._unrounded: dict[str, tuple[str, Any, float]] = {}

    def add(self, step: Step) -> None:
        if all(name in self.constants for name in step.inputs if name):
            return self._fold(step)
        are_known = all(name in self.constants for name in step.inputs[1:] if name)
        if are_known and self._add_layer(step):
            return None
        self.steps.append(step)
        name = f"{step.output} (unrounded)"
        if are_known and step.operator in ("Quant", "BipolarQuant"):
            self._note_quantizer(step, name)
        elif step.operator in MOVES and (found := self._unrounded.get(step.inputs[0])):
            self.steps.append(step._replace(inputs=(found[0], *step.inputs[1:]), output=name))
            self._unrounded[step.output] = name, *found[1:]

    def _fold(self, step: Step) -> None:
        operands, attributes = _operands(step, self.constants), step.attributes
        run = functools.partial(_operators.run, step.operator, attributes=attributes)
        self.constants[step.output] = np.asarray(run(operands))
        if step.operator in ("Quant", "BipolarQuant"):
            (x, scale, *zero), grid = operands, dict(attributes)["grid"]
            x = _operators.call(_operators.in_steps, operands, attributes) if zero else x
            self._weights[step.output] = Weights.of(grid, grid.levels(np, x), scale, *zero or [0])
        elif step.operator in MOVES.keys() - {"MaxPool"} and step.inputs[0] in self._weights:
            own = self._weights[step.inputs[0]]
            self._weights[step.output] = own.moved(lambda part: run([part, *operands[1:]]))

    def _note_quantizer(self, step: Step, name: str) -> None:
        """Notes a per-tensor `Quant`, so a later layer can take over its rounding and scale."""
        grid: Grid = dict(step.attributes)["grid"]
        scale, *zeros = (np.unique(self.constants[own]) for own in step.inputs[1:])
        zero = zeros[0] if zeros else np.zeros(1)
        is_same_shape = self._shapes[step.inputs[0]].shape == self._shapes[step.output].shape
        if not (grid.code and scale.size == zero.size == 1 and is_same_shape):
            return
        if not 0 < scale.item() < np.inf or (zero.any() and not _is_zero_point(zero, grid)):
            return
        is_in_steps = not zeros or (scale.item(), zero.item()) == (1, 0)
        if not is_in_steps:
            self.steps.append(step._replace(operator=_IN_STEPS, output=name))
        quantizer = quant.SteSign() if grid.is_bipolar else OnGrid(grid, int(zero.item()))
        self._unrounded[step.output] = (
            step.inputs[0] if is_in_steps else name,
            quantizer,
            scale.item(),
        )

    def _add_layer(self, step: Step) -> bool:
        attributes, x = dict(step.attributes), step.inputs[0]
        if step.operator not in ("MatMul", "Gemm", "Conv") or attributes.get("transA"):
            return False
        kernel, bias, *_ = *_operands(step._replace(inputs=step.inputs[1:]), self.constants), None
        is_conv = step.operator == "Conv"
        if not (is_conv or kernel.ndim == 2) or kernel.dtype != np.float32 or not kernel.size:
            return False
        order = (*range(2, kernel.ndim), 1, 0) if is_conv or attributes.get("transB") else (0, 1)
        factor = attributes.get("alpha", 1)
        *taps, depth, columns = kernel.transpose(order).shape
        if bias is not None:
            if math.prod(bias.shape[:-1]) != 1:
                return False
            bias = np.broadcast_to(bias.reshape(-1) * attributes.get("beta", 1), columns)

        settings: dict[str, Any] = {"use_bias": bias is not None, "precision": "highest"}
        settings["bias_init"] = lambda *_: jnp.asarray(bias)
        sizes = [depth, columns]
        if is_conv:
            groups, image = attributes.pop("group", 1), self._shapes[x].shape[2:]
            window = _operators.window_of(image, **{"kernel_shape": taps} | attributes)
            sizes = [depth * groups, columns, taps, window.strides]
            settings |= {"padding": window.padding, "kernel_dilation": window.dilation}
            settings["feature_group_count"] = groups
        x, settings["input_quantizer"], scale = self._unrounded.get(x, (x, None, 1))
        x, rows = self._flattened_with_channels_last(x, step.inputs[0])

        def arranged(part: np.ndarray) -> np.ndarray:
            return part.transpose(order)[rows]

        weights = self._weights.get(step.inputs[1])
        packed = weights and _packed(weights.moved(arranged), scale * factor)
        kind = layers.Conv if is_conv else layers.Linear
        if weights and packed is not None:
            own = quant.Uniform(weights.grid.bits)
            layer = frozen_layer(kind, packed, *sizes, kernel_quantizer=own, **settings)
        else:
            settings |= {"kernel_quantizer": None, "kernel_init": no_weights, "rngs": nnx.Rngs(0)}
            layer = kind(*sizes, **settings)
            layer._freeze(jnp.asarray(arranged(kernel) * np.float32(scale * factor)))
        self.steps.append(Step(_LAYER, (x,), step.output, (("index", len(self.layers)),)))
        self.layers.append(layer)
        return True

    def _flattened_with_channels_last(self, x: str, like: str) -> tuple[str, Any]:
        """Flattens an image channels-last instead, so that it stays packed.

        Returns the new input, and the matching order of the kernel's rows. Any other `x` is kept.
        """
        sources = {step.output: step for step in self.steps}
        source = sources.get(like)
        if not (source and source.operator in ("Flatten", "Reshape")):
            return x, ...
        image, flat = (self._shapes[name].shape for name in (source.inputs[0], like))
        before = sources.get(source.inputs[0])
        follows_conv = any(isinstance(layer, layers.Conv) for layer in self.layers)
        if flat != (image[0], math.prod(image[1:])) or not (follows_conv and before):
            return x, ...
        if len(image) < 3 or before.operator == "Transpose":
            return x, ...
        order, moved = (0, *range(2, len(image)), 1), f"{x} (channels last)"
        self.steps.append(Step("Transpose", sources[x].inputs[:1], moved, (("perm", order),)))
        self.steps.append(Step("Flatten", (moved,), name := f"{moved} (flat)"))
        return name, np.arange(flat[1]).reshape(1, *image[1:]).transpose(order).reshape(-1)


def _is_zero_point(zero: np.ndarray, grid: Grid) -> bool:
    return bool(grid.code and not grid.is_bipolar and grid.code.holds(zero).all())


def _packed(weights: Weights, factor: float) -> QuantizedArray | None:
    """The weights packed, or None if they are too wide or their scale varies along the sum."""
    grid, scale, zero = weights.grid, unrepeated(weights.scale), unrepeated(weights.zero_point)
    if not grid.code or any(math.prod(part.shape[:-1]) != 1 for part in (scale, zero)):
        return None
    scale = scale * np.float32(factor)
    if not (np.isfinite(weights.levels).all() and np.isfinite(scale).all() and (scale > 0).all()):
        return None
    codes = pack(weights.levels, grid.code.bits, grid.code.encoding, axis=-2)
    if not zero.any() or _is_zero_point(zero, grid):
        return QuantizedArray(codes, scale, np.int32(zero) if zero.any() else 0)
    return QuantizedArray(codes, scale, offset=-zero * scale)

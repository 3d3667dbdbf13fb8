"""One test per case that TVM, LiteRT and Larq produced. See vectors/README.md.

BNNJAX_VECTORS names another folder of the same format.
"""

import functools
import json
import os
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from bnnjax import layers, optim, quant
from bnnjax.arrays import QuantizedArray
from bnnjax.compat import tvm
from bnnjax.compat.larq import _keras_functions

FOLDER = Path(os.environ.get("BNNJAX_VECTORS") or Path(__file__).parents[1] / "vectors")

# Slow, because every case compiles a program of its own.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("xla_optimizer")]


def every_case(family):
    listing = FOLDER / f"{family}.json"
    cases = json.loads(listing.read_text())["cases"] if listing.exists() else []
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["case"])


@functools.cache
def archive(family):
    return np.load(FOLDER / f"{family}.npz")


def arrays(family, case, side):
    return {name: archive(family)[f"{case['case']}/{name}"] for name in case[side]}


def test_the_folder_holds_cases():
    assert any((FOLDER / f"{family}.json").exists() for family in ("tvm", "litert", "larq"))


@every_case("tvm")
def test_tvm(case):
    inputs, expected = arrays("tvm", case, "inputs"), arrays("tvm", case, "outputs")["out"]
    with jax.enable_x64(any(array.itemsize == 8 for array in (*inputs.values(), expected))):
        got = jax.jit(functools.partial(getattr(tvm, case["op"]), **case["params"]))(**inputs)
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


@every_case("litert")
def test_litert(case):
    op, params = case["op"], case["params"]

    def wrap(name, codes):
        spec = params[name]
        if "axis" not in spec:
            return QuantizedArray(codes, spec["scale"], spec["zero_point"])
        shape = [-1 if i == spec["axis"] % codes.ndim else 1 for i in range(codes.ndim)]
        return QuantizedArray(codes, *(np.reshape(spec[k], shape) for k in ("scale", "zero_point")))

    def run(inputs):
        out = dict(params["out"])
        if op == "quantize":
            return quant.quantize(inputs["x"], scale_axes=out.pop("axis", None), **out).codes
        if op == "dequantize":
            return quant.dequantize(wrap("x", inputs["x"]))
        if op == "requantize":
            return quant.requantize(wrap("x", inputs["x"]), **out).codes
        function = {"add": quant.add, "sub": quant.subtract, "mul": quant.multiply}[op]
        a, b = wrap("a", inputs["a"]), wrap("b", inputs["b"])
        return function(a, b, activation=params["activation"], **out).codes

    got = jax.jit(run)(arrays("litert", case, "inputs"))
    np.testing.assert_array_equal(got, arrays("litert", case, "outputs")["out"], strict=True)


@every_case("larq")
def test_larq(case):
    op = case["op"]
    run = run_bop if op == "Bop" else run_layer if op.startswith("Quant") else run_quantizer
    got = jax.jit(functools.partial(run, op, case["params"]))(**arrays("larq", case, "inputs"))
    for name, expected in arrays("larq", case, "outputs").items():
        tolerance = 1e-4 if run is run_layer and name != "y" else 1e-5
        np.testing.assert_allclose(
            got[name], expected, tolerance, tolerance, err_msg=name, strict=True
        )


def make_quantizer(spec):
    return spec and getattr(quant, spec["name"])(**{k: spec[k] for k in spec if k != "name"})


def run_quantizer(op, params, x, dy):
    y, pull_back = jax.vjp(make_quantizer({"name": op, **params}), x)
    return {"y": y, "dx": pull_back(dy)[0]}


def make_layer(op, params, channels, kernel, bias):
    options = {
        "input_quantizer": make_quantizer(params["input_quantizer"]),
        "kernel_quantizer": make_quantizer(params.get("kernel_quantizer")),
        "use_bias": params["use_bias"],
        "kernel_init": lambda key, shape, dtype: kernel.reshape(shape),
        "bias_init": lambda *_: bias,
        "rngs": types.SimpleNamespace(params=lambda: None),  # tracing a key would take longer
    }
    if op == "QuantDense":
        return layers.Linear(channels, params["units"], **options)
    filters, groups = params.get("filters"), params.get("groups", 1)
    if op == "QuantDepthwiseConv2D":
        multiplier, quantizer = kernel.shape[-1], make_quantizer(params["depthwise_quantizer"])
        filters, groups = channels * multiplier, channels
        options["kernel_quantizer"] = _keras_functions.for_depthwise(quantizer, multiplier)
    return layers.Conv(
        channels,
        filters,
        params["kernel_size"],
        params["strides"],
        padding=params["padding"],
        pad_value=params["pad_values"],
        kernel_dilation=params["dilation_rate"],
        feature_group_count=groups,
        **options,
    )


def run_layer(op, params, dy=None, **inputs):
    def apply(inputs):
        x = inputs["x"]
        return make_layer(op, params, x.shape[-1], inputs["kernel"], inputs.get("bias"))(x)

    if dy is None:
        return {"y": apply(inputs)}
    y, pull_back = jax.vjp(apply, inputs)
    return {"y": y, **{f"d{name}": gradient for name, gradient in pull_back(dy)[0].items()}}


def run_bop(op, params, w0, grads):
    optimizer = optim.bop(**params)

    def step(carry, gradient):
        w, state = carry
        updates, state = optimizer.update(gradient, state, w)
        w = optax.apply_updates(w, updates)
        return (w, state), {"w": w, "m": jax.tree.leaves(state)[0]}

    return jax.lax.scan(step, (w0, optimizer.init(w0)), grads)[1]

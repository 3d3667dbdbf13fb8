"""Vectors from LiteRT's reference kernels (pip install ai-edge-litert==2.4.1).

Each stored output came out of a one-operator model and equals the NumPy model below.
"""

import collections
import importlib.metadata
import itertools
import math

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import Draw, Family, parse_args

args = parse_args(__doc__)
draw = Draw(args.seed, 2)
family = Family(
    "litert",
    "ai-edge-litert",
    importlib.metadata.version("ai-edge-litert"),
    {"op_resolver": "BUILTIN_REF"},
)
F32 = np.float32
Q = collections.namedtuple("Q", "dtype scale zero_point axis", defaults=[None])
FLOAT = Q("float32", None, None)
ACTIVATIONS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
audit = collections.Counter()


def run(op, arrays, specs, activation=None, resolver=OpResolverType.BUILTIN_REF):
    """specs describes the inputs and then the output."""
    graph = schema.SubGraphT()
    graph.tensors = []
    shapes = [a.shape for a in arrays]
    for n, (shape, spec) in enumerate(
        zip([*shapes, np.broadcast_shapes(*shapes)], specs, strict=False)
    ):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{n}", list(shape)
        tensor.type = getattr(schema.TensorType, spec.dtype.upper())
        if spec.scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(spec.scale).tolist()
            tensor.quantization.zeroPoint = np.ravel(spec.zero_point).tolist()
            tensor.quantization.quantizedDimension = spec.axis or 0
        graph.tensors.append(tensor)
    node = schema.OperatorT()
    graph.inputs = node.inputs = list(range(len(arrays)))
    graph.outputs = node.outputs = [len(arrays)]
    if activation:
        name = op.capitalize() + "Options"
        node.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        node.builtinOptions = getattr(schema, name + "T")()
        node.builtinOptions.fusedActivationFunction = getattr(
            schema.ActivationFunctionType, activation
        )
        if op != "mul":
            node.builtinOptions.potScaleInt16 = False
    graph.operators = [node]
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, op.upper())
    model = schema.ModelT()
    model.version, model.operatorCodes = 3, [code]
    model.subgraphs, model.buffers = [graph], [schema.BufferT()]
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()), num_threads=1, experimental_op_resolver_type=resolver
    )
    interpreter.allocate_tensors()
    for n, array in enumerate(arrays):
        interpreter.set_tensor(n, array)
    interpreter.invoke()
    return interpreter.get_tensor(len(arrays))


# ---- NumPy models


def round_away(x):
    x = np.asarray(x, np.float64)
    return (np.sign(x) * np.floor(np.abs(x) + 0.5)).astype(np.int64)


def rescale(x, real, rounding):
    fraction, exponent = math.frexp(real)
    m = int(round_away(fraction * 2**31))
    if m == 2**31:
        m, exponent = m // 2, exponent + 1
    if rounding == "single":
        return (x * m + (1 << (30 - exponent))) >> (31 - exponent)
    high = ((x << max(exponent, 0)) * m + 2**30) >> 31  # ties go up
    n = max(-exponent, 0)
    return np.sign(high) * ((np.abs(high) + (1 << n >> 1)) >> n)  # ties go away from zero


def saturate(x, spec, activation="NONE"):
    x = x + spec.zero_point
    for bound, limit in zip(ACTIVATIONS[activation], (np.maximum, np.minimum), strict=False):
        if bound is not None:
            x = limit(x, spec.zero_point + round_away(F32(bound) / F32(spec.scale)))
    return np.clip(x, np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max).astype(spec.dtype)


def model_binary(op, a, b, specs, activation, rounding, mul_float=np.float64):
    qa, qb, qo = specs
    a, b = a.astype(np.int64) - qa.zero_point, b.astype(np.int64) - qb.zero_point
    if op == "mul":
        real = float(mul_float(qa.scale) * mul_float(qb.scale) / mul_float(qo.scale))
        return saturate(rescale(a * b, real, rounding), qo, activation)
    shift = 15 if qo.dtype == "int16" else 20
    common = 2 * max(qa.scale, qb.scale)
    a = rescale(a << shift, qa.scale / common, rounding)
    b = rescale(b << shift, qb.scale / common, rounding)
    total = a + b if op == "add" else a - b
    return saturate(rescale(total, common / (2**shift * qo.scale), rounding), qo, activation)


def along(values, spec, rank, dtype):
    values = np.asarray(values, dtype)
    if spec.axis is None:
        return values
    return values.reshape([-1 if n == spec.axis else 1 for n in range(rank)])


def model_quantize(x, spec):
    steps = round_away(x / along(spec.scale, spec, x.ndim, F32))
    return saturate(steps, spec._replace(zero_point=along(spec.zero_point, spec, x.ndim, int)))


def model_dequantize(x, spec):
    steps = x.astype(np.int64) - along(spec.zero_point, spec, x.ndim, int)
    return steps.astype(F32) * along(spec.scale, spec, x.ndim, F32)


def model_requantize(x, qi, qo, rounding):
    return saturate(rescale(x.astype(np.int64) - qi.zero_point, qi.scale / qo.scale, rounding), qo)


# ---- cases


def describe(spec):
    return {key: value for key, value in spec._asdict().items() if value is not None}


def make_spec(dtype, scale, spread=100):
    middle = 128 if dtype == "uint8" else 0
    zero_point = 0 if dtype == "int16" else middle + draw.int(-spread, spread)
    return Q(dtype, float(F32(scale)), zero_point)


def some_scale(dtype):
    return 2 ** draw.rng.uniform(-7, -4) / (256 if dtype == "int16" else 1)


def values(dtype, shape):
    info = np.iinfo(dtype)
    x = draw.ints(info.min, info.max, shape, dtype)
    if x.size >= 8:
        x.flat[draw.rng.permutation(x.size)[:2]] = info.min, info.max
    return np.asarray(x)


def every_value(dtype):
    if dtype == "int16":
        return values(dtype, draw.int(200, 300))
    x = np.arange(256).astype(dtype)
    return draw.rng.permutation(np.concatenate([x, values(dtype, draw.int(1, 60))]))


def binary_case(op, a, b, specs, activation, tag):
    got = run(op, [a, b], specs, activation)
    model = model_binary(op, a, b, specs, activation, "double")
    assert got.shape == np.shape(model), (op, specs, activation)
    assert np.array_equal(got, model), (op, specs, activation)
    audit[op, "stored"] += got.size
    audit[op, "stored, single rounding differs"] += int(
        (got != model_binary(op, a, b, specs, activation, "single")).sum()
    )
    params = dict(zip(("a", "b", "out"), map(describe, specs), strict=False), activation=activation)
    family.add(op, params, {"a": a, "b": b}, {"out": got}, f"{specs[2].dtype}_{tag}")


def broadcast_shapes(kind):
    n, h, w, c = draw.int(1, 3), draw.int(2, 5), draw.int(2, 6), draw.int(3, 9)
    pair = [
        ((n, h, w, c), (n, h, w, c)),
        ((n, h, w, c), (c,)),
        ((h * w, 1), (1, c)),
        ((h, w * c), ()),
        ((n, 1, w, c), (h, 1, c)),
        ((2, n, 1, w, 1), (1, h, 1, c)),
    ][kind % 6]
    return pair[:: draw.pick(1, -1)]


def binary_specs(op, dtype):
    sa, sb = some_scale(dtype), some_scale(dtype)
    reach = sa * sb * (20000 if dtype == "int16" else 80) if op == "mul" else sa + sb
    return [
        make_spec(dtype, sa, 50),
        make_spec(dtype, sb, 50),
        make_spec(dtype, reach * draw.rng.uniform(0.5, 1.5), 60),
    ]


def all_pairs(dtype):
    if dtype == "int16":
        return values(dtype, 2**16), values(dtype, 2**16)
    x = np.arange(256).astype(dtype)
    return np.repeat(x, 256), np.tile(x, 256)


for op, dtype in itertools.product(("add", "sub", "mul"), ("int8", "uint8", "int16")):
    for n, activation in enumerate(list(ACTIVATIONS) * 3 + ["NONE"] * 2):
        sa, sb = broadcast_shapes(n + n // 12 * 2)
        binary_case(
            op,
            values(dtype, sa),
            values(dtype, sb),
            binary_specs(op, dtype),
            activation,
            "same_shape" if sa == sb else "broadcast",
        )
    for ratio in (2, 4):  # power-of-two scales put many results exactly halfway
        s = 2.0 ** -draw.int(3, 6)
        near = 12 if op == "mul" else 60
        specs = [
            make_spec(dtype, s, 50),
            make_spec(dtype, s, 50),
            make_spec(dtype, ratio * (s * s if op == "mul" else s), 20),
        ]
        size = draw.int(100, 200)
        a, b = [(q.zero_point + draw.ints(-near, near, size, int)).astype(dtype) for q in specs[:2]]
        binary_case(op, a, b, specs, "NONE", "ties")
    # Look for inputs on which the integer recipe and plain float rounding part ways.
    found = 0
    for _ in range(40):
        specs, (a, b) = binary_specs(op, dtype), all_pairs(dtype)
        got = run(op, [a, b], specs, "NONE")
        assert np.array_equal(got, model_binary(op, a, b, specs, "NONE", "double")), (op, specs)
        audit[op, "swept"] += got.size
        audit[op, "swept, single rounding differs"] += int(
            (got != model_binary(op, a, b, specs, "NONE", "single")).sum()
        )
        ra, rb = [
            (x.astype(int) - q.zero_point) * q.scale for x, q in zip((a, b), specs, strict=False)
        ]
        real = {"add": ra + rb, "sub": ra - rb, "mul": ra * rb}[op]
        hard = got != saturate(round_away(real / specs[2].scale), specs[2])
        if op == "mul":
            narrow = got != model_binary(op, a, b, specs, "NONE", "double", F32)
            audit[op, "swept, float32 multiplier differs"] += int(narrow.sum())
            if narrow.any() and not audit[op, dtype, "multiplier case"]:
                audit[op, dtype, "multiplier case"] = 1
                keep = np.concatenate(
                    [np.flatnonzero(narrow)[:40], draw.ints(0, 2**16 - 1, draw.int(10, 40), int)]
                )
                binary_case(op, a[keep], b[keep], specs, "NONE", "float64_multiplier")
        if hard.any() and found < 2:
            found += 1
            keep = np.concatenate(
                [
                    draw.rng.permutation(np.flatnonzero(hard))[:60],
                    draw.ints(0, 2**16 - 1, draw.int(10, 40), int),
                ]
            )
            binary_case(op, a[keep], b[keep], specs, "NONE", "not_float_rounding")
        if args.audit:
            for resolver in (
                OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
                OpResolverType.BUILTIN,
            ):
                other = run(op, [a, b], specs, "NONE", resolver)
                audit[op, f"swept, {resolver.name} differs"] += int((other != got).sum())


def unary_case(op, x, qi, qo, model, tag):
    builtin = "quantize" if op == "requantize" else op
    got = run(builtin, [x], [qi, qo])
    assert got.dtype == model.dtype, (op, qi, qo)
    assert np.array_equal(got, model), (op, qi, qo)
    audit[op, "stored"] += got.size
    if args.audit:
        for resolver in (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.BUILTIN):
            other = run(builtin, [x], [qi, qo], resolver=resolver)
            audit[op, f"stored, {resolver.name} differs"] += int((other != got).sum())
    family.add(op, {"x": describe(qi), "out": describe(qo)}, {"x": x}, {"out": got}, tag)


def per_axis(dtype):
    shape = [draw.int(2, 6) for _ in range(draw.int(2, 4))]
    axis = draw.int(0, len(shape) - 1)
    specs = [make_spec(dtype, some_scale(dtype)) for _ in range(shape[axis])]
    return shape, Q(dtype, [q.scale for q in specs], [q.zero_point for q in specs], axis)


for dtype in ("int8", "uint8", "int16"):
    reach = 40000 if dtype == "int16" else 200
    for tag in ("random", "random", "ties", "ties", "near_ties", "near_ties"):
        q = make_spec(dtype, 2.0 ** -draw.int(0, 6) if tag == "ties" else some_scale(dtype))
        if tag == "random":
            x = draw.rng.uniform(-reach, reach, (draw.int(3, 9), draw.int(9, 20))) * q.scale
        else:
            halves = np.concatenate([np.arange(-6, 6), draw.ints(-120, 120, draw.int(30, 60), int)])
            x = ((halves + 0.5) * q.scale).astype(F32)
            x = np.concatenate(
                [
                    x,
                    np.nextafter(x, F32(np.inf)),
                    np.nextafter(x, F32(-np.inf)),
                    [0.0, -0.0, 1e6 * q.scale, -1e6 * q.scale],
                ]
            )
        x = x.astype(F32)
        unary_case("quantize", x, FLOAT, q, model_quantize(x, q), f"{dtype}_{tag}")
    for _ in range(3):
        q, x = make_spec(dtype, some_scale(dtype)), every_value(dtype)
        unary_case("dequantize", x, q, FLOAT, model_dequantize(x, q), dtype)
    for _ in range(2):
        shape, q = per_axis(dtype)
        x = draw.rng.normal(0, 2, shape).astype(F32)
        unary_case("quantize", x, FLOAT, q, model_quantize(x, q), f"{dtype}_per_axis")
        if dtype != "int16":
            x = values(dtype, shape)
            unary_case("dequantize", x, q, FLOAT, model_dequantize(x, q), f"{dtype}_per_axis")

for source, target in (
    ("int8", "int8"),
    ("uint8", "uint8"),
    ("int8", "uint8"),
    ("uint8", "int8"),
    ("int16", "int8"),
    ("int8", "int16"),
    ("int16", "int16"),
):
    widen = {"int16": 256}.get(source, 1) / {"int16": 256}.get(target, 1)
    ratios = [
        ("ties", 2),
        ("ties", 4),
        ("random", draw.rng.uniform(0.3, 1)),
        ("random", draw.rng.uniform(2, 6)),
    ]
    if source == target == "int8":
        ratios += [
            ("ties", 8),
            ("same_scale", 1),
            ("random", draw.rng.uniform(1, 2)),
            ("random", draw.rng.uniform(6, 40)),
        ]
    for tag, ratio in ratios:
        qi = make_spec(source, some_scale(source), 40)
        qo = make_spec(target, qi.scale * ratio * (1 if tag == "ties" else widen), 40)
        x = every_value(source)
        if source == "int16" and tag == "ties":
            x = x // 128
        model = model_requantize(x, qi, qo, "double")
        audit["requantize", "stored, single rounding differs"] += int(
            (model != model_requantize(x, qi, qo, "single")).sum()
        )
        unary_case("requantize", x, qi, qo, model, f"{source}_to_{target}_{tag}")

family.write(args)
if args.audit:
    for key in sorted(audit):
        print(*key, audit[key])

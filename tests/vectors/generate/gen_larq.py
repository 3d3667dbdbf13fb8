"""Vectors from Larq (pip install larq==0.14.0 tensorflow-cpu==2.15.1, Python 3.10 or 3.11).

Each stored output came out of Larq and agrees with the NumPy models below.
"""

import logging
import os

os.environ.update(
    NO_GCE_CHECK="true",
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_ENABLE_ONEDNN_OPTS="0",
    CUDA_VISIBLE_DEVICES="",
)

import larq
import numpy as np
import tensorflow as tf
from common import Draw, Family, correlate, parse_args

logging.getLogger("larq").setLevel(logging.ERROR)
tf.config.threading.set_intra_op_parallelism_threads(1)
args = parse_args(__doc__)
draw = Draw(args.seed, 3)
family = Family("larq", "larq", larq.__version__, {"tensorflow-cpu": tf.__version__})
F32 = np.float32


def spec(name, **params):
    return {"name": name, **params}


def make(quantizer):
    if quantizer is None:
        return None
    params = dict(quantizer)
    return getattr(larq.quantizers, params.pop("name"))(**params)


def check(got, model, what):
    assert got.shape == model.shape, what
    np.testing.assert_allclose(got, model, rtol=1e-5, atol=1e-5, err_msg=str(what))


def model_quantizer(q, x):
    """Returns the forward value and the factor applied to the incoming gradient."""
    if q is None:
        return x, np.ones_like(x)
    name, clip = q["name"], q.get("clip_value")
    sign = np.where(x < 0, F32(-1), F32(1))
    window = (np.abs(x) <= F32(np.inf if clip is None else clip)).astype(F32)
    if name == "SteSign":
        return sign, window
    if name == "SteHeaviside":
        return (x > 0).astype(F32), window
    if name == "ApproxSign":
        return sign, np.maximum(2 - 2 * np.abs(x), 0)
    if name == "SwishSign":
        z = q["beta"] * x.astype(np.float64)
        return sign, q["beta"] * (2 - z * np.tanh(z / 2)) / (1 + np.cosh(z))
    if name == "MagnitudeAwareSign":
        scale = np.abs(x).mean(axis=tuple(range(x.ndim - 1)))
        return scale * sign, scale * window
    if name == "SteTern":
        t = F32(0.7 * np.abs(x).mean() if q["ternary_weight_networks"] else q["threshold_value"])
        return sign * ((np.abs(x) >= t) & (x != 0)), window
    n = F32(2 ** q["k_bit"] - 1)
    if q["mode"] == "activations":
        return np.rint(np.clip(x, 0, 1) * n) / n, ((x >= 0) & (x <= 1)).astype(F32)
    t = np.tanh(x)
    peak = np.abs(t).max()
    unit = (t / (2 * peak) if peak else 0 * t) + F32(0.5)
    return 2 * (np.rint(unit * n) / n) - 1, (1 - t * t) / peak if peak else 0 * t


def quarters(shape, reach=6):
    """Multiples of 1/4: sums of these are exact in float32, and 0 and +-1 come up often."""
    return draw.ints(-reach, reach, shape, int).astype(F32) / 4


# ---- quantizers


def quantizer_case(q, x, tag):
    x = np.asarray(x, F32)
    dy = (draw.ints(1, 8, x.shape, int) * draw.rng.choice([-0.25, 0.25], x.shape)).astype(F32)
    source = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(source)
        y = make(q)(source)
    dx = tape.gradient(y, source, tf.constant(dy)).numpy()
    forward, factor = model_quantizer(q, x)
    check(y.numpy(), forward, (q, tag))
    check(dx, dy * factor, (q, tag, "gradient"))
    params = {key: value for key, value in q.items() if key != "name"}
    family.add(q["name"], params, {"x": x, "dy": dy}, {"y": y.numpy(), "dx": dx}, tag)


def edge_grid(q):
    edges = [1, 0.5, 2, 1e-30, q.get("clip_value") or 1, q.get("threshold_value") or 0.05]
    if q.get("mode") == "activations":
        n = 2 ** q["k_bit"] - 1
        edges += [(k + 0.5) / n for k in draw.rng.permutation(n)[:15]]
    edges = np.unique(np.array(edges, F32))
    edges = np.concatenate([edges, np.nextafter(edges, F32(9)), np.nextafter(edges, F32(0))])
    filler = draw.rng.uniform(-2.5, 2.5, draw.int(30, 70))
    return draw.rng.permutation(np.concatenate([edges, -edges, [0.0, -0.0, 4, -4], filler]))


def tern(threshold=0.05, adaptive=False, clip=1.0):
    return spec(
        "SteTern", threshold_value=threshold, ternary_weight_networks=adaptive, clip_value=clip
    )


def normal(*shape):
    return draw.rng.normal(0, 0.8, shape).astype(F32)


CLIPS = (1.0, draw.int(3, 9) / 10, None)
ELEMENTWISE = [
    *[spec(name, clip_value=c) for name in ("SteSign", "SteHeaviside") for c in CLIPS],
    spec("ApproxSign"),
    *[spec("SwishSign", beta=b) for b in (5.0, draw.int(4, 16) / 4, 10.0)],
    tern(),
    tern(0.5, clip=CLIPS[1]),
    tern(draw.int(1, 9) / 20, clip=None),
    tern(0.0),
    *[spec("DoReFa", k_bit=k, mode="activations") for k in (1, 2, 3, 4, 8)],
]
for q in ELEMENTWISE:
    quantizer_case(q, edge_grid(q), "edges")
for q in [
    *[spec("MagnitudeAwareSign", clip_value=c) for c in CLIPS],
    tern(adaptive=True),
    tern(adaptive=True, clip=None),
    *[spec("DoReFa", k_bit=k, mode="weights") for k in (1, 2, 3, 4, 8)],
]:
    quantizer_case(q, edge_grid(q), "edges")
    quantizer_case(q, quarters((draw.int(5, 12), draw.int(3, 7))), "matrix")
    quantizer_case(q, normal(3, draw.int(1, 3), draw.int(2, 5), draw.int(3, 6)), "kernel")
for q in (
    spec("MagnitudeAwareSign", clip_value=1.0),
    tern(adaptive=True),
    spec("DoReFa", k_bit=1, mode="weights"),
    spec("DoReFa", k_bit=2, mode="weights"),
):
    quantizer_case(q, np.zeros((draw.int(2, 9), draw.int(2, 9))), "all_zero")

# ---- layers

SIGN = spec("SteSign", clip_value=1.0)


def model_layer(op, params, x, kernel):
    if op == "QuantDense":
        return x @ kernel
    sizes, strides, rates = (list(params[k]) for k in ("kernel_size", "strides", "dilation_rate"))
    groups = params.get("groups", 1)
    if op == "QuantConv1D":
        x, kernel = x[:, None], kernel[None]
        sizes, strides, rates = [1, *sizes], [1, *strides], [1, *rates]
    if op == "QuantDepthwiseConv2D":
        groups, kernel = x.shape[-1], kernel.reshape(*sizes, 1, -1)
    before, after = [], []
    for n, k, s, d in zip(x.shape[1:3], sizes, strides, rates, strict=False):
        same = max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0)
        low, high = {
            "valid": (0, 0),
            "same": (same // 2, same - same // 2),
            "causal": ((k - 1) * d, 0),
        }[params["padding"]]
        before.append(low)
        after.append(high)
    y = correlate(x, kernel, strides, before + after, rates, groups, params["pad_values"])
    return y[:, 0] if op == "QuantConv1D" else y


def layer_case(op, shape, tag, xq=SIGN, wq=SIGN, use_bias=False, gradients=False, **params):
    key = "depthwise_quantizer" if op == "QuantDepthwiseConv2D" else "kernel_quantizer"
    layer = getattr(larq.layers, op)(
        input_quantizer=make(xq), use_bias=use_bias, **{key: make(wq)}, **params
    )
    x = quarters(shape)
    layer(x)
    weights = {
        name: quarters(tuple(w.shape))
        for name, w in zip(("kernel", "bias"), layer.weights, strict=False)
    }
    layer.set_weights(list(weights.values()))
    source = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(source)
        y = layer(source)
    inputs, outputs = {"x": x, **weights}, {"y": y.numpy()}
    qx, x_slope = (a.astype(np.float64) for a in model_quantizer(xq, x))
    qw, w_slope = (a.astype(np.float64) for a in model_quantizer(wq, weights["kernel"]))
    model = model_layer(op, params, qx, qw)
    check(outputs["y"], model + weights.get("bias", 0), (op, params))
    if gradients:
        inputs["dy"] = quarters(tuple(y.shape))
        grads = tape.gradient(y, [source, *layer.trainable_weights], tf.constant(inputs["dy"]))
        outputs.update(
            {"d" + name: g.numpy() for name, g in zip(["x", *weights], grads, strict=False)}
        )
        # The layer is linear in each quantized operand: test along one direction of each.
        u, v = (np.cos(np.arange(a.size)).reshape(a.shape) for a in (qx, qw))
        for got, direction, change in (
            (outputs["dx"], u, model_layer(op, {**params, "pad_values": 0}, u * x_slope, qw)),
            (outputs["dkernel"], v, model_layer(op, params, qx, v * w_slope)),
        ):
            assert np.isclose((got * direction).sum(), (inputs["dy"] * change).sum(), 1e-4, 1e-3)
        if use_bias:
            check(outputs["dbias"], inputs["dy"].reshape(-1, y.shape[-1]).sum(0), op)
    params = {**params, "use_bias": use_bias, "input_quantizer": xq, key: wq}
    family.add(op, params, inputs, outputs, tag)


def conv_case(op, tag, channels, kernel, padding, fill=0.0, strides=None, rates=None, **more):
    ones = [1] * len(kernel)
    strides, rates = strides or ones, rates or ones
    space = [
        (k - 1) * d + 1 + draw.int(1, 4 if len(kernel) == 2 else 12)
        for k, d in zip(kernel, rates, strict=False)
    ]
    if op == "QuantDepthwiseConv2D":
        more.setdefault("depth_multiplier", 1)
    else:
        more.setdefault("groups", 1)
        more["filters"] = more["groups"] * draw.int(2, 5)
    layer_case(
        op,
        (draw.int(1, 2), *space, channels),
        tag,
        kernel_size=kernel,
        strides=strides,
        dilation_rate=rates,
        padding=padding,
        pad_values=fill,
        **more,
    )


def ragged(low=2, high=70):
    n = draw.int(low, high)
    return n + (n % 32 == 0)


MIXED = [
    ("float_input", None, SIGN),
    ("float_kernel", SIGN, None),
    ("heaviside", spec("SteHeaviside", clip_value=1.0), SIGN),
    ("bireal", spec("ApproxSign"), spec("MagnitudeAwareSign", clip_value=1.0)),
    ("swish", spec("SwishSign", beta=5.0), spec("SwishSign", beta=5.0)),
    ("ternary", tern(0.5), tern(adaptive=True)),
    ("dorefa_a2", spec("DoReFa", k_bit=2, mode="activations"), SIGN),
    (
        "dorefa_a3w2",
        spec("DoReFa", k_bit=3, mode="activations"),
        spec("DoReFa", k_bit=2, mode="weights"),
    ),
]
PADDINGS = (("valid", 0.0), ("same", 0.0), ("same", 1.0))

for n, k in enumerate((1, 31, 32, 33, 64, ragged(), ragged(65, 140), ragged(200, 300))):
    layer_case(
        "QuantDense",
        (draw.int(1, 6), k),
        "binary",
        units=draw.int(1, 9),
        use_bias=n % 2 == 1,
        gradients=k < 100,
    )
layer_case("QuantDense", (2, draw.int(2, 4), ragged()), "rank3", units=draw.int(2, 9))
for tag, xq, wq in MIXED:
    layer_case(
        "QuantDense",
        (draw.int(2, 5), ragged(20, 50)),
        tag,
        xq,
        wq,
        True,
        True,
        units=draw.int(2, 7),
    )
    for fill in (0.0, 1.0):
        conv_case(
            "QuantConv2D",
            tag,
            ragged(3, 12),
            [3, 3],
            "same",
            fill,
            xq=xq,
            wq=wq,
            gradients=fill == 0,
        )
for padding, fill in PADDINGS:
    for op, plans in {
        "QuantConv2D": [
            ("plain", 32, [3, 3], {}),
            ("ragged", ragged(33, 70), [3, 3], {"use_bias": True}),
            ("few_channels", draw.int(1, 5), [5, 3], {"gradients": True}),
            ("pointwise", 64, [1, 1], {"strides": draw.pick([1, 1], [2, 2])}),
            ("even_kernel", ragged(2, 40), [2, 4], {}),
            ("strided", ragged(2, 20), [3, 3], {"strides": [2, 2], "gradients": True}),
            ("strided", ragged(2, 40), [3, 2], {"strides": draw.pick([1, 2], [3, 2], [2, 3])}),
            ("dilated", ragged(2, 40), [3, 3], {"rates": [2, 2]}),
            ("dilated", ragged(2, 40), [2, 3], {"rates": draw.pick([3, 1], [1, 2], [3, 2])}),
            ("grouped", 64, [3, 3], {"groups": 2}),
            ("grouped", 3 * ragged(2, 14), [3, 3], {"groups": 3, "strides": [2, 2]}),
        ],
        "QuantDepthwiseConv2D": [
            ("plain", ragged(2, 40), [3, 3], {"use_bias": True}),
            (
                "multiplier",
                ragged(2, 9),
                [3, 2],
                {"depth_multiplier": draw.int(2, 3), "gradients": True},
            ),
            ("strided", ragged(2, 20), [3, 3], {"strides": [2, 2]}),
            ("dilated", ragged(2, 20), [3, 3], {"rates": [2, 2]}),
        ],
        "QuantConv1D": [
            ("plain", ragged(), [3], {"use_bias": True, "gradients": True}),
            ("strided", 32, [4], {"strides": [draw.int(2, 3)]}),
            ("dilated", ragged(), [draw.int(2, 5)], {"rates": [draw.int(2, 3)]}),
        ],
    }.items():
        for tag, channels, kernel, more in plans:
            conv_case(op, tag, channels, kernel, padding, fill, **more)
conv_case("QuantConv2D", "pad_minus_one", ragged(), [3, 3], "same", -1.0)
conv_case("QuantConv1D", "causal", ragged(), [3], "causal", rates=[draw.int(1, 3)])
conv_case(
    "QuantDepthwiseConv2D",
    "bireal",
    ragged(2, 9),
    [3, 3],
    "same",
    1.0,
    xq=MIXED[3][1],
    wq=MIXED[3][2],
    depth_multiplier=2,
)

# ---- Bop


def bop_case(threshold, gamma, w, grads, tag):
    variable = tf.Variable(w)
    optimizer = larq.optimizers.Bop(threshold=threshold, gamma=gamma)
    weights, moments = [], []
    now, m = w, np.zeros_like(w)
    for g in grads:
        optimizer.apply_gradients([(tf.constant(g), variable)])
        weights.append(variable.numpy())
        moments.append(optimizer.get_slot(variable, "m").numpy())
        m = m + F32(gamma) * (g - m)
        kept = np.where(now < 0, F32(-1), F32(1))
        now = np.select([now * m > F32(threshold), now * m < F32(threshold)], [-kept, kept], F32(1))
        now = np.where((w == 0) & (len(weights) == 1), F32(1), now)
        assert np.array_equal(now, weights[-1]), tag
        assert np.array_equal(m, moments[-1]), tag
    family.add(
        "Bop",
        {"threshold": threshold, "gamma": gamma},
        {"w0": w, "grads": grads},
        {"w": np.stack(weights), "m": np.stack(moments)},
        tag,
    )


def binary(*shape):
    return draw.rng.choice(F32([-1, 1]), shape)


for threshold, gamma in ((1e-8, 1e-4), (1e-3, 1e-2), (0.1, draw.int(2, 8) / 10)):
    w = binary(draw.int(3, 9), draw.int(3, 9))
    bop_case(threshold, gamma, w, normal(draw.int(4, 7), *w.shape), "random")
for threshold, gamma in ((0.25, 1.0), (0.125, 0.5), (0.0, 1.0)):
    w = binary(draw.int(30, 60))
    bop_case(threshold, gamma, w, quarters((draw.int(3, 5), *w.shape), 2), "at_threshold")
w = quarters((draw.int(30, 60),), 3) * F32(0.9)
bop_case(0.05, 0.5, w, normal(3, *w.shape), "real_start")

family.write(args)

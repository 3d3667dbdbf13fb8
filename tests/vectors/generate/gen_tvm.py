"""Vectors from TVM's topi operators (pip install apache-tvm==0.27.0.post1).

Each stored output came out of compiled TVM code and equals the NumPy model below.
"""

import itertools

import numpy as np
import tvm
from common import Draw, Family, correlate, parse_args
from tvm import te, topi
from tvm.topi.nn.bitserial_util import bitpack

args = parse_args(__doc__)
draw = Draw(args.seed, 1)
family = Family("tvm", "apache-tvm", tvm.__version__, {"target": "llvm", "opt_level": 0})
WORDS = {"uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64}


def run(build, arrays, opt_level=0):
    # Level 0, because the default level gives wrong sums for many unipolar cases.
    holders = [te.placeholder(a.shape, str(a.dtype)) for a in arrays]
    out = build(*holders)
    target = tvm.target.Target({"kind": "llvm", "opt-level": opt_level})
    module = tvm.compile(te.create_prim_func([*holders, out]), target=target)
    result = tvm.runtime.tensor(np.zeros([int(n) for n in out.shape], str(out.dtype)))
    module(*[tvm.runtime.tensor(np.ascontiguousarray(a)) for a in arrays], result)
    return result.numpy()


def record(op, params, inputs, build, model, tag=None):
    got = run(build, list(inputs.values()))
    assert got.dtype == model.dtype, (op, params)
    assert np.array_equal(got, model), (op, params)
    audited = args.audit and op.startswith("bitserial")
    if audited and not np.array_equal(run(build, list(inputs.values()), 3), got):
        print("wrong at opt-level 3:", op, params)
    family.add(op, params, inputs, {"out": got}, tag)


# ---- NumPy models


def pack_msb_first(bits, axis, word):
    bits = np.moveaxis(bits, axis, -1).astype(np.uint64)
    bits = bits.reshape(*bits.shape[:-1], -1, WORDS[word])
    places = np.arange(WORDS[word], dtype=np.uint64)[::-1]
    return np.moveaxis((bits << places).sum(-1).astype(word), -1, axis)


def model_bitpack(x, bits, pack_axis, bit_axis, word):
    planes = [pack_msb_first((x.astype(np.int64) >> b) & 1, pack_axis, word) for b in range(bits)]
    return np.stack(planes, bit_axis)


def low_bits(x, bits):
    return x.astype(np.int64) % (1 << bits)


def weight_values(w, bits, unipolar):
    w = low_bits(w, bits)
    return 2 * w - (2**bits - 1) if unipolar else w


def signs_of_words(words):
    bits = (words[..., None] >> np.arange(32, dtype=np.uint32)) & 1
    return 2 * bits.reshape(len(words), -1).astype(np.int64) - 1


# ---- binarize_pack and binary_dense


def binarize_case(x, axis, tag=None):
    model = pack_msb_first(x >= 0, -1 if axis is None else axis, "uint32")
    record(
        "binarize_pack",
        {"axis": axis},
        {"data": x},
        lambda a: topi.nn.binarize_pack(a, axis),
        model,
        tag,
    )


def shape_with(rank, axis, size):
    shape = [draw.int(1, 4) for _ in range(rank)]
    shape[axis] = size
    return shape


for rank in (1, 2, 3, 4):
    for axis in (None, *range(rank)):
        shape = shape_with(rank, -1 if axis is None else axis, 32 * draw.int(1, 8 // rank))
        binarize_case((np.round(draw.rng.normal(size=shape) * 4) / 4).astype("float32"), axis)
for dtype in ("float32", "float16", "float64"):
    info = np.finfo(dtype)
    edges = [0.0, np.nan, np.inf, info.smallest_subnormal, info.tiny / 2, info.tiny, info.max, 1]
    edges = np.array(edges, dtype)
    for tag, pool in (
        ("zeros_inf", edges[[0, 2, 5, 6, 7]]),
        ("nan", edges[[1, 7]]),
        ("denormal", edges[[3, 4]]),
    ):
        x = draw.rng.choice(np.concatenate([pool, -pool]), (draw.int(2, 6), 32 * draw.int(1, 3)))
        binarize_case(x, 1, f"{tag}_{dtype}")
for dtype in ("int8", "int32"):
    binarize_case(draw.ints(-2, 2, (draw.int(2, 6), 64), dtype), 1, dtype)
one_hot = np.eye(64, dtype="float32")[draw.rng.permutation(64)[: draw.int(20, 40)]]
binarize_case(2 * one_hot - 1, None, "one_hot")

for words in (1, 2, 3, 4, 7, 8, draw.int(9, 20), draw.int(21, 40), draw.int(65, 130)):
    a = draw.ints(0, 2**32 - 1, (draw.int(1, 9), words), "uint32")
    b = draw.ints(0, 2**32 - 1, (draw.int(3, 12), words), "uint32")
    b[0], b[1] = a[0], ~a[0]  # the two extreme dot products
    model = (signs_of_words(a) @ signs_of_words(b).T).astype("float32")
    record("binary_dense", {}, {"data": a, "weight": b}, topi.nn.binary_dense, model)

# ---- bitpack


def bitpack_case(x, bits, pack_axis, bit_axis, word, tag=None):
    params = {"bits": bits, "pack_axis": pack_axis, "bit_axis": bit_axis, "pack_type": word}
    record(
        "bitpack",
        params,
        {"data": x},
        lambda a: bitpack(a, **params),
        model_bitpack(x, bits, pack_axis, bit_axis, word),
        tag,
    )


for bits, word, place in itertools.product((1, 2, 3, 4), WORDS, ("before", "after", "last")):
    rank = draw.int(1, 4)
    pack_axis = draw.int(0, rank - 1)
    bit_axis = {"before": draw.int(0, pack_axis), "after": pack_axis + 1, "last": rank}[place]
    shape = shape_with(rank, pack_axis, WORDS[word] * draw.int(1, 3))
    x = draw.ints(0, 2**bits - 1, shape, draw.pick("uint8", "int8", "int16", "int32"))
    bitpack_case(x, bits, pack_axis, bit_axis, word)
for bits, dtype in ((1, "int8"), (2, "int16"), (3, "int32"), (8, "int8")):
    x = draw.ints(-128, 127, (draw.int(2, 6), 64), dtype)
    bitpack_case(x, bits, 1, draw.int(0, 2), "uint32", "out_of_range")

# ---- bitserial_dense and bitserial_conv2d


def word_and_output(unipolar):
    """Leaves out the pairs for which TVM's signed sum wraps inside a narrow word."""
    pairs = list(itertools.product(WORDS, ("int16", "int32")))
    return draw.pick(*[p for p in pairs if not unipolar or WORDS[p[0]] >= int(p[1][3:])])


def dense_case(x, w, xb, wb, unipolar, word, out, tag=None):
    params = {
        "data_bits": xb,
        "weight_bits": wb,
        "pack_dtype": word,
        "out_dtype": out,
        "unipolar": unipolar,
    }
    exact = low_bits(x, xb) @ weight_values(w, wb, unipolar).T
    assert (tag == "int16_wrap") == bool((exact != exact.astype(out)).any())
    if tag == "prepacked":
        w = run(lambda a: bitpack(a, wb, 1, 1, word), [w])
    record(
        "bitserial_dense",
        params,
        {"data": x, "weight": w},
        lambda a, b: topi.nn.bitserial_dense(a, b, **params),
        exact.astype(out),
        tag,
    )


def conv_case(x, w, xb, wb, unipolar, word, out, strides, padding, tag=None):
    """One NHWC/HWIO problem, run and stored in both layouts."""
    pads = padding if len(padding) == 4 else padding * 2
    exact = correlate(low_bits(x, xb), weight_values(w, wb, unipolar), strides, pads)
    assert (tag == "int16_wrap") == bool((exact != exact.astype(out)).any())
    model = exact.astype(out)
    for layout, kernel_layout, op, data, kernel, expected in (
        ("NHWC", "HWIO", topi.nn.bitserial_conv2d_nhwc, x, w, model),
        (
            "NCHW",
            "OIHW",
            topi.nn.bitserial_conv2d_nchw,
            x.transpose(0, 3, 1, 2),
            w.transpose(3, 2, 0, 1),
            model.transpose(0, 3, 1, 2),
        ),
    ):
        params = {
            "strides": strides,
            "padding": padding,
            "activation_bits": xb,
            "weight_bits": wb,
            "data_layout": layout,
            "kernel_layout": kernel_layout,
            "pack_dtype": word,
            "out_dtype": out,
            "unipolar": unipolar,
        }
        record(
            "bitserial_conv2d",
            params,
            {"data": data, "weight": kernel},
            lambda a, b, op=op: op(a, b, strides, padding, xb, wb, word, out, unipolar),
            expected,
            layout.lower() + (f"_{tag}" if tag else ""),
        )


def codes(bits, shape):
    return draw.ints(0, 2**bits - 1, shape, "uint8")


GRID = list(itertools.product((1, 2, 3, 4), (1, 2, 3), (True, False)))
for xb, wb, unipolar in GRID * 2:
    word, out = word_and_output(unipolar)
    k = WORDS[word] * draw.int(1, 4)
    dense_case(
        codes(xb, (draw.int(1, 6), k)), codes(wb, (draw.int(1, 9), k)), xb, wb, unipolar, word, out
    )
for n, (xb, wb, unipolar) in enumerate(GRID):
    word, out = word_and_output(unipolar)
    channels = WORDS[word] * draw.int(1, 1 if word == "uint64" else 2)
    kh, kw = draw.pick((1, 1), (3, 3), (3, 3), (2, 3), (3, 1), (1, 4), (2, 2))
    x = codes(xb, (draw.int(1, 2), kh + draw.int(0, 4), kw + draw.int(1, 4), channels))
    w = codes(wb, (kh, kw, channels, draw.int(1, 6)))
    padding = [
        [0, 0],
        [draw.int(1, 2), draw.int(0, 2)],
        [int(p) for p in draw.rng.permutation([0, 1, 2, 3])],
    ][n % 3]
    conv_case(
        x,
        w,
        xb,
        wb,
        unipolar,
        word,
        out,
        draw.pick([1, 1], [1, 1], [2, 2], [1, 2], [2, 1], [3, 2]),
        padding,
    )
for unipolar in (True, False):
    dense_case(
        codes(2, (draw.int(2, 5), 96)),
        codes(2, (draw.int(3, 7), 96)),
        2,
        2,
        unipolar,
        "uint32",
        "int32",
        "prepacked",
    )
    dense_case(
        draw.ints(-9, 9, (draw.int(2, 5), 64), "int8"),
        draw.ints(-9, 9, (draw.int(2, 7), 64), "int8"),
        2,
        1,
        unipolar,
        "uint32",
        "int16",
        "out_of_range",
    )
    k = 32 * draw.int(16, 24)
    dense_case(
        12 + codes(2, (2, k)), 6 + codes(1, (3, k)), 4, 3, unipolar, "uint32", "int16", "int16_wrap"
    )
    conv_case(
        draw.ints(-9, 9, (1, draw.int(3, 6), draw.int(3, 6), 32), "int8"),
        draw.ints(-9, 9, (3, 3, 32, draw.int(2, 5)), "int8"),
        2,
        2,
        unipolar,
        "uint32",
        "int16",
        [1, 1],
        [1, 1],
        "out_of_range",
    )
    conv_case(
        12 + codes(2, (1, draw.int(3, 5), draw.int(3, 5), 64)),
        6 + codes(1, (3, 3, 64, 2)),
        4,
        3,
        unipolar,
        "uint32",
        "int16",
        [1, 1],
        [1, 1],
        "int16_wrap",
    )

family.write(args)

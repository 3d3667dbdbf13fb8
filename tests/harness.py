"""Runs one product on one back end and holds it to the NumPy reference."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import reference

import bnnjax as bnn
from bnnjax._core._stages import Scale, Threshold
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul

# A kind of operand is (bits, encoding) if packed, and the name of a dtype if plain.
BINARY = (1, "bipolar")
TERNARY = (2, "signed")
CODES = [(bits, encoding) for bits in range(1, 9) for encoding in reference.ENCODINGS]
PLAIN = ["int8", "uint8", "float32", "bfloat16", "float16"]
STAGES = ["sums", "scale", "threshold"]
STAGED = {"matmul": staged_matmul, "conv": staged_conv}

# A float sum may be off by this much of the sum of its terms' magnitudes, plus the final rounding.
FLOAT_TOLERANCE = 1e-6


def kind_id(value):
    """A readable pytest id."""
    is_code = isinstance(value, tuple) and value in CODES
    return f"{value[1]}{value[0]}" if is_code else str(value).replace(" ", "")


def is_float(kind):
    return "float" in kind


def random_operand(rng, shape, kind, axis=-1):
    """Random values, and the operand that holds them, packed by the reference."""
    if isinstance(kind, tuple):
        values = rng.choice(reference.levels(*kind), shape)
        words = jnp.asarray(reference.words(values, *kind, axis))
        return values, bnn.PackedArray(words, shape[axis], *kind, axis)
    if is_float(kind):
        values = rng.normal(size=shape).astype(jnp.dtype(kind))
    else:
        values = rng.integers(np.iinfo(kind).min, np.iinfo(kind).max + 1, shape).astype(kind)
    return values.astype(np.float64), jnp.asarray(values)


def check_matmul(implementation, shape, lhs=BINARY, rhs=BINARY, stage="sums"):
    """`shape` is (*batch, K, N)."""
    _check("matmul", implementation, shape[:-1], shape[-2:], lhs, rhs, stage, {})


def check_conv(implementation, image, kernel, lhs=BINARY, rhs=BINARY, stage="sums", **options):
    """`image` and `kernel` are shapes; `options` are those of `bnn.conv`."""
    _check("conv", implementation, image, kernel, lhs, rhs, stage, options)


def _check(op, implementation, lhs_shape, rhs_shape, lhs, rhs, stage, options):
    rng = np.random.default_rng([*lhs_shape, *rhs_shape])
    a_values, a = random_operand(rng, lhs_shape, lhs)
    b_values, b = random_operand(rng, rhs_shape, rhs, axis=-2)
    sums = getattr(reference, op)(a_values, b_values, **options)
    slack = np.zeros_like(sums)
    if is_float(lhs):
        positive = {k: abs(v) if k == "pad_value" else v for k, v in options.items()}
        slack = FLOAT_TOLERANCE * getattr(reference, op)(abs(a_values), abs(b_values), **positive)

    def run(make_stage, *vectors):
        def call(a, b, *vectors):
            return STAGED[op](a, b, make_stage(*vectors), implementation, **options)

        return jax.jit(call)(a, b, *vectors)

    channels = rhs_shape[-1]
    if stage == "sums":
        _assert_within(run(lambda: None), sums, slack, lhs if is_float(lhs) else "int32")
    elif stage == "threshold":
        # Sums that do occur, so that ties are tested.
        rows = sums.reshape(-1, channels) if sums.size else np.zeros((1, channels))
        threshold = rows[rng.integers(len(rows), size=channels), np.arange(channels)]
        threshold = threshold.astype("float32" if is_float(lhs) else "int32")
        flip = rng.random(channels) < 0.5
        got = np.asarray(run(Threshold.of, threshold, flip))
        expected = reference.words((sums >= threshold) != flip, 1, "unsigned")
        undecided = reference.words(abs(sums - threshold) < slack, 1, "unsigned")
        chex.assert_type(got, np.uint32)
        np.testing.assert_array_equal(got | undecided, expected | undecided, strict=True)
    else:  # "scale", or the name of the dtype to scale into
        dtype = "float32" if stage == "scale" else stage
        scale, bias = rng.normal(size=(2, channels)).astype(np.float32)
        got = run(lambda *vectors: Scale.of(*vectors, dtype), scale, bias)
        rounding = np.finfo(np.float32).eps * (abs(sums * scale) + abs(bias))
        _assert_within(got, sums * scale + bias, slack * abs(scale) + rounding, dtype)


def _assert_within(got, expected, slack, dtype):
    assert (got.shape, got.dtype) == (expected.shape, jnp.dtype(dtype))
    got = np.asarray(got).astype(np.float64)
    if dtype == "int32":
        np.testing.assert_array_equal(got, expected)
    else:
        info = jnp.finfo(dtype)
        allowed = slack + float(info.eps) * abs(expected) + float(info.smallest_subnormal)
        np.testing.assert_array_less(abs(got - expected), allowed)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)

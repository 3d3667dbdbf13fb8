"""Runs one product with block scales on one back end, and holds it to the NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import reference
from harness import FLOAT_TOLERANCE, STAGED, is_float, random_operand

import bnnjax as bnn
from bnnjax._core._stages import Scale


def random_blocks(rng, shape, kind, axis, size, parts, exact):
    """Real values, a bound on the magnitude of their terms, and the `QuantizedArray`.

    `parts` names what it has beside float32 scales: "float16", "zero_point", "offset". With no
    `size` there is one scale for each row or column. If `exact`, the parts are small multiples of
    a half, so that no product or sum rounds.
    """
    values, codes = random_operand(rng, shape, kind, axis)
    length, of_parts = shape[axis], list(shape)
    of_parts[axis] = -(-length // size) if size else 1
    dtype = np.float16 if "float16" in parts else np.float32

    def reals():
        drawn = rng.integers(-2, 3, of_parts) / 2 if exact else rng.normal(size=of_parts)
        return drawn.astype(dtype)

    given = {"scale": reals() if size else abs(reals()) + dtype(0.5)}
    if "zero_point" in parts:
        given["zero_point"] = rng.integers(values.min(), values.max() + 1, of_parts)
    if "offset" in parts:
        given["offset"] = reals()
    scale, zero_point, offset = (
        reference.spread(given.get(name, np.zeros(of_parts)), size or length, length, axis)
        for name in ("scale", "zero_point", "offset")
    )
    scaled = scale * (values - zero_point)
    return (
        scaled + offset,
        abs(scaled) + abs(offset),
        bnn.QuantizedArray(codes, **given, block_size=size),
    )


def check(
    op,
    implementation,
    lhs_shape,
    rhs_shape,
    lhs="int8",
    rhs=(4, "signed"),
    size=32,
    parts=(),
    lhs_size=None,
    lhs_parts=None,
    exact=False,
    dtype=None,
    **options,
):
    """The activations are scaled if `lhs_size` or `lhs_parts` is given. `dtype` adds a `Scale`."""
    rng = np.random.default_rng([*lhs_shape, *rhs_shape])
    if lhs_size or lhs_parts is not None:
        a_values, a_bound, a = random_blocks(
            rng, lhs_shape, lhs, -1, lhs_size, lhs_parts or (), exact
        )
    else:
        a_values, a = random_operand(rng, lhs_shape, lhs)
        if exact and is_float(lhs):
            a_values, a = np.rint(2 * a_values), jnp.rint(2 * a)
        a_bound = abs(a_values)
    b_values, b_bound, b = random_blocks(rng, rhs_shape, rhs, -2, size, parts, exact)
    expected = getattr(reference, op)(a_values, b_values, **options)
    positive = {k: abs(v) if k == "pad_value" else v for k, v in options.items()}
    slack = FLOAT_TOLERANCE * getattr(reference, op)(a_bound, b_bound, **positive)

    def call(a, b, *vectors):
        stage = Scale.of(*vectors, dtype) if vectors else None
        return STAGED[op](a, b, stage, implementation, **options)

    vectors = rng.normal(size=(2, rhs_shape[-1])).astype(np.float32) if dtype else ()
    got = jax.jit(call)(a, b, *vectors)
    if dtype:
        scale, bias = vectors
        rounding = np.finfo(np.float32).eps * (2 * abs(expected * scale) + abs(bias))
        expected, slack = expected * scale + bias, slack * abs(scale) + rounding
    result_dtype = jnp.dtype(dtype or (lhs if is_float(lhs) else "float32"))
    assert (got.shape, got.dtype) == (expected.shape, result_dtype)
    got, info = np.asarray(got).astype(np.float64), jnp.finfo(result_dtype)
    if exact:
        np.testing.assert_array_equal(got, expected.astype(result_dtype).astype(np.float64))
    else:
        allowed = slack + float(info.eps) * abs(expected) + float(info.smallest_subnormal)
        np.testing.assert_array_less(abs(got - expected), allowed)

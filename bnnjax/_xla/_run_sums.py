"""Integer activations, or a few rows of bfloat16, by weights with block scales.

Each run's products are summed by a dot, which is exact for so few small integers. A GPU or a TPU
does it in one pass of its matrix units, as int8 or bfloat16, and any other device in float32.
Only 8-bit bipolar codes with a zero point need float32 everywhere. A loop takes a chunk of runs at
a time, so that neither every run's sums nor all the weights are unpacked at once.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from bnnjax._core._bits import WORD_BITS, unpack_values, word_count
from bnnjax._core._blocks import block_count, cut, repeated
from bnnjax._core._code import EXACT_IN_BFLOAT16, EXACT_IN_FLOAT32, INT8, Code
from bnnjax._core._problem import Conv, Operands, Product, Target

# The most runs in a chunk, and the most sums that they may make together. A CPU adds a chunk's runs
# one after another, so few of them keep the error small. Other devices add in trees, and pay for
# every step of a loop.
_CPU_LIMITS = 8, 2**20
_OTHER_LIMITS = 128, 2**26
_SYMBOLIC_ROWS = 256  # assumed when the batch is not known
_WITH_MATRIX_UNITS = "cuda", "tpu"


def is_faster_for_floats(problem: Product, target: Target, x: jax.Array) -> bool:
    """Whether `sums` can take these float activations, and would beat dequantizing the weights."""
    if problem.blocks is None or isinstance(problem, Conv) or problem.lhs != jnp.bfloat16:
        return False
    # Up to here, the runs' sums and bfloat16 weights take no more memory than float32 weights.
    is_few = isinstance(x.shape[0], int) and 2 * x.shape[0] <= _length(problem)
    return is_few and _dot_dtype(problem, target) == jnp.bfloat16


def sums(problem: Product, target: Target, operands: Operands) -> jax.Array:
    shape = problem.sums_shape(operands)
    by_run = _activations_by_run(problem, operands) | _weights_by_run(problem, operands)
    runs, rows = by_run["lhs"].shape[:2]
    most_runs, most_sums = _CPU_LIMITS if target.platform == "cpu" else _OTHER_LIMITS
    per_run = max(rows if isinstance(rows, int) else _SYMBOLIC_ROWS, _length(problem)) * shape[-1]
    steps = block_count(runs, max(min(most_runs, most_sums // per_run), 1))
    if steps == 1:
        return _scaled_sums(problem, target, by_run).reshape(shape)

    @jax.checkpoint  # or a gradient with respect to the scales would keep every run's sums
    def add(carry: tuple[jax.Array, jax.Array], chunk: Operands) -> tuple[tuple, None]:
        total, lost = carry
        term = _scaled_sums(problem, target, chunk)
        return (total + term, lost + lax.stop_gradient(_rounding_error(total, term))), None

    chunks = {name: cut(x, 0, steps, block_count(runs, steps)) for name, x in by_run.items()}
    # Under shard_map, the total must vary over the same mesh axes as the terms.
    zeros = jnp.zeros_like(
        _scaled_sums(problem, target, {name: x[0] for name, x in chunks.items()})
    )
    total, lost = lax.scan(add, (zeros, zeros), chunks)[0]
    return (total + jnp.where(jnp.isfinite(lost), lost, 0)).reshape(shape)


def _rounding_error(a: jax.Array, b: jax.Array) -> jax.Array:
    """What `a + b` loses, exactly (Knuth's two-sum)."""
    total = a + b
    from_b = total - a
    return (a - (total - from_b)) + (b - from_b)


def _length(problem: Product) -> int:
    """The elements in a whole run."""
    assert problem.blocks is not None
    return min(problem.blocks.size, problem.depth)


def _groups(problem: Product) -> int:
    return problem.groups if isinstance(problem, Conv) else 1


def _activations_by_run(problem: Product, operands: Operands) -> dict[str, jax.Array]:
    """`code - zero_point` as [runs, rows, groups, length], and any scales with a length of 1."""
    groups, length = _groups(problem), _length(problem)
    runs, x = block_count(problem.depth, length), operands["lhs"]
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, groups * problem.depth, -1)
    if problem.lhs_code is not None:
        x = x.astype(jnp.int16)
    x = x.reshape(*x.shape[:-1], groups, problem.depth)
    if (zero_point := operands.get("lhs_zero_point")) is not None:
        zero_point = zero_point.astype(jnp.int16).reshape(*x.shape[:-1], runs)
        x -= repeated(zero_point, length, problem.depth, -1)

    def by_run(x: jax.Array, pad_value: float, length: int) -> jax.Array:
        taps = 1
        if isinstance(problem, Conv):
            x, taps = problem.window.patches(x, pad_value), problem.window.taps
        x = x.reshape(-1, taps, groups, x.shape[-1] // groups)
        return lax.collapse(cut(x, -1, runs, length).transpose(1, 3, 0, 2, 4), 0, 2)

    x, pad_value = lax.collapse(x, -2), problem.pad_value if isinstance(problem, Conv) else 0
    if "lhs_scale" not in operands:
        return {"lhs": by_run(x, pad_value, length)}
    # A real pad value is the code 1 under that scale.
    return {"lhs": by_run(x, 1, length), "lhs_scale": by_run(operands["lhs_scale"], pad_value, 1)}


def _weights_by_run(problem: Product, operands: Operands) -> dict[str, jax.Array]:
    """The words as [runs, bits * words, columns], and the parts as [runs, 1, columns]."""
    assert problem.blocks is not None
    length, columns = _length(problem), operands["rhs"].shape[-1]
    runs = block_count(problem.depth, length)
    words = operands["rhs"].reshape(-1, problem.rhs.bits, word_count(problem.depth), columns)
    if problem.blocks.size < WORD_BITS:  # two runs share a word
        halves = jnp.stack([words, words >> (WORD_BITS // 2)], 3)
        words = lax.collapse(halves, 2, 4)[:, :, :runs]
    words = cut(words, 2, runs, word_count(length)).swapaxes(1, 2)
    by_run = {"rhs": lax.collapse(lax.collapse(words, 2, 4), 0, 2)}
    for name in problem.blocks.parts:
        if name.startswith("rhs"):
            part = repeated(
                operands[name], problem.blocks.rhs_size // problem.blocks.size, runs, -2
            )
            by_run[name] = part.reshape(-1, 1, columns)
    return by_run


def _scaled_sums(problem: Product, target: Target, chunk: Operands) -> jax.Array:
    """What a chunk of runs adds to the result: [rows, groups, columns / groups]."""

    def by_group(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32).reshape(*x.shape[:2], _groups(problem), -1)

    a = chunk["lhs"].astype(jnp.float32)
    b = by_group(unpack_values(chunk["rhs"], problem.rhs, _length(problem), -2))
    if "rhs_zero_point" in chunk:
        b -= by_group(chunk["rhs_zero_point"])
    terms = _dots(problem, target, a, b) * by_group(chunk["rhs_scale"])
    if "rhs_offset" in chunk:
        terms += a.sum(-1, keepdims=True) * by_group(chunk["rhs_offset"])
    if "lhs_scale" in chunk:
        terms *= chunk["lhs_scale"]
    return terms.sum(0)


def _ranges(problem: Product) -> list[tuple[int, int]]:
    """The ends of `code - zero_point`, for each operand that holds integers."""
    assert problem.blocks is not None
    return [
        code.centred_range(f"{side}_zero_point" in problem.blocks.parts)
        for side, code in [("lhs", problem.lhs_code), ("rhs", problem.rhs)]
        if code is not None
    ]


def _dot_dtype(problem: Product, target: Target) -> DTypeLike:
    """The narrowest dtype that holds both operands, or float32 without matrix units."""
    if target.platform not in _WITH_MATRIX_UNITS:
        return jnp.float32
    ends = [end for ends in _ranges(problem) for end in ends]
    if problem.lhs_code is not None and INT8.holds(ends).all():
        return jnp.int8
    return jnp.bfloat16 if max(map(abs, ends)) <= EXACT_IN_BFLOAT16 else jnp.float32


def _dots(problem: Product, target: Target, a: jax.Array, b: jax.Array) -> jax.Array:
    """a [runs, rows, groups, length] by b [runs, length, groups, columns], in float32.

    A sum of integers is rounded at most once.
    """
    if a.shape[-1] == 1:
        return a * b
    dtype = _dot_dtype(problem, target)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            "rmgk,rkgn->rmgn",
            a.astype(dtype),
            b.astype(dtype),
            precision="highest" if dtype == jnp.float32 else "default",
            preferred_element_type=jnp.int32 if dtype == jnp.int8 else jnp.float32,
        ).astype(jnp.float32)

    # Zero points can double the range of 8-bit bipolar codes, and float32 then holds fewer terms.
    most = EXACT_IN_FLOAT32 // math.prod(max(map(abs, ends)) for ends in _ranges(problem))
    pieces = [dot(a[..., k : k + most], b[:, k : k + most]) for k in range(0, a.shape[-1], most)]
    if len(pieces) == 1:
        return pieces[0]
    return jnp.stack(pieces).sum(0, dtype=jnp.int32).astype(jnp.float32)

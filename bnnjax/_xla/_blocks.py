"""Integer activations by weights with block scales.

Each run's products are summed by a float32 dot, which is exact for so few small integers. A loop
takes a chunk of runs at a time, so that neither every run's sums nor all the weights are unpacked
at once.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from bnnjax._core._bits import WORD_BITS, unpack_values, word_count
from bnnjax._core._blocks import block_count, cut, repeated
from bnnjax._core._code import EXACT_IN_FLOAT32, Code
from bnnjax._core._problem import Conv, Operands, Product, Target

# The most runs in a chunk, and the most sums that they may make together. A CPU adds a chunk's runs
# one after another, so few of them keep the error small. Other devices add in trees, and pay for
# every step of a loop.
_CPU_LIMITS = 8, 2**20
_OTHER_LIMITS = 128, 2**26
_SYMBOLIC_ROWS = 256  # assumed when the batch is not known


def sums(problem: Product, target: Target, operands: Operands) -> jax.Array:
    shape = problem.sums_shape(operands)
    by_run = _activations_by_run(problem, operands) | _weights_by_run(problem, operands)
    runs, rows = by_run["lhs"].shape[:2]
    most_runs, most_sums = _CPU_LIMITS if target.platform == "cpu" else _OTHER_LIMITS
    per_run = max(rows if isinstance(rows, int) else _SYMBOLIC_ROWS, _length(problem)) * shape[-1]
    steps = block_count(runs, max(min(most_runs, most_sums // per_run), 1))
    if steps == 1:
        return _scaled_sums(problem, by_run).reshape(shape)

    @jax.checkpoint  # or a gradient with respect to the scales would keep every run's sums
    def add(carry: tuple[jax.Array, jax.Array], chunk: Operands) -> tuple[tuple, None]:
        total, lost = carry
        term = _scaled_sums(problem, chunk)
        return (total + term, lost + lax.stop_gradient(_rounding_error(total, term))), None

    chunks = {name: cut(x, 0, steps, block_count(runs, steps)) for name, x in by_run.items()}
    # Under shard_map, the total must vary over the same mesh axes as the terms.
    zeros = jnp.zeros_like(_scaled_sums(problem, {name: x[0] for name, x in chunks.items()}))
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
    x = x.astype(jnp.int16).reshape(*x.shape[:-1], groups, problem.depth)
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


def _scaled_sums(problem: Product, chunk: Operands) -> jax.Array:
    """What a chunk of runs adds to the result: [rows, groups, columns / groups]."""

    def by_group(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32).reshape(*x.shape[:2], _groups(problem), -1)

    a = chunk["lhs"].astype(jnp.float32)
    b = by_group(unpack_values(chunk["rhs"], problem.rhs, _length(problem), -2))
    if "rhs_zero_point" in chunk:
        b -= by_group(chunk["rhs_zero_point"])
    terms = _exact_dots(problem, a, b) * by_group(chunk["rhs_scale"])
    if "rhs_offset" in chunk:
        terms += a.sum(-1, keepdims=True) * by_group(chunk["rhs_offset"])
    if "lhs_scale" in chunk:
        terms *= chunk["lhs_scale"]
    return terms.sum(0)


def _exact_dots(problem: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    """a [runs, rows, groups, length] by b [runs, length, groups, columns], rounded at most once."""
    assert problem.blocks is not None
    assert problem.lhs_code is not None
    if a.shape[-1] == 1:
        return a * b
    largest = math.prod(
        max(map(abs, code.centred_range(zero_point in problem.blocks.parts)))
        for code, zero_point in [
            (problem.lhs_code, "lhs_zero_point"),
            (problem.rhs, "rhs_zero_point"),
        ]
    )
    # Zero points can double the range of 8-bit bipolar codes, and float32 then holds fewer terms.
    most = EXACT_IN_FLOAT32 // largest
    pieces = [
        jnp.einsum("rmgk,rkgn->rmgn", a[..., k : k + most], b[:, k : k + most], precision="highest")
        for k in range(0, a.shape[-1], most)
    ]
    if len(pieces) == 1:
        return pieces[0]
    return jnp.stack(pieces).sum(0, dtype=jnp.int32).astype(jnp.float32)

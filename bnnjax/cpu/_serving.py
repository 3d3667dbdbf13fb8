"""The calls of a model that is being served, as ffi/serving.h reads them."""

import ctypes
from collections.abc import Sequence

import jax
import numpy as np

from bnnjax._core._attention import Pages, Pieces, SoftmaxAttention
from bnnjax._core._blocks import block_count
from bnnjax._core._dense import GATES, Dense
from bnnjax._core._gradient import Transposed
from bnnjax._core._problem import Operands
from bnnjax._core._tiles import TILE_COLUMNS, TileFormat
from bnnjax.cpu import _attributes, _library


def dense(problem: Dense, operands: Operands) -> Sequence[jax.Array]:
    rounding = problem.input_bits or 0, problem.input_block or 0
    gate, has_norm = [None, *GATES].index(problem.gate), problem.epsilon is not None
    matrices = [
        (own.columns, has_bias, *_format_numbers(own)) for own, has_bias in problem.matrices
    ]
    return jax.ffi.ffi_call("bnnjax_dense", problem.results(operands))(
        *(operands[name] for name in problem.operands),
        settings=np.array([*rounding, gate, has_norm, problem.has_grid], np.int64),
        kernel=np.array([*problem.window.shape, 1, 1], np.int64),
        window=_attributes.of_window(problem.window),
        steps=np.array(problem.stage.steps, np.int64),
        matrices=np.array(matrices, np.int64).reshape(-1),
        epsilon=np.float32(problem.epsilon or 0),
    )


def transposed(problem: Transposed, operands: Operands) -> Sequence[jax.Array]:
    if isinstance(own := problem.weights, TileFormat):
        weights = _format_numbers(own)
    else:
        weights = *_attributes.of_code(own), problem.block_size
    return jax.ffi.ffi_call("bnnjax_transposed", problem.results(operands))(
        *(operands[name] for name in problem.operands), weights=np.array(weights, np.int64)
    )


def softmax_attention(problem: SoftmaxAttention, operands: Operands) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call("bnnjax_softmax_attention", problem.results(operands))(
        *(operands[name] for name in problem.operands),
        scale=np.float32(problem.scale),
        hidden=np.float32(np.nan if problem.hidden is None else problem.hidden),
    )


def write_codes(own: TileFormat, codes: np.ndarray, words: np.ndarray) -> None:
    """Writes the codes into the tiles `words`. `TileFormat.write_scales` writes the rest."""
    library, numbers = _library.load().library, np.array(_format_numbers(own), np.int64)
    codes = np.ascontiguousarray(codes, np.uint8)
    assert library
    assert words.flags.c_contiguous
    assert (block_count(len(codes), TILE_COLUMNS), own.tile_words, own.depth) == (
        *words.shape,
        codes.shape[1],
    )
    sizes = map(ctypes.c_int64, codes.shape)
    if not library.bnnjax_write_codes(numbers.ctypes, codes.ctypes, *sizes, own.flip, words.ctypes):
        raise ValueError(f"Weights cannot be prepared as {own!r}.")


def _format_numbers(own: TileFormat) -> tuple[int, ...]:
    layout = own.code.bits, own.chunk, own.block, own.scale_bytes, own.offset_bytes, own.factor_bits
    meaning = own.code.step, own.centre, bool(own.codebook), *(own.codebook or [0] * 16)
    return *layout, *meaning


def attend(
    projections: Sequence[jax.Array],
    gains: Sequence[jax.Array],
    epsilon: float,
    turns: Sequence[jax.Array],
    pieces: Pieces,
    cache: Pages,
) -> tuple[jax.Array, Pages]:
    """Normalizes and rotates the heads of the queries and keys, writes to the cache, and attends.

    Args:
        projections: The queries, keys and values, as float32 [pieces, tokens, joined heads].
        gains: The gains of the queries' and the keys' RMS norms, or empty without norms.
        turns: The cosines and sines, [pieces, tokens, head_size / 2].
    """
    pool = cache.keys, cache.values
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (projections[0], *pool)]
    y, *pool = jax.ffi.ffi_call("bnnjax_attention", results, input_output_aliases={3: 1, 4: 2})(  # type: ignore[assignment]
        *projections,
        *pool,
        *turns,
        *pieces,
        *gains,
        has_norms=np.bool_(bool(gains)),
        epsilon=np.float32(epsilon),
    )
    return y, Pages(*pool, is_native=True)


def reserved(shapes: Sequence[jax.ShapeDtypeStruct]) -> Sequence[jax.Array]:
    """Arrays that are not initialized, and take memory only where they are written."""
    return jax.ffi.ffi_call("bnnjax_reserve", shapes)()

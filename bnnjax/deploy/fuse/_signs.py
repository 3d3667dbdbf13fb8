"""Replaces each chain with a kernel that writes the signs, and pools that run on them."""

import dataclasses
import functools

import jax
import numpy as np
from jax import lax

from bnnjax._core import _bits
from bnnjax._core._scales import with_rank
from bnnjax._core._stages import Threshold
from bnnjax._dispatch import _primitives
from bnnjax.deploy.fuse._chains import Chain, find_chains
from bnnjax.deploy.fuse._constants import outside_tracing
from bnnjax.deploy.fuse._graph import Graph, Value
from bnnjax.deploy.fuse._pools import or_pool
from bnnjax.deploy.fuse._thresholds import Known, Thresholds, find_thresholds


def fuse_chains(graph: Graph, known: Known) -> None:
    chains = find_chains(graph)
    thresholds = outside_tracing(lambda: find_thresholds(chains, known))
    for chain, found in zip(chains, thresholds, strict=True):
        if found:
            flip = found.flip ^ found.falling[0] if found.falling else found.flip
            vectors = (Value.of(found.threshold), Value.of(flip.astype(np.int32)))
            chain.binarize.rewritten = functools.partial(_packed_signs, chain, found)
            chain.binarize.inputs = [*chain.factors, *vectors]
    graph.prune()


def _packed_signs(chain: Chain, found: Thresholds, *operands: jax.Array) -> jax.Array:
    """The words that `chain.binarize` would make.

    A max-pool is an OR of the signs, or an AND in the channels that fall after it. Those channels
    travel inverted, so that one OR serves all.
    """
    inverted, *later = (*found.falling, np.zeros(chain.channels, bool))
    problem, real = dataclasses.replace(chain.problem, stage=Threshold()), chain.signed
    (words,) = _primitives.bind(
        problem, chain.product.params["implementation"], problem.named(operands)
    )
    width = words.shape[-1]

    for pool, wanted in zip(chain.pools, later, strict=True):
        words = or_pool(pool, _reshape(words, (*pool.inputs[0].shape[:-1], width), pool.inputs[0]))
        if (toggled := inverted ^ wanted).any():
            mask = np.packbits(np.pad(toggled, (0, -toggled.size % 32)), bitorder="little")
            words ^= with_rank(mask.view("<u4"), words.ndim)
        inverted = wanted

    axis, length = chain.binarize.params["problem"].axis, real.shape[-1]
    whole_words = chain.channels % _bits.WORD_BITS == length % _bits.WORD_BITS == 0
    if axis == -1 and (length == chain.channels or whole_words):
        return _reshape(words, chain.binarize.outputs[0].shape, real)
    # A flatten leaves unused bits between the positions, and these must be squeezed out.
    bits = _bits.unpack_plane(words, chain.channels, -1)
    return _bits.pack_plane(_reshape(bits, real.shape, real), axis)


def _reshape(x: jax.Array, shape: tuple[int, ...], like: Value) -> jax.Array:
    return x if x.shape == shape else lax.reshape(x, shape, out_sharding=like.sharding)

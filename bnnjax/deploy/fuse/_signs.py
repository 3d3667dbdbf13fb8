"""Replaces chains with kernels that write the bits, and pools that run on bits."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bnnjax._core import _bits
from bnnjax._core._code import EXACT_IN_FLOAT32
from bnnjax._core._epilogue import MOST_PLANES, Epilogue
from bnnjax._core._scales import with_rank
from bnnjax._core._stages import Threshold
from bnnjax.deploy.fuse._chains import Chain, find_chains, top_bit_if_signed
from bnnjax.deploy.fuse._constants import on_host
from bnnjax.deploy.fuse._graph import Graph, Node, Value
from bnnjax.deploy.fuse._kernels import has_epilogues, set_stage
from bnnjax.deploy.fuse._pools import pool_planes
from bnnjax.deploy.fuse._thresholds import Thresholds

Finder = Callable[[list[Chain]], list[Thresholds | None]]
Found = list[tuple[Chain, Thresholds]]


def pack_in_kernels(graph: Graph, find: Finder) -> None:
    """Has a product write the bits if it has an epilogue, or if nothing else reads its floats."""
    users, by_product = graph.users(), collections.defaultdict(list)
    for chain in find_chains(graph):
        by_product[chain.product].append(chain)

    def only_readers(chains: Sequence[Chain]) -> bool:
        own = {node for chain in chains for node in (*chain.steps, chain.end)}
        return all(users[value] <= own for chain in chains for value in chain.varying)

    wanted = []
    for chains in by_product.values():
        if chains[0].has_epilogue:
            # Floats that are pooled anyway are quicker to binarize than their bits are to pool.
            chains = [chain for chain in chains if not chain.pools or only_readers(chains)]
            planes = np.cumsum([chain.bits for chain in chains])
            wanted += chains[: np.count_nonzero(planes <= MOST_PLANES)]
        elif only_readers(chains) and (_is_one_sign(chains) or _fits_an_epilogue(chains)):
            wanted += chains

    all_found: dict[Node, Found] = collections.defaultdict(list)
    for chain, thresholds in zip(wanted, find(wanted), strict=True):
        all_found[chain.product] += [(chain, thresholds)] if thresholds else []
    for product, found in all_found.items():
        keeps_floats = not only_readers([chain for chain, _ in found])
        if found and (found[0][0].has_epilogue or not keeps_floats):
            _rewrite(product, found, keeps_floats)
    graph.prune()


def _is_one_sign(chains: list[Chain]) -> bool:
    return [chain.bits for chain in chains] == [1]


def _fits_an_epilogue(chains: list[Chain]) -> bool:
    is_exact = chains[0].has_float_sums or chains[0].largest_sum <= EXACT_IN_FLOAT32
    fits = is_exact and sum(chain.bits for chain in chains) <= MOST_PLANES
    return fits and has_epilogues(chains[0].product)


def _rewrite(product: Node, found: Found, keeps_floats: bool) -> None:
    chains, floats = [chain for chain, _ in found], product.outputs[0]
    problem, has_epilogue = product.params["problem"], chains[0].has_epilogue
    # Invert the channels whose gain after the pool is negative, so that the same OR pools every
    # channel.
    tests = [
        (threshold, flip ^ own.falling[0] if own.falling else flip)
        for _, own in found
        for threshold, flip in zip(own.threshold, own.flip, strict=True)
    ]
    if _is_one_sign(chains) and not has_epilogue:
        ((threshold, flip),) = tests
        set_stage(product, Threshold(), {"threshold": threshold, "flip": flip.astype(np.int32)})
    else:
        stage = problem.stage if has_epilogue else Epilogue()
        codes = tuple(chain.bits for chain in chains)
        of_steps = problem.named(product.inputs).get("vectors")
        rows = [*(on_host(of_steps) if of_steps else ()), *(row for test in tests for row in test)]
        stage = dataclasses.replace(stage, codes=codes, writes_values=keeps_floats)
        set_stage(product, stage, {"vectors": np.array(rows, np.float32)})
    planes = product.outputs[keeps_floats:]
    if keeps_floats:
        product.outputs[0] = floats
    for chain, own in found:
        repacking = _Repacking(chain.end, chain.pools, floats.shape[-1])
        chain.end.inputs, planes = planes[: chain.bits], planes[chain.bits :]
        chain.end.rewritten = functools.partial(repacking.words, own.falling)


class _Repacking:
    """Pools and reshapes the planes that a kernel writes into the words that `end` returns."""

    def __init__(self, end: Node, pools: list[Node], channels: int) -> None:
        self._pools, self._channels = pools, channels
        self._code, self._real = end.code, end.inputs[0]
        self._axis = -1 if end.code else end.params["problem"].axis

    def words(self, falling: list[np.ndarray], *given: jax.Array) -> jax.Array:
        planes, width = list(given), given[0].shape[-1]
        inverted, *later = (*falling, np.zeros(self._channels, bool))
        for pool, wanted in zip(self._pools, later, strict=True):
            shape = (*pool.inputs[0].shape[:-1], width)
            planes = pool_planes(pool, [_reshape(x, shape, pool.inputs[0]) for x in planes])
            planes, inverted = [_inverted(x, inverted ^ wanted) for x in planes], wanted
        if self._code and top_bit_if_signed(self._code):
            planes[-1] = _inverted(planes[-1], np.ones(self._channels, bool))
        return jnp.concatenate([self._laid_out(plane) for plane in planes], self._axis)

    def _laid_out(self, plane: jax.Array) -> jax.Array:
        real, channels = self._real, self._channels
        length = real.shape[-1]
        whole_words = channels % _bits.WORD_BITS == length % _bits.WORD_BITS == 0
        if self._axis == -1 and (length == channels or whole_words):
            return _reshape(plane, (*real.shape[:-1], _bits.word_count(length)), real)
        # A flatten leaves unused bits between the positions, and these must be squeezed out.
        bits = _bits.unpack_plane(plane, channels, -1)
        return _bits.pack_plane(_reshape(bits, real.shape, real), self._axis)


def _inverted(words: jax.Array, channels: np.ndarray) -> jax.Array:
    mask = np.packbits(np.pad(channels, (0, -channels.size % 32)), bitorder="little")
    return words ^ with_rank(mask.view("<u4"), words.ndim) if channels.any() else words


def _reshape(x: jax.Array, shape: tuple[int, ...], like: Value) -> jax.Array:
    return x if x.shape == shape else lax.reshape(x, shape, out_sharding=like.sharding)

"""Rewrites a frozen model's program so that activations stay packed between its kernels."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import lax

from bnnjax._core import _bits, _inputs
from bnnjax._core._scales import with_rank
from bnnjax._core._stages import Threshold
from bnnjax._dispatch import _primitives
from bnnjax.deploy._freeze import LinenPair, Variables, freeze, is_linen_pair
from bnnjax.deploy.fuse._chains import Chain, find_chain
from bnnjax.deploy.fuse._constants import fold_constants, outside_tracing
from bnnjax.deploy.fuse._graph import Graph, Value
from bnnjax.deploy.fuse._pools import or_pool, unroll_pools
from bnnjax.deploy.fuse._thresholds import Thresholds, find_thresholds
from bnnjax.layers._functional import without_derivative


def fuse(
    model: Callable[..., Any] | LinenPair, variables: Variables | None = None
) -> Callable[..., Any]:
    """A function that computes `model`, with activations that stay packed between kernels.

    Wherever a packed product leads to a sign through BatchNorm, activations, max-pools and reshapes
    alone, the kernel compares its sums with a threshold per channel, and the pools run on bits.
    Whatever depends only on the weights is computed once. The rest runs as it was written.

    The result equals `jax.jit(model)`'s, barring exact rounding ties, and NaN or infinity in the
    input of a layer that takes floats. It cannot be differentiated.

    >>> from bnnjax.layers import Linear
    >>> rngs = nnx.Rngs(0)
    >>> layers = Linear(8, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), Linear(64, 2, rngs=rngs)
    >>> predict = jax.jit(fuse(freeze(nnx.Sequential(*layers))))
    >>> predict(np.ones((5, 8))).shape
    (5, 2)

    Args:
        model: What `freeze` takes or returns, or a method of an NNX module: a frozen snapshot is
            taken now. Or any function that closes over frozen weights. Arguments that are bools or
            strings are static.
        variables: For a linen module, its variables. The function then takes `apply`'s other
            arguments.
    """
    function = _snapshot(model, variables)

    @jax.jit(static_argnums=0)
    def run(static: Any, arrays: list[Any]) -> Any:
        def call(arrays: list[Any]) -> Any:
            tree, settings = static
            leaves = [
                array if kept is None else kept
                for array, kept in zip(arrays, settings, strict=True)
            ]
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return function(*args, **kwargs)

        jaxpr, results = jax.make_jaxpr(call, return_shape=True)(arrays)
        _require_concrete(jaxpr.consts)
        graph = Graph(jaxpr)
        fold_constants(graph)
        _fuse_chains(graph)
        unroll_pools(graph)
        outputs = graph(*jax.tree.leaves(without_derivative(arrays)))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    def fused(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        settings = tuple(leaf if isinstance(leaf, bool | str) else None for leaf in leaves)
        arrays = [None if isinstance(leaf, bool | str) else leaf for leaf in leaves]
        return run((tree, settings), arrays)

    return fused


def _snapshot(model: Any, variables: Variables | None) -> Callable[..., Any]:
    if is_linen_pair(model) and variables is None:
        return _snapshot(*model)
    if inspect.ismethod(model) and isinstance(model.__self__, nnx.Module):
        return functools.partial(model.__func__, _snapshot(model.__self__, variables))
    if not isinstance(model, nnx.Module) and not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
    if not isinstance(model, nnx.Module | nn.Module) and variables is None:
        return model
    _require_concrete(nnx.state(model) if isinstance(model, nnx.Module) else variables)
    # Were `fuse` called under jit, even copying concrete weights would make tracers of them.
    with jax.ensure_compile_time_eval():
        frozen: Any = freeze(model) if variables is None else freeze(model, variables)[1]
    if variables is not None:
        return functools.partial(model.apply, _off_the_mesh(frozen))
    graph, state = nnx.split(frozen)
    return nnx.merge(graph, _off_the_mesh(state))


def _off_the_mesh(weights: Any) -> Any:
    """Local copies of replicated weights, which `shard_map` and any process can close over."""

    def local(leaf: Any) -> Any:
        is_replicated = isinstance(leaf, jax.Array) and leaf.is_fully_replicated
        if not is_replicated or not isinstance(leaf.dtype, np.dtype):
            return leaf
        return jax.device_put(np.asarray(leaf))

    return outside_tracing(lambda: jax.tree.map(local, weights))


def _require_concrete(weights: Any) -> None:
    for leaf in jax.tree.leaves(weights):
        if _inputs.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                "fuse needs concrete weights to find its thresholds, but this model is traced or "
                "abstract. Call it outside any transform: jax.jit(fuse(frozen))."
            )


def _fuse_chains(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes:
        chain = find_chain(graph, node, users) if node.name == "bnn_binarize" else None
        if chain and (found := outside_tracing(functools.partial(find_thresholds, chain))):
            node.rewritten = functools.partial(_packed_signs, chain, node.inputs[0], found)
            node.inputs = list(chain.factors.values())
    graph.prune()


def _packed_signs(chain: Chain, real: Value, found: Thresholds, *factors: jax.Array) -> jax.Array:
    """The words that `chain.binarize` would make of `real`.

    A max-pool is an OR of the signs, or an AND in the channels that fall after it. Those channels
    travel inverted, so that one OR serves all.
    """
    upright = np.zeros_like(found.flip)
    inverted, *later = (*found.falling, upright)
    problem = dataclasses.replace(chain.problem, stage=Threshold())
    operands: Any = dict(zip(chain.factors, factors, strict=True))
    operands |= {"threshold": found.threshold, "flip": (found.flip ^ inverted).astype(np.int32)}
    (words,) = _primitives.bind(problem, chain.product.params["implementation"], operands)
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

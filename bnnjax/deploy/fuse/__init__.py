"""Rewrites a frozen model's program so that activations stay packed between its kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from bnnjax.deploy._freeze import frozen_copy
from bnnjax.deploy._models import Pair, as_function, code_and_tree, is_pair, with_own_buffers
from bnnjax.deploy.fuse import _thresholds
from bnnjax.deploy.fuse._attention import fuse_attention
from bnnjax.deploy.fuse._constants import Folder, outside_tracing
from bnnjax.deploy.fuse._epilogues import add_epilogues
from bnnjax.deploy.fuse._graph import Graph
from bnnjax.deploy.fuse._joins import pack_before_joining
from bnnjax.deploy.fuse._nans import carry_nans_aside
from bnnjax.deploy.fuse._pools import unroll_pools
from bnnjax.deploy.fuse._prepared import join_products, prepare_kernels
from bnnjax.deploy.fuse._program import DeviceArrays, Program
from bnnjax.deploy.fuse._roundings import normalize_in_roundings, open_roundings
from bnnjax.deploy.fuse._signs import pack_in_kernels
from bnnjax.deploy.fuse._snapshot import Snapshot, require_concrete
from bnnjax.deploy.fuse._tap_sums import TapSums
from bnnjax.deploy.fuse._views import sink_views


def fuse(model: Callable[..., Any] | Pair, variables: Any = None) -> Callable[..., Any]:
    """A function that computes `model`, with activations that stay packed between kernels.

    Wherever a packed product leads to a sign through BatchNorm, activations, max-pools and reshapes
    alone, the kernel compares its sums with a threshold per channel, and the pools run on bits. On
    a CPU that extends to activations of up to four bits. Where the floats are needed too, as for a
    residual, the kernel there computes them, and writes them and their bits in one pass.
    On a CPU, layers whose inputs have a `Uniform` get their weights in the kernels' own layout, and
    round their inputs inside the call. Softmax attention is one call too.
    Whatever depends only on the weights is computed once. The rest runs as it was written.
    Called as it is, the function passes the weights to its program as arguments. An outer `jax.jit`
    makes them constants, which saves some microseconds a call, but compiles slowly if they are big.

    The result is `jax.jit(model)`'s, except that floats may differ in their last bits, and so may
    the sign of a value within rounding of zero, or of NaN. It cannot be differentiated.

    >>> from bnnjax import freeze
    >>> from bnnjax.layers import Linear
    >>> rngs = nnx.Rngs(0)
    >>> layers = Linear(8, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), Linear(64, 2, rngs=rngs)
    >>> predict = jax.jit(fuse(freeze(nnx.Sequential(*layers))))
    >>> predict(np.ones((5, 8))).shape
    (5, 2)

    Args:
        model: What `freeze` takes or returns, or a method of an NNX module: a frozen snapshot is
            taken now. Or any function that closes over frozen weights: every call then uses those
            of the first, or raises if they have changed and cannot be put back. Arguments that are
            bools or strings are static.
        variables: A linen module's variables, or a function's params. The result then takes
            `apply`'s other arguments.
    """
    apply, weights = _frozen(model, variables)

    def call(static: Any, arrays: list[Any]) -> Any:
        tree, settings = static
        pairs = zip(arrays, settings, strict=True)
        args, kwargs = jax.tree.unflatten(tree, [x if kept is None else kept for x, kept in pairs])
        return apply(weights, *args, **kwargs)

    # What is found for one shape of input serves them all.
    snapshot = Snapshot(call, jax.tree.leaves(weights))
    folder, tap_sums, on_device = Folder(), TapSums(), DeviceArrays()
    known: _thresholds.Known = {}

    def find_thresholds(chains: Any) -> Any:
        return outside_tracing(lambda: _thresholds.find_thresholds(chains, known))

    # Jitted only for its cache, which knows all that a trace depends on. It computes no array.
    @jax.jit(static_argnums=0)
    def program_for(static: Any, arrays: list[Any]) -> Program:
        jaxpr, results = snapshot.jaxpr(static, arrays)
        graph = Graph(jaxpr)
        open_roundings(graph)
        folder.fold(graph)
        fuse_attention(graph)
        sink_views(graph)
        carry_nans_aside(graph)
        tap_sums.add_to(graph)
        pack_before_joining(graph)
        pack_in_kernels(graph, find_thresholds)
        add_epilogues(graph)
        pack_in_kernels(graph, find_thresholds)
        normalize_in_roundings(graph)
        join_products(graph)
        unroll_pools(graph)
        return Program(graph, results, on_device)

    def fused(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        settings = tuple(leaf if isinstance(leaf, bool | str) else None for leaf in leaves)
        arrays = [None if isinstance(leaf, bool | str) else leaf for leaf in leaves]
        return program_for((tree, settings), arrays)(arrays)

    return fused


def _frozen(model: Any, variables: Any) -> tuple[Callable[..., Any], Any]:
    """`apply(weights, *args)`, and a frozen copy of the weights. A closure has none."""
    if is_pair(model) and variables is None:
        model, variables = model
    method = None
    if inspect.ismethod(model) and isinstance(model.__self__, nnx.Module) and variables is None:
        model, method = model.__self__, model.__func__
    if not isinstance(model, nnx.Module) and not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
    if not isinstance(model, nnx.Module | nn.Module) and variables is None:
        return lambda _, /, *args, **kwargs: model(*args, **kwargs), None
    code, tree = code_and_tree("fuse", model, variables)
    require_concrete(nnx.state(tree) if code is None else tree)
    # Were `fuse` called under jit, even copying concrete weights would make tracers of them.
    with jax.ensure_compile_time_eval():
        copy = frozen_copy(code, tree)
        prepare_kernels(copy)
        apply, weights = as_function(code, with_own_buffers(copy.tree(), tree), method)
    return apply, _off_the_mesh(weights)


def _is_replicated(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or not isinstance(leaf.dtype, np.dtype):
        return False
    is_placed = leaf.committed or not jax.typeof(leaf).sharding.mesh.empty
    return is_placed and leaf.is_fully_replicated


def _off_the_mesh(weights: Any) -> Any:
    """Local copies of replicated weights, which `shard_map` and any process can close over."""

    def local(leaf: Any) -> Any:
        return jax.device_put(np.asarray(leaf)) if _is_replicated(leaf) else leaf

    return outside_tracing(lambda: jax.tree.map(local, weights))

"""Runs a JAX function on the CPU, with the emulator in place of its one kernel."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from checks.gpu import compiler
from emulator import _host, _schedule
from emulator._fault import require
from emulator._memory import GlobalMemory, garbage

_KERNEL = "mpmd_map"  # the primitive behind plgpu.kernel
_CALLS = {"jit": "jaxpr", "custom_vmap_call": "call"}  # and the parameter that holds the callee


@dataclass(frozen=True)
class Emulation:
    """A compiled function. Call it with arrays of the types that it was prepared for."""

    gpu: compiler.Gpu
    kernel: compiler.Kernel
    jaxpr: core.ClosedJaxpr
    results: Any  # a pytree of their types

    def __call__(self, *arrays: Any) -> Any:
        leaves = jax.tree.leaves(arrays)
        given = [(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        if given != (expected := [(x.shape, x.dtype) for x in self.jaxpr.in_avals]):
            raise TypeError(f"prepared for {expected}, but called with {given}")
        results = map(np.asarray, self._evaluate(self.jaxpr, leaves))
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def with_ptx(self, ptx: str) -> "Emulation":
        return replace(self, kernel=replace(self.kernel, ptx=ptx))

    def _evaluate(self, closed: core.ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, read(equation.invars)
            if name == _KERNEL:
                results = self._launch(equation, operands)
            elif name in _CALLS and any(_kernels(callee := equation.params[_CALLS[name]])):
                results = self._evaluate(callee, operands)
            else:
                results = _bind(equation, *operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _launch(self, equation: core.JaxprEqn, operands: Sequence[Any]) -> list[np.ndarray]:
        launch = _host.read_launch(self.kernel.host)
        require(
            launch.shared_bytes <= self.gpu.shared_memory,
            f"{launch.shared_bytes} bytes of shared memory are more than {self.gpu.name} has",
        )
        inputs = [
            np.array(x, atom.aval.dtype, order="C")
            for x, atom in zip(operands, equation.invars, strict=True)
        ]
        outputs = [
            garbage(x.size * x.dtype.itemsize).view(x.dtype).reshape(x.shape)
            for x in (variable.aval for variable in equation.outvars)
        ]
        _schedule.run(self.kernel.ptx, launch, GlobalMemory(inputs, outputs))
        return outputs


def prepare(gpu: compiler.Gpu, function: Callable[..., Any], *arguments: Any) -> Emulation:
    """Compiles a function that makes one call of `plgpu.kernel`, outside any control flow.

    Only the shapes and dtypes of the arguments matter.
    """
    with compiler.targeting(gpu):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    calls = list(_kernels(jaxpr))
    if len(calls) != 1:
        raise ValueError(f"expected one call of plgpu.kernel, found {len(calls)}")
    (call,) = calls
    require(not call.params["input_output_aliases"], "aliased operands are not modelled")
    types = [atom.aval for atom in call.invars]
    with compiler.targeting(gpu):
        _, (kernel,) = compiler.compile_for(gpu, functools.partial(_bind, call), *types)
    return Emulation(gpu, kernel, jaxpr, results)


def emulate(gpu: compiler.Gpu, function: Callable[..., Any], *arrays: Any) -> Any:
    """What `function(*arrays)` gives on `gpu`, as NumPy arrays."""
    return prepare(gpu, function, *arrays)(*arrays)


def _kernels(closed: core.ClosedJaxpr) -> Iterator[core.JaxprEqn]:
    for equation in closed.jaxpr.eqns:
        if (name := equation.primitive.name) == _KERNEL:
            yield equation
        elif name in _CALLS:
            yield from _kernels(equation.params[_CALLS[name]])


def _bind(equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]

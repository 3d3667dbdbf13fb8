"""The back ends, and the choice among them."""

from typing import Any, Literal, get_args

import jax
import jax.extend.backend
import numpy as np

from bnnjax import _xla, cpu
from bnnjax._core._problem import Backend, Binarize, Gpu, Problem, Product, Shaped, Target
from bnnjax._core._work import Work
from bnnjax._dispatch import _internals, _trust
from bnnjax._dispatch._trust import Choice
from bnnjax.pallas import gpu, tpu

Implementation = Literal["xla", "native", "pallas_gpu", "pallas_tpu"]

# By kernel name. "backend:variant" is a private name for one configuration of a back end.
BACKENDS: dict[str, Backend] = {
    "xla": _xla.BACKEND,
    "native": cpu.BACKEND,
    **gpu.KERNELS,
    "pallas_tpu": tpu.BACKEND,
}

# Per platform, what to try before "xla", best first.
PREFERRED: dict[str, tuple[str, ...]] = {
    "cpu": ("native",),
    "cuda": tuple(gpu.KERNELS),
    "tpu": ("pallas_tpu",),
}


def check_name(implementation: object) -> None:
    if implementation not in (None, *get_args(Implementation), *BACKENDS):
        names = ", ".join(map(repr, get_args(Implementation)))
        raise ValueError(f"implementation must be None or one of {names}, got {implementation!r}.")


def choose(
    implementation: str | None, problem: Problem, target: Target, operands: Shaped
) -> Choice:
    """The kernel that runs a call: the named back end's best, or else the best that covers it."""
    if implementation is None:
        return _best(PREFERRED.get(target.platform, ()), problem, target, operands, is_named=False)
    kernel = implementation if implementation in BACKENDS else gpu.UNCHECKED
    if reason := BACKENDS[kernel].refusal(problem, target, operands):
        raise refused(implementation, reason)
    if kernel == implementation:
        return Choice(kernel)
    own = tuple(name for name in PREFERRED.get(target.platform, ()) if name in gpu.KERNELS)
    best = _best(own, problem, target, operands, is_named=True)
    if best.kernel == "xla" and any(_trust.NO_VERDICT not in text for text in best.failures):
        raise refused(implementation, "; ".join(best.failures))
    return Choice(kernel, "it is named, and unchecked") if best.kernel == "xla" else best


def _best(
    names: tuple[str, ...], problem: Problem, target: Target, operands: Shaped, is_named: bool
) -> Choice:
    refusals = {name: BACKENDS[name].refusal(problem, target, operands) for name in names}
    kernels = {name: BACKENDS[name] for name in names if not refusals[name]}
    if not kernels:
        reasons = (f"not {_trust.backend_of(name)}: {why}" for name, why in refusals.items())
        return Choice("xla", next(reasons, ""))
    if BACKENDS[first := next(iter(kernels))].family is None:
        return Choice(first)
    if not isinstance(problem, Product):  # Pallas has kernels for nothing else
        return Choice("xla")
    work = Work.of(problem.lhs, problem.rhs, bool(problem.blocks), operands["lhs"].shape)
    return _trust.choose(kernels, work, target, is_named)


def on_default_device(implementation: str | None, problem: Problem, operands: Shaped) -> Backend:
    """The kernel that a call will most likely get, for decisions that are made while tracing."""
    if implementation in BACKENDS:
        return BACKENDS[implementation]
    return BACKENDS[choose(implementation, problem, local_target(), operands).kernel]


def usable(target: Target) -> list[str]:
    """The kernels that run on this device without an interpreter, best first."""
    call = Binarize(-1), target, {"lhs": jax.ShapeDtypeStruct((1, 1), np.float32)}
    names = (*PREFERRED.get(target.platform, ()), "xla")
    return [name for name in names if not BACKENDS[name].refusal(*call)]


def local_target() -> Target:
    """JAX's default device."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    platform = "cuda" if _internals.is_cuda(device) else device.platform
    return target_of(platform, device.device_kind, device)


def target_of(platform: str, kind: str, device: Any) -> Target:
    """`device` is None, a CPU or a mere description, if the call is lowered for somewhere else."""
    if device is None or device.platform != {"cuda": "gpu"}.get(platform, platform):
        return Target(platform, kind)
    properties = Gpu(*_internals.gpu_properties(device)) if platform == "cuda" else None
    is_real = any(device in own.local_devices() for own in jax.extend.backend.backends().values())
    return Target(platform, kind, properties, device if is_real else None)


def refused(implementation: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"implementation={implementation!r} cannot run this call: {reason}. "
        "Pass implementation=None for the best back end that can."
    )

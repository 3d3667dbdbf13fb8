"""The back ends, and the choice among them."""

from typing import Any, Literal

import jax
import numpy as np

from bnnjax import _xla, cpu
from bnnjax._core._problem import Backend, Binarize, Gpu, Problem, Product, Shaped, Target
from bnnjax._dispatch import _internals
from bnnjax.pallas import gpu, tpu

Implementation = Literal[
    "xla",
    "native",
    "pallas_gpu",
    "pallas_gpu_mma",
    "pallas_gpu_b1",
    "pallas_gpu_mma_b1",
    "pallas_tpu",
]

BACKENDS: dict[str, Backend] = {
    "xla": _xla.BACKEND,
    "native": cpu.BACKEND,
    "pallas_gpu": gpu.BACKEND,
    "pallas_gpu_mma": gpu.MMA_BACKEND,
    "pallas_gpu_b1": gpu.B1_BACKEND,
    "pallas_gpu_mma_b1": gpu.MMA_B1_BACKEND,
    "pallas_tpu": tpu.BACKEND,
}

# Per platform, what to try before "xla", best first. The "b1" back ends have hand-written PTX, so
# they stay behind one that covers the same calls until they have matched NumPy on a real GPU.
PREFERRED: dict[str, tuple[str, ...]] = {
    "cpu": ("native",),
    "cuda": ("pallas_gpu", "pallas_gpu_mma", "pallas_gpu_b1", "pallas_gpu_mma_b1"),
    "tpu": ("pallas_tpu",),
}


def check_name(implementation: object) -> None:
    if implementation not in (None, *BACKENDS):
        raise ValueError(
            f"implementation must be None or one of {', '.join(map(repr, BACKENDS))}, "
            f"got {implementation!r}."
        )


def choose(implementation: str | None, problem: Problem, target: Target, operands: Shaped) -> str:
    """The back end that runs a call: the named one, or else the best that covers it."""
    if implementation is None:
        return _covering(problem, target, operands)[0]
    if reason := BACKENDS[implementation].refusal(problem, target, operands):
        raise refused(implementation, reason)
    return implementation


def why_not_default(name: str, problem: Problem, target: Target, operands: Shaped) -> str | None:
    """Why a call that names no back end does not get this one, or None if it may."""
    backend = BACKENDS[name]
    return backend.refusal(problem, target, operands) or backend.why_only_by_name(problem)


def usable(target: Target) -> list[str]:
    """The back ends that run on this device without an interpreter, best first."""
    return _covering(Binarize(-1), target, {"lhs": jax.ShapeDtypeStruct((1, 1), np.float32)})


def reads_tap_sums(implementation: str | None, problem: Product) -> bool:
    """Whether the named back end would, or else the best one of JAX's default device."""
    return BACKENDS[implementation or usable(local_target())[0]].reads_tap_sums(problem)


def local_target() -> Target:
    """JAX's default device."""
    device = jax.local_devices()[0]
    platform = "cuda" if _internals.is_cuda(device) else device.platform
    return target_of(platform, device.device_kind, device)


def target_of(platform: str, kind: str, device: Any) -> Target:
    """`device` is the one at hand: None or a CPU, if the call is lowered for somewhere else."""
    is_gpu = platform == "cuda" and device is not None and device.platform == "gpu"
    return Target(platform, kind, Gpu(*_internals.gpu_properties(device)) if is_gpu else None)


def refused(implementation: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"implementation={implementation!r} cannot run this call: {reason}. "
        "Pass implementation=None for the best back end that can."
    )


def _covering(problem: Problem, target: Target, operands: Shaped) -> list[str]:
    names = (*PREFERRED.get(target.platform, ()), "xla")
    return [name for name in names if not why_not_default(name, problem, target, operands)]

"""The back ends, and the choice among them."""

from collections.abc import Sequence
from typing import Any, Literal

from bnnjax import _xla, cpu
from bnnjax._problem import Backend, Problem, Target

Implementation = Literal["xla", "native", "pallas_gpu", "pallas_gpu_b1", "pallas_tpu"]

BACKENDS: dict[str, Backend] = {
    "xla": _xla.BACKEND,
    "native": cpu.BACKEND,
}

# Per platform, what to try before "xla", best first.
PREFERRED: dict[str, tuple[str, ...]] = {
    "cpu": ("native",),
    "cuda": (),
    "tpu": (),
}


def check_name(implementation: object) -> None:
    if implementation not in (None, *BACKENDS):
        raise ValueError(
            f"implementation must be None or one of {', '.join(map(repr, BACKENDS))}, "
            f"got {implementation!r}."
        )


def choose(
    implementation: str | None, problem: Problem, target: Target, operands: Sequence[Any]
) -> str:
    """The back end that runs a call: the named one, or else the best that covers it."""
    if implementation is None:
        for name in PREFERRED.get(target.platform, ()):
            if BACKENDS[name].refusal(problem, target, operands) is None:
                return name
        return "xla"
    if reason := BACKENDS[implementation].refusal(problem, target, operands):
        raise refused(implementation, reason)
    return implementation


def refused(implementation: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"implementation={implementation!r} cannot run this call: {reason}. "
        "Pass implementation=None for the best back end that can."
    )

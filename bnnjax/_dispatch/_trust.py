"""Which Pallas kernel a kind of work gets: the best one that has matched NumPy on this device."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax

from bnnjax._core._problem import Backend, Target
from bnnjax._core._work import WORKS, Work
from bnnjax._dispatch import _cache

VARIABLE = "BNNJAX_KERNELS"
PASSED = "passed"
# This verdict says nothing of the kernel, so it is not kept for later processes.
NO_VERDICT = "could not be checked"

# A jitted function never asks again, so an answer must not change while the process runs.
_answers: dict[tuple[str, str], str | None] = {}
_lock = threading.Lock()


class Choice(NamedTuple):
    kernel: str
    reason: str = ""
    failures: tuple[str, ...] = ()  # of the kernels that were tried before it


def backend_of(kernel: str) -> str:
    return kernel.partition(":")[0]


def verdict_question(kernel: str, family: str) -> str:
    return f"How did {kernel} do on {family}?"


def speed_question(work: Work) -> str:
    return f"Which is fastest for {work}?"


def families(kernels: Mapping[str, Backend], work: Work, target: Target) -> dict[str, str]:
    """Maps each kernel that is a candidate for this work to its family."""
    found = {name: own.family and own.family(work, target) for name, own in kernels.items()}
    return {name: family for name, family in found.items() if family}


def choose(kernels: Mapping[str, Backend], work: Work, target: Target, is_named: bool) -> Choice:
    """Picks one of `kernels` (best first) or "xla". If `is_named`, "xla" cannot win on speed."""
    if rules := os.environ.get(VARIABLE):
        return Choice(by_rules(rules, kernels, work, target), f"{VARIABLE} says so")
    if target.device is None:
        return Choice("xla", "there is no device at hand to check a kernel on")
    if jax.process_count() > 1:  # hosts whose verdicts differ would compile different programs
        reason = f"on several hosts, only {VARIABLE} can choose a kernel"
        _say_once(f"{reason}. To find its value, run `python -m bnnjax check` on one alone.")
        return Choice("xla", reason)

    with _lock:
        fastest = _recalled(target, speed_question(work))
        if fastest == "xla" and not is_named:
            return Choice("xla", "it was timed as the fastest")
        candidates = families(kernels, work, target)
        failures: tuple[str, ...] = ()
        for name in sorted(candidates, key=lambda name: name != fastest):
            if kernels[name].needs_timing(work) and name != fastest:
                continue
            if (verdict := _verdict(name, candidates[name], target)) == PASSED:
                timed = ", and was timed as the fastest" * (name == fastest)
                return _warned(Choice(name, f"it passed its check{timed}", failures))
            failures += (f"{name} {verdict}",)
            if verdict.startswith(NO_VERDICT):  # the next kernel could not be checked either
                break
        reason = "no kernel passed its check" if failures else "no kernel has been timed as faster"
        choice = Choice("xla", reason, failures)
        return choice if is_named else _warned(choice)


def by_rules(rules: str, kernels: Mapping[str, Backend], work: Work, target: Target) -> str:
    """The first rule that has a kernel for this work decides. Each is `name` or `work=name`."""
    parsed = [rule.strip().rpartition("=")[::2] for rule in rules.split(",")]
    for own, name in parsed:
        is_known = name in (*kernels, "xla", "pallas_gpu", "pallas_tpu")
        if not is_known or own not in ("", *map(str, WORKS)):
            raise ValueError(
                f"{VARIABLE} must be xla, pallas_gpu, pallas_tpu, or the list that "
                f"`python -m bnnjax check` prints for this device, got {rules!r:.200}."
            )
    candidates = list(families(kernels, work, target))
    untimed = [name for name in candidates if not kernels[name].needs_timing(work)]
    allowed = {"": ["xla", *untimed], str(work): ["xla", *candidates]}
    found = (k for own, name in parsed for k in allowed.get(own, ()) if name in (k, backend_of(k)))
    return next(found, "xla")


def record(target: Target, question: str, answer: str) -> None:
    _answers[target.device_kind, question] = answer
    if not answer.startswith(NO_VERDICT):
        _cache.write(target, question, answer)


def _recalled(target: Target, question: str) -> str | None:
    if (target.device_kind, question) not in _answers:
        _answers[target.device_kind, question] = _cache.read(target, question)
    return _answers[target.device_kind, question]


def _verdict(kernel: str, family: str, target: Target) -> str:
    from bnnjax._check import _trial  # it calls the ops, which import this module

    if verdict := _recalled(target, verdict_question(kernel, family)):
        return verdict
    _say_once(f"checking its kernels against NumPy on this {target.device_kind}.")
    return _trial.run(kernel, family, target)


@functools.cache
def _say_once(text: str) -> None:
    print(f"bnnjax: {text}", file=sys.stderr, flush=True)


def _warned(choice: Choice) -> Choice:
    if choice.failures:
        _warn_once(choice.kernel, choice.failures)
    return choice


@functools.cache
def _warn_once(kernel: str, failures: tuple[str, ...]) -> None:
    warnings.warn(
        f"bnnjax runs such calls on {kernel!r}, because {'; '.join(failures)}. "
        "`python -m bnnjax check` tries again, and prints a report.",
        RuntimeWarning,
        stacklevel=1,
    )

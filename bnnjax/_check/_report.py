"""`python -m bnnjax check`: what passes on this device, and what each kind of work then gets."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping

import jax
import jaxlib

import bnnjax
from bnnjax._check import _cases, _timing, _trial
from bnnjax._core._problem import Backend, Target
from bnnjax._core._work import WORKS, Work
from bnnjax._dispatch import _backends, _trust
from bnnjax.cpu import _library


def check(implementation: str | None = None, tune: bool = False) -> bool:
    """Prints the report, and returns whether everything agreed with NumPy."""
    target = _backends.local_target()
    usable = _backends.usable(target)
    versions = ", ".join(f"{x.__name__} {x.__version__}" for x in (bnnjax, jax, jaxlib))
    isa = f" ({_library.load().isa})" if "native" in usable else ""
    print(f"Device: {target.device_kind}, on {target.device.client.platform_version}")
    print(f"Versions: {versions}")
    names = [name for name in usable if implementation in (None, _trust.backend_of(name))]
    names = names[::-1] or [str(implementation)]
    print(f"Checking: {', '.join(names)}")
    kernels = {n: own for n, own in _backends.BACKENDS.items() if n in usable and own.family}

    results = list(_compared([name for name in names if name not in kernels], target))
    passed = _run_trials({name: kernels[name] for name in names if name in kernels}, target)
    results += passed.values()
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    if kernels and not implementation:
        for work in WORKS if tune else ():
            candidates = _trust.families(kernels, work, target).items()
            _tune(work, [name for name, family in candidates if passed[name, family]], target)
        _print_choices(kernels, target)
    elif not implementation:
        print(f"Default back end: {usable[0]}{isa}{', with nothing to time beside it' * tune}")
    return all(results)


def _compared(names: list[str], target: Target) -> Iterator[bool]:
    """Compares the back ends that need no trial with NumPy, in this process."""
    comparisons: dict[str, Callable[[str], bool]] = {
        "binarize": _cases.binarize_agrees,
        **{str(case): case.agrees for case in _cases.on(target)},
        "top_k": _cases.top_k_agrees,
    }
    for name in names:
        for work, agrees in comparisons.items():
            try:
                verdict, why = "ok" if agrees(name) else "DIFFERS", ""
            except Exception as error:  # one that fails must not hide the state of the others
                verdict, why = "FAILS", f": {type(error).__name__}: {error}"
            _print(verdict, name, work + why)
            yield verdict == "ok"


def _run_trials(kernels: Mapping[str, Backend], target: Target) -> dict[tuple[str, str], bool]:
    """Whether each family of each kernel passes. This replaces the verdicts that were kept."""
    trials = {pair for work in WORKS for pair in _trust.families(kernels, work, target).items()}
    passed = {}
    for name, family in sorted(trials):
        verdict = _trial.run(name, family, target)
        passed[name, family] = verdict == _trust.PASSED
        _print("ok" if passed[name, family] else "FAILS", name, f"{family}: {verdict}")
    return passed


def _tune(work: Work, kernels: list[str], target: Target) -> None:
    if not kernels:
        return
    if times := _timing.seconds(work, names := [*kernels, "xla"]):
        _trust.record(target, _trust.speed_question(work), min(times, key=times.__getitem__))
    for name in names:
        result = f"{times[name] * 1e6:.1f} us" if name in times else "DIFFERS, and is not timed"
        _print("timed", name, f"{_timing.case_for(work)}: {result}")


def _print_choices(kernels: Mapping[str, Backend], target: Target) -> None:
    backend, rules = _trust.backend_of(next(iter(kernels))), []
    for work in WORKS:
        with warnings.catch_warnings(action="ignore"):  # the failures have been printed
            choice = _trust.choose(kernels, work, target, is_named=False)
        _print("chosen", choice.kernel, f"{work}: {choice.reason}")
        if choice.kernel != _trust.by_rules(backend, kernels, work, target):
            rules.append(f"{work}={choice.kernel}")
    if not os.environ.get(_trust.VARIABLE) and jax.process_count() == 1:
        print(f"For a job on several such hosts: {_trust.VARIABLE}={','.join([*rules, backend])}")


def _print(verdict: str, kernel: str, text: str) -> None:
    print(f"{verdict:8}{kernel:20}{text}", flush=True)

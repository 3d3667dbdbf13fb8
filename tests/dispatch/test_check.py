"""`python -m bnnjax check`."""

import jax
import pytest
from backends import needs_mosaic

from bnnjax import __main__
from bnnjax._check import _cases, _timing
from bnnjax._core._problem import Binarize, Gpu, Target
from bnnjax._core._work import WORKS
from bnnjax._dispatch import _backends, _trust


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", ["bnnjax", "check", *arguments])
    return __main__.main(), capsys.readouterr().out


@pytest.mark.slow
def test_passes_and_names_the_back_ends(monkeypatch, capsys):
    status, report = run(monkeypatch, capsys)
    assert status == 0, report
    assert "Device: cpu" in report
    assert "Checking: xla, native" in report


@pytest.mark.parametrize("stage", ["sums", "floats", "bits"])
def test_one_wrong_element_fails_it(monkeypatch, capsys, stage):
    native = _backends.BACKENDS["native"]

    def off_by_one(problem, target, operands):
        *others, last = jax.tree.leaves(native.compute(problem, target, operands))
        return [*others, last if isinstance(problem, Binarize) else last.at[0, 0].add(1)]

    monkeypatch.setitem(_backends.BACKENDS, "native", native._replace(compute=off_by_one))
    monkeypatch.setattr(_cases, "CASES", [_cases.Case((3, 41, 35), stage=stage)])
    status, report = run(monkeypatch, capsys, "--implementation", "native")
    assert status == 1
    assert report.count("DIFFERS native") == 2  # the product, and top_k
    assert "1 passed, 2 failed" in report


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target("tpu", "TPU v5 lite"), ["pallas_tpu", "xla"]),
        (Target("cuda", "Tesla T4", Gpu((7, 5), 40, 2**16)), ["xla"]),
        pytest.param(
            Target("cuda", "NVIDIA H100", Gpu((9, 0), 132, 227 * 1024)),
            [*(f"pallas_gpu:{name}" for name in ("b1", "mma_b1", "unpacked", "mma")), "xla"],
            marks=needs_mosaic,
        ),
        (Target("rocm", "AMD Instinct MI300X"), ["xla"]),
    ],
)
def test_back_ends_by_device(target, expected):
    assert _backends.usable(target) == expected


@pytest.mark.parametrize("work", WORKS, ids=str)
def test_every_family_has_ragged_and_large_cases(work):
    assert work in {case.work for case in _cases.CASES}
    assert _timing.case_for(work).work == work
    for platform in ("cuda", "tpu"):
        target = Target(platform, "")
        kernels = {name: _backends.BACKENDS[name] for name in _backends.PREFERRED[platform]}
        families = _trust.families(kernels, work, target)
        assert families
        for kernel, family in families.items():
            cases = set(_cases.of_family(kernel, family, target))
            assert cases & set(_cases.CASES)
            assert cases & set(_cases.LARGE_CASES)

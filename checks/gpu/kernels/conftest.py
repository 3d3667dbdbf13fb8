"""One run checks one architecture, because Mosaic keeps the first that a process compiles for."""

from pathlib import Path

import pytest
from soundness import Tally

from checks.gpu.compiler import GPUS, Gpu

_TALLY = pytest.StashKey[Tally]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu", choices=GPUS, default="sm_90a", help="the architecture to check")
    parser.addoption("--every-case", action="store_true", help="on every architecture")
    parser.addoption("--summary", type=Path, help="a file to append the closing line to")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_TALLY] = Tally()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Hopper's own kernels get all cases. Each GPU takes a third of mma's, or all if asked."""
    arch = config.getoption("gpu")
    mma_named = [item for item in items if "mma" in item.name]
    if arch != "sm_90a":  # where mma is the default, naming it would repeat a case
        items[:] = [item for item in items if item not in mma_named]
    if config.getoption("every_case"):
        return
    shared = mma_named if arch == "sm_90a" else [x for x in items if "frozen" not in x.name]
    left_out = {*shared} - {*shared[list(GPUS).index(arch) // 2 :: 3]}
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def gpu(request: pytest.FixtureRequest) -> Gpu:
    return GPUS[request.config.getoption("gpu")]


@pytest.fixture
def tally(request: pytest.FixtureRequest) -> Tally:
    return request.config.stash[_TALLY]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
    config = terminalreporter.config
    verdict = "FAILED" if exitstatus else "ok"
    line = f"{config.getoption('gpu'):8}{verdict:8}{config.stash[_TALLY]}"
    terminalreporter.write_line(line)
    if summary := config.getoption("summary"):
        with summary.open("a") as file:
            print(line, file=file)


@pytest.fixture(autouse=True)
def trusted(monkeypatch: pytest.MonkeyPatch) -> None:
    """With no device to check them on, the kernels would be no defaults."""
    monkeypatch.setenv("BNNJAX_KERNELS", "pallas_gpu")

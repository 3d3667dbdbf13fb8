"""What the machine code of every kernel must be like, and a count of what has been checked."""

import re
from dataclasses import dataclass, field

from checks.gpu import sass
from checks.gpu.compiler import Gpu, Kernel

_TYPES = {"bits": "B", "integers": "I", "floats": "H"}


@dataclass
class Tally:
    kernels: set[str] = field(default_factory=set)
    emulated: int = 0
    frozen_models: int = 0

    def __str__(self) -> str:
        return (
            f"{len(self.kernels)} kernels compiled without spills, {self.emulated} cases emulated, "
            f"{self.frozen_models} frozen models on Pallas by default"
        )


def instruction_for(gpu: Gpu, implementation: str, operands: str) -> str:
    """The matrix instruction for "bits", "integers" or "floats"."""
    major, _ = gpu.capability
    if operands == "bits" and not (implementation.endswith("b1") and major < 10):
        operands = "integers"
    return _TYPES[operands] + ("GMMA" if major == 9 and "mma" not in implementation else "MMA")


def assert_sound(gpu: Gpu, kernel: Kernel, instruction: str, tally: Tally) -> None:
    assert kernel.target.removesuffix("a") == gpu.arch.removesuffix("a")
    for each in (kernel, kernel.assembled_by_cuda12()):
        report, count = each.report, each.matrix_instructions
        assert set(count) == {instruction}
        assert ("UTMALDG" if "GMMA" in instruction else "LDGSTS") in each.sass
        assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores", report), report
        assert not re.search("Potential Performance Loss|serialized", report), report
        # Some versions of ptxas have dropped wgmmas whose left operand is in registers.
        assert count[instruction] >= len(re.findall(r"mma_async|mma\.sync", each.ptx))
        assert not sass.wgmma_hazards(each.sass)
    tally.kernels.add(kernel.ptx)

"""Shows where a TPU sends each convolution, and why: `python -m bench.tpu_routes`.

The times are those of the package's cost model. This needs neither a TPU nor libtpu.
"""

import math

import jax

from bench import harness
from bench.tpu import CONVS, Shape, describe
from bench.tpu_compiler import BINARY, TERNARY, Kind, operand
from bnnjax._core._problem import Conv, Shaped, Target
from bnnjax._core._stages import BoundStage, Threshold
from bnnjax._dispatch import _backends
from bnnjax.ops._conv import staged_conv
from bnnjax.pallas.tpu import _cost, _tiles

_DEVICE_KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}
_PACKED = Threshold.of(0)
# The kinds of activations and weights, the output stage, and the batch.
_WORK: list[tuple[Kind, Kind, BoundStage | None, int]] = [
    (BINARY, BINARY, None, 8),
    (BINARY, BINARY, _PACKED, 8),
    (BINARY, BINARY, None, 1),
    ("int8", TERNARY, None, 8),
    ("bfloat16", TERNARY, None, 8),
]


def _conv_call(
    image: Shape, kernel: Shape, lhs: Kind, rhs: Kind, stage: BoundStage | None
) -> tuple[Conv, Shaped]:
    """What the dispatch sees of a SAME convolution."""
    trace = jax.make_jaxpr(lambda x, w: staged_conv(x, w, stage))
    equations = trace(operand(lhs, image), operand(rhs, kernel, -2)).eqns
    (conv,) = (equation for equation in equations if equation.primitive.name == "bnn_conv")
    return conv.params["problem"], conv.params["problem"].named(x.aval for x in conv.invars)


def _row(
    kind: str, image: Shape, kernel: Shape, lhs: Kind, rhs: Kind, stage: BoundStage | None
) -> list[str]:
    problem, operands = _conv_call(image, kernel, lhs, rhs, stage)
    chip, sums = _tiles.CHIPS[kind], math.prod(problem.sums_shape(operands))
    call = problem, chip, operands["lhs"].shape, kernel[-1]
    times = _cost.kernel_time(*call), _cost.xla_time(*call)
    dense_bytes = math.prod(image) + math.prod(kernel) + 4 * sums
    roofline = max(sums * problem.terms / chip.bfloat16_ops, dense_bytes / chip.bandwidth)
    return [
        str(image),
        f"{describe(lhs)} by {describe(rhs)}{' to bits' if stage else ''}",
        *(f"{roofline / time:.2f}x" for time in times),
        _backends.choose(None, problem, Target("tpu", kind), operands),
    ]


def main() -> None:
    for chip, kind in _DEVICE_KINDS.items():
        rows = [
            _row(kind, (batch, *image[1:]), kernel, lhs, rhs, stage)
            for lhs, rhs, stage, batch in _WORK
            for image, kernel in CONVS
        ]
        title = f"3 x 3 on a {chip}, over the roofline of dense int8: estimates, not measurements"
        harness.print_table(title, ["Image", "Kinds", "pallas_tpu", "xla", "Default"], rows)


if __name__ == "__main__":
    main()

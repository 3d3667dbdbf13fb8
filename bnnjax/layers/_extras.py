"""Arrays that a layer keeps for its quantizers: what `calibrate` chose, and learned parameters.

The layer holds them, because a linen quantizer has no place for them. Each call combines them with
the quantizers into ones without state.

| Name                                  | Shape                        | From        |
| input_scale, input_zero_point         | []                           | `calibrate` |
| kernel_grid_scale, kernel_grid_offset | those of the kernel's blocks | `calibrate` |
| input_unsigned_scale                  | []                           | `calibrate` |
| input_step, kernel_step               | []                           | `Lsq`       |
| input_shift, kernel_shift             | [channels]                   | `RSign`     |
| calibration_probe                     | []                           | `calibrate` |
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from bnnjax.layers._quantizers import AnyQuantizer
from bnnjax.quant._learned import Learned, Lsq
from bnnjax.quant._uniform import Rounder, Uniform

Extras = Mapping[str, jax.Array]

# An input that was never negative gets the third, and unsigned codes: one more bit, at full speed.
INPUT_RANGE = ("input_scale", "input_zero_point", "input_unsigned_scale")
KERNEL_GRID = ("kernel_grid_scale", "kernel_grid_offset")
PROBE = "calibration_probe"  # the number under which a layer reports its inputs
CALIBRATED = (*INPUT_RANGE, *KERNEL_GRID, PROBE)
OF_KERNEL = (*KERNEL_GRID, "kernel_step", "kernel_shift")  # a frozen kernel has used these up

# While `calibrate` runs a model, this holds what takes a probe, the layer's product and its input.
# A cached trace may outlive one calibration, so the listener is looked up when the report is made.
listeners: list[Callable[[int, Any, np.ndarray], None]] = []


def report(probe: jax.Array, product: Any, x: jax.Array) -> jax.Array:
    """Returns a zero, which the layer must add to its result, or the report is optimized away.

    The callback claims to be pure, because linen's `scan` refuses a body with effects.
    """

    def on_host(probe: Any, x: Any) -> np.float32:
        listeners[-1](int(probe), product, np.asarray(x))
        return np.float32(0)

    zero = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(on_host, zero, probe, x, vmap_method="sequential")


def whole_along(axis: int, x: Any, quantizer: AnyQuantizer) -> Any:
    """Gathers a summed axis that an explicit mesh splits, if the layer's kernel has these codes.

    Several planes cannot be cut along it, and the user of a converted model cannot reshard it.
    """
    if not isinstance(quantizer, Uniform | Lsq) or not isinstance(x, jax.Array):
        return x
    spec = list((sharding := jax.typeof(x).sharding).spec)
    if spec[axis] is None:
        return x
    spec[axis] = None
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def learned_name(side: str, quantizer: Learned) -> str:
    return f"{side}_{quantizer._parameter}"


def for_inputs(quantizer: AnyQuantizer, extras: Extras, item_rank: int) -> AnyQuantizer:
    if isinstance(quantizer, Uniform):
        scale, zero_point, unsigned = (lax.stop_gradient(extras.get(name)) for name in INPUT_RANGE)
        if unsigned is not None:
            quantizer, scale = dataclasses.replace(quantizer, calibration="minmax"), unsigned
        # linen's params are all floats, so that they can be differentiated.
        zero_point = None if zero_point is None else zero_point.round().astype("int32")
        return Rounder(quantizer, -1, item_rank, scale, zero_point)
    if isinstance(quantizer, Learned):
        return quantizer._with(extras[learned_name("input", quantizer)], item_rank)
    return quantizer


def for_kernel(quantizer: AnyQuantizer, extras: Extras, rank: int) -> AnyQuantizer:
    if isinstance(quantizer, Uniform):
        scale, offset = (
            lax.stop_gradient(extras[name]).astype(quantizer.scale_dtype)
            if name in extras
            else None
            for name in KERNEL_GRID
        )
        return Rounder(quantizer, -2, scale=scale, offset=offset)
    if isinstance(quantizer, Learned):
        return quantizer._with(extras[learned_name("kernel", quantizer)], rank)
    return quantizer


def stacked_axes(extras: Extras, kernel_rank: int) -> dict[str, int | None]:
    """`vmap`'s `in_axes` for one leading axis of a kernel. An array that lacks it is shared."""

    def own_rank(name: str) -> int:
        return kernel_rank if name in KERNEL_GRID else int(name.endswith("shift"))

    return {name: 0 if x.ndim > own_rank(name) else None for name, x in extras.items()}

"""Makes the interpreted TPU kernel a CPU's default, with a fault. A trial's process runs this."""

import os
import sys
import threading

import jax

from bnnjax._check import _cases, _trial
from bnnjax._core._problem import Product
from bnnjax._dispatch import _backends
from bnnjax.pallas import tpu

KERNEL, COLUMN_TILE = "pallas_tpu", 128
CASES = (
    _cases.Case((24, 64, COLUMN_TILE)),
    _cases.Case((21, 70, COLUMN_TILE + 3)),
    _cases.Case((3, 70, 9), "float32"),
    _cases.Case((1, 3, 3, 8, 8)),
)
released = threading.Event()  # ends a hang
calls = []  # the shape of the weights in each product that the kernel was lowered for


def with_fault(fault):
    def compute(problem, target, operands):
        assert isinstance(problem, Product)
        calls.append(operands["rhs"].shape)
        if fault == "does not lower":
            raise RuntimeError("no such instruction")
        if fault == "no memory":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        y = tpu.BACKEND.compute(problem, target, operands)
        if fault == "ragged edge" and operands["rhs"].shape[-1] % COLUMN_TILE:
            return y.at[..., -1].add(2)
        if fault == "aborts":
            jax.debug.callback(os.abort)
        if fault == "hangs":
            jax.debug.callback(released.wait)
        return y

    return tpu.BACKEND._replace(compute=compute)


def plant(fault, set_item=dict.__setitem__, set_attribute=setattr):
    set_item(_backends.BACKENDS, KERNEL, with_fault(fault))
    set_item(_backends.PREFERRED, "cpu", (KERNEL,))
    set_attribute(_cases, "CASES", CASES)
    set_attribute(_trial, "_MODULE", "planted")


if __name__ == "__main__":
    plant(os.environ["FAULT"])
    _trial.main(*sys.argv[1:])

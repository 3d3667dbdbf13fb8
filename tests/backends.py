"""The back ends that the shared suite runs over."""

import jax
import pytest

HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="the GPU kernels need jax 0.11.2")

# These cover every call, and compile fast enough for the wide sweeps.
COMPLETE = ["xla", "native"]
# These leave grouped and 3-D convolutions to "xla", and are interpreted on a CPU.
PALLAS = [
    # In the interpreter this is "pallas_gpu:unpacked", which differs from the next only for packed
    # activations.
    pytest.param("pallas_gpu", marks=[needs_mosaic, pytest.mark.slow]),
    pytest.param("pallas_gpu:b1", marks=needs_mosaic),
    # With plain activations this is "pallas_gpu:mma". With packed ones, that differs from
    # "pallas_gpu" only in the instructions which the plain ones test.
    pytest.param("pallas_gpu:mma_b1", marks=[needs_mosaic, pytest.mark.slow]),
    "pallas_tpu",
]

every_backend = pytest.mark.parametrize("implementation", COMPLETE + PALLAS)
complete_backends = pytest.mark.parametrize("implementation", COMPLETE)

"""The back ends that the shared suite runs over."""

import jax
import pytest

_needs_mosaic_gpu = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2"
)

# These cover every call, and compile fast enough for the wide sweeps.
COMPLETE = ["xla", "native"]
# These leave grouped and 3-D convolutions to "xla", and are interpreted on a CPU.
PALLAS = [
    pytest.param("pallas_gpu", marks=_needs_mosaic_gpu),
    pytest.param("pallas_gpu_b1", marks=_needs_mosaic_gpu),
    "pallas_tpu",
]

every_backend = pytest.mark.parametrize("implementation", COMPLETE + PALLAS)
complete_backends = pytest.mark.parametrize("implementation", COMPLETE)

"""The back ends that the shared suite runs over."""

import pytest

# These cover every call, and compile fast enough for the wide sweeps.
COMPLETE = ["xla", "native"]
# These leave grouped and 3-D convolutions to "xla", and are interpreted on a CPU.
PALLAS = []

every_backend = pytest.mark.parametrize("implementation", COMPLETE + PALLAS)
complete_backends = pytest.mark.parametrize("implementation", COMPLETE)

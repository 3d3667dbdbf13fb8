import os

import pytest

if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    pytest.exit("These checks load libtpu: run them through .ci/check-tpu.", returncode=2)


@pytest.fixture(autouse=True)
def trusted(monkeypatch: pytest.MonkeyPatch) -> None:
    """With no device to check them on, the kernels would be no defaults."""
    monkeypatch.setenv("BNNJAX_KERNELS", "pallas_tpu")

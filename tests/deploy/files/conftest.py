import pytest
from released.models import Net

import bnnjax as bnn


@pytest.fixture(scope="module")
def frozen():
    return bnn.freeze(Net())


@pytest.fixture
def path(frozen, tmp_path):
    bnn.save(frozen, str(tmp_path / "model.safetensors"))
    return tmp_path / "model.safetensors"

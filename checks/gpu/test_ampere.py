"""A GPU that is not Hopper takes the "xla" back end."""

import pytest
from offline import A100, compile_for, frozen_network

import bnnjax as bnn


@pytest.mark.parametrize("fused", [False, True])
def test_frozen_model_compiles_on_xla(fused: bool) -> None:
    model, x = frozen_network()
    hlo, kernels = compile_for(A100, bnn.fuse(model) if fused else lambda x: model(x), x)
    assert "mosaic_gpu" not in hlo
    assert not kernels


@pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu_b1"])
def test_named_kernels_are_refused(implementation: str) -> None:
    _, x = frozen_network()
    with pytest.raises(NotImplementedError, match=r"Hopper.*A100"):
        compile_for(A100, lambda x: bnn.binarize(x, -1, implementation), x)

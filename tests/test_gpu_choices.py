"""Which GPU kernels and tiles a call gets. Nothing here runs a kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import HAS_MOSAIC, needs_mosaic
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Binarize, Blocks, Gpu, Matmul, Target
from bnnjax._core._stages import Sums
from bnnjax._dispatch import _backends
from bnnjax.deploy import _check
from bnnjax.pallas import gpu
from bnnjax.pallas.gpu import _tiles

A100, H100 = Gpu((8, 0), 108, 163 * 1024), Gpu((9, 0), 132, 227 * 1024)
RTX_4090, B200 = Gpu((8, 9), 128, 99 * 1024), Gpu((10, 0), 148, 227 * 1024)
T4 = Gpu((7, 5), 40, 64 * 1024)

both = pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu_b1"])


@pytest.mark.parametrize(
    ("kind", "properties", "has_kernels"),
    [
        ("NVIDIA A100-SXM4-80GB", A100, True),
        ("NVIDIA GeForce RTX 4090", RTX_4090, True),
        ("a Hopper by any name", H100, True),
        ("NVIDIA B200", B200, True),
        ("Tesla T4", T4, False),
        ("NVIDIA GH200 480GB", None, True),
        ("NVIDIA B200", None, False),
        ("a mix of devices", None, False),
    ],
)
def test_default_by_device(kind, properties, has_kernels):
    problem = Matmul(lhs=BINARY, rhs=BINARY, depth=32, stage=Sums(np.dtype(np.int32)))
    operands = dict.fromkeys(["lhs", "rhs"], np.zeros((1, 1), np.uint32))
    chosen = _backends.choose(None, problem, Target("cuda", kind, properties), operands)
    assert chosen == ("pallas_gpu" if has_kernels and HAS_MOSAIC else "xla")


@needs_mosaic
@pytest.mark.parametrize(
    ("properties", "implementation", "family", "has_own_ptx"),
    [
        (H100, None, "_hopper", False),
        (H100, "pallas_gpu_b1", "_hopper", True),
        (H100, "pallas_gpu_mma", "_ampere", False),
        (H100, "pallas_gpu_mma_b1", "_ampere", True),
        (A100, None, "_ampere", False),
        (RTX_4090, "pallas_gpu_b1", "_ampere", True),
        (B200, "pallas_gpu_b1", "_ampere", False),
    ],
)
def test_instructions_by_device(monkeypatch, properties, implementation, family, has_own_ptx):
    from bnnjax.pallas.gpu import _kernel, _one_bit_ptx

    seen, launch, assembly = set(), _kernel.launch, _one_bit_ptx._assembly
    monkeypatch.setattr(gpu, "_ASSUMED", properties)
    monkeypatch.setattr(_one_bit_ptx, "_assembly", lambda *a: seen.add("ptx") or assembly(*a))
    monkeypatch.setattr(
        _kernel, "launch", lambda plan, *a: seen.add(plan.family.__name__) or launch(plan, *a)
    )
    a, b = bnn.pack(np.ones((20, 64))), bnn.pack(np.ones((64, 8)), axis=-2)
    traced = jax.jit(lambda a, b: bnn.matmul(a, b, implementation)).trace(a, b)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert seen == {f"bnnjax.pallas.gpu.{family}", *["ptx"] * has_own_ptx}


@needs_mosaic
@both
def test_refusals(implementation):
    kernel = bnn.pack(np.ones((1, 2, 2)), axis=-2)
    with pytest.raises(NotImplementedError, match="grouped"):
        bnn.conv(np.ones((1, 3, 4), np.int8), kernel, groups=2, implementation=implementation)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 2"), jnp.int8)
    with pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(jax.jit(lambda x: bnn.conv(x, kernel, implementation=implementation)))(x)
    with pytest.raises(NotImplementedError, match=r"8\.0 to 12.*T4.*7\.5"):
        _backends.choose(implementation, Binarize(-1), Target("cuda", "Tesla T4", T4), {})


@both
def test_old_jax_is_refused(monkeypatch, implementation):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(NotImplementedError, match=r"jax 0\.11\.2 or later"):
        bnn.binarize(np.ones((2, 13), np.float32), implementation=implementation)


@given(
    properties=st.sampled_from([A100, RTX_4090, H100]),
    footprint=st.builds(
        _tiles.Footprint,
        word_bytes=st.just(4),
        word_choices=st.just((8, 16, 32)),
        planes=st.integers(1, 9),
        weight_planes=st.integers(1, 8),
        margin=st.just(8),
        several_sums=st.booleans(),
    ),
    lengths=st.tuples(*[st.integers(1, 10) | st.integers(1, 100_000)] * 5),
)
def test_tiles_cover_the_sum_and_fit(properties, footprint, lengths):
    tiles, words = _tiles.choose(properties, footprint, *lengths), lengths[3]
    per_split = tiles.steps * tiles.words
    assert (tiles.splits - 1) * per_split < words <= tiles.splits * per_split
    assert footprint.planes * tiles.rows in (8, 24, *range(16, 145, 16))  # shapes that wgmma has
    planes = footprint.planes * tiles.rows * (4 * tiles.words + 16)
    used = tiles.slots * (planes + footprint.weight_planes * tiles.words * (tiles.columns + 8) * 4)
    # Only the widest codes on both sides leave a small GPU no room for a second block.
    is_crowded = properties == RTX_4090 and min(footprint.planes, footprint.weight_planes) > 4
    assert 0 < used * (1 if is_crowded else 2) <= properties.shared_memory - 7 * 1024


@needs_mosaic
@pytest.mark.parametrize(("name", "cluster"), [("pallas_gpu", (1, 2)), ("pallas_gpu_b1", (2, 2))])
def test_the_self_check_refills_slots_in_a_cluster(monkeypatch, name, cluster):
    from bnnjax.pallas.gpu import _kernel

    plans, launch = [], _kernel.launch
    monkeypatch.setattr(_kernel, "launch", lambda plan, *a: plans.append(plan) or launch(plan, *a))
    rows, depth, columns = _check.LARGE_CASES[0].shape
    operands = jax.eval_shape(
        lambda: (bnn.pack(jnp.ones((rows, depth))), bnn.pack(jnp.ones((depth, columns)), axis=-2))
    )
    traced = jax.jit(lambda a, b: bnn.matmul(a, b, name)).trace(*operands)
    traced.lower(lowering_platforms=("cuda",))
    assert [(p.tiles.cluster, p.steps > 2 * p.tiles.slots) for p in plans] == [(cluster, True)]


@needs_mosaic
@pytest.mark.parametrize("properties", [RTX_4090, H100])
def test_every_step_with_blocks_has_two_slots_and_fits_twice_on_a_multiprocessor(properties):
    from bnnjax.pallas.gpu._scaled import Scaled

    kinds = map(np.dtype, ["int8", "uint8", "bfloat16", "float32"])
    parts = "rhs_scale", "rhs_zero_point", "rhs_offset", "lhs_scale", "lhs_zero_point"
    for lhs, bits, size, count, rows in itertools.product(
        kinds, [1, 4, 8], [16, 32, 64, 128, 256], range(1, 6), [8, 32, 4096]
    ):
        of_blocks = Blocks(size, size, parts[:count])
        rhs, stage = Code(bits, "signed"), Sums(np.dtype(np.float32))
        method = Scaled.of(Matmul(lhs=lhs, rhs=rhs, depth=4096, stage=stage), of_blocks)
        footprint = method.footprint
        tiles = _tiles.choose(properties, footprint, rows, 1, 1, 128, 2**16)
        per_word = footprint.planes * tiles.rows * footprint.word_bytes + 4 * bits * tiles.columns
        runs = 32 * tiles.words // method.run
        of_rows = (count > 2) + (count > 3)
        per_step = tiles.words * per_word + 4 * runs * min(count, 3) * tiles.columns
        per_step += of_rows * max(4 * runs * tiles.rows, 128)
        assert tiles.slots > 1
        assert 2 * tiles.slots * per_step <= properties.shared_memory - 7 * 1024
